"""Steps an optimizer that treats its parameters independently, a block at a time.

The optimizer's own code runs on a twin: a shallow copy whose groups hold only the block, as real
fp32 tensors on the device. Meanwhile a thread writes the last block back and reads the next, so
each byte of a master and of its state is read once and written once.

Room comes first. What state a parameter will get is learned from a step on a tiny stand-in, so a
step that does not fit, or that the optimizer refuses, raises before anything has changed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tierflow._core import Field
from tierflow._optim.slots import Slots, handle_of, layout_for, layout_of, without_memory
from tierflow._optim.steps import Group, Stepped, begin_step, end_step
from tierflow._params.gradients import store_gradient
from tierflow._runtime.mover import Mover, Part, moving
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._runtime.sources import CPU
from tierflow._runtime.state import State
from tierflow._tensor.handle import Handle, source_of

Tensor = torch.Tensor
Optimizer = torch.optim.Optimizer

# It is the same in every placement, since an op may round the end of a tensor differently.
BLOCK_ELEMENTS = 8 << 20
# Only a whole matrix makes a larger block, and it is not read while another is in memory.
_MOST_AHEAD_ELEMENTS = 8 * BLOCK_ELEMENTS


class Rule(NamedTuple):
    step: Callable[[Any], Any]  # The optimizer's own, without hooks or decorators.
    is_elementwise: bool  # Whether it may get a large parameter in flat ranges.


@dataclass
class _Work:
    """One parameter's."""

    group: Group
    parameter: Tensor
    record: Record
    entry: dict[str, Any]
    sparse_gradient: Tensor | None
    slots: dict[str, Record] = field(default_factory=dict)


class _Piece(NamedTuple):
    work: _Work
    first: int
    elements: int

    @property
    def is_whole(self) -> bool:
        return self.elements == self.work.record.shape.numel()

    def part(self, record: Record, which: Field | None) -> Part:
        if self.is_whole:
            return Part(record, which, 0, record.shape.numel())
        return Part(record, which, self.first, self.elements)

    def parts(self) -> list[Part]:
        """What it reads: the master, the state so far, and the gradient."""
        work = self.work
        state = [slot for key, slot in work.slots.items() if key in work.entry]
        parts = [self.part(work.record, None), *(self.part(one, Field.moment1) for one in state)]
        if work.sparse_gradient is None:
            parts.append(self.part(work.record, Field.gradient))
        return parts


def step_twin(
    optimizer: Optimizer, rule: Rule, items: Sequence[tuple[Group, Tensor]], state: Any
) -> None:
    """Steps only these parameters, each under its group's options."""
    groups: dict[int, Group] = {}
    for group, parameter in items:
        groups.setdefault(id(group), {**group, "params": []})["params"].append(parameter)
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=list(groups.values()), state=state)
    for applied in ("grad_scale", "found_inf"):
        vars(twin).pop(applied, None)
    rule.step(twin)


def step(optimizer: Optimizer, rule: Rule, slots: Slots, stepped: Stepped) -> None:
    works = {
        session: [_work(optimizer, *one) for one in items] for session, items in stepped.items()
    }
    _make_room(optimizer, rule, slots, [one for some in works.values() for one in some])
    for session, some in works.items():
        for work in some:
            begin_step(work.parameter, work.record)
            if work.sparse_gradient is None:
                store_gradient(work.parameter, work.record)
        try:
            with moving(session) as mover:
                _run(optimizer, rule, session, mover, _blocks(rule, some))
        finally:
            end_step(session, [(work.parameter, work.record) for work in some])
        session.step([])


def _work(optimizer: Optimizer, group: Group, parameter: Tensor, record: Record) -> _Work:
    gradient = parameter.grad
    assert gradient is not None
    sparse = gradient.to(torch.float32) if gradient.is_sparse else None
    return _Work(group, parameter, record, optimizer.state[parameter], sparse)


def _make_room(optimizer: Optimizer, rule: Rule, slots: Slots, works: list[_Work]) -> None:
    """Afterwards each work has a slot for all the state that it has, or is about to get."""
    probes: dict[object, dict[str, torch.Size]] = {}
    entries = {work.record: without_memory(work.entry, work.record, slots) for work in works}
    wanted: dict[Record, dict[str, Tensor]] = {}
    for work in works:
        record = work.record
        if entry := entries[record]:
            wanted[record] = {
                key: layout_of(value)
                for key, value in entry.items()
                if isinstance(value, Handle) and source_of(value).field is None
            }
            continue
        kind = id(work.group), len(record.shape), work.sparse_gradient is None
        if kind not in probes:
            probes[kind] = _probe(optimizer, rule, work)
        sizes = (1, 1, *record.shape)
        layouts = {
            key: layout_for(record, [sizes[size] for size in shape])
            for key, shape in probes[kind].items()
        }
        wanted[record] = {key: one for key, one in layouts.items() if one.numel() > 1}

    taken = slots.take({owner: list(some.values()) for owner, some in wanted.items()}, entries)
    for work in works:
        record, entry = work.record, entries[work.record]
        work.entry.update(entry)
        for key, slot in zip(wanted[record], taken[record], strict=True):
            if key in entry:
                source = source_of(entry[key])
                assert isinstance(source, State)
                source.settle(slot)
            else:
                slot.retire(Field.moment1)
                work.slots[key] = slot
        work.slots |= {k: own for k, v in entry.items() if (own := slots.slot_of(v, record))}


def _probe(optimizer: Optimizer, rule: Rule, work: _Work) -> dict[str, torch.Size]:
    """The shapes of the state of a parameter whose dimension `n` has the size `n + 2`."""
    shape = tuple(range(2, len(work.record.shape) + 2))
    parameter = torch.ones(shape, dtype=torch.float32, device=work.record.session.device)
    gradient = torch.ones_like(parameter)
    parameter.grad = gradient if work.sparse_gradient is None else gradient.to_sparse()
    state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    step_twin(optimizer, rule, [(work.group, parameter)], state)
    return {key: one.shape for key, one in state[parameter].items() if isinstance(one, Tensor)}


def _blocks(rule: Rule, works: list[_Work]) -> list[list[_Piece]]:
    blocks: list[list[_Piece]] = []
    room = 0
    for piece in (piece for work in works for piece in _pieces(rule, work)):
        if piece.elements > room:
            blocks.append([])
            room = BLOCK_ELEMENTS
        blocks[-1].append(piece)
        room -= piece.elements
    return blocks


def _pieces(rule: Rule, work: _Work) -> Iterator[_Piece]:
    elements = work.record.shape.numel()
    is_flat = all(slot.shape == work.record.shape for slot in work.slots.values())
    divides = rule.is_elementwise and is_flat and work.sparse_gradient is None
    most = BLOCK_ELEMENTS if divides else elements
    return (_Piece(work, first, min(most, elements - first)) for first in range(0, elements, most))


def _run(
    optimizer: Optimizer, rule: Rule, session: Session, mover: Mover, blocks: list[list[_Piece]]
) -> None:
    # A first step adds to the entries as it goes, so what there is to read is settled here.
    reads = [[part for piece in block for part in piece.parts()] for block in blocks]
    sizes = [sum(piece.elements for piece in block) for block in blocks]
    ahead = None
    for index, block in enumerate(blocks):
        values = (ahead or mover.read(reads[index])).result()
        ahead = None
        if index + 1 < len(blocks) and max(sizes[index : index + 2]) <= _MOST_AHEAD_ELEMENTS:
            ahead = mover.read(reads[index + 1])
        mover.write(_step_block(optimizer, rule, session.device, block, values))


def _step_block(
    optimizer: Optimizer,
    rule: Rule,
    device: torch.device,
    block: list[_Piece],
    values: list[Tensor],
) -> list[tuple[Part, Tensor]]:
    """Empties `values`, which has what the pieces read. Returns what they write."""

    def next_value(piece: _Piece, record: Record) -> Tensor:
        flat = values.pop().to(device).to(torch.float32)
        return flat.as_strided(record.shape, record.stride) if piece.is_whole else flat

    values.reverse()
    state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    items = []
    for piece in block:
        work = piece.work
        master = next_value(piece, work.record)
        # Each range of a parameter starts from the same counters.
        entry = state[master] = {
            key: value.clone() if isinstance(value, Tensor) and not piece.is_whole else value
            for key, value in work.entry.items()
            if key not in work.slots
        }
        entry |= {
            key: next_value(piece, one) for key, one in work.slots.items() if key in work.entry
        }
        sparse = work.sparse_gradient
        master.grad = next_value(piece, work.record) if sparse is None else sparse
        items.append((work.group, master))

    step_twin(optimizer, rule, items, state)

    writes = []
    for piece, (_, master) in zip(block, items, strict=True):
        work, entry = piece.work, state[master]
        master.grad = None
        results: list[tuple[Record, Field | None, Tensor]] = [(work.record, None, master)]
        results += [(slot, Field.moment1, entry[key]) for key, slot in work.slots.items()]
        for record, which, result in results:
            dense = record.arrange(result, torch.float32, CPU) if piece.is_whole else result.cpu()
            writes.append((piece.part(record, which), dense))
        if piece.first + piece.elements == work.record.shape.numel():
            for key, value in entry.items():
                if key not in work.slots:
                    work.entry[key] = value
                elif key not in work.entry:
                    work.entry[key] = handle_of(State.of(work.slots[key]))
    return writes
