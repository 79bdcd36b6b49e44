"""`--config FILE`: a command's flags from YAML. Those on the command line win."""

import argparse
import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tierflow.cli import values
from tierflow.cli.errors import CommandError, reason, require

LARGEST_BYTES = 2**20

# One of a group on the command line replaces the others in the file.
_ALTERNATIVES = ({"--model", "--shape"}, {"--steps", "--epochs"}, {"--eval-data", "--eval-share"})
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=values.path, metavar="FILE", help="more flags, as YAML: `seq-len: 2048`"
    )


def expand(parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """`words` are a subcommand's arguments."""
    finder = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    add_flag(finder)
    path = finder.parse_known_args(words)[0].config
    actions = parser._option_string_actions
    if path is None or "--config" not in actions:
        return list(words)

    given = {word.partition("=")[0] for word in words}
    given = given.union(*(group for group in _ALTERNATIVES if group & given))
    more, seen = [], {"--config", "--help"}
    for where, name, items in _entries(path):
        flag = "--" + name.lstrip("-").replace("_", "-")
        if flag not in actions:
            close = "".join(
                f"; try {one[2:]}" for one in difflib.get_close_matches(flag, actions, 1)
            )
            raise CommandError(f"{where}: there is no flag {name}{close}")
        if flag in seen:
            raise CommandError(f"{where}: {name} is given twice")
        seen.add(flag)
        if flag in given or not items:
            continue
        if actions[flag].nargs == "+":
            more += [flag, *items]
        elif len(items) > 1:
            raise CommandError(f"{where}: {name} takes one value, not a list")
        elif actions[flag].nargs != 0:
            more.append(f"{flag}={items[0]}")
        elif items[0].lower() in _SWITCHES:
            more += [flag] * _SWITCHES[items[0].lower()]
        else:
            raise CommandError(f"{where}: {name} is true or false, not {items[0]!r}")
    return [*more, *words]


def _entries(path: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Values stay the text that was written, for the flags' own parsers."""
    require("yaml")
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_BYTES + 1)
        if len(content) > LARGEST_BYTES:
            raise CommandError(f"{path} is larger than {LARGEST_BYTES:,} bytes; check --config")
        root: Any = yaml.compose(content, yaml.SafeLoader)
    except (OSError, RecursionError) as error:
        raise CommandError(f"cannot read {path}: {reason(error)}") from error
    except yaml.YAMLError as error:
        raise CommandError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode):
        raise CommandError(f"{path} must hold lines such as `seq-len: 2048`")
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise CommandError(f"{where}: a flag takes a value or a list of values")
        yield where, key.value, [node.value for node in items if not node.tag.endswith(":null")]
