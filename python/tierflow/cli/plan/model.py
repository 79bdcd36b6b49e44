"""A model's tensors and their order of use, from its configuration alone."""

import math
import re
from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import tierflow
from tierflow import _core
from tierflow._params.candidates import Candidate, is_offloadable
from tierflow.cli import adapters, optimizers, shape, source
from tierflow.cli.errors import CommandError

_LAYER = re.compile(r"\.(\d+)\.")


def description(
    name: str | None, parameters: int, config: tierflow.Config
) -> tuple[str, PreTrainedConfig]:
    """What to call the model, and its configuration."""
    if name is not None:
        return name, source.description(name)
    if not shape.SMALLEST <= parameters <= _core.MOST_PLANNED_PARAMETERS:
        raise CommandError(
            f"--params must be from {shape.SMALLEST:,} to {_core.MOST_PLANNED_PARAMETERS:,}, "
            f"not {parameters:.3g}; write it as 478M, 17B or 1T"
        )
    llama = shape.llama_config(parameters)
    llama.dtype = config.dtype or torch.bfloat16
    name = f"Llama ({llama.num_hidden_layers} layers of width {llama.hidden_size})"
    return name, llama


def layer_of(name: str) -> int:
    """-1 outside the layers."""
    found = _LAYER.search(name)
    return int(found[1]) if found else -1


def own_parameters(model: PreTrainedModel) -> int:
    """Without adapters."""
    return sum(one.numel() for name, one in model.named_parameters() if not _is_adapter(name))


def _is_adapter(name: str) -> bool:
    return "lora_" in name


def describe(
    model: PreTrainedModel, config: tierflow.Config, quantize: str | None, optimizer: str
) -> _core.Model:
    """Takes the order of the modules for the order of use."""
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    numbers: dict[int, range] = {}
    elements: dict[int, int] = {}
    tensors: list[_core.TensorSpec] = []
    frozen: set[int] = set()
    uses: list[_core.WeightUse] = []
    moments: dict[int, int] = {}
    wide = replace(config, moment_dtype="fp32")
    used = [
        (name, module, parameter)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if is_offloadable(parameter)
    ]
    # Adapters are offloaded after their base, and the order decides who gets the faster tier.
    for name, module, parameter in sorted(used, key=lambda one: _is_adapter(one[0])):
        if id(parameter) in numbers:
            continue
        parts: list[torch.Tensor] = [parameter]
        is_weight = adapters.is_linear(module) and parameter.dim() == 2 and module is not head
        if quantize and is_weight and not parameter.requires_grad:
            parts = _quantised(parameter, quantize, config.dtype or parameter.dtype)
        numbers[id(parameter)] = range(len(tensors), len(tensors) + len(parts))
        chosen = optimizers.chosen_for(optimizer, name, parameter)
        own = config if optimizers.is_fused(chosen) else wide
        tensors += [Candidate.of(name, part, own).spec(own) for part in parts]
        elements[id(parameter)] = sum(part.numel() for part in parts)
        if chosen != "adamw":
            moments |= dict.fromkeys(numbers[id(parameter)], optimizers.MOMENTS[chosen])
        frozen.update(() if parameter.requires_grad else numbers[id(parameter)])

    for name, module, parameter in used:
        share = 0.0 if isinstance(module, torch.nn.Embedding) else 1.0
        if parameter.dim() == 3 and "experts" in name:
            share = getattr(text, "num_experts_per_tok", len(parameter)) / len(parameter)
        share *= parameter.numel() / elements[id(parameter)]
        uses += [_core.WeightUse(one, share, layer_of(name)) for one in numbers[id(parameter)]]

    heads, width = getattr(text, "num_attention_heads", None), 0
    if isinstance(heads, int):
        head_size = getattr(text, "head_dim", None) or text.hidden_size / heads
        width = text.num_hidden_layers * heads * head_size
    described = _core.Model(tensors, uses, width, frozen)
    described.moments = moments
    return described


def _quantised(weight: torch.Tensor, kind: str, dtype: torch.dtype) -> list[torch.Tensor]:
    """Tensors as large as what bitsandbytes keeps of it."""
    count = weight.numel()
    sizes: list[float]
    if kind == "int8":
        sizes = [count, 4 * len(weight)]
    else:  # A one-byte scale for 64 values, and one in fp32 for 256 of those.
        sizes = [count / 2, count / 64, 4 * math.ceil(count / 64 / 256)]
    elements = (math.ceil(size / dtype.itemsize) for size in sizes)
    return [torch.empty(one, dtype=dtype, device="meta") for one in elements]
