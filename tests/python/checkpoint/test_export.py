"""Weights leave tierflow as plain transformers reads them."""

from unittest import mock

import pytest
import torch
import transformers as hf

import tierflow
from models import assert_same_bits, build, loss_of, masters, mlp, tensors_in, train, weights


def trained(family, placement):
    model = tierflow.offload(build(family), dtype="bf16", **placement)
    optimizer = tierflow.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    return model.eval(), optimizer


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "t5"])
def test_every_way_out_gives_the_same_model(family, on_disk, torch_device, tmp_path, monkeypatch):
    monkeypatch.setattr("tierflow._checkpoint.export.SHARD_BYTES", 100_000)
    model, optimizer = trained(family, on_disk)
    tierflow.save(tmp_path / "saved", model, optimizer)
    model.save_pretrained(tmp_path / "stock", max_shard_size="100KB")
    tierflow.export(model, tmp_path / "live")
    tierflow.export(tmp_path / "saved", tmp_path / "stored")
    for name in ("stock", "live", "stored"):
        assert_same_bits(tensors_in(tmp_path / name), tensors_in(tmp_path / "stock"))
        plain = type(model).from_pretrained(tmp_path / name).to(torch_device)
        assert_same_bits(weights(plain), weights(model))
        assert_same_bits(loss_of(plain, 0), loss_of(model, 0))


@pytest.mark.parametrize("source", ["model", "checkpoint"])
def test_fp32_gives_the_masters(source, tmp_path):
    model, optimizer = trained("llama", {"device": "cpu"})
    tierflow.save(tmp_path / "saved", model)
    tierflow.export(model if source == "model" else tmp_path / "saved", tmp_path, dtype="fp32")
    assert_same_bits(weights(type(model).from_pretrained(tmp_path)), masters(model, optimizer))


def test_a_compiled_model_keeps_its_names(tmp_path):
    model = tierflow.offload(build("llama"), device="cpu")
    compiled = torch.compile(model, backend="eager")
    tierflow.save(tmp_path / "saved", compiled)
    tierflow.load(tmp_path / "saved", model)
    tierflow.export(compiled, tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock", True, model.state_dict())
    for name in ("ours", "stock"):
        assert_same_bits(weights(type(model).from_pretrained(tmp_path / name)), weights(model))


def test_an_export_is_whole_or_refused(tmp_path):
    model = tierflow.offload(mlp().requires_grad_(False), device="cpu")
    tierflow.save(tmp_path / "saved", model, frozen=False)
    with pytest.raises(tierflow.CheckpointError, match="without frozen weights"):
        tierflow.export(tmp_path / "saved", tmp_path / "out")
    tierflow.export(model, tmp_path / "out")
    with pytest.raises(tierflow.CheckpointError, match="exists"):
        tierflow.export(mlp(1), tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), weights(mlp()))


def with_added_adapter(model):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(r=2))
    return model


def with_peft(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2))


def quantised(model):
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    return model


def reparametrised(model):
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    return model


def with_another_head(model):
    model.lm_head = torch.nn.Linear(64, 5, bias=False)
    return model


def shortened(model):
    del model.model.layers[1]
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_added_adapter, "merge_and_unload"),
        (with_peft, "merge_and_unload"),
        (quantised, "quantised"),
        (reparametrised, "has no lm_head.parametrizations"),
        (with_another_head, r"lm_head.weight has shape \(5, 64\)"),
        (shortened, "lacks model.layers.1"),
    ],
)
def test_what_would_load_as_another_model_is_refused_first(change, cause, tmp_path):
    model = tierflow.offload(change(build("llama")), device="cpu")
    tierflow.save(tmp_path / "saved", model)
    for source in (model, tmp_path / "saved"):
        with pytest.raises(tierflow.CheckpointError, match=cause):
            tierflow.export(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_configuration_that_holds_infinity(tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1}
    config = hf.Mamba2Config(**sizes, state_size=4, num_hidden_layers=1, chunk_size=4)
    model = tierflow.offload(hf.Mamba2ForCausalLM(config).eval(), device="cpu")
    tierflow.save(tmp_path / "saved", model)
    tierflow.export(tmp_path / "saved", tmp_path / "out")
    plain = hf.Mamba2ForCausalLM.from_pretrained(tmp_path / "out")
    assert plain.config.time_step_limit[1] == float("inf")
    assert_same_bits(loss_of(plain, 0), loss_of(model, 0))


def test_a_quantiser_gets_real_tensors_from_the_model(tmp_path):
    """Its presence alone makes `save_pretrained` drop the `state_dict` that it is given."""
    model = tierflow.offload(build("llama"), device="cpu")
    model.hf_quantizer = mock.Mock(hf.quantizers.HfQuantizer)
    model.hf_quantizer.get_state_dict_and_metadata = lambda model: (None, {})
    model.save_pretrained(tmp_path)
    assert_same_bits(tensors_in(tmp_path), weights(model))
    assert "state_dict" not in vars(model)


def test_every_way_out_of_a_diffusion_model(tmp_path, monkeypatch):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    monkeypatch.setattr("tierflow._checkpoint.export.SHARD_BYTES", 100_000)
    plain = kind(num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=4).eval()
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([5])
    expected, model = plain(*inputs).sample, tierflow.offload(plain, device="cpu")
    tierflow.save(tmp_path / "saved", model)
    model.save_pretrained(tmp_path / "stock")
    tierflow.export(model, tmp_path / "live")
    tierflow.export(tmp_path / "saved", tmp_path / "stored")
    for name in ("stock", "live", "stored"):
        assert_same_bits(kind.from_pretrained(tmp_path / name)(*inputs).sample, expected)
