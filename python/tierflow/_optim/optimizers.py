"""The optimizers whose update the runtime does, and how others become them."""

from collections.abc import Callable
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import ConfigError, MomentType
from tierflow._optim import state as _state
from tierflow._optim.fused import Ours
from tierflow._optim.lion import PlainLion
from tierflow._optim.manager import attach
from tierflow._optim.steps import Group, parameters_of
from tierflow._params.packed import check_frozen
from tierflow._params.parameters import member_of


class Offloaded(Ours, torch.optim.Optimizer):
    """Makes room when it is made, and refuses parameters that are not offloaded.

    `moment_dtype` replaces the setting of that name for its parameters.
    """

    _constructed = False

    def __init__(self, *args: Any, moment_dtype: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._begin(moment_dtype)

    def _begin(self, moment_dtype: str | None) -> None:
        if moment_dtype not in (None, *MomentType.__members__):
            choices = ", ".join(map(repr, MomentType.__members__))
            raise ConfigError(f"moment_dtype must be one of {choices}, not {moment_dtype!r}")
        _torch.leave_unscaling_to_the_scaler(self)
        attach(self).fused.moment_type = None if moment_dtype is None else MomentType[moment_dtype]
        self._reserve(self.param_groups, may_wait=True)
        self._constructed = True

    def _reserve(self, groups: list[Group], may_wait: bool = False) -> None:
        check_frozen(parameters_of(groups))
        _state.refuse_strays(one for one in parameters_of(groups) if member_of(one) is None)
        attach(self).reserve(groups, may_wait)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._constructed:
            try:
                self._reserve(self.param_groups[-1:])
            except BaseException:
                self.param_groups.pop()
                raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queues the update and returns. Each weight's next use waits for its own update."""
        manager = attach(self)
        assert manager.rule is not None
        return manager.step(manager.rule.step, closure)


class AdamW(Offloaded, torch.optim.AdamW):
    """`torch.optim.AdamW` for offloaded parameters, on fp32 masters."""


class Adam(Offloaded, torch.optim.Adam):
    """`torch.optim.Adam` for offloaded parameters, on fp32 masters."""


class SGD(Offloaded, torch.optim.SGD):
    """`torch.optim.SGD` for offloaded parameters, on fp32 masters."""


class Lion(Offloaded, PlainLion):
    """Lion for offloaded parameters, on fp32 masters. It keeps one moment where Adam keeps two."""
