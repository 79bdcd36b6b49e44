"""A forecast as text."""

from collections.abc import Mapping
from typing import Any

from tierflow._core import MOST_PLANNED_PARAMETERS, format_size
from tierflow._stats import _table
from tierflow.cli.settings import glossary

Result = Mapping[str, Any]

_RATE_UNITS = {"matmul": (1e12, "TFLOP/s"), "efficiency": (0.01, "%"), "adam": (1e9, "G params/s")}


def text(result: Result) -> str:
    parts = []
    if step := result["step"]:
        moved = {
            route: {**fields, "total": sum(fields.values())}
            for route, fields in step["moved_bytes"].items()
        }
        parts += [_placement(result), _table("a step", moved), _rates(result)]
    lines = [_activations(result), *_verdicts(result)]
    lines += [] if result["too_active"] else [_largest(result)]
    lines += [f"note: {one}" for one in result["notes"]]
    parts.append("\n".join(lines))
    parts = [_heading(result), glossary(" ".join([*parts, result["refusal"] or ""])), *parts]
    return "\n\n".join(part for part in [*parts, _command(result)] if part)


def _heading(result: Result) -> str:
    batches = f"{result['batches']:,} x {result['batch_tokens']:,} tokens a step"
    model = f"model: {result['model']}, {result['parameters']:,} parameters"
    if result["lora"]:
        model += f" in {result['quantize']}" * bool(result["quantize"])
        model += f", frozen, and {result['trained_parameters']:,} in adapters"
    device = result["gpu"] or result["device"]
    if result["ranks"] == 1:
        return f"{model}\nrun: on {device}, {batches}"
    return (
        f"{model}\nrun: {result['ranks']:,} ranks on {device} "
        f"({result['ranks_per_host']} a host) in stage {result['stage']}, {batches}; "
        "sizes are for each rank"
    )


def _placement(result: Result) -> str:
    step = result["step"]
    rows = {
        tier: {
            **fields,
            "total": step["total_bytes"][tier],
            "budget": result["budget_bytes"][tier] or 0,
        }
        for tier, fields in step["held_bytes"].items()
    }
    return _table("held", rows)


def _rates(result: Result) -> str:
    lines = []
    for name, rate in result["step"]["rates"].items():
        scale, unit = _RATE_UNITS.get(name, (1e9, "GB/s"))
        shared = ", for each host" if rate["of"] == "host" and result["ranks"] > 1 else ""
        lines.append(f"{name:<11}{rate['value'] / scale:>10.4g} {unit:<12}{rate['origin']}{shared}")
    return "\n".join(lines)


def _activations(result: Result) -> str:
    estimate = result["activations"]
    line = (
        f"activations: about {format_size(estimate['peak_bytes'])} at their peak, beside the "
        f"budgets; logits take {format_size(estimate['logits_bytes'])}"
    )
    if result["step"] is None:
        return f"{line}\nfits: no"
    total = format_size(estimate["peak_bytes"] + result["step"]["total_bytes"][estimate["tier"]])
    where = "RAM" if estimate["tier"] == "host" else "GPU memory"
    if estimate["room_bytes"] is None:
        return f"{line}\nfits: only where {total} of {where} is free; --gpu and --ram check that"
    room = format_size(estimate["room_bytes"])
    return f"{line}\nfits: yes, in {total} of the {room} of free {where}"


def _command(result: Result) -> str:
    if not result["command"]:
        return ""
    lead = "run it with"
    if result["command_differs"]:
        lead = "this fits instead" if result["refusal"] else "this leaves more room"
    return f"{lead}:\n{result['command']}"


def _verdicts(result: Result) -> list[str]:
    step = result["step"]
    if step is None:
        return []
    busy = ", ".join(f"{name} {_rough(s)} s" for name, s in step["busy_seconds"].items() if s)
    least, most = step["least_seconds"], step["most_seconds"]
    tokens = step["tokens_per_second"] * step["seconds"]
    lines = [
        f"estimated step: {_rough(least)} to {_rough(most)} s, "
        f"{_rough(tokens / most)} to {_rough(tokens / least)} tokens/s",
        f"bottleneck: {step['bottleneck']} (busy: {busy})",
        f"offload: {_hiding(result)}",
    ]
    if (together := step["micro_batches_together"]) > 1:
        routes = step["moved_activation_bytes"].items()
        moved = ", ".join(f"{route} {format_size(size)}" for route, size in routes if size)
        line = f"accumulation: {together} micro-batches pass each layer together"
        lines.append(f"{line}; their activations add {moved} a step" if moved else line)
    if written := step["disk_write_bytes_per_day"]:
        each = " from each rank" if result["ranks"] > 1 else ""
        lines.append(f"SSD writes: {written / 1e12:,.1f} TB a day{each}")
        if result["wear_days"] < 365:
            lines.append(
                f"warning: a drive rated for {result['endurance_bytes'] / 1e12:,.0f} "
                f"TB of writes wears out in {_rough(result['wear_days'])} days of that. More RAM, "
                "--accumulate, --moment-dtype int8 or --lora write less"
            )
    if step["total_bytes"]["disk"] and result["budget_bytes"]["disk"] is None:
        lines.append(f"needs: {format_size(step['total_bytes']['disk'])} free in --nvme")
    return lines


def _hiding(result: Result) -> str:
    step = result["step"]
    tokens, batches = step["hiding_batch_tokens"], step["hiding_batches"]
    if tokens is None:
        return "not hidden at any batch size"
    verdict = "hidden" if step["hidden"] else "not hidden; it is"
    verdict += f" from {tokens * result['batches']:,} tokens a step (--tokens {tokens})"
    if step["hidden"]:
        return verdict
    if batches is None:
        return f"{verdict}. Accumulation cannot hide it"
    return (
        f"{verdict}. Accumulation does as well from "
        f"{batches * result['batch_tokens']:,} (--accumulate {batches})"
    )


def _largest(result: Result) -> str:
    line = f"largest model: {_count(result['largest_without_disk'])} without a disk"
    if result["largest_with_disk"] is not None:
        line += f", {_count(result['largest_with_disk'])} with this one"
    return line


def _rough(value: float) -> str:
    """Two digits, since an estimate has no more."""
    return f"{float(f'{value:.2g}'):,.0f}" if value >= 10 else f"{value:.2g}"


def _count(parameters: int) -> str:
    about = "at least" if parameters == MOST_PLANNED_PARAMETERS else "about"
    for suffix, scale in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if parameters >= scale:
            return f"{about} {parameters / scale:.{3 if parameters < 999 * scale else 4}g}{suffix}"
    return "none"
