"""The clock, and the order in which sides take their turns."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from harness.trainers import Compute

Name = TypeVar("Name")
Result = TypeVar("Result")

# The first has no update. That of the second has no state to read, and touches every page anew.
WARM_STEPS = 2


@dataclass
class Span:
    """The disk's bytes are those that the kernel counted for this process."""

    seconds: float
    read_bytes: int
    written_bytes: int
    # A step has these too.
    loss: float = 0
    moved_bytes: dict[str, int] = field(default_factory=dict)  # By route, as tierflow counts.


def counters(file: str, *keys: str) -> list[int]:
    """From a file of /proc/self. Those of `status` are in KiB."""
    lines = (line.split() for line in Path("/proc/self", file).read_text().splitlines())
    values = {words[0]: words[1] for words in lines if len(words) > 1}
    return [int(values[f"{key}:"]) for key in keys]


def timed(*parts: Callable[[], object]) -> Span:
    before, start = counters("io", "read_bytes", "write_bytes"), time.perf_counter()
    for part in parts:
        part()
    seconds, after = time.perf_counter() - start, counters("io", "read_bytes", "write_bytes")
    return Span(seconds, after[0] - before[0], after[1] - before[1])


def steps(trainer: "Compute") -> Iterator[Span]:
    """Each runs from the end of one backward pass to the end of the next, with nothing in flight
    at either. So it holds one whole update, however much of that is deferred."""
    losses = []

    def compute() -> None:
        losses.append(trainer.passes())

    def moved() -> dict[str, int]:
        return by_route(trainer.stats().get("moved_bytes", {}))

    for step in count():
        before = moved()
        update = [trainer.update] if step else []
        if trainer.case.update_alone:
            span = timed(*update, trainer.drain)
            timed(compute, trainer.drain)
        else:
            span = timed(*update, compute, trainer.drain)
        span.loss = losses.pop().item()
        span.moved_bytes = {route: total - before[route] for route, total in moved().items()}
        yield span


def run(trainer: "Compute", timed_steps: int) -> tuple[list[Span], list[float]]:
    """The steps that follow the warm ones, and the losses of all."""
    spans = list(islice(steps(trainer), WARM_STEPS + timed_steps))
    return spans[WARM_STEPS:], [span.loss for span in spans]


def median_seconds(spans: list[Span]) -> float:
    return statistics.median(span.seconds for span in spans)


def by_route(moved_bytes: Mapping[str, Any]) -> dict[str, int]:
    return {route: sum(fields.values()) for route, fields in moved_bytes.items()}


def alternate(sides: Mapping[Name, Callable[[], Result]], rounds: int) -> dict[Name, list[Result]]:
    """Each side's results. A round in random order is followed by its reverse, to cancel drift."""
    results: dict[Name, list[Result]] = {name: [] for name in sides}
    order, chance = list(sides), random.Random(0)
    for turn in range(rounds):
        order = order[::-1] if turn % 2 else chance.sample(order, len(order))
        for name in order:
            results[name].append(sides[name]())
    return results
