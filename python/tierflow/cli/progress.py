"""Progress on standard error: a bar on a terminal, a line now and then in a log."""

import os
import sys
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL_SECONDS = 10


class _Lines(tqdm):  # type: ignore[type-arg]
    """Prints whole lines where tqdm would redraw one with carriage returns."""

    _shown: float = 0

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # tqdm passes a message only to erase the bar.
        if msg is None and self.n != self._shown:
            self._shown = self.n
            print(self, file=sys.stderr, flush=True)


def progress_bar(
    name: str, total: int | None, unit: str, transient: bool = False, initial: int = 0
) -> "tqdm[Any]":
    """A transient bar appears only once the work has proved slow."""
    options: dict[str, Any] = {"desc": name, "total": total, "unit": unit, "leave": False}
    options |= {"initial": initial, "disable": os.environ.get("RANK", "0") != "0"}
    if sys.stderr.isatty():
        options |= {"leave": not transient, "delay": 1 if transient else 0}
        return tqdm(**options, dynamic_ncols=True)
    return _Lines(**options, ncols=0, miniters=1, mininterval=_LOG_INTERVAL_SECONDS)
