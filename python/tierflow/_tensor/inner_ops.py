"""Lets a kernel call other ops as it would if no handle were involved.

Inside `__torch_dispatch__`, PyTorch ignores a lazy `conj` or negation, and autocast is off. That
suits a kernel which only computes, but not that of a custom or composite op.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tierflow import _torch


def as_for_plain_tensors(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The result must be called from `__torch_dispatch__`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _torch.with_lazy_views() as casting:  # Leaving it switches autocast off again.
            if casting and _is_as_noted(op):
                for kind in casting:
                    # Where it has a rule, it has cast the operands and stepped aside.
                    torch.set_autocast_enabled(kind, not _torch.has_autocast_rule(op, kind))
            return kernel(*args, **kwargs)

    return call


def _is_as_noted(op: Any) -> bool:
    """Whether no code that could have switched autocast off has run since PyTorch noted its state.

    It notes that only as the outermost op begins. In doubt, not casting is the safe choice.
    """
    if not torch.is_inference_mode_enabled() and _torch.has_cpp_autograd(op):
        return False
    call = sys._getframe(1).f_code  # A further call of it, higher up, has made PyTorch note anew.
    frame = sys._getframe(1).f_back
    dispatches, is_foreign = 0, False
    while frame is not None and frame.f_code is not call:
        dispatches += frame.f_code.co_name == "__torch_dispatch__"
        if dispatches > 1:
            return False
        if frame.f_code in _torch.OP_CALLS and (
            is_foreign or frame.f_locals["self"] not in (op, op.overloadpacket)
        ):
            return False
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        is_foreign |= package not in ("torch", "tierflow")
        frame = frame.f_back
    return True
