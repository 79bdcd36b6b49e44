"""Loads a checkpoint in the steps of a stock trainer, which runs its hooks between them.

Unlike `load`, these follow `load_state_dict`: they match optimizer state by position, and an error
may leave the model partly loaded.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from tierflow._checkpoint.entries import State, assign, entries_of, plainly_loaded
from tierflow._checkpoint.lazy import (
    StoredTensor,
    after_load,
    is_master,
    put_weight,
    record_trained,
)
from tierflow._checkpoint.optimizers import Resumption, saved_state_dict
from tierflow._checkpoint.stored import TYPES, Stored, bare_optimizer, rounded
from tierflow._offload.members import members_of, only_session
from tierflow._params.foreign import packed_in
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record


def model_state(stored: Stored) -> State:
    """The saved `state_dict`, with its parameters unread, and without what was left out."""
    state: State = OrderedDict()
    unread: dict[str, StoredTensor] = {}
    with stored.interpreting():
        for key, entry in stored.description["model"].items():
            if isinstance(entry, dict) and "left_out" in entry:
                continue
            if (dtype := TYPES.get(stored.description["parameters"].get(key))) is None:
                state[key] = stored.decode(entry)
                continue
            if (name := entry["tensor"]) not in unread:
                unread[name] = StoredTensor.of(stored, name, stored.infos[name].shape, dtype)
            state[key] = unread[name]
    return state


def optimizer_states(stored: Stored) -> list[Any]:
    with stored.interpreting():
        return [saved_state_dict(stored, saved) for saved in stored.optimizers()]


def load_model(
    stored: Stored, model: torch.nn.Module, state: State, strict: bool, resumes: bool
) -> None:
    """`model.load_state_dict(state, strict)`. If it `resumes`, frozen weights keep masters too."""
    if not members_of(model):
        model.load_state_dict(state, strict=strict)
        return
    session = only_session(model)
    session.end_save()
    with torch.inference_mode(False), torch.no_grad():
        record_trained(model, stored.masters() if resumes else ())
        done = packed_in(model) - state.keys()
        streamed: dict[Record, tuple[torch.Tensor, str]] = {}
        for key, weight in plainly_loaded(model).items():
            value, record = state.get(key), record_of(weight)
            if record and _is_from(stored, value) and _streams(value, weight):
                assert isinstance(value, StoredTensor)
                streamed[record] = weight, value.key
                done.add(key)
        records = []
        for record, (weight, key) in streamed.items():
            has_master = is_master(stored.layout(key), weight) and (resumes or weight.requires_grad)
            records.append(record.named(key, False, has_master))
            record.before_weight_changes()
        session.make_room()
        with session.leases.alone():
            session.runtime.load(stored.checkpoint, records)
        for record, (weight, _) in streamed.items():
            after_load(weight, record)
        assign(model, state, done, strict)


def load_optimizers(
    stored: Stored, model: torch.nn.Module, states: Iterable[tuple[torch.optim.Optimizer, Any]]
) -> None:
    """Each optimizer's `load_state_dict`. The weights and their masters stay as they are."""
    session = only_session(model)
    with torch.inference_mode(False), torch.no_grad():
        resumptions = [Resumption(bare_optimizer(one), state, {}) for one, state in states]
        moments = [pair for one in resumptions for pair in one.streamed.items()]
        if moments:
            session.make_room()
            records = [record.named(key, True, False, False) for record, key in moments]
            with session.leases.alone():
                session.runtime.load(stored.checkpoint, records)
        for one in resumptions:
            one.finish()


def load_masters(stored: Stored, model: torch.nn.Module, state: State) -> None:
    """For weights that something else has loaded: each gets its saved master, if that fits it."""
    with torch.inference_mode(False), torch.no_grad():
        for key, weight in entries_of(model).items():
            value = state.get(key)
            if not isinstance(value, StoredTensor) or record_of(weight) is None:
                continue
            if is_master(stored.layout(value.key), weight):
                master = stored.read(value.key)
                if torch.equal(rounded(master, weight.dtype), weight.cpu()):
                    put_weight(weight, master, as_master=True)


def _is_from(stored: Stored, value: Any) -> bool:
    return isinstance(value, StoredTensor) and value.stored is stored and value.is_unchanged()


def _streams(value: Any, weight: torch.Tensor) -> bool:
    saved = value.stored.layout(value.key)
    fits = saved.shape == weight.shape and saved.dtype in (torch.float32, weight.dtype)
    return fits and weight.is_contiguous()
