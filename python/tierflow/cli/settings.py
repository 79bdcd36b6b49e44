"""The flags that stand for `tierflow.Config`."""

import argparse
import re

import torch

import tierflow
from tierflow.cli import values

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

_TERMS = {
    "remainder": "what completes a 16-bit weight to its exact fp32 value",
    "moment": "one of the optimizer's running averages",
    "carry": "what completes a long sum of bf16 gradients to fp32",
    "staging": "buffers for transfers, among them the window through which weights stream",
    "window": "the buffer through which weights stream",
}

_SETTING_NAME = re.compile(
    r"(?<![\w/-])(?:(device_memory|host_memory|activation_memory|grad_dtype|moment_dtype)(?![\w/])=?|(nvme|device|dtype|trace)=)"
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("placement and precision")
    group.add_argument(
        "--device", default="auto", help="auto, cpu or cuda:N (default: a GPU if there is one)"
    )
    group.add_argument(
        "--device-memory",
        metavar="SIZE",
        help="most GPU memory for weights, gradients and optimizer state, such as 20GiB "
        "(default: from what is free)",
    )
    group.add_argument(
        "--host-memory",
        metavar="SIZE",
        help="most RAM for the same, such as 48GiB (default: from what is free)",
    )
    group.add_argument(
        "--activation-memory",
        metavar="SIZE",
        help="the part of that RAM for saved activations, which then spill to --nvme "
        "(default: they stay on the device)",
    )
    group.add_argument(
        "--nvme",
        nargs="+",
        type=values.path,
        metavar="FOLDER",
        help="folders for what RAM cannot hold",
    )
    group.add_argument("--dtype", choices=DTYPES, help="compute type (default: the model's own)")
    group.add_argument(
        "--grad-dtype",
        choices=DTYPES,
        help="type that gradients accumulate in (default: the compute type)",
    )
    group.add_argument(
        "--moment-dtype",
        choices=("fp32", "bf16", "int8"),
        default="fp32",
        help="type that Adam's moments are kept in (default: fp32)",
    )
    group.add_argument(
        "--stage",
        type=int,
        choices=(1, 2, 3),
        help="under torchrun, shard optimizer state (1), also gradients (2), or all (default: 3)",
    )
    group.add_argument("--trace", type=values.path, metavar="FILE", help="a timeline for Perfetto")
    group.add_argument(
        "--profile", type=values.path, metavar="FILE", help="I/O settings from tierflow bench"
    )
    group.add_argument("--threads", type=values.integer(1), metavar="N", help="optimizer threads")


def to_config(args: argparse.Namespace) -> tierflow.Config:
    return tierflow.Config(
        device=args.device,
        device_memory=args.device_memory,
        host_memory=args.host_memory,
        activation_memory=args.activation_memory,
        nvme=[str(folder) for folder in args.nvme] if args.nvme else None,
        dtype=args.dtype,
        grad_dtype=args.grad_dtype,
        moment_dtype=args.moment_dtype,
        trace=args.trace,
        profile=args.profile,
        stage=args.stage,
        threads=args.threads,
    )


def glossary(text: str) -> str:
    """Defines those of tierflow's own words that `text` uses."""
    used = re.findall(r"(?<![\w/-])([a-z]+)[12]?(?![\w/-])", text)
    return "\n".join(f"{term}: {meaning}" for term, meaning in _TERMS.items() if term in used)


def with_flag_names(message: str) -> str:
    """Rewrites a library message so that it names `--host-memory` and not `host_memory`."""

    def flag(match: re.Match[str]) -> str:
        name = "--" + (match[1] or match[2]).replace("_", "-")
        value_follows = match[0].endswith("=") and re.match(r"[\w\"'/]", message[match.end() :])
        return f"{name}=" if value_follows else name

    return _SETTING_NAME.sub(flag, message)
