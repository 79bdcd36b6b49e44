"""Matches a checkpoint with a model and its optimizer. Nothing changes until all is checked."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from tierflow._checkpoint.stored import (
    Path,
    Stored,
    bare_optimizer,
    identity,
    optimizer_kind,
    rounded,
)
from tierflow._core import CheckpointError, Field
from tierflow._offload.members import only_session
from tierflow._optim import state as _state
from tierflow._optim.optimizers import Offloaded
from tierflow._params.adopt import record_excluded
from tierflow._params.foreign import packed_in
from tierflow._params.materialize import pull
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU
from tierflow._tensor.handle import field_handle
from tierflow._torch import uncompiled


def load(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Any:
    """Restores what `save` wrote, under any placement, and returns its `extra`.

    A damaged or foreign checkpoint raises `CheckpointError`, and nothing changes.
    """
    session = only_session(model)
    session.end_save()
    stored = Stored(path)
    with torch.inference_mode(False), torch.no_grad():
        record_excluded(one for one in model.parameters() if one.requires_grad)
        with stored.interpreting():
            weights = _Weights(stored, uncompiled(model), resumes=optimizer is not None)
            state = optimizer and _State(stored, bare_optimizer(optimizer), weights)
            extra = stored.decode(stored.description["extra"])
        session.reserve((record, 0) for record, one in weights.copied.items() if one.has_master)

        records = [
            record.named(one.key, bool(state and record in state.records), one.has_master)
            for record, one in weights.streamed.items()
        ]
        for record in (*weights.streamed, *weights.copied):
            record.before_weight_changes()
        session.make_room()
        with weights.others_on_trial(), session.leases.alone():
            session.runtime.load(stored.checkpoint, records)
        weights.finish()
        if state:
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
        self.keys: dict[int, str] = {}  # By `identity`.
        self._stored = stored
        self._model = model
        self._resumes = resumes
        # An entry that stays as it is gets copied to itself, which moves nothing.
        self._state = model.state_dict(keep_vars=True)

        entries = stored.description["model"]
        if absent := [key for key in self._state if key not in entries]:
            _refuse(stored, f"it lacks the model's {absent[0]}")
        if surplus := [key for key in entries if key not in self._state]:
            _refuse(stored, f"it holds {surplus[0]}, which the model lacks")
        for key, value in list(self._state.items()):
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                self._state[key] = stored.decode(entries[key])
                continue
            first = self.keys.setdefault(identity(value), key)
            if first == key:
                self._match(key, value, entries[key])
            elif entries[first] != entries[key]:
                _refuse(stored, f"{first} and {key} are tied in the model, and not there")
            else:
                self._state[key] = self._state[first]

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
        is_master = saved.dtype == torch.float32 != tensor.dtype
        weight = _Weight(
            tensor, entry["tensor"], is_master and (self._resumes or tensor.requires_grad)
        )
        if tensor.is_contiguous() and saved.dtype in (torch.float32, tensor.dtype):
            self.streamed[record] = weight
        else:
            weight.values = stored.read(weight.key)
            self.copied[record] = weight

    @contextmanager
    def others_on_trial(self) -> Iterator[None]:
        """Loads what has no record, which the model may refuse, and undoes that on any error."""
        before = self._model.state_dict(keep_vars=True)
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
        state, packed = copy.copy(state), packed_in(self._model)
        for key in packed & state.keys():
            del state[key]
        self._model.load_state_dict(state, strict=not packed)

    def finish(self) -> None:
        for record, weight in self.copied.items():
            assert weight.values is not None
            record.clear(Field.remainder)
            values = weight.values if weight.has_master else rounded(weight.values, record.dtype)
            record.fill(values, weight.has_master)
        for record, weight in (self.streamed | self.copied).items():
            pull(weight.tensor, record)
        self._assign(self._state)  # Again, for hooks that look at the weights.


class _State:
    """The optimizer's state_dict, with handles for the moments that the runtime loads."""

    def __init__(self, stored: Stored, optimizer: torch.optim.Optimizer, weights: _Weights) -> None:
        saved = stored.description["optimizer"]
        if saved is None:
            _refuse(stored, "it was saved without an optimizer")
        if saved["kind"] != optimizer_kind(optimizer):
            _refuse(stored, f"its optimizer is {saved['kind']}, not {optimizer_kind(optimizer)}")
        groups = stored.decode(saved["groups"])
        if len(groups) != len(optimizer.param_groups):
            counts = f"{len(groups)} parameter groups, not {len(optimizer.param_groups)}"
            _refuse(stored, f"its optimizer has {counts}")

        self.records: set[Record] = set()
        self._stored = stored
        self._optimizer = optimizer
        self._weights = weights
        self._parameters: dict[str, torch.Tensor] = {}
        for number, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
            keys = [weights.keys.get(identity(one), "?") for one in live["params"]]
            if odd := sorted(set(keys) ^ set(group["params"])):
                _refuse(stored, f"parameter group {number} has {odd[0]} on one side only")
            group["params"] = keys
            group.pop("param_names", None)
            self._parameters.update(zip(keys, live["params"], strict=True))
        state = {key: self._entry(key, entry) for key, entry in saved["state"].items()}
        self._state_dict: dict[str, Any] = {"state": state, "param_groups": groups}
        if isinstance(optimizer, Offloaded):
            optimizer._check_and_seal(self._state_dict)

    def _entry(self, key: str, encoded: dict[str, Any]) -> _state.Entry:
        stored, parameter = self._stored, self._parameters[key]
        record = record_of(parameter)
        weight = self._weights.streamed.get(record) if record else None
        entry = {}
        for name, value in encoded.items():
            if not isinstance(value, dict) or "moment" not in value:
                entry[name] = stored.decode(value)
            elif record and weight and weight.key == key and isinstance(self._optimizer, Offloaded):
                entry[name] = field_handle(record, Field[value["moment"]])
                self.records.add(record)
            elif (moment := f"{key}/{value['moment']}") in stored.infos:
                entry[name] = stored.read(moment)
            else:
                entry[name] = torch.zeros(parameter.shape, dtype=torch.float32, device=CPU)
        return entry

    def finish(self) -> None:
        optimizer, state = self._optimizer, self._state_dict["state"]
        if isinstance(optimizer, Offloaded):
            # It would drop a remainder that its state does not mention.
            for key, parameter in self._parameters.items():
                if record := record_of(parameter):
                    state[key] = _state.with_remainder(
                        state.get(key, {}), record, optimizer._layout
                    )
        self._state_dict["state"] = {key: entry for key, entry in state.items() if entry}
        optimizer.load_state_dict(self._state_dict)
