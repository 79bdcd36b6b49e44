"""What cannot stream or be trained is refused at the start, by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tierflow
from quantised_models import load, save_llama

CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.mark.parametrize(
    ("kind", "dropped"),
    [
        ("nf4", "up_proj.weight."),
        ("nf4", "up_proj.weight.absmax"),
        ("nf4", "up_proj.weight.nested_absmax"),
        ("nf4", "up_proj.weight.quant_state"),
        ("nf4", "up_proj."),
        ("nf4 stored as bf16", "up_proj.weight."),
        ("int8", "up_proj.SCB"),
        ("torchao int8", "up_proj._weight_scale"),
    ],
)
def test_a_checkpoint_that_lacks_scales(kind, dropped, base, tmp_path):
    load(base, kind).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    with pytest.importorskip("safetensors").safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    kept = {key: one.clone() for key, one in load_file(file).items() if dropped not in key}
    save_file(kept, file, metadata)
    with pytest.raises(tierflow.CheckpointError, match=r"model\.safetensors .*0\.mlp\.up_proj"):
        load(tmp_path, None, CPU)


def test_a_checkpoint_in_another_format(tmp_path):
    config = save_llama(tmp_path, num_hidden_layers=1) / "config.json"
    changes = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(tierflow.ConfigError, match="gptq format cannot stream"):
        load(tmp_path, None, CPU)


class Foreign(nn.Module):
    __module__ = "awq.modules.linear"

    def __init__(self):
        super().__init__()
        self.qweight = nn.Buffer(torch.ones(8, 8, dtype=torch.int32))


def test_a_layer_of_another_format_stays_only_if_it_is_excluded():
    model = nn.Sequential(nn.Linear(8, 8), Foreign())
    with pytest.raises(tierflow.UsageError, match=r"1\.qweight: it is in the format of awq"):
        tierflow.offload(model, **CPU)
    assert type(model[0].weight) is nn.Parameter
    assert type(tierflow.offload(model, exclude=["1"], **CPU)[1].qweight) is torch.Tensor


def test_full_fine_tuning(base):
    model = load(base, "nf4 stored as bf16", CPU)
    with pytest.warns(UserWarning, match=r"q_proj\.weight .* stay frozen"):
        tierflow.AdamW(model.parameters())
    with pytest.raises(tierflow.UsageError, match=r"q_proj\.weight .* cannot be trained"):
        tierflow.AdamW(model.requires_grad_().parameters())

    layers = nn.Sequential(pytest.importorskip("bitsandbytes").nn.Linear8bitLt(8, 8))
    with pytest.raises(tierflow.UsageError, match=r"0\.weight: .* full fine-tuning"):
        tierflow.offload(layers, **CPU)

    with pytest.raises(tierflow.UsageError, match=r"q_proj\.weight: it is a Int8Tensor"):
        tierflow.offload(load(base, "torchao int8").requires_grad_(), **CPU)


@pytest.mark.parametrize("device_map", ["cpu", {"": "cpu"}, {"model": torch.device("cpu")}])
def test_a_device_map_that_names_our_device(device_map, base):
    assert tierflow.stats(load(base, "nf4", CPU, device_map=device_map)).device == "cpu"


@pytest.mark.parametrize("device_map", ["auto", 0, {"model": "cpu", "lm_head": "disk"}])
def test_any_other_device_map(device_map, base):
    with pytest.raises(tierflow.ConfigError, match="device_map names"):
        load(base, None, CPU, device_map=device_map)
