"""Failures that the user can fix, reported without a traceback."""

from importlib.util import find_spec


class CommandError(Exception):
    """Its message gives the cause and what to change."""


def reason(error: BaseException) -> str:
    """Another library's error as a clause for one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def require(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            wanted = package if package == "bitsandbytes" else "'tierflow[train]'"
            raise CommandError(f"{package} is not installed; run: pip install {wanted}")
