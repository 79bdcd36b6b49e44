"""What saving needs to know of transformers and diffusers. Each is imported for its own models."""

import copy
import json
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from tierflow._checkpoint.entries import State
from tierflow._checkpoint.scratch import Tensors
from tierflow._torch import uncompiled_name

Module = torch.nn.Module


def base_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_peft_model(model: Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, (peft.PeftModel, peft.PeftMixedModel))


def describe(model: Any, tensors: State) -> dict[str, Any]:
    """The keys of a checkpoint's description with all that an export needs besides the tensors."""
    description: dict[str, Any] = {"transformers": None}
    diffusers = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())
    if isinstance(model, base_class() or ()):
        description["transformers"] = _describe_transformer(model, tensors)
    elif isinstance(model, diffusers) and hasattr(model, "to_json_string"):
        description["diffusers"] = {"config": json.loads(model.to_json_string())}
    elif not is_peft_model(model):
        return description
    if any(type(one).__module__.startswith("peft.") for one in model.modules()) or is_peft_model(
        model
    ):
        description["adapters"] = True
    return description


def _describe_transformer(model: Any, tensors: State) -> dict[str, Any]:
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


@dataclass
class Format:
    """The folder that a model's library loads. `kind` is the model's class, if it is at hand."""

    description: dict[str, Any]
    kind: Any = None

    def __post_init__(self) -> None:
        self.is_transformer = bool(self.description["transformers"])
        self._own = self.description["transformers"] or self.description.get("diffusers") or {}
        is_diffusion = "diffusers" in self.description
        self.stem = "diffusion_pytorch_model" if is_diffusion else "model"
        self.skipped = set(self._own.get("skipped", ()))

    def refusal(self) -> str | None:
        """Why the folder would not load as this model, as far as the description tells."""
        if self.description.get("adapters"):
            return (
                "it has PEFT adapters; export the model with merge=True, or what "
                "merge_and_unload() returns, or write the adapters with save_pretrained"
            )
        if self._own.get("config", {}).get("quantization_config"):
            return "it is quantised; export the model with merge=True, or use save_pretrained"
        return None

    def forget_quantiser_and_lost_ties(self, model: Module) -> None:
        """For a merge. An adapter on one of two tied weights parts them."""
        config = self._own.get("config", {})
        for one in (config, *(value for value in config.values() if isinstance(value, dict))):
            for key in ("quantization_config", "_is_quantized", "_pre_quantization_dtype"):
                one.pop(key, None)
            is_untied = not self.skipped >= set(getattr(model, "all_tied_weights_keys", ()))
            if is_untied and (one is config or "tie_word_embeddings" in one):
                one["tie_word_embeddings"] = False

    def configurations(self, dtype: torch.dtype) -> dict[str, Any]:
        files = {
            "generation_config.json": self._own.get("generation_config"),
            "config.json": self._own.get("config"),
        }
        if self.is_transformer:
            files["config.json"] = self._own["config"] | {
                "dtype": str(dtype).removeprefix("torch.")
            }
        return {name: content for name, content in files.items() if content}

    def skeleton(self) -> Module | None:
        """What the library builds from the configuration. None if that alone does not say."""
        if not self._own:
            return None
        config = copy.deepcopy(self._own["config"])
        kind = self.kind or self._librarys_class(config)
        if kind is None:
            return None
        try:
            with torch.device("meta"), torch.random.fork_rng([]), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if not self.is_transformer:
                    return kind.from_config(config)  # type: ignore[no-any-return]
                config = json.loads(json.dumps(config), object_hook=_special_float)
                # With another implementation's name, a checkpoint could have a kernel downloaded.
                return kind(kind.config_class.from_dict(config, attn_implementation="eager"))  # type: ignore[no-any-return]
        except Exception:
            if self.kind is None:
                raise
            return None  # A class of the user's may need further arguments.

    def _librarys_class(self, config: dict[str, Any]) -> Any:
        if self.is_transformer:
            import transformers

            kind = getattr(transformers, config["architectures"][0], None)
            base: type = transformers.PreTrainedModel
        else:
            import diffusers

            kind, base = getattr(diffusers, config["_class_name"], None), diffusers.ModelMixin
        return kind if isinstance(kind, type) and issubclass(kind, base) else None


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN in this form, and reads it only from a file."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def difference(layouts: Tensors, skeleton: Module) -> str | None:
    """A loader would drop a tensor that its model lacks, and make up one that the files lack."""
    own = {uncompiled_name(key): one for key, one in layouts.items()}
    built = dict(skeleton.named_parameters(remove_duplicate=False))
    known = skeleton.state_dict().keys()
    dropped = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
    # A pooler is left out by an argument of the constructor, and no other output depends on it.
    optional = [*(getattr(skeleton, "_keys_to_ignore_on_load_missing", None) or ()), r"\bpooler\."]
    for key, one in own.items():
        if key in built and built[key].shape != one.shape:
            shapes = f"{tuple(one.shape)}, and its configuration gives {tuple(built[key].shape)}"
            return f"{key} has shape {shapes}"
        if key not in known and not any(re.search(pattern, key) for pattern in dropped):
            return f"a model built from its configuration has no {key}"
    for key in built:
        if key not in own and not any(re.search(pattern, key) for pattern in optional):
            return f"it lacks {key}, which a model built from its configuration has"
    return None


def with_original_names(model: Any, tensors: Tensors) -> Tensors:
    from transformers.core_model_loading import revert_weight_conversion

    return {key: one.contiguous() for key, one in revert_weight_conversion(model, tensors).items()}


def layer_of(key: str) -> str:
    """A layer's original format may join or split its tensors, and involves no other layer."""
    return re.sub(r"(\.\d+)\..*", r"\1", key)
