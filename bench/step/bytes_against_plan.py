"""Checks the bytes that `tierflow plan` gives for accumulation, LoRA and NF4 against real steps.

Exits with 1 if the traffic on any route, activations included, is more than 2% off.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

import tierflow
from tierflow.cli import adapters, job_flags

sys.path.append(str(Path(__file__).parents[1]))
from harness import forecast, products, timing
from harness.adapters import write_base
from harness.case import Case, Shape

TARGET = 0.02
TOKENS = 16
LLAMA_107M = Shape(512, 1408, 32, 8, 8, 4096)
# Each job with the budget of the tier that computes, which holds about a quarter of its weights.
JOBS = {
    "--accumulate 4": "56MiB",
    "--accumulate 12 --recompute": "56MiB",
    "--lora 8": "56MiB",
    "--lora 8 --accumulate 4": "56MiB",
    "--lora 8 --accumulate 4 --recompute": "56MiB",
    "--lora 4 --quantize nf4": "28MiB",
    "--lora 4 --quantize nf4 --accumulate 4 --recompute": "28MiB",
}


class Bytes(NamedTuple):
    held: dict[str, dict[str, int]]  # By tier and field.
    moved: dict[str, int]  # In a step, by route.
    together: int


def planned(folder: Path, settings: dict[str, Any], job: str, tokens: int = TOKENS) -> Bytes:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += [*job.split(), "--no-packing", f"--seq-len={tokens}", f"--model={folder}"]
    step = forecast.plan(*flags)["step"]
    moved = timing.by_route(step["moved_bytes"])
    for route, size_bytes in step["moved_activation_bytes"].items():
        moved[route] += size_bytes
    return Bytes(step["held_bytes"], moved, step["micro_batches_together"])


def real(folder: Path, settings: dict[str, Any], job: str, tokens: int = TOKENS) -> Bytes:
    """Those of the third step, since the first has measured a micro-batch alone."""
    job_flags.add(parser := argparse.ArgumentParser())
    flags = parser.parse_args(job.split())
    quantised = {"quantization_config": adapters.quantization("nf4", torch.bfloat16)}
    settings = settings | {"nvme": folder, "sim": {"max_delay_seconds": 0}}
    model = tierflow.from_pretrained(
        AutoModelForCausalLM, folder, model_kwargs=quantised if flags.quantize else {}, **settings
    )
    if flags.recompute:
        model.gradient_checkpointing_enable()
    if flags.lora:
        model = tierflow.offload(adapters.attach(model, flags, model.dtype))
    optimizer = tierflow.AdamW(one for one in model.train().parameters() if one.requires_grad)
    batches, marks = [torch.arange(tokens)[None]] * flags.accumulate, []
    for _ in range(3):
        tierflow.accumulate(
            model, batches, lambda ids: model(ids, labels=ids, use_cache=False).loss
        )
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        tierflow.synchronize(model)
        marks.append(tierflow.stats(model))
        optimizer.step()
        optimizer.zero_grad()
    tierflow.close(model)
    before, after = (timing.by_route(stats.moved_bytes) for stats in marks[-2:])
    moved = {route: after[route] - before[route] for route in after}
    return Bytes(marks[-1].held_bytes, moved, marks[-1].micro_batches_together)


def errors(estimate: dict[str, int], truth: dict[str, int]) -> dict[str, float]:
    return {
        key: estimate[key] / max(truth[key], 1) - 1 for key in truth if estimate[key] or truth[key]
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--devices", nargs="+", choices=["cpu", "sim"], default=["cpu", "sim"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, metavar="FLAGS")
    args = parser.parse_args()

    products.widen()
    worst = 0.0
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_base(Case(LLAMA_107M), Path(folder))
        for job in args.jobs:
            for device in args.devices:
                settings = {"device": device, "host_memory": JOBS[job]}
                if device == "sim":
                    settings |= {"device_memory": JOBS[job], "host_memory": "1GiB"}
                plan, run = (side(Path(folder), settings, job) for side in (planned, real))
                moved = errors(plan.moved, run.moved)
                worst = max(worst, *map(abs, moved.values()))
                held = errors(timing.by_route(plan.held), timing.by_route(run.held))
                for title, found in (("moved", moved), ("held", held)):
                    figures = ", ".join(f"{key} {error:+.1%}" for key, error in found.items())
                    print(f"{device} {job}, {title}: {figures}", flush=True)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
