"""Tensors larger than the window."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import tierflow
from models import assert_same_bits, assert_within_budgets, build, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:tierflow.*tiles")


def table():
    torch.manual_seed(0)
    return nn.Linear(64, 3000)


def under_autocast(x, w, b):
    with torch.autocast(x.device.type, torch.bfloat16):
        return functional.linear(x, w, b)


OPS = {
    "linear": functional.linear,
    "no bias": lambda x, w, b: functional.linear(x.expand(2, -1, -1), w),
    "on the left": lambda x, w, b: torch.addmm(b[:, None], w, x.t(), beta=2, alpha=3),
    "vector": lambda x, w, b: w @ x[0] + torch.addmv(b, w, x[1]),
    "batched": lambda x, w, b: x @ w.view(3, 64, 1000),
    "with itself": lambda x, w, b: x @ (w.t() @ w),
    "lookup": lambda x, w, b: x * functional.embedding(x[:, 0].argsort() * 749, w),
    "lookup across": lambda x, w, b: functional.embedding(x[0].argsort(), w.t()),
    "elementwise": lambda x, w, b: (w * x[0]).sum(0) + w.norm() + w.clone()[5],
    "autocast": under_autocast,
}


@pytest.mark.parametrize("name", OPS)
def test_an_op_and_its_gradients_agree_with_torch(name, on_disk, torch_device):
    ours, results = tierflow.offload(table(), **on_disk), []
    for model in (ours, table().to(torch_device)):
        x = torch.linspace(-1, 1, 320, device=torch_device).view(5, 64).requires_grad_()
        result = OPS[name](x, model.weight, model.bias)
        result.square().mean().backward()
        results.append([result.float(), x.grad, model.weight.grad.clone()])
    tolerance = 2e-2 if name == "autocast" else 1e-5
    for actual, expected in zip(*results, strict=True):
        scale = 0 if expected is None else expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)
    assert_within_budgets(ours)


def test_a_scaled_product_does_not_overflow_on_the_way():
    model = tierflow.offload(table().half(), device="sim", device_memory="128KiB")
    nn.init.constant_(model.weight, 40)
    x = torch.full((2, 64), 40.0).half()
    assert torch.addmm(x[0, 0] * 0, x, model.weight.t(), alpha=2**-7).unique().tolist() == [800]


def test_a_lookup_fetches_its_tiles_alone_and_warns_once(on_disk, torch_device):
    model = tierflow.offload(table(), **on_disk)
    rows = torch.tensor([[2999, 2998], [2998, 2000]], device=torch_device)
    before = tierflow.stats(model).moved_bytes["disk_read"]["weight"]
    with pytest.warns(UserWarning, match="weight does not fit in the window") as caught:
        found = [functional.embedding(rows, model.weight) for _ in range(2)]
    assert len(caught) == len(tierflow.stats(model).notes) == 1
    assert_same_bits(found[1].cpu(), table().weight[rows.cpu()])
    read = tierflow.stats(model).moved_bytes["disk_read"]["weight"] - before
    assert read < model.weight.nbytes / 3
    with pytest.raises(IndexError):
        functional.embedding(rows + 1, model.weight)


@pytest.mark.filterwarnings("error:tierflow.*tiles")
def test_an_expert_fetches_its_range_and_needs_no_tiles():
    model = tierflow.offload(table(), device="sim", device_memory="256KiB")
    x = torch.ones(2, 64)
    expected = x @ table().weight.view(30, 100, 64)[17].t()
    assert_same_bits(x @ model.weight.view(30, 100, 64)[17].t(), expected)
    assert tierflow.stats(model).moved_bytes["upload"]["weight"] < 2 * 100 * 64 * 4


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_training_in_the_least_window_follows_torch(family):
    ours, plain = (
        tierflow.offload(build(family), device="sim", device_memory="110KiB"),
        build(family),
    )
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        train(model, library.SGD(model.parameters(), lr=0.1), steps=2)
    assert "tiles" in tierflow.stats(ours).notes[0]
    torch.testing.assert_close(weights(ours), weights(plain))
