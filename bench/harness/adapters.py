"""LoRA of rank 8 on q and v, over a base in NF4 or in bf16."""

import importlib
import json
from pathlib import Path
from typing import Any

import torch

from harness.case import Case
from harness.trainers import Compute, Tierflow

_POOL_ELEMENTS = 1_000_003


def write_base(case: Case, folder: Path) -> None:
    """A bf16 checkpoint with a file for each layer. Its values repeat, which makes it quick."""
    from safetensors.torch import save_file

    with torch.device("meta"):
        model = case.model()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    generator = torch.Generator().manual_seed(0)
    shards: dict[str, dict[str, torch.Tensor]] = {}
    for key, one in model.state_dict().items():
        layer = key.split(".")[2] if ".layers." in key else key.partition(".")[0]
        shards.setdefault(f"model-{layer}.safetensors", {})[key] = one

    def values(layout: torch.Tensor) -> torch.Tensor:
        if layout.dim() == 1:
            return torch.ones_like(layout, device="cpu")
        pool = (torch.randn(_POOL_ELEMENTS, generator=generator) / 50).to(layout.dtype)
        repeated = pool.repeat(layout.numel() // _POOL_ELEMENTS + 1)
        return repeated[: layout.numel()].view(layout.shape)

    for name, shard in shards.items():
        save_file({key: values(one) for key, one in shard.items()}, folder / name, {"format": "pt"})
    holders = {key: name for name, shard in shards.items() for key in shard}
    index = json.dumps({"metadata": {}, "weight_map": holders})
    (folder / "model.safetensors.index.json").write_text(index)


def with_lora(model: Any, case: Case, **options: Any) -> Any:
    import peft

    if case.recompute:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(model, config).train()


def generated_in_nf4(case: Case, device: torch.device) -> Any:
    """No more than one weight ever exists in 16 bits."""
    layers: Any = importlib.import_module("bitsandbytes.nn")
    with torch.device("meta"):
        model = case.model()
    for name, module in list(model.named_modules()):
        if not isinstance(layout := getattr(module, "weight", None), torch.Tensor):
            continue
        values = torch.empty_like(layout, device=device)
        values.fill_(1) if layout.dim() == 1 else values.normal_(std=0.02)
        if not name.endswith("_proj"):
            module.weight = torch.nn.Parameter(values)
            continue
        sizes = module.in_features, module.out_features
        layer = layers.Linear4bit(*sizes, False, case.dtype, quant_type="nf4", device="meta")
        layer.weight = layers.Params4bit(values, quant_type="nf4", module=layer).to(device)
        model.set_submodule(name, layer)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    model.is_loaded_in_4bit = True
    return model


class Nf4Compute(Compute):
    def build(self) -> Any:
        return with_lora(generated_in_nf4(self.case, self.device), self.case)


class Lora(Tierflow):
    """With the settings `base`, a folder, and `quantization_config`. Else on a generated base."""

    def build(self) -> Any:
        from transformers import AutoModelForCausalLM

        settings = dict(self.settings)
        if "base" in settings:
            options = {"quantization_config": settings.pop("quantization_config", None)}
            base = self.library.from_pretrained(
                AutoModelForCausalLM, settings.pop("base"), model_kwargs=options, **settings
            )
        else:
            with self.library.init(**settings):
                base = generated_in_nf4(self.case, self.device)
        return self.library.offload(with_lora(base, self.case))

    def passes(self) -> torch.Tensor:
        count = self.case.micro_batches
        losses = self.library.accumulate(self.model, range(count), lambda _: self.loss() / count)
        return torch.stack(list(losses)).sum()
