"""Keeps the tensors in an optimizer's `state` in the tiers, whatever they stand for.

Each gets a slot: a record that holds nothing else, and belongs to one parameter. A slot is used
again when the optimizer replaces its tensor with another of that layout, so that a steady run never
plans again. Scalars stay real.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import Field
from tierflow._runtime.record import Record
from tierflow._runtime.session import Member, Session
from tierflow._runtime.state import WORD_BYTES, NewState, State
from tierflow._tensor.handle import Handle, is_dense, make_handle, source_of

Tensor = torch.Tensor
# For each parameter's record, containers of any kind with its state in them.
Entries = Mapping[Record, Any]


class Slots:
    """Those of one optimizer."""

    def __init__(self) -> None:
        self._owned: dict[Record, list[Record]] = {}

    def slot_of(self, value: Any, owner: Record) -> Record | None:
        """The one of the owner's slots that the value lies in."""
        source = source_of(value) if isinstance(value, Handle) else None
        if isinstance(source, State) and source.field is not None:
            return source.record if source.record in self._owned.get(owner, ()) else None
        return None

    def take(
        self, wanted: Mapping[Record, Sequence[Tensor]], entries: Entries
    ) -> dict[Record, list[Record]]:
        """A slot for each layout, none of which `entries` uses, and room for each owner's master.

        All or nothing, and changes no value.
        """
        found: dict[Record, list[Any]] = {}
        missing: dict[Member, list[tuple[Record, int, NewState]]] = {}
        for owner, layouts in wanted.items():
            used = [self.slot_of(one, owner) for one in tensors_in(entries.get(owner))]
            free = [one for one in self._owned.get(owner, ()) if one not in used]
            found[owner] = []
            for index, layout in enumerate(layouts):
                slot = next((one for one in free if _suits(one, layout)), None)
                found[owner].append(slot)
                if slot is None:
                    new = NewState(f"optimizer state of {owner.name}", layout)
                    missing.setdefault(owner.member, []).append((owner, index, new))
                else:
                    free.remove(slot)

        needs: dict[Session, list[tuple[Record, int]]] = {}
        for owner in wanted:
            # Adagrad makes entries for frozen parameters too.
            needs.setdefault(owner.session, []).extend([] if owner.is_packed else [(owner, 0)])
        added = [
            (owner, index, slot)
            for member, asked in missing.items()
            for (owner, index, _), slot in zip(
                asked, member.add([new for _, _, new in asked]), strict=True
            )
        ]
        for owner, index, slot in added:
            found[owner][index] = slot
            needs[owner.session].append((slot, 1))
        for session, some in needs.items():
            session.reserve(some)
        for owner, _, slot in added:
            self._owned.setdefault(owner, []).append(slot)
        return found

    def absorb(self, entries: Entries) -> None:
        """Moves the loose tensors into slots. Each stays the same object, and becomes a handle."""
        loose = {owner: loose_in(entry) for owner, entry in entries.items()}
        wanted = {owner: list(map(layout_of, some)) for owner, some in loose.items() if some}
        for owner, slots in self.take(wanted, entries).items():
            for tensor, slot in zip(loose[owner], slots, strict=True):
                if not isinstance(tensor, Handle):
                    _make_lazy(tensor, owner)
                if (source := source_of(tensor)).field is None:  # Entries may share one.
                    assert isinstance(source, State)
                    source.settle(slot)

    def keep_only(self, entries: Entries) -> None:
        """Frees the slots that `entries` does not use."""
        self._owned = {
            owner: list(dict.fromkeys(filter(None, (self.slot_of(one, owner) for one in tensors))))
            for owner, tensors in ((owner, tensors_in(one)) for owner, one in entries.items())
        }


def lazy(
    owner: Record,
    shape: Sequence[int],
    load: Callable[[], Tensor],
    dtype: torch.dtype = torch.float32,
) -> Handle:
    """A loose tensor on the owner's device that takes no memory. Each read calls `load`."""
    return handle_of(State(owner, layout_for(owner, shape, dtype), owner.session.device, load))


def handle_of(source: State) -> Handle:
    with torch.inference_mode(False):
        return make_handle(source, source.layout.shape, source.layout.stride(), 0, source.dtype)


def layout_for(owner: Record, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """State of the parameter's shape has its order of elements too."""
    if tuple(shape) == owner.shape:
        return torch.empty_strided(owner.shape, owner.stride, dtype=dtype, device="meta")
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def layout_of(tensor: Tensor) -> Tensor:
    source = source_of(tensor) if isinstance(tensor, Handle) else None
    if isinstance(source, State):
        return source.layout
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def is_large(value: Any) -> bool:
    """Whether it is a tensor that a slot could hold a copy of."""
    return _is_array(value) and fills_words(value)


def fills_words(layout: Tensor) -> bool:
    return layout.numel() * layout.dtype.itemsize % WORD_BYTES == 0


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def loose_in(entry: Any) -> list[Tensor]:
    """The tensors that are outside the tiers, and can move there without anyone noticing."""
    found: dict[int, Tensor] = {}
    for tensor in filter(is_large, tensors_in(entry)):
        if isinstance(tensor, Handle):
            if isinstance(source := source_of(tensor), State) and source.field is None:
                found[id(source)] = tensor
        # A write through another view would no longer reach it, and attributes mark special memory.
        elif is_dense(tensor) and _is_alone(tensor) and not vars(tensor):
            found[id(tensor)] = tensor
    return list(found.values())


def without_memory(value: Any, owner: Record, slots: Slots) -> Any:
    """A copy of an entry with lazy fp32 copies of its floating-point tensors, if they need them."""
    if type(value) in (list, tuple):
        return type(value)(without_memory(item, owner, slots) for item in value)
    if isinstance(value, dict):
        return {key: without_memory(item, owner, slots) for key, item in value.items()}
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    if value.numel() == 1 and (isinstance(value, Handle) or value.dtype.itemsize < WORD_BYTES):
        return value.to(owner.session.device, torch.float32, copy=True)
    if not _is_array(value):
        return value
    if isinstance(value, Handle) and value.stride() == layout_for(owner, value.shape).stride():
        source = source_of(value)
        is_whole = (value.numel(), value.dtype) == (source.elements, torch.float32)
        is_lazy = isinstance(source, State) and source.field is None and source.record is owner
        if is_whole and source.dtype == value.dtype and (is_lazy or slots.slot_of(value, owner)):
            return value
    return lazy(owner, value.shape, lambda: value)


def _is_array(value: Any) -> bool:
    return (
        type(value) in (Tensor, Handle)
        and value.layout == torch.strided
        and value.numel() > 1
        and not (value.requires_grad or value.is_meta)
    )


def _is_alone(tensor: Tensor) -> bool:
    return _torch.storage_users(tensor.untyped_storage()) == 1


def _suits(slot: Record, layout: Tensor) -> bool:
    return (slot.shape, slot.stride, slot.dtype) == (layout.shape, layout.stride(), layout.dtype)


def _make_lazy(tensor: Tensor, owner: Record) -> None:
    source = State(owner, layout_of(tensor), tensor.device, lambda: other)
    other = handle_of(source)
    _torch.swap_bare(tensor, other)
    tensor.__class__, other.__class__ = Handle, Tensor  # type: ignore[assignment]
    del vars(other)["_source"]
    vars(tensor)["_source"] = source


def is_settled(value: Any) -> bool:
    """Whether it is all of a slot, in a form that a save can stream."""
    if not isinstance(value, Handle) or not isinstance(source := source_of(value), State):
        return False
    is_whole = (value.shape, value.dtype) == (source.record.shape, torch.float32)
    is_plain = source.dtype == torch.float32 and source.layout.is_contiguous()
    return source.field is Field.moment1 and is_whole and is_plain and value.is_contiguous()
