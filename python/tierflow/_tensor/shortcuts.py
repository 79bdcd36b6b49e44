"""Ops that need not move a tensor's bytes, or not all of them.

Each takes the op's own arguments, and returns NotImplemented to leave the call to the general rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import Field, GradientInfo
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.session import Session
from tierflow._runtime.sources import CPU, Cast, Contiguous, FieldSource
from tierflow._tensor.handle import (
    Handle,
    extent,
    is_dense,
    make_handle,
    real_copy,
    view_of,
    whole_field,
)

aten = torch.ops.aten
Tensor = torch.Tensor

# Below this size, a real copy costs less than the bookkeeping of a lazy one.
_LAZY_COPY_ELEMENTS = 16384


def view(
    base: Handle,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: Any,
    dtype: torch.dtype,
) -> Tensor:
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch.inference_mode(base.is_inference()):
            return view(base, shape, stride, offset, dtype)
    source = base._source
    handle = make_handle(source, shape, stride, offset, dtype)
    if source.real is not None and source.field is Field.weight and source.record.materialized:
        return view_of(handle, source.real)
    return handle


def _alias(base: Handle) -> Any:
    return view(base, base.shape, base.stride(), base.storage_offset(), base.dtype)


def _transpose(base: Handle) -> Any:
    if base.dim() != 2:
        return NotImplemented
    if base._source.record.is_table and _torch.current_pass() != -1:
        _let_gradients_add_in_place(base)
    return view(base, base.shape[::-1], base.stride()[::-1], base.storage_offset(), base.dtype)


def _let_gradients_add_in_place(transposed: Handle) -> None:
    """A tied head's gradient is a view, so autograd would add the embedding's in a third copy."""

    def drop_base(gradients: tuple[Any, ...], _: object) -> tuple[Any, ...]:
        hook.remove()
        return tuple(one if one is None or one.requires_grad else one.detach() for one in gradients)

    if (node := transposed.grad_fn) is not None:
        hook = node.register_hook(drop_base)


def _to_copy(tensor: Handle, **options: Any) -> Any:
    source = tensor._source
    dtype, device = options.get("dtype") or tensor.dtype, options.get("device") or tensor.device
    if device.type == "cpu" and tensor.device.type != "cpu":
        return aten._to_copy.default(real_copy(tensor, CPU), **options)
    # Autocast's copies of the weights, and those that unpack one, would all live until backward.
    if source.record.is_packed:
        is_saved = torch.is_grad_enabled() and dtype in DTYPES
    else:
        is_trained = tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        is_saved = is_trained and dtype in (torch.bfloat16, torch.float16)
    if (
        source.field is Field.weight
        and source.real is None
        and is_saved
        and dtype != tensor.dtype == source.dtype
        and device == tensor.device
        and tensor.numel() == source.elements >= _LAZY_COPY_ELEMENTS
        and options.get("memory_format") in (None, torch.preserve_format)
        and options.get("layout") in (None, torch.strided)
        and is_dense(tensor)
    ):
        return make_handle(Cast(source, dtype), tensor.shape, tensor.stride(), 0, dtype)
    return NotImplemented


def _clone(tensor: Handle, *, memory_format: Any = None) -> Any:
    """What `contiguous` and a broadcast product copy would otherwise live until backward."""
    source = tensor._source
    if not (
        memory_format == torch.contiguous_format
        and torch.is_grad_enabled()
        and source.real is None
        and (source.field is Field.weight or type(source) is Cast)
        and tensor.numel() >= _LAZY_COPY_ELEMENTS
        and not tensor.is_contiguous()
    ):
        return NotImplemented
    stride = torch.empty(tensor.shape, device="meta").stride()
    lazy = Contiguous(source.record, _alias(tensor))
    return make_handle(lazy, tensor.shape, stride, 0, tensor.dtype)


def _is_set_to(tensor: Any, other: Any) -> Any:
    if not (isinstance(tensor, Handle) and isinstance(other, Handle)):
        return NotImplemented
    first, second = (
        (one._source, one.storage_offset(), one.shape, one.stride()) for one in (tensor, other)
    )
    return first == second


def _embedding(weight: Any, *_: Any) -> Any:
    if isinstance(weight, Handle):
        weight._source.record.is_table = True
    return NotImplemented


def _copy(target: Tensor, values: Tensor, non_blocking: bool = False) -> Any:
    """Goes straight to the home, past the device."""
    if not isinstance(target, Handle):
        if isinstance(values, Handle) and target.device.type != values.device.type:
            return target.copy_(real_copy(values, CPU))
        return NotImplemented
    if target is values:
        return target
    source = target._source
    if source.field is None or source.real is not None:
        return NotImplemented
    if target.dtype != source.dtype or not is_dense(target):
        return NotImplemented
    assert isinstance(source, FieldSource)
    arranged = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device=CPU)
    if isinstance(values, Handle):
        values = real_copy(values, CPU)
    source.write(extent(target)[0], arranged.copy_(values))
    return target


def _equal(first: Tensor, second: Tensor) -> Any:
    """While a model loads, one of two tied weights may have arrived and the other not."""
    if first.is_cpu == second.is_cpu:
        return NotImplemented
    return torch.equal(first.cpu(), second.cpu())


def _zero(tensor: Handle) -> Any:
    # A first moment gets real zeros, since SGD takes a cleared one for "no step yet".
    if not (_is_gradient(tensor) or whole_field(tensor) is Field.moment2):
        return NotImplemented
    assert isinstance(tensor._source, FieldSource)
    tensor._source.clear()
    return tensor


def _is_gradient(tensor: Any) -> bool:
    return whole_field(tensor) is Field.gradient and tensor._source.real is None


def _by_session(gradients: Sequence[Any]) -> dict[Session, list[Record]]:
    records: dict[Session, list[Record]] = {}
    for gradient in gradients:
        record = gradient._source.record
        records.setdefault(record.session, []).append(record)
    return records


def _infos(gradients: Sequence[Any]) -> list[GradientInfo]:
    found: dict[Record, GradientInfo] = {}
    for session, records in _by_session(gradients).items():
        found.update(zip(records, session.gradient_infos(records), strict=True))
    return [found[gradient._source.record] for gradient in gradients]


def _scale(gradients: Sequence[Any], factor: float) -> None:
    for session, records in _by_session(gradients).items():
        session.scale_gradients(records, factor)


def _number(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.dim() == 0:
        value = value.item()
    return float(value) if isinstance(value, int | float) else None


def _add(total: Any, values: Any, *, alpha: Any = 1) -> Any:
    fits = isinstance(values, Tensor) and (values.shape, values.device) == (
        total.shape,
        total.device,
    )
    if not (fits and alpha == 1 and _is_gradient(total) and values.is_floating_point()):
        return NotImplemented
    total._source.record.accumulate(values)
    return total


def _multiply(tensor: Any, value: Any) -> Any:
    if not _is_gradient(tensor) or (factor := _number(value)) is None:
        return NotImplemented
    _scale([tensor], factor)
    return tensor


def _divide(tensor: Any, value: Any) -> Any:
    if not _is_gradient(tensor) or not (divisor := _number(value)):
        return NotImplemented
    _scale([tensor], 1 / divisor)
    return tensor


def _norm(
    tensor: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not _is_gradient(tensor) or order not in (2, math.inf) or dim is not None or keepdim:
        return NotImplemented
    return _norms([tensor], order, dtype)[0]


def _norms(gradients: Sequence[Tensor], order: Any, dtype: Any) -> Sequence[Tensor]:
    """In fp32 unless asked otherwise, so that clipping is as exact for bf16 gradients."""
    values = [info.norm if order == 2 else info.max_magnitude for info in _infos(gradients)]
    norms = torch.tensor(values, dtype=torch.float64, device=CPU).to(dtype or torch.float32)
    # The copy from pageable memory is over when it returns, and does not wait for the stream.
    norms = norms.to(gradients[0].device, non_blocking=True)
    return torch.unbind_copy(norms)  # type: ignore[func-returns-value, return-value]


def _each_norm(tensors: list[Tensor], order: Any = 2, dtype: Any = None) -> Any:
    alike = all(_is_gradient(one) and one.device == tensors[0].device for one in tensors)
    if alike and order in (2, math.inf):
        return list(_norms(tensors, order, dtype))
    return [aten.linalg_vector_norm.default(tensor, order, dtype=dtype) for tensor in tensors]


def _each(op: Any) -> Callable[..., Any]:
    """Applies an in-place op to each tensor, and reads a factor on the device only once."""

    def apply(tensors: list[Tensor], *operands: Any) -> Any:
        numbers = [_number(operand) for operand in operands]
        are_gradients = list(map(_is_gradient, tensors))
        if None in numbers or not any(are_gradients):
            return NotImplemented
        if op is aten.mul_.Scalar and all(are_gradients):
            _scale(tensors, *numbers)  # type: ignore[arg-type]
        else:
            for tensor in tensors:
                op(tensor, *numbers)
        torch.autograd.graph.increment_version(tensors)
        return None

    return apply


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's check and division."""
    whole = [gradient for gradient in gradients if _is_gradient(gradient)]
    if not all(info.finite for info in _infos(whole)):
        found_inf.fill_(1)
    _scale(whole, inverse_scale.item())
    for gradient in gradients:
        if not _is_gradient(gradient):
            values = gradient.clone()
            aten._amp_foreach_non_finite_check_and_unscale_.default(
                [values], found_inf, inverse_scale
            )
            gradient.copy_(values)


SHORTCUTS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _transpose,
    aten._to_copy.default: _to_copy,
    aten.clone.default: _clone,
    aten.is_set_to.default: _is_set_to,
    aten.embedding.default: _embedding,
    aten.copy_.default: _copy,
    aten.equal.default: _equal,
    aten.zero_.default: _zero,
    aten.add_.Tensor: _add,
    aten.mul_.Tensor: _multiply,
    aten.mul_.Scalar: _multiply,
    aten.div_.Tensor: _divide,
    aten.div_.Scalar: _divide,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _each_norm,
    aten._foreach_zero_.default: _each(aten.zero_.default),
    aten._foreach_mul_.Tensor: _each(aten.mul_.Scalar),
    aten._foreach_mul_.Scalar: _each(aten.mul_.Scalar),
    aten._foreach_div_.Tensor: _each(aten.div_.Scalar),
    aten._foreach_div_.Scalar: _each(aten.div_.Scalar),
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.detach_.default: lambda tensor: tensor,
    aten.is_pinned.default: lambda *_: False,
    aten.record_stream.default: lambda *_: None,  # Each lease is ordered on its own stream.
}
