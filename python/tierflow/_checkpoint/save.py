"""Names what a model and its optimizers hold, for the runtime to write."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tierflow import _core
from tierflow._checkpoint import values
from tierflow._checkpoint.entries import entries_of, identity, keys_of
from tierflow._checkpoint.libraries import describe
from tierflow._checkpoint.stored import (
    DESCRIPTION,
    TYPE_NAMES,
    Optimizers,
    Path,
    as_list,
    named,
    optimizer_kind,
)
from tierflow._core import Field, UsageError
from tierflow._offload.members import only_session
from tierflow._optim import state as _state
from tierflow._optim.manager import MASTERS
from tierflow._optim.slots import is_settled
from tierflow._params.foreign import packed_in
from tierflow._params.materialize import push
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.saving import Saving
from tierflow._runtime.session import Session
from tierflow._runtime.sources import CPU, buffer
from tierflow._tensor.handle import Handle, is_field, source_of
from tierflow._torch import uncompiled

Optimizer = torch.optim.Optimizer
# Whether a checkpoint holds an entry of the model's state_dict.
Keeps = Callable[[str, torch.Tensor], bool]


def save(
    path: Path,
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    frozen: bool = True,
    background: bool = False,
) -> Saving:
    """Writes a checkpoint folder, which replaces the one at `path` atomically.

    `optimizer` may be a list of them. `extra` is what `load` returns: numbers, text, tensors and
    arrays, in dicts, lists and tuples. `frozen=False` leaves out frozen weights that have not
    changed. With `background=True` the call returns at once, and the checkpoint still holds the
    state as it is now.
    """
    only_session(model)
    if frozen and (packed := packed_in(uncompiled(model))):
        raise UsageError(
            f"cannot save {min(packed)}, which only its quantiser can restore; pass "
            "frozen=False to leave it out"
        )
    states = [(one, one.state_dict()) for one in as_list(optimizer)]
    return save_chosen(
        path, model, states, extra, lambda _, one: frozen or may_have_changed(one), background
    )


def save_chosen(
    path: Path,
    model: torch.nn.Module,
    states: Sequence[tuple[Optimizer, Any]],
    extra: Any,
    keeps: Keeps,
    background: bool = False,
) -> Saving:
    """`states` has each optimizer with its `state_dict`, which a trainer's hook may have edited.

    Rank 0's choice counts, since hooks often run only there. Quantised weights are left out.
    """
    session = only_session(model)
    session.end_save()
    model = uncompiled(model)
    with torch.inference_mode(False), torch.no_grad():
        state, packed = entries_of(model), packed_in(model)
        unwanted = [
            key
            for key, one in state.items()
            if isinstance(one, torch.Tensor) and (key in packed or not keeps(key, one))
        ]
        contents = _Contents(session, keys_of(model, state))
        description = contents.add_model(state, set(session.ranks.gather(unwanted)[0]))
        optimizers = [contents.add_optimizer(*pair) for pair in states]
        description["optimizer"] = optimizers[0] if optimizers else None
        if optimizers[1:]:
            description["further_optimizers"] = optimizers[1:]
        description["extra"] = contents.encode(extra, "extra")
        description |= describe(model, state)
        text = bytearray(json.dumps(description).encode())
        contents.store(DESCRIPTION, torch.frombuffer(text, dtype=torch.uint8))

    records = [
        named(record, key, record in contents.with_state, True, record in contents.with_weight)
        for record, key in contents.streamed.items()
    ]
    others = [
        _core.NamedBuffer(key, _core.TensorInfo(TYPE_NAMES[one.dtype], one.shape), buffer(one))
        for key, one in contents.copied.items()
    ]
    saving = session.saving = Saving(
        session.runtime.save(os.path.expanduser(path), records, others)
    )
    if not background:
        saving.wait()
    return saving


def may_have_changed(tensor: torch.Tensor) -> bool:
    record = record_of(tensor)
    if record is None and not isinstance(tensor, torch.nn.Parameter):
        return True
    if record is None or not isinstance(tensor, Handle):
        return tensor.is_floating_point()  # Nothing tells of a write to a real tensor.
    push(tensor, record)
    return tensor.requires_grad or record.changed


class _Contents:
    def __init__(self, session: Session, keys: dict[int, str]) -> None:
        self.streamed: dict[Record, str] = {}
        self.with_weight: set[Record] = set()
        self.with_state: set[Record] = set()
        self.copied: dict[str, torch.Tensor] = {}
        self._session = session
        self._keys = keys

    def store(self, key: str, tensor: torch.Tensor) -> str:
        if tensor.dtype not in TYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise UsageError(
                f"cannot save {key}: safetensors holds no {tensor.dtype} tensor of layout "
                f"{tensor.layout} on {tensor.device}"
            )
        self.copied[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor)
        return key

    def encode(self, value: Any, where: str) -> Any:
        def store(tensor: torch.Tensor) -> str:
            if not is_settled(tensor) or source_of(tensor).record.session is not self._session:
                return self.store(f"{where}/{len(self.copied)}", tensor)
            self.with_state.add(slot := source_of(tensor).record)
            key = self.streamed.setdefault(slot, f"{where}/{len(self.streamed)}")
            return f"{key}/{Field.moment1.name}"

        return values.encode(value, where, store)

    def add_model(self, state: dict[str, Any], unwanted: set[str]) -> dict[str, Any]:
        entries, types = {}, {}
        tensors = {key: one for key, one in state.items() if isinstance(one, torch.Tensor)}
        kept = {identity(one) for key, one in tensors.items() if key not in unwanted}
        for key, value in state.items():
            if key not in tensors:
                entries[key] = self.encode(value, key)
                continue
            if isinstance(value, torch.nn.Parameter) and value.is_floating_point():
                types[key] = TYPE_NAMES.get(value.dtype)
            if (first_key := self._keys[identity(value)]) != key:
                entries[key] = entries[first_key]
            elif identity(value) in kept:
                entries[key] = {"tensor": self._add_tensor(key, value)}
            else:
                entries[key] = {"left_out": list(value.shape)}
        return {"model": entries, "parameters": types}

    def add_optimizer(self, optimizer: Optimizer, state_dict: Any) -> dict[str, Any]:
        result: dict[str, Any] = {"kind": optimizer_kind(optimizer), "groups": [], "state": {}}
        live = [group["params"] for group in optimizer.param_groups]
        if isinstance(state_dict, dict):  # The masters are saved as the weights.
            state_dict = {key: value for key, value in state_dict.items() if key != MASTERS}
        if not _has_torchs_layout(state_dict, live):
            result["groups"] = self.encode(
                [{"params": [self._key_of(one) for one in group]} for group in live], "param_groups"
            )
            return result | {"whole": self.encode(state_dict, "state_dict")}

        state = dict(state_dict["state"])
        for group, parameters in zip(state_dict["param_groups"], live, strict=True):
            keys = [self._key_of(parameter) for parameter in parameters]
            result["groups"].append(self.encode({**group, "params": keys}, "param_groups"))
            for index, key, parameter in zip(group["params"], keys, parameters, strict=True):
                if entry := self._add_entry(optimizer, key, parameter, dict(state.pop(index, {}))):
                    result["state"][key] = entry
        if state:
            result["other_state"] = self.encode(state, "state")
        if others := {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}:
            result["others"] = self.encode(others, "state_dict")
        return result

    def _add_tensor(self, key: str, tensor: torch.Tensor) -> str:
        if (record := record_of(tensor)) is None:
            return self.store(key, tensor)
        push(tensor, record)
        if tensor.is_contiguous() and tensor.dtype in TYPE_NAMES:
            self.streamed[record] = key
            self.with_weight.add(record)
            return key
        return self.store(key, record.master() if record.has_remainder() else tensor)

    def _key_of(self, parameter: torch.Tensor) -> str:
        if key := self._keys.get(identity(parameter)):
            return key
        raise UsageError(
            f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not in the "
            "model; pass one module that holds them all, such as a torch.nn.ModuleDict"
        )

    def _add_entry(
        self, optimizer: Optimizer, key: str, parameter: torch.Tensor, entry: _state.Entry
    ) -> dict[str, Any]:
        moments = {}
        if record := record_of(parameter):
            # The master is saved as the weight, and what only stood beside it is not state.
            if entry.pop(_state.CHECKSUM, None) is not None:
                entry.pop(_state.remainder_key(record), None)
                if not optimizer.state.get(parameter):
                    return {}
            moments = {
                name: {"moment": field.name, "shape": list(record.shape)}
                for name, value in entry.items()
                for field in (Field.moment1, Field.moment2)
                if parameter.is_contiguous() and is_field(value, record, field)
            }
            is_fused = any(is_field(one, record, Field.moment1) for one in entry.values())
            if (is_fused or moments) and "step" in entry:
                entry["step"] = int(entry["step"])
            if moments:
                self.streamed[record] = key
                self.with_state.add(record)
                if "step" in entry:
                    record.set_step_count(entry["step"])
        return {
            name: moments.get(name) or self.encode(value, f"{key}/{name}")
            for name, value in entry.items()
        }


def _has_torchs_layout(state_dict: Any, live: list[list[torch.Tensor]]) -> bool:
    try:
        indices = [group["params"] for group in state_dict["param_groups"]]
        entries = [state_dict["state"].get(index, {}) for group in indices for index in group]
    except (LookupError, TypeError, AttributeError):
        return False
    return list(map(len, indices)) == list(map(len, live)) and all(
        isinstance(entry, Mapping) and all(isinstance(name, str) for name in entry)
        for entry in entries
    )
