"""Times steps with and without a trace, in random order, on equal Llamas with state on disk."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing, tracing
from harness.case import Case, Shape

TARGET_RATIO = 1.02
MODELS = 4  # Of each kind.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--parameters", type=float, default=3e7)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=51)
    args = parser.parse_args()

    settings = {"host_memory": int(7 * args.parameters), "nvme": args.folder}
    case = Case(Shape.of(args.parameters), settings=settings, tokens=args.tokens)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        paths = [Path(folder, f"{i}.json") for i in range(MODELS)]
        ratios = tracing.traced_against_plain(case, device, paths, args.rounds)
        spans = len(paths[0].read_text().splitlines()) // (timing.WARM_STEPS + args.rounds)
    low, ratio, high = statistics.quantiles(ratios)
    print(f"{spans} spans a step; traced against plain: {ratio:.3f} (target {TARGET_RATIO})")
    print(f"half of the rounds lie between {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main()
