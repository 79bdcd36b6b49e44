"""Measures what a micro-batch holds while it waits, by running one alone."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from tierflow import _torch
from tierflow._params.blocks import Block
from tierflow._params.leased import pack_in_place, unpack_in_place
from tierflow._params.parameters import record_of
from tierflow._runtime.activations import Activations
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._turns.route import Numbering, Route, tensors_in
from tierflow._turns.state import Watch, is_harmless_hook
from tierflow._turns.ties import Graph

Tensor = torch.Tensor


@dataclass
class Needs:
    """Those of a micro-batch with `batch_elements`, as `Runtime.plan_turns` takes them."""

    batch_elements: int
    turns: list["weakref.WeakSet[Record]"] = field(default_factory=list)
    saved_bytes: list[int] = field(default_factory=list)
    live_bytes: int = 0
    live_bytes_in_parts: int | None = None  # If any block was leased in parts.
    input_bytes: int = 0  # The largest input of a block.
    has_ties: bool = False

    def records(self) -> list[list[int]]:
        turns = {frozenset(one.id for one in turn if not one.member.closed) for turn in self.turns}
        return [list(turn) for turn in turns]

    def scaled(self, factor: float) -> "Needs":
        in_parts = self.live_bytes_in_parts
        return replace(
            self,
            saved_bytes=[int(factor * one) for one in self.saved_bytes],
            live_bytes=int(factor * self.live_bytes),
            live_bytes_in_parts=in_parts and int(factor * in_parts),
            input_bytes=int(factor * self.input_bytes),
        )


def largest_bytes(inputs: Any) -> int:
    return max((one.numel() * one.itemsize for one in tensors_in(inputs, depth=3)), default=0)


class Saved(Activations):
    """What one micro-batch saves for backward.

    Unless the user has asked for offloaded activations, they leave only when it is about to wait,
    so those of the head, which are the largest and are needed at once, never do.
    """

    def __init__(self, session: Session) -> None:
        super().__init__(session.runtime, session.device)
        self._is_eager = bool(session.config.activation_memory)

    def stash_unused(self) -> None:
        if self._is_eager:
            super().stash_unused()

    def before_waiting(self) -> None:
        super().stash_unused()

    @contextmanager
    def taken_over(self) -> Iterator[None]:
        has_begun = self.begin()
        try:
            yield
        finally:
            if has_begun:
                _torch.pop_saved_hooks()


class _Counted(Saved):
    def __init__(self, session: Session, count: Callable[[torch.UntypedStorage], None]) -> None:
        super().__init__(session)
        self._count = count

    def _stash(self, memory: Any, storage: torch.UntypedStorage) -> None:
        self._count(storage)
        if self._is_eager:
            super()._stash(memory, storage)


class _Sample(NamedTuple):
    """What a micro-batch holds at one moment, beside what could be stashed."""

    storages: list[tuple[weakref.ref[torch.UntypedStorage], int]]
    allocated_bytes: int  # On a GPU, by all of PyTorch.


class Scout(Route):
    """`obstacle` says why micro-batches like this one cannot take turns."""

    def __init__(
        self, session: Session, numbering: Numbering, watch: Watch, batch_elements: int
    ) -> None:
        super().__init__(numbering)
        self.needs = Needs(batch_elements, [weakref.WeakSet()])
        self.obstacle: str | None = None
        self._device, self._watch, self._blocks = session.device, watch, session.blocks
        self._saved = _Counted(session, self._count_saved)
        self._stashable: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._at_stops: list[_Sample] = []
        self._at_parts: list[_Sample] = []
        self._first_bytes = self._allocated_bytes()
        self._tied_bytes = 0  # Gradients that wait in autograd here, but not in a group.

    def run(self, work: Callable[[], object]) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._saved.taken_over())
            if _torch.saved_hooks_are_allowed():
                pack, unpack = _torch.saved_hooks() or (pack_in_place, unpack_in_place)
                _torch.push_saved_hooks(functools.partial(self._pack, pack), unpack)
                stack.callback(_torch.pop_saved_hooks)
            self.set_out()
            stack.callback(self.arrive)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            work()
        self._check_state()
        self.needs.live_bytes = self._most_live_bytes(self._at_stops)
        if self._at_parts:
            self.needs.live_bytes_in_parts = self._most_live_bytes(self._at_stops + self._at_parts)

    def stop(self, inputs: Any) -> None:
        self.needs.input_bytes = max(self.needs.input_bytes, largest_bytes(inputs))
        self.needs.turns.append(weakref.WeakSet())
        self._sample(inputs, self._at_stops)

    def pass_part(self, inputs: Any) -> None:
        self._sample(inputs, self._at_parts)

    def _sample(self, inputs: Any, samples: list[_Sample]) -> None:
        for tensor in tensors_in(inputs, depth=6):
            self._see(tensor)
        if self.in_backward or self._watch.change() is None:
            self._saved.before_waiting()
            if self._blocks.may_hand_over():  # One that waits holds no block, nor its gradients.
                self._blocks.hand_over()
                self._blocks.is_mine()
            live = [(weakref.ref(one), one.nbytes()) for one in self._seen - self._stashable]
            gone_bytes = sum(self.needs.saved_bytes) + self._tied_bytes
            samples.append(_Sample(live, self._allocated_bytes() - gone_bytes))

    def _most_live_bytes(self, samples: list[_Sample]) -> int:
        """What outlives the micro-batch, such as a weight or its batch, is no cost of waiting."""
        lasting_bytes = max(self._allocated_bytes(), self._first_bytes)
        most = 0
        for storages, allocated_bytes in samples:
            seen_bytes = sum(size for one, size in storages if one() is None)
            most = max(most, seen_bytes, allocated_bytes - lasting_bytes)
        return most + self.needs.input_bytes  # In backward, a gradient of that size waits too.

    def after_forward(self, block: Block, output: Any) -> None:
        super().after_forward(block, output)
        if self.is_running_here():
            self.needs.turns[-1].update(block.records)
            for tensor in tensors_in(output):
                self._see(tensor)

    def before_backward(self, loss: Tensor) -> None:
        if self.in_backward:
            self.obstacle = "a micro-batch has several backward passes"
        super().before_backward(loss)
        self._check_state()
        tied = Graph(loss).tied()
        self.needs.has_ties, self._tied_bytes = bool(tied), sum(one.nbytes for one in tied)
        hooks = (hook for one in tied for hook in _torch.tensor_hooks(one).values())
        if not all(map(is_harmless_hook, hooks)):
            self.obstacle = "a tied weight has a hook, which needs its gradient whole"

    def before_gradient(self, parameter: Tensor) -> None:
        if not self.in_backward:
            self.obstacle = "a micro-batch has several backward passes"
        if (record := record_of(parameter)) is not None:
            self.needs.turns[-1].add(record)

    def _check_state(self) -> None:
        if self.obstacle is None and (name := self._watch.change() or self._watch.overwritten()):
            self.obstacle = f"each micro-batch changes {name}"

    @_torch.untraced
    def _pack(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        self._see(tensor)
        return pack(tensor)

    def _see(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and tensor.device == self._device and _torch.has_storage(tensor):
            self._seen.add(tensor.untyped_storage())

    def _count_saved(self, storage: torch.UntypedStorage) -> None:
        self._stashable.add(storage)
        self.needs.saved_bytes.append(storage.nbytes())

    def _allocated_bytes(self) -> int:
        on_gpu = self._device.type == "cuda" and torch.cuda.get_allocator_backend() != "pluggable"
        return torch.cuda.memory_allocated(self._device) if on_gpu else 0
