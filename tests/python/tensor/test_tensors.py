"""An offloaded weight or gradient gives PyTorch's result, or raises."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, loss_of, masters, mlp, train, weights


def swap_and_restore(w):
    backup = w.data
    w.data = torch.ones_like(w)
    during = w.sum()
    w.data = backup
    return during


def snapshots(w):
    taken = [w.half(), w.clone(), w.cpu().clone(), w.t().contiguous(), w.bfloat16().t()]
    w.add_(1)
    return taken


def lazy_copies(w):
    with torch.enable_grad():
        half = w.half()
        taken = [w.t().contiguous(), half.t().contiguous(), w.expand(2, -1, -1).reshape(400, 96)]
    half.mul_(2)
    w.add_(1)
    taken[0].sub_(3)
    return [half, *taken]


def under_inference_mode(w):
    with torch.inference_mode():
        x = torch.ones(2, 96, device=w.device)
        return [nn.functional.linear(x, w), w.to(torch.float64), w.t().reshape(-1), w[3].clone()]


def set_items(w):
    w[2] = 5
    w[:, 1::7] = w[:, :1].clone()
    w[w > 0.09] = -1
    w[0].copy_(w[1])


CASES = {
    "views": lambda w: [w[3:9, ::5].t(), w.view(-1)[7], *w.chunk(3), w.expand(2, -1, -1), w[:0]],
    "other type": lambda w: [w[1].view(torch.uint8)[3:9], w.view(torch.int32)[2].add_(1)],
    "python values": lambda w: [w[0, 1].item(), w[1].tolist(), float(f"{w[2, 2]:.4f}"), len(w)],
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "like": lambda w: [torch.zeros_like(w.t()).stride(), w.new_ones(2), torch.ones_like(w)],
    "in place": lambda w: w.mul_(2).add_(w).clamp_(max=0.1),
    "out": lambda w: torch.add(w, 1, out=w),
    "items": set_items,
    "init": lambda w: nn.init.orthogonal_(w),
    "foreach": lambda w: [torch._foreach_add_([w[0], w[1]], [1, 2]), *torch._foreach_abs([w])][1:],
    "data": swap_and_restore,
    "lazy copies": lazy_copies,
    "overwrites": lambda w: [w[2:5].fill_(3), w[:, 1].zero_(), w[7].normal_()],
    "data in place": lambda w: w.data.uniform_(),
    "snapshots": snapshots,
    "write to a cast": lambda w: [w.double().mul_(0), w.half().mul_(0)],
    "inference mode": under_inference_mode,
    "copies": lambda w: [copy.deepcopy(w), pickle.loads(pickle.dumps(w)).to(w.device)],
    "norms": lambda w: [w.mul_(-2).norm(), w[3].norm(), w.norm(1), w.norm(dim=0), w.div_(4).norm()],
    "zero": lambda w: [w[1].zero_().clone(), w.norm(), w.zero_().norm(), w.add_(w + 1).sum()],
    "max norm": lambda w: torch.linalg.vector_norm(w.mul_(-3), float("inf")),
}


@pytest.mark.parametrize("of", ["weight", "gradient"])
@pytest.mark.parametrize("case", CASES)
def test_gives_the_result_of_a_plain_tensor(case, of, settings, torch_device):
    results = []
    for model in (tierflow.offload(mlp(), **settings), mlp().to(torch_device)):
        loss_of(model, 0).backward()
        tensor = model[0].weight if of == "weight" else model[0].weight.grad
        with torch.no_grad():
            result = CASES[case](tensor)
            parts = result if isinstance(result, list) else [result]
            parts = [part.clone() if isinstance(part, torch.Tensor) else part for part in parts]
            results.append([parts, tensor.clone(), loss_of(model, 1)])
    torch.testing.assert_close(*results)


REFUSED = {
    "data_ptr": lambda m: m[0].weight.data_ptr(),
    "storage": lambda m: m[0].weight.untyped_storage(),
    "share_memory": lambda m: m.share_memory(),
    "dlpack": lambda m: torch.from_dlpack(m[0].weight.detach()),
    "capsule": lambda m: torch.utils.dlpack.to_dlpack(m[0].weight.detach()),
    "t_": lambda m: m[0].weight.detach().t_(),
    "set_": lambda m: torch.ones(1).set_(m[0].weight.detach()),
    "new type": lambda m: m.double(),
    "data of another": lambda m: setattr(m[2].weight, "data", m[0].weight.data.t()),
    "data of a view": lambda m: setattr(m[0].weight.detach(), "data", torch.ones(200, 96)),
    "as data": lambda m: setattr(p := torch.ones(200), "data", m[0].bias.data) or p + 1,
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_raises_and_changes_nothing(case):
    model = tierflow.offload(mlp(), device="cpu")
    with pytest.raises(RuntimeError, match=r"offloaded|tie them"):
        REFUSED[case](model)
    assert_same_bits(weights(model), weights(mlp()))


def test_a_parameter_changes_its_type_and_shape_as_in_torch(settings, torch_device):
    ours, plain = tierflow.offload(mlp(), **settings), mlp().to(torch_device)
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        optimizer = library.AdamW(model.parameters())
        train(model, optimizer, steps=1)
        before = model[0].weight.detach()
        train(model.bfloat16().float(), optimizer, steps=1, first=1)
        model[2].bias.data = before[0, :1].clone()
        train(model, library.SGD(model.parameters(), lr=0.1), steps=1)
    torch.testing.assert_close(weights(ours), weights(plain))

    loss_of(ours, 0).backward()
    with pytest.raises(tierflow.UsageError, match="without a gradient"):
        ours.half()
    assert {parameter.dtype for parameter in ours.parameters()} == {torch.float32}


def test_a_replaced_parameter_is_adopted_and_its_room_is_freed(settings):
    model = tierflow.offload(mlp(), **settings)
    held = tierflow.stats(model).held_bytes
    model.load_state_dict({"0.weight": mlp(1)[0].weight.data}, strict=False, assign=True)
    with pytest.raises(tierflow.UsageError, match="call offload again"):
        tierflow.AdamW(model.parameters())
    tierflow.offload(model)
    assert_same_bits(weights(model), weights(mlp()) | {"0.weight": mlp(1)[0].weight.data})
    assert sum(tier["weight"] for tier in tierflow.stats(model).held_bytes.values()) == sum(
        tier["weight"] for tier in held.values()
    )


def test_a_copy_that_autograd_saves_takes_no_memory():
    weight = tierflow.offload(mlp(), device="cpu")[0].weight
    inputs, saved = torch.ones(3, 2, 4, 96, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        inputs @ weight.t().contiguous()
        inputs @ weight.view(2, 96, 100)
    assert len(saved) == 4
    assert max(t.numel() for t in saved if type(t) is torch.Tensor) == inputs.numel()
    assert weight.t().contiguous().data_ptr() != 0


def test_a_numpy_array_refuses_writes_that_would_be_lost():
    array = tierflow.offload(mlp(), device="cpu")[0].bias.detach().numpy()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1


def test_parameters_keep_their_identity_attributes_hooks_and_gradients(settings):
    model, calls = mlp(), []
    weight = model[0].weight
    weight.tag = "kept"
    loss_of(model, 0).backward()
    gradient = weight.grad.clone()
    weight.register_hook(lambda _: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("after"))

    for count, convert in enumerate((lambda m: tierflow.offload(m, **settings), tierflow.unwrap)):
        assert convert(model) is model
        assert model[0].weight is weight
        assert isinstance(weight, nn.Parameter)
        loss_of(model, 0).backward()
        assert (weight.tag, calls) == ("kept", ["before", "after"] * (count + 1))
        torch.testing.assert_close(weight.grad.cpu().clone(), gradient * (count + 2))
    assert type(weight) is nn.Parameter
    assert vars(weight) == {"tag": "kept"}


def test_moving_to_its_own_device_changes_nothing(settings, torch_device):
    model = mlp()
    model.register_buffer("counts", torch.ones(2))
    tierflow.offload(model, **settings)
    assert model.counts.device == model[0].weight.device == torch_device
    loss_of(model, 0).backward()
    before = tierflow.stats(model).moved_bytes["download"]
    model.to(torch_device).float()
    assert tierflow.stats(model).moved_bytes["download"] == before
    assert train(model, tierflow.SGD(model.parameters()), steps=1)[0] > 0


def test_a_write_that_changes_no_bit_keeps_the_master(settings):
    model = tierflow.offload(mlp(), dtype="bf16", **settings)
    optimizer = tierflow.AdamW(model.parameters())
    expected = weights(mlp())
    with torch.no_grad():
        model[0].weight.clamp_(-10, 10)
        model[0].weight[3, 4] = expected["0.weight"][3, 4] = 2
        swap_and_restore(model[2].weight)
    assert_same_bits(masters(model, optimizer), expected)


def test_a_kept_gradient_is_not_overwritten_by_the_next(settings):
    model = tierflow.offload(mlp(), **settings)
    loss_of(model, 0).backward()
    kept = model[0].weight.grad
    expected = kept.clone()
    model.zero_grad()
    loss_of(model, 1).backward()
    assert_same_bits(kept.clone(), expected)
    assert not torch.equal(model[0].weight.grad, expected)


def test_a_step_between_forward_and_backward_is_an_error_as_in_torch():
    model = tierflow.offload(mlp(), device="cpu")
    loss_of(model, 0).backward()
    loss = loss_of(model, 1)
    tierflow.SGD(model.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Odd(nn.Module):
    """Gradients that are sparse, of stride 0 or shared, and parameters that resist swapping."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 6, sparse=True)
        self.lstm = nn.LSTM(6, 6)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))
        self.norm = nn.BatchNorm1d(6)
        self.norm.running_mean = nn.Parameter(torch.zeros(6), requires_grad=False)
        self.left, self.right = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(6))
        self.alias = nn.Parameter(self.left.data, requires_grad=False)
        self.scalar, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(0))

    def forward(self):
        hidden = self.lstm(self.table(torch.tensor([1, 4, 4, 7])))[0]
        hidden = self.norm(self.normed(hidden) * self.scalar)[0] * self.alias
        return hidden.sum() + (self.left + self.right).sum() + self.empty.sum()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_odd_parameters_and_gradients(device):
    ours, plain = tierflow.offload(Odd(), device=device), Odd()
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        optimizer = library.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            model().backward()
            model().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights(ours), weights(plain))


@pytest.mark.filterwarnings("ignore:Using backward\\(\\) with create_graph")
def test_gradients_that_the_user_sets_or_differentiates(settings, torch_device):
    ours, plain = tierflow.offload(mlp(), **settings), mlp().to(torch_device)
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        optimizer = library.SGD(model.parameters(), lr=0.1)
        loss_of(model, 0).backward(create_graph=True)
        model[0].weight.grad.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        flat = torch.zeros(296, device=torch_device)
        model[0].bias.grad, model[2].bias.grad = flat.split([200, 96])
        for step in range(2):
            loss_of(model, step).backward()
            flat *= 3
            optimizer.step()
    torch.testing.assert_close(weights(ours), weights(plain))


def test_unwrap_keeps_earlier_views_alive_and_close_does_not():
    model = tierflow.offload(mlp(), device="cpu")
    optimizer, state = tierflow.AdamW(model.parameters()), model.state_dict()
    train(model, optimizer, steps=1)
    expected = weights(model)
    tierflow.unwrap(model)
    assert_same_bits(weights(model), expected)
    assert_same_bits(copy.deepcopy(dict(state)), expected)
    with pytest.raises(tierflow.UsageError, match="not offloaded"):
        train(model, optimizer, steps=1)

    tierflow.close(tierflow.offload(model, device="cpu"))
    tierflow.close(model)
    assert "released" in repr(model[0].weight)
    with pytest.raises(tierflow.UsageError, match=r"tierflow\.close"):
        loss_of(model, 0)
