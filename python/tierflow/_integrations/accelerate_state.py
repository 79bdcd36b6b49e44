"""`save_state` and `load_state` of an `Accelerator` that has offloaded models.

Our hooks run after the user's. A model's weights stream if the user's hooks have left its
`state_dict` in the list, whole or in part. Otherwise those hooks, or Accelerate, write and read
them as for a plain model, and our checkpoint holds only the optimizer and the fp32 masters.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tierflow._checkpoint import stepwise
from tierflow._checkpoint.entries import State, entries_of
from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import save_chosen
from tierflow._checkpoint.scratch import file_backed, has_handles
from tierflow._checkpoint.stored import Stored, bare_optimizer
from tierflow._offload.members import members_of
from tierflow._params.parameters import member_of, record_of
from tierflow._patching import during
from tierflow._torch import uncompiled

Module = torch.nn.Module
Optimizer = torch.optim.Optimizer
# The contents of one checkpoint.
Part = tuple[list[Module], Optimizer | None]

_NOT_STREAMED = "not_streamed"  # In `extra`: the places of such models in their part.


def save_state(stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
    if not (parts := _parts(accelerator)):
        return stock(accelerator, *args, **options)
    offered: dict[Module, State] = {}

    def note(models: list[Module], weights: list[State], _folder: str) -> None:
        ours = {model for part, _ in parts for model in part}
        pairs = zip(models, weights, strict=True)
        offered.update((model, dict(state)) for model, state in pairs if model in ours)

    def write(_models: list[Module], weights: list[State], folder: str) -> None:
        asked = {model: _take_own(weights, state) for model, state in offered.items()}
        if accelerator.is_main_process:
            weights[:] = file_backed(weights, folder) if _any_handles(weights) else weights
        else:
            weights[:] = [one for one in weights if not has_handles(one.values())]
        written: set[Module] = set()
        for number, (models, optimizer) in enumerate(parts):
            # A model with two optimizers is in two parts, and its weights are in the first.
            kept = {
                f"{i}.{key}" if len(models) > 1 else key.removeprefix("_orig_mod.")
                for i, model in enumerate(models)
                if model not in written
                for key in asked[model] or _keys_with_masters(model)
            }
            written.update(models)
            apart = [i for i, model in enumerate(models) if not asked[model]]
            save_chosen(
                _path(folder, number),
                _as_one(models),
                [(optimizer, optimizer.state_dict())] if optimizer else [],
                {_NOT_STREAMED: apart},
                functools.partial(_is_among, kept),
            )
        _leave_out_optimizers(accelerator, parts)

    with (
        _keeping_optimizers(accelerator),
        accelerator.register_save_state_pre_hook(note) as first,
        accelerator.register_save_state_pre_hook(write),
    ):
        accelerator._save_model_state_pre_hook.move_to_end(first.id, last=False)
        return stock(accelerator, *args, **options)


def _take_own(weights: list[State], offered: State) -> State | None:
    """Takes a model's `state_dict` out of the list, if hooks have at most dropped entries of it."""
    for index, state in enumerate(weights):
        if state and all(offered.get(key) is value for key, value in state.items()):
            return weights.pop(index)
    return None


def _any_handles(weights: list[State]) -> bool:
    return any(has_handles(state.values()) for state in weights)


def _keys_with_masters(model: Module) -> list[str]:
    records = {key: record_of(one) for key, one in model.named_parameters() if one.requires_grad}
    return [key for key, record in records.items() if record and record.has_remainder()]


def _is_among(keys: set[str], key: str, _tensor: torch.Tensor) -> bool:
    return key in keys


def load_state(stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
    if not (parts := _parts(accelerator)):
        return stock(accelerator, *args, **options)
    loaded_by_others: list[tuple[Stored, Module, State]] = []
    strict = options.get("strict", True)

    def read(to_load: list[Module], folder: str) -> None:
        if not os.path.exists(_path(folder, 0)):
            return  # It is from a plain run.
        done: set[Module] = set()
        for number, (models, optimizer) in enumerate(parts):
            stored = Stored(_path(folder, number))
            apart = (stored.extra() or {}).get(_NOT_STREAMED, ())
            ours = [one for i, one in enumerate(models) if i not in apart and one in to_load]
            if strict and ours == models:
                load(stored.path, _as_one(models), optimizer)
            else:
                for model, state in zip(models, _states_of(stored, len(models)), strict=True):
                    if model not in ours:
                        loaded_by_others.append((stored, uncompiled(model), state))
                    elif model not in done:
                        stepwise.load_model(stored, uncompiled(model), state, strict, resumes=True)
                if optimizer is not None:
                    (saved,) = stepwise.optimizer_states(stored)
                    stepwise.load_optimizers(stored, _as_one(models), [(optimizer, saved)])
            done.update(ours)
        to_load[:] = [one for one in to_load if one not in done]
        _leave_out_optimizers(accelerator, parts)

    with (
        _keeping_optimizers(accelerator),
        accelerator.register_load_state_pre_hook(read),
        during("load_model", _load_weights),
    ):
        result = stock(accelerator, *args, **options)
    for one in loaded_by_others:
        stepwise.load_masters(*one)
    return result


def _states_of(stored: Stored, count: int) -> list[State]:
    """Undoes `_as_one`."""
    whole = stepwise.model_state(stored)
    if count == 1:
        return [whole]
    states: list[State] = [{} for _ in range(count)]
    for key, value in whole.items():
        number, _, name = key.partition(".")
        states[int(number)][name.removeprefix("_orig_mod.")] = value
    return states


def _load_weights(stock: Any, model: Module, file: str, device: str, **options: Any) -> None:
    """The file has one name for tied weights, and safetensors finds the others by address."""
    from safetensors.torch import load_file

    if not has_handles(model.parameters()):
        stock(model, file, device=device, **options)
        return
    saved, own = load_file(file), entries_of(model)
    found = {id(own[key]): one for key, one in saved.items() if key in own}
    tied = {key: found[id(one)] for key, one in own.items() if id(one) in found}
    model.load_state_dict(tied | saved, **options)


def _parts(accelerator: Any) -> list[Part]:
    """Each optimizer of offloaded parameters with its models, and each other offloaded model."""
    parts: list[Part] = []
    for optimizer in accelerator._optimizers:
        trained = {one for group in optimizer.param_groups for one in group["params"]}
        models = [one for one in accelerator._models if not trained.isdisjoint(one.parameters())]
        if models and any(map(member_of, trained)):
            parts.append((models, bare_optimizer(optimizer)))
    for model in accelerator._models:
        if members_of(model) and not any(model in models for models, _ in parts):
            parts.append(([model], None))
    return parts


def _as_one(models: list[Module]) -> Module:
    return models[0] if len(models) == 1 else torch.nn.ModuleList(models)


def _path(folder: str, number: int) -> str:
    return os.path.join(folder, f"tierflow_{number}" if number else "tierflow")


def _leave_out_optimizers(accelerator: Any, parts: list[Part]) -> None:
    """In place, since the call under way holds the list."""
    done, optimizers = [optimizer for _, optimizer in parts], accelerator._optimizers
    optimizers[:] = [one for one in optimizers if bare_optimizer(one) not in done]


@contextmanager
def _keeping_optimizers(accelerator: Any) -> Iterator[None]:
    optimizers = list(accelerator._optimizers)
    try:
        yield
    finally:
        accelerator._optimizers[:] = optimizers
