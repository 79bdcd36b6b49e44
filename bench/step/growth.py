"""Times offload, a step, a save and a load for 2,000 small tensors and for ten times as many."""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing

ELEMENTS = 1024
TARGET_RATIO = 13


def measure(tensors: int, folder: str) -> dict[str, float]:
    """Weights and gradients fit in RAM, and the moments do not."""
    model = torch.nn.ModuleList(
        torch.nn.ParameterList(torch.ones(ELEMENTS) for _ in range(100))
        for _ in range(tensors // 100)
    )
    seconds = {}

    def timed(name: str, work: Callable[[], object]) -> None:
        gc.collect()
        start = time.perf_counter()
        work()
        tierflow.synchronize(model)
        seconds[name] = time.perf_counter() - start

    def step() -> None:
        torch.autograd.backward(parameters, [torch.ones(ELEMENTS)] * tensors)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    with tempfile.TemporaryDirectory(dir=folder) as own:
        config = tierflow.Config(
            device="cpu", host_memory=tensors * 9000 + 2**21, chunk_elements=4096, nvme=own
        )
        timed("offload", lambda: tierflow.offload(model, config=config))
        parameters = list(model.parameters())
        optimizer = tierflow.AdamW(parameters)
        step()  # The first has no state to read.
        tierflow.synchronize(model)
        timed("step", step)
        timed("save", lambda: tierflow.save(Path(own, "saved"), model, optimizer))
        timed("load", lambda: tierflow.load(Path(own, "saved"), model, optimizer))
        tierflow.close(model)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--tensors", type=int, default=2000, help="in the smaller model")
    parser.add_argument("--rounds", type=int, default=3, help="of which the quickest counts")
    args = parser.parse_args()

    measure(100, args.folder)  # For what is imported at its first use.
    few, many = args.tensors, 10 * args.tensors
    sides = {count: partial(measure, count, args.folder) for count in (few, many)}
    results = timing.alternate(sides, args.rounds)
    print(f"{'seconds':8} {few:>8,} {many:>8,}  ratio (target {TARGET_RATIO})")
    for name in results[few][0]:
        short, long = (min(one[name] for one in results[count]) for count in (few, many))
        print(f"{name:8} {short:8.3f} {long:8.3f}  {long / short:5.1f}")


if __name__ == "__main__":
    main()
