"""Each format streams, and gives the losses and gradients of its library's own run."""

import copy
import functools
import types

import pytest
import torch
import transformers as hf
from torch import nn

import tierflow
from models import assert_same_bits, assert_within_budgets, build, held, loss_of, train, weights
from quantised_models import (
    BUDGETS,
    FORMATS,
    load,
    losses_and_gradients,
    real_bytes,
    save_llama,
    with_adapters,
)
from ranks import run_ranks


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"))


@functools.cache
def expected(base, kind, device):
    return losses_and_gradients(with_adapters(load(base, kind, device=device)))


def assert_streamed(model):
    """Most packed bytes came through the window, for forward and again for backward."""
    stats = tierflow.stats(model)
    route = "disk_read" if stats.device == "cpu" else "upload"
    assert stats.moved_bytes[route]["weight"] > 1 << 20
    assert real_bytes(model) == 0
    assert_within_budgets(model)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_gives_the_librarys_own_bits(kind, recompute, base, device, torch_device, tmp_path):
    settings = BUDGETS | {"device": device, "nvme": tmp_path, "host_memory": "768KiB"}
    model = tierflow.offload(with_adapters(load(base, kind, settings), recompute))
    assert_same_bits(losses_and_gradients(model), expected(base, kind, torch_device))
    assert_streamed(model)


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8"])
def test_gives_them_under_autocast_too(kind, base, settings, torch_device):
    found = []
    for model in load(base, kind, settings), load(base, kind, device=torch_device):
        model = with_adapters(model, recompute=True)
        model.forward = torch.autocast(torch_device.type, torch.bfloat16)(model.forward)
        found.append(losses_and_gradients(model, 1))
    assert_same_bits(*found)


@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao int8"])
def test_a_model_that_its_library_loaded_is_offloaded_copied_and_given_back(kind, base, tmp_path):
    model = with_adapters(load(base, kind))
    count = model.get_nb_trainable_parameters()
    loss_of(model, 0)  # An 8-bit layer moves its scales in its first call.
    tierflow.offload(model, device="sim", blocks=[], nvme=tmp_path, **BUDGETS).to("cpu")
    assert model.get_nb_trainable_parameters() == count
    wanted = expected(base, kind, torch.device("cpu"))
    assert_same_bits(losses_and_gradients(model), wanted)
    assert_streamed(model)
    assert_same_bits(losses_and_gradients(copy.deepcopy(model), 1), wanted[:1])
    assert_same_bits(losses_and_gradients(tierflow.unwrap(model), 1), wanted[:1])
    assert real_bytes(model) > 400 << 10


def test_an_optimizer_with_entries_for_frozen_weights_loads_its_state(base):
    model = tierflow.offload(with_adapters(load(base, "nf4", {"device": "cpu"})))
    first, second = (torch.optim.Adagrad(model.parameters()) for _ in range(2))
    train(model, first, steps=1)
    second.load_state_dict(first.state_dict())
    adapter = next(one for name, one in model.named_parameters() if "lora_B" in name)
    assert first.state[adapter]["sum"].any()
    assert_same_bits(second.state[adapter]["sum"].clone(), first.state[adapter]["sum"].clone())


def on_two_ranks(rank, base, folder):
    found = {}
    for index, kind in enumerate(FORMATS):
        settings = {"device": "cpu", "host_memory": "2MiB", "nvme": folder, "stage": 3 - index // 5}
        model = tierflow.offload(with_adapters(load(base, kind, settings), index % 2 == 0))
        found[kind] = losses_and_gradients(model, 1), held(model), real_bytes(model)
        tierflow.close(model)
    return found


def test_two_ranks_shard_each_format(base, tmp_path):
    wanted = {kind: expected(base, kind, torch.device("cpu"))[:1] for kind in FORMATS}
    for found in run_ranks(2, on_two_ranks, base, tmp_path):
        assert_same_bits({kind: one[0] for kind, one in found.items()}, wanted)
        assert found["nf4"][1] < 400 << 10
        assert {one[2] for one in found.values()} == {0}


class Adapted(nn.Module):
    """Frozen layers, each after a small trained one."""

    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        pairs = (nn.Sequential(nn.LayerNorm(256), make(), nn.Tanh()) for _ in range(8))
        self.layers = nn.Sequential(*pairs)

    def run(self):
        torch.manual_seed(1)
        loss = self.layers(torch.randn(4, 256)).square().sum()
        loss.backward()
        return [loss.item(), [one.grad.clone() for one in self.parameters() if one.requires_grad]]


def torchao_nf4():
    module = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
    layer = nn.Linear(256, 256)
    layer.weight = nn.Parameter(module.to_nf4(layer.weight.detach()), requires_grad=False)
    return layer


def bnb_before_it_is_moved(name, **options):
    return getattr(pytest.importorskip("bitsandbytes").nn, name)(256, 256, **options)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Parameter(torch.randn(2, 256, 256) / 16)
        pytest.importorskip("bitsandbytes.nn.parametrize").replace_parameter_4bit(
            self, "fused", compress_statistics=True
        )

    def forward(self, inputs):
        return (inputs @ self.fused).sum(0)


class OwnFormat(nn.Module):
    def __init__(self, dtype, holder):
        super().__init__()
        self.weight = holder(torch.randint(-7, 8, (256, 256)).to(dtype))
        self.scales = holder(torch.rand(256, 1) / 64)

    def forward(self, inputs):
        assert self.weight.data_ptr() and self.scales.data_ptr()
        return inputs @ (self.weight.float() * self.scales).to(inputs.dtype)


frozen = functools.partial(nn.Parameter, requires_grad=False)
LAYERS = {
    "torchao nf4": torchao_nf4,
    "Linear4bit": lambda: bnb_before_it_is_moved("Linear4bit", quant_type="nf4"),
    "Linear8bitLt": lambda: bnb_before_it_is_moved("Linear8bitLt", has_fp16_weights=False),
    "fused experts": Experts,
    "int8 parameters": lambda: OwnFormat(torch.int8, frozen),
    "fp8 parameters": lambda: OwnFormat(torch.float8_e4m3fn, frozen),
    "int16 buffers": lambda: OwnFormat(torch.int16, nn.Buffer),
}


@pytest.mark.parametrize("is_built_inside", [False, True])
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_outside_transformers(kind, is_built_inside, tmp_path):
    settings = {"device": "sim", "nvme": tmp_path, **BUDGETS}
    if is_built_inside:
        with tierflow.init(**settings):
            model = Adapted(LAYERS[kind])
    else:
        model = tierflow.offload(Adapted(LAYERS[kind]), **settings)
    plain = Adapted(LAYERS[kind]).to("cpu")
    assert_same_bits(model.run(), plain.run())
    assert real_bytes(model) <= 8 * 1024  # The biases.
    assert held(model) >= real_bytes(plain) - 8 * 1024
    assert_within_budgets(model)


def test_dtype_leaves_quantised_layers_and_exclude_keeps_them_real():
    plain = Adapted(LAYERS["Linear4bit"]).to("cpu")
    with tierflow.init(device="cpu", dtype="bf16", exclude=["layers.0"], host_memory="2MiB"):
        model = Adapted(lambda: LAYERS["Linear4bit"]().to("cpu"))
    assert real_bytes(model.layers[0]) == real_bytes(plain.layers[0])
    assert model.layers[1][0].weight.dtype == torch.bfloat16
    assert_same_bits(model.layers[1][1].state_dict(), plain.layers[1][1].state_dict())


@pytest.mark.parametrize("is_built_inside", [False, True])
@pytest.mark.parametrize("kind", ["int8 parameters", "fp8 parameters", "int16 buffers"])
def test_scales_keep_their_type_while_the_rest_trains_in_another(kind, is_built_inside):
    settings = {"device": "sim", "device_memory": "512KiB", "dtype": "bf16"}
    if is_built_inside:
        with tierflow.init(host_memory="4MiB", **settings):
            model = Adapted(LAYERS[kind])
    else:
        model = tierflow.offload(Adapted(LAYERS[kind]), **settings)
    norm, layer, _ = model.layers[0]
    assert_same_bits(layer.state_dict(), Adapted(LAYERS[kind]).layers[0][1].state_dict())
    optimizer, before = tierflow.AdamW(model.parameters(), lr=0.1), norm.weight.clone()
    model.layers(torch.randn(4, 256, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert not torch.equal(norm.weight, before)


def test_a_checkpoint_leaves_out_what_only_a_quantiser_can_restore(tmp_path):
    make = LAYERS["Linear4bit"]
    saved, loaded = (tierflow.offload(Adapted(make), device="cpu") for _ in range(2))
    with torch.no_grad():
        for one in (saved.layers[0][0].weight, saved.layers[0][1].bias):
            one += 1
    with pytest.raises(
        tierflow.UsageError, match=r"cannot save layers\.0\.1\.weight.*frozen=False"
    ):
        tierflow.save(tmp_path, saved)
    tierflow.save(tmp_path, saved, frozen=False)
    tierflow.load(tmp_path, loaded)
    assert_same_bits(weights(loaded), weights(saved))


@pytest.mark.parametrize("kind", ["fp8 parameters", "int16 buffers"])
def test_a_checkpoint_streams_plain_packed_tensors(kind, tmp_path):
    settings = {"device": "cpu", "host_memory": "544KiB", "nvme": tmp_path}
    saved, loaded = (tierflow.offload(Adapted(LAYERS[kind]), **settings) for _ in range(2))
    loaded.layers[7][1].weight.zero_()
    tierflow.save(tmp_path / "all", saved)
    tierflow.load(tmp_path / "all", loaded)
    assert_same_bits(loaded.run(), saved.run())
    tierflow.save(tmp_path / "trained", saved, frozen=False)
    assert sum(one.stat().st_size for one in (tmp_path / "trained").iterdir()) < 64 << 10


def test_large_buffers_join_a_budget_that_they_would_pass():
    def make():
        model = nn.Linear(4, 4)
        model.table, model.small = nn.Buffer(torch.arange(1 << 18)), nn.Buffer(torch.ones(9))
        return model

    assert type(tierflow.offload(make(), device="sim", device_memory="64MiB").table) is torch.Tensor
    model = tierflow.offload(make(), device="sim", device_memory="1MiB")
    assert held(model) > 2 << 20 and type(model.small) is torch.Tensor
    model.table[5:7] += 10
    assert model.table[4:8].tolist() == [4, 15, 16, 7]
    model.table.data = torch.ones(3)
    assert model.table.tolist() == [1, 1, 1]


def test_the_cpus_repacking_for_inference_is_left_out(base):
    model = load(base, "nf4")
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = True
    tierflow.offload(model, device="cpu")
    with torch.no_grad():
        assert_same_bits(loss_of(model.eval(), 0), loss_of(model.train(), 0))
    assert model.model.layers[0].mlp.up_proj.weight.shape[1] == 1


@pytest.fixture
def fp8_on_any_device(monkeypatch):
    """The layers of transformers, over plain products in place of the kernels from the Hub."""
    pytest.importorskip("accelerate")
    from transformers.integrations import finegrained_fp8 as fp8
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    if not hasattr(fp8, "FP8LinearFunction"):
        pytest.skip("this transformers has no backward for FP8")

    def product(inputs, weight, scales, block, dtype, activation_scale):
        assert weight.data_ptr() and scales.data_ptr()  # As Triton asks.
        return inputs @ fp8._dequantize_fp8_weight(weight, scales, block, dtype).T

    monkeypatch.setattr(fp8, "_FINEGRAINED_FP8", types.SimpleNamespace(matmul=product))
    monkeypatch.setenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")
    monkeypatch.setattr(fp8, "is_deepgemm_loadable", lambda: False)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_fp8_checkpoint(family, fp8_on_any_device, base, tmp_path):
    if family == "mixtral":
        build(family).save_pretrained(base := tmp_path / "wide")
    options = {"experts_implementation": "eager"} if family == "mixtral" else {}
    config = hf.FineGrainedFP8Config(weight_block_size=(16, 16))
    load(base, quantization_config=config).save_pretrained(tmp_path / "fp8")
    settings = {"device": "sim", "nvme": tmp_path, **BUDGETS}
    ours, plain = (load(tmp_path / "fp8", None, one, **options) for one in (settings, None))
    with pytest.raises(tierflow.UsageError, match=r"layers\.0\..* cannot be trained"):
        tierflow.AdamW(ours.parameters())
    ours, plain = (with_adapters(one, target_modules=["q_proj"]) for one in (ours, plain))
    assert_same_bits(losses_and_gradients(tierflow.offload(ours)), losses_and_gradients(plain))
    assert real_bytes(ours) == 0
    assert_within_budgets(ours)


def test_steps_write_nothing_and_follow_the_librarys_run(base, tmp_path):
    plain = with_adapters(load(base, "nf4"))
    settings = {"device": "cpu", "nvme": tmp_path, "host_memory": "1MiB"}
    ours = tierflow.offload(with_adapters(load(base, "nf4", settings)))
    optimizer = tierflow.AdamW(ours.parameters(), eps=1e-4)
    before = tierflow.stats(ours)
    found = train(ours, optimizer, 2, micro_batches=2), weights(ours)
    wanted = train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-4), 2, 0, 2), weights(plain)
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    after = tierflow.stats(ours)
    assert after.held_bytes["disk"]["weight"] > 0
    assert after.moved_bytes["disk_write"] == before.moved_bytes["disk_write"]
