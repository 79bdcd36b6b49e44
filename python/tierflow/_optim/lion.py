"""Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class PlainLion(torch.optim.Optimizer):
    """In PyTorch's ops. It gives `tierflow.Lion` its arguments, and runs where kernels cannot."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0):
            raise ValueError(f"lr and weight_decay must be at least 0, not {lr} and {weight_decay}")
        if len(betas) != 2 or not all(0 <= beta <= 1 for beta in betas):
            raise ValueError(f"betas must be two numbers from 0 to 1, not {betas}")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("maximize", False)  # Other libraries' Lions lack it.

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        _update(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _update(
    parameter: torch.Tensor, gradient: torch.Tensor, entry: dict[str, Any], group: dict[str, Any]
) -> None:
    if "exp_avg" not in entry:
        entry["exp_avg"] = torch.zeros_like(parameter)
    entry["step"] = entry.get("step", 0) + 1
    (beta1, beta2), average = group["betas"], entry["exp_avg"]
    gradient = -gradient.to_dense() if group["maximize"] else gradient.to_dense()
    direction = (average * beta1 + gradient * (1 - beta1)).sign_()
    parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction * group["lr"])
    average.mul_(beta2).add_(gradient * (1 - beta2))
