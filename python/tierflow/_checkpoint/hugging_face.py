"""What saving needs to know of transformers. It is imported only for its own models."""

import copy
import json
import re
import sys
from typing import Any

import torch

from tierflow._checkpoint.scratch import (
    Tensors,
)


def base_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def describe(model: Any) -> dict[str, Any] | None:
    """All that an export needs besides the tensors."""
    if not isinstance(model, base_class() or ()):
        return None
    tensors = model.state_dict(keep_vars=True)
    # The loader ties these to another.
    tied = [
        target
        for target, origin in model.all_tied_weights_keys.items()
        if tensors.get(target) is tensors.get(origin)
    ]
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    generation = model.can_generate() and json.loads(model.generation_config.to_json_string())
    skipped = [*tied, *(model._keys_to_ignore_on_save or ())]
    return {"config": config, "generation_config": generation or None, "skipped": skipped}


def configurations(description: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    files = {
        "generation_config.json": description["generation_config"],
        "config.json": description["config"] | {"dtype": str(dtype).removeprefix("torch.")},
    }
    return {name: content for name, content in files.items() if content}


def skeleton(description: dict[str, Any]) -> torch.nn.Module | None:
    """None for a class that is not one of transformers' own."""
    import transformers

    kind = getattr(transformers, description["config"]["architectures"][0], None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        return None
    config_class: Any = kind.config_class
    # With another implementation's name, a checkpoint could have a kernel downloaded and run.
    config = config_class.from_dict(
        copy.deepcopy(description["config"]), attn_implementation="eager"
    )
    with torch.device("meta"):
        return kind(config)


def with_original_names(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    return {key: one.contiguous() for key, one in revert_weight_conversion(model, tensors).items()}


def layer_of(key: str) -> str:
    """A layer's original format may join or split its tensors, and involves no other layer."""
    return re.sub(r"(\.\d+)\..*", r"\1", key)
