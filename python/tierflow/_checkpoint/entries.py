"""A model's `state_dict`, as saves and loads need it."""

import copy
import itertools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from tierflow import _torch
from tierflow._params.parameters import record_of
from tierflow._tensor.handle import Handle

Module = torch.nn.Module
State = dict[str, Any]


def entries_of(model: Module) -> State:
    """Its `state_dict`, with the parameters and buffers themselves for values."""
    if getattr(model.state_dict, "__func__", None) is Module.state_dict:
        return model.state_dict(keep_vars=True)
    # A method of its own need not take `keep_vars`, or pass it on.
    own = {place_of(one): one for one in itertools.chain(model.parameters(), model.buffers())}
    state = copy.copy(model.state_dict())
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            state[key] = own.get(place_of(value), value)
    return state


def place_of(tensor: torch.Tensor) -> Hashable:
    """Equal for a parameter or a buffer and its `detach()`."""
    if isinstance(tensor, Handle):
        return record_of(tensor) or id(tensor)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.data_ptr() == 0:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that are tied: the id of their record or, without one, their own."""
    return id(record_of(tensor) or tensor)


def keys_of(model: Module, state: State) -> dict[int, str]:
    """Each tensor's first key, by `identity`. A parameter that `state` lacks has its name."""
    keys: dict[int, str] = {}
    for key, value in itertools.chain(state.items(), model.named_parameters()):
        if isinstance(value, torch.Tensor):
            keys.setdefault(identity(value), key)
    return keys


def plainly_loaded(model: Module) -> dict[str, torch.Tensor]:
    """The parameters that `load_state_dict` only copies to, unseen by any hook or override."""
    found: dict[str, torch.Tensor] = {}

    def visit(module: Module | None, prefix: str) -> None:
        if module is None or _torch.customises_loading(module):
            return
        own = _torch.own_parameters(module).items()
        found.update((prefix + name, one) for name, one in own if one is not None)
        for name, child in _torch.own_children(module).items():
            visit(child, f"{prefix}{name}.")

    if getattr(model.load_state_dict, "__func__", None) is Module.load_state_dict:
        visit(model, "")
    return found


def assign(model: Module, state: State, done: Collection[str], strict: bool) -> None:
    """`load_state_dict` without the keys in `done`. Its time grows with keys times modules."""
    rest = copy.copy(state)  # With the versions of the modules, which it has as an attribute.
    for key in done:
        rest.pop(key, None)
    result = model.load_state_dict(rest, strict=strict and not done)
    if not (strict and done and result):
        return
    missing = [key for key in result.missing_keys if key not in done]
    if missing or result.unexpected_keys:
        raise RuntimeError(
            f"Error(s) in loading state_dict for {type(model).__name__}: Missing key(s) in "
            f"state_dict: {missing}. Unexpected key(s) in state_dict: {result.unexpected_keys}."
        )


def replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Applies `replace` to all in nested dicts and lists, and copies those that this changes."""
    if not isinstance(value, dict | list):
        return replace(value)
    result = value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if (new := replaced(item, replace)) is not item:
            result = copy.copy(value) if result is value else result
            result[key] = new
    return result
