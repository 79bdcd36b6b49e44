"""The table, the targets and the plot."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any, TypedDict

from harness.case import GIB
from race.sides import SIDES


class Results(TypedDict):
    laps: dict[str, list[dict[str, Any]]]
    fio_bytes_per_second: list[float]


@dataclass(frozen=True)
class Summary:
    seconds: float
    least_seconds: float
    most_seconds: float
    rss_gib: float
    disk_bytes: float  # For each parameter and step, like the next.
    link_bytes: float
    losses: list[float]
    bits: frozenset[str | None]


def summaries(results: Results) -> dict[str, Summary]:
    """Of the sides that finished every lap."""
    found = {}
    for name, laps in results["laps"].items():
        if not laps or any("error" in lap for lap in laps):
            continue
        parameters, link_bytes = laps[0]["parameters"], laps[0]["link_bytes"]
        seconds = [one for lap in laps for one in lap["seconds"]]
        found[name] = Summary(
            median(seconds),
            min(seconds),
            max(seconds),
            max(lap["peak_rss_bytes"] for lap in laps) / GIB,
            median(one for lap in laps for one in lap["disk_bytes"]) / parameters,
            link_bytes / parameters,
            laps[0]["losses"],
            frozenset(lap.get("weights_sha256") for lap in laps),
        )
    return found


def table(results: Results) -> str:
    found = summaries(results)
    lines = ["| Side | Seconds | Peak RSS, GiB | Disk | Link | Loss |", "|---" * 6 + "|"]
    for name in results["laps"]:
        if (one := found.get(name)) is None:
            lines.append(f"| {name} | failed | | | | |")
            continue
        link = f"{one.link_bytes:.1f}" if one.link_bytes else ""
        disk = f"{one.disk_bytes:.1f}" if SIDES[name].on_disk else ""
        lines.append(
            f"| {name} | {one.seconds:.2f} ({one.least_seconds:.2f} to {one.most_seconds:.2f}) "
            f"| {one.rss_gib:.2f} | {disk} | {link} | {one.losses[0]:.3f} to {one.losses[-1]:.3f} |"
        )
    return "\n".join(lines)


def targets(results: Results) -> str:
    found = summaries(results)
    lines = ["| Target | Bound | Measured | Met |", "|---" * 4 + "|"]

    def check(what: str, sign: str, bound: float, measure: Callable[[], float]) -> None:
        try:
            value = measure()
        except KeyError:  # A side that it needs did not run.
            return
        met = value <= bound if sign == "≤" else value >= bound
        lines.append(f"| {what} | {sign} {bound:g} | {value:.3f} | {'Yes' if met else 'No'} |")

    def ratio(what: str, sign: str, bound: float, of: str, to: str, key: str = "seconds") -> None:
        check(what, sign, bound, lambda: getattr(found[of], key) / getattr(found[to], key))

    ram, disk, least = "tierflow in RAM", "tierflow in 3 GiB", "tierflow in 256 MiB"
    fp32, modes = "fp32 moments", [name for name in found if "NVMe" in name]
    fastest = min(modes, key=lambda name: found[name].seconds, default="")
    smallest = min(modes, key=lambda name: found[name].rss_gib, default="")
    check(
        "In RAM: time against compute plus the update, each alone",
        "≤",
        1.05,
        lambda: (
            found[ram].seconds / (found["compute alone"].seconds + found["update alone"].seconds)
        ),
    )
    check("In RAM: RSS, GiB", "≤", 7.5, lambda: found[ram].rss_gib)
    ratio("3 GiB: speed against DeepSpeed on NVMe", "≥", 1.5, fastest, disk)
    ratio("3 GiB: RSS against it", "≤", 1.1, disk, smallest, "rss_gib")
    check("3 GiB: disk bytes a parameter", "≤", 16, lambda: found[disk].disk_bytes)
    check("256 MiB: RSS, GiB", "≤", 1.5, lambda: found[least].rss_gib)
    ratio("256 MiB: speed against DeepSpeed on NVMe", "≥", 1, fastest, least)
    check(
        "Different final weights among those three",
        "≤",
        1,
        lambda: len(found[ram].bits | found[disk].bits | found[least].bits),
    )
    check(
        "Disk-bound update: rate against fio's mixed rate",
        "≥",
        0.9,
        lambda: (
            (found[fp32].disk_bytes * results["laps"][fp32][0]["parameters"] / found[fp32].seconds)
            / median(results["fio_bytes_per_second"])
        ),
    )
    ratio("Its speed with bf16 moments", "≥", 1.5, fp32, "bf16 moments")
    ratio("Its speed with int8 moments", "≥", 2, fp32, "int8 moments")
    alone, turns, plain, rival = (
        f"8 micro-batches, {name}"
        for name in ("compute alone", "accumulate", "plain loop", "DeepSpeed")
    )
    ratio("8 micro-batches: time against compute alone", "≤", 1.35, turns, alone)
    ratio("8 micro-batches: speed against DeepSpeed on NVMe", "≥", 2, rival, turns)
    check("8 micro-batches: disk bytes a parameter", "≤", 36, lambda: found[turns].disk_bytes)
    check("8 micro-batches: RSS, GiB", "≤", 1.5, lambda: found[turns].rss_gib)
    check(
        "Different final weights with and without `accumulate`",
        "≤",
        1,
        lambda: len(found[turns].bits | found[plain].bits),
    )
    for stage in (2, 3):
        ours, theirs = (f"{name}, 2 ranks, stage {stage}" for name in ("tierflow", "DeepSpeed"))
        ratio(f"2 ranks, stage {stage}: time against DeepSpeed", "≤", 1, ours, theirs)
        ratio(f"2 ranks, stage {stage}: RSS against DeepSpeed", "≤", 1, ours, theirs, "rss_gib")
    return "\n".join(lines)


def plot(results: Results) -> str:
    """Bars of step time and of peak RSS, for the sides that train the same model on one rank."""
    found = {
        name: one
        for name, one in summaries(results).items()
        if SIDES[name].group in ("ram", "disk", "gpu") and not SIDES[name].case.update_alone
    }
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="790" height="{36 + 24 * len(found)}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for left, key, title in ((220, "seconds", "Seconds a step"), (510, "rss_gib", "Peak RSS, GiB")):
        parts.append(f'<text x="{left}" y="18" font-weight="bold">{title}</text>')
        scale = 230 / max(getattr(one, key) for one in found.values())
        for row, (name, one) in enumerate(found.items()):
            value, top = getattr(one, key), 28 + 24 * row
            fill = "#1050b0" if SIDES[name].case.trainer == "Tierflow" else "#a0a8b0"
            width = value * scale
            parts.append(
                f'<rect x="{left}" y="{top}" width="{width:.0f}" height="17" fill="{fill}"/>'
            )
            parts.append(f'<text x="{left + width + 5:.0f}" y="{top + 13}">{value:.2f}</text>')
    for row, name in enumerate(found):
        parts.append(f'<text x="212" y="{41 + 24 * row}" text-anchor="end">{name}</text>')
    return "\n".join([*parts, "</svg>\n"])
