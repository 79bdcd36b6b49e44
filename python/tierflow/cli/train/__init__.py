"""`tierflow train`: its flags. The work is in `job`, which is slow to import."""

from __future__ import annotations

import argparse

from tierflow.cli import flag_file, job_flags, settings, values
from tierflow.cli.errors import CommandError, require
from tierflow.cli.train import output
from tierflow.cli.train.data.sources import FORMATS

DEFAULT_STEPS = 100


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "train",
        help="fine-tune a causal language model",
        description="Fine-tune a Hugging Face causal language model on text or conversations.",
        usage="%(prog)s --model NAME --data FILE --output FOLDER [options]\n"
        "       %(prog)s --config FILE [options]\n"
        "       %(prog)s --shape SIZE [options]",
        allow_abbrev=False,
    )
    parser.set_defaults(run=_run)
    flag_file.add_flag(parser)
    _add_model(parser)
    _add_data(parser)
    _add_training(parser)
    job_flags.add(parser)
    _add_adapters(parser)
    _add_checkpoints(parser)
    settings.add_flags(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model and output")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", metavar="NAME", help="Hugging Face model name or folder")
    source.add_argument(
        "--shape",
        type=values.parameter_count,
        metavar="SIZE",
        help="a random bf16 Llama of this size, such as 478M or 7B; "
        "--data and --output are then optional",
    )
    group.add_argument(
        "--output", type=values.path, metavar="FOLDER", help="new or empty folder for the result"
    )


def _add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    held_out = group.add_mutually_exclusive_group()
    for container, flag, meaning in (
        (group, "--data", "text, JSON, CSV or Parquet files, folders, or names on the Hub"),
        (held_out, "--eval-data", "the same, to measure a held-out loss on"),
    ):
        container.add_argument(
            flag, nargs="+", action="extend", type=values.path, metavar="FILE", help=meaning
        )
    held_out.add_argument(
        "--eval-share",
        type=values.share,
        metavar="SHARE",
        help="hold out this share of --data instead, such as 0.05",
    )
    group.add_argument(
        "--eval-every",
        type=values.integer(1),
        metavar="N",
        help="steps between held-out losses (default: only before and after)",
    )
    group.add_argument("--format", choices=FORMATS, help="of all files (default: by their names)")
    group.add_argument(
        "--text-field",
        metavar="NAME",
        help="the column with the text or the chat messages (default: by the columns' names)",
    )
    group.add_argument(
        "--chat-template",
        metavar="FILE",
        help="a Jinja file, or chatml (default: the tokenizer's own)",
    )
    group.add_argument(
        "--loss-on",
        choices=("answers", "all"),
        help="what is learnt of conversations and completions (default: answers)",
    )


def _add_training(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    length = group.add_mutually_exclusive_group()
    length.add_argument(
        "--steps",
        type=values.integer(1),
        metavar="N",
        help=f"optimizer steps (default: {DEFAULT_STEPS})",
    )
    length.add_argument("--epochs", type=values.positive, metavar="N", help="passes over the data")
    group.add_argument(
        "--lr",
        type=values.positive,
        help="peak learning rate (default: 2e-5; 2e-4 with --lora; a fifth for lion)",
    )
    group.add_argument(
        "--warmup",
        type=values.non_negative,
        default=0.1,
        metavar="N",
        help="steps in which the rate rises; below 1, a share of the run (default: 0.1)",
    )
    group.add_argument(
        "--schedule",
        choices=("linear", "cosine", "constant"),
        default="linear",
        help="how the rate then falls (default: linear)",
    )
    group.add_argument(
        "--weight-decay",
        type=values.non_negative,
        default=0.0,
        metavar="RATE",
        help="for all but biases and norms (default: 0)",
    )
    group.add_argument(
        "--clip-norm",
        type=values.non_negative,
        default=1.0,
        metavar="NORM",
        help="largest gradient norm; 0 turns clipping off (default: 1)",
    )
    group.add_argument(
        "--seed",
        type=values.integer(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="for data order, dropout and random weights (default: 0)",
    )


def _add_adapters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("more on adapters")
    group.add_argument(
        "--lora-alpha", type=values.integer(1), metavar="N", help="(default: twice the rank)"
    )
    group.add_argument("--lora-dropout", type=values.share, metavar="SHARE", help="(default: 0)")
    group.add_argument(
        "--merge", action="store_true", help="also write the model with the adapters merged in"
    )


def _add_checkpoints(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "checkpoints", "They go into --output. Ctrl-C and SIGTERM save one too."
    )
    group.add_argument(
        "--save-every", type=values.integer(1), metavar="N", help="steps between checkpoints"
    )
    group.add_argument(
        "--keep",
        type=values.integer(1),
        default=2,
        metavar="N",
        help="how many of the newest stay (default: 2)",
    )
    group.add_argument(
        "--resume", action="store_true", help="go on from the newest, if there is one"
    )


def _run(args: argparse.Namespace) -> None:
    if args.model is not None and args.data is None:
        raise CommandError("--model needs --data FILE, the text or conversations to train on")
    if args.model is not None and args.output is None:
        raise CommandError("--model needs --output FOLDER, where the result is saved")
    for name in ("text_field", "format", "epochs", "eval_data", "eval_share"):
        if getattr(args, name) and args.data is None:
            raise CommandError(f"--{name.replace('_', '-')} needs --data FILE")
    if args.eval_every and not (args.eval_data or args.eval_share):
        raise CommandError("--eval-every needs --eval-data FILE or --eval-share SHARE")
    if args.output is None and (args.save_every or args.resume or args.merge):
        raise CommandError("--save-every, --resume and --merge need --output FOLDER")
    if args.quantize and args.model is None:
        raise CommandError("--quantize needs --model, whose files are quantised as they load")
    job_flags.check(args)
    args.lr = args.lr or (2e-4 if args.lora else 2e-5) / (5 if args.optimizer == "lion" else 1)
    args.steps = None if args.epochs else args.steps or DEFAULT_STEPS
    config = settings.to_config(args)
    if args.output is not None:
        output.check(args.output, resume=args.resume)
    require("tqdm", "jinja2", *["bitsandbytes"] * bool(args.quantize))

    from tierflow.cli.train import job

    job.run(args, config)
