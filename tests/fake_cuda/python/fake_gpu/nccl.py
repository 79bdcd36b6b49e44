"""Serves torch.distributed's "nccl" backend with gloo. Like NCCL, it takes only CUDA tensors."""

import functools
import inspect

import torch
import torch.distributed as dist

_NAME = "stand_in_nccl"
_CPU = torch.device("cpu")
_ALL_TO_ALL_TAG = 1 << 30


def adapt():
    dist.Backend.register_backend(_NAME, dist.ProcessGroupGloo, devices=["cuda"])
    for module in (dist, dist.distributed_c10d):
        module.init_process_group = _renaming(module.init_process_group, f"cpu:gloo,cuda:{_NAME}")
        module.new_group = _renaming(module.new_group, None)


def _renaming(function, default):
    @functools.wraps(function)
    def renamed(*args, **kwargs):
        call = inspect.signature(function).bind(*args, **kwargs)
        backend = call.arguments.get("backend") if torch.cuda.is_available() else "as given"
        if backend is None:
            call.arguments["backend"] = default
        elif "nccl" in backend and _NAME not in backend:
            call.arguments["backend"] = backend.replace("nccl", _NAME)
        return function(*call.args, **call.kwargs)

    return renamed


def on_host(boxed):
    """A group that takes CPU tensors, and has the connections that this one has for CUDA."""
    group = dist.ProcessGroup.unbox(boxed)
    twin = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    twin._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    gloo = group._get_backend(torch.device("cuda"))
    twin._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    return twin.boxed()


def all_to_all(incoming, outgoing, boxed, *_options, **_more):
    """gloo's own wants parts of one size."""
    group = dist.ProcessGroup.unbox(boxed)
    peers = [rank for rank in range(group.size()) if rank != group.rank()]
    works = [group.recv([incoming[peer]], peer, _ALL_TO_ALL_TAG) for peer in peers]
    works += [group.send([outgoing[peer]], peer, _ALL_TO_ALL_TAG) for peer in peers]
    incoming[group.rank()].copy_(outgoing[group.rank()])
    for work in works:
        work.wait()
    done = torch.futures.Future()
    done.set_result(incoming)
    return incoming, torch._C._distributed_c10d._create_work_from_future(done).boxed()
