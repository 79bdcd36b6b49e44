"""`save` and `load`."""

import copy
import multiprocessing
import random
import resource
import shutil
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, build, loss_of, masters, mlp, tensors_in, train, weights


def start(model, name="AdamW", library=tierflow, **placement):
    tierflow.offload(model, **{"device": "cpu", **placement})
    options = {"momentum": 0.9} if name == "SGD" else {}
    return model, getattr(library, name)(model.parameters(), **options)


def everything(model, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    return weights(model), dict(model.named_buffers()), state["state"], state["param_groups"]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("family", "dtype", "name"),
    [
        ("gpt2", "bf16", "AdamW"),
        ("cnn", "bf16", "SGD"),
        ("llama", "fp32", "Adam"),
        ("cnn", "fp16", "Adam"),
    ],
)
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(
    family, dtype, name, background, on_disk, device, tmp_path
):
    run = start(build(family), name, dtype=dtype, **on_disk | {"host_memory": "720KiB"})
    schedule = torch.optim.lr_scheduler.MultiStepLR(run[1], [1])
    train(*run, steps=2)
    schedule.step()
    extra = {"schedule": schedule.state_dict()}
    tierflow.save(tmp_path / "saved", *run, extra=extra, background=background)
    train(*run, steps=2, first=2)
    expected = everything(*run)

    other = start(build(family, seed=1), name, dtype=dtype, device=device.replace("sim", "cpu"))
    for resumed in (run, other):
        assert tierflow.load(tmp_path / "saved", *resumed) == extra
        train(*resumed, steps=2, first=2)
        assert_same_bits(everything(*resumed), expected)


def test_safetensors_reads_masters_and_moments_by_name(tmp_path):
    model, optimizer = start(mlp(), dtype="bf16")
    train(model, optimizer, steps=2)
    tierflow.save(tmp_path, model, optimizer)
    found = tensors_in(tmp_path)
    assert_same_bits({name: found[name] for name in weights(model)}, masters(model, optimizer))
    assert_same_bits(found["2.bias/moment2"], optimizer.state[model[2].bias]["exp_avg_sq"].clone())
    assert found["2.bias/step"] == 2


class Stateful(nn.Sequential):
    def __init__(self, seed):
        super().__init__(*mlp(seed), nn.BatchNorm1d(96))
        self.note = {"seed": seed}
        self[3].codes = nn.Parameter(torch.tensor([seed, 3, 4]).char(), requires_grad=False)
        self[2].requires_grad_(False)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("exclude", [None, ["0.bias", "2"]])
def test_buffers_excluded_weights_and_a_save_before_the_first_step(exclude, steps_before, tmp_path):
    run, resumed = (start(Stateful(seed), exclude=exclude) for seed in (0, 1))
    train(*run, steps=steps_before)
    tierflow.save(tmp_path, *run)
    with tierflow.materialize(resumed[0]):
        tierflow.load(tmp_path, *resumed)
    for one in (run, resumed):
        train(*one, steps=2)
    assert_same_bits(everything(*resumed), everything(*run))
    assert resumed[0].note == {"seed": 0}


def test_frozen_weights_can_be_left_out_but_not_those_that_were_trained(tmp_path):
    run, resumed = start(Stateful(0)), start(Stateful(1))
    train(*run, steps=1)
    run[0][0].requires_grad_(False)
    tierflow.save(tmp_path, *run, frozen=False)
    assert "2.weight" not in tensors_in(tmp_path)
    tierflow.load(tmp_path, *resumed)
    assert_same_bits(weights(resumed[0][0]), weights(run[0][0]))
    assert_same_bits(weights(resumed[0][2]), weights(Stateful(1)[2]))

    resumed[0].requires_grad_(False)[2].bias.data.add_(1)
    tierflow.save(tmp_path, resumed[0], frozen=False)
    assert {"0.weight", "2.bias", "2.weight"} & set(tensors_in(tmp_path)) == {"0.weight", "2.bias"}


class Growing(nn.Module):
    """Its buffer takes its shape from the data, as a quantisation observer's does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(0))

    def forward(self, x):
        self.largest = x.detach().amax(0)
        return x

    def _load_from_state_dict(self, state, prefix, *rest):
        self.largest = torch.empty_like(state[prefix + "largest"])
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_module_may_resize_or_refuse_its_own_state(tmp_path):
    def make(seed):
        return start(Stateful(seed).append(Growing()))[0]

    saved, model = make(0), make(1)
    loss_of(saved, 0)
    tierflow.save(tmp_path, saved)
    before = copy.deepcopy(model.state_dict())
    model.set_extra_state = lambda state: 1 / state["seed"]
    with pytest.raises(tierflow.CheckpointError, match="division by zero"):
        tierflow.load(tmp_path, model)
    assert_same_bits(copy.deepcopy(model.state_dict()), before)
    del model.set_extra_state
    tierflow.load(tmp_path, model)
    assert_same_bits(*(copy.deepcopy(one.state_dict()) for one in (model, saved)))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_that_ends_waits_for_its_save(tmp_path):
    def work():
        work.model = tierflow.offload(mlp(), device="cpu", threads=1)
        tierflow.save(tmp_path / "saved", work.model, background=True)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    worker.start()
    worker.join(60)
    assert_same_bits(tensors_in(tmp_path / "saved")["0.bias"], mlp()[0].bias.data)


def test_a_checkpoint_moves_between_optimizers_and_types(tmp_path):
    unbroken = start(mlp())
    train(*unbroken, steps=3)
    for step, library in enumerate((tierflow, torch.optim, tierflow)):
        run = start(mlp(step), library=library)
        if step:
            tierflow.load(tmp_path, *run)
        train(*run, steps=1, first=step)
        tierflow.save(tmp_path, *run)
    torch.testing.assert_close(weights(run[0]), weights(unbroken[0]))

    narrow = start(mlp(), dtype="bf16")
    tierflow.load(tmp_path, *narrow)
    assert_same_bits(masters(*narrow), weights(run[0]))
    tierflow.save(tmp_path, tierflow.offload(mlp().bfloat16(), device="cpu"))
    tierflow.load(tmp_path, run[0])
    assert_same_bits(weights(run[0]), weights(mlp().bfloat16().float()))


def test_the_state_of_generators_comes_back(tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    model = tierflow.offload(mlp(), device="cpu")
    extra = random.getstate(), np.random.get_state(), torch.get_rng_state()
    tierflow.save(tmp_path, model, extra=extra)
    expected = draw()
    restorers = random.setstate, np.random.set_state, torch.set_rng_state
    for restore, state in zip(restorers, tierflow.load(tmp_path, model), strict=True):
        restore(state)
    assert draw() == expected


def flip_a_bit(folder):
    file = max(folder.glob("*.safetensors"))
    content = bytearray(file.read_bytes())
    content[-5] ^= 4
    file.write_bytes(content)


def resave(folder, model, **options):
    tierflow.save(folder, *start(model, **options))


def with_two_groups(folder):
    model = tierflow.offload(mlp(), device="cpu")
    groups = [{"params": model[index].parameters()} for index in (0, 2)]
    tierflow.save(folder, model, tierflow.AdamW(groups))


def with_fewer_trained(folder):
    model = tierflow.offload(mlp(), device="cpu")
    tierflow.save(folder, model, tierflow.AdamW(model[0].parameters()))


REFUSALS = {
    r"00001.safetensors is damaged: 2.weight/moment2": flip_a_bit,
    "no tierflow checkpoint": shutil.rmtree,
    "lacks the model's 2.weight": lambda folder: resave(folder, mlp()[:1]),
    "holds 3.weight": lambda folder: resave(folder, mlp().append(nn.Linear(2, 2))),
    r"0.weight has shape \(9, 96\) there": lambda folder: resave(
        folder, nn.Sequential(nn.Linear(96, 9), nn.Tanh(), nn.Linear(9, 96))
    ),
    "SGD, not AdamW": lambda folder: resave(folder, mlp(), name="SGD"),
    "without an optimizer": lambda folder: tierflow.save(folder, start(mlp())[0]),
    "2 parameter groups": with_two_groups,
    "group 0 has 2.bias": with_fewer_trained,
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refused_load_names_the_cause_and_changes_nothing(cause, tmp_path):
    run = start(mlp(), dtype="bf16")
    train(*run, steps=1)
    tierflow.save(tmp_path, *run)
    train(*run, steps=1)
    before = everything(*run)
    REFUSALS[cause](tmp_path)
    with pytest.raises(tierflow.CheckpointError, match=cause):
        tierflow.load(tmp_path, *run)
    assert_same_bits(everything(*run), before)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    model, optimizer = start(mlp())
    loop = []
    loop.append(loop)
    for extra, cause in (({"it": optimizer}, r"extra\['it'\].*state_dict"), (loop, "32 levels")):
        with pytest.raises(tierflow.UsageError, match=cause):
            tierflow.save(tmp_path, model, extra=extra)
    with pytest.raises(tierflow.UsageError, match="not in the model"):
        tierflow.save(tmp_path, model[0], optimizer)
    assert not list(tmp_path.iterdir())


@contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_background_save_is_never_silent_and_training_goes_on(tmp_path):
    run, first = start(mlp()), weights(mlp())
    train(*run, steps=1)
    with full_disk():
        tierflow.save(tmp_path / "a", *run, background=True)
        with pytest.raises(tierflow.CheckpointError, match="too large"):
            tierflow.synchronize(run[0])
        saving = tierflow.save(tmp_path / "a", *run, background=True)
        while not saving.done():
            pass
    with pytest.warns(UserWarning, match="save to .* failed"):
        train(*run, steps=1)
    assert not list(tmp_path.iterdir())
    assert not torch.equal(weights(run[0])["0.bias"], first["0.bias"])


def test_a_load_between_forward_and_backward_is_an_error_as_in_torch(tmp_path):
    model = tierflow.offload(mlp(), device="cpu")
    tierflow.save(tmp_path, model)
    loss = loss_of(model, 0)
    tierflow.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def version_1_model():
    """Never change this, nor its checkpoint: every release must go on loading it."""
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(3, 2), nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7)
    return start(model, dtype="bf16")


def test_a_checkpoint_of_version_1_loads_whole():
    model, optimizer = version_1_model()
    extra = tierflow.load(Path(__file__).parents[1] / "checkpoint_v1", model, optimizer)
    assert extra["position"] == (12, float("inf"), b"ab", Counter(x=2), {1})
    assert extra["array"].tolist() == [1, 2]
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]) == (
        2**-10,
        (0.5, 0.75),
    )
    # One step with gradients of 2, from weights of 1. The last layer was frozen at 3.
    entry = optimizer.state_dict()["state"][0]
    assert (entry["step"], entry["exp_avg"].tolist(), entry["exp_avg_sq"].tolist()) == (
        1,
        [[1.0] * 3] * 2,
        [[1.0] * 3] * 2,
    )
    assert model[1].weight.tolist() == [[1.0] * 3] * 2
    assert entry["remainder"].tolist() == [[-(2**14)] * 3] * 2
    assert (model[2].weight.tolist(), model[2].num_batches_tracked) == ([3.0] * 2, 5)
