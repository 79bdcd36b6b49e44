"""A checkpoint's tensors and description, as PyTorch sees them."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tierflow import _core
from tierflow._checkpoint import values
from tierflow._core import CheckpointError, Error
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.sources import CPU, buffer

Path = str | os.PathLike[str]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

DESCRIPTION = "tierflow/description"
TYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


def named(record: Record, key: str, *contents: bool) -> _core.NamedRecord:
    """`Record.named`, with the type that a packed one has in the files."""
    entry = record.named(key, *contents)
    if record.is_packed:
        entry.packed_dtype = TYPE_NAMES[record.dtype]
    return entry


def is_checkpoint(path: Path) -> bool:
    """Whether a save to `path` has been completed. The folder exists before that."""
    return _core.is_checkpoint(os.path.expanduser(path))


class Stored:
    def __init__(self, path: Path) -> None:
        self.path = os.path.expanduser(path)
        self.checkpoint = _core.Checkpoint(self.path)
        self.infos = self.checkpoint.tensors()
        if DESCRIPTION not in self.infos:
            raise CheckpointError(f"{self.path} was saved from C++, and describes no PyTorch model")
        with self.interpreting():
            self.description: dict[str, Any] = json.loads(self.read(DESCRIPTION).numpy().tobytes())

    @contextmanager
    def interpreting(self) -> Iterator[None]:
        """The checksums match, so only another writer can have left such a description."""
        try:
            yield
        except Error:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{self.path}: {DESCRIPTION} is malformed ({error!r})") from error

    def layout(self, key: str) -> torch.Tensor:
        info = self.infos[key]
        return torch.empty(info.shape, dtype=TYPES[info.dtype], device="meta")

    def read(self, key: str) -> torch.Tensor:
        tensor = torch.empty_like(self.layout(key), device=CPU)
        self.checkpoint.read(key, buffer(tensor))
        return tensor

    def decode(self, encoded: Any) -> Any:
        return values.decode(encoded, self.read)

    def extra(self) -> Any:
        with self.interpreting():
            return self.decode(self.description["extra"])

    def masters(self) -> set[str]:
        """The keys of the 16-bit parameters that were saved as their fp32 masters."""
        entries = self.description["model"]
        return {
            key
            for key, name in self.description["parameters"].items()
            if name in ("BF16", "F16") and "tensor" in entries[key]
            if self.infos[entries[key]["tensor"]].dtype == "F32"
        }

    def optimizers(self) -> list[dict[str, Any]]:
        """Their descriptions."""
        first = self.description["optimizer"]
        return [first, *self.description.get("further_optimizers", ())] if first else []


def bare_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Accelerate and Lightning wrap an optimizer in another, which only forwards to it."""
    wrappers = {"accelerate": "optimizer", "lightning": "_optimizer"}
    for kind in type(optimizer).__mro__:
        name = wrappers.get(kind.__module__.partition(".")[0].removeprefix("pytorch_"), "")
        if name in vars(optimizer):
            return bare_optimizer(vars(optimizer)[name])
    return optimizer


def as_list(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    if optimizer is None:
        return []
    return [
        bare_optimizer(one)
        for one in (optimizer if isinstance(optimizer, Sequence) else [optimizer])
    ]


def optimizer_kind(optimizer: torch.optim.Optimizer) -> str:
    """The same for one of ours, the one of torch.optim that it follows, and their subclasses."""
    stock = (kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim."))
    kind = next(stock, torch.optim.Optimizer)
    return (type(optimizer) if kind is torch.optim.Optimizer else kind).__name__


def rounded(master: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As training rounds its masters, which differs from PyTorch at bf16's ties."""
    if (master.dtype, dtype) != (torch.float32, torch.bfloat16):
        return master.to(dtype)
    master = master.contiguous()
    weight, rest = (torch.empty_like(master, dtype=dtype) for _ in range(2))
    _core.split_master(DTYPES[dtype], buffer(master), buffer(weight), buffer(rest))
    return weight
