"""Checks `tierflow plan` against real training runs on the CPU: two sizes, three placements."""

import argparse
import statistics
import sys
from pathlib import Path

from tierflow.cli import values

sys.path.append(str(Path(__file__).parents[1]))
from harness import forecast, timing
from harness.case import Case, Shape
from harness.trainers import training

# host_memory, in bytes a parameter.
PLACEMENTS = {"all in RAM": 16, "state on disk": 5, "weights on disk": 1.5}
BYTES_TARGET = 0.02
TIME_TARGET = 0.25
ROUTES = ("disk_read", "disk_write")


def error(estimate: float, truth: float) -> float:
    return 0 if estimate == truth else estimate / max(truth, 1e-9) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--profile", required=True, help="from `tierflow bench` on that folder")
    parser.add_argument(
        "--sizes", nargs="+", type=values.parameter_count, default=[15 * 10**7, 3 * 10**8]
    )
    parser.add_argument("--tokens", type=int, default=256, help="in the one sequence of a step")
    parser.add_argument("--steps", type=int, default=5, help="timed, after two that are not")
    args = parser.parse_args()

    misses = 0
    for size in args.sizes:
        for placement, bytes_each in PLACEMENTS.items():
            host_bytes = round(size * bytes_each)
            flags = (
                f"--device cpu --params {size} --host-memory {host_bytes} --tokens {args.tokens}"
            )
            plan = forecast.plan(*flags.split(), "--profile", args.profile)["step"]
            settings = {"host_memory": host_bytes, "nvme": args.folder, "profile": args.profile}
            with training(Case(Shape.of(size), settings=settings, tokens=args.tokens)) as trainer:
                spans, _ = timing.run(trainer, args.steps)
            seconds = [span.seconds for span in spans]
            moved = [statistics.mean(span.moved_bytes[way] for span in spans) for way in ROUTES]
            planned = timing.by_route(plan["moved_bytes"])
            byte_errors = list(map(error, (planned[way] for way in ROUTES), moved))
            time_error = error(plan["seconds"], statistics.median(seconds))
            misses += max(map(abs, byte_errors)) > BYTES_TARGET or abs(time_error) > TIME_TARGET
            print(
                f"{size / 1e6:.0f}M, {placement}: "
                f"read {moved[0] / 1e9:.3f} GB (plan {byte_errors[0]:+.2%}), "
                f"written {moved[1] / 1e9:.3f} GB (plan {byte_errors[1]:+.2%}), "
                f"step {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to "
                f"{max(seconds):.2f} (plan {plan['seconds']:.2f} s, {time_error:+.0%}, "
                f"bottleneck {plan['bottleneck']})",
                flush=True,
            )
    print(f"{misses} runs miss {BYTES_TARGET:.0%} in bytes or {TIME_TARGET:.0%} in time")
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
