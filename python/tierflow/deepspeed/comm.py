"""`deepspeed.comm`: the calls of `torch.distributed`, which first serve the other ranks.

Under DeepSpeed's stages 0 to 2, one rank may evaluate alone while the others wait in a barrier.
Here that rank may need their shards, which they cannot send from inside another collective.
"""

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from tierflow._offload.ranks import serve_others
from tierflow.deepspeed._launch import init_distributed as init_distributed

# The engines that span all ranks, in the order in which they were made.
_engines: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()

_COLLECTIVES = {
    *("all_reduce", "reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier"),
    *("all_gather", "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"),
    *("all_to_all", "all_to_all_single", "all_gather_object", "broadcast_object_list"),
}
_OTHERS = {
    *("ReduceOp", "is_available", "is_initialized", "new_group", "destroy_process_group"),
    *("get_rank", "get_world_size", "get_global_rank", "get_backend"),
    *("send", "recv", "isend", "irecv"),
}
_FOR_ITS_LOG = ("prof", "log_name", "debug")


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD


@functools.cache
def _serving(name: str) -> Callable[..., Any]:
    stock = getattr(dist, name)
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def call(*args: Any, **options: Any) -> Any:
        options = {key: value for key, value in options.items() if key not in _FOR_ITS_LOG}
        if signature.bind(*args, **options).arguments.get("group") in (None, dist.group.WORLD):
            serve_others(list(_engines))
        return stock(*args, **options)

    return call


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _COLLECTIVES:
            return _serving(name)
        if name in _OTHERS:
            return getattr(dist, name)
        raise AttributeError(f"tierflow.deepspeed.comm has no {name!r}; use torch.distributed")
