"""Builds, tests and benchmarks tierflow on a GPU, in stages, and writes one JSON report."""

import argparse
import json
import signal
import sys
from functools import partial
from pathlib import Path

from gpu_check import bundle
from gpu_check.runner import ROOT, Run
from gpu_check.stages import ROUNDS, STAGES, build

_ROUND_SECONDS = 540
_GOOD = {"passed", "rehearsed", "skipped"}


def main() -> int:
    known = [*ROUNDS, "build", *STAGES]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=list(ROUNDS), metavar="ROUND_OR_STAGE", help=", ".join(known))
    add("--prepare", action="store_true", help="only download what an offline run needs")
    add("--device", choices=["cuda", "sim"], default="cuda", help="sim rehearses on tiny models")
    add("--output", type=Path, default=ROOT / "out", metavar="FOLDER", help="default: out")
    add("--deadline", type=float, metavar="SECONDS", help=f"default: {_ROUND_SECONDS} a round")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no round or stage {unknown[0]!r}; there are {', '.join(known)}")
    if args.prepare:
        bundle.prepare()
        return 0

    stages = [stage for name in args.names for stage in ROUNDS.get(name, [name]) if name != "build"]
    seconds = args.deadline or _ROUND_SECONDS * max(1, len(ROUNDS.keys() & args.names))
    run = Run(args.device, args.output.resolve(), seconds)
    statuses = {"build": run.stage("build", partial(build, stages))}
    if statuses["build"] in _GOOD:
        statuses |= {name: run.stage(name, STAGES[name]) for name in dict.fromkeys(stages)}
    print(json.dumps(statuses, indent=2), f"report: {run.report_path}", sep="\n")
    return 0 if set(statuses.values()) <= _GOOD else 1


if __name__ == "__main__":
    # Each raises, so that the children are ended and the report is written.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    sys.exit(main())
