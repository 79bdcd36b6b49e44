"""The `type` and `params` of the optimizer and scheduler sections."""

import difflib
from collections.abc import Mapping
from typing import Any

from tierflow._config.deepspeed_keys import Kind
from tierflow._config.deepspeed_options import Options

# Only the script can know these. For the others, "auto" means the default.
_WITHOUT_DEFAULT = ("lr", "warmup_num_steps", "total_num_steps")


def type_of(options: Options, section: str) -> str | None:
    """None if there is no such section."""
    key = f"{section}.type"
    if key in options.auto:
        raise options._needs_value(key)
    if key not in options.values and options.values.get(f"{section}.params"):
        raise options._error(f"{section} has params and no type")
    return options.values.get(key)


def params_of(options: Options, section: str, kinds: Mapping[str, Kind]) -> dict[str, Any]:
    params = {}
    for name, value in options.values.get(f"{section}.params", {}).items():
        key = f"{section}.params.{name}"
        if name not in kinds:
            near = difflib.get_close_matches(name, kinds, n=1)
            hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(kinds)}"
            if name == "max_grad_norm":
                hint = "use gradient_clipping"
            raise options._error(f"unknown key {key}; {hint}")
        if key in options.auto:
            if name in _WITHOUT_DEFAULT:
                raise options._needs_value(key)
        elif value is not None or name in _WITHOUT_DEFAULT:
            try:
                params[name] = kinds[name](value)
            except ValueError as error:
                raise options._error(f"{key} must be {error}, not {value!r}") from None
    return params
