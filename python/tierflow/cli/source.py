"""Where the model comes from. Its description is cheap to get and its weights are not."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import tierflow
from tierflow.cli import adapters, shape
from tierflow.cli.errors import CommandError, reason
from tierflow.cli.job_flags import DEFAULT_SEQ_LEN


@dataclass(frozen=True)
class Source:
    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    pretrained: bool

    def load(self, config: tierflow.Config, quantize: str | None = None) -> PreTrainedModel:
        """A checkpoint is read in its own type, so no bit of it is lost."""
        if not self.pretrained:
            with tierflow.init(config=config):
                return _random(self.config)
        kwargs: dict[str, Any] = {"dtype": "auto", "trust_remote_code": False}
        if quantize is not None:
            kwargs["dtype"] = config.dtype or self.config.dtype or torch.float32
            kwargs["quantization_config"] = adapters.quantization(quantize, kwargs["dtype"])
        with _loading(f"the weights of {self.name}"):
            model: PreTrainedModel = tierflow.from_pretrained(
                AutoModelForCausalLM, self.name, config=config, model_kwargs=kwargs
            )
        return model


def seq_len(wanted: int | None, name: str, config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not limit or limit <= 0:
        return wanted or DEFAULT_SEQ_LEN
    if wanted is not None and wanted > limit:
        raise CommandError(
            f"--seq-len {wanted} is more than the {limit} positions of {name}; lower it"
        )
    return wanted or min(DEFAULT_SEQ_LEN, int(limit))


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The model without memory behind its weights."""
    with torch.device("meta"):
        return _random(config)


def _random(config: PreTrainedConfig) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return model


def description(name: str) -> PreTrainedConfig:
    """Reads config.json, and no other file."""
    name = os.path.expanduser(name)
    _check_folder(name)
    with _loading(f"the model {name!r}"):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    _check_trainable(name, config)
    return config


def pretrained(name: str) -> Source:
    name = os.path.expanduser(name)
    config = description(name)
    with _loading(f"the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers makes up a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CommandError(f"{name} has no tokenizer files; save the model's tokenizer there too")
    return Source(name, config, tokenizer, pretrained=True)


def random_llama(parameters: int, positions: int, dtype: torch.dtype) -> Source:
    try:
        config = shape.llama_config(parameters)
    except ValueError as error:
        raise CommandError(f"{error}; raise --shape, for example to 1M") from error
    config.max_position_embeddings = max(config.max_position_embeddings, positions)
    config.dtype = dtype
    name = f"random Llama ({config.num_hidden_layers} layers of width {config.hidden_size})"
    return Source(name, config, shape.byte_tokenizer(), pretrained=False)


def _check_folder(name: str) -> None:
    if os.path.isfile(name):
        raise CommandError(f"{name} is a file; pass the model's folder as --model")
    if os.path.isdir(name):
        if not os.path.exists(Path(name, "config.json")):
            raise CommandError(
                f"{name} has no config.json; --model takes a folder written by save_pretrained"
            )
        with _loading(f"the model {name!r}"), open(Path(name, "config.json"), "rb") as file:
            start = file.read(3)
        if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise CommandError(
                f"config.json in {name} starts with a byte-order mark, which transformers "
                "cannot read; save it as UTF-8 without one"
            )
    elif name.startswith(("/", ".")):
        raise CommandError(f"there is no folder {name}; check --model")


def _check_trainable(name: str, config: PreTrainedConfig) -> None:
    # BERT and its kin have a causal class too, but as encoders they see the token to predict.
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
    if encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CommandError(
            f"{name} is a {config.model_type} model, not a causal language model; "
            "pass one such as Llama or GPT-2, or call tierflow.offload from your own loop"
        )
    if getattr(config, "quantization_config", None):
        raise CommandError(f"{name} is quantized; pass its bf16, fp16 or fp32 version as --model")


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except tierflow.Error:
        raise
    # The hub client, safetensors, tokenizers and pickle share no narrower type.
    except Exception as error:
        raise CommandError(
            f"cannot load {what}: {reason(error)}. --model takes a folder written by "
            "save_pretrained, or a name on the Hugging Face Hub (`hf auth login` for a gated one)"
        ) from error
