"""A checkpoint holds all that an optimizer's `state_dict` holds, for any number of them."""

import copy
import sys

import pytest
import torch

import tierflow
from models import assert_same_bits, loss_of, masters, mlp, train, weights

pytestmark = pytest.mark.filterwarnings("ignore:tierflow. the state of")


def offloaded(seed=0, dtype="bf16"):
    return tierflow.offload(mlp(seed), device="cpu", host_memory="8MiB", dtype=dtype)


def test_several_optimizers_resume_together(tmp_path):
    def start(seed):
        model = offloaded(seed)
        first, last = model[0], model[2]
        return model, [
            tierflow.AdamW(first.parameters()),
            torch.optim.RMSprop([last.bias]),
            tierflow.SGD([last.weight], 0.1, momentum=0.9),
        ]

    def run(model, optimizers, first):
        for step in range(first, first + 2):
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        return weights(model)

    run(*(unbroken := start(0)), 0)
    tierflow.save(tmp_path, *unbroken)
    model, optimizers = start(1)
    for wrong, cause in ((optimizers[0], "3 optimizer"), (optimizers[::-1], "AdamW, not SGD")):
        with pytest.raises(tierflow.CheckpointError, match=cause):
            tierflow.load(tmp_path, model, wrong)
    assert_same_bits(weights(model), weights(offloaded(1)))
    tierflow.load(tmp_path, model, optimizers)
    assert_same_bits(run(model, optimizers, 2), run(*unbroken, 2))


class Adding(tierflow.AdamW):
    count = 0

    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state)


class Nesting(tierflow.AdamW):
    count = 0

    def state_dict(self):
        return {"inner": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state["inner"])


class Hooked(tierflow.AdamW):
    count = 0

    def __init__(self, parameters):
        super().__init__(parameters)
        self.register_state_dict_post_hook(lambda one, state: state.update(count=one.count))
        self.register_load_state_dict_pre_hook(
            lambda one, state: setattr(one, "count", state["count"])
        )


class UnderAnotherKey(torch.optim.RMSprop):
    @property
    def count(self):
        return self.state["count"]

    @count.setter
    def count(self, value):
        self.state["count"] = torch.tensor(value)

    def __setstate__(self, state):
        torch.optim.Optimizer.__setstate__(self, state)


@pytest.mark.parametrize("kind", [Adding, Nesting, Hooked, UnderAnotherKey])
def test_an_optimizers_own_entries_come_back(kind, tmp_path):
    model, other = offloaded(0), offloaded(1)
    optimizer, resumed = kind(model.parameters()), kind(other.parameters())
    train(model, optimizer, 2)
    optimizer.count = 5
    tierflow.save(tmp_path, model, optimizer)
    tierflow.load(tmp_path, other, resumed)
    assert resumed.count == 5
    assert train(other, resumed, 3, 2) == train(model, optimizer, 3, 2)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice(tmp_path):
    def start(model, kind):
        return model, kind([*model.parameters(), model[0].weight], lr=1e-2, eps=1e-4)

    plain = start(mlp(), torch.optim.AdamW)
    ours, resumed = (start(offloaded(seed, None), tierflow.AdamW) for seed in (0, 1))
    train(*plain, 3)
    train(*ours, 2)
    tierflow.save(tmp_path, *ours)
    tierflow.load(tmp_path, *resumed)
    train(*resumed, 1, 2)
    torch.testing.assert_close(weights(resumed[0]), weights(plain[0]), rtol=1e-5, atol=1e-6)


def test_a_state_dict_method_that_leaves_the_base_out(tmp_path):
    class Adapted(torch.nn.Sequential):
        def state_dict(self):
            return {key: one for key, one in super().state_dict().items() if key[0] == "2"}

    def start(head_seed):
        model = Adapted(*mlp()[:2].requires_grad_(False), mlp(head_seed)[2])
        tierflow.offload(model, device="cpu", dtype="bf16")
        return model, tierflow.AdamW(model.parameters())

    train(*(unbroken := start(0)), 1)
    tierflow.save(tmp_path, *unbroken)
    assert "0.weight" not in tierflow._core.Checkpoint(tmp_path).tensors()
    tierflow.load(tmp_path, *(resumed := start(1)))
    assert train(*resumed, 3, 1) == train(*unbroken, 3, 1)


def test_the_calls_of_a_save_and_a_load_grow_with_the_number_of_tensors(tmp_path):
    """Calls are counted, since a time would depend on the machine."""

    def calls(count):
        layers = (torch.nn.Linear(2, 2, bias=False) for _ in range(count))
        model = tierflow.offload(torch.nn.ModuleList(layers), device="cpu")
        optimizer = tierflow.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = torch.ones(2, 2)
        optimizer.step()
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            tierflow.save(tmp_path, model, optimizer)
            tierflow.load(tmp_path, model, optimizer)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(1)
    assert calls(400) < 10.5 * calls(40)


@pytest.mark.parametrize("streams", [True, False])
def test_an_excluded_parameter_resumes_whole_while_it_is_frozen(tmp_path, streams):
    def start(seed):
        model = mlp(seed).bfloat16()
        model[0].bias.grad = torch.zeros_like(model[0].bias)  # Left from before it was frozen.
        model[0].requires_grad_(seed == 0)
        tierflow.offload(model, device="cpu", exclude="0")
        return model, tierflow.AdamW(model.parameters())

    train(*(unbroken := start(0)), 2)
    resumed = start(1)
    if streams:
        tierflow.save(tmp_path, *unbroken)
        tierflow.load(tmp_path, *resumed)
    else:
        for old, new in zip(unbroken, resumed, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    resumed[0].requires_grad_().zero_grad()
    for pair in (unbroken, resumed):
        train(*pair, 2, 2)
    assert_same_bits(masters(*resumed), masters(*unbroken))
