"""With several ranks, a backward pass has a start and an end.

Inside one, other ranks' gradients arrive for any parameter, also one that this rank never used.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident

import torch

from tierflow import _core, _torch
from tierflow._core import Field, UsageError
from tierflow._params.adopt import record_excluded
from tierflow._params.buffers import agree_on_buffers
from tierflow._params.gradients import claim, has_own_buffer, take_averaged_gradient
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle, field_handle, is_field


class Passes:
    def __init__(self) -> None:
        # Autograd holds the pass, and so drops one that an exception has ended.
        self._current: weakref.ref[_Pass] | None = None
        self._are_one = False

    @contextmanager
    def as_one(self, session: Session) -> Iterator[None]:
        whole = _Pass(session)
        with torch.no_grad():
            whole.start()
        self._are_one = True
        try:
            yield
        finally:
            self._are_one = False
        with torch.no_grad():
            whole.end()

    def enter(self, session: Session) -> None:
        """Called before each gradient. Does nothing outside a backward pass."""
        task = _torch.current_pass()
        if task == -1 or self._are_one:
            return
        current = self._current() if self._current else None
        if current is None or current.ended:
            current = _Pass(session)
            self._current = weakref.ref(current)
            current.watch(task)
            with torch.no_grad():
                current.start()
        elif current.thread != get_ident():
            raise UsageError(
                "on several ranks, backward passes cannot run at once in several threads, since "
                "the ranks would not agree on their order; run one after the other"
            )
        current.watch(task)


class _Pass:
    def __init__(self, session: Session) -> None:
        self.ended = False
        self.thread = get_ident()
        self._session = session
        self._tasks: set[int] = set()
        self._trained: dict[Record, torch.Tensor] = {}

    def watch(self, task: int) -> None:
        if task not in self._tasks:
            self._tasks.add(task)
            _torch.at_end_of_pass(self._leave)

    def start(self) -> None:
        session = self._session
        trained = [one for one in session.parameters() if one.requires_grad]
        record_excluded(trained)
        for parameter in trained:
            if (record := record_of(parameter)) is not None:
                known = self._trained.get(record)
                if known is None or (known.grad is None and parameter.grad is not None):
                    self._trained[record] = parameter
        session.reserve((record, _core.GRADIENT_ONLY) for record in self._trained)
        # Setting `grad` to None gives no notice.
        for record, parameter in self._trained.items():
            record.gradient_was_seen = is_field(
                parameter.grad, record, Field.gradient
            ) and not has_own_buffer(parameter, record)
            if not record.gradient_was_seen:
                record.start_gradient()
        for record, parameter in self._trained.items():
            take_averaged_gradient(parameter, record)

    def _leave(self) -> None:
        """A reentrant checkpoint runs a task of its own, inside a node of the one that counts."""
        outer = _torch.current_node()
        if outer is None:
            with torch.no_grad():
                self.end()
            return

        def after_node(*_: object) -> None:
            hook.remove()
            self.watch(_torch.current_pass())

        hook = outer.register_hook(after_node)

    def end(self) -> None:
        self.ended = True
        trained, self._trained = self._trained, {}
        ranks = self._session.ranks
        for parameter, record in ranks.end_backward(trained):
            # One that this rank has had, and has no more, was cleared by a hook.
            if parameter.grad is None and not record.gradient_was_seen:
                claim(parameter, record)
                parameter.grad = field_handle(record, Field.gradient)

        if ranks.deferring:
            return
        agree_on_buffers(self._session)

        # Excluded parameters and the user's buffers keep real gradients, which take a second round.
        real = {
            record: one
            for record, one in trained.items()
            if not isinstance(one, Handle)
            or (has_own_buffer(one, record) and not record.gradient_was_seen)
        }
        if not real:
            return
        for record, parameter in real.items():
            if parameter.grad is not None:
                record.send_gradient(parameter.grad)
        for parameter, record in ranks.end_backward(real):
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter, dtype=record.gradient_dtype)
            parameter.grad.copy_(field_handle(record, Field.gradient))
