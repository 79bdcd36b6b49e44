"""One run of `tierflow plan`: turns the flags into a scenario, and prints its forecast."""

import argparse
import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

import tierflow
from tierflow import _core
from tierflow._config.settings import to_native
from tierflow.cli import settings
from tierflow.cli.errors import CommandError
from tierflow.cli.plan import MOST_RANKS_PER_HOST, model, report
from tierflow.cli.train import DEFAULT_SEQ_LEN


def run(args: argparse.Namespace) -> None:
    # A `Config` refuses a GPU that this machine lacks, and another machine's profile.
    here = {"device": "cpu", "profile": None, "trace": None}
    config = settings.to_config(argparse.Namespace(**vars(args) | here))
    native = to_native(config)
    native.device = _device(args.device, config)
    seq_len = args.seq_len or min(DEFAULT_SEQ_LEN, args.tokens or DEFAULT_SEQ_LEN)
    if args.tokens and args.tokens < seq_len:
        raise CommandError(f"--tokens {args.tokens} is less than one sequence; lower --seq-len")
    step = {
        "ranks": args.ranks,
        "ranks_per_host": args.ranks_per_host or min(args.ranks, MOST_RANKS_PER_HOST),
        "stage": args.stage or 3,
        "batch_tokens": args.tokens or seq_len,
        "sequence_tokens": seq_len,
        "batches": args.accumulate,
        "recompute": args.recompute,
    }
    disk_bytes = args.disk
    if disk_bytes is None and args.nvme:
        disk_bytes = _free_bytes(args.nvme) // step["ranks_per_host"]
    name, skeleton = model.skeleton(args.model, args.params, config)

    scenario = _core.Scenario(config=native, disk_bytes=disk_bytes, **step)
    forecast = _core.forecast(model.describe(skeleton, config), scenario, args.profile, args.rate)
    result = {"model": name, "device": native.device, **step, **forecast}
    result["notes"] = [settings.with_flag_names(note) for note in result["notes"]]
    if result["refusal"]:
        result["refusal"] = settings.with_flag_names(result["refusal"])
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    if result["refusal"]:
        raise CommandError(f"the model does not fit: {result['refusal']}")


def _device(name: str, config: tierflow.Config) -> str:
    if name == "auto":
        return "cuda" if config.device_memory is not None or torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|sim|cuda(:\d+)?", name):
        raise CommandError(f"--device {name!r} is unknown; use auto, cpu or cuda")
    return name


def _free_bytes(folders: Sequence[Path]) -> int:
    """Folders on one file system share its space."""
    return sum({one.stat().st_dev: shutil.disk_usage(one).free for one in folders}.values())
