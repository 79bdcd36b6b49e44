"""A save that may still be under way."""

import multiprocessing.util
import os
import warnings

from tierflow import _core


class Saving:
    """What `save` returns. A failure that nobody waits for becomes a warning."""

    def __init__(self, native: _core.Saving) -> None:
        self._native = native
        self._reported = False
        self._process = os.getpid()
        # Unlike atexit, this also runs at the end of a multiprocessing worker.
        self._at_exit = multiprocessing.util.Finalize(None, self._end, exitpriority=0)

    def done(self) -> bool:
        """Whether `wait` would end at once."""
        return self._native.done()

    def wait(self) -> None:
        """Returns once the checkpoint is durable, or raises why it is not."""
        if self._process != os.getpid():
            raise _core.UsageError("a forked process cannot wait for its parent's save")
        try:
            self._native.wait()
        finally:
            if self.done():
                self._reported = True
                self._at_exit.cancel()

    def _end(self) -> None:
        if self._reported or self._process != os.getpid():
            return
        try:
            self.wait()
        except _core.Error as error:
            warnings.warn(f"tierflow: {error}", stacklevel=2)
