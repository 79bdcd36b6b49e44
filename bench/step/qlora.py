"""Loads Llamas from bf16 files and trains LoRA over them on the CPU, each in a new process."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import adapters, timing
from harness.case import ADAMW, GIB, MIB, Case, Shape
from harness.trainers import training


def train(shape: Shape, base: str, kind: str, host_memory: str, args: argparse.Namespace) -> float:
    """Returns the seconds per parameter and step."""
    settings: dict[str, Any] = {"base": base, "host_memory": host_memory, "nvme": args.folder}
    if kind == "nf4":
        settings["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.float32,  # Few CPUs multiply in bf16.
        )
    case = Case(
        shape,
        "Lora",
        settings,
        tokens=args.tokens,
        micro_batches=args.micro_batches,
        recompute=args.recompute,
        adamw=ADAMW | {"lr": 1e-3},
    )
    parameters, start = shape.parameters, time.perf_counter()
    seconds = []
    with training(case) as trainer:
        print(f"\n{parameters:,} parameters in {kind}: {time.perf_counter() - start:.0f} s to load")
        print(tierflow.stats(trainer.model).placement(), flush=True)
        before = trainer.stats()["moved_bytes"]["disk_write"]
        for step, span in enumerate(islice(timing.steps(trainer), args.steps), 1):
            seconds.append(span.seconds)
            after = trainer.stats()["moved_bytes"]["disk_write"]
            fields = [
                f"{field} {(after[field] - before[field]) / MIB:.1f}"
                for field in after
                if after[field] > before[field]
            ]
            before = after
            print(
                f"step {step}: loss {span.loss:.4f}, {span.seconds:.1f} s, "
                f"{span.read_bytes / parameters:.3f} disk bytes read a parameter, "
                f"{span.written_bytes / MIB:.1f} MiB written ({', '.join(fields) or 'no field'}), "
                f"{trainer.stats()['micro_batches_together']} micro-batches together",
                flush=True,
            )
        swap_bytes = trainer.stats()["peak_bytes"]["disk"]
    peak_bytes = timing.counters("status", "VmHWM")[0] * 1024
    print(f"RSS {peak_bytes / GIB:.2f} GiB at most, swap file {swap_bytes / MIB:.1f} MiB")
    return statistics.mean(seconds[1:] or seconds or [0]) / parameters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True, help="for the model's files and the swap file")
    parser.add_argument("--base", nargs="+", choices=["nf4", "bf16"], default=["nf4"])
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    parser.add_argument("--tokens", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument(
        "runs", nargs="+", metavar="PARAMETERS:HOST_MEMORY", help="as in 3e9:512MiB"
    )
    args = parser.parse_args()

    seconds: dict[str, list[float]] = {kind: [] for kind in args.base}
    for run in args.runs:
        size, host_memory = run.split(":")
        shape = Shape.of(float(size))
        with tempfile.TemporaryDirectory(dir=args.folder) as base:
            adapters.write_base(Case(shape), Path(base))
            for kind, times in seconds.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    times.append(
                        process.submit(train, shape, base, kind, host_memory, args).result()
                    )
    for kind, times in seconds.items():
        if len(times) > 1 and times[0]:
            print(f"\n{kind}: time a parameter, last against first: {times[-1] / times[0]:.2f}")


if __name__ == "__main__":
    main()
