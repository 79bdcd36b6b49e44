"""Joins the ranks that a launcher has started."""

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

from tierflow._core import ConfigError, UsageError

_OTHER_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts `torch.distributed`, unless it runs already. Without a launcher there is one rank."""
    has_gpu = torch.cuda.is_available()
    if has_gpu and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if dist.is_initialized():
        return
    place: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    if init_method is None and world_size < 0 and "WORLD_SIZE" not in os.environ:
        for name in _OTHER_LAUNCHERS:
            if os.environ.get(name, "1") != "1":
                raise ConfigError(
                    f"{name} is {os.environ[name]}, and each process would train alone; start them "
                    "with torchrun, or set RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR"
                )
        store = dist.HashStore()  # type: ignore[attr-defined]
        place = {"store": store, "rank": 0, "world_size": 1}
    elif init_method is None:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    if dist_init_required is False and "store" not in place:
        raise ConfigError("torch.distributed has not been started; leave out dist_init_required")
    backend = dist_backend or ("nccl" if has_gpu else "gloo")
    dist.init_process_group(backend, timeout=timeout, **place)


def refuse_split(mpu: Any) -> None:
    for kind in ("model", "tensor_model", "pipeline_model", "pipe", "sequence"):
        size = getattr(mpu, f"get_{kind}_parallel_world_size", None)
        if size is not None and size() > 1:
            raise UsageError(
                f"tierflow splits only the data among ranks; set mpu's {kind}-parallel size to 1"
            )
