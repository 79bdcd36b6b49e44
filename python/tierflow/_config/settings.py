"""The settings, as users write them."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from tierflow import _core
from tierflow._config.deepspeed_options import Options, read
from tierflow._core import ConfigError

Size = int | float | str
Folder = str | os.PathLike[str]

_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}
_SIM_SETTINGS = ("seed", "max_delay_seconds", "link_bytes_per_second", "memory_bytes")
# Models that share budgets may differ in these.
OF_THE_MODEL = ("dtype", "grad_dtype", "moment_dtype", "exclude", "blocks", "share", "deepspeed")


@dataclasses.dataclass(frozen=True, init=False)
class Config:
    """Settings for `offload`, checked at once. docs/settings.md describes each."""

    device: str
    device_memory: int | None
    host_memory: int | None
    activation_memory: int | None
    nvme: tuple[str, ...]
    dtype: torch.dtype | None
    grad_dtype: torch.dtype | None
    moment_dtype: str
    exclude: tuple[str, ...]
    blocks: tuple[str, ...] | None
    share: torch.nn.Module | None = dataclasses.field(repr=False)
    stage: int | None
    process_group: "torch.distributed.ProcessGroup | None" = dataclasses.field(repr=False)
    threads: int | None
    trace: str | None
    profile: str | None
    io_engine: str
    instruction_set: str
    chunk_elements: int | None
    sim: Mapping[str, float]
    deepspeed: Options | None = dataclasses.field(repr=False, compare=False)

    def __init__(
        self,
        *,
        device: str | torch.device = "auto",
        device_memory: Size | None = None,
        host_memory: Size | None = None,
        activation_memory: Size | None = None,
        nvme: Folder | Sequence[Folder] | None = None,
        dtype: str | torch.dtype | None = None,
        grad_dtype: str | torch.dtype | None = None,
        moment_dtype: str | torch.dtype = "fp32",
        exclude: str | Collection[str] | None = None,
        blocks: str | Collection[str] | None = None,
        share: torch.nn.Module | None = None,
        stage: int | None = None,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        threads: int | None = None,
        trace: Folder | None = None,
        profile: Folder | None = None,
        io_engine: str = "auto",
        instruction_set: str = "auto",
        chunk_elements: int | None = None,
        sim: Mapping[str, float] | None = None,
        deepspeed: Options | None = None,
        **unknown: object,
    ) -> None:
        _refuse_unknown(unknown, [field.name for field in dataclasses.fields(self)])
        if not isinstance(sim, Mapping | None):
            raise ConfigError(f"sim={sim!r} must be a dict with keys from {_SIM_SETTINGS}")
        _refuse_unknown(sim or {}, _SIM_SETTINGS)
        if not isinstance(share, torch.nn.Module | None):
            raise ConfigError(f"share must be an offloaded model, not {type(share).__name__}")
        if stage is not None and (type(stage) is not int or stage not in (1, 2, 3)):
            raise ConfigError(f"stage={stage!r} is not supported; use 1, 2 or 3")
        vars(self).update(
            device=str(device),
            device_memory=_size("device_memory", device_memory),
            host_memory=_size("host_memory", host_memory),
            activation_memory=_size("activation_memory", activation_memory),
            nvme=_folders(nvme),
            dtype=parse_dtype("dtype", dtype),
            grad_dtype=parse_dtype("grad_dtype", grad_dtype),
            moment_dtype=_moment_dtype(moment_dtype),
            exclude=_patterns("exclude", "parameter", exclude),
            blocks=None if blocks is None else _patterns("blocks", "module", blocks),
            share=share,
            stage=stage,
            process_group=process_group,
            threads=threads,
            trace=_file("trace", trace),
            profile=_file("profile", profile),
            io_engine=io_engine,
            instruction_set=instruction_set,
            chunk_elements=chunk_elements,
            sim=dict(sim or {}),
            deepspeed=deepspeed,
        )
        # `offload`, `init` and `from_pretrained` each copy their config through this constructor.
        if deepspeed is not None:
            if not isinstance(deepspeed, Options):
                raise ConfigError("for a DeepSpeed file, pass config=Config.from_deepspeed(path)")
            deepspeed._set_up(self.nvme)
        _core.check(to_native(self))

    @classmethod
    def from_deepspeed(
        cls,
        source: Folder | Mapping[str, Any],
        *,
        auto: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Config":
        """Reads a DeepSpeed configuration, which `settings` override. See docs/moving.md.

        `auto` has values for keys that are "auto". What tierflow lacks raises only when a model
        is offloaded, and the file's `nvme_path` is made then.
        """
        options = read(source, auto or {})
        wanted = {**options._settings(), **settings}
        try:
            config = cls(**wanted)
        except ConfigError as error:
            raise options._error(str(error)) from None
        folders = config.nvme if "nvme" in wanted else tuple(options._folders())
        vars(config).update(nvme=folders, deepspeed=options)
        return config


def to_native(config: Config) -> _core.Config:
    native = _core.Config()
    native.device = _device(config.device)
    native.device_memory_bytes = config.device_memory
    native.host_memory_bytes = config.host_memory
    native.activation_memory_bytes = config.activation_memory or 0
    native.nvme = config.nvme
    native.trace = config.trace or ""
    native.profile = config.profile or ""
    for name in ("threads", "io_engine", "instruction_set", "chunk_elements"):
        _assign(native, name, getattr(config, name))
    for name, value in config.sim.items():
        _assign(native.sim, name, value)
    return native


def _assign(target: object, name: str, value: object) -> None:
    try:
        setattr(target, name, value)
    except TypeError:
        raise ConfigError(f"{name}={value!r} has the wrong type or is out of range") from None


def _device(name: str) -> str:
    """PyTorch has a say: it may be a build without CUDA, and it knows the current GPU."""
    if name in ("auto", "cuda") and torch.cuda.is_available() and _core.probe_gpus()[0] > 0:
        return f"cuda:{torch.cuda.current_device()}"
    if name.startswith("cuda") and torch.version.cuda is None:
        raise ConfigError(f'device="{name}": this PyTorch has no CUDA; pass device="cpu"')
    return "cpu" if name == "auto" else name


def _refuse_unknown(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(known)}"
            raise ConfigError(f"unknown setting {name!r}; {hint}")


def _size(name: str, value: Size | None) -> int | None:
    if value is None:
        return None
    text = str(value) if isinstance(value, str | numbers.Real) else repr(value)
    try:
        return _core.parse_size(text.encode(errors="replace").decode())
    except ConfigError as error:
        raise ConfigError(f"{name}={error}") from None


def _folders(value: Folder | Sequence[Folder] | None) -> tuple[str, ...]:
    if value is None:
        return ()
    folders: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(folder, str | os.PathLike) and str(folder) for folder in folders):
        raise ConfigError(f"nvme={value!r} must be a folder or a list of folders")
    return tuple(os.path.expanduser(folder) for folder in folders)


def _file(name: str, value: Folder | None) -> str | None:
    if value is None:
        return None
    if not (isinstance(value, str | os.PathLike) and str(value)):
        raise ConfigError(f"{name}={value!r} must be the path of a file")
    return os.path.expanduser(value)


def _patterns(name: str, kind: str, value: str | Collection[str] | None) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) else value or ()
    if not isinstance(patterns, list | tuple | set) or not all(
        type(one) is str for one in patterns
    ):
        raise ConfigError(f"{name} must be a pattern of {kind} names, or a list of them")
    return tuple(sorted(patterns))


def _moment_dtype(value: str | torch.dtype) -> str:
    name = str(value).removeprefix("torch.")
    name = {"float32": "fp32", "bfloat16": "bf16"}.get(name, name)
    if name not in _core.MomentType.__members__:
        raise ConfigError(f'moment_dtype={value!r} is not supported; use "fp32", "bf16" or "int8"')
    return name


def parse_dtype(name: str, value: str | torch.dtype | None) -> torch.dtype | None:
    if value is None:
        return None
    dtype = _DTYPES.get(str(value).removeprefix("torch."))
    if dtype is None:
        raise ConfigError(f'{name}={value!r} is not supported; use "bf16", "fp16" or "fp32"')
    return dtype
