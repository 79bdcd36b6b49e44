"""Builds the optimizer of a configuration, and moves a script's own onto the runtime."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from tierflow._config.deepspeed_keys import Kind, flag, number
from tierflow._config.deepspeed_options import Options
from tierflow._core import UsageError
from tierflow._optim import conversion
from tierflow._optim.interception import intercept
from tierflow._optim.lion import PlainLion
from tierflow.deepspeed._params import params_of, type_of

Optimizer = torch.optim.Optimizer

# DeepSpeed has a Muon of its own, with other options. Its engine cannot run the rest.
_NOT_OF_TORCH = ("Muon", "LBFGS", "SparseAdam", "Optimizer")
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
_FIXED = {"bias_correction": True, "capturable": False, "differentiable": False}
_ADAM_FLAGS = ("adam_w_mode", "amsgrad", "torch_adam", *_FIXED)


def from_options(options: Options, parameters: Iterable[Any]) -> Optimizer | None:
    """A stock optimizer, so that a bad value is found before the model is touched."""
    if (name := type_of(options, "optimizer")) is None:
        return None
    if name.lower() not in ("adam", "adamw", "sgd"):
        return _without_empty_groups(_other(options, name, parameters))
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
    return _without_empty_groups(optimizer)


def _other(options: Options, name: str, parameters: Iterable[Any]) -> Optimizer:
    """Lion, an 8-bit or paged name of the Trainer's or, as in DeepSpeed, a class of torch.optim."""
    cls: Any = PlainLion if name.lower() == "lion" else None
    if name in conversion.NAMES:
        cls = conversion.NAMES[name].kind.__bases__[-1]
    elif cls is None and name not in _NOT_OF_TORCH:
        cls = getattr(torch.optim, name, None)
    if not isinstance(cls, type):
        raise options._error(
            f'optimizer.type is "{name}", and tierflow has "Adam", "AdamW", "SGD", "Lion" and '
            "most classes of torch.optim; use one of those, or pass another as optimizer="
        )
    kinds: dict[str, Kind] = {
        key: {bool: flag, tuple: _betas}.get(type(one.default), number)
        for key, one in inspect.signature(cls).parameters.items()
        if isinstance(one.default, float | int | tuple)
    }
    params = params_of(options, "optimizer", kinds)
    try:
        optimizer: Optimizer = cls(parameters, **params)
    except ValueError as error:
        raise options._error(f"optimizer: {error}") from None
    return optimizer


def _without_empty_groups(optimizer: Optimizer) -> Optimizer:
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    return optimizer


def check(optimizer: Optimizer) -> None:
    """Refuses an optimizer that would give other results here than under DeepSpeed."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"optimizer must be a torch.optim.Optimizer, not {name}")
    groups = optimizer.param_groups if name in _ADAMS_BY_NAME else []
    for key, supported in _FIXED.items():
        if any(group.get(key, supported) != supported for group in groups):
            raise UsageError(f"tierflow lacks {name}'s {key}={not supported}; leave it out")


def take_over(optimizer: Optimizer, options: Options | None) -> None:
    """Makes it tierflow's in place, since the script and its scheduler go on using that object.

    `options` are those that it was built from, if any.
    """
    if type(optimizer).__name__ in _ADAMS_BY_NAME:
        cls = torch.optim.AdamW if getattr(optimizer, "adam_w_mode", True) else torch.optim.Adam
        defaults = {key: value for key, value in optimizer.defaults.items() if key in _ADAM}
        # The constructor adds torch's further keys to the groups.
        optimizer.defaults = cls(optimizer.param_groups, **defaults).defaults
        intercept(type(optimizer))  # A scheduler goes on calling that class's `step`.
        optimizer.__class__ = cls
    name = type_of(options, "optimizer") if options else None
    conversion.take_over(optimizer, name if name in conversion.NAMES else None)
