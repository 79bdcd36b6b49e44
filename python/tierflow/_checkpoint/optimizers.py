"""Takes an optimizer's state from a checkpoint to its `load_state_dict`."""

from collections.abc import Mapping
from typing import Any

import torch

from tierflow._checkpoint import values
from tierflow._checkpoint.entries import replaced
from tierflow._checkpoint.lazy import StoredTensor
from tierflow._checkpoint.stored import Stored
from tierflow._core import Field
from tierflow._optim import state as _state
from tierflow._optim.manager import keeping_masters, manager_of
from tierflow._optim.slots import lazy
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._tensor.handle import field_handle


def saved_state_dict(
    stored: Stored, saved: dict[str, Any], names: list[list[str]] | None = None
) -> Any:
    """What `state_dict()` gave, with the moments unread. `names` puts each group in a new order."""
    if "whole" in saved:
        return stored.decode(saved["whole"])
    groups = stored.decode(saved["groups"])
    indices: dict[str, int] = {}
    count = 0
    for number, group in enumerate(groups):
        keys = group["params"]
        if names is not None:
            keys = names[number]
            group.pop("param_names", None)
        indices.update((key, index) for index, key in enumerate(keys, count))
        group["params"] = [indices[key] for key in keys]
        count += len(keys)

    def unread(key: str) -> Any:
        """What a save has streamed from a slot."""
        if not key.endswith(f"/{Field.moment1.name}"):
            return stored.read(key)
        return StoredTensor.of(stored, key, stored.infos[key].shape, torch.float32)

    def value_of(key: str, encoded: Any) -> Any:
        if not isinstance(encoded, dict) or "moment" not in encoded:
            return values.decode(encoded, unread)
        moment = f"{key}/{encoded['moment']}"
        shape = encoded["shape"] if "shape" in encoded else stored.infos[key].shape
        return StoredTensor.of(stored, moment, shape, torch.float32)

    state = {
        indices[key]: {name: value_of(key, value) for name, value in entry.items()}
        for key, entry in saved["state"].items()
    }
    return {
        "state": state | (stored.decode(saved.get("other_state")) or {}),
        "param_groups": groups,
        **(stored.decode(saved.get("others")) or {}),
    }


class Resumption:
    """Checks a `state_dict` when it is made. The runtime then loads `streamed`, before `finish`.

    `weights` has the key under which the same call of the runtime loads a record's weight.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, state_dict: Any, weights: Mapping[Record, str]
    ) -> None:
        self.streamed: dict[Record, str] = {}
        self._optimizer = optimizer
        manager = manager_of(optimizer)
        if manager is not None and (pairs := _pairs(optimizer, state_dict)):
            is_fused = manager.is_fused(state_dict["param_groups"])
            state = dict(state_dict["state"])
            state_dict = {**state_dict, "state": state}
            for index, parameter in pairs.items():
                if index not in state or (record := record_of(parameter)) is None:
                    continue
                if not is_fused:
                    state[index] = _read_in_turn(state[index], record)
                elif parameter.is_contiguous():
                    state[index] = self._streaming(state[index], record, weights.get(record))
        self._state_dict = replaced(
            state_dict, lambda one: one.read() if isinstance(one, StoredTensor) else one
        )
        if manager is not None and _pairs(optimizer, state_dict):
            manager.check(self._state_dict)

    def _streaming(
        self, entry: _state.Entry, record: Record, weight_key: str | None
    ) -> _state.Entry:
        """The entry with handles for its moments, if they are all as they were saved."""
        moments = {name: one for name, one in entry.items() if isinstance(one, StoredTensor)}
        places = {name: one.key.rpartition("/") for name, one in moments.items()}
        keys = {key for key, _, _ in places.values()}
        if len(keys) != 1 or weight_key not in (None, *keys):
            return entry
        if not all(one.shape == record.shape and one.is_unchanged() for one in moments.values()):
            return entry
        (self.streamed[record],) = keys
        return entry | {
            name: field_handle(record, Field[moment]) for name, (_, _, moment) in places.items()
        }

    def finish(self) -> None:
        with keeping_masters():  # They have come with the weights.
            self._optimizer.load_state_dict(self._state_dict)


def _read_in_turn(entry: _state.Entry, record: Record) -> Any:
    """The entry with tensors that are read as they move into the tiers, one at a time."""
    return replaced(
        entry, lambda one: lazy(record, one.shape, one.read) if type(one) is StoredTensor else one
    )


def _pairs(optimizer: torch.optim.Optimizer, state_dict: Any) -> dict[Any, torch.Tensor]:
    """Each index's parameter. Empty for another layout than torch's, or for other groups."""
    try:
        groups = zip(state_dict["param_groups"], optimizer.param_groups, strict=True)
        pairs = [one for a, b in groups for one in zip(a["params"], b["params"], strict=True)]
        return dict(pairs) if isinstance(state_dict["state"], dict) else {}
    except (LookupError, TypeError, ValueError):
        return {}
