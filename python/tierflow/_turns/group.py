"""Passes the baton among the micro-batches of one group.

It goes to whichever is furthest behind, and among those at the same stop to the first. A round is
the turns that are taken at one stop. Only the holder of the baton touches the group, but for
`fail`.
"""

import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, Protocol

import torch

from tierflow._core import Error, UsageError
from tierflow._runtime.session import Session
from tierflow._turns.generators import Generators
from tierflow._turns.needs import Saved, largest_bytes
from tierflow._turns.route import Numbering, Route
from tierflow._turns.state import Watch
from tierflow._turns.threads import Surroundings, Threads
from tierflow._turns.ties import Graph, PartialSums

Tensor = torch.Tensor

_CANNOT_START_AGAIN = (
    "micro-batch {} has to start again, because an earlier one changed the model, but it has "
    "written to its batch; let loss_of work on a copy of the batch, and call zero_grad"
)


class Step(Protocol):
    session: Session
    generators: Generators
    numbering: Numbering
    threads: Threads

    def work(self, index: int) -> None: ...
    def renew(self, index: int) -> bool: ...


class Room(NamedTuple):
    together: int
    stashes: bool
    stops_at_parts: bool


class _Stopped(BaseException):
    """Unwinds a micro-batch, past the user's `except Exception`."""


class Group:
    """A block's input of more than `most_input_bytes` was not planned for, and ends the turns."""

    def __init__(
        self,
        step: Step,
        indices: Sequence[int],
        watch: Watch,
        room: Room,
        has_ties: bool,
        most_input_bytes: float | None,
    ) -> None:
        self.step, self.watch, self.room, self.has_ties = step, watch, room, has_ties
        self.most_input_bytes = most_input_bytes
        self.largest_input_bytes = 0
        self.is_plain = False  # Whether each now runs to its end before the next goes on.
        self.failure: BaseException | None = None
        self.runners = [_Runner(self, place, index) for place, index in enumerate(indices)]
        self.last_to_add: dict[int, int] = {}  # By a parameter's id, the place of a runner.
        self._surroundings = Surroundings(step.session.device)
        self._round: tuple[int, ...] | None = None
        self._turn = 0
        self._lock = threading.Lock()
        self._over = threading.Event()

    def run(self) -> None:
        """Raises the first exception of any, once all have stopped."""
        try:
            self.pass_baton()
            self._over.wait()
        except BaseException as interruption:
            self.fail(interruption)
        runtime = self.step.session.runtime
        try:
            if self.failure is not None:
                self.step.threads.end()
                with suppress(Error):
                    runtime.begin_turn(0, False)
                raise self.failure
            runtime.begin_turn(0, False)
        finally:
            # A traceback and the runners would keep the graphs alive.
            self.failure = None
            self.runners.clear()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error

    def pass_baton(self, holder: "_Runner | None" = None) -> bool:
        """False if `holder` keeps it."""
        try:
            return self._give(self._choose(), holder)
        except BaseException as error:
            self.fail(error)
            return self._give(None, holder)

    def _give(self, runner: "_Runner | None", holder: "_Runner | None") -> bool:
        with self._lock:
            if self.failure is not None:
                runner = next((one for one in self.runners if one.is_under_way), None)
            if runner is None:
                self._over.set()
            elif runner is holder:
                return False
            elif runner.is_under_way:
                runner.wake.release()
            else:
                self.step.threads.submit(runner.place, lambda: runner.main(self._surroundings))
        return True

    def _choose(self) -> "_Runner | None":
        left = [one for one in self.runners if not one.is_done]
        if not left or self.failure is not None:
            return None
        if self.is_plain:
            self.step.session.runtime.begin_turn(0, False)
            return next((one for one in left if one.must_start_again), left[0])
        positions = [(one.position(), one.place) for one in left if not one.is_held_up()]
        position, place = min(positions)
        self._turn = self._turn + 1 if position == self._round else 0
        self._round = position
        more_follow = sum(one == position for one, _ in positions) > 1
        self.step.session.runtime.begin_turn(self._turn, more_follow)
        return self.runners[place]


class _Runner(Route):
    """One micro-batch. `place` counts within the group, and `index` within the step."""

    def __init__(self, group: Group, place: int, index: int) -> None:
        super().__init__(group.step.numbering, group.room.stops_at_parts)
        self.place, self.index = place, index
        self.wake = threading.Semaphore(0)
        self.is_under_way = self.is_done = self.must_start_again = False
        self._group, self._step = group, group.step
        self._saved: Saved | None = None
        self._loss: Tensor | None = None
        self._graph: Graph | None = None
        self._sums: PartialSums | None = None
        self._awaited: Tensor | None = None  # The parameter that it is about to add to.

    def main(self, surroundings: Surroundings) -> None:
        group = self._group
        self.is_under_way = True
        try:
            surroundings.run(self._run)
            self.is_done = True
        except BaseException as error:
            # Autograd may have wrapped the exception that stopped it.
            if not self.must_start_again:
                group.fail(error)
            elif not self._step.renew(self.index):
                group.fail(UsageError(_CANNOT_START_AGAIN.format(self.index + 1)))
        finally:
            self.arrive()
            self._saved = self._loss = self._graph = self._sums = self._awaited = None
            self.is_under_way = self.must_start_again = False
            try:
                self._hand_over()
            except BaseException as error:
                group.fail(error)
            group.pass_baton()

    def _run(self) -> None:
        step = self._step
        self._take_over()
        self._raise_if_stopped()
        step.generators.start(self.index)
        self.set_out()
        self._saved = Saved(step.session) if self._group.room.stashes else None
        with (
            torch.autograd.set_multithreading_enabled(False),
            self._saved.taken_over() if self._saved else nullcontext(),
        ):
            step.work(self.index)
            if self._sums is not None:
                self._sums.add_to_gradients()
        step.generators.end(self.index)

    def stop(self, inputs: Any) -> None:
        group = self._group
        self._raise_if_stopped()
        if group.is_plain or not self._step.session.blocks.may_hand_over():
            return
        if not self.in_backward:
            if group.most_input_bytes is not None:
                group.largest_input_bytes = max(group.largest_input_bytes, largest_bytes(inputs))
            if group.watch.change():
                # If no earlier one has a forward pass left, it may yet put the change back.
                if not all(one.in_backward for one in group.runners[: self.place]):
                    self._fall_into_line()
                return
            group.is_plain = group.largest_input_bytes > (group.most_input_bytes or 0)
        elif self.is_in_a_call and group.watch.change():
            return  # A recomputation repeats the changes of its forward pass.
        if self._sums is not None:
            self._sums.add_to_gradients()
        self._wait()

    def before_backward(self, loss: Tensor) -> None:
        if not self.is_running_here():
            return
        if not self._group.is_plain and self._group.watch.change():
            self._fall_into_line()
        super().before_backward(loss)
        self._loss, self._graph = loss, None
        if self._group.has_ties and not self._group.is_plain:
            self._sums = PartialSums(self._graph_of(loss))

    def before_gradient(self, parameter: Tensor) -> None:
        """Micro-batches that have taken different paths may come here out of order."""
        group = self._group
        # Several ranks round differently anyway, and their batons must pass alike.
        if not self.is_running_here() or self._step.session.ranks.size > 1:
            return
        self._awaited = parameter
        if self.is_held_up() and not group.watch.change():
            self._wait()
            if self.in_backward and self.block is not None and not self.block.calls_others:
                self._step.session.blocks.reach(self.block)
        self._awaited = None
        group.last_to_add[id(parameter)] = max(self.place, group.last_to_add.get(id(parameter), 0))

    def is_held_up(self) -> bool:
        if (parameter := self._awaited) is None:
            return False
        first = self._group.last_to_add.get(id(parameter), -1) + 1
        return any(one.may_add_to(parameter) for one in self._group.runners[first : self.place])

    def may_add_to(self, parameter: Tensor) -> bool:
        if self.is_done:
            return False
        return self._loss is None or self._graph_of(self._loss).may_reach(parameter)

    def _graph_of(self, loss: Tensor) -> Graph:
        self._graph = self._graph or Graph(loss)
        return self._graph

    def _fall_into_line(self) -> None:
        """It has made a change that earlier ones must not see, and that later ones have missed."""
        group = self._group
        group.is_plain = True
        for later in group.runners[self.place + 1 :]:
            later.must_start_again = later.is_under_way and not later.in_backward
        redo = group.watch.undo()
        try:
            self._wait()
        finally:
            redo()

    def _wait(self) -> None:
        step = self._step
        if self._saved is not None:
            self._saved.before_waiting()
        step.generators.pause(self.index)
        self._hand_over()
        torch.clear_autocast_cache()  # A cast in it belongs to this one's graph.
        if self._group.pass_baton(self):
            self.wake.acquire()
        self._take_over()
        step.generators.resume(self.index)
        self._raise_if_stopped()

    def _hand_over(self) -> None:
        """A block that has called others is still leased. Nobody may wait for that to end."""
        self._step.session.blocks.hand_over()
        self._step.session.leases.hand_over()

    def _take_over(self) -> None:
        session = self._step.session
        session.leases.take_over()
        session.blocks.order = self
        session.blocks.is_mine()

    def _raise_if_stopped(self) -> None:
        if self._group.failure is not None or self.must_start_again:
            raise _Stopped
