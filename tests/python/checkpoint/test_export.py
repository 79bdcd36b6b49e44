"""Weights leave tierflow as plain transformers reads them."""

import pytest
import torch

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
