"""The optimizers whose code is known to treat each parameter on its own."""

import inspect
import sys
from typing import Any

import torch

from tierflow._optim.blockwise import Rule
from tierflow._optim.lion import PlainLion

_ELEMENTWISE = "Adadelta Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop SGD"
_ON_WHOLE_TENSORS = "Adafactor Muon SparseAdam"


def rule_of(kind: type[torch.optim.Optimizer]) -> Rule | None:
    """None for any other, and for a subclass that changes `step` or what that calls."""
    elementwise = [PlainLion, *(getattr(torch.optim, name) for name in _ELEMENTWISE.split())]
    others = [getattr(torch.optim, name) for name in _ON_WHOLE_TENSORS.split()]
    others.append(getattr(sys.modules.get("transformers.optimization"), "Adafactor", None))
    base: Any = next((one for one in kind.__mro__ if one in elementwise or one in others), None)
    step = inspect.unwrap(kind.step)
    if base is None or step is not inspect.unwrap(base.step) or not _is_own(step, base):
        return None
    helpers = [one for one in vars(base) if one.startswith("_") and not one.startswith("__")]
    # `torch.compile` wraps some of them anew on each class.
    pairs = ((getattr(kind, one), getattr(base, one)) for one in helpers)
    if any(inspect.unwrap(own) != inspect.unwrap(stock) for own, stock in pairs):
        return None
    return Rule(step, base in elementwise)


def _is_own(step: object, kind: type) -> bool:
    """Whether nobody has replaced it on the class."""
    return getattr(step, "__qualname__", "") == f"{kind.__name__}.step"
