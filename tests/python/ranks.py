"""Runs a function on several gloo ranks, each a process of its own."""

import datetime
import gc
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank is forked from a process that has done the slow imports, and nothing else.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tierflow", "torch._dynamo", "transformers.models.llama.modeling_llama", "pytest", "peft"]
)
_PATIENCE_SECONDS = 240


def run_ranks(size, function, *args, timeout_seconds=120, may_die=()):
    """Each rank's result of `function(rank, *args)`, in the environment that torchrun gives."""
    with tempfile.TemporaryDirectory() as folder:
        job = size, Path(folder), dict(os.environ), timeout_seconds, function, args
        processes = [_CONTEXT.Process(target=_rank, args=(rank, *job)) for rank in range(size)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(_PATIENCE_SECONDS)
        finally:
            for process in processes:
                process.kill()
        errors = [path.read_text() for path in sorted(Path(folder).glob("*.error"))]
        assert not errors, "\n".join(errors)
        living = [rank for rank in range(size) if rank not in may_die]
        assert [processes[rank].exitcode for rank in living] == [0] * len(living)
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in living]


def _rank(rank, size, folder, environment, timeout_seconds, function, args):
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.update({name: str(value) for name, value in places.items()})
    torch.set_num_threads(1)
    gc.freeze()  # Or each collection would walk the libraries, and copy their pages.
    try:
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(str(folder / "store"), size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=timeout_seconds),
        )
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args)))
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
