"""Train models whose weights, gradients and optimizer state are spread over GPU, RAM and NVMe."""

import importlib
from typing import TYPE_CHECKING

from tierflow._checkpoint.export import export
from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import save
from tierflow._checkpoint.stored import is_checkpoint
from tierflow._config.settings import Config
from tierflow._core import (
    CapacityError,
    CheckpointError,
    ConfigError,
    DeviceError,
    Error,
    IoError,
    RankError,
    UsageError,
)
from tierflow._integrations import table as _table  # noqa: F401  Importing it declares its rows.
from tierflow._integrations.pretrained import from_pretrained
from tierflow._offload.accumulate import accumulate
from tierflow._offload.building import init
from tierflow._offload.model import close, offload, stats, synchronize, unwrap
from tierflow._optim.optimizers import SGD, Adam, AdamW, Lion
from tierflow._params.master import master
from tierflow._params.materialize import materialize
from tierflow._runtime.saving import Saving
from tierflow._stats import Stats

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CapacityError",
    "CheckpointError",
    "Config",
    "ConfigError",
    "DeviceError",
    "Error",
    "IoError",
    "Lion",
    "RankError",
    "Saving",
    "Stats",
    "UsageError",
    "accumulate",
    "close",
    "export",
    "from_pretrained",
    "init",
    "is_checkpoint",
    "load",
    "master",
    "materialize",
    "offload",
    "save",
    "stats",
    "synchronize",
    "unwrap",
]

if TYPE_CHECKING:
    from tierflow import deepspeed as deepspeed
    from tierflow import hf as hf
    from tierflow import lightning as lightning
else:

    def __getattr__(name: str) -> object:
        """The integrations need packages of their own, so each is imported at its first use."""
        if name in ("deepspeed", "hf", "lightning"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
