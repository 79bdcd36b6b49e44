"""Lets PEFT save, reload and merge adapters that are offloaded."""

import sys
import warnings
from typing import Any

import torch

from tierflow._integrations.quantisers import taking_new_weights
from tierflow._params.parameters import member_of
from tierflow._runtime.sources import CPU
from tierflow._tensor.handle import Handle, real_copy, source_of


def adapter_state(stock: Any, /, *args: Any, **options: Any) -> dict[str, torch.Tensor]:
    """`save_pretrained` picks the adapter's tensors with this function, for safetensors."""
    return {
        key: real_copy(one, CPU) if isinstance(one, Handle) else one
        for key, one in stock(*args, **options).items()
    }


def cast_adapter(
    stock: Any, model: torch.nn.Module, adapter_name: str, *args: Any, **options: Any
) -> None:
    """Loading into a 16-bit adapter gives it new fp32 parameters, which no optimizer would train.

    An offloaded one has fp32 masters already.
    """
    kind = sys.modules["peft.tuners.tuners_utils"].BaseTunerLayer
    if not any(
        adapter_name in name.split(".")[1:] and member_of(parameter)
        for layer in model.modules()
        if isinstance(layer, kind)
        for name, parameter in layer.named_parameters()
    ):
        stock(model, adapter_name, *args, **options)


def unload(stock: Any, tuner: Any, merge: bool = True, *args: Any, **options: Any) -> Any:
    """A merge ends by comparing the addresses of tied embeddings, to see if they are still tied."""
    config: Any = getattr(tuner.model, "config", None)
    tied = merge and getattr(config, "tie_word_embeddings", False)
    if not tied or not any(map(member_of, tuner.model.parameters())):
        with taking_new_weights(tuner.model):
            return stock(tuner, merge, *args, **options)
    config.tie_word_embeddings = False
    try:
        with taking_new_weights(tuner.model):
            model = stock(tuner, merge, *args, **options)
    finally:
        config.tie_word_embeddings = True
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    first, last = (getattr(layer, "weight", None) for layer in layers)
    if last is not None and _memory_of(first) != _memory_of(last):
        config.tie_word_embeddings = False
        warnings.warn("merging has untied the embeddings, as the config now says", stacklevel=4)
    return model


def _memory_of(weight: Any) -> object:
    return source_of(weight) if isinstance(weight, Handle) else weight.data_ptr()
