"""Brings an optimizer's calls to its manager, if it has offloaded parameters.

PyTorch wraps each class's `step` in a function that runs the hooks. Schedulers and trainers keep
references to that wrapper, perhaps from before the model was offloaded, so replacing it would miss
them. The function inside it is replaced instead, by a hook that runs just before it is called.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from tierflow import _torch
from tierflow._optim import exposure
from tierflow._optim.manager import ATTRIBUTE, manager_of
from tierflow._optim.optimizers import Offloaded
from tierflow._optim.slots import lazy
from tierflow._params.parameters import record_of

Optimizer = torch.optim.Optimizer

_intercepted: dict[Any, Any] = {}  # Each hook wrapper, with the function that it had inside.


def watch_steps() -> Callable[[], None]:
    hook = register_optimizer_step_pre_hook(_before_step)

    def undo() -> None:
        hook.remove()
        while _intercepted:
            wrapper, own_step = _intercepted.popitem()
            _torch.step_inside(wrapper).cell_contents = own_step

    return undo


def intercept(kind: type) -> None:
    for base in kind.__mro__:
        wrapper = _torch.hook_wrapper_in(vars(base).get("step"))
        # Ours call the manager themselves, so a subclass's `step` runs around that.
        if wrapper is None or wrapper in _intercepted or issubclass(base, Offloaded):
            continue
        cell = _torch.step_inside(wrapper)
        _intercepted[wrapper] = cell.cell_contents
        cell.cell_contents = functools.partial(_step, cell.cell_contents)


@_torch.untraced
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not isinstance(optimizer, Offloaded) and _manager_of(optimizer) is not None:
        intercept(type(optimizer))


@_torch.untraced
def _step(own_step: Any, optimizer: Optimizer, /, *args: Any, **options: Any) -> Any:
    if (manager := _manager_of(optimizer)) is None:
        return own_step(optimizer, *args, **options)
    return manager.step(own_step, *args, **options)


@_torch.untraced
def _manager_of(optimizer: Optimizer) -> Any:
    """Another optimizer may be calling this one, and have made its parameters look different."""
    if (inside := exposure.current()) is None or inside.optimizer is optimizer:
        return manager_of(optimizer)
    if (manager := getattr(optimizer, ATTRIBUTE, None)) is not None:
        return manager
    with exposure.suspended():
        return manager_of(optimizer)


def construct(stock: Any, optimizer: Optimizer, *args: Any, **options: Any) -> None:
    stock(optimizer, *args, **options)
    if not isinstance(optimizer, Offloaded) and (manager := manager_of(optimizer)) is not None:
        manager.announce()


def construct_adagrad(stock: Any, optimizer: Optimizer, *args: Any, **options: Any) -> None:
    """It makes all its state at once, in the type of the weights."""
    with _LazyFills():
        stock(optimizer, *args, **options)


def state_dict(stock: Any, optimizer: Optimizer) -> Any:
    result = stock(optimizer)
    with exposure.suspended():
        return result if (manager := manager_of(optimizer)) is None else manager.add_masters(result)


def load_state_dict(stock: Any, optimizer: Optimizer, state_dict: Any) -> None:
    if (manager := _manager_of(optimizer)) is None:
        stock(optimizer, state_dict)
    else:
        manager.load(stock, state_dict)


class _LazyFills(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        record = record_of(args[0]) if func is torch.full_like else None
        if record is None or record.shape.numel() == 1:
            result = func(*args, **(kwargs or {}))
            return result if record is None else result.float()
        value = float(args[1])
        return lazy(record, record.shape, lambda: torch.tensor(value, device="cpu").float())
