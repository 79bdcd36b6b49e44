"""Optimizers of every kind, and a run in which all get the same gradients."""

import torch
import transformers
from torch import nn

import tierflow

RATE = 1e-5


class SumsAcross(torch.optim.Optimizer):
    """Goes over its parameters twice, with a sum of them all between, in the old style of `data`.

    It knows them by a table of its own, counts in a group, and writes to their gradients.
    """

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "k": 0})
        self.shares = {one: 1 + i / 4 for i, one in enumerate(self.param_groups[0]["params"])}

    def step(self, closure=None):
        loss = closure() if closure else None
        (group,), total = self.param_groups, 0.0
        trained = [one for one in group["params"] if one.grad is not None]
        for one in trained:
            entry = self.state[one]
            if not entry:
                entry |= {"start": one.data.clone(), "sums": [torch.zeros_like(one.data)]}
                entry |= {"last": torch.zeros_like(one.data), "seen": torch.zeros(8).byte()}
            one.grad.data.add_(one.data - entry["start"], alpha=3)
            entry["sums"][0] = 0.5 * entry["sums"][0] + one.grad.data + entry["last"] / 4
            entry["seen"][group["k"]] += 3
            total += entry["sums"][0].square().mean().item()
        for one in trained:
            entry, old = self.state[one], one.data
            size = group["lr"] * self.shares[one] * entry["seen"].sum().item() / total**0.5
            one.data = one.data - size * entry["sums"][0]
            entry["last"] = one.grad if group["k"] % 2 else (old - one.data) / group["lr"]
        group["k"] += 1
        return loss


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = torch.optim.AdamW(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self):
        for one in self.param_groups[0]["params"]:
            self.state[one].setdefault("slow", one.clone())
        self.inner.step()
        for one in self.param_groups[0]["params"]:
            one.copy_(self.state[one]["slow"].add_(one - self.state[one]["slow"], alpha=0.5))

    def state_dict(self):
        return {"own": super().state_dict(), "inner": self.inner.state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["own"])
        self.inner.load_state_dict(state_dict["inner"])


class Lion(torch.optim.Optimizer):
    """As the paper has it."""

    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for one in group["params"]:
            average = self.state[one].setdefault("exp_avg", torch.zeros_like(one))
            direction = torch.sign(0.9 * average + 0.1 * one.grad)
            one -= group["lr"] * (direction + group["weight_decay"] * one)
            average.copy_(0.99 * average + 0.01 * one.grad)


def _of(kind, **options):
    return lambda parameters: [kind(parameters, **({"lr": RATE} | options))]


def _muon(parameters):
    return [
        torch.optim.Muon([one for one in parameters if one.dim() == 2], lr=10 * RATE),
        torch.optim.AdamW([one for one in parameters if one.dim() != 2], lr=RATE),
    ]


# Each makes a list of optimizers. Some get a larger rate, so that all move the weights as far.
CASES = {
    **{
        name: _of(getattr(torch.optim, name))
        for name in ("Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")
    },
    "Adadelta": _of(torch.optim.Adadelta, lr=300 * RATE),
    "Adafactor": _of(torch.optim.Adafactor, lr=30 * RATE),
    "Adagrad": _of(torch.optim.Adagrad, initial_accumulator_value=0.1),
    "RMSprop": _of(torch.optim.RMSprop, centered=True, momentum=0.5, foreach=True),
    "SGD": _of(torch.optim.SGD, momentum=0.9),
    "Muon": _muon,
    "amsgrad": _of(torch.optim.AdamW, amsgrad=True, betas=(0.9, 0.5)),
    "transformers": _of(transformers.Adafactor, relative_step=False, scale_parameter=False),
    "sums across": _of(SumsAcross),
    "wrapper": _of(Lookahead),
}


def weights_of_each_kind(seed=0):
    torch.manual_seed(seed)
    tensors = [
        torch.randn(shape) / 32 for shape in ((12, 8192), (160,), (8, 4, 3, 3), (1,), (5, 7))
    ]
    tensors[2] = tensors[2].to(memory_format=torch.channels_last)
    return nn.ParameterList(tensors)


def all_state_on_disk(folder, device="cpu"):
    return {"device": device, "device_memory": "256KiB", "host_memory": "640KiB", "nvme": folder}


def run(model, optimizers, steps, first=0):
    """The gradients are exact in bf16."""
    for step in range(first, first + steps):
        torch.manual_seed(step)
        gradients = [torch.randn(one.shape).bfloat16().to(one.device, one.dtype) for one in model]
        torch.autograd.backward(list(model), gradients)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()


def masters_of(model):
    return [tierflow.master(one).to("cpu", copy=True) for one in model]


def assert_follows(masters, plain):
    """To a hundredth of the way that they have come, or the rounding of fp32."""
    for master, expected, start in zip(masters, plain, weights_of_each_kind(), strict=True):
        way = (expected.cpu() - start).abs().max().item()
        assert way > 0
        torch.testing.assert_close(master, expected.detach().cpu(), rtol=4e-7, atol=way / 100)
