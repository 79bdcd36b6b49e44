"""Names what a model and its optimizer hold, for the runtime to write."""

import json
import os
from typing import Any

import torch

from tierflow import _core
from tierflow._checkpoint import values
from tierflow._checkpoint.hugging_face import describe
from tierflow._checkpoint.stored import (
    DESCRIPTION,
    TYPE_NAMES,
    Path,
    bare_optimizer,
    identity,
    optimizer_kind,
)
from tierflow._core import Field, UsageError
from tierflow._offload.members import only_session
from tierflow._optim import state as _state
from tierflow._optim.optimizers import Offloaded
from tierflow._params.foreign import packed_in
from tierflow._params.materialize import push
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.saving import Saving
from tierflow._runtime.sources import CPU, buffer
from tierflow._tensor.handle import Handle, is_field
from tierflow._torch import uncompiled


def save(
    path: Path,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    extra: Any = None,
    frozen: bool = True,
    background: bool = False,
) -> Saving:
    """Writes a checkpoint folder, which replaces the one at `path` atomically.

    `extra` is what `load` returns: numbers, text, tensors and arrays, in dicts, lists and tuples.
    `frozen=False` leaves out frozen weights that have not changed. With `background=True` the call
    returns at once, and the checkpoint still holds the state as it is now.
    """
    session = only_session(model)
    session.end_save()
    model, contents = uncompiled(model), _Contents()
    with torch.inference_mode(False), torch.no_grad():
        description = contents.add_model(model, frozen)
        description["optimizer"] = optimizer and contents.add_optimizer(bare_optimizer(optimizer))
        description["extra"] = contents.encode(extra, "extra")
        description["transformers"] = describe(model)
        text = bytearray(json.dumps(description).encode())
        contents.store(DESCRIPTION, torch.frombuffer(text, dtype=torch.uint8))

    records = [
        record.named(key, record in contents.with_state, True)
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


def _may_have_changed(parameter: torch.Tensor) -> bool:
    record = record_of(parameter)
    if record is None or not isinstance(parameter, Handle):
        return parameter.is_floating_point()  # Nothing tells of a write to a real tensor.
    push(parameter, record)
    return parameter.requires_grad or record.changed


class _Contents:
    def __init__(self) -> None:
        self.streamed: dict[Record, str] = {}
        self.with_state: set[Record] = set()
        self.copied: dict[str, torch.Tensor] = {}
        self._keys: dict[int, str] = {}  # By `identity`.

    def store(self, key: str, tensor: torch.Tensor) -> str:
        if tensor.dtype not in TYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise UsageError(
                f"cannot save {key}: safetensors holds no {tensor.dtype} tensor of layout "
                f"{tensor.layout} on {tensor.device}"
            )
        self.copied[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU).copy_(tensor)
        return key

    def encode(self, value: Any, where: str) -> Any:
        return values.encode(
            value, where, lambda one: self.store(f"{where}/{len(self.copied)}", one)
        )

    def add_model(self, model: torch.nn.Module, frozen: bool) -> dict[str, Any]:
        entries, types, packed = {}, {}, packed_in(model)
        if packed and frozen:
            raise UsageError(
                f"cannot save {min(packed)}, which only its quantiser can restore; pass "
                "frozen=False to leave it out"
            )
        for key, value in model.state_dict(keep_vars=True).items():
            if not isinstance(value, torch.Tensor):
                entries[key] = self.encode(value, key)
                continue
            first_key = self._keys.setdefault(identity(value), key)
            if isinstance(value, torch.nn.Parameter) and value.is_floating_point():
                types[key] = TYPE_NAMES.get(value.dtype)
            if first_key != key:
                entries[key] = entries[first_key]
            elif key in packed or (
                isinstance(value, torch.nn.Parameter) and not (frozen or _may_have_changed(value))
            ):
                entries[key] = {"left_out": list(value.shape)}
            else:
                entries[key] = {"tensor": self._add_tensor(key, value)}
        return {"model": entries, "parameters": types}

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        groups, state = [], {}
        for group in optimizer.param_groups:
            keys = [self._key_of(parameter) for parameter in group["params"]]
            groups.append(self.encode({**group, "params": keys}, "param_groups"))
            for key, parameter in zip(keys, group["params"], strict=True):
                if entry := optimizer.state.get(parameter):
                    state[key] = self._add_entry(optimizer, key, parameter, dict(entry))
        return {"kind": optimizer_kind(optimizer), "groups": groups, "state": state}

    def _add_tensor(self, key: str, tensor: torch.Tensor) -> str:
        if (record := record_of(tensor)) is None:
            return self.store(key, tensor)
        push(tensor, record)
        if tensor.is_contiguous():
            self.streamed[record] = key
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
        self,
        optimizer: torch.optim.Optimizer,
        key: str,
        parameter: torch.Tensor,
        entry: _state.Entry,
    ) -> dict[str, Any]:
        moments = {}
        if isinstance(optimizer, Offloaded) and (record := record_of(parameter)):
            _state.check_owner(record, optimizer._token, entry)
            if "step" in entry:
                entry["step"] = int(entry["step"])
                record.set_step_count(entry["step"])
            moments = {
                name: {"moment": field.name}
                for name, value in entry.items()
                for field in (Field.moment1, Field.moment2)
                if record in self.streamed and is_field(value, record, field)
            }
            if moments:
                self.with_state.add(record)
        return {
            name: moments.get(name) or self.encode(value, f"{key}/{name}")
            for name, value in entry.items()
        }
