"""Parsers of flag values, for argparse's `type=`."""

import math
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path

_COUNT_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def integer(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = _number(text)
        if not (value.is_integer() and minimum <= value <= maximum):
            raise ArgumentTypeError(
                f"expected a whole number from {minimum} to {maximum}, got {text!r}"
            )
        return int(value)

    return parse


def positive(text: str) -> float:
    value = _number(text)
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return value


def non_negative(text: str) -> float:
    value = _number(text)
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"expected 0 or more, got {text!r}")
    return value


def share(text: str) -> float:
    value = _number(text)
    if not 0 <= value < 1:
        raise ArgumentTypeError(f"expected a share from 0 to below 1, such as 0.05, got {text!r}")
    return value


def parameter_count(text: str) -> int:
    """Reads "200K", "478M", "1.5b" or "7e9"."""
    scale = _COUNT_SUFFIXES.get(text[-1:].upper())
    value = _number(text[:-1]) * scale if scale else _number(text)
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"expected a parameter count such as 478M or 7B, got {text!r}")
    return round(value)


def path(text: str) -> Path:
    # An unset shell variable would otherwise mean the current folder.
    if not text:
        raise ArgumentTypeError("expected a path, got an empty string")
    return Path(text).expanduser()


def _number(text: str) -> float:
    """NaN for what is no number, so that every range check refuses it."""
    try:
        return float(text)
    except ValueError:
        return math.nan
