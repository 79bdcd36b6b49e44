"""Keeps transformers' layers from the Hub out. They pass the address of a weight to Triton."""

from typing import Any

import torch

from tierflow._offload.building import is_building


def set_use_kernels(stock: Any, model: Any, use_kernels: bool, *args: Any, **options: Any) -> Any:
    """`from_pretrained` would fetch them, which fails offline, only for `switch_off` to undo it."""
    return stock(model, use_kernels and not is_building(), *args, **options)


def switch_off(model: torch.nn.Module) -> None:
    """While it is on, `train` and `eval` swap them in again, for the device of the moment."""
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            module.reset_kernels()  # type: ignore[operator]
