"""Builds the optimizer of a configuration, and moves a script's own onto the runtime."""

from collections.abc import Iterable
from typing import Any

import torch

from tierflow._config.deepspeed_keys import Kind, flag, number
from tierflow._config.deepspeed_options import Options
from tierflow._core import UsageError
from tierflow._optim import optimizers as _optim
from tierflow.deepspeed._params import params_of, type_of

Optimizer = torch.optim.Optimizer

_STOCK = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
# Those of DeepSpeed and Apex, which may not be installed.
_ADAMS_BY_NAME = ("FusedAdam", "DeepSpeedCPUAdam")


def _betas(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("a list of two numbers")
    return tuple(map(number, value))


_COMMON: dict[str, Kind] = {"lr": number, "weight_decay": number, "maximize": flag}
_SGD: dict[str, Kind] = {**_COMMON, "momentum": number, "dampening": number, "nesterov": flag}
_ADAM: dict[str, Kind] = {**_COMMON, "betas": _betas, "eps": number}
_CHOICES_OF_KERNEL = ("fused", "foreach", "set_grad_none", "fp32_optimizer_states")
# The only value that each has in tierflow.
_FIXED = {"bias_correction": True, "amsgrad": False, "capturable": False, "differentiable": False}
_ADAM_FLAGS = ("adam_w_mode", "torch_adam", *_FIXED)


def from_options(options: Options, parameters: Iterable[Any]) -> Optimizer | None:
    """A stock optimizer, so that a bad value is found before the model is touched."""
    if (name := type_of(options, "optimizer")) is None:
        return None
    if name.lower() not in ("adam", "adamw", "sgd"):
        raise options._error(
            f'optimizer.type is "{name}", and tierflow has "Adam", "AdamW" and "SGD"; use one of '
            "those, or pass another as optimizer= and train in fp32"
        )
    is_sgd = name.lower() == "sgd"
    kinds = _SGD if is_sgd else _ADAM | dict.fromkeys(_ADAM_FLAGS, flag)
    params = params_of(options, "optimizer", kinds | dict.fromkeys(_CHOICES_OF_KERNEL, flag))
    for choice in _CHOICES_OF_KERNEL:
        params.pop(choice, None)
    for key, supported in _FIXED.items():
        if params.pop(key, supported) != supported:
            raise options._error(f"tierflow lacks what optimizer.params.{key} would do; remove it")

    cls: type[Optimizer] = torch.optim.SGD
    if not is_sgd:
        decoupled = params.pop("adam_w_mode", True) or name.lower() == "adamw"
        cls = torch.optim.AdamW if decoupled else torch.optim.Adam
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)  # That of torch's AdamW is 0.01.
    try:
        optimizer = cls(parameters, **params)
    except ValueError as error:
        raise options._error(f"optimizer: {error}") from None
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def check(optimizer: Optimizer, dtype: torch.dtype | None) -> None:
    """Refuses an optimizer that would give other results here than under DeepSpeed."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer must be a torch.optim.Optimizer, not {name}")
    if isinstance(optimizer, _optim.Offloaded):
        return
    groups = optimizer.param_groups
    if type(optimizer) not in _STOCK and name not in _ADAMS_BY_NAME:
        if any((dtype or p.dtype).itemsize < 4 for group in groups for p in group["params"]):
            raise UsageError(
                f"{name} would update 16-bit weights without fp32 masters; use torch.optim's "
                "AdamW, Adam or SGD, or train in fp32"
            )
        return
    for key, supported in _FIXED.items():
        if any(group.get(key, supported) != supported for group in groups):
            raise UsageError(f"tierflow lacks {name}'s {key}={not supported}; leave it out")


def take_over(optimizer: Optimizer) -> None:
    """Makes it tierflow's in place, since the script and its scheduler go on using that object."""
    if type(optimizer).__name__ in _ADAMS_BY_NAME:
        cls = torch.optim.AdamW if getattr(optimizer, "adam_w_mode", True) else torch.optim.Adam
        defaults = {key: value for key, value in optimizer.defaults.items() if key in _ADAM}
        # The constructor adds torch's further keys to the groups.
        optimizer.defaults = cls(optimizer.param_groups, **defaults).defaults
        optimizer.__class__ = cls
    _optim.take_over(optimizer)
