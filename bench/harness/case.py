"""What is trained, and by whom."""

from dataclasses import dataclass, field
from typing import Any

import torch

MIB = 2**20
GIB = 2**30
CLIP_NORM = 1.0
TENSOR_SHAPE = (2048, 2048)  # For the benchmarks that need no model.
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


@dataclass(frozen=True)
class Shape:
    """A Llama's sizes, under transformers' names."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @staticmethod
    def of(parameters: float) -> "Shape":
        """That of `tierflow train --shape`."""
        from tierflow.cli.shape import llama_config

        config = llama_config(int(parameters))
        return Shape(*(getattr(config, name) for name in Shape.__annotations__))

    @property
    def parameters(self) -> int:
        width = self.hidden_size
        keys = width // self.num_attention_heads * self.num_key_value_heads
        layer = 2 * width + 2 * keys + 3 * self.intermediate_size + 2
        return width * (self.num_hidden_layers * layer + 2 * self.vocab_size + 1)


@dataclass(frozen=True)
class Case:
    shape: Shape
    trainer: str = "Tierflow"  # The name of a subclass of `trainers.Compute`.
    settings: dict[str, Any] = field(default_factory=dict)  # The trainer's own.
    sequences: int = 1
    tokens: int = 256  # In a sequence.
    micro_batches: int = 1
    dtype: torch.dtype = torch.bfloat16
    adamw: dict[str, Any] = field(default_factory=ADAMW.copy)
    recompute: bool = False
    attention: str | None = None
    update_alone: bool = False  # Waits for each update, and times that and not the step.

    def model(self) -> Any:
        """On the default device. Each call gives the same weights."""
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig.from_dict({**vars(self.shape), "use_cache": False})
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            config, dtype=self.dtype, attn_implementation=self.attention
        )
        if self.recompute:
            model.gradient_checkpointing_enable()
        return model.train()
