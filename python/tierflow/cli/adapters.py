"""LoRA through peft, and a base that bitsandbytes quantises."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tierflow.cli.errors import CommandError, reason


def quantization(kind: str, dtype: torch.dtype) -> BitsAndBytesConfig:
    if kind == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def attach(model: PreTrainedModel, args: argparse.Namespace, dtype: torch.dtype) -> Any:
    """Changes `model`, and returns peft's wrapper around it.

    The adapters compute in `dtype`. In fp32, each would keep an fp32 copy of its input for the
    backward pass, and their masters are fp32 anyway.
    """
    import peft

    names = [f".{name}" for name, _ in model.named_modules()]
    for target in args.lora_targets or ():
        if not any(name.endswith(f".{target}") for name in names):
            known = {
                name.rpartition(".")[2] for name, one in model.named_modules() if is_linear(one)
            }
            raise CommandError(
                f"--lora-targets: no layer is named {target}; there are {sorted(known)}"
            )
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora,
        lora_alpha=getattr(args, "lora_alpha", None) or 2 * args.lora,
        lora_dropout=getattr(args, "lora_dropout", None) or 0.0,
        target_modules=args.lora_targets or "all-linear",
        fan_in_fan_out=any(isinstance(one, Conv1D) for one in model.modules()),
    )
    try:
        adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError) as error:
        raise CommandError(f"cannot add adapters: {reason(error)}; pass --lora-targets") from error
    for parameter in adapted.parameters():
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    return adapted


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def write(model: Any, folder: Path) -> None:
    # Embeddings are never resized here, and peft would ask the Hub whether they were.
    model.save_pretrained(str(folder), save_embedding_layers=False)
