"""Compares tierflow-bench with fio and with a STREAM-style loop, as medians of alternating runs."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.fio import Fio

Rates = dict[str, float]
TOLERANCE = 0.1
MEMORY_BYTES = 2**30
WAYS = ("read", "write", "mixed")


def output_of(*words: object) -> Any:
    result = subprocess.run([str(word) for word in words], capture_output=True)
    if result.returncode != 0:
        sys.exit(f"{words[0]} failed: {result.stderr.decode(errors='replace')}")
    return json.loads(result.stdout)


def our_ram(programs: Path) -> Rates:
    flags = ["--only", "ram", "--memory", MEMORY_BYTES, "--json"]
    return {
        f"RAM {loop}, {row['threads']} thread(s)": row[f"{loop}_bytes_per_second"]
        for row in output_of(programs / "tierflow-bench", *flags)["ram"]
        for loop in ("scale", "copy")
    }


def stream(programs: Path) -> Rates:
    return {
        f"RAM {loop}, {threads} thread(s)": rate
        for threads in sorted({1, len(os.sched_getaffinity(0))})
        for loop, rate in output_of(programs / "stream_loop", MEMORY_BYTES, threads).items()
    }


def our_disk(programs: Path, fio: Fio, folder: Path, size_bytes: int) -> Rates:
    flags = ["--only", "disk", "--nvme", folder, "--engine", fio.engine, "--size", size_bytes]
    # So much time that each pass covers the file, as fio's do.
    flags += ["--block", fio.block_bytes, "--depth", fio.depth, "--seconds", 60, "--json"]
    (row,) = output_of(programs / "tierflow-bench", *flags)["disk"]
    return {way: row[way]["bytes_per_second"] for way in WAYS}


def compare(ours: Callable[[], Rates], theirs: Callable[[], Rates], rounds: int) -> dict[str, Any]:
    """A ratio is the median over neighbouring runs, so that drift in the machine cancels."""
    runs = timing.alternate({"ours": ours, "theirs": theirs}, rounds)
    # How many ratios fall below the true median is binomial: cut each tail at 2.5%.
    tails = (sum(math.comb(rounds, k) for k in range(n + 2)) / 2**rounds for n in range(rounds))
    cut = next(n for n, tail in enumerate(tails) if tail > 0.025)
    rows = {}
    for name in runs["theirs"][0]:
        mine, reference = ([run[name] / 1e9 for run in runs[side]] for side in runs)
        ratios = sorted(a / b for a, b in zip(mine, reference, strict=True))
        rows[name] = {
            "rate": statistics.median(mine),
            "reference_rate": statistics.median(reference),
            "ratio": statistics.median(ratios),
            "ratio_from": ratios[cut],
            "ratio_to": ratios[-1 - cut],
        }
    return rows


def size(text: str) -> int:
    digits = text.upper().removesuffix("B").removesuffix("I")
    return int(digits.rstrip("KMG")) << 10 * ("KMG".find(digits[-1]) + 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/default"))
    parser.add_argument("--folder", type=Path, help="on the disk to compare (default: RAM only)")
    parser.add_argument("--engine", nargs="+", default=["io_uring", "libaio", "threads"])
    parser.add_argument("--block", nargs="+", type=size, default=[2**20])
    parser.add_argument("--depth", nargs="+", type=int, default=[16])
    parser.add_argument("--size", type=size, default="512MiB", help="of a pass")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-ram", action="store_true", help="compare only the disk")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.rounds, args.size, *args.block, *args.depth) < 1:
        parser.error("sizes, depths and --rounds must be 1 or more")
    programs = args.build / "bench/tiers"

    rows = {}
    if not args.no_ram:
        rows = compare(partial(our_ram, programs), partial(stream, programs), args.rounds)
    for engine, depth, block in product(args.engine, args.depth, args.block) if args.folder else ():
        # Each of fio's jobs gets the same number of whole blocks.
        fio, size_bytes = Fio(engine, depth, block), args.size + -args.size % (depth * block)
        ours = partial(our_disk, programs, fio, args.folder, size_bytes)
        found = compare(ours, partial(fio.rates, args.folder, size_bytes, *WAYS), args.rounds)
        rows |= {f"{engine} {way}, {depth} x {block >> 10} KiB": found[way] for way in WAYS}
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{'GB/s':32}{'bench':>8}{'reference':>11}{'ratio':>7}  95% interval")
        for name, row in rows.items():
            print("{:32}{:8.2f}{:11.2f}{:7.0%}  {:.0%} to {:.0%}".format(name, *row.values()))
    return any(abs(row["ratio"] - 1) > TOLERANCE for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
