"""The flags that describe a job, which `train` runs and `plan` estimates."""

import argparse

from tierflow.cli import values
from tierflow.cli.errors import CommandError, require

DEFAULT_SEQ_LEN = 512


def add(parser: argparse.ArgumentParser) -> None:
    count = values.integer(1)
    group = parser.add_argument_group("a step")
    group.add_argument(
        "--seq-len",
        type=values.integer(2),
        metavar="N",
        help=f"tokens in a sequence (default: {DEFAULT_SEQ_LEN}, or the model's limit if lower)",
    )
    group.add_argument(
        "--batch-size",
        type=count,
        default=1,
        metavar="N",
        help="sequences in a batch, on each rank (default: 1)",
    )
    group.add_argument(
        "--accumulate", type=count, default=1, metavar="N", help="batches in a step (default: 1)"
    )
    group.add_argument(
        "--recompute",
        action="store_true",
        help="recompute activations in the backward pass, to save memory",
    )
    group.add_argument("--no-packing", action="store_true", help="one example in each sequence")
    group.add_argument(
        "--optimizer",
        choices=("adamw", "lion", "muon", "adafactor"),
        default="adamw",
        help="muon is for the layers' matrices, with adamw for the rest (default: adamw)",
    )

    group = parser.add_argument_group("adapters")
    group.add_argument(
        "--lora",
        type=values.integer(1, 4096),
        metavar="RANK",
        help="train adapters of this rank, and freeze the model",
    )
    group.add_argument(
        "--lora-targets",
        nargs="+",
        metavar="NAME",
        help="the layers that get one, such as q_proj v_proj (default: all linear but the head)",
    )
    group.add_argument(
        "--quantize", choices=("nf4", "int8"), help="keep the frozen model in 4 or 8 bits"
    )


def check(args: argparse.Namespace) -> None:
    for name in ("quantize", "lora_targets", "lora_alpha", "lora_dropout", "merge"):
        if getattr(args, name, None) and not args.lora:
            raise CommandError(f"--{name.replace('_', '-')} needs --lora RANK, such as --lora 16")
    require("transformers", *["peft"] * bool(args.lora))
