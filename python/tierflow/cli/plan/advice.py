"""What `plan` recommends: the nearest job that fits, as a command, and care for the drive."""

import argparse
import math
import shlex
from collections.abc import Callable
from typing import Any

Result = dict[str, Any]

# What makers rate a consumer NVMe drive for: 600 TB written for each TB of its size.
RATED_FILLS = 600
ASSUMED_DRIVE_BYTES = 2 * 10**12

_FLAGS = (
    "lora lora_targets quantize seq_len batch_size accumulate recompute no_packing dtype "
    "optimizer grad_dtype moment_dtype stage activation_memory"
)
_DEFAULTS = {"batch_size": 1, "accumulate": 1, "moment_dtype": "fp32", "optimizer": "adamw"}


def nearest_fit(
    job: argparse.Namespace, result: Result, assess: Callable[[argparse.Namespace], Result]
) -> tuple[argparse.Namespace, Result] | None:
    """Makes one change after another, those that keep the result first."""
    while result["refusal"] or _is_cramped(result):
        change = next((one for one in _changes(job, result) if not _has(job, one)), None)
        if change is None:
            return None if result["refusal"] else (job, result)
        job = argparse.Namespace(**vars(job) | change)
        result = assess(job)
    return job, result


def _is_cramped(result: Result) -> bool:
    """Then the activations leave little room for weights, and for the estimate's error."""
    estimate = result["activations"]
    return bool(estimate["room_bytes"] and estimate["peak_bytes"] > 0.7 * estimate["room_bytes"])


def _changes(job: argparse.Namespace, result: Result) -> list[dict[str, Any]]:
    if not result["too_active"] and not _is_cramped(result):
        smaller: list[dict[str, Any]] = []
        if not job.lora:
            smaller += [{"moment_dtype": "int8"}, {"lora": 16, "moment_dtype": "fp32"}]
        return smaller + [{"quantize": "nf4"}] * bool(job.model and not job.quantize)
    sequences = result["batch_tokens"] // job.seq_len
    changes: list[dict[str, Any]] = [{"recompute": True}]
    if sequences > 1:
        changes.append({"tokens": None, "batch_size": 1, "accumulate": job.accumulate * sequences})
    changes.append({"no_packing": True})
    if result["device"] != "cpu" and not job.activation_memory:
        kept = min(result["activations"]["kept_bytes"], result["budget_bytes"]["host"] / 2)
        changes.append({"activation_memory": f"{math.ceil(kept / 2**30)}GiB"})
    return changes


def _has(job: argparse.Namespace, change: dict[str, Any]) -> bool:
    return all(getattr(job, name) == value for name, value in change.items())


def command(job: argparse.Namespace, result: Result) -> str:
    words = ["tierflow", "train"]
    if (ranks := result["ranks"]) > 1:
        hosts = math.ceil(ranks / result["ranks_per_host"])
        launch = ["torchrun", *["--nnodes", str(hosts)] * (hosts > 1)]
        words = [*launch, "--nproc-per-node", str(result["ranks_per_host"]), "-m", *words]
    words += ["--model", job.model] if job.model else ["--shape", f"{job.params / 1e9:g}B"]
    words += ["--data", "data.jsonl", "--output", "tuned"]

    flags = {name: getattr(job, name) for name in _FLAGS.split()}
    flags["batch_size"] = result["batch_tokens"] // job.seq_len
    flags["device"] = "cpu" if result["device"] == "cpu" else None
    # The default budgets are those of the plan, and adapt to what the machine really has.
    flags |= {"device_memory": job.device_memory, "host_memory": job.host_memory}
    spills = job.activation_memory and job.disk != 0
    if result["step"]["total_bytes"]["disk"] or spills:
        flags["nvme"] = job.nvme or ["/mnt/nvme"]
    for name, value in flags.items():
        if value and value != _DEFAULTS.get(name):
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return shlex.join(words)


def wear_days(result: Result, endurance_bytes: float) -> float | None:
    """Of training without a break, until one rank has written that much."""
    written = result["step"] and result["step"]["disk_write_bytes_per_day"]
    return endurance_bytes / written if written else None
