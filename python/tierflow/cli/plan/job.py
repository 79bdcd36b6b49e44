"""One run of `tierflow plan`: turns the flags into a machine and a job, and prints the forecast."""

import argparse
import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tierflow
from tierflow import _core
from tierflow._runtime import gpu
from tierflow.cli import adapters, settings, source
from tierflow.cli.errors import CommandError
from tierflow.cli.plan import MOST_RANKS_PER_HOST, advice, fit, model, report

# What a rank's process takes for itself: CUDA's context and libraries, and Python with PyTorch.
_OWN_CARD_BYTES = 2**30
_OWN_RAM_BYTES = 2 * 2**30


def run(args: argparse.Namespace) -> None:
    config = _config(args)
    name, description = model.description(args.model, args.params, config)
    if args.seq_len is None:
        args.seq_len = source.seq_len(None, name, description)
        args.seq_len = min(args.seq_len, args.tokens or args.seq_len)
    if args.tokens and args.tokens < args.seq_len:
        raise CommandError(f"--tokens {args.tokens} is less than one sequence; lower --seq-len")
    if args.tokens and args.batch_size > 1:
        raise CommandError("--tokens and --batch-size both give a batch's size; pass one")
    machine = _machine(args, config)
    assess = partial(_assess, description=description, machine=machine)

    result = {"model": name, "gpu": args.gpu and args.gpu.name, **assess(args)}
    result["endurance_bytes"] = args.endurance or advice.RATED_FILLS * _drive_bytes(args, machine)
    result["wear_days"] = advice.wear_days(result, result["endurance_bytes"])
    nearest = advice.nearest_fit(args, result, assess)
    result["command"] = nearest and advice.command(*nearest)
    result["command_differs"] = nearest is not None and nearest[0] is not args
    if args.model:
        try:
            source.seq_len(args.seq_len, name, description)
        except CommandError as error:
            result["notes"].append(f"train refuses this: {error}")
    print(json.dumps(result, indent=2) if args.json else report.text(result))
    if result["refusal"]:
        raise CommandError(f"the model does not fit: {result['refusal']}")


def _config(args: argparse.Namespace) -> tierflow.Config:
    # A `Config` refuses a GPU that this machine lacks, and another machine's profile.
    here = {"device": "cpu", "profile": None, "trace": None}
    return settings.to_config(argparse.Namespace(**vars(args) | here))


def _assess(job: argparse.Namespace, description: Any, machine: fit.Machine) -> dict[str, Any]:
    config, skeleton = _config(job), source.skeleton(description)
    dtype = config.dtype or skeleton.dtype
    if job.lora:
        with torch.device("meta"):
            adapters.attach(skeleton, job, dtype)
    of_card = job.gpu.rates(dtype == torch.float32) if job.gpu else {}
    result = fit.assess(
        skeleton, job, config, replace(machine, rates=[*of_card.items(), *job.rate])
    )
    for name, rate in result["step"]["rates"].items() if result["step"] else ():
        if name in of_card and name not in dict(job.rate):
            rate["origin"] = "data sheet"
    trained = skeleton.num_parameters(only_trainable=True)
    return result | {"trained_parameters": trained, "lora": job.lora, "quantize": job.quantize}


def _machine(args: argparse.Namespace, config: tierflow.Config) -> fit.Machine:
    together = args.ranks_per_host or min(args.ranks, MOST_RANKS_PER_HOST)
    device, card_bytes = _device(args, config), None
    if args.gpu:
        card_bytes = int(args.gpu.memory_gib * 2**30) - _OWN_CARD_BYTES
    elif device.startswith("cuda") and config.device_memory is None:
        card = torch.device(device)
        card_bytes = gpu.free_bytes(card) if (card.index or 0) < torch.cuda.device_count() else None

    if args.ram is not None:
        ram_bytes = args.ram // together - _OWN_RAM_BYTES
        if ram_bytes <= 0:
            raise CommandError(
                f"--ram {_core.format_size(args.ram)} leaves nothing after 2 GiB for each process; "
                "write it as 64GiB"
            )
    elif config.host_memory is None:
        ram_bytes = _core.available_ram_bytes() // together
    else:
        ram_bytes = None  # A budget alone may be for any machine.

    disk_bytes = args.disk
    if disk_bytes is None and args.nvme:
        disk_bytes = _summed(args.nvme, "free") // together
    return fit.Machine(
        device,
        ram_bytes,
        card_bytes,
        disk_bytes,
        args.ranks,
        together,
        args.profile,
    )


def _device(args: argparse.Namespace, config: tierflow.Config) -> str:
    name: str = args.device
    if name == "auto":
        wanted = args.gpu or config.device_memory is not None or torch.cuda.is_available()
        return "cuda" if wanted else "cpu"
    if not re.fullmatch(r"cpu|sim|cuda(:\d+)?", name):
        raise CommandError(f"--device {name!r} is unknown; use auto, cpu or cuda")
    if args.gpu and not name.startswith("cuda"):
        raise CommandError(f"--gpu does not go with --device {name}")
    return name


def _drive_bytes(args: argparse.Namespace, machine: fit.Machine) -> int:
    """One rank's share."""
    whole = _summed(args.nvme, "total") if args.nvme else advice.ASSUMED_DRIVE_BYTES
    return args.disk or whole // machine.ranks_per_host


def _summed(folders: Sequence[Path], what: str) -> int:
    """Folders on one file system share its space."""
    usages = {one.stat().st_dev: shutil.disk_usage(one) for one in folders}
    return sum(getattr(usage, what) for usage in usages.values())
