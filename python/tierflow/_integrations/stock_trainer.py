"""Lets any `transformers.Trainer` save an offloaded model, on one rank or several."""

import os
import sys
from typing import Any

import torch

from tierflow._checkpoint.libraries import base_class
from tierflow._checkpoint.scratch import Tensors, file_backed, has_handles, read_along
from tierflow._torch import uncompiled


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
