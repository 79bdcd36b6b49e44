"""`tierflow plan`, for the benchmarks that check it or are sized by it."""

import contextlib
import io
import json
import sys
from typing import Any

from tierflow import cli


def plan(*flags: object) -> Any:
    """What it prints as JSON."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if cli.main(["plan", "--json", *map(str, flags)]):
            sys.exit(output.getvalue())
    return json.loads(output.getvalue())
