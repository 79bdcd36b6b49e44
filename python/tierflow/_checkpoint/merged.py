"""A model as it would be with its weights unpacked and its LoRA adapters added, which it is not.

Each tensor is made when it is asked for. The quantiser unpacks it, and PEFT gives the change.
"""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple, NoReturn

import torch

from tierflow import _torch
from tierflow._checkpoint.libraries import is_peft_model
from tierflow._core import CheckpointError
from tierflow._params import formats
from tierflow._params.foreign import is_from, is_quantised

Module = torch.nn.Module
Tensor = torch.Tensor


class Made(NamedTuple):
    shape: Sequence[int]
    make: Callable[[], Tensor]


def merged_entries(model: Any) -> tuple[Any, dict[str, Tensor | Made]]:
    """The base model, and its state under the keys that it had without adapters."""
    if is_peft_model(model):
        if any(one.is_prompt_learning for one in model.peft_config.values()):
            _refuse("its adapter is a prompt, and no change to its weights")
        model = model.base_model.model
    entries: dict[str, Tensor | Made] = {}
    _visit(model, "", entries)
    return model, entries


def _refuse(reason: str) -> NoReturn:
    raise CheckpointError(f"cannot merge this model, since {reason}; use save_pretrained")


def _visit(module: Any, prefix: str, entries: dict[str, Tensor | Made]) -> None:
    adapters = []
    while is_from(module := _torch.uncompiled(module), "peft"):
        if type(module).__name__ == "ModulesToSaveWrapper":
            copies = [
                module.modules_to_save[name] for name in _active(module, module.modules_to_save)
            ]
            module = copies[0] if copies else module.original_module
        elif is_from(module, "peft.tuners.lora") and hasattr(module, "base_layer"):
            adapters.append(module)
            module = module.base_layer
        else:
            _refuse(f"{prefix[:-1]} is a {type(module).__name__}, and not LoRA")

    for name, parameter in _torch.own_parameters(module).items():
        if parameter is None:
            continue
        changes = [
            (layer, adapter)
            for layer in reversed(adapters)
            if getattr(layer, "parameter_name", "weight") == name
            for adapter in _active(layer, layer.r)
            if adapter not in layer.merged_adapters
        ]
        _check(prefix + name, module, parameter, changes)
        entries[prefix + name] = parameter
        if changes or (formats.is_packed(parameter) and is_quantised(module)):
            shape = parameter.quant_state.shape if formats.is_4bit(parameter) else parameter.shape
            entries[prefix + name] = Made(
                shape[::-1] if _was_transposed(module) else shape,
                functools.partial(_merged, module, parameter, changes),
            )
    if buffers := _torch.own_buffers(module):
        saved = module.state_dict()
        entries.update((prefix + name, one) for name, one in buffers.items() if name in saved)
    for name, child in _torch.own_children(module).items():
        if child is not None:
            _visit(child, f"{prefix}{name}.", entries)


def _active(layer: Any, known: Any) -> list[str]:
    return [] if layer.disable_adapters else [one for one in layer.active_adapters if one in known]


def _check(key: str, module: Module, weight: Tensor, changes: list[tuple[Any, str]]) -> None:
    is_plain = not (
        formats.is_4bit(weight) or formats.is_8bit(weight) or formats.is_wrapper(weight)
    )
    if is_plain and formats.is_packed(weight) and is_quantised(module):
        _refuse(f"{key} is {weight.dtype}, which only its own layer can unpack")
    for layer, adapter in changes:
        if layer.lora_bias.get(adapter):
            _refuse(f"the adapter of {key} has a bias")
        if adapter in layer.lora_variant and len(changes) > 1:
            _refuse(f"{key} has several adapters, and one is not plain LoRA")


def _was_transposed(module: Module) -> bool:
    """transformers turns a `Conv1D` into a linear layer as it quantises it."""
    return getattr(getattr(module, "source_cls", None), "__name__", "") == "Conv1D"


def _merged(module: Module, weight: Tensor, changes: list[tuple[Any, str]]) -> Tensor:
    values = _unpacked(module, weight).to(torch.float32, copy=True)
    for layer, adapter in changes:
        if adapter in layer.lora_variant:
            values = layer.lora_variant[adapter].merge_safe(layer, adapter, values)
        else:
            values += layer.get_delta_weight(adapter)
    merged: torch.Tensor = values.T if _was_transposed(module) else values
    return merged


def _unpacked(module: Module, weight: Any) -> Any:
    if formats.is_wrapper(weight):
        return getattr(weight, "get_original_weight", weight.dequantize)()
    if not formats.is_packed(weight):
        return weight
    library = import_module("bitsandbytes.functional")
    if formats.is_4bit(weight):
        return library.dequantize_4bit(weight.data, weight.quant_state)
    return library.int8_vectorwise_dequant(weight.data, formats.row_scales(module, weight))
