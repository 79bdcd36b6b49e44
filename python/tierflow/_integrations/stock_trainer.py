"""Lets any `transformers.Trainer` make the optimizer of an offloaded model, and save it."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import torch

from tierflow._checkpoint.libraries import base_class
from tierflow._checkpoint.scratch import Tensors, file_backed, has_handles, read_along
from tierflow._offload.members import members_of
from tierflow._optim.conversion import NAMES, note_stand_in
from tierflow._optim.optimizers import AdamW
from tierflow._params.materialize import materialize
from tierflow._torch import uncompiled


def create_optimizer(stock: Any, trainer: Any, *args: Any, **options: Any) -> Any:
    if trainer.optimizer is not None or not members_of(trainer.model):
        return stock(trainer, *args, **options)
    given, wanted = trainer.optimizer_cls_and_kwargs, trainer.args
    name = getattr(wanted.optim, "value", wanted.optim)
    if given is None and (ours := NAMES.get(name)):
        own = {"lr": wanted.learning_rate, "betas": (wanted.adam_beta1, wanted.adam_beta2)}
        own |= {"eps": wanted.adam_epsilon} if ours.kind is AdamW else {}
        trainer.optimizer_cls_and_kwargs = ours.kind, own | {"moment_dtype": ours.moment_dtype}
        try:
            optimizer = stock(trainer, *args, **options)
        finally:
            trainer.optimizer_cls_and_kwargs = None
        note_stand_in(optimizer, name, ours)
        return optimizer
    with ExitStack() as stack:
        # For an 8-bit optimizer, it counts the embeddings by their addresses.
        if "8bit" in name if given is None else given[1].get("optim_bits") == 8:
            for module in trainer.model.modules():
                if isinstance(module, torch.nn.Embedding):
                    stack.enter_context(materialize(module))
        return stock(trainer, *args, **options)


def save_model(
    stock: Any, trainer: Any, output_dir: str | None = None, *args: Any, **options: Any
) -> Any:
    model = trainer.model
    if not trainer.args.should_save and has_handles(model.parameters()):
        if _saves_itself(model):
            model.save_pretrained(output_dir or trainer.args.output_dir, is_main_process=False)
        else:
            read_along(model.state_dict())
    return stock(trainer, output_dir, *args, **options)


def save(
    stock: Any, trainer: Any, output_dir: str | None = None, state_dict: Tensors | None = None
) -> Any:
    model = trainer.model
    if trainer.args.should_save and has_handles(model.parameters()) and not _saves_itself(model):
        tensors = model.state_dict() if state_dict is None else state_dict
        state_dict = file_backed(tensors, output_dir or trainer.args.output_dir)
    return stock(trainer, output_dir, state_dict)


def save_optimizer(stock: Any, trainer: Any, output_dir: str) -> Any:
    if not trainer.args.should_save and has_handles(trainer.model.parameters()):
        # The rank that writes needs the shards of this one.
        torch.save(trainer.optimizer.state_dict(), os.devnull)
    return stock(trainer, output_dir)


def _saves_itself(model: torch.nn.Module) -> bool:
    """Whether a Trainer calls its `save_pretrained`."""
    peft_model = getattr(sys.modules.get("peft.peft_model"), "PeftModel", ())
    return isinstance(uncompiled(model), (base_class(), peft_model))
