"""What only `cuda` tensors show: a card's memory, its faults, and other libraries' GPU paths."""

import gc
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

import tierflow
from models import assert_same_bits, build, loss_of, mlp, train, weights

pytestmark = pytest.mark.cuda

MIB = 2**20


@pytest.fixture
def leave_free(fake_gpu, monkeypatch):
    """Shrinks the card, to what is on it and that much more."""

    def shrink(size_bytes):
        gc.collect()
        torch.cuda.empty_cache()
        monkeypatch.setenv("FAKE_GPU_BYTES", str(fake_gpu.used_bytes() + size_bytes))

    return shrink


def layers():
    """96 MiB, in tensors that each have a block of PyTorch's to themselves."""
    torch.manual_seed(0)
    return nn.ParameterList(torch.randn(3 * MIB) for _ in range(8))


@pytest.mark.parametrize("device_memory", [None, "64MiB"])
def test_a_model_that_fills_the_card_makes_room_for_its_homes(leave_free, device_memory):
    leave_free(104 * MIB)
    model = tierflow.offload(layers().cuda(), device_memory=device_memory)
    assert tierflow.stats(model).budget_bytes["device"] >= 24 * MIB
    assert_same_bits(weights(model), weights(layers()))
    leave_free(104 * MIB)
    assert all(parameter.is_cuda for parameter in tierflow.unwrap(model))


def test_a_refused_model_is_back_on_the_card(leave_free):
    leave_free(104 * MIB)
    model = layers().cuda()
    with pytest.raises(tierflow.CapacityError):
        tierflow.offload(model, device_memory="64MiB", host_memory="1MiB")
    assert all(type(one) is nn.Parameter and one.is_cuda for one in model)
    assert_same_bits(weights(model), weights(layers()))


def test_pytorchs_cache_does_not_count_against_the_default_budget(leave_free):
    leave_free(104 * MIB)
    expected = tierflow.stats(tierflow.offload(mlp())).budget_bytes["device"]
    gc.collect()
    layers().cuda()
    assert tierflow.stats(tierflow.offload(mlp())).budget_bytes["device"] == expected


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_running_out_of_memory_leaves_the_model_usable(fails_in, tmp_path):
    def run(interrupted):
        model = tierflow.offload(build("llama"), device="cuda", device_memory="256KiB")
        optimizer = tierflow.AdamW(model.parameters())
        train(model, optimizer, steps=1)
        if interrupted:
            layer = model.model.layers[1].mlp
            register = getattr(layer, f"register_{fails_in.replace('back', 'full_back')}_hook")
            with (
                register(lambda *_: torch.empty(2**50, dtype=torch.uint8, device="cuda")),
                pytest.raises(torch.OutOfMemoryError),
            ):
                loss_of(model, 0).backward()
            optimizer.zero_grad()
            tierflow.save(tmp_path / "saved", model, optimizer)
            train(model, optimizer, steps=1, first=7)
            tierflow.load(tmp_path / "saved", model, optimizer)
        return train(model, optimizer, steps=2, first=1), weights(model)

    assert_same_bits(run(interrupted=True), run(interrupted=False))


UNUSABLE = """
import os, sys, warnings, torch, tierflow

for variable, value in zip(sys.argv[1::2], sys.argv[2::2]):
    os.environ[variable] = value
try:
    tierflow.offload(torch.nn.Linear(4, 4), device="cuda")
except tierflow.Error as error:
    print(type(error).__name__, error)
with warnings.catch_warnings(record=True) as caught:
    model = tierflow.offload(torch.nn.Linear(4, 4))
model(torch.ones(4)).sum().backward()
tierflow.AdamW(model.parameters()).step()
print(*(one.message for one in caught if "tierflow" in str(one.message)))
"""


@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize(
    ("setting", "error", "reason"),
    [
        ("FAKE_GPU_TAKEN_BYTES 4GiB", "CapacityError", "cuda:0 is full"),
        ("FAKE_GPU_CAPABILITY 70", "ConfigError", "has compute capability 7.0"),
        ("FAKE_GPU_DRIVER 12080", "ConfigError", "driver is too old: it supports CUDA 12.8"),
    ],
)
def test_an_unusable_card_is_an_error_or_under_auto_a_warning(setting, error, reason):
    command = [sys.executable, "-c", UNUSABLE, *setting.split()]
    refusal, warning = subprocess.check_output(command, text=True).splitlines()
    assert refusal.startswith(error) and reason in refusal and 'device="cpu"' in refusal
    assert "training on the CPU, because" in warning and reason in warning


@pytest.mark.parametrize("placement", ["streamed", "on disk", "resident", "default"])
def test_a_steady_step_synchronises_at_most_twice(fake_gpu, placement, tmp_path):
    settings = {
        "streamed": {"device_memory": "1MiB"},
        "on disk": {"device_memory": "1MiB", "host_memory": "1MiB", "nvme": tmp_path},
        "resident": {"device_memory": "64MiB"},
        "default": {},
    }[placement]
    torch.manual_seed(0)
    model = tierflow.offload(nn.Sequential(*(mlp() for _ in range(8))), **settings)
    optimizer, inputs = tierflow.AdamW(model.parameters()), torch.ones(4, 96, device="cuda")
    counts = []
    for _ in range(10):
        before = fake_gpu.synchronisations()
        for _ in range(2):
            model(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        counts.append(fake_gpu.synchronisations() - before)
    assert all(1 <= count <= 2 for count in counts[-3:]), counts


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_are_not_flattened_for_cudnn(kind):
    torch.manual_seed(0)
    model, inputs = kind(16, 32, 2), torch.randn(5, 3, 16)
    expected = model(inputs)[0]
    with mock.patch("torch.backends.cudnn.is_acceptable", return_value=True):
        tierflow.offload(model, device="cuda").to("cuda").flatten_parameters()
    torch.testing.assert_close(model(inputs.cuda())[0].cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("equal", [True, False])
def test_a_file_may_hold_both_tied_weights(equal, on_gpu_and_disk, tmp_path):
    saved = build("llama")
    saved.config.tie_word_embeddings = True
    saved.config.save_pretrained(tmp_path)
    if equal:
        saved.lm_head.weight.data = saved.model.embed_tokens.weight.data.clone()
    save_file(saved.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    model = tierflow.from_pretrained(hf.LlamaForCausalLM, tmp_path, **on_gpu_and_disk)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == equal
    assert_same_bits({k: v.cpu() for k, v in model.state_dict().items()}, saved.state_dict())


@pytest.fixture
def on_gpu_and_disk(tmp_path):
    return {"device": "cuda", "device_memory": "256KiB", "host_memory": "544KiB", "nvme": tmp_path}


@pytest.mark.parametrize("way", ["from_pretrained", "offload", "init"])
def test_a_model_trains_although_the_hubs_kernels_cannot_be_fetched(way, on_gpu_and_disk, tmp_path):
    """Offline, as the tests are, an attempt to swap them in raises."""
    build("llama").save_pretrained(tmp_path)
    kind = hf.LlamaForCausalLM
    if way == "from_pretrained":
        model = tierflow.from_pretrained(kind, tmp_path, **on_gpu_and_disk)
    elif way == "offload":
        model = tierflow.offload(nn.ModuleList([kind.from_pretrained(tmp_path)]))[0]
    else:
        with tierflow.init(**on_gpu_and_disk), torch.device("cpu"):
            model = kind.from_pretrained(tmp_path)
    losses = train(model.eval().train(), tierflow.AdamW(model.parameters()), steps=1)
    assert not model.use_kernels
    assert losses[0] == pytest.approx(loss_of(build("llama"), 0).item(), rel=1e-4)
