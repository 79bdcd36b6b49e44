"""Lets threads read weights together, and change them alone.

The runtime refuses to change or move a weight that is leased. So a thread that is about to do that
first stops other threads from taking leases, and waits for the ones that they hold. A thread that
holds a lease itself waits for nothing, since two such threads would wait for each other; it gets
the runtime's refusal if there is a conflict.

Taking a lease takes no lock. It is entered in `_held` before `_changer` is read, and a changer sets
that before it reads `_held`, so at least one of the two sees the other.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from threading import get_ident

from tierflow import _core

_POLL_SECONDS = 0.0002
_BETWEEN_THREADS = 0  # No thread has this identifier.


class Lease:
    """Counts as held by the thread that took it. Any thread may release it, once."""

    __slots__ = ("_held", "native")
    native: _core.Lease

    def __init__(self, held: "dict[Lease, int]") -> None:
        self._held = held

    def release(self) -> None:
        try:
            self.native.release()
        finally:
            del self._held[self]


class Leases:
    def __init__(
        self, runtime: _core.Runtime, pause_blocks: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._pause_blocks = pause_blocks
        self._runtime = runtime
        self._held: dict[Lease, int] = {}  # With the thread of each.
        self._changing = threading.RLock()
        self._changer: int | None = None
        self._have_overlapped = False

    def take(self, slices: Sequence[tuple[int, int, int]], stream: int) -> Lease:
        try:
            return self._take(slices, stream)
        except _core.CapacityError:
            if not self._have_overlapped:
                raise
        with self._without_other_threads():  # Their leases may have filled the window.
            return self._take(slices, stream)

    def hand_over(self) -> None:
        """This thread's leases are to count as those of the next that calls `take_over`."""
        self._reassign(get_ident(), _BETWEEN_THREADS)

    def take_over(self) -> None:
        self._reassign(_BETWEEN_THREADS, get_ident())

    def _reassign(self, old: int, new: int) -> None:
        self._held.update({one: new for one, thread in list(self._held.items()) if thread == old})

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a call that changes a weight, or may plan again. Ctrl-C ends the wait."""
        with self._pause_blocks(), self._without_other_threads():
            yield

    @contextmanager
    def _without_other_threads(self) -> Iterator[None]:
        thread = get_ident()
        if self._changer == thread or thread in list(self._held.values()):
            yield
            return
        with self._changing:
            try:
                self._changer = thread
                while self._held:
                    time.sleep(_POLL_SECONDS)
                yield
            finally:
                self._changer = None

    def _take(self, slices: Sequence[tuple[int, int, int]], stream: int) -> Lease:
        held, thread = self._held, get_ident()
        lease = Lease(held)
        try:
            held[lease] = thread
            if self._changer not in (None, thread) and list(held.values()).count(thread) == 1:
                del held[lease]
                with self._changing:
                    held[lease] = thread
            if len(held) > 1:
                self._have_overlapped = True
            lease.native = self._runtime.acquire(slices, stream)
        except BaseException:
            held.pop(lease, None)
            raise
        return lease
