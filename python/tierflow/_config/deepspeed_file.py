"""Turns a configuration file, which is Hjson, into nested dicts."""

import os
from typing import Any

from tierflow._core import ConfigError

# Real ones have a few KiB, and the parser takes about a second for this.
_LIMIT_BYTES = 256 << 10


class _Pairs(list[tuple[str, Any]]):
    """An object as it is written, with any duplicates."""


def read_file(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(_LIMIT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _LIMIT_BYTES:
        raise ConfigError(f"{path} is over {_LIMIT_BYTES >> 10} KiB, so it is no configuration")
    try:
        tree = _checked(_parse(text, path), path, "")
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply") from None
    if not isinstance(tree, dict) or not tree:
        raise ConfigError(f'{path}, line 1: expected settings such as {{"train_batch_size": 8}}')
    return tree


def _parse(text: str, path: str) -> Any:
    try:
        import hjson
    except ImportError:
        raise ConfigError(
            f"reading {path} needs hjson: pip install 'tierflow[deepspeed]'"
        ) from None
    try:
        return hjson.loads(text.rstrip() + "\n", object_pairs_hook=_Pairs)
    except hjson.HjsonDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except IndexError:  # After a last line end, only a comment makes the parser run off the text.
        line = text.count("\n", 0, text.rfind("/*")) + 1
        raise ConfigError(f"{path}, line {line}: the comment is never closed") from None
    except (OverflowError, ValueError):
        raise ConfigError(f"{path} holds a number that is too large") from None


def _checked(value: Any, path: str, prefix: str) -> Any:
    if isinstance(value, _Pairs):
        tree = {}
        for key, one in value:
            if key in tree:
                raise ConfigError(f"{path}: {prefix}{key} is given twice; keep one")
            if '"' in key:  # Hjson takes what follows an open string for a bare key.
                raise ConfigError(f"{path}: a quote is missing at or before {prefix}{key}")
            tree[key] = _checked(one, path, f"{prefix}{key}.")
        return tree
    if isinstance(value, list):
        return [_checked(one, path, prefix) for one in value]
    return value
