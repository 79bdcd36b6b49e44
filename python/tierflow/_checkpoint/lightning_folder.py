"""Lightning's dict, as its hooks have left it, in a streamed checkpoint.

The dict is pickled, as Lightning does. But wherever it has one of the module's own tensors, under
whichever key, the pickle has that tensor's name, and the checkpoint has the tensor. The optimizers'
states are taken out in the same way.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tierflow._checkpoint import stepwise
from tierflow._checkpoint.entries import State, replaced
from tierflow._checkpoint.save import save_chosen
from tierflow._checkpoint.stored import Stored, bare_optimizer
from tierflow._core import CheckpointError
from tierflow._params.foreign import packed_in

_REFERENCE = "tierflow/entry"


class _Checkpoint(dict[str, Any]):
    """It keeps the files open for as long as Lightning restores from it."""

    stored: Stored


def write(
    path: str,
    module: torch.nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    checkpoint: dict[str, Any],
    offered: State,
) -> None:
    """`offered` is the module's `state_dict`, as it was before the hooks ran."""
    packed = packed_in(module)
    keys = {id(one): key for key, one in offered.items() if isinstance(one, torch.Tensor)}
    rest, wanted = dict(checkpoint), set()
    if isinstance(state := rest.get("state_dict"), dict):
        wanted = set(state)
        rest["state_dict"] = state = state.copy()
        for key in wanted & offered.keys():
            if key in packed:
                del state[key]
            elif _is_copy(state[key], offered[key]):
                state[key] = offered[key]

    def refer(value: Any) -> Any:
        if (key := keys.get(id(value))) is None or key in packed:
            return value
        wanted.add(key)
        return _REFERENCE, key

    own, states = set(module.parameters()), list(rest["optimizer_states"])
    places = [
        place
        for place, (one, state) in enumerate(zip(optimizers, states, strict=False))
        if state and all(own.issuperset(group["params"]) for group in one.param_groups)
    ]
    rest["optimizer_states"] = [{} if i in places else one for i, one in enumerate(states)]
    pickled = io.BytesIO()
    torch.save(replaced(rest, refer), pickled)
    save_chosen(
        path,
        module,
        [(bare_optimizer(optimizers[place]), states[place]) for place in places],
        {"lightning": pickled.getvalue(), "optimizers": places},
        lambda key, _: key in wanted,
    )


def _is_copy(value: Any, own: Any) -> bool:
    """A hook's `clone()` or `cpu()` must not cost the master."""
    if value is own or not (isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor)):
        return False
    alike = (value.shape, value.dtype, value.layout) == (own.shape, own.dtype, torch.strided)
    return alike and torch.equal(value.cpu(), own.cpu())


def read(path: str, weights_only: bool | None) -> dict[str, Any]:
    """Changes no module. The weights and the moments stay in the files until they are used."""
    stored = Stored(path)
    extra = stored.extra()
    if not isinstance(extra, dict) or "lightning" not in extra:
        raise CheckpointError(
            f"{path} has no state of a Lightning Trainer; take its weights with tierflow.load, "
            "and leave ckpt_path out"
        )
    entries = stepwise.model_state(stored)

    def resolve(value: Any) -> Any:
        is_pair = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
        return entries[value[1]] if is_pair and value[0] == _REFERENCE else value

    pickled = torch.load(io.BytesIO(extra["lightning"]), "cpu", weights_only=weights_only)
    checkpoint = _Checkpoint(replaced(pickled, resolve))
    checkpoint.stored = stored
    # The first release wrote None for an unchanged `state_dict`, and streamed the first optimizer.
    if checkpoint.get("state_dict", ()) is None:
        checkpoint["state_dict"] = entries
    places = extra.get("optimizers", [0])
    for place, state in zip(places, stepwise.optimizer_states(stored), strict=False):
        checkpoint["optimizer_states"][place] = state
    return checkpoint


def origin_of(checkpoint: Mapping[str, Any]) -> Stored | None:
    return checkpoint.stored if isinstance(checkpoint, _Checkpoint) else None
