"""What autograd saves goes to RAM and disk, and comes back as it was."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, assert_within_budgets, build, loss_of, mlp, train, weights


@pytest.fixture
def stashing(settings, tmp_path):
    return {**settings, "device_memory": "320KiB", "activation_memory": "64KiB", "nvme": tmp_path}


@pytest.mark.parametrize("family", ["llama", "gpt2", "cnn"])
def test_the_bits_are_those_without(family, stashing):
    results = []
    for size in ("64KiB", None):
        model = tierflow.offload(build(family), **stashing | {"activation_memory": size})
        train(model, tierflow.AdamW(model.parameters()), steps=2)
        results.append(weights(model))
        assert_within_budgets(model)
        written = tierflow.stats(model).moved_bytes["disk_write"]["activation"]
        assert (written > 0) == (size is not None and family != "cnn")
    assert_same_bits(*results)


@pytest.mark.filterwarnings("ignore:.*is deprecated:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_with_checkpointing_the_layer_inputs_leave(reentrant, stashing, torch_device):
    ours, plain, inputs = tierflow.offload(build("llama"), **stashing), build("llama"), []
    ours.model.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
    )
    for model in (ours, plain.to(torch_device)):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = loss_of(model, 0)
        assert inputs[0]() is None
        loss.backward()
    for actual, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        assert_same_bits(actual.grad.clone(), expected.grad)


class Awkward(nn.Module):
    """Saves views of one storage, and noise that is drawn after it is saved."""

    def __init__(self, spoil=False):
        super().__init__()
        self.inner, self.spoil = mlp(), spoil

    def forward(self, x):
        hidden = self.inner(x)
        left, right = hidden.t().chunk(2)
        result = nn.functional.rrelu(left * right, training=True).sum()
        if self.spoil:
            hidden.add_(1)
        return result


def test_views_noise_and_a_retained_graph(stashing, torch_device):
    ours, plain = tierflow.offload(Awkward(), **stashing), Awkward().to(torch_device)
    for model in (ours, plain):
        loss = model(torch.randn(128, 96, generator=torch.manual_seed(0)).to(torch_device))
        loss.backward(retain_graph=True)
        loss.backward()
    assert tierflow.stats(ours).moved_bytes["disk_read"]["activation"] > 0
    assert_same_bits(ours.inner[0].weight.grad.clone(), plain.inner[0].weight.grad)


def test_a_change_before_backward_is_an_error_as_in_torch(stashing, torch_device):
    model = tierflow.offload(Awkward(spoil=True), **stashing)
    inputs = torch.ones(128, 96, device=torch_device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(inputs).backward()
    model.spoil = False
    loss = model(inputs)
    with torch.no_grad():
        model.inner[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_hooks_end_with_forward_and_with_the_offload():
    model = tierflow.offload(mlp(), device="cpu", activation_memory="64KiB")
    with pytest.raises(RuntimeError):
        model(torch.ones(3))
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(loss_of(twin, 0), loss_of(model, 0))
    assert not tierflow.unwrap(model)._forward_pre_hooks
