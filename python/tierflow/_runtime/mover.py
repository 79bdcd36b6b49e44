"""Reads and writes records on a thread of its own, while the caller computes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch

from tierflow._core import Field
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._runtime.sources import CPU, buffer


class Part(NamedTuple):
    """A range of a gradient, of fp32 state or, without a field, of a master."""

    record: Record
    field: Field | None
    first: int
    elements: int


class Mover:
    """Works in the order of its calls, which is therefore the same on all ranks.

    Meanwhile the caller must make no call on the runtime.
    """

    def __init__(self, session: Session, thread: ThreadPoolExecutor) -> None:
        self._runtime = session.runtime
        self._thread = thread
        self._failure: BaseException | None = None

    def read(self, parts: Sequence[Part]) -> "Future[list[torch.Tensor]]":
        """Flat values on the CPU. Raises the error of an earlier write too."""
        return self._thread.submit(self._read, parts)

    def write(self, parts: list[tuple[Part, torch.Tensor]]) -> None:
        """Takes dense fp32 values on the CPU, and empties the list as it goes."""
        self._thread.submit(self._write, parts)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _read(self, parts: Sequence[Part]) -> list[torch.Tensor]:
        self.check()
        result = []
        for record, field, first, count in parts:
            dtype = record.gradient_dtype if field is Field.gradient else torch.float32
            result.append(values := torch.empty(count, dtype=dtype, device=CPU))
            if field is None:
                self._runtime.read_master(record.id, first, buffer(values))
            else:
                self._runtime.read(record.id, field, first, buffer(values))
        return result

    def _write(self, parts: list[tuple[Part, torch.Tensor]]) -> None:
        try:
            while parts and self._failure is None:
                (record, field, first, _), values = parts.pop()
                if field is None:
                    self._runtime.write_master(record.id, first, buffer(values))
                else:
                    self._runtime.write(record.id, field, first, buffer(values))
        except Exception as error:
            self._failure = error


@contextmanager
def moving(session: Session) -> Iterator[Mover]:
    """All is written when the block ends. Until then no other thread leases a weight."""
    with session.leases.alone(), ThreadPoolExecutor(1, "tierflow-mover") as thread:
        yield (mover := Mover(session, thread))
    mover.check()
