"""Frozen weights are read from the model's own files, until they are trained or changed."""

import os
import shutil

import pytest
import torch
import transformers as hf

import tierflow
from models import assert_same_bits, held, loss_of, train, weights
from quantised_models import load, losses_and_gradients, save_llama, with_adapters
from ranks import run_ranks

SMALL_BYTES = 128 << 10  # Tensors of under a page are copied, and each then takes one.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


@pytest.fixture
def little(settings, tmp_path):
    return settings | {"device_memory": "512KiB", "host_memory": "1MiB", "nvme": tmp_path}


def contents(folder):
    return {one.name: one.read_bytes() for one in folder.iterdir()}


def test_lora_takes_no_swap_space_and_loading_reads_only_what_ram_holds(base, little, torch_device):
    model = tierflow.offload(with_adapters(load(base, None, little)))
    tierflow.AdamW(model.parameters())
    plain = with_adapters(load(base, device=torch_device))
    assert_same_bits(losses_and_gradients(model), losses_and_gradients(plain))
    stats = tierflow.stats(model)
    assert stats.in_files_bytes > 3 << 20
    assert stats.held_bytes["disk"]["weight"] - stats.in_files_bytes < SMALL_BYTES
    assert stats.peak_bytes["disk"] < SMALL_BYTES


@pytest.mark.parametrize("kind", ["fp4", "int8", "torchao int8"])
def test_a_quantised_checkpoint_streams_from_its_files(kind, base, tmp_path):
    settings = {"device": "cpu", "host_memory": "512KiB", "nvme": tmp_path}
    load(base, kind, settings).save_pretrained(tmp_path / "packed")
    model = tierflow.offload(with_adapters(load(tmp_path / "packed", None, settings)))
    plain = with_adapters(load(base, kind))
    assert_same_bits(losses_and_gradients(model, 1), losses_and_gradients(plain, 1))
    assert tierflow.stats(model).in_files_bytes > 256 << 10


def test_training_and_writing_move_weights_to_the_swap_file(base, little, tmp_path):
    before, results = contents(base), []
    for model in (load(base, None, little), tierflow.offload(load(base), **little)):
        with torch.no_grad():
            model.model.layers[5].mlp.up_proj.weight[3:5] += 1
            model.model.layers[4].mlp.up_proj.weight.fill_(0.01)
        model.requires_grad_(False).model.layers[3].requires_grad_()
        losses = train(model, tierflow.AdamW(model.parameters()), 2)
        results.append([losses, weights(model)])
        if len(results) == 1:
            assert 1 << 20 < tierflow.stats(model).in_files_bytes < 3 << 20
            tierflow.save(tmp_path / "saved", model)
    assert_same_bits(*results)
    loaded = load(base, None, little)
    tierflow.load(tmp_path / "saved", loaded)
    assert_same_bits(weights(loaded), results[0][1])
    assert tierflow.stats(loaded).in_files_bytes == 0
    assert contents(base) == before


def test_a_file_may_be_replaced_or_removed_but_not_written(base, little, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    model = load(folder, None, little)
    wanted = loss_of(model, 0).item()
    model.save_pretrained(folder)
    assert loss_of(model, 0).item() == wanted

    model = load(folder, None, little)
    (file,) = folder.glob("*.safetensors")
    with file.open("r+b") as opened:
        opened.seek(-1000, os.SEEK_END)
        opened.write(bytes(8))
    with pytest.raises(tierflow.IoError, match=rf"{file.name} has changed"):
        loss_of(model, 0)


def test_a_file_on_a_network_mount_is_copied(base, little, monkeypatch):
    monkeypatch.setattr(tierflow._core, "is_local_file", lambda _: False)
    model = load(base, None, little)
    assert tierflow.stats(model).in_files_bytes == 0 and held(model, "disk") > 2 << 20


def test_what_the_loader_changes_in_place_is_kept(base, little):
    def change(_module, _name, parameter):
        if parameter is not None and not parameter.is_meta and parameter.shape == (256, 128):
            parameter.data[200, 7] = 5  # No version counter sees this.

    with torch.nn.modules.module.register_module_parameter_registration_hook(change):
        assert_same_bits(weights(load(base, None, little)), weights(load(base)))


def test_an_excluded_weight_does_not_follow_its_file(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    model = load(folder, None, {"device": "cpu", "nvme": tmp_path, "exclude": ["lm_head"]})
    for file in folder.glob("*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    assert_same_bits(weights(model), weights(load(base)))


def on_two_ranks(rank, base, other, folder):
    found = []
    for stage, source in ((3, base), (1, base), (3, [base, other][rank])):
        settings = {"device": "cpu", "host_memory": "2MiB", "nvme": folder, "stage": stage}
        model = tierflow.offload(with_adapters(load(source, None, settings)))
        found.append((losses_and_gradients(model, 1), tierflow.stats(model).in_files_bytes > 0))
        tierflow.close(model)
    return found


def test_ranks_read_their_shards_from_files_that_agree(base, tmp_path):
    other = hf.AutoModelForCausalLM.from_pretrained(base)
    for parameter in other.parameters():
        parameter.data *= 2
    other.save_pretrained(tmp_path / "other", max_shard_size="1MB")
    wanted = losses_and_gradients(with_adapters(load(base)), 1)
    for found in run_ranks(2, on_two_ranks, base, tmp_path / "other", tmp_path):
        assert_same_bits([one[0] for one in found], [wanted] * 3)
        assert [one[1] for one in found] == [True, True, False]
