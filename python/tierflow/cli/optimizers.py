"""What `--optimizer` stands for, in `train` and in `plan`."""

import re
from collections.abc import Iterable
from typing import Any

import torch

import tierflow

Named = Iterable[tuple[str, torch.Tensor]]

_IN_A_LAYER = re.compile(r"\.\d+\.")
# Tensors of state of a parameter's size. Adafactor's rows and columns come to nearly nothing.
MOMENTS = {"adamw": 2, "lion": 1, "muon": 1, "adafactor": 0}


def chosen_for(choice: str, name: str, parameter: torch.Tensor) -> str:
    """Muon is for the layers' matrices, and leaves the embeddings, the head and norms to AdamW."""
    is_matrix = parameter.dim() == 2 and _IN_A_LAYER.search(name)
    return "adamw" if choice == "muon" and not is_matrix else choice


def is_fused(choice: str) -> bool:
    """Otherwise its own code runs inside the step, and its state is in fp32."""
    return choice in ("adamw", "lion")


class Optimizers(list[torch.optim.Optimizer]):
    """A loss scaler takes them for one, so that an overflow skips the step of all."""

    def __init__(self, choice: str, named: Named, lr: float, weight_decay: float) -> None:
        self.lr = lr
        chosen: dict[str, dict[float, list[torch.Tensor]]] = {}
        for name, parameter in named:
            groups = chosen.setdefault(chosen_for(choice, name, parameter), {})
            groups.setdefault(weight_decay if parameter.dim() > 1 else 0.0, []).append(parameter)
        super().__init__(
            _make(kind, [{"params": some, "weight_decay": decay} for decay, some in by.items()], lr)
            for kind, by in chosen.items()
        )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for one in self for group in one.param_groups]

    def step(self) -> None:
        # The others work inside their `step`, which the update in the background would hold up.
        for one in sorted(self, key=lambda one: isinstance(one, tierflow.AdamW)):
            one.step()

    def zero_grad(self) -> None:
        for one in self:
            one.zero_grad()


def _make(kind: str, groups: list[dict[str, Any]], lr: float) -> torch.optim.Optimizer:
    if kind == "muon":  # Scaled so that AdamW's rate suits it.
        return torch.optim.Muon(groups, lr, adjust_lr_fn="match_rms_adamw")
    if kind == "adafactor":  # As the Trainer sets it up.
        from transformers.optimization import Adafactor  # It is slow to import.

        return Adafactor(groups, lr, scale_parameter=False, relative_step=False)
    return (tierflow.Lion if kind == "lion" else tierflow.AdamW)(groups, lr)
