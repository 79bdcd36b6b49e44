"""An Accelerate loop follows its plain run, and resumes exactly."""

import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from torch import nn

import tierflow
from models import assert_same_bits, build, loss_of, mlp, tensors_in, weights
from trainers import (
    assert_streamed_within_budgets,
    assert_within_rounding,
    run_example,
    streaming,
    training_state,
)

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


class Loop:
    def __init__(self, settings, seed=0, precision="no"):
        self.accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
        )
        model = build("gpt2", seed)
        if settings:
            tierflow.offload(model, **settings)
        kind = tierflow.AdamW if settings else torch.optim.AdamW
        optimizer = kind(model.parameters(), lr=1e-3, eps=1e-4)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        self.model, self.optimizer, self.schedule = self.accelerator.prepare(
            model, optimizer, schedule
        )

    def loss(self, batch):
        return loss_of(self.model, batch)

    def run(self, first, last):
        accelerator, losses = self.accelerator, []
        for batch in range(2 * first, 2 * last):
            with accelerator.accumulate(self.model):
                losses.append(self.loss(batch))
                accelerator.backward(losses[-1])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return torch.stack(losses).detach()


def test_follows_a_plain_run_and_continues_its_checkpoint(tmp_path):
    plain = Loop(None)
    losses = plain.run(0, 2)
    plain.accelerator.save_state(tmp_path / "state")
    losses = torch.cat([losses, plain.run(2, 3)])
    plain.accelerator.save_model(plain.model, tmp_path / "plain")

    ours = Loop(streaming(tmp_path))
    assert_within_rounding(ours.run(0, 3), losses)
    ours.accelerator.save_model(ours.model, tmp_path / "ours")
    assert_within_rounding(tensors_in(tmp_path / "ours"), tensors_in(tmp_path / "plain"))
    assert_streamed_within_budgets(ours.model)

    ours.accelerator.load_state(tmp_path / "state")
    ours.run(2, 3)
    assert_within_rounding(weights(ours.model), weights(plain.model))


def test_resumes_bit_for_bit_in_bf16(tmp_path):
    first, second = (
        Loop(streaming(tmp_path, device) | {"dtype": "bf16"}, seed, "bf16")
        for seed, device in enumerate(["sim", "cpu"])
    )
    first.run(0, 1)
    first.accelerator.save_state(tmp_path / "state")
    assert not list(tmp_path.glob("state/optimizer*"))
    second.accelerator.load_state(tmp_path / "state")
    assert_same_bits(
        *([one.run(1, 3), training_state(one.model, one.optimizer)] for one in (first, second))
    )


def test_plain_models_are_saved_beside_offloaded_ones(tmp_path):
    states = []
    for seed in (0, 1):
        accelerator = Accelerator(cpu=True)
        models = nn.ModuleList([tierflow.offload(mlp(seed), device="cpu"), mlp(seed + 2)])
        optimizers = [
            tierflow.Adam(models[0].parameters()),
            torch.optim.Adam(models[1].parameters()),
        ]
        accelerator.prepare(*models, *optimizers)
        if seed:
            accelerator.load_state(tmp_path)
        for step in range(seed, 2):
            for model, optimizer in zip(models, optimizers, strict=True):
                loss_of(model, step).backward()
                optimizer.step()
                optimizer.zero_grad()
            if step == 0:
                accelerator.save_state(tmp_path)
        states.append(weights(models))
    assert_same_bits(*states)


def own_files(accelerator, model):
    def write(models, weights, folder):
        torch.save(models[0][2].state_dict(), f"{folder}/head.pt")
        weights.clear()

    def read(models, folder):
        models.pop()[2].load_state_dict(torch.load(f"{folder}/head.pt"))

    accelerator.register_save_state_pre_hook(write)
    accelerator.register_load_state_pre_hook(read)


def only_the_head(accelerator, model):
    def write(models, weights, folder):
        weights[0] = {key: one for key, one in weights[0].items() if key[0] == "2"}

    accelerator.register_save_state_pre_hook(write)


def edited(accelerator, model):
    def write(models, weights, folder):
        weights[0] = {"2.weight": weights[0]["2.weight"], "2.bias": weights[0]["2.bias"] + 1}

    accelerator.register_save_state_pre_hook(write)


def keeps_its_weights(accelerator, model):
    only_the_head(accelerator, model)
    accelerator.register_load_state_pre_hook(lambda models, folder: models.clear())


def with_hooks(hooks, folder, settings, resumes=True):
    """A frozen base, and a head with two optimizers, of which a later process has another."""
    for seed in (0, 1) if resumes else (0,):
        accelerator, model = Accelerator(cpu=True), mlp()
        model[0].requires_grad_(False)
        model[2] = mlp(seed)[2]
        kind = tierflow.AdamW if settings else torch.optim.AdamW
        model = tierflow.offload(model, **settings) if settings else model
        optimizers = [kind([one], eps=1e-4) for one in model[2].parameters()]
        accelerator.prepare(model, *optimizers)
        hooks(accelerator, model)
        if seed:
            accelerator.load_state(folder, strict=False)
        for step in range(2 * seed, 4):
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            if step == 1:
                accelerator.save_state(folder)
    return model, optimizers[0]


@pytest.mark.parametrize("hooks", [own_files, only_the_head, edited, keeps_its_weights])
def test_hooks_decide_what_is_saved_and_loaded(hooks, tmp_path):
    stock, _ = with_hooks(hooks, tmp_path / "stock", None)
    ours, _ = with_hooks(hooks, tmp_path / "ours", {"device": "cpu"})
    assert_within_rounding(weights(ours), weights(stock))
    sizes = [
        sum(one.stat().st_size for one in (tmp_path / name).rglob("*") if one.is_file())
        for name in ("stock", "ours")
    ]
    assert sizes[1] < sizes[0] + ours[0].weight.nbytes / 2


def test_weights_that_a_hook_loads_get_their_masters_back(tmp_path):
    settings = {"device": "cpu", "dtype": "bf16"}
    runs = (with_hooks(own_files, tmp_path, settings, resumes) for resumes in (False, True))
    assert_same_bits(*(training_state(*one) for one in runs))


@pytest.mark.parametrize("kind", [DistributedType.FSDP, DistributedType.DEEPSPEED])
def test_other_sharding_is_refused(kind):
    accelerator, model = Accelerator(cpu=True), tierflow.offload(mlp(), device="cpu")
    AcceleratorState._shared_state["distributed_type"] = kind
    with pytest.raises(tierflow.UsageError, match=f"set up for {kind.value}"):
        accelerator.prepare(model)


def test_the_example(tmp_path):
    assert_streamed_within_budgets(run_example("with_accelerate.py", tmp_path))
    assert (tmp_path / "out/state/tierflow").is_dir()
