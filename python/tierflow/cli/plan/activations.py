"""The memory that PyTorch takes beside tierflow's budgets while one batch is trained.

It follows what autograd keeps of a Llama-like layer in transformers, with flash attention and the
loss of `tierflow train`. The peak is at one of three moments of the backward pass: in the loss, in
the last layer, or when the embedding gets its gradient.
"""

import argparse
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

import tierflow
from tierflow.cli import adapters
from tierflow.cli.plan.model import layer_of

LEAST_TILE_ROWS = 1024


def tile_rows(width: int) -> int:
    """The logits that the loss makes at a time for each token: less than a layer keeps of it."""
    return max(LEAST_TILE_ROWS, width)


@dataclass(frozen=True)
class Activations:
    peak_bytes: int
    kept_bytes: int  # From the forward pass to the backward. `activation_memory` can take these.
    logits_bytes: int
    waiting_bytes: int  # What a micro-batch holds beside those while it waits for its turn.


def estimate(
    model: PreTrainedModel,
    job: argparse.Namespace,
    config: tierflow.Config,
    tokens: int,
    has_disk: bool,
) -> Activations:
    text = model.config.get_text_config()
    size = (config.dtype or model.dtype).itemsize
    embedding: Any = model.get_input_embeddings().weight
    vocabulary, width = embedding.shape[0], _first(text, "hidden_size") or embedding.shape[1]
    layer = _Layer(model, job, size, width)
    layers = _first(text, "num_hidden_layers") or 1

    of_layer = tokens * layer.kept + layer.copied_bytes
    kept = layers * (tokens * size * width if job.recompute else of_layer)
    stays = kept
    if config.activation_memory:
        stays = 0 if has_disk else max(0, kept - int(config.activation_memory))
    whole_layer = job.recompute or stays < kept
    mask = 0 if job.no_packing and not layer.is_eager else tokens * job.seq_len
    gradient = 0 if job.lora else embedding.numel() * size
    is_tied = getattr(text, "tie_word_embeddings", False)

    # A tile is still there while the next is made.
    rows = tile_rows(width)
    logits = tokens * (rows * (2 * size + 8) if vocabulary > rows else vocabulary * 8)
    in_loss = logits + tokens * width * (8 + 3 * size) + gradient
    in_layer = of_layer * whole_layer + tokens * layer.passing + layer.weight_bytes
    in_layer += gradient * is_tied  # The head's waits for the embedding's.
    in_embedding = gradient * (3 if is_tied else 1) + tokens * width * size
    peak = max(stays + mask * job.recompute + max(in_loss, in_layer), in_embedding)
    # A layer's input and its gradient, the embeddings, the positions' two tables, and the mask.
    waiting = tokens * size * (3 * width + 2 * layer.head_size) + mask
    return Activations(int(peak), int(kept), int(logits), int(waiting))


class _Layer:
    """`kept` and `passing`, which its backward pass adds, are bytes for each token."""

    def __init__(self, model: PreTrainedModel, job: argparse.Namespace, size: int, width: int):
        text = model.config.get_text_config()
        numbered = [(layer_of(f"{name}."), one) for name, one in model.named_modules()]
        last = max(number for number, _ in numbered)
        modules = [one for number, one in numbered if number == last]
        own = [one for module in modules for one in module.parameters(recurse=False)]
        # A frozen product without an adapter does not keep its input.
        targets = " ".join(job.lora_targets or ["gate down"])
        keeps_mlp_input = any(name in targets for name in ("gate", "up", "fc"))
        keeps_product = "down" in targets

        heads = _first(text, "num_attention_heads") or 1
        self.head_size = head_size = _first(text, "head_dim") or width // heads
        queries = heads * head_size
        self.is_eager = model.config._attn_implementation == "eager" and heads > 1
        # Only flash attention without a mask shares keys and values among heads.
        shares = job.no_packing and not self.is_eager
        keys = (_first(text, "num_key_value_heads") or heads) * head_size if shares else queries
        scores = heads * job.seq_len * self.is_eager
        attention = size * (width + 2 * queries + 2 * keys) + 4 * heads
        attention += scores * (4 + 2 * size) if self.is_eager else size * job.seq_len * (not shares)

        inner = _first(text, "intermediate_size", "n_inner", "ffn_dim") or 4 * width
        routed = 0
        if active := _first(text, "num_experts_per_tok"):
            each = _first(text, "moe_intermediate_size") or inner
            shared = each * (_first(text, "n_shared_experts") or 0)
            inner = active * each + (_first(text, "shared_expert_intermediate_size") or shared)
            routed = active * width * 2 * size
        mlp = size * (inner * (3 + keeps_product) + width * keeps_mlp_input) + routed

        norms = 0
        for module in modules:
            if "norm" in (kind := type(module).__name__.lower()):
                weight = getattr(module, "weight", None)
                # Queries and keys may have one each, which serves all their heads.
                count = (
                    width if weight is None or weight.numel() >= width else (queries + keys) // 2
                )
                norms += count * (size if kind == "layernorm" else 4 + size * (not job.lora))

        inputs = [one.in_features for one in modules if hasattr(one, "lora_A")]
        dropout = (size + 1) * sum(inputs) * bool(getattr(job, "lora_dropout", None))
        self.kept = attention + mlp + norms + size * (job.lora or 0) * len(inputs) + dropout
        self.passing = max(size * (2 * inner + 2 * width) + routed, 8 * scores)
        # A gradient on its way out, or a weight while it is dequantised.
        linear = [one.weight.numel() for one in modules if adapters.is_linear(one)]
        passing = [one.numel() for one in own if one.requires_grad] + linear * bool(job.quantize)
        self.weight_bytes = size * max(passing, default=0)
        # peft adds the adapter of fused experts to a copy of their weights, which autograd keeps.
        merged = [one.get_param() for one in modules if hasattr(one, "get_param")]
        self.copied_bytes = size * sum(one.numel() for one in merged)
        self.weight_bytes += self.copied_bytes


def _first(config: Any, *names: str) -> int:
    """The first of these settings that is there, or 0. One for each layer counts as the largest."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value := max(value) if isinstance(value, list) else value, int) and value > 0:
            return value
    return 0
