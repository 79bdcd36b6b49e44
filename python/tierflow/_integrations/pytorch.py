"""What PyTorch itself has to know of offloaded models."""

import warnings
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tierflow import _torch
from tierflow._core import UsageError
from tierflow._offload.members import members_of
from tierflow._optim.optimizers import Offloaded
from tierflow._params.blocks import Call, CompiledCall, keep_outside
from tierflow._params.parameters import member_of
from tierflow._patching import Undo
from tierflow._tensor.handle import Handle

_warned: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def allow_foreach() -> Undo:
    """Clipping then takes all gradients in one op, and its factor is read from the device once."""
    _torch.FOREACH_TYPES.append(Handle)
    return lambda: _torch.FOREACH_TYPES.remove(Handle)


def watch_stock_optimizers() -> Undo:
    return register_optimizer_step_pre_hook(_warn_once).remove


def _warn_once(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if isinstance(optimizer, Offloaded) or optimizer in _warned:
        return
    if isinstance(optimizer, torch.optim.SparseAdam):
        members = (member_of(p) for group in optimizer.param_groups for p in group["params"])
        if any(member and member.session.ranks.size > 1 for member in members):
            raise UsageError(
                "on several ranks tierflow makes gradients dense to average them, which SparseAdam "
                "refuses; use tierflow.Adam"
            )
    if any(isinstance(p, Handle) for group in optimizer.param_groups for p in group["params"]):
        _warned.add(optimizer)
        warnings.warn(
            f"tierflow: the state of {type(optimizer).__name__} is outside the budgets, and it "
            "keeps no fp32 masters; tierflow.AdamW, Adam and SGD do better on both",
            stacklevel=3,
        )


def flatten_parameters(stock: Any, rnn: torch.nn.Module) -> None:
    """It would move the weights into one buffer. Without that, cuDNN copies them at each call."""
    if not members_of(rnn):
        stock(rnn)


def refuse_data_parallel(stock: Any, wrapper: Any, module: Any, *args: Any, **options: Any) -> Any:
    if isinstance(module, torch.nn.Module) and members_of(module):
        raise UsageError(
            "an offloaded model averages its own gradients over the ranks, and has no_sync; "
            "drop the DistributedDataParallel around it"
        )
    return stock(wrapper, module, *args, **options)


def compile_in_place(stock: Any, module: torch.nn.Module, *args: Any, **options: Any) -> None:
    keep_outside(module, lambda: stock(module, *args, **options))


def wrap_compiled(stock: Any, wrapper: Any, mod: Any, *args: Any, **options: Any) -> None:
    stock(wrapper, mod, *args, **options)
    if isinstance(_torch.call_of(mod), Call):
        _torch.set_call(wrapper, CompiledCall(wrapper))
