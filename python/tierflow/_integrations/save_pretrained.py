"""Lets `save_pretrained` of transformers and diffusers write a model that RAM cannot hold."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any

import torch

from tierflow._checkpoint.libraries import layer_of, with_original_names
from tierflow._checkpoint.scratch import (
    Folder,
    Tensors,
    file_backed,
    has_handles,
    in_a_file,
    read_along,
    roomy_swap_folders,
)
from tierflow._patching import during


def save_pretrained(stock: Any, model: Any, *args: Any, **options: Any) -> Any:
    if not has_handles(model.parameters()):
        return stock(model, *args, **options)
    call = inspect.signature(stock).bind(model, *args, **options)
    given, folder = call.arguments.get("state_dict"), call.arguments["save_directory"]
    tensors = model.state_dict() if given is None else given
    written = tensors
    if getattr(model, "_hf_peft_config_loaded", False):
        adapter = {id(one) for one in model.get_adapter_state_dict(state_dict=tensors).values()}
        written = {key: one for key, one in tensors.items() if id(one) in adapter}
    if not call.arguments.get("is_main_process", True):
        return read_along(written)
    revert = functools.partial(_revert_layer_by_layer, folder, roomy_swap_folders(written.values()))
    call.arguments["state_dict"] = tensors = tensors | file_backed(written, folder)
    # With a quantiser, it drops that argument and asks the model.
    quantised = getattr(model, "hf_quantizer", None) is not None
    with (
        during("revert_weight_conversion", revert),
        _answering(model, tensors) if quantised else nullcontext(),
    ):
        return stock(*call.args, **call.kwargs)


def save_diffusion_model(
    stock: Any, model: Any, save_directory: Folder, *args: Any, **options: Any
) -> Any:
    if not has_handles(model.parameters()):
        return stock(model, save_directory, *args, **options)
    with _answering(model, file_backed(model.state_dict(), save_directory)):
        return stock(model, save_directory, *args, **options)


@contextmanager
def _answering(model: torch.nn.Module, tensors: Tensors) -> Iterator[None]:
    """Inside the block, these are the model's `state_dict()`."""
    own = vars(model).get("state_dict")
    vars(model)["state_dict"] = lambda *_, **__: tensors.copy()
    try:
        yield
    finally:
        del vars(model)["state_dict"]
        if own is not None:
            vars(model)["state_dict"] = own


def _revert_layer_by_layer(
    folder: Folder, swap: list[str], _stock: Any, model: Any, tensors: Tensors
) -> Tensors:
    """Splitting the experts of all layers at once would put a copy of them in RAM."""
    known = {one.untyped_storage().data_ptr() for one in tensors.values()}
    kept: Tensors = {}

    def copies() -> Iterator[tuple[str, torch.Tensor]]:
        for _, keys in groupby(tensors, layer_of):
            for key, one in with_original_names(model, {key: tensors[key] for key in keys}).items():
                if one.untyped_storage().data_ptr() in known or one.numel() == 0:
                    kept[key] = one
                else:
                    yield key, one

    copied = in_a_file(copies(), folder, swap)
    return kept | copied
