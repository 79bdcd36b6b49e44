"""Tells the runtime what PyTorch holds on the GPU, so that it can size itself to the rest."""

from collections.abc import Mapping
from typing import Any

import torch

from tierflow import _core
from tierflow._core import Moment
from tierflow._runtime.leases import Leases

Module = torch.nn.Module

_REPORTS_IN_A_PASS = 32
_LEAST_CALM_WEIGHTS = 256


class Card:
    def __init__(
        self, runtime: _core.Runtime, leases: Leases, device: str, has_budget: bool
    ) -> None:
        self._runtime, self._leases = runtime, leases
        self._gpu = torch.device(device) if device.startswith("cuda") else None
        # An allocator of another library keeps no statistics.
        self._reports = device == "sim" or (
            self._gpu is not None and torch.cuda.get_allocator_backend() != "pluggable"
        )
        self.follows = self._reports and not has_budget
        self._weights = 0
        self._until_report = 0
        self._root_has_begun = False
        self.report(Moment.within)

    def added(self, weights: int) -> None:
        self._weights += weights
        self._until_report = 0

    def before_lease(self, weights: int) -> None:
        self._until_report -= weights
        if self._until_report < 0 and self.follows:
            self.report(Moment.within)

    def report(self, moment: Moment, batch_size: int = 0) -> None:
        if not self._reports:
            return
        review = self._runtime.review(_core.DeviceUse(moment, batch_size, *self._use()))
        if review.rebalance:
            if self._gpu is not None:
                torch.cuda.empty_cache()
            with self._leases.alone():
                self._runtime.rebalance()
        if review.often:
            self._until_report = self._weights // _REPORTS_IN_A_PASS
        else:
            self._until_report = max(self._weights, _LEAST_CALM_WEIGHTS)

    def starts_of_passes(self, model: Module) -> list[Module]:
        """The modules whose calls are to go to `begin_pass`."""
        modules = (model, *model.children()) if self.follows else ()
        sizes = {one: sum(p.numel() for p in one.parameters()) for one in modules}
        # Wrappers and trainers often go past the root, to the part that has most of the model.
        return [one for one in sizes if 2 * sizes[one] > sizes[model]]

    def begin_pass(self, inputs: Any, is_root: bool) -> None:
        is_inside_root, self._root_has_begun = self._root_has_begun and not is_root, is_root
        if not is_inside_root:
            moment = Moment.training if torch.is_grad_enabled() else Moment.inference
            self.report(moment, _count_elements(inputs))

    def _use(self) -> tuple[int, int, int]:
        if self._gpu is None or not self.follows:
            return 0, 0, 0
        if not (stats := torch.cuda.memory_stats_as_nested_dict(self._gpu)):
            return 0, 0, 0
        held, used = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
        return held["current"], used["peak"], stats["num_ooms"]


def _count_elements(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel()
    if isinstance(value, Mapping):
        value = list(value.values())
    return sum(map(_count_elements, value)) if isinstance(value, list | tuple) else 0
