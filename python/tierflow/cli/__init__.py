"""The `tierflow` command."""

import argparse
import sys
from collections.abc import Sequence

import tierflow
from tierflow.cli import bench, doctor, export, flag_file, plan, settings, train
from tierflow.cli.errors import CommandError
from tierflow.cli.interrupt import Stop, exit_on_interrupt

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="tierflow",
        description="Train models whose state is spread over GPU, RAM and NVMe.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    train.register(commands)
    plan.register(commands)
    doctor.register(commands)
    export.register(commands)
    bench.register(commands)
    words = list(sys.argv[1:] if argv is None else argv)

    try:
        if words and words[0] in commands.choices:
            words[1:] = flag_file.expand(commands.choices[words[0]], words[1:])
        args = parser.parse_args(words)
        with exit_on_interrupt():
            args.run(args)
    except Stop as stop:
        return int(stop.args[0])
    except CommandError as error:
        message = str(error)
    except tierflow.Error as error:
        message = settings.with_flag_names(str(error))
        message = f"{message}\n{settings.glossary(message)}".rstrip()
    else:
        return 0
    print(f"tierflow {words[0]}: error: {message}", file=sys.stderr)
    return 1
