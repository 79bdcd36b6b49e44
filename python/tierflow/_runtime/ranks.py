"""The ranks that share a session. One rank alone gets the same calls, which then do nothing."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from tierflow import _core
from tierflow._runtime.transport import Transport

if TYPE_CHECKING:
    from tierflow._runtime.record import Record
    from tierflow._runtime.session import Session

Value = TypeVar("Value")


class Ranks:
    """One rank. With several, all of them make each call but `before_gradient`."""

    rank, size = 0, 1
    deferring = False

    def __init__(self, runtime: _core.Runtime) -> None:
        self.runtime = runtime
        # Several ranks have to notice here that a backward pass has begun.
        self.before_gradient: Callable[[Session], None] = lambda _: None
        # The backward passes inside it, in any threads that take turns, count as one.
        self.as_one_pass: Callable[[Session], AbstractContextManager[None]] = lambda _: (
            nullcontext()
        )

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which JSON must be able to hold."""
        return [value]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives a real tensor rank 0's values."""

    def on_first(self, action: Callable[[], object]) -> None:
        """Rank 0 acts, while the others serve its reads. An error is raised on all."""
        failure = None
        try:
            if self.rank == 0:
                action()
        except BaseException as error:
            failure = [type(error).__name__, str(error)]
            raise
        finally:
            failure = self.gather(failure)[0]
        if failure:
            raise getattr(_core, failure[0], _core.Error)(f"rank 0: {failure[1]}")

    def end_backward(self, trained: "Mapping[Record, Value]") -> "list[tuple[Value, Record]]":
        """Those of `trained` for which any rank has had a gradient."""
        by_id = {record.id: (value, record) for record, value in trained.items()}
        return [by_id[one] for one in self.runtime.end_backward() if one in by_id]

    @contextmanager
    def without_reduction(self, defers: bool = True) -> Iterator[None]:
        yield


class SeveralRanks(Ranks):
    def __init__(self, config: _core.Config, transport: Transport, stage: int) -> None:
        super().__init__(_core.Runtime(config, transport, stage))
        self.rank, self.size = transport.rank, transport.size
        self._transport = transport

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(text) for text in self.runtime.share(json.dumps(value))]

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._transport.broadcast(tensor)

    @contextmanager
    def without_reduction(self, defers: bool = True) -> Iterator[None]:
        if self.deferring == defers:
            yield
            return
        self.runtime.defer_reduction(defers)
        self.deferring = defers
        try:
            yield
        finally:
            self.deferring = not defers
            self.runtime.defer_reduction(not defers)
