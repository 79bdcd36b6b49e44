"""Matches a checkpoint with a model and its optimizers. Nothing changes until all is checked."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from tierflow._checkpoint.entries import assign, entries_of, identity, keys_of, plainly_loaded
from tierflow._checkpoint.lazy import after_load, is_master, put_weight, record_trained
from tierflow._checkpoint.optimizers import Resumption, saved_state_dict
from tierflow._checkpoint.stored import (
    Optimizers,
    Path,
    Stored,
    as_list,
    named,
    optimizer_kind,
    rounded,
)
from tierflow._core import CheckpointError
from tierflow._offload.members import only_session
from tierflow._params.foreign import packed_in
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._torch import uncompiled


def load(path: Path, model: torch.nn.Module, optimizer: Optimizers = None) -> Any:
    """Restores what `save` wrote, under any placement, and returns its `extra`.

    `optimizer` may be a list of them, in the order that `save` had. A damaged or foreign checkpoint
    raises `CheckpointError`, and nothing changes.
    """
    session = only_session(model)
    session.end_save()
    stored, optimizers = Stored(path), as_list(optimizer)
    with torch.inference_mode(False), torch.no_grad():
        with stored.interpreting():
            record_trained(uncompiled(model), stored.masters() if optimizers else ())
            weights = _Weights(stored, uncompiled(model), resumes=bool(optimizers))
            states = _match_optimizers(stored, optimizers, weights)
        extra = stored.extra()
        session.reserve((record, 0) for record, one in weights.copied.items() if one.has_master)

        moments = {record: key for state in states for record, key in state.streamed.items()}
        records = [
            named(record, one.key, moments.pop(record, None) is not None, one.has_master)
            for record, one in weights.streamed.items()
        ]
        records += [record.named(key, True, False, False) for record, key in moments.items()]
        for record in (*weights.streamed, *weights.copied):
            record.before_weight_changes()
        session.make_room()
        with weights.others_on_trial(), session.leases.alone():
            session.runtime.load(stored.checkpoint, records)
        weights.finish()
        for state in states:
            state.finish()
    return extra


def _refuse(stored: Stored, difference: str) -> NoReturn:
    raise CheckpointError(f"{stored.path} does not match: {difference}")


class _Weight:
    def __init__(self, tensor: torch.Tensor, key: str, has_master: bool) -> None:
        self.tensor = tensor
        self.key = key
        self.has_master = has_master
        self.values: torch.Tensor | None = None  # For one that the runtime cannot stream.


class _Weights:
    def __init__(self, stored: Stored, model: torch.nn.Module, resumes: bool) -> None:
        self.streamed: dict[Record, _Weight] = {}
        self.copied: dict[Record, _Weight] = {}
        self._stored = stored
        self._model = model
        self._resumes = resumes
        # An entry that stays as it is gets copied to itself, which moves nothing.
        self._state = entries_of(model)
        self.keys = keys_of(model, self._state)

        entries = stored.description["model"]
        if absent := [key for key in self._state if key not in entries]:
            _refuse(stored, f"it lacks the model's {absent[0]}")
        if surplus := [key for key in entries if key not in self._state]:
            _refuse(stored, f"it holds {surplus[0]}, which the model lacks")
        for key, value in list(self._state.items()):
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                self._state[key] = stored.decode(entries[key])
                continue
            first = self.keys[identity(value)]
            if first == key:
                self._match(key, value, entries[key])
            elif entries[first] != entries[key]:
                _refuse(stored, f"{first} and {key} are tied in the model, and not there")
            else:
                self._state[key] = self._state[first]
        plain = plainly_loaded(model).items()
        self._done = packed_in(model) | {key for key, one in plain if self._state.get(key) is one}

    def _match(self, key: str, tensor: torch.Tensor, entry: dict[str, Any]) -> None:
        stored = self._stored
        saved = stored.layout(entry["tensor"]) if "tensor" in entry else None
        shape = tuple(entry["left_out"] if saved is None else saved.shape)
        # A module may resize its buffers as it loads them.
        if shape != tensor.shape and (record_of(tensor) or isinstance(tensor, torch.nn.Parameter)):
            _refuse(
                stored, f"{key} has shape {shape} there, and {tuple(tensor.shape)} in the model"
            )
        if saved is None:
            return
        if saved.dtype != tensor.dtype and not (
            saved.is_floating_point() and tensor.is_floating_point()
        ):
            _refuse(stored, f"{key} is {saved.dtype} there, and {tensor.dtype} in the model")
        if (record := record_of(tensor)) is None:
            self._state[key] = rounded(stored.read(entry["tensor"]), tensor.dtype)
            return
        has_master = is_master(saved, tensor) and (self._resumes or tensor.requires_grad)
        has_master = has_master and not record.is_packed
        streamed = (tensor.dtype,) if record.is_packed else (torch.float32, tensor.dtype)
        weight = _Weight(tensor, entry["tensor"], has_master)
        if tensor.is_contiguous() and saved.dtype in streamed:
            self.streamed[record] = weight
        else:
            weight.values = stored.read(weight.key)
            self.copied[record] = weight

    @contextmanager
    def others_on_trial(self) -> Iterator[None]:
        """Loads what has no record, which the model may refuse, and undoes that on any error."""
        before = entries_of(self._model)
        for key, value in before.items():
            if not isinstance(value, torch.Tensor):
                before[key] = copy.deepcopy(value)
            elif value is not self._state[key]:
                before[key] = value.clone()
        try:
            try:
                self._assign(self._state)
            except Exception as error:
                _refuse(self._stored, " ".join(str(error).split()))
            yield
        except BaseException:
            self._assign(before)
            raise

    def _assign(self, state: dict[str, Any]) -> None:
        # The keys have been compared, and a `state_dict` method may leave some of the model's out.
        assign(self._model, state, self._done, strict=False)

    def finish(self) -> None:
        for weight in self.copied.values():
            assert weight.values is not None
            put_weight(weight.tensor, weight.values, weight.has_master)
        for record, weight in self.streamed.items():
            after_load(weight.tensor, record)
        self._assign(self._state)  # Again, for hooks that look at the weights.


def _match_optimizers(
    stored: Stored, optimizers: list[torch.optim.Optimizer], weights: _Weights
) -> list[Resumption]:
    if not optimizers:
        return []
    if not (described := stored.optimizers()):
        _refuse(stored, "it was saved without an optimizer")
    if len(described) != len(optimizers):
        _refuse(stored, f"it holds {len(described)} optimizer(s), not {len(optimizers)}")
    streamed = {record: one.key for record, one in weights.streamed.items()}
    states = []
    for saved, optimizer in zip(described, optimizers, strict=True):
        if saved["kind"] != optimizer_kind(optimizer):
            _refuse(stored, f"its optimizer is {saved['kind']}, not {optimizer_kind(optimizer)}")
        groups = stored.decode(saved["groups"])
        if len(groups) != len(optimizer.param_groups):
            counts = f"{len(groups)} parameter groups, not {len(optimizer.param_groups)}"
            _refuse(stored, f"its optimizer has {counts}")
        names = [
            [weights.keys.get(identity(one), "?") for one in live["params"]]
            for live in optimizer.param_groups
        ]
        for number, (group, keys) in enumerate(zip(groups, names, strict=True)):
            if odd := sorted(set(keys) ^ set(group["params"])):
                _refuse(stored, f"parameter group {number} has {odd[0]} on one side only")
            if "whole" in saved and keys != group["params"]:
                _refuse(stored, f"parameter group {number} has its parameters in another order")
        states.append(Resumption(optimizer, saved_state_dict(stored, saved, names), streamed))
    return states
