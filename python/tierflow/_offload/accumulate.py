"""`tierflow.accumulate`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from tierflow import _torch
from tierflow._core import UsageError
from tierflow._offload.members import only_session
from tierflow._turns.route import tensors_in
from tierflow._turns.state import Reach
from tierflow._turns.step import Step

Batch = TypeVar("Batch")
Tensor = torch.Tensor

_MOST_BATCHES = 1 << 14


def accumulate(
    model: torch.nn.Module, batches: Iterable[Batch], loss_of: Callable[[Batch], Tensor]
) -> list[Tensor]:
    """Does `for batch in batches: loss_of(batch).backward()`, and returns the detached losses.

    All batches pass a block of the model before the next is fetched, so each weight and gradient
    moves as often as for one. `loss_of` may run in other threads, but only in one at a time.
    """
    session = only_session(model)
    if not callable(loss_of):
        raise TypeError(f"loss_of must be a function of one batch, not {type(loss_of).__name__}")

    def run_one(batch: Batch) -> Tensor:
        loss = loss_of(batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise UsageError(f"loss_of must return a scalar tensor, not {_describe(loss)}")
        session.blocks.order.before_backward(loss)
        loss.backward()
        return loss.detach()

    kind = getattr(loss_of, "__code__", type(loss_of))
    reach = Reach({"model": model, "loss_of": loss_of})
    return Step(session, _listed(batches), run_one, kind, reach).run()


def _listed(batches: Iterable[Any]) -> Sequence[Any]:
    if isinstance(batches, Mapping | str):
        raise TypeError(f"batches must be a list of micro-batches, not {_describe(batches)}")
    listed, drawn = [], []
    for batch in itertools.islice(batches, _MOST_BATCHES + 1):
        listed.append(batch)
        if not isinstance(batches, Sequence):
            drawn.append(_contents(batch))
    if len(listed) > _MOST_BATCHES:
        raise UsageError(
            f"accumulate takes at most {_MOST_BATCHES:,} micro-batches, those of one step"
        )
    for number, (batch, contents) in enumerate(zip(listed, drawn, strict=False), 1):
        if [marks for _, marks in _contents(batch)] != [marks for _, marks in contents]:
            raise UsageError(
                f"micro-batch {number} changed when a later one was drawn; accumulate draws them "
                "all first, so the iterator must not reuse its tensors or its dict"
            )
    return listed


def _contents(batch: Any) -> list[tuple[Tensor, tuple[int, int]]]:
    """Holds the tensors, so that their ids stay their own."""
    tensors = (one for one in tensors_in(batch) if not one.is_inference())
    return [(one, (id(one), _torch.version(one))) for one in tensors]


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"one of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
