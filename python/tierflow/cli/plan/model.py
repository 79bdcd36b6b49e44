"""A model's tensors and their order of use, from its configuration alone."""

import re

import torch
from transformers import PreTrainedModel

import tierflow
from tierflow import _core
from tierflow._params.candidates import Candidate, is_offloadable
from tierflow.cli import shape
from tierflow.cli.errors import CommandError
from tierflow.cli.train import source

_LAYER = re.compile(r"\.(\d+)\.")


def skeleton(
    name: str | None, parameters: int, config: tierflow.Config
) -> tuple[str, PreTrainedModel]:
    """What to call the model, and the model without memory behind its weights."""
    if name is not None:
        return name, source.skeleton(source.description(name))
    if not shape.SMALLEST <= parameters <= _core.MOST_PLANNED_PARAMETERS:
        raise CommandError(
            f"--params must be from {shape.SMALLEST:,} to {_core.MOST_PLANNED_PARAMETERS:,}, "
            f"not {parameters:.3g}; write it as 478M, 17B or 1T"
        )
    llama = shape.llama_config(parameters)
    llama.dtype = config.dtype or torch.bfloat16
    name = f"Llama ({llama.num_hidden_layers} layers of width {llama.hidden_size})"
    return name, source.skeleton(llama)


def describe(model: PreTrainedModel, config: tierflow.Config) -> _core.Model:
    """Takes the order of the modules for the order of use."""
    text = model.config.get_text_config()
    numbers: dict[int, int] = {}
    tensors: list[_core.TensorSpec] = []
    uses = []
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if not is_offloadable(parameter):
                continue
            if id(parameter) not in numbers:
                numbers[id(parameter)] = len(tensors)
                tensors.append(Candidate.of(name, parameter, config).spec(config))
            share = 0.0 if isinstance(module, torch.nn.Embedding) else 1.0
            if parameter.dim() == 3 and "experts" in name:
                share = getattr(text, "num_experts_per_tok", len(parameter)) / len(parameter)
            layer = _LAYER.search(name)
            uses.append(
                _core.WeightUse(numbers[id(parameter)], share, int(layer[1]) if layer else -1)
            )

    heads = getattr(text, "num_attention_heads", None)
    if not isinstance(heads, int):
        return _core.Model(tensors, uses, 0)
    head_size = getattr(text, "head_dim", None) or text.hidden_size / heads
    return _core.Model(tensors, uses, text.num_hidden_layers * heads * head_size)
