"""Inside a block, weights are real tensors, and the results are those of handles."""

import copy
import ctypes
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tierflow
from models import (
    assert_same_bits,
    assert_within_budgets,
    build,
    loss_of,
    train,
    weights,
)
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle

WIDTH = 96


class Layer(nn.Module):
    """`use(layer, x)` is its forward."""

    def __init__(self, use):
        super().__init__()
        self.use, self.weight = use, nn.Parameter(torch.randn(WIDTH, WIDTH) / 10)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.use(self, x)


def product(layer, x):
    return layer.norm(x @ layer.weight.t())


def stack(use=product, layers=16):
    """More weights than `on_disk` has RAM or device memory for."""
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(use) for _ in range(layers)))


def gradients(model):
    return {name: one.grad.cpu() for name, one in model.named_parameters() if one.grad is not None}


def assert_follows_plain(make, settings, torch_device, loss=loss_of, steps=3):
    results = []
    for model in (make().to(torch_device), tierflow.offload(make(), **settings)):
        optimizer = torch.optim.SGD if type(model[0].weight) is nn.Parameter else tierflow.SGD
        optimizer = optimizer(model.parameters(), lr=0.125)
        for step in range(steps):
            optimizer.zero_grad()
            loss(model, step).backward()
            optimizer.step()
        results.append((weights(model), gradients(model)))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-6)
    assert_within_budgets(model)
    return model


@pytest.fixture
def dispatched(monkeypatch):
    """The ops that reach Python."""
    ops, route = [], Handle.route
    monkeypatch.setattr(Handle, "route", staticmethod(lambda op: ops.append(op) or route(op)))
    return ops


@pytest.mark.parametrize("blocks", [None, ["model.layers.*"]])
@pytest.mark.parametrize("recompute", [False, True])
def test_no_op_of_a_layer_goes_through_python(blocks, recompute, dispatched):
    model = tierflow.offload(build("llama"), device="cpu", blocks=blocks)
    if recompute:
        model.gradient_checkpointing_enable()
    optimizer = tierflow.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    dispatched.clear()
    train(model, optimizer, steps=1, clip=1)
    assert dispatched.count(torch.ops.aten.mm.default) == (0 if blocks is None else 2)
    assert len(dispatched) <= 10


def test_the_gradients_of_a_block_go_over_in_one_call(monkeypatch):
    counts, start = [], Session.start_gradients
    monkeypatch.setattr(
        Session,
        "start_gradients",
        lambda self, gradients: counts.append(len(gradients)) or start(self, gradients),
    )
    plain, model = stack(layers=4), tierflow.offload(stack(layers=4), device="cpu")
    for one in (plain, model):
        loss_of(one, 0).backward()
    assert counts == [3] * 4
    assert_same_bits(gradients(model), gradients(plain))


def test_a_hook_inside_a_block_may_step_its_parameter(on_disk, torch_device):
    optimizers = {}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    def run(model):
        for parameter in model.parameters():
            optimizers[parameter] = torch.optim.SGD([parameter], lr=0.125)
            parameter.register_post_accumulate_grad_hook(update)
        for step in range(2):
            loss_of(model, step).backward()
        assert not gradients(model)
        return weights(model)

    ours = run(tierflow.offload(stack(layers=4), **on_disk))
    torch.testing.assert_close(ours, run(stack(layers=4).to(torch_device)), rtol=1e-4, atol=1e-6)


def test_a_block_that_the_window_cannot_take_is_leased_in_parts(tmp_path, dispatched):
    model = tierflow.offload(build("llama"), device="sim", device_memory="256KiB")
    loss_of(model, 0).backward()
    assert torch.ops.aten.mm.default not in dispatched
    assert_within_budgets(model)


def test_blocks_read_no_more_from_disk_than_handles(tmp_path):
    def read_bytes(blocks):
        settings = {"device": "cpu", "host_memory": "544KiB", "nvme": tmp_path, "blocks": blocks}
        model = tierflow.offload(stack(layers=32).requires_grad_(False), **settings)
        totals = []
        for _ in range(3):  # The first passes learn the order.
            model(torch.ones(WIDTH, requires_grad=True)).sum().backward()
            totals.append(tierflow.stats(model).moved_bytes["disk_read"]["weight"])
        return totals[2] - totals[1]

    assert 0 < read_bytes(None) <= read_bytes([])


def test_under_autocast_the_bits_are_those_of_handles(on_disk, torch_device):
    def run(blocks):
        model = tierflow.offload(build("gpt2"), **on_disk, blocks=blocks)
        with torch.autocast(torch_device.type, torch.bfloat16):
            loss = loss_of(model, 0)
        loss.backward()
        return gradients(model)

    assert_same_bits(run(None), run([]))


def keeps_a_view_on_ctx(layer, x):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, transposed):
            ctx.x, ctx.transposed = x.detach(), transposed
            return x @ transposed

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ ctx.transposed.t(), ctx.x.t() @ gradient

    return layer.norm(Product.apply(x, layer.weight.t()))


def writes_in_place(layer, x):
    with torch.no_grad():
        layer.weight.mul_(0.5)
    return product(layer, x)


def writes_to_data_late(layer, x):
    layer.calls = getattr(layer, "calls", 0) + 1
    if layer.calls > 3:
        layer.weight.data[0].mul_(0.5)
    return product(layer, x)


def assigns_data(layer, x):
    layer.weight.data = layer.weight.data.clamp(-0.1, 0.1)
    return product(layer, x)


def keeps_a_view(layer, x):
    if not hasattr(layer, "row"):
        layer.row = layer.weight.detach()[0]
    return product(layer, x) + layer.row


USES = [
    keeps_a_view_on_ctx,
    writes_in_place,
    writes_to_data_late,
    assigns_data,
    keeps_a_view,
    lambda layer, x: checkpoint(product, layer, x, use_reentrant=False),
    lambda layer, x: product(layer, product(layer, x)),
]


@pytest.mark.parametrize("use", USES)
def test_what_a_block_does_with_its_weights(use, on_disk, torch_device):
    assert_follows_plain(lambda: stack(use), on_disk, torch_device, steps=5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_late_write_to_a_resident_weight_reaches_its_master(dtype):
    model = tierflow.offload(stack(writes_to_data_late, layers=1), device="cpu", dtype=dtype)
    optimizer = tierflow.SGD(model.parameters(), lr=0)
    before = weights(model)["0.weight"]
    train(model, optimizer, steps=5)
    torch.testing.assert_close(weights(model)["0.weight"][0], before[0] / 4)


def test_a_write_through_a_pointer_is_kept(on_disk, torch_device):
    if torch_device.type == "cuda":
        pytest.skip("the host cannot write through a device's pointer")

    def zeroes_a_row(layer, x):
        ctypes.memset(layer.weight.data_ptr(), 0, WIDTH * 4)
        return product(layer, x)

    assert_follows_plain(lambda: stack(zeroes_a_row), on_disk, torch_device, steps=4)


def from_inside(model, step):
    """The last layer's output gets no gradient."""
    seen = []
    with model[-1].norm.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        loss_of(model, step)
    return seen[0].square().mean()


def with_a_penalty(model, step):
    x = torch.linspace(-1, step, 2 * WIDTH, device=model[0].weight.device).view(2, -1)
    (slope,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x, create_graph=True)
    return slope.square().mean()


def two_layers_to_a_checkpoint(model, step):
    x = torch.linspace(-1, step, WIDTH, device=model[0].weight.device)
    for first in range(0, len(model), 2):
        x = checkpoint(model[first : first + 2], x, use_reentrant=False)
    return x[0] + loss_of(model, step)


@pytest.mark.parametrize("loss", [from_inside, with_a_penalty, two_layers_to_a_checkpoint])
def test_any_way_back_through_a_block(loss, on_disk, torch_device):
    assert_follows_plain(stack, on_disk, torch_device, loss, steps=2)


class Sharing(Layer):
    """Hands on a tensor from the first layer, as T5 does its position bias, inside a checkpoint."""

    def forward(self, pair):
        return checkpoint(self._forward, *pair, use_reentrant=False)

    def _forward(self, x, shared):
        x = x @ self.weight
        shared = self.norm.weight * 2 if shared is None else shared
        return self.norm(x + shared), shared


def test_a_backward_pass_may_go_back_to_a_block_that_it_has_left(on_disk, torch_device):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(Sharing(None) for _ in range(16)))

    def loss(model, step):
        x = torch.full((2, WIDTH), step + 1.0, device=torch_device, requires_grad=True)
        return (model((x, None))[0] - 1).square().mean()

    assert_follows_plain(make, on_disk, torch_device, loss)


def test_a_view_that_a_block_returns_follows_the_weight(on_disk):
    model = tierflow.offload(stack(lambda layer, _: layer.weight[:2]), **on_disk)
    rows = model(None)
    rows.sum().backward()
    tierflow.SGD(model.parameters(), lr=1).step()
    assert_same_bits(rows.detach().cpu(), stack()[-1].weight.detach()[:2] - 1)


@torch.no_grad()
def test_a_block_may_return_a_view_that_it_has_written(on_disk):
    model = tierflow.offload(stack(lambda layer, _: layer.weight[:2].fill_(3)), **on_disk)
    assert model(None).eq(3).all() and model[-1].weight[:2].eq(3).all()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.resize_(2 * weight.numel()),
        lambda weight: torch.cat([weight * 1, weight * 1], out=weight.data),
        lambda weight: weight.untyped_storage().resize_(2 * weight.nbytes),
        lambda weight: weight.set_((weight * 2).untyped_storage(), 0, weight.shape),
    ],
)
@torch.no_grad()
def test_a_block_cannot_give_a_weight_other_memory(on_disk, change):
    model = tierflow.offload(stack(lambda layer, _: change(layer.weight)), **on_disk)
    with pytest.raises(RuntimeError, match=r"not resizable|cannot work on an offloaded"):
        model(None)
    assert_same_bits(weights(model), weights(stack()))


def test_a_view_that_is_smuggled_out_raises(on_disk):
    kept = []
    model = tierflow.offload(stack(lambda layer, _: kept.append(layer.weight[0])), **on_disk)
    model(None)
    for use in (torch.sum, torch.clone, torch.Tensor.data_ptr, torch.Tensor.tolist):
        with pytest.raises(RuntimeError, match="only inside its block"):
            use(kept[0].detach())


def test_a_step_between_forward_and_backward_raises_as_in_pytorch(on_disk):
    model = tierflow.offload(stack(), **on_disk)
    loss = loss_of(model, 0)
    train(model, tierflow.SGD(model.parameters(), lr=1), steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("in_backward", [False, True])
def test_an_exception_releases_the_block(in_backward, on_disk):
    def fail(*_):
        raise KeyboardInterrupt

    def watch(_, __, output):
        return output.register_hook(fail) and None if in_backward else fail()

    model, plain = tierflow.offload(stack(), **on_disk), stack()
    optimizer = tierflow.SGD(model.parameters(), lr=0.125)
    with model[3].norm.register_forward_hook(watch), pytest.raises(KeyboardInterrupt):
        loss_of(model, 0).backward()
    assert {type(one) for one in model.parameters()} == {Handle}
    optimizer.zero_grad()
    train(model, optimizer, steps=1)
    train(plain, torch.optim.SGD(plain.parameters(), lr=0.125), steps=1)
    torch.testing.assert_close(weights(model), weights(plain))


def test_a_second_thread_turns_a_leased_block_back_into_handles(on_disk):
    kinds = []

    def use(layer, x):
        if not kinds:
            kinds.append(type(layer.weight))
            thread = threading.Thread(target=lambda: kinds.append(model[9].weight.sum().item()))
            thread.start()
            thread.join()
            kinds.append(type(layer.weight))
        return product(layer, x)

    model = tierflow.offload(stack(use), **on_disk)
    loss_of(model, 0).backward()
    plain = stack()
    loss_of(plain, 0).backward()
    assert kinds[0] is not Handle and kinds[2] is Handle
    torch.testing.assert_close(gradients(model), gradients(plain))


def test_copies_and_unwrapped_models_are_plain():
    model, x = tierflow.offload(stack(layers=2), device="cpu"), torch.ones(WIDTH)
    expected = model(x)
    for plain in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), tierflow.unwrap(model)):
        assert all(one._compiled_call_impl is None for one in plain.modules())
        assert_same_bits(plain(x), expected)


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(tierflow.ConfigError, match=r"blocks='layer\.\*' matches no module"):
        tierflow.offload(stack(layers=1), device="cpu", blocks="layer.*")
