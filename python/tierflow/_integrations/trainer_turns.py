"""Runs the micro-batches of a `transformers.Trainer`'s step as `accumulate` does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tierflow._offload.members import only_session
from tierflow._turns.state import Reach
from tierflow._turns.step import Step, note_plain_order

# TRL's figures for the log. They change with the loss, which is computed in the plain order.
_METRICS = frozenset({"_metrics", "_stored_metrics", "_total_train_tokens"})
# They are large, and no micro-batch changes them.
_BESIDE_THE_STEP = "train_dataset eval_dataset processing_class optimizer callback_handler state"


def keep_plain_order(trainer: Any, why: str) -> bool:
    note_plain_order(only_session(trainer.model), why)
    return False


def run_step(
    trainer: Any, batches: Sequence[Any], run_one: Callable[[Any], torch.Tensor]
) -> list[torch.Tensor]:
    session, accelerator = only_session(trainer.model), trainer.accelerator
    stock, own = accelerator.backward, vars(accelerator).get("backward")

    def backward(loss: torch.Tensor, **kwargs: Any) -> None:
        session.blocks.order.before_backward(loss)
        stock(loss, **kwargs)

    trainer.model.train()  # Otherwise the first micro-batch after an evaluation changes that.
    roots = {"model": trainer.model, "trainer": trainer, "compute_loss": trainer.compute_loss}
    unwatched = [getattr(trainer, name, None) for name in _BESIDE_THE_STEP.split()]
    step = Step(session, batches, run_one, type(trainer), Reach(roots, unwatched, _METRICS))
    vars(accelerator)["backward"] = backward
    try:
        # The Trainer is inside `no_sync`, since it takes this for the first micro-batch alone.
        with session.ranks.without_reduction(False):
            return step.run()
    finally:
        del vars(accelerator)["backward"]
        if own is not None:
            vars(accelerator)["backward"] = own
