"""Trains bf16 Llamas on the CPU with their tensors on disk, each in a process of its own."""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import ADAMW, Case, Shape
from harness.trainers import training


def train(size: float, host_memory: str, args: argparse.Namespace) -> float:
    """Returns the seconds per parameter and step."""
    settings = {"host_memory": host_memory, "nvme": args.folder}
    case = Case(Shape.of(size), settings=settings, tokens=args.tokens, adamw=ADAMW | {"lr": 1e-5})
    parameters, start = case.shape.parameters, time.perf_counter()
    spans, rss_gib = [], []
    with training(case) as trainer:
        print(f"\n{parameters:,} parameters, built in {time.perf_counter() - start:.0f} s")
        print(tierflow.stats(trainer.model).placement(), flush=True)
        for span in islice(timing.steps(trainer), timing.WARM_STEPS + args.steps):
            spans.append(span)
            rss_gib.append(timing.counters("status", "VmRSS")[0] / 2**20)

    seconds = statistics.mean(span.seconds for span in spans[-args.steps :]) / parameters
    moved = statistics.mean(span.read_bytes + span.written_bytes for span in spans[-args.steps :])
    tenth = max(1, args.steps // 10)
    early, late = map(statistics.median, (rss_gib[1 + tenth :][:tenth], rss_gib[-tenth:]))
    peak_gib = timing.counters("status", "VmHWM")[0] / 2**20
    print(f"loss {spans[0].loss:.3f} to {spans[-1].loss:.3f}")
    print(f"{seconds * parameters:.2f} s a step, {seconds * 1e9:.2f} ns a parameter")
    print(f"{moved / parameters:.2f} disk bytes a parameter and step")
    print(f"RSS {early:.4f} GiB early, {late:.4f} late, {peak_gib:.2f} at most")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--steps", type=int, default=3, help="timed, after two that are not")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("runs", nargs="+", metavar="PARAMETERS:HOST_MEMORY", help="as in 3e9:2GiB")
    args = parser.parse_args()

    seconds = []
    for run in args.runs:
        size, host_memory = run.split(":")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds.append(process.submit(train, float(size), host_memory, args).result())
    if len(seconds) > 1:
        print(f"\ntime a parameter, last against first: {seconds[-1] / seconds[0]:.2f}")


if __name__ == "__main__":
    main()
