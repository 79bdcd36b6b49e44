"""Times a step of a deep, narrow Llama on one thread, where the host's work is all there is."""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import Case, Shape
from harness.trainers import training

SHAPE = Shape(32, 64, 32, 4, 4, 256)
TARGET_RATIO = 1.3
PLAIN = "PyTorch, fused AdamW"
SIDES: dict[str, tuple[str, dict[str, Any]]] = {
    PLAIN: ("Fused", {}),
    "tierflow": ("Tierflow", {"threads": 1}),
    "tierflow, blocks=[]": ("Tierflow", {"threads": 1, "blocks": []}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="of one step a side")
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()

    torch.set_num_threads(1)
    with ExitStack() as stack:
        sides = {}
        for name, (trainer, settings) in SIDES.items():
            case = Case(SHAPE, trainer, settings, tokens=args.tokens, recompute=True)
            sides[name] = partial(next, timing.steps(stack.enter_context(training(case))))
        timing.alternate(sides, 2 * timing.WARM_STEPS)
        results = timing.alternate(sides, args.rounds)

    print(f"{'':22} ms a step  ratio in the median round (target {TARGET_RATIO})")
    for name, spans in results.items():
        ratios = (a.seconds / b.seconds for a, b in zip(spans, results[PLAIN], strict=True))
        print(
            f"{name:22} {timing.median_seconds(spans) * 1e3:9.1f}  {statistics.median(ratios):.3f}"
        )


if __name__ == "__main__":
    main()
