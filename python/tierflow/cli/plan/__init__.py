"""`tierflow plan`: its flags. The work is in `job`, which is slow to import."""

from __future__ import annotations

import argparse

from tierflow import _core
from tierflow.cli import job_flags, settings, values
from tierflow.cli.plan import cards

MOST_RANKS_PER_HOST = 8


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "plan",
        help="say whether a model fits, and how fast it would train",
        description="Estimate a training run, on this machine or another. Sizes and "
        "tokens are those of one rank. With --gpu or --device-memory it plans for a GPU, which "
        "need not be here.",
        usage="%(prog)s --params SIZE [options]\n       %(prog)s --model NAME [options]",
        allow_abbrev=False,
        conflict_handler="resolve",  # --profile means more here than in training.
    )
    parser.set_defaults(run=_run)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--params",
        type=values.parameter_count,
        metavar="SIZE",
        help="a bf16 Llama of this size, such as 17B or 1T",
    )
    source.add_argument(
        "--model", metavar="NAME", help="Hugging Face model name or folder; no weights are read"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--tokens", type=values.integer(1), metavar="N", help="in a batch, in place of --batch-size"
    )
    job_flags.add(parser)
    settings.add_flags(parser)
    _add_machine(parser)


def _add_machine(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the machine")
    count = values.integer(1)
    group.add_argument(
        "--gpu", type=cards.named, metavar="NAME", help=f"one of {', '.join(cards.CARDS)}"
    )
    group.add_argument("--ram", type=_size, metavar="SIZE", help="all RAM of a host, such as 64GiB")
    group.add_argument("--ranks", type=count, default=1, metavar="N", help="(default: 1)")
    group.add_argument(
        "--ranks-per-host",
        type=count,
        metavar="N",
        help=f"those that share cores and disks (default: up to {MOST_RANKS_PER_HOST})",
    )
    group.add_argument(
        "--disk",
        type=_size,
        metavar="SIZE",
        help="room on disk, or 0 for none (default: what is free in --nvme, else enough)",
    )
    group.add_argument(
        "--endurance",
        type=_size,
        metavar="SIZE",
        help="the writes that the disk is rated for (default: 600 times its size)",
    )
    group.add_argument(
        "--profile", type=values.path, metavar="FILE", help="rates that `tierflow bench` measured"
    )
    group.add_argument(
        "--rate",
        nargs="+",
        action="extend",
        default=[],
        type=_rate,
        metavar="NAME=VALUE",
        help="rates that you know, a second, such as disk_read=12GB or matmul=600e12",
    )


def _size(text: str) -> int:
    try:
        return _core.parse_size(text.encode(errors="replace").decode())
    except _core.ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _rate(text: str) -> tuple[str, float]:
    name, equals, value = text.encode(errors="replace").decode().partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as upload=25GB, got {text!r}")
    try:
        return name, float(value)
    except ValueError:
        return name, _size(value.removesuffix("/s"))


def _run(args: argparse.Namespace) -> None:
    job_flags.check(args)

    from tierflow.cli.plan import job

    job.run(args)
