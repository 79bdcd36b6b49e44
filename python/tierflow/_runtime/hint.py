"""Notices a plain loop that loses much time by moving the model for each micro-batch."""

import time
from typing import Any, NamedTuple

from tierflow import _core

_LINK_BYTES_PER_SECOND = 25e9  # PCIe 4. The host does not wait for a GPU's copies, so cannot tell.
_LEAST_SECONDS = 10.0


class Spent(NamedTuple):
    seconds: float
    stall_seconds: float  # For weights and gradients.
    link_bytes: float  # The same, in the busiest direction.
    gradients: float
    updates: float

    def advice(self) -> str | None:
        batches = round(self.gradients / max(self.updates, 1))
        link_seconds = self.link_bytes / _LINK_BYTES_PER_SECOND
        if batches < 2 or max(4 * self.stall_seconds, 2 * link_seconds) < self.seconds:
            return None
        return (
            f"each of a step's {batches} micro-batches moves the weights and gradients again, "
            "which takes much of the time; tierflow.accumulate(model, batches, loss_of) moves "
            "them once"
        )


class Hint:
    def __init__(self, runtime: _core.Runtime) -> None:
        self.is_open = True  # Until it is given, or `accumulate` is used.
        self.gradients = 0
        self._runtime = runtime
        self._updates = 0
        self._mark: Spent | None = None

    def after_step(self, updates: int) -> str | None:
        """Takes the number of records that the step has updated."""
        self._updates += updates
        if not self.is_open or (self._mark and time.monotonic() < self._mark[0] + _LEAST_SECONDS):
            return None
        before, self._mark = self._mark, self._spent(self._runtime.stats())
        if before is None:
            return None
        advice = Spent(*(new - old for new, old in zip(self._mark, before, strict=True))).advice()
        self.is_open = advice is None
        return advice

    def _spent(self, stats: dict[str, Any]) -> Spent:
        awaited, moved = stats["awaited_seconds"], stats["moved_bytes"]
        link_bytes = max(
            moved[one]["weight"] + moved[one]["gradient"] for one in ("upload", "send")
        )
        stall_seconds = awaited["weights"] + awaited["gradients"]
        return Spent(time.monotonic(), stall_seconds, link_bytes, self.gradients, self._updates)
