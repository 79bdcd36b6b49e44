"""Without device_memory, tierflow shares the card with PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import tierflow

MIB = 1 << 20
# TIERFLOW_CARD_MIB=1024 runs these with a model of 768 MiB.
CARD_MIB = int(os.environ.get("TIERFLOW_CARD_MIB", 128))


class Wide(nn.Module):
    """Its activations are many times its input, and cost little to compute."""

    def __init__(self, weight_bytes, width=256):
        super().__init__()
        torch.manual_seed(0)
        count = weight_bytes // (4 * width * width)
        self.layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))

    def forward(self, x, copies=1):
        for layer in self.layers:
            x = x + layer(x).repeat(copies, 1, 1).sin().mean(0) / len(self.layers)
        return x.square().mean()


def held_bytes(model):
    stats = tierflow.stats(model)
    return sum(stats.held_bytes["device"].values()) + stats.staging_bytes["device"]


def train(model, optimizer, rows, device="cuda", micro_batches=1, **arguments):
    width = model.layers[0].in_features
    for index in range(micro_batches):
        x = torch.linspace(-1, 1 + index, rows * width).view(rows, width).to(device)
        model(x, **arguments).backward()
    optimizer.step()
    optimizer.zero_grad()


def weights(model):
    return [one.detach().cpu().clone() for one in model.parameters()]


def test_on_sim_it_starts_low_and_grows_with_the_same_bits():
    results = []
    for budget in (None, "1MiB"):
        model = Wide(4 * MIB)
        tierflow.offload(model, device="sim", device_memory=budget, sim={"memory_bytes": 12 * MIB})
        optimizer = tierflow.AdamW(model.parameters())
        assert held_bytes(model) <= 3 * MIB
        for _ in range(3):
            train(model, optimizer, 4, "cpu", micro_batches=2)
        if budget is None:
            assert 10 * MIB < held_bytes(model) < 11 * MIB
            assert tierflow.stats(model).held_bytes["device"]["gradient"] == 4 * MIB
        else:
            assert tierflow.stats(model).peak_bytes["device"] <= MIB
        results.append(weights(model))
        tierflow.unwrap(model)
        assert not any(one._forward_pre_hooks for one in model.modules())
    assert all(map(torch.equal, *results))


@pytest.fixture
def card_bytes(fake_gpu, monkeypatch):
    """What is free. Earlier tests may have left something on the card."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    monkeypatch.setenv("FAKE_GPU_BYTES", str(fake_gpu.used_bytes() + CARD_MIB * MIB))
    return CARD_MIB * MIB


def on_the_card(card_bytes, **settings):
    # Sizes at which PyTorch's allocator wastes little.
    model = Wide(card_bytes // 4 * 3, 512).cuda()
    tierflow.offload(model, device="cuda", **settings)
    return model, tierflow.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.cuda
def test_cuda_fills_the_card_and_makes_room_for_longer_batches(card_bytes):
    results = []
    for budget in (None, card_bytes // 8):
        model, optimizer = on_the_card(card_bytes, device_memory=budget)
        for _ in range(2):
            train(model, optimizer, 4, copies=16)
        grown = held_bytes(model)
        for _ in range(2):
            train(model, optimizer, 16, copies=16)
        if budget is None:
            print(f"held {grown / card_bytes:.0%}, then {held_bytes(model) / card_bytes:.0%}")
            assert grown > 0.6 * card_bytes
            # Without giving back, the longer batch would not have fitted.
            assert grown + torch.cuda.memory_reserved() > card_bytes
        results.append(weights(model))
        tierflow.close(model)
    assert all(map(torch.equal, *results))


@pytest.mark.cuda
def test_cuda_running_out_in_forward_leaves_a_model_that_saves_and_trains(card_bytes, tmp_path):
    model, optimizer = on_the_card(card_bytes)
    train(model, optimizer, 4)
    before = weights(model)
    with pytest.raises(torch.OutOfMemoryError):
        train(model, optimizer, 4, copies=2048)
    tierflow.save(tmp_path / "saved", model, optimizer)
    train(model, optimizer, 4, copies=64)  # More than it had been left.
    assert not any(map(torch.equal, before, weights(model)))
    tierflow.load(tmp_path / "saved", model, optimizer)
    assert all(map(torch.equal, before, weights(model)))
    tierflow.close(model)


ON_THE_SECOND_GPU = """
import os, fake_gpu, torch, tierflow
model = tierflow.offload(torch.nn.Linear(4, 4), device="cuda:1", trace=os.devnull)
optimizer = tierflow.AdamW(model.parameters())
model(torch.ones(4, device="cuda:1")).sum().backward()
optimizer.step()
tierflow.close(model)
assert fake_gpu.has_context(1) and not fake_gpu.has_context(0)
"""


@pytest.mark.cuda
def test_cuda_1_makes_no_context_on_gpu_0(fake_gpu):
    environment = os.environ | {"FAKE_GPUS": "2"}
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_GPU], env=environment, check=True)
