"""What one configuration asks for."""

import difflib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tierflow._config.deepspeed_file import read_file
from tierflow._config.deepspeed_keys import TOP, Lacking, Schema, Unneeded, Unused, table
from tierflow._core import ConfigError

Source = str | os.PathLike[str] | Mapping[str, Any]

_OFFLOADS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")


@dataclass
class Options:
    """`Config.deepspeed`. Keys are written with dots, as in "fp16.loss_scale"."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)  # Those that are read.
    auto: list[str] = field(default_factory=list)  # Those that would be read, but are "auto".
    unneeded: list[str] = field(default_factory=list)
    lacking: list[str] = field(default_factory=list)
    _tree: dict[str, Any] = field(default_factory=dict, repr=False)
    _ways_out: list[str] = field(default_factory=list, repr=False)

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {problem}")

    def _needs_value(self, key: str) -> ConfigError:
        name = key.rpartition(".")[2]
        return self._error(f'{key} is "auto"; write its value there, or pass auto={{"{name}": …}}')

    def _enabled(self, section: str) -> bool:
        return bool(self.values.get(f"{section}.enabled"))

    def _folders(self) -> list[str]:
        keys = [
            f"{key}.nvme_path" for key in _OFFLOADS if self.values.get(f"{key}.device") == "nvme"
        ]
        if missing := [key for key in keys if key not in self.values]:
            raise self._error(f'{missing[0]} must name a folder, since the device is "nvme"')
        paths = (os.path.normpath(os.path.expanduser(self.values[key])) for key in keys)
        return list(dict.fromkeys(paths))

    def _settings(self) -> dict[str, Any]:
        """Keywords for `Config`, without the folders."""
        # Stage 0 shards nothing, and gives the results of stage 1.
        settings: dict[str, Any] = {"stage": self.values.get("zero_optimization.stage") or 1}
        has_bf16 = "bf16" in self._tree  # Then its old name is ignored.
        if self._enabled("bf16" if has_bf16 else "bfloat16"):
            settings["dtype"] = "bf16"
        if self._enabled("fp16") and settings.setdefault("dtype", "fp16") != "fp16":
            raise self._error("fp16 and bf16 are both enabled; keep one")
        # The other types are the default, or are too narrow to divide by a loss scale.
        if self.values.get("data_types.grad_accum_dtype") in ("fp32", "float32", "float"):
            settings["grad_dtype"] = "fp32"
        return {**settings, **self.values.get("tierflow", {})}

    def _set_up(self, folders: Iterable[str]) -> None:
        """What must wait until a model is offloaded, so that any file can be read anywhere."""
        if self._ways_out:
            raise self._error("tierflow lacks what these would do: " + "; ".join(self._ways_out))
        for folder in set(folders) & set(self._folders()):
            try:
                os.makedirs(folder, exist_ok=True)
            except OSError as error:
                raise self._error(
                    f"cannot make nvme_path {folder}: {error.strerror}; change it, or pass nvme="
                ) from None


def read(source: Source, auto: Mapping[str, Any]) -> Options:
    if isinstance(source, Mapping):
        name, tree = "the DeepSpeed configuration", source
    elif isinstance(source, str | os.PathLike):
        name, tree = os.fspath(source), read_file(os.fspath(source))
    else:
        raise ConfigError(f"expected a DeepSpeed file or dict, not {type(source).__name__}")
    options = Options(name)
    options._tree = _filled(tree, _by_key(options, tree, auto), "")
    sections = dict(options._tree)
    if isinstance(zero := sections.get("zero_optimization"), bool):
        sections["zero_optimization"] = {"stage": int(zero)}
    _read_section(options, sections, TOP, "")
    return options


def _automatic(tree: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _automatic(value, f"{prefix}{name}.")
        elif _is_auto(value):
            yield f"{prefix}{name}"


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _by_key(options: Options, tree: Mapping[str, Any], auto: Mapping[str, Any]) -> dict[str, Any]:
    """A name in `auto` is a whole key or its end."""
    keys, values = list(_automatic(tree, "")), {}
    for name, value in auto.items():
        matches = [key for key in keys if f".{key}".endswith(f".{name}")]
        if len(matches) != 1:
            among = ", ".join(matches or keys) or "there is none"
            raise options._error(f'auto={{"{name}": …}} must name one key that is "auto": {among}')
        values[matches[0]] = value
    return values


def _filled(tree: Mapping[str, Any], values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        name: _filled(value, values, f"{prefix}{name}.")
        if isinstance(value, Mapping)
        else values.get(f"{prefix}{name}", value)
        for name, value in tree.items()
    }


def _read_section(
    options: Options, section: Mapping[str, Any], schema: Schema, prefix: str
) -> None:
    for name, value in section.items():
        key, meaning = f"{prefix}{name}", schema.get(name)
        if meaning is None:
            _note_unknown(options, str(name), schema, prefix)
        elif _is_auto(value):
            (options.auto if callable(meaning) else options.unneeded).append(key)
        elif value is not None:
            try:
                inner = _read_value(options, key, value, meaning)
            except ValueError as error:
                raise options._error(f"{key} must be {error}, not {value!r}") from None
            if isinstance(meaning, dict):
                _read_section(options, inner, meaning, f"{key}.")


def _read_value(options: Options, key: str, value: Any, meaning: Any) -> Any:
    if isinstance(meaning, dict):
        return table(value)
    if callable(meaning):
        options.values[key] = meaning(value)
        if key.endswith(".params"):
            options.auto += _automatic(value, f"{key}.")
    elif isinstance(meaning, Lacking) and meaning.is_on(value):
        options.lacking.append(key)
        options._ways_out.append(f"{key} ({meaning.instead})")
    else:
        if isinstance(meaning, Unneeded):
            meaning.kind(value)
        options.unneeded.append(key)
        if isinstance(meaning, Unused) and table(value).get("enabled"):
            warnings.warn(
                f"tierflow: {options.source}: {key} does nothing here; {meaning.instead}",
                stacklevel=2,
            )
    return None


def _note_unknown(options: Options, name: str, schema: Schema, prefix: str) -> None:
    """Trainers keep keys of their own at the top, where DeepSpeed ignores what it does not know."""
    near = difflib.get_close_matches(name.lower(), schema, n=1, cutoff=0.6 if prefix else 0.85)
    problem = f"unknown key {prefix}{name}" + (f"; did you mean {near[0]}?" if near else "")
    if prefix or re.sub(r"[^a-z0-9_]", "", name.lower().replace("-", "_")) in schema:
        raise options._error(problem)
    if near:
        warnings.warn(f"tierflow: {options.source}: ignoring the {problem}", stacklevel=2)
    options.unneeded.append(name)
