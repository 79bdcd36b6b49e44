"""What PyTorch itself has to know of offloaded models."""

import functools
import operator
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import UsageError
from tierflow._offload.members import members_of
from tierflow._params.blocks import Call, CompiledCall, keep_outside
from tierflow._patching import Undo
from tierflow._tensor.handle import Handle

# For a subclass, the rank is not written to `out`, and a product's gradient handles NaN otherwise.
_BRANCH_ON_SUBCLASSES = [
    torch.ops.aten.linalg_matrix_rank.out,
    torch.ops.aten.linalg_matrix_rank.out_tol_tensor,
    torch.ops.aten.linalg_matrix_rank.atol_rtol_tensor_out,
    torch.ops.aten.linalg_matrix_rank.atol_rtol_float_out,
    torch.ops.aten.prod.default,
    torch.ops.aten.prod.dim_int,
]
# Autocast passes these by and casts the products inside them, which it cannot do for a subclass.
_CAST_INSIDE = [
    _torch.TRILINEAR,
    torch.ops.aten.linalg_pinv.atol_rtol_tensor,
    torch.ops.aten.linalg_pinv.atol_rtol_tensor_out,
]
if hasattr(torch.ops.aten, "linalg_polar"):  # Not in PyTorch 2.11.
    _CAST_INSIDE += [torch.ops.aten.linalg_polar.default, torch.ops.aten.linalg_polar.out]


def allow_foreach() -> Undo:
    """Clipping then takes all gradients in one op, and its factor is read from the device once."""
    _torch.FOREACH_TYPES.append(Handle)
    return lambda: _torch.FOREACH_TYPES.remove(Handle)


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


def copy_for_subclass_branches() -> Undo:
    """Hands a plain copy of a weight to the ops that would give a subclass another result."""
    wrappers: dict[Any, Any] = {op: functools.partial(_cast_inside, op) for op in _CAST_INSIDE}
    return _torch.wrap_for_subclasses(wrappers | dict.fromkeys(_BRANCH_ON_SUBCLASSES, _branch))


def _branch(stock: Any, keys: Any, values: torch.Tensor, *args: Any, **options: Any) -> Any:
    return stock(keys, _plain(values), *args, **options)


def _cast_inside(op: Any, stock: Any, keys: Any, *args: Any, **options: Any) -> Any:
    handles = [one for one in (*args, *options.values()) if isinstance(one, Handle)]
    if not (handles and torch.is_autocast_enabled(handles[0].device.type)):
        return stock(keys, *args, **options)
    copies = {name: _plain(one) for name, one in options.items()}
    result = op(*map(_plain, args), **copies)
    outs = [one.name for one in _torch.schema(op).arguments if one.is_out]
    for name in outs:
        if copies[name].shape != options[name].shape:
            raise UsageError(f"{op} would resize an offloaded tensor")
        options[name].copy_(copies[name])
    return operator.itemgetter(*outs)(options) if outs else result


def _plain(value: Any) -> Any:
    return value.clone() if isinstance(value, Handle) else value
