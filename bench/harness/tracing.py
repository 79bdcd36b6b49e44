"""What a trace costs."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness import timing
from harness.case import Case
from harness.trainers import training


def traced_against_plain(case: Case, device: str, paths: list[Path], rounds: int) -> list[float]:
    """Each round's ratio of time, over a traced and a plain model for each path.

    With only one of each kind, a difference between equal models would count as the trace's cost.
    """
    with ExitStack() as stack:
        sides = {}
        for path in paths:
            for trace in (path, None):
                variant = replace(case, settings={**case.settings, "trace": trace})
                trainer = stack.enter_context(training(variant, device))
                sides[path, trace is not None] = timing.steps(trainer).__next__
        spans = timing.alternate(sides, timing.WARM_STEPS + rounds)
    return [
        sum(spans[path, True][turn].seconds for path in paths)
        / sum(spans[path, False][turn].seconds for path in paths)
        for turn in range(timing.WARM_STEPS, timing.WARM_STEPS + rounds)
    ]
