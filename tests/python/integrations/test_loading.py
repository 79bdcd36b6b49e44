"""`init` and `from_pretrained` give the model that a plain build or load gives."""

import json
import os

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import tierflow
from models import (
    assert_same_bits,
    assert_within_budgets,
    build,
    held,
    loss_of,
    mlp,
    train,
    weights,
)


def gradient_bytes(model):
    return sum(tier["gradient"] for tier in tierflow.stats(model).held_bytes.values())


def trained(model):
    before = weights(model)
    train(model, tierflow.AdamW(model.parameters()), steps=1)
    return before, weights(model), {name: one.cpu() for name, one in model.named_buffers()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "cnn", "mixtral", "whisper"])
def test_init_gives_a_plain_build(family, on_disk, torch_device):
    on_disk["host_memory"] = "704KiB"
    with tierflow.init(**on_disk):
        ours = build(family)
    with torch_device:
        plain = build(family)
    assert_same_bits(trained(ours), trained(tierflow.offload(plain, **on_disk)))
    assert_within_budgets(ours)
    assert gradient_bytes(ours) == gradient_bytes(plain)


def test_init_converts_and_excludes_as_offload_does(on_disk, torch_device):
    on_disk |= {"dtype": "bf16", "exclude": ["*.norm", "lm_head"]}
    with tierflow.init(**on_disk):
        ours = build("llama")
    with torch_device:
        plain = build("llama")
    assert type(ours.lm_head.weight) is nn.Parameter
    assert_same_bits(trained(ours), trained(tierflow.offload(plain, **on_disk)))


def real_bytes(module):
    return sum(p.nbytes for p in module.parameters() if type(p) is nn.Parameter)


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        values = torch.empty(50, 50)
        self.early = nn.Parameter(values)
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        self.clones = nn.TransformerEncoder(layer, 30)
        self.stack = nn.Sequential(*(nn.Linear(90, 90) for _ in range(30))).bfloat16()
        self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(200, 100))
        nn.utils.parametrizations.spectral_norm(self.clones.layers[2].linear1)
        values.normal_()
        nn.init.orthogonal_(self.clones.layers[0].linear1.weight)
        self.clones.layers[1].linear1.weight.data = torch.randn(64, 32)


def test_init_holds_little_and_follows_custom_code(on_disk, torch_device):
    with tierflow.init(**on_disk):
        ours = Custom()
        assert real_bytes(ours) < 200_000
    with torch_device:
        assert_same_bits(weights(ours), weights(Custom()))
    assert real_bytes(ours) == 0
    if on_disk["device"] == "cpu":
        assert held(ours) == sum(parameter.nbytes for parameter in ours.parameters())


def test_init_ends_cleanly_after_an_error():
    with (
        pytest.raises(tierflow.CapacityError, match="nvme="),
        tierflow.init(device="cpu", host_memory="300KiB"),
    ):
        build("llama")
    with tierflow.init(device="cpu"), pytest.raises(tierflow.UsageError, match="not ended"):
        tierflow.init(device="cpu").__enter__()
    assert real_bytes(build("llama")) > 0


@pytest.mark.parametrize("shard", ["100KB", "1GB"])
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "whisper"])
def test_from_pretrained_gives_a_plain_load(family, shard, on_disk, tmp_path):
    saved = build(family)
    saved.save_pretrained(tmp_path, max_shard_size=shard)
    on_disk["dtype"] = "bf16"
    ours = tierflow.from_pretrained(type(saved), tmp_path, **on_disk)
    plain = tierflow.offload(type(saved).from_pretrained(tmp_path), **on_disk)
    assert_same_bits(trained(ours), trained(plain))
    assert_within_budgets(ours)
    assert gradient_bytes(ours) == gradient_bytes(plain)


def test_from_pretrained_streams_and_passes_arguments_on(tmp_path):
    build("llama").save_pretrained(tmp_path)
    kwargs, most = {"num_labels": 3, "dtype": torch.bfloat16}, []
    real = []

    def watch(_module, _name, parameter):
        real.append(parameter)
        most.append(sum(p.nbytes for p in real if type(p) is nn.Parameter and not p.is_meta))

    cls = hf.AutoModelForSequenceClassification
    torch.manual_seed(0)
    with nn.modules.module.register_module_parameter_registration_hook(watch):
        ours = tierflow.from_pretrained(
            cls, tmp_path, model_kwargs=kwargs, device="cpu", host_memory="320KiB", nvme=tmp_path
        )
    torch.manual_seed(0)
    assert_same_bits(weights(ours), weights(cls.from_pretrained(tmp_path, **kwargs)))
    assert max(most) < 120_000
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ


def test_a_loaded_model_joins_a_budget_and_resizes_its_embeddings(tmp_path):
    build("gpt2").save_pretrained(tmp_path)
    student, results = tierflow.offload(mlp(), device="cpu"), []
    cls = hf.GPT2LMHeadModel
    for model in (tierflow.from_pretrained(cls, tmp_path, share=student), build("gpt2").eval()):
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
        results.append([weights(model), loss_of(model, 0)])
    assert_same_bits(*results)


def test_a_model_that_cannot_fit_is_refused_with_its_whole_size(tmp_path):
    build("llama").save_pretrained(tmp_path)
    with pytest.raises(tierflow.CapacityError, match=r"6\d\d\.0 KiB of weights.*nvme= with up to"):
        tierflow.from_pretrained(hf.LlamaForCausalLM, tmp_path, device="cpu", host_memory="300KiB")


def truncate(folder, file):
    os.truncate(file, file.stat().st_size - 100)
    return rf"{file.name} is truncated: its last 100 bytes .* from lm_head\.weight on"


def widen(folder, file):
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": 99}
    (folder / "config.json").write_text(json.dumps(config))
    return r"\.safetensors: lm_head.weight has shape \(97, 64\).*\(99, 64\)"


def drop_a_tensor(folder, file):
    tensors = load_file(file)
    name = tensors.popitem()[0]
    save_file({key: value.clone() for key, value in tensors.items()}, file)
    return f"{file.name} lacks {name}"


def replace_with_pointer(folder, file):
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    return f"{file.name} is not a safetensors file"


@pytest.mark.parametrize("damage", [truncate, widen, drop_a_tensor, replace_with_pointer])
def test_a_damaged_checkpoint_names_the_file_and_the_tensor(damage, tmp_path):
    build("llama").save_pretrained(tmp_path, max_shard_size="300KB")
    cause = damage(tmp_path, max(tmp_path.glob("*.safetensors")))
    with pytest.raises(tierflow.CheckpointError, match=cause):
        tierflow.from_pretrained(hf.AutoModelForCausalLM, tmp_path, device="cpu")


class Declaring(hf.LlamaForCausalLM):
    _keep_in_fp32_modules = ("lm_head",)
    _keep_in_fp32_modules_strict = ("layers.*.input_layernorm",)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_keeps_in_fp32_what_transformers_does(dtype, tmp_path):
    def types(model):
        return {name: one.dtype for name, one in model.named_parameters()}

    build("llama").save_pretrained(tmp_path)
    expected = types(Declaring.from_pretrained(tmp_path, dtype=dtype))
    assert set(expected.values()) == {dtype, torch.float32}
    settings = {"dtype": dtype, "device": "cpu", "host_memory": "2MiB"}
    assert types(tierflow.from_pretrained(Declaring, tmp_path, **settings)) == expected
    assert types(tierflow.offload(Declaring.from_pretrained(tmp_path), **settings)) == expected


def test_a_peft_model_with_a_trained_head_is_built_into_the_tiers(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted():
        return peft.get_peft_model(
            build("llama"), peft.LoraConfig(r=4, modules_to_save=["lm_head"])
        )

    with tierflow.init(device="cpu", host_memory="1MiB", nvme=tmp_path):
        ours = adapted()
    assert_same_bits(weights(ours), weights(adapted()))
    assert real_bytes(ours) == 0
