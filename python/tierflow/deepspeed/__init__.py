"""DeepSpeed's entry points, on tierflow. A script moves by `from tierflow import deepspeed`."""

from typing import TYPE_CHECKING

from tierflow.deepspeed import comm, ops, zero
from tierflow.deepspeed._engine import Engine
from tierflow.deepspeed._initialize import add_config_arguments, initialize
from tierflow.deepspeed._launch import init_distributed

DeepSpeedEngine = Engine

__all__ = [
    "DeepSpeedEngine",
    "Engine",
    "add_config_arguments",
    "comm",
    "init_distributed",
    "initialize",
    "ops",
    "zero",
]

_INSTEAD = {
    "checkpointing": "torch.utils.checkpoint, and the activation_memory setting",
    "get_accelerator": "engine.device and torch.accelerator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        instead = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
        raise AttributeError(f"tierflow.deepspeed has no {name!r}{instead}")
