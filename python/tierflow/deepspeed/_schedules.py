"""DeepSpeed's learning-rate schedules, as functions of the number of updates done."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from tierflow._config.deepspeed_keys import Kind, anything, choice, flag, number, whole
from tierflow._config.deepspeed_options import Options
from tierflow.deepspeed._params import params_of, type_of

# From the updates done to the values that one parameter group has for the next update.
Curve = Callable[[int], dict[str, Any]]
Group = dict[str, Any]


class Schedule:
    """Has the methods of a torch scheduler, and DeepSpeed's state."""

    def __init__(self, optimizer: torch.optim.Optimizer, curves: list[Curve], last: int) -> None:
        self.optimizer = optimizer
        self._curves = curves
        self.step(last)

    def step(self, last_batch_iteration: int | None = None) -> None:
        last = last_batch_iteration
        self.last_batch_iteration: int = self.last_batch_iteration + 1 if last is None else last
        for group, curve in zip(self.optimizer.param_groups, self._curves, strict=True):
            group.update(curve(self.last_batch_iteration + 1))

    def get_lr(self) -> list[float]:
        return [curve(self.last_batch_iteration + 1)["lr"] for curve in self._curves]

    get_last_lr = get_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step(state["last_batch_iteration"])


def _warmth(done: int, steps: int, shape: str) -> float | None:
    """How far the warm-up has come, or None after it. It is 0 for the first two updates."""
    if done > steps:
        return None
    done = max(done, 1)
    return math.log(done) / math.log(steps) if shape == "log" else (done - 1) / steps


def _warmup(
    group: Group,
    warmup_min_lr: float = 0,
    warmup_max_lr: float | None = None,
    warmup_num_steps: int = 1000,
    warmup_type: str = "log",
) -> Curve:
    peak = group["initial_lr"] if warmup_max_lr is None else warmup_max_lr
    return _warmup_decay(group, math.inf, warmup_min_lr, peak, warmup_num_steps, warmup_type)


def _warmup_decay(
    group: Group,
    total_num_steps: float,
    warmup_min_lr: float = 0,
    warmup_max_lr: float = 1e-3,
    warmup_num_steps: int = 1000,
    warmup_type: str = "log",
) -> Curve:
    steps = max(2, warmup_num_steps)
    fall_steps = max(1, total_num_steps - steps)

    def curve(done: int) -> dict[str, Any]:
        height = _warmth(done, steps, warmup_type)
        if height is None:
            left = max(0, total_num_steps + 1 - done)
            height = 1 if math.isinf(left) else left / fall_steps
        return {"lr": warmup_min_lr + (warmup_max_lr - warmup_min_lr) * height}

    return curve


def _warmup_cosine(
    group: Group,
    total_num_steps: int,
    warmup_min_ratio: float = 0,
    warmup_num_steps: int = 1000,
    cos_min_ratio: float = 1e-4,
    warmup_type: str = "log",
) -> Curve:
    steps, peak = max(2, warmup_num_steps), group["initial_lr"]

    def curve(done: int) -> dict[str, Any]:
        floor, height = warmup_min_ratio, _warmth(done, steps, warmup_type)
        if height is None:
            angle = math.pi * min(1, (done - steps) / max(1, total_num_steps - steps))
            floor, height = cos_min_ratio, (1 + math.cos(angle)) / 2
        return {"lr": peak * (floor + (1 - floor) * height) if done else 0.0}

    return curve


def _range_test(
    group: Group,
    lr_range_test_min_lr: float = 1e-3,
    lr_range_test_step_size: int = 2000,
    lr_range_test_step_rate: float = 1,
    lr_range_test_staircase: bool = False,
) -> Curve:
    def curve(done: int) -> dict[str, Any]:
        size = lr_range_test_step_size
        intervals = done // size if lr_range_test_staircase else done / size
        return {"lr": lr_range_test_min_lr * (1 + lr_range_test_step_rate * intervals)}

    return curve


def _one_cycle(
    group: Group,
    cycle_min_lr: float,
    cycle_max_lr: float,
    decay_lr_rate: float = 0,
    cycle_first_step_size: int = 2000,
    cycle_second_step_size: int | None = None,
    cycle_first_stair_count: int = 0,
    cycle_second_stair_count: int | None = None,
    decay_step_size: float = 0,
    cycle_momentum: bool = True,
    cycle_min_mom: float = 0.8,
    cycle_max_mom: float = 0.9,
    decay_mom_rate: float = 0,
) -> Curve:
    up, up_stairs = cycle_first_step_size, cycle_first_stair_count
    down = up if cycle_second_step_size is None else cycle_second_step_size
    down_stairs = up_stairs if cycle_second_stair_count is None else cycle_second_stair_count
    has_betas = cycle_momentum and "betas" in group

    def height(done: int) -> float:
        done %= up + down
        along, length, stairs = (
            (done, up, up_stairs) if done <= up else (up + down - done, down, down_stairs)
        )
        return along * stairs // length / stairs if stairs else along / length

    def curve(done: int) -> dict[str, Any]:
        if done <= up + down:
            lr = cycle_min_lr + (cycle_max_lr - cycle_min_lr) * height(done)
            beta = cycle_max_mom - (cycle_max_mom - cycle_min_mom) * height(done)
        else:
            intervals = (done - up - down) / decay_step_size if decay_step_size else 0
            lr = cycle_min_lr / (1 + decay_lr_rate * intervals)
            beta = cycle_max_mom * (1 + decay_mom_rate * intervals)
        # DeepSpeed starts from the least momentum, and always sets the second beta to this.
        betas = (beta if done else cycle_min_mom, 0.99)
        return {"lr": lr, "betas": betas} if has_betas else {"lr": lr}

    return curve


_CURVES: dict[str, Callable[..., Curve]] = {
    "WarmupLR": _warmup,
    "WarmupDecayLR": _warmup_decay,
    "WarmupCosineLR": _warmup_cosine,
    "LRRangeTest": _range_test,
    "OneCycle": _one_cycle,
}
_NOT_NUMBERS: dict[str, Kind] = {
    "warmup_type": choice("log", "linear"),
    "cycle_momentum": flag,
    "lr_range_test_staircase": flag,
    "lr_range_test_step_size": whole(1),
    "cycle_first_step_size": whole(1),
    "warmup_num_steps": whole(0),
}


def from_options(options: Options, optimizer: torch.optim.Optimizer) -> Any:
    if (name := type_of(options, "scheduler")) is None:
        return None
    make = _CURVES.get(name) or getattr(torch.optim.lr_scheduler, name, None)
    if make is None:
        raise options._error(
            f'unknown scheduler.type "{name}"; there are {", ".join(_CURVES)} and the classes of '
            "torch.optim.lr_scheduler"
        )
    arguments = list(inspect.signature(make).parameters.values())[1:]
    if name in _CURVES:
        count = len(optimizer.param_groups)
        kinds = {
            one.name: _for_each(count, _NOT_NUMBERS.get(one.name, number)) for one in arguments
        }
        kinds["last_batch_iteration"] = lambda value: -1 if value == -1 else whole(0)(value)
    else:
        kinds = {one.name: anything for one in arguments}
    params = params_of(options, "scheduler", kinds)
    for one in arguments:
        if one.default is one.empty and one.name not in params:
            raise options._error(f"{name} needs scheduler.params.{one.name}")
    if name not in _CURVES:
        try:
            return make(optimizer, **params)
        except (TypeError, ValueError) as error:
            raise options._error(f"scheduler: {error}") from None

    for group in optimizer.param_groups:
        group.setdefault("initial_lr", group["lr"])  # For a second try, after an error.
    if "scheduler.params.warmup_max_lr" in options.auto:
        params["warmup_max_lr"] = [group["initial_lr"] for group in optimizer.param_groups]
    last = params.pop("last_batch_iteration", -1)
    curves = [
        make(group, **{key: values[index] for key, values in params.items()})
        for index, group in enumerate(optimizer.param_groups)
    ]
    return Schedule(optimizer, curves, last)


def _for_each(groups: int, kind: Kind) -> Kind:
    def values(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple):
            return [kind(value)] * groups
        if len(value) != groups:
            raise ValueError(f"one value, or one for each of the {groups} parameter groups")
        return list(map(kind, value))

    return values
