"""Divides the micro-batches of a step into those that run alone and groups that take turns.

One runs alone, as a scout, whenever nothing is known about its like: in the first step, after a
change of mode, or when it is much larger than any before. The runtime then says how many there is
room for. Several ranks take each of these decisions together.
"""

import copy
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import torch

from tierflow import _torch
from tierflow._core import MOST_TOGETHER, UsageError
from tierflow._params.loans import Order
from tierflow._runtime.session import Session
from tierflow._turns.generators import Generators
from tierflow._turns.group import Group, Room
from tierflow._turns.needs import Needs, Scout
from tierflow._turns.route import Numbering, tensors_in
from tierflow._turns.state import Reach, Watch, hook_in_the_way
from tierflow._turns.threads import Threads

Result = TypeVar("Result")

_MOST_GROWTH = 1.25  # A batch may be this much larger than the one that was measured.
_MOST_SCOUTS = 2  # In a row. The first may only have filled a cache.
_STEPS_WITHOUT_SCOUTS = 32  # After those have found an obstacle.
_MOST_MODES = 8
_NOTE = "accumulate"


class _Memory:
    """What a session keeps from step to step. It must not keep the session alive."""

    def __init__(self, session: Session) -> None:
        self.numbering = Numbering()
        self.threads = Threads(session.device)
        self.needs: dict[object, Needs] = {}  # By the function and the model's mode.
        self.obstacles: dict[object, Iterator[str]] = {}  # The same, for each of some steps.
        self.is_in_use = False
        weakref.finalize(session, self.threads.end, wait=False)
        session.at_close.append(self.threads.end)


_memories: weakref.WeakKeyDictionary[Session, _Memory] = weakref.WeakKeyDictionary()


def note_plain_order(session: Session, why: str) -> None:
    session.notes[_NOTE] = f"micro-batches run in the plain order, because {why}"


class Step(Generic[Result]):
    """`run_one` does a batch's passes, and tells `session.blocks.order` of the backward one.

    Steps of one `kind` share what has been measured.
    """

    def __init__(
        self,
        session: Session,
        batches: Sequence[Any],
        run_one: Callable[[Any], Result],
        kind: object,
        reach: Reach,
    ) -> None:
        if session not in _memories:
            _memories[session] = _Memory(session)
        self.session, self._memory = session, _memories[session]
        self.numbering, self.threads = self._memory.numbering, self._memory.threads
        self.generators = Generators(session.device)
        self._batches, self._run_one, self._kind = list(batches), run_one, kind
        self._untouched = list(map(_shallow_copy, batches))
        self._versions = list(map(_versions, batches))
        roots = {**reach.roots, **_shared_by(batches)}
        self._reach = Reach(roots, [*reach.unwatched, *batches], reach.ignored)
        self._results: dict[int, Result] = {}
        self._sizes: list[int] = []
        self._watch: Watch | None = None
        self._failed_scouts = 0

    def run(self) -> list[Result]:
        if self._memory.is_in_use:
            raise UsageError("accumulate is already running for this model; calls cannot overlap")
        self._memory.is_in_use, self.session.hint.is_open = True, False
        try:
            may_take_turns = self._agree_on_sizes()
            while may_take_turns and len(self._results) < len(self._batches):
                may_take_turns = self._advance(len(self._results))
            for index in range(len(self._results), len(self._batches)):
                self._run_alone(index, self.work)
        finally:
            self._memory.is_in_use = False
            self.session.blocks.order = Order()
            self.generators.close()
        return [self._results[index] for index in range(len(self._batches))]

    def work(self, index: int) -> None:
        self._results[index] = self._run_one(self._batches[index])

    def renew(self, index: int) -> bool:
        """For one that is to start again. False if it has written into its batch's tensors."""
        self._batches[index] = _shallow_copy(self._untouched[index])
        return _versions(self._batches[index]) == self._versions[index]

    def _agree_on_sizes(self) -> bool:
        """False if there can be no turns."""
        if all(member.config.blocks == () for member in self.session.members):
            return False
        own = [sum(one.numel() for one in tensors_in(batch)) for batch in self._batches]
        everyone = self.session.ranks.gather(own)
        self._sizes = list(map(max, zip(*everyone, strict=False)))
        return len(set(map(len, everyone))) == 1 and len(own) > 1

    def _advance(self, first: int) -> bool:
        """Runs the next one or more. False if the rest are to run in the plain order."""
        watch = self._watch = self._watch or Watch(self.session, self._reach)
        mode = self._kind, watch.flags(), torch.is_autocast_enabled(self.session.device.type)
        needs = self._memory.needs.get(mode)
        obstacle = next(self._memory.obstacles.get(mode, iter(())), None)
        obstacle = obstacle or hook_in_the_way(watch.modules, watch.parameters())
        everyone = self.session.ranks.gather([obstacle, needs.batch_elements if needs else -1])
        if self._is_ruled_out([one for one, _ in everyone]):
            return False

        measured = min(one for _, one in everyone)
        sizes = self._sizes[first:]
        count = next(
            (i for i, one in enumerate(sizes) if one > _MOST_GROWTH * measured), len(sizes)
        )
        if needs is None or measured < 0:
            return self._scout(first, mode)
        # Attention's activations may grow with the square of the length.
        # A batch without tensors, such as a file's name, shows its size only at the blocks.
        growth = max([measured, *sizes[:count]]) / measured if measured else _MOST_GROWTH
        room = self._plan(needs.scaled(growth**2))
        if room.together == 1:
            return False
        if count == 0:
            return self._scout(first, mode)
        count = math.ceil(count / math.ceil(count / room.together))
        most_bytes = None if needs.batch_elements else _MOST_GROWTH * needs.input_bytes
        group = Group(self, range(first, first + count), watch, room, needs.has_ties, most_bytes)
        with (
            self._reducing_after(first + count - 1),
            self.session.ranks.as_one_pass(self.session),
            _announcing_gradients(self.session, watch),
        ):
            group.run()
        self.session.blocks.order = Order()
        if most_bytes and group.largest_input_bytes > most_bytes:
            self._memory.needs[mode] = needs.scaled(group.largest_input_bytes / needs.input_bytes)
        if watch.change():
            self._watch = None
            del self._memory.needs[mode]
        return True

    def _is_ruled_out(self, obstacles: list[str | None]) -> bool:
        if obstacle := next(filter(None, obstacles), None):
            note_plain_order(self.session, obstacle)
        return obstacle is not None

    def _plan(self, needs: Needs) -> Room:
        session, count = self.session, min(len(self._batches), MOST_TOGETHER)

        def ask(live_bytes: int) -> tuple[int, bool, bool]:
            live_bytes += self.threads.own_bytes()
            with session.leases.alone():
                turns = needs.records()
                return session.runtime.plan_turns(count, turns, needs.saved_bytes, live_bytes)

        together, stashes, holds_blocks = ask(needs.live_bytes)
        if together == 1 or holds_blocks:
            return Room(together, stashes, stops_at_parts=False)
        if None in session.ranks.gather(in_parts := needs.live_bytes_in_parts) or in_parts is None:
            return Room(together, stashes, stops_at_parts=False)
        together, stashes, _ = ask(in_parts)
        return Room(together, stashes, stops_at_parts=True)

    def _scout(self, index: int, mode: object) -> bool:
        watch, self._watch = Watch(self.session, self._reach, compares_values=True), None
        scout = Scout(self.session, self.numbering, watch, self._sizes[index])
        self.session.blocks.order = scout
        with _announcing_gradients(self.session, watch):
            self._run_alone(index, lambda index: scout.run(functools.partial(self.work, index)))
        self.session.blocks.order = Order()

        known, obstacles = self._memory.needs, self.session.ranks.gather(scout.obstacle)
        known.pop(mode, None)
        if any(obstacles):
            self._failed_scouts += 1
            if self._failed_scouts < _MOST_SCOUTS:
                return True
            obstacle = next(filter(None, obstacles))
            self._memory.obstacles = {mode: itertools.repeat(obstacle, _STEPS_WITHOUT_SCOUTS)}
            return not self._is_ruled_out(obstacles)
        self._failed_scouts, known[mode] = 0, scout.needs
        if len(known) > _MOST_MODES:
            del known[next(iter(known))]
        self.session.notes.pop(_NOTE, None)
        self.session.make_room()
        return True

    def _run_alone(self, index: int, work: Callable[[int], None]) -> None:
        with self._reducing_after(index):
            self.generators.start(index)
            work(index)
            self.generators.end(index)

    def _reducing_after(self, index: int) -> AbstractContextManager[None]:
        is_last = index == len(self._batches) - 1
        return nullcontext() if is_last else self.session.ranks.without_reduction()


@contextmanager
def _announcing_gradients(session: Session, watch: Watch) -> Iterator[None]:
    """Before all other hooks, since those may count on the addition that follows them."""

    def announce(parameter: torch.Tensor, _gradient: object) -> None:
        session.blocks.order.before_gradient(parameter)

    handles = []
    try:
        for parameter in watch.parameters():
            if parameter.requires_grad and parameter.is_leaf:
                hooks = _torch.tensor_hooks(parameter)
                others = {key: hooks.pop(key) for key in list(hooks)}
                handles.append(parameter.register_hook(functools.partial(announce, parameter)))
                _torch.tensor_hooks(parameter).update(others)
        yield
    finally:
        for handle in handles:
            handle.remove()


def _shallow_copy(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch


def _versions(batch: Any) -> list[int]:
    return [_torch.version(one) for one in tensors_in(batch) if not one.is_inference()]


def _shared_by(batches: Sequence[Any]) -> dict[str, object]:
    """What several batches hold, such as one cache, is state."""
    found: dict[int, tuple[str, object]] = {}
    counts: Counter[int] = Counter()
    for batch in batches[:MOST_TOGETHER]:
        if isinstance(batch, Mapping | tuple):
            for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
                found[id(value)] = f"batch[{key!r}]", value
                counts[id(value)] += 1
    return dict(found[key] for key, count in counts.items() if count > 1)
