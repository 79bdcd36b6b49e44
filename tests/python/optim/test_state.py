"""state_dict and load_state_dict, on the model and on the optimizer."""

import copy
import io

import pytest
import torch

import tierflow
from models import assert_same_bits, build, loss_of, mlp, train, weights


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def start(settings, make=mlp, name="AdamW", seed=0, **options):
    model = tierflow.offload(make(seed=seed), **settings)
    return model, getattr(tierflow, name)(model.parameters(), **options)


def snapshot(model, optimizer):
    return weights(model), copy.deepcopy(optimizer.state_dict()["state"])


@pytest.mark.parametrize("model_first", [True, False])
@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize(
    ("dtype", "name", "options"),
    [("bf16", "AdamW", {}), ("fp16", "Adam", {}), ("bf16", "SGD", {"momentum": 0.9})],
)
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(
    dtype, name, options, fresh, model_first, settings
):
    def begin(seed):
        return start(settings | {"dtype": dtype}, mlp, name, seed, **options)

    run = begin(0)
    train(*run, steps=2)
    saved = through_a_file([part.state_dict() for part in run])
    train(*run, steps=2, first=2)
    expected = snapshot(*run)

    run = begin(1) if fresh else run
    for index in (0, 1) if model_first else (1, 0):
        run[index].load_state_dict(saved[index])
    train(*run, steps=2, first=2)
    assert_same_bits(snapshot(*run), expected)


def test_tied_weights_resume_from_disk_state_and_from_before_the_first_step(tmp_path):
    settings = {"device": "cpu", "dtype": "bf16", "host_memory": "900KiB", "nvme": tmp_path}
    for steps_before in (0, 2):
        run, resumed = (start(settings, lambda seed: build("gpt2", seed), seed=s) for s in (0, 1))
        train(*run, steps=steps_before)
        resumed[1].load_state_dict(run[1].state_dict())
        resumed[0].load_state_dict(run[0].state_dict())
        assert train(*resumed, steps=2) == train(*run, steps=2)
        assert_same_bits(snapshot(*resumed), snapshot(*run))
        assert tierflow.stats(run[0]).held_bytes["disk"]["remainder"] > 0


def test_state_moves_to_torch_and_back(settings, torch_device):
    options = {"eps": 1e-5}
    reference = mlp().to(torch_device)
    train(reference, torch.optim.AdamW(reference.parameters(), **options), steps=3)

    plain = mlp().to(torch_device)
    runs = [start(settings), (plain, torch.optim.AdamW(plain.parameters())), start(settings)]
    runs[0][1].param_groups[0].update(options)
    for step, run in enumerate(runs):
        if step:
            for part, previous in zip(run, runs[step - 1], strict=True):
                part.load_state_dict(through_a_file(previous.state_dict()))
        train(*run, steps=1, first=step)
    torch.testing.assert_close(weights(runs[2][0]), weights(reference), rtol=1e-5, atol=1e-6)


def test_state_saved_with_other_weights_warns_and_leaves_the_masters_whole():
    run = start({"device": "cpu", "dtype": "bf16"})
    other = start({"device": "cpu", "dtype": "bf16"}, seed=1)
    train(*run, steps=1)
    other[1].load_state_dict(run[1].state_dict())
    other[1].param_groups[0]["lr"] = 0
    before = weights(other[0])
    with pytest.warns(UserWarning, match="saved with other weights"):
        train(*other, steps=1)
    assert_same_bits(weights(other[0]), before)
    assert not other[1].state_dict()["state"][0]["remainder"].any()


def test_loading_its_own_state_changes_and_moves_nothing():
    run, untouched = (start({"device": "sim", "dtype": "bf16"}) for _ in range(2))
    for one in (run, untouched):
        train(*one, steps=1)
    moved = tierflow.stats(run[0]).moved_bytes
    run[1].load_state_dict(run[1].state_dict())
    assert tierflow.stats(run[0]).moved_bytes == moved
    assert train(*run, steps=2) == train(*untouched, steps=2)


def test_a_state_dict_keeps_its_values_when_another_is_loaded():
    model, optimizer = start({"device": "cpu", "dtype": "bf16"})
    train(model, optimizer, steps=1)
    early = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, steps=1)
    late = optimizer.state_dict()
    expected = copy.deepcopy(late["state"])
    optimizer.load_state_dict(early)
    assert_same_bits(copy.deepcopy(late["state"]), expected)


def test_edits_to_the_state_take_effect_as_in_torch(settings, torch_device):
    plain = mlp().to(torch_device)
    runs = [start(settings, eps=1e-5), (plain, torch.optim.AdamW(plain.parameters(), eps=1e-5))]
    for model, optimizer in runs:
        train(model, optimizer, steps=2)
        first, second, third, _ = model.parameters()
        optimizer.state[first]["exp_avg"].mul_(-3)
        optimizer.state[first]["step"].fill_(50)
        optimizer.state[second]["exp_avg_sq"] = torch.ones_like(second)
        del optimizer.state[third]
        train(model, optimizer, steps=2)
    torch.testing.assert_close(weights(runs[0][0]), weights(plain), rtol=1e-5, atol=1e-6)


def test_state_that_does_not_fit_is_refused_and_changes_nothing():
    run = start({"device": "cpu"})
    train(*run, steps=1)
    before = snapshot(*run)
    wrong_shape, incomplete, lacking = (copy.deepcopy(run[1].state_dict()) for _ in range(3))
    wrong_shape["state"][3]["exp_avg"] = torch.zeros(2)
    del incomplete["state"][3]["exp_avg_sq"]
    lacking["param_groups"][0]["capturable"] = True
    for saved, cause in (
        (wrong_shape, "2.bias"),
        (incomplete, "exp_avg_sq"),
        (lacking, "capturable"),
    ):
        with pytest.raises((ValueError, tierflow.UsageError), match=cause):
            run[1].load_state_dict(saved)
    assert_same_bits(snapshot(*run), before)


def test_a_new_optimizer_starts_afresh_and_the_old_one_raises():
    model, old = start({"device": "cpu"})
    train(model, old, steps=2)
    plain = copy.deepcopy(model)
    train(model, tierflow.AdamW(model.parameters(), eps=1e-5), steps=1)
    train(plain, torch.optim.AdamW(plain.parameters(), eps=1e-5), steps=1)
    torch.testing.assert_close(weights(model), weights(plain))
    loss_of(model, 0).backward()
    for use in (old.step, old.state_dict, old.state[model[0].weight]["exp_avg"].sum):
        with pytest.raises(tierflow.UsageError, match="another optimizer"):
            use()


def test_a_zeroed_momentum_buffer_is_not_a_first_step(settings, torch_device, tmp_path):
    ours, plain = tierflow.offload(mlp(), **settings), mlp().to(torch_device)
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        optimizer = library.SGD(model.parameters(), lr=0.5, momentum=0.9, dampening=0.5)
        train(model, optimizer, steps=1)
        first, second, *others = optimizer.state.values()
        first["momentum_buffer"].zero_()
        second["momentum_buffer"] = None
        torch._foreach_zero_([entry["momentum_buffer"] for entry in others])
        if model is ours:
            tierflow.save(tmp_path / "saved", model, optimizer)
            tierflow.load(tmp_path / "saved", model, optimizer)
        train(model, optimizer, steps=1, first=1)
    torch.testing.assert_close(weights(ours), weights(plain))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_updated_twice():
    ours, plain = tierflow.offload(mlp(), device="cpu"), mlp()
    for model, library in ((ours, tierflow), (plain, torch.optim)):
        train(model, library.AdamW([*model.parameters(), model[0].weight], eps=1e-3), steps=2)
    torch.testing.assert_close(weights(ours), weights(plain))
