"""Runs the sides in turn, each in a process of its own, and reports them against the targets."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from harness.fio import Fio
from race import report
from race.sides import SIDES

CASES = ("ram", "disk", "disk-bound", "accumulate", "ranks")


def lap(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Times are rank 0's. Bytes are those of all ranks."""
    ranks = SIDES[name].ranks
    launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory(dir=args.folder.resolve()) as scratch:
        options = {key: getattr(args, key) for key in ("steps", "tokens", "parameters", "widen")}
        options["trace"] = args.traces and str(args.traces.resolve() / f"{name}.json")
        command = [sys.executable, *launch, "-m", "race.lap", name, json.dumps(options)]
        # PyTorch's tensors on huge pages save DeepSpeed on NVMe a third of its RSS.
        tuned = {"THP_MEM_ALLOC_ENABLE": "1"} if SIDES[name].case.trainer == "DeepSpeed" else {}
        done = subprocess.run(
            command,
            cwd=scratch,
            env=os.environ | tuned,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            return {"error": done.stderr}
        parts = [json.loads(Path(scratch, f"rank{i}.json").read_text()) for i in range(ranks)]
    figures: dict[str, Any] = parts[0]
    for key in ("peak_rss_bytes", "link_bytes"):
        figures[key] = sum(part[key] for part in parts)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/race", description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help="on the disk, with 12 GB free")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--sides", nargs="+", choices=SIDES, metavar="NAME", help="only these")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed, in each round")
    parser.add_argument("--tokens", type=int, default=256, help="in a step; disk-bound has 16")
    parser.add_argument("--parameters", type=float, help="a Llama of this size, for a quick try")
    parser.add_argument("--widen", action="store_true", help="multiply bf16 in fp32, on each side")
    parser.add_argument("--output", type=Path, default=Path("race.json"))
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="for tierflow's sides")
    args = parser.parse_args()
    if args.traces:
        args.traces.mkdir(parents=True, exist_ok=True)

    gpus = torch.cuda.device_count()
    cases = {*args.cases, "gpu"} if gpus and "ram" in args.cases else set(args.cases)
    names = args.sides or [
        name for name, side in SIDES.items() if side.group in cases and not 0 < gpus < side.ranks
    ]
    results: report.Results = {"laps": {name: [] for name in names}, "fio_bytes_per_second": []}
    for turn in range(args.rounds):
        for name in names[:: -1 if turn % 2 else 1]:
            if name == "fp32 moments":
                # On a file as large as that state.
                rates = Fio("libaio", depth=32).rates(args.folder, 4560 * 2**20, "mixed", loops=4)
                results["fio_bytes_per_second"].append(rates["mixed"])
            figures = lap(name, args)
            results["laps"][name].append(figures)
            args.output.write_text(json.dumps(results))
            news = figures.get("error") or " ".join(f"{s:.2f}" for s in figures["seconds"])
            print(f"round {turn + 1}, {name}: {news}", file=sys.stderr, flush=True)

    print(report.table(results), report.targets(results), sep="\n\n")
    if args.plot:
        args.plot.write_text(report.plot(results))
    sys.exit(len(report.summaries(results)) < len(names))


if __name__ == "__main__":
    main()
