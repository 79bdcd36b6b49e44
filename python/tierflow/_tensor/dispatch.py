"""Chooses how each PyTorch op runs on handles."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from tierflow import _torch
from tierflow._core import UsageError
from tierflow._tensor import execute, inner_ops, shortcuts
from tierflow._tensor.handle import Handle, extent, real_copy, view_of

Args = Sequence[Any]
Kwargs = dict[str, Any]
Rule = Callable[[Any, Args, Kwargs], Any]

_SHAPE_ONLY = {
    *(
        f"aten::{kind}_like"
        for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
    ),
    *(f"aten::new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
}
# These return views without saying so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}
# These address the storage of their first argument, also outside its elements.
_BY_ADDRESS = {"aten::as_strided_copy", "aten::as_strided_scatter", "aten::_reshape_alias_copy"}
# These write running statistics without saying so.
_UNDECLARED_WRITES = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::cudnn_batch_norm": ("running_mean", "running_var"),
    "aten::miopen_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats": ("running_mean", "running_var"),
    "aten::batch_norm_gather_stats_with_counts": ("running_mean", "running_var"),
}


@functools.cache
def route(op: Any) -> Rule:
    general = _general_rule(op)
    shortcut = shortcuts.SHORTCUTS.get(op)
    if shortcut is None:
        return general

    def rule(op: Any, args: Args, kwargs: Kwargs) -> Any:
        result = shortcut(*args, **kwargs)
        return general(op, args, kwargs) if result is NotImplemented else result

    return rule


def _general_rule(op: Any) -> Rule:
    name = _torch.schema(op).name
    if op.namespace == "c10d" or torch.Tag.inplace_view in op.tags:
        return _refuse
    # Under inference mode, `linear` and `to` arrive whole, and the latter claims to be a view.
    if _torch.is_composite(op):
        kernel = inner_ops.as_for_plain_tensors(op, _torch.composite_kernel(op))
        return lambda _, args, kwargs: kernel(*args, **kwargs)
    if op.is_view or (name in _UNDECLARED_VIEWS and not _torch.schema(op).is_mutable):
        return _view
    if name in _SHAPE_ONLY:
        return _from_shape
    if op is _torch.ASKS_FOR_GRADIENTS:
        return _on_copies_that_require_gradients
    written = [
        (index, argument.name)
        for index, argument in enumerate(_torch.schema(op).arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or argument.name in _UNDECLARED_WRITES.get(name, ())
    ]
    if name.startswith(("aten::_foreach_", "aten::_fused_adam", "aten::_fused_sgd")):
        return functools.partial(_tensor_by_tensor, written)
    return functools.partial(_by_address if name in _BY_ADDRESS else execute.run, written)


def _refuse(op: Any, args: Args, kwargs: Kwargs) -> NoReturn:
    raise UsageError(
        f"{op} cannot work on an offloaded tensor; apply it to tensor.clone(), and store the "
        "result with tensor.copy_(), or pass exclude= to tierflow.offload"
    )


def _stand_in(handle: Handle) -> torch.Tensor:
    source = handle._source
    elements = source.elements * source.dtype.itemsize // handle.dtype.itemsize
    flat = torch.empty(elements, dtype=handle.dtype, device="meta")
    return flat.as_strided(handle.shape, handle.stride(), handle.storage_offset())


def _view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    base = args[0]
    if not isinstance(base, Handle):
        return execute.run((), op, args, kwargs)
    source = base._source
    result = op(_stand_in(base), *args[1:], **kwargs)

    def wrap(view: torch.Tensor) -> torch.Tensor:
        if view.is_neg() or view.is_conj():
            _refuse(op, args, kwargs)
        if extent(view, source.dtype)[1] > source.elements:
            raise UsageError(f"{op} reaches past the end of {source.record.name}")
        return shortcuts.view(base, view.shape, view.stride(), view.storage_offset(), view.dtype)

    return wrap(result) if isinstance(result, torch.Tensor) else [wrap(view) for view in result]


def _by_address(written: execute.Places, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(base := args[0], Handle):
        source = base._source
        whole = shortcuts.view(base, (source.elements,), (1,), 0, source.dtype)
        flat = real_copy(whole, source.device) if isinstance(whole, Handle) else whole.clone()
        args = view_of(base, flat), *args[1:]
    return execute.run(written, op, args, kwargs)


def _from_shape(op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not isinstance(args[0], Handle):
        return execute.run((), op, args, kwargs)
    device = kwargs.get("device") or args[0].device
    return op(_stand_in(args[0]), *args[1:], **{**kwargs, "device": device})


def _on_copies_that_require_gradients(op: Any, args: Args, kwargs: Kwargs) -> Any:
    def copy(handle: Handle) -> torch.Tensor:
        return real_copy(handle, handle.device).requires_grad_(handle.requires_grad)

    return op(*(copy(one) if isinstance(one, Handle) else one for one in args), **kwargs)


def _tensor_by_tensor(written: execute.Places, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """An op on lists would otherwise need all their tensors on the device at once."""
    count = len(args[0])
    names = [argument.name for argument in _torch.schema(op).arguments]

    def pick(name: str, value: Any, index: int) -> Any:
        if isinstance(value, list | tuple) and value and len(value) != count:
            raise RuntimeError(f"{op} needs lists of one length, not {count} and {len(value)}")
        is_list = isinstance(value, list | tuple) or name == "scalars"
        return value[index : index + 1] if is_list else value

    results: list[torch.Tensor] = []
    for index in range(count):
        some_args = [pick(name, value, index) for name, value in zip(names, args, strict=False)]
        some_kwargs = {name: pick(name, value, index) for name, value in kwargs.items()}
        results += execute.run(written, op, some_args, some_kwargs) or []
        # PyTorch counts these writes inside its kernels, which saw only copies.
        torch.autograd.graph.increment_version(
            execute.written_handles(written, some_args, some_kwargs)
        )
    return results if _torch.schema(op).returns else None
