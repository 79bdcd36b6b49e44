import numpy as np
import pytest
import torch
from transformers import LlamaForCausalLM

from tierflow.cli import shape, values


def count(config):
    hidden = config.hidden_size
    layer = hidden * (4 * hidden + 3 * config.intermediate_size + 2)
    return config.num_hidden_layers * layer + (2 * config.vocab_size + 1) * hidden


def built(parameters):
    with torch.device("meta"):
        return LlamaForCausalLM(shape.llama_config(parameters))


@pytest.mark.parametrize(
    ("size", "parameters"),
    [("7B", 6_738_415_616), ("13b", 13_015_864_320), ("70e9", 68_976_648_192)],
)
def test_llama_2_sizes_give_llama_2(size, parameters):
    assert built(values.parameter_count(size)).num_parameters() == parameters


def test_other_sizes_are_met_within_two_percent():
    model = built(values.parameter_count("478M"))
    assert model.num_parameters() == count(model.config) == pytest.approx(478e6, rel=0.02)
    for size in np.geomspace(shape.SMALLEST, 400e9, 300).round():
        config = shape.llama_config(int(size))
        assert count(config) == pytest.approx(size, rel=0.02)
        assert config.hidden_size < config.intermediate_size < 5 * config.hidden_size


def test_the_tokenizer_has_one_token_a_byte():
    tokenizer, text = shape.byte_tokenizer(), "naïve 🙂\n\t x"
    ids = tokenizer.encode(text)
    assert len(ids) == len(text.encode())
    assert tokenizer.decode(ids) == text
    assert tokenizer.eos_token_id == shape.llama_config(10**6).eos_token_id
