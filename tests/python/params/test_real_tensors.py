"""`materialize` and `exclude`, for code that takes raw pointers."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, held, loss_of, mlp, train, weights


def zero_first_row(weight):
    if weight.is_cuda:
        torch.from_dlpack(weight.detach())[0] = 0
    else:
        ctypes.memset(weight.data_ptr(), 0, weight[0].nbytes)


def test_writes_through_a_pointer_are_kept(on_disk):
    model, expected = tierflow.offload(mlp(), **on_disk), weights(mlp())
    weight = model[0].weight
    snapshot, view = weight.half(), weight.detach()
    with pytest.raises(KeyError), tierflow.materialize(model):
        with tierflow.materialize(model[0]):
            assert type(weight.data) is torch.Tensor
            assert torch._C.TensorBase.data_ptr(weight) == weight.data.data_ptr() != 0
        zero_first_row(weight)
        view[1] = 1
        model[2].bias.data = torch.ones_like(model[2].bias)
        model[2].bias.data[0] = 2
        raise KeyError
    assert_same_bits(snapshot.cpu().clone(), expected["0.weight"].half())
    expected["0.weight"][:2] = torch.arange(2.0)[:, None]
    expected["2.bias"].fill_(1)[0] = 2
    assert_same_bits(weights(model), expected)
    for address_of in (lambda tensor: tensor.data_ptr(), torch._C.TensorBase.data_ptr):
        with pytest.raises(RuntimeError, match="materialize"):
            address_of(weight)


@pytest.mark.parametrize("inside", ["forward", "backward", "step", "forward backward step"])
def test_any_part_of_a_step_may_be_inside(inside, settings):
    def part(name, model, work):
        with tierflow.materialize(model if name in inside else nn.ReLU()):
            return work()

    ours, expected = (tierflow.offload(mlp(), dtype="bf16", **settings) for _ in range(2))
    optimizer = tierflow.AdamW(ours.parameters())
    for step in range(3):
        loss = part("forward", ours, lambda step=step: loss_of(ours, 100 * step))
        part("backward", ours, loss.backward)
        part("step", ours, optimizer.step)
        optimizer.zero_grad()
    train(expected, tierflow.AdamW(expected.parameters()), steps=3)
    assert_same_bits(weights(ours), weights(expected))


def test_unwrap_and_close_inside():
    model = tierflow.offload(mlp(), device="cpu")
    with tierflow.materialize(model):
        zero_first_row(model[0].weight)
        tierflow.unwrap(model)
    assert type(model[0].weight) is nn.Parameter
    assert not model[0].weight[0].any()
    with tierflow.materialize(tierflow.offload(model, device="cpu")):
        tierflow.close(model)
    with pytest.raises(tierflow.UsageError):
        loss_of(model, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_excluded_parameters_stay_real_and_train_alike(dtype, settings, torch_device):
    results = []
    for exclude in (["0", "*.bias"], None):
        model = tierflow.offload(mlp().to(dtype), exclude=exclude, **settings)
        optimizer = tierflow.AdamW(model.parameters())
        train(model, optimizer, steps=2)
        with tierflow.materialize(model):
            zero_first_row(model[0].weight)
        saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        train(model, optimizer, steps=1)
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
        train(model, optimizer, steps=2, first=2)
        results.append(weights(model))
        real = [name for name, p in model.named_parameters() if type(p) is nn.Parameter]
        assert real == (["0.weight", "0.bias", "2.bias"] if exclude else [])
        assert model[0].weight.device == torch_device
    assert_same_bits(*results)


def test_a_frozen_excluded_weight_costs_nothing_until_it_trains(settings, torch_device):
    ours, plain = mlp(), mlp().to(torch_device)
    ours[0].requires_grad_(False)
    tierflow.offload(ours, exclude="0.*", **settings)
    assert held(ours) == sum(parameter.nbytes for parameter in ours[2].parameters())
    optimizers = tierflow.AdamW(ours.parameters()), torch.optim.AdamW(plain.parameters())
    for model, optimizer in zip((ours, plain), optimizers, strict=True):
        train(model.requires_grad_(), optimizer, steps=2, clip=0.01)
    torch.testing.assert_close(weights(tierflow.unwrap(ours)), weights(plain))


def test_excluded_fp16_parameters_work_with_a_loss_scale(settings, torch_device):
    results = []
    for exclude in ("0", None):
        model = tierflow.offload(mlp().half(), exclude=exclude, **settings)
        optimizer, scaler = (
            tierflow.AdamW(model.parameters()),
            torch.amp.GradScaler(torch_device.type),
        )
        scaler.scale(loss_of(model, 0)).backward()
        scaler.step(optimizer)
        results.append(weights(model))
    assert_same_bits(*results)


def test_what_is_excluded_keeps_its_type():
    built = tierflow.offload(mlp(), device="cpu", dtype="bf16", exclude="0")
    with tierflow.init(device="cpu", dtype="bf16", exclude="0", host_memory="1MiB"):
        grown = mlp()
    for model in (built, grown):
        assert model[2].weight.dtype == torch.bfloat16
        assert_same_bits(weights(model[0]), weights(mlp()[0]))
