"""Ops whose weights do not fit in the window."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import CapacityError
from tierflow._tensor.handle import Handle, extent

aten = torch.ops.aten
Tensor = torch.Tensor

# These make about as many bytes as they read, or only inspect a weight.
_TAKE_COPIES = {
    f"aten::{name}"
    for name in ("clone", "_to_copy", "copy_", "cat", "stack", "equal", "index", "index_select")
}


class _Indivisible(Exception):
    """No tile of the op is small enough."""


def takes_copies(op: Any, is_packed: bool) -> bool:
    """Whether the op should get a passing copy of the weight, outside the window.

    Only its library could cut a packed weight, and unpacking it takes more room than the copy.
    """
    name = _torch.schema(op).name
    return (
        name in _TAKE_COPIES
        or (is_packed and op not in _RULES)
        or name.startswith(("aten::_foreach_", "aten::_fused_"))
        or not {torch.Tag.pointwise, torch.Tag.reduction}.isdisjoint(op.tags)
    )


def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any], refusal: CapacityError) -> Tensor:
    """Each tile is an op on a slice, which is cut again if it has to be."""
    try:
        if op in _RULES:
            return _RULES[op](*args, **kwargs)
    except _Indivisible:
        pass
    raise refusal


def _span(tensor: Tensor) -> int:
    """The bytes that the tensor takes in the window."""
    if not isinstance(tensor, Handle):
        return 0
    first, end = extent(tensor)
    return (end - first) * tensor._source.record.dtype.itemsize


def _note(weight: Any) -> None:
    record = weight._source.record
    budget = "host_memory" if record.session.runtime.stats()["device"] == "cpu" else "device_memory"
    record.session.note_once(
        "tiles",
        f"{record.name} does not fit in the window, so its ops run in tiles, and products may "
        f"round differently; raise {budget} to avoid that",
    )


def _cuts(weight: Any, dim: int) -> Iterator[tuple[int, int]]:
    """The start and length of each tile."""
    record, size = weight._source.record, weight.shape[dim]
    if size == 1 or weight.stride(dim) == 0:
        raise _Indivisible
    _note(weight)
    row_bytes = weight.stride(dim) * record.dtype.itemsize
    length = max(1, min(record.session.runtime.tile_bytes() // row_bytes, size // 2))
    return ((start, min(length, size - start)) for start in range(0, size, length))


def _outermost(weight: Tensor) -> int:
    return max(range(weight.dim()), key=lambda dim: weight.stride(dim) * (weight.shape[dim] > 1))


def _product(op: Any, axes: str, *operands: Tensor) -> Tensor:
    """`axes` names the dimensions of both operands and of the result."""
    *inputs, output = axes.split()
    weight, its_axes = max(zip(operands, inputs, strict=True), key=lambda pair: _span(pair[0]))
    dim = _outermost(weight)
    axis = its_axes[dim]

    def tile(start: int, length: int) -> Tensor:
        parts = [
            operand.narrow(names.index(axis), start, length) if axis in names else operand
            for operand, names in zip(operands, inputs, strict=True)
        ]
        result: Tensor = op(*parts)
        return result

    tiles = (tile(*cut) for cut in _cuts(weight, dim))
    if axis in output:
        return torch.cat(list(tiles), output.index(axis))
    return functools.reduce(Tensor.add_, tiles, next(tiles).float()).to(weight.dtype)


def _with_bias(op: Any, axes: str) -> Callable[..., Tensor]:
    def rule(bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        def scaled(left: Tensor, right: Tensor) -> Tensor:
            # Scaled in the op, since the product alone may overflow its type.
            result: Tensor = op(left.new_zeros(()), left, right, beta=0, alpha=alpha)
            return result

        if beta != 0:
            return scaled(left, right).add_(bias, alpha=beta)
        return scaled(left, right) if _span(bias) else _product(scaled, axes, left, right)

    return rule


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Fetches only the tiles that hold a row which is asked for."""
    if _outermost(weight) != 0:
        cuts = _cuts(weight, 1)
        return torch.cat([aten.embedding(weight.narrow(1, *cut), indices) for cut in cuts], -1)
    cuts = _cuts(weight, 0)
    rows, order = indices.flatten().sort()
    on_host = rows.to("cpu", torch.int64)
    if len(rows) and not 0 <= on_host[0] <= on_host[-1] < len(weight):
        raise IndexError("index out of range in self")
    result = weight.new_empty(len(rows), weight.shape[1])
    for start, length in cuts:
        bounds = torch.tensor([start, start + length], device="cpu")
        first, end = torch.searchsorted(on_host, bounds).tolist()
        if first < end:
            found = aten.embedding(weight.narrow(0, start, length), rows[first:end] - start)
            result.index_copy_(0, order[first:end], found)
    return result.view(*indices.shape, weight.shape[1])


def _experts(inputs: Tensor, weights: Tensor, ends: Tensor | None = None, *others: Any) -> Tensor:
    """A grouped product, one expert at a time."""
    if ends is None or (inputs.dim(), weights.dim()) != (2, 3) or not _span(weights):
        raise _Indivisible
    if any(other is not None for other in others):
        raise _Indivisible
    _note(weights)
    result = inputs.new_zeros(len(inputs), weights.shape[2])
    for expert, (first, end) in enumerate(pairwise([0, *ends.tolist()])):
        if first < end:
            result[first:end] = inputs[first:end] @ weights[expert]
    return result


_RULES: dict[Any, Callable[..., Tensor]] = {
    aten.mm.default: functools.partial(_product, aten.mm.default, "ik kj ij"),
    aten.bmm.default: functools.partial(_product, aten.bmm.default, "bik bkj bij"),
    aten.mv.default: functools.partial(_product, aten.mv.default, "ik k i"),
    aten.addmm.default: _with_bias(aten.addmm.default, "ik kj ij"),
    aten.baddbmm.default: _with_bias(aten.baddbmm.default, "bik bkj bij"),
    aten.addmv.default: _with_bias(aten.addmv.default, "ik k i"),
    aten.embedding.default: _embedding,
    aten._grouped_mm.default: _experts,
}
