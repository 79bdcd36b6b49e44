"""Random training programs, each of which runs in two ways that must agree.

A program is a list of actions, each with a seed for its own choices. In fp32 the reference is plain
PyTorch. In 16 bits, where PyTorch keeps no masters, it is tierflow in RAM without the detours:
those actions that must leave training as it was, bit for bit.
"""

import copy
import random
import tempfile
from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tierflow

WORDS, WIDTH, INNER = 61, 64, 272
OPTIMIZERS = [
    # With the usual eps, Adam turns the rounding of a gradient near zero into a whole step.
    ("AdamW", {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1, "betas": (0.5, 0.9)}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.05, "momentum": 0.5, "nesterov": True}),
    ("SGD", {"lr": 0.05, "weight_decay": 0.1}),
]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, INNER)
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.table.weight
        nn.init.normal_(self.table.weight, std=0.2)

    def forward(self, ids, path, reentrant=None):
        x = self.table(ids)
        for layer in map(self.layers.__getitem__, path):
            is_plain = reentrant is None or not x.requires_grad
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=reentrant)
        return nn.functional.cross_entropy(self.head(x).float(), ids.roll(1))


class Run:
    """One side. `devices` is empty for the reference."""

    def __init__(self, seed, dtype, devices, folder):
        self.dtype, self.devices, self.folder = dtype, devices, folder
        self.is_plain = dtype == torch.float32 and not devices
        self.device = "cuda" if "cuda" in devices else "cpu"
        self.kind = random.Random(seed).choice(OPTIMIZERS)
        self.saved = []
        self.held = []  # Tensors that the program keeps, and looks at in the end.
        self.seen = []
        # What is excluded keeps the type that it was built in.
        self._built_in = dtype if seed % 2 else torch.float32
        self._placements = random.Random(seed)
        self.start(seed)

    def start(self, seed):
        torch.manual_seed(seed)
        self.model = Net().to(self._built_in)
        self.place()

    def place(self):
        if not self.is_plain:
            tierflow.offload(self.model, dtype=self.dtype, threads=1, **self._placement())
        self.new_optimizer()

    def _placement(self):
        rng = self._placements
        if not self.devices:
            return {"device": "cpu"}
        settings = {"device": rng.choice(self.devices), "sim": {"seed": rng.randrange(1000)}}
        settings["device_memory"] = rng.choice([320, 500, 900, 4000]) << 10
        settings["host_memory"] = rng.choice([640, 800, 1200, 4000]) << 10
        if self.dtype == self._built_in and rng.random() < 0.4:
            settings["exclude"] = [rng.choice(["*norm", "table", "layers.1"])]
        if rng.random() < 0.3:
            settings["activation_memory"] = "64KiB"
        return settings | {"nvme": self.folder}

    def new_optimizer(self):
        name, options = self.kind
        all_ = self.parameters
        groups = [{"params": all_[::2]}, {"params": all_[1::2], "weight_decay": 0.0}]
        self.optimizer = getattr(torch.optim if self.is_plain else tierflow, name)(
            groups, **options
        )

    @property
    def parameters(self):
        return list(self.model.parameters())

    def batch(self, rng):
        ids = torch.randint(WORDS, (6,)).to(self.device)
        path = rng.choice([[0, 1, 2]] * 3 + [[0, 2], [1], [2, 1, 1]])
        return ids, path, rng.choice([None, None, False, True])

    def noise(self, like, scale=0.05):
        return (torch.randn(like.shape) * scale).to(like.device, like.dtype)

    def see(self, *values):
        self.seen.append(_copied(values))

    def let_go(self):
        """Before a call that has no match in PyTorch, or that releases the tensors."""
        self.see(*self.held)
        self.held.clear()


def _copied(value):
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(one) for key, one in value.items()}
    return [_copied(one) for one in value] if isinstance(value, list | tuple) else value


def backward(run, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        loss = run.model(*run.batch(rng))
        if loss.requires_grad:
            loss.backward()
        run.see(loss)


def evaluate(run, rng):
    with rng.choice([torch.no_grad, torch.inference_mode])():
        run.see(run.model(*run.batch(rng)))


def ask_for_gradients(run, rng):
    wanted = [one for one in rng.sample(run.parameters, 3) if one.requires_grad]
    loss = run.model(*run.batch(rng)[:2])
    if wanted and loss.requires_grad and rng.random() < 0.5:
        run.see(torch.autograd.grad(loss, wanted, allow_unused=True))
    elif wanted and loss.requires_grad:
        loss.backward(inputs=wanted)


def penalise(run, rng):
    if (loss := sum(0.01 * p.square().sum() for p in rng.sample(run.parameters, 2))).requires_grad:
        loss.backward()


def clip(run, rng):
    some = rng.choice([run.parameters, run.parameters[3:9]])
    foreach = rng.choice([None, False])
    if rng.random() < 0.7:
        order = rng.choice([2, 2, 1, "inf"])
        run.see(nn.utils.clip_grad_norm_(some, rng.choice([0.1, 1, 1e3]), order, False, foreach))
    elif any(one.grad is not None for one in some):
        nn.utils.clip_grad_value_(some, 0.02, foreach)


def step(run, _):
    run.optimizer.step()


def zero_grad(run, rng):
    owner = rng.choice([run.optimizer, run.model, run.model.layers[1]])
    owner.zero_grad(set_to_none=rng.random() < 0.6)


def train(run, rng):
    for action in (backward, step, zero_grad):
        action(run, rng)


def _edit(run, rng, tensor):
    match rng.randrange(8):
        case 0:
            tensor.mul_(rng.choice([0.5, -1, 0, torch.tensor(0.75)]))
        case 1:
            tensor.add_(run.noise(tensor), alpha=rng.choice([1, -0.5]))
        case 2:
            tensor[3:7] = 0.01
        case 3:
            tensor.data.copy_(run.noise(tensor))
        case 4:
            tensor.t()[::3].clamp_(-0.01, 0.01)
        case 5:
            torch._foreach_div_([tensor], 2)
        case 6:
            torch.sub(tensor, run.noise(tensor), out=tensor)
        case 7:
            tensor.zero_()


@torch.no_grad()
def edit_weight(run, rng):
    _edit(run, rng, rng.choice(run.parameters))


def edit_gradient(run, rng):
    for parameter in rng.sample(run.parameters, 3):
        if parameter.grad is not None:
            _edit(run, rng, parameter.grad)


def assign_weight(run, rng):
    parameter = rng.choice(run.parameters)
    values = parameter.data + run.noise(parameter)
    parameter.data = values
    if rng.random() < 0.4:
        run.held.append(values)


def assign_gradient(run, rng):
    parameter = rng.choice(run.parameters)
    values = run.noise(parameter)
    if not parameter.requires_grad or rng.random() < 0.2:
        parameter.grad = None
    elif parameter.grad is None or rng.random() < 0.4:
        parameter.grad = values
    elif rng.random() < 0.5:
        parameter.grad.data = values
    else:
        parameter.grad = parameter.grad * 0.5
    if rng.random() < 0.4:
        run.held.append(values)


def set_gradients_aside(run, rng):
    """As gradient surgery does, for a second loss."""
    aside = [one.grad for one in run.parameters]
    run.model.zero_grad()
    backward(run, rng)
    for parameter, gradient in zip(run.parameters, aside, strict=True):
        if gradient is not None and parameter.grad is not None and rng.random() < 0.5:
            parameter.grad += gradient
        else:
            parameter.grad = gradient


def hold(run, rng):
    parameter = rng.choice(run.parameters)
    tensor = rng.choice([parameter.detach(), parameter.data, parameter.grad])
    if tensor is not None:
        run.held.append(tensor if rng.random() < 0.5 else tensor[2:40])


def edit_held(run, rng):
    if run.held:
        _edit(run, rng, rng.choice(run.held))


def freeze(run, rng):
    module = rng.choice([run.model.table, *run.model.layers, run.model.layers[0].up])
    module.requires_grad_(rng.random() < 0.4)


def edit_optimizer(run, rng):
    optimizer, parameter = run.optimizer, rng.choice(run.parameters)
    entry = optimizer.state.get(parameter, {})
    key = next((one for one in ("exp_avg", "momentum_buffer") if one in entry), None)
    match rng.randrange(6):
        case 0:
            rng.choice(optimizer.param_groups)["lr"] *= 0.5
        case 1:
            optimizer.state.pop(parameter, None)
        case 2 if key:
            entry[key] = entry[key] * 0.5
        case 3 if key:
            entry[key].mul_(-0.5)
        case 4 if key:
            entry[key].zero_()
        case 5 if rng.random() < 0.5:
            run.kind = rng.choice(OPTIMIZERS)
            run.new_optimizer()


def _state_dicts(run):
    return copy.deepcopy((run.model.state_dict(), run.optimizer.state_dict()))


def _load_state_dicts(run, rng, states):
    pairs = list(zip((run.model, run.optimizer), copy.deepcopy(states), strict=True))
    for owner, state in rng.sample(pairs, 2):
        owner.load_state_dict(state)


def save(run, rng):
    streams, background = rng.random() < 0.7, rng.random() < 0.5
    if run.is_plain or not streams:
        run.saved.append((run.kind, _state_dicts(run)))
        return
    path = tempfile.mkdtemp(dir=run.folder)
    tierflow.save(path, run.model, run.optimizer, background=background)
    run.saved.append((run.kind, path))


def load(run, rng):
    if not run.saved:
        return
    kind, saved = rng.choice(run.saved)
    if kind != run.kind:
        run.kind = kind
        run.new_optimizer()
    if isinstance(saved, str):
        tierflow.load(saved, run.model, run.optimizer)
    else:
        _load_state_dicts(run, rng, saved)


def look(run, _):
    run.see(run.parameters, [one.grad for one in run.parameters], run.held)
    run.see([dict(run.optimizer.state.get(one, {})) for one in run.parameters])


def resume(run, rng):
    """In another model, which has other values and another placement."""
    run.let_go()
    run.model.zero_grad()
    if not run.devices:
        return
    old, path = run.model, tempfile.mkdtemp(dir=run.folder)
    states = _state_dicts(run) if rng.random() < 0.3 else None
    tierflow.save(path, old, run.optimizer)
    run.start(rng.randrange(1000))
    for new, parameter in zip(run.parameters, old.parameters(), strict=True):
        new.requires_grad_(parameter.requires_grad)
    tierflow.close(old)
    if states:
        _load_state_dicts(run, rng, states)
    else:
        tierflow.load(path, run.model, run.optimizer)


def swap(run, rng):
    """Evaluates other weights, as helpers for moving averages do."""
    if not run.devices:
        return
    by_data = rng.random() < 0.5
    kept = [one.data if by_data else one.detach().clone() for one in run.parameters]
    for values in ([one * 0.5 for one in kept], kept):
        for parameter, one in zip(run.parameters, values, strict=True):
            if by_data:
                parameter.data = one
            else:
                parameter.data.copy_(one)
        with torch.no_grad():
            run.model(*run.batch(rng))


def with_real_weights(run, rng):
    module = rng.choice([run.model, run.model.layers[1], run.model.head])
    with tierflow.materialize(module) if run.devices else nullcontext():
        rng.choice([backward, step, train, edit_weight, assign_weight, load])(run, rng)


def unwrap(run, rng):
    """It drops the masters, so 16 bits leave it out."""
    if run.dtype != torch.float32:
        return
    run.let_go()
    if run.devices:
        state = copy.deepcopy(run.optimizer.state_dict())
        tierflow.unwrap(run.model)
        run.place()
        run.optimizer.load_state_dict(state)


ACTIONS = {
    **{train: 6, backward: 5, step: 4, zero_grad: 2, clip: 3, evaluate: 1, look: 1},
    **{ask_for_gradients: 1, penalise: 1, set_gradients_aside: 1, freeze: 2, edit_optimizer: 2},
    **{edit_weight: 2, edit_gradient: 2, assign_weight: 2, assign_gradient: 2},
    **{hold: 2, edit_held: 2, save: 2, load: 2, swap: 2, with_real_weights: 2},
    **{resume: 1, unwrap: 0.5},
}


def _outcome(program, seed, dtype, devices, folder):
    run = Run(seed, dtype, devices, folder)
    for action, choices in [*program, (look, 0)]:
        torch.default_generator.manual_seed(choices)
        action(run, random.Random(choices))
    if not run.is_plain:
        tierflow.close(run.model)
    return run.seen


def _compare(program, seed, dtype, devices):
    with tempfile.TemporaryDirectory() as folder:
        expected = _outcome(program, seed, dtype, [], folder)
        actual = _outcome(program, seed, dtype, devices, folder)
    tolerance = {"rtol": 1e-3, "atol": 2e-5} if dtype == torch.float32 else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(actual, expected, **tolerance)


def check(seed, dtype, devices, length=24):
    """A failure names the seed, and the fewest of the actions that still fail."""
    rng = random.Random(seed)
    actions = rng.choices(list(ACTIONS), list(ACTIONS.values()), k=length)
    program = [(action, rng.randrange(10**6)) for action in actions]
    try:
        _compare(program, seed, dtype, devices)
    except Exception as first:
        error = first
        for index in reversed(range(length)):
            shorter = program[:index] + program[index + 1 :]
            try:
                _compare(shorter, seed, dtype, devices)
            except Exception as other:
                program, error = shorter, other
        steps = [(action.__name__, choices) for action, choices in program]
        raise AssertionError(f"seed {seed}, {dtype}: {steps}") from error
