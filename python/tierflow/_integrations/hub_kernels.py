"""Lets transformers swap in its kernels from the Hub, but not fail for want of them.

It does so unasked, for the device of the moment, and again at each `train` and `eval`. Without a
network that raises, in the middle of a run that began on the CPU.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tierflow._offload.building import is_building


def set_use_kernels(stock: Any, model: Any, *args: Any, **options: Any) -> None:
    if is_building():
        _swap_or_do_without(model, lambda: stock(model, *args, **options))
    else:
        stock(model, *args, **options)


def swap_for_the_device(model: torch.nn.Module) -> None:
    module: Any
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            _swap_or_do_without(module, functools.partial(module.set_use_kernels, True))


def _swap_or_do_without(model: Any, swap: Callable[[], object]) -> None:
    try:
        swap()
    except Exception as error:  # The Hub's client and the kernels' own imports raise many kinds.
        if not hasattr(model, "reset_kernels"):
            raise  # This transformers swaps only when it is asked to.
        model.reset_kernels()
        reason = str(error).partition("\n")[0]
        warnings.warn(f"tierflow: going on without the Hub's kernels: {reason}", stacklevel=2)
