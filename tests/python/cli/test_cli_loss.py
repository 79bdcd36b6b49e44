"""The tiled loss on packed examples, against each model's own on one example at a time."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers as hf

import tierflow
from tierflow.cli.plan import activations
from tierflow.cli.train.data.batches import Batch
from tierflow.cli.train.loss import Loss

SIZES = {"vocab_size": 75, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
PIECES = [np.array(one, np.int32) for one in ([~3, ~9, 74, 0, 31], [5, 6, 32], [~8, 7, ~2, 1])]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(activations, "LEAST_TILE_ROWS", 32)


def twins(config):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(hf.AutoModelForCausalLM.from_config(config))
    return models


def own_loss(model, batch, **more):
    return model(input_ids=batch.ids, labels=batch.labels, use_cache=False, **more).loss


def assert_same(ours, expected, model, plain):
    ours.backward()
    expected.backward()
    torch.testing.assert_close(ours.cpu(), expected)
    for one, other in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(one.grad.clone().cpu(), other.grad, rtol=1e-4, atol=2e-5)


def one_by_one(plain):
    singles = [Batch.of([[piece]]) for piece in PIECES]
    return sum(own_loss(plain, one) * one.targets for one in singles) / 7


@pytest.mark.parametrize(
    "config",
    [
        hf.Gemma2Config(**SIZES, head_dim=8, final_logit_softcapping=1.5),
        hf.CohereConfig(**SIZES, logit_scale=0.3),
        hf.GraniteConfig(**SIZES, logits_scaling=4.0),
        hf.PhiConfig(**SIZES),
    ],
    ids=lambda config: config.model_type,
)
def test_packed_examples_give_the_loss_of_each_alone(config):
    model, plain = twins(config)
    with closing(Loss(tierflow.offload(model, device="cpu"))) as loss:
        assert (loss.is_tiled, loss.separates_examples) == (True, True)
        assert_same(loss(Batch.of([PIECES[:2], PIECES[2:]])), one_by_one(plain), model, plain)
    assert model(torch.tensor([[1]])).logits.shape == (1, 1, 75)
    tierflow.close(model)


def test_the_head_streams(device):
    model, plain = twins(hf.LlamaConfig(**SIZES | {"vocab_size": 2000}, tie_word_embeddings=True))
    tierflow.offload(model, device=device, device_memory="256KiB")
    with closing(Loss(model)) as loss:
        assert_same(loss(Batch.of([PIECES])), one_by_one(plain), model, plain)
    tierflow.close(model)


@pytest.mark.parametrize("packed", [True, False])
def test_a_routers_loss_is_kept_and_does_not_count_padding(packed):
    routing = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_local_experts": 4}
    model, plain = twins(hf.MixtralConfig(**SIZES, **routing))
    rows = [PIECES[:2], PIECES[2:]] if packed else [[piece] for piece in PIECES]
    flat = Batch.of([PIECES])
    with closing(Loss(tierflow.offload(model, device="cpu"))) as loss:
        assert loss.is_tiled
        expected = own_loss(plain, flat, position_ids=flat.positions)
        assert plain(flat.ids).aux_loss > 0.5
        assert_same(loss(Batch.of(rows)), expected, model, plain)
    tierflow.close(model)


def test_a_model_with_a_loss_of_its_own_keeps_it():
    model, plain = twins(hf.LlamaConfig(**SIZES))
    for one in (model, plain):
        usual = one.loss_function
        one.loss_function = lambda usual=usual, **given: usual(**given) * 1.01
    with closing(Loss(model)) as loss:
        assert not loss.is_tiled
        assert_same(loss(Batch.of([PIECES[:2], PIECES[2:]])), one_by_one(plain), model, plain)


@pytest.mark.parametrize(
    "config",
    [
        hf.MambaConfig(vocab_size=75, hidden_size=16, num_hidden_layers=1),
        hf.Lfm2Config(**SIZES, layer_types=["conv", "full_attention"]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_would_mix_packed_examples_is_found_out(config):
    with closing(Loss(hf.AutoModelForCausalLM.from_config(config))) as loss:
        assert not loss.separates_examples
