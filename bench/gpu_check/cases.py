"""What the stages in `measures` build their cases from."""

import os
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_check.runner import is_rehearsal
from harness import timing
from harness.case import ADAMW, Case, Shape
from harness.trainers import training

Figures = Iterator[tuple[str, Any]]

DEVICE = os.environ["GPU_CHECK_DEVICE"]  # For tierflow: "cuda" or "sim".
TORCH_DEVICE = "cuda" if DEVICE == "cuda" else "cpu"
OUTPUT = Path(os.environ["GPU_CHECK_OUTPUT"])
# In a rehearsal, models and their budgets shrink alike.
SHRINK = 512 if is_rehearsal(DEVICE) else 1


def default_host_bytes() -> int:
    """It respects the cgroup's limit."""
    with training(Case(Shape.of(20_000))) as probe:
        return int(probe.stats()["budget_bytes"]["host"])


def llama(parameters: float, sequences: int, tokens: int = 4096, **more: Any) -> Case:
    return Case(
        Shape.of(parameters / SHRINK),
        sequences=sequences,
        tokens=tokens if SHRINK == 1 else 16,
        **{"recompute": True, "adamw": ADAMW | {"lr": 1e-5}, **more},
    )


def placed(case: Case, device_bytes: int | None, **settings: Any) -> Case:
    budget = device_bytes and device_bytes // SHRINK
    return replace(case, settings={"device": DEVICE, "device_memory": budget, **settings})


def race(
    cases: dict[str, Case], steps: int = 3
) -> Generator[tuple[str, Any], None, dict[str, float]]:
    """Times each case, and returns the median seconds of its step."""
    seconds = {}
    for name, case in cases.items():
        with training(case, TORCH_DEVICE) as trainer:
            spans, losses = timing.run(trainer, steps)
            seconds[name] = timing.median_seconds(spans)
            times = [span.seconds for span in spans]
            yield name, {"seconds": times, "losses": losses, "stats": trainer.stats()}
        if not case.trainer.endswith("Compute") and not losses[-1] < losses[0]:
            raise AssertionError(f"the loss did not fall: {losses}")
    return seconds


def against(reference: str, case: Case, device_bytes: int | None, bound: float) -> Figures:
    cases = {reference: replace(case, trainer=reference), "Tierflow": placed(case, device_bytes)}
    seconds = yield from race(cases)
    yield (
        f"against_{reference}",
        {"ratio": seconds["Tierflow"] / seconds[reference], "at_most": bound},
    )
