"""Runs an op on real tensors: leased weights, and copies of all else."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import CapacityError, Field, UsageError
from tierflow._runtime.leases import Lease
from tierflow._runtime.session import Session
from tierflow._runtime.sources import Cast, FieldSource, Source
from tierflow._tensor import inner_ops, tiles, unpacking
from tierflow._tensor.handle import PROXY_CLASSES, Handle, extent, is_dense, view_of

# The position and name of each argument that an op writes.
Places = Sequence[tuple[int, str]]
# Real values of a source, from an element on.
Part = tuple[torch.Tensor, int]
# The first element and the count.
Range = tuple[int, int]

_OVERWRITING = {f"aten::{name}_" for name in ("normal", "uniform", "fill", "zero")}


def run(written: Places, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    views: dict[Source, list[Handle]] = {}
    for handle in _handles_in([*args, *kwargs.values()]):
        views.setdefault(handle._source, []).append(handle)
        if handle._source.real is not None:
            handle._source.in_memory()
    targets = written_handles(written, args, kwargs) if written else []
    for handle in targets:
        if handle._source.field is None:
            handle._source.make_writable()
    changed = {handle._source for handle in targets if handle._source.real is None}

    parts: dict[Source, Part] = {}
    addresses: list[int] = []
    to_lease: dict[Session, dict[Source, Range]] = {}
    for source, handles in views.items():
        if (flat := source.real) is not None:
            parts[source] = flat, 0
            continue
        # One range for all views of a source, so that they alias as they should.
        first, count = _range_of(handles)
        if count == 0:
            parts[source] = torch.empty(0, dtype=source.dtype, device=source.device), 0
        elif source not in changed and (source.field is Field.weight or type(source) is Cast):
            record = source.record
            if (lent := record.session.blocks.lent(record)) is not None:
                parts[source] = lent[first : first + count].to(source.dtype), first
                addresses.append(lent.data_ptr())
            else:
                to_lease.setdefault(record.session, {})[source] = first, count
        elif source in changed and _overwrites(op, handles):
            parts[source] = torch.empty(count, dtype=source.dtype, device=source.device), first
        else:
            parts[source] = source.read(first, count, source.device), first

    leases: list[Lease] = []
    try:
        for session, ranges in to_lease.items():
            try:
                addresses += _lease(session, ranges, leases, parts)
            except CapacityError as refusal:
                if session.blocks.make_way():
                    _release(leases)
                    return run(written, op, args, kwargs)
                if not tiles.takes_copies(op, any(one.record.is_packed for one in ranges)):
                    _release(leases)
                    return tiles.run(op, args, kwargs, refusal)
                for source, (first, count) in ranges.items():
                    parts[source] = source.read(first, count, source.device), first
        real = {
            id(handle): view_of(handle, *parts[source])
            for source, handles in views.items()
            for handle in handles
        }

        def to_real(tensor: torch.Tensor) -> torch.Tensor:
            return real.get(id(tensor), tensor)

        kernel = _kernel_of(op)
        result = kernel(*_map(to_real, args), **{k: _map(to_real, v) for k, v in kwargs.items()})
        back = {id(real[id(handle)]): handle for handle in targets}
        result = _map(
            lambda out: back[id(out)] if id(out) in back else _own(out, addresses), result
        )
    finally:
        _release(leases)

    for handle in targets:
        if not _has_same_layout(real[id(handle)], handle):
            raise UsageError(f"{op} would resize {handle._source.record.name}")
        handle._source.wrote()
    for source in changed:
        assert isinstance(source, FieldSource)
        source.write(parts[source][1], parts[source][0])
    return result


@functools.cache
def _kernel_of(op: Any) -> Callable[..., Any]:
    kernel = unpacking.kernel_of(op)
    # An op of PyTorch's may be part of one for which autocast has stepped aside, and nothing tells.
    # `_integrations/pytorch.py` lists the few that call others which it would cast.
    return kernel if op.namespace == "aten" else inner_ops.as_for_plain_tensors(op, kernel)


def _has_same_layout(real: torch.Tensor, handle: Handle) -> bool:
    """A kernel that resizes its `out` and gives it the old shape back leaves it dense."""
    strides = zip(handle.shape, real.stride(), handle.stride(), strict=False)
    is_alike = handle.numel() == 0 or all(size == 1 or new == old for size, new, old in strides)
    return real.shape == handle.shape and is_alike


def written_handles(written: Places, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Handle]:
    return _handles_in(args[i] if i < len(args) else kwargs.get(name) for i, name in written)


def _handles_in(values: Iterable[Any]) -> list[Handle]:
    handles = []
    for value in values:
        if type(value) in PROXY_CLASSES:
            handles.append(value)
        elif type(value) in (list, tuple):
            handles += _handles_in(value)
    return handles


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    return value


def _range_of(handles: list[Handle]) -> Range:
    firsts, ends = zip(*map(extent, handles), strict=True)
    return min(firsts), max(ends) - min(firsts)


def _overwrites(op: Any, handles: list[Handle]) -> bool:
    """Whether the op sets every element in the range of its only view, and reads none."""
    target = handles[0]
    return (
        len(handles) == 1
        and _torch.schema(op).name in _OVERWRITING
        and target.dtype == target._source.dtype
        and is_dense(target)
    )


def _lease(
    session: Session, ranges: dict[Source, Range], leases: list[Lease], parts: dict[Source, Part]
) -> list[int]:
    lease, flats = session.lease([(source.record, *part) for source, part in ranges.items()])
    leases.append(lease)
    for (source, (first, _)), flat in zip(ranges.items(), flats, strict=True):
        parts[source] = flat.to(source.dtype) if type(source) is Cast else flat, first
    return [flat.data_ptr() for flat in flats]


def _release(leases: list[Lease]) -> None:
    while leases:
        leases.pop().release()


def _own(output: torch.Tensor, leased: list[int]) -> torch.Tensor:
    """An output must not alias memory that the lease gives back."""
    if not leased or type(output) is not torch.Tensor:
        return output
    if output.layout != torch.strided or output.untyped_storage().data_ptr() in leased:
        return output.clone()
    return output
