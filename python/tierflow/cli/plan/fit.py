"""Whether a job fits a machine, activations included. `plan` and `train` both ask."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

import tierflow
from tierflow import _core
from tierflow._config.settings import to_native
from tierflow._core import format_size
from tierflow._offload.members import join
from tierflow._runtime import gpu
from tierflow._runtime.sources import CPU
from tierflow.cli import optimizers, settings
from tierflow.cli.errors import CommandError
from tierflow.cli.plan import activations, model

# On `cpu`, where nothing adapts the default budget later: for the estimate's error.
_MARGIN = 1.25


@dataclass(frozen=True)
class Machine:
    """Sizes are those of one rank."""

    device: str
    ram_bytes: int | None  # What is free, if that is known.
    card_bytes: int | None = None  # The same.
    disk_bytes: int | None = None
    ranks: int = 1
    ranks_per_host: int = 1
    profile: Path | None = None
    rates: Sequence[tuple[str, float]] = ()


def assess(
    skeleton: PreTrainedModel, job: argparse.Namespace, config: tierflow.Config, machine: Machine
) -> dict[str, Any]:
    """The core's forecast, with the activations. `too_active` says that they cause the refusal."""
    tokens = getattr(job, "tokens", None) or job.batch_size * job.seq_len
    estimate = activations.estimate(skeleton, job, config, tokens, machine.disk_bytes != 0)
    on_gpu = machine.device != "cpu"
    tier, room = ("device", machine.card_bytes) if on_gpu else ("host", machine.ram_bytes)

    native = to_native(config)
    native.device = machine.device
    if config.host_memory is None and machine.ram_bytes is not None:
        native.host_memory_bytes = machine.ram_bytes // 4 * 3
    lowered = None
    if on_gpu and room is not None and config.device_memory is None:
        native.device_memory_bytes = max(1, _core.grown_device_bytes(room, estimate.peak_bytes))
    elif not on_gpu and room is not None and config.host_memory is None:
        left = max(room - _MARGIN * estimate.peak_bytes, (room - estimate.peak_bytes) / 2)
        if 2**20 <= left < room // 4 * 3:
            native.host_memory_bytes = lowered = int(left)

    step = {
        "ranks": machine.ranks,
        "ranks_per_host": machine.ranks_per_host,
        "stage": job.stage or 3,
        "batch_tokens": tokens,
        "sequence_tokens": job.seq_len,
        "batches": job.accumulate,
        "recompute": job.recompute,
    }
    scenario = _core.Scenario(
        config=native,
        disk_bytes=machine.disk_bytes,
        takes_turns=True,
        saved_bytes=estimate.kept_bytes,
        live_bytes=estimate.waiting_bytes,
        **step,
    )
    described = model.describe(skeleton, config, job.quantize, job.optimizer)
    result = {"device": machine.device, **step}
    result |= _core.forecast(described, scenario, machine.profile, list(machine.rates))
    # The core counts a quantised weight by its bytes, and adapters as part of the model.
    growth = model.own_parameters(skeleton) / result["parameters"]
    for key in ("parameters", "largest_without_disk", "largest_with_disk"):
        if result[key] and (job.lora or key == "parameters"):
            result[key] = min(round(result[key] * growth), _core.MOST_PLANNED_PARAMETERS)
    result["activations"] = asdict(estimate) | {"tier": tier, "room_bytes": room}
    result["lowered_budget_bytes"] = lowered

    held = result["step"]["total_bytes"] if result["step"] else {"device": 0, "host": 0}
    starves = (result["refusal"] or "").startswith("device tier") and config.device_memory is None
    result["too_active"] = room is not None and estimate.peak_bytes + held[tier] > (
        room // 2 if starves else room
    )
    if result["too_active"] and room is not None:
        beside = f" beside {format_size(held[tier])} of {tier}_memory" * (held[tier] > 0)
        result["refusal"] = (
            f"the activations of {tokens:,} tokens take about {format_size(estimate.peak_bytes)}"
            f"{beside}, and {'the GPU' if on_gpu else 'RAM'} has {format_size(room)} for them; "
            f"{'' if job.recompute else 'pass --recompute, or '}lower --batch-size, --seq-len or "
            f"{tier}_memory"
        )
    elif machine.ram_bytes is not None and held["host"] > machine.ram_bytes:
        result["refusal"] = (
            f"it takes {format_size(held['host'])} of host_memory, and RAM has "
            f"{format_size(machine.ram_bytes)}; lower host_memory"
        )
    if result["refusal"]:
        result["step"], result["refusal"] = None, settings.with_flag_names(result["refusal"])
    if not optimizers.is_fused(job.optimizer):
        result["notes"].append(
            f"{job.optimizer} works inside the step, on the device. The time here leaves out its "
            "arithmetic, and its copies of masters and state"
        )
    result["notes"] = [settings.with_flag_names(note) for note in result["notes"]]
    return result


def check_here(
    skeleton: PreTrainedModel, job: argparse.Namespace, config: tierflow.Config, ranks: int
) -> tierflow.Config:
    """Raises if the activations do not fit. On `cpu`, lowers the default budget for them."""
    if config.device == "sim":
        return config
    member = join(config, origin=CPU)
    device = member.session.device
    member.close()
    together = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))
    machine = Machine(
        str(device),
        ram_bytes=_core.available_ram_bytes() // together,
        card_bytes=gpu.free_bytes(device) if device.type == "cuda" else None,
        disk_bytes=None if config.nvme else 0,
        ranks=ranks,
        ranks_per_host=together,
    )
    result = assess(skeleton, job, config, machine)
    if result["too_active"]:
        raise CommandError(result["refusal"])
    if budget := result["lowered_budget_bytes"]:
        return replace(config, host_memory=budget)
    return config
