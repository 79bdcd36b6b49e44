"""Ordinary training loops give PyTorch's results, and the same bits in any placement."""

import copy

import pytest
import torch
from torch import nn

import models
import tierflow
from models import assert_same_bits, build, loss_of, masters, mlp, train, weights

FAMILIES = list(models.BUILDERS)
# Adam turns the rounding noise of a gradient that should be zero into a step, unless eps is large.
ADAMW = {"lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1}


def assert_follows(model, reference):
    torch.testing.assert_close(weights(model), weights(reference), rtol=1e-5, atol=2e-6)


def pair(make, settings, torch_device, name="AdamW", options=ADAMW):
    """An offloaded model and a plain one, each with its optimizer."""
    ours, plain = tierflow.offload(make(), **settings), make().to(torch_device)
    return [
        (ours, getattr(tierflow, name)(ours.parameters(), **options)),
        (plain, getattr(torch.optim, name)(plain.parameters(), **options)),
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_fp32_follows_torch(family, settings, torch_device):
    ours, plain = pair(lambda: build(family), settings, torch_device)
    losses = [train(*run, steps=3, micro_batches=2, clip=0.5) for run in (ours, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert_follows(ours[0], plain[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_follows_torch_on_fp32_masters(family, settings):
    model = tierflow.offload(build(family), dtype="bf16", **settings)
    optimizer = tierflow.AdamW(model.parameters(), **ADAMW)
    reference = build(family)
    reference_optimizer = torch.optim.AdamW(reference.parameters(), **ADAMW)
    assert_same_bits(masters(model, optimizer), weights(reference))

    for step in range(3):
        loss_of(model, step).backward()
        for ours, master in zip(model.parameters(), reference.parameters(), strict=True):
            master.grad = ours.grad.float().cpu()
        for run, stepper in ((model, optimizer), (reference, reference_optimizer)):
            nn.utils.clip_grad_norm_(run.parameters(), 0.5)
            stepper.step()
            stepper.zero_grad()
    torch.testing.assert_close(masters(model, optimizer), weights(reference), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_gradients_have_the_bits_of_a_plain_model(family):
    model, plain = tierflow.offload(build(family), dtype="bf16", device="cpu"), build(family)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        theirs.data = ours.detach().clone()
    for run in (model, plain):
        loss_of(run, 0).backward()
        loss_of(run, 1).backward()
    assert_same_bits(*([p.grad.clone() for p in run.parameters()] for run in (model, plain)))


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_placement_changes_no_bit(family, dtype, tmp_path):
    def run(**settings):
        model = tierflow.offload(build(family), dtype=dtype, **settings)
        optimizer = tierflow.AdamW(model.parameters())
        losses = train(model, optimizer, steps=2, micro_batches=2, clip=0.5)
        state = copy.deepcopy(optimizer.state_dict()["state"])
        return (losses, weights(model), state), tierflow.stats(model)

    expected, in_ram = run(device="cpu")
    held = in_ram.held_bytes["host"]
    small = held["weight"] + held["gradient"] + 480 * 1024
    for settings in (
        {"device": "cpu", "threads": 1, "instruction_set": "baseline", "io_engine": "threads"},
        {"device": "sim", "device_memory": "256KiB", "sim": {"seed": 5}},
    ):
        actual, stats = run(host_memory=small, nvme=tmp_path, **settings)
        assert_same_bits(actual, expected)
        assert stats.peak_bytes["host"] <= small
        assert family == "cnn" or stats.held_bytes["disk"]["moment1"] > 0
    actual, stats = run(device="sim", chunk_elements=8192)
    assert_same_bits(actual, expected)
    assert stats.held_bytes["device"] == held


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"betas": (0.3, 0.9), "maximize": True, "eps": 1e-5, "fused": True}),
        ("Adam", {"weight_decay": 0.1, "eps": 1e-5}),
        ("Adam", {"weight_decay": 0.1, "eps": 1e-5, "decoupled_weight_decay": True}),
        ("SGD", {"lr": 0.1, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
        ("SGD", {"lr": torch.tensor(0.1), "momentum": 0.9, "nesterov": True}),
    ],
)
def test_each_rule_follows_torch(name, options, settings, torch_device):
    ours, plain = pair(mlp, settings, torch_device, name, options)
    for run in (ours, plain):
        train(*run, steps=4)
    assert_follows(ours[0], plain[0])
    states = [copy.deepcopy(run[1].state_dict()) for run in (ours, plain)]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    torch.testing.assert_close(states[0]["state"], states[1]["state"], check_device=False)


def test_groups_schedulers_closures_and_evaluation(settings, torch_device):
    results = []
    for library in (tierflow, torch.optim):
        model = (
            tierflow.offload(mlp(), **settings) if library is tierflow else mlp().to(torch_device)
        )
        optimizer = library.AdamW([{"params": model[0].parameters(), "weight_decay": 0.5}], **ADAMW)
        optimizer.add_param_group({"params": model[2].parameters(), "betas": (0.5, 0.9)})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [1e-2, 1e-3], total_steps=5)
        for step in range(4):
            optimizer.step(lambda model=model, step=step: loss_of(model, step).backward())
            scheduler.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            with torch.inference_mode() if step % 2 else torch.no_grad():
                results.append(loss_of(model, 99).item())
    assert results[:4] == pytest.approx(results[4:], rel=1e-5)


def test_frozen_unused_and_later_unfrozen_parameters(settings, torch_device):
    def make():
        model = mlp()
        model.unused = nn.Parameter(torch.ones(5))
        model[0].requires_grad_(False)
        return model

    ours, plain = pair(make, settings, torch_device)
    held = tierflow.stats(ours[0]).held_bytes
    assert sum(tier["moment1"] for tier in held.values()) == 4 * (200 * 96 + 96 + 5)
    for model, optimizer in (ours, plain):
        train(model, optimizer, steps=2)
        model[0].requires_grad_(True)
        train(model, optimizer, steps=2, micro_batches=2)
        assert model.unused not in optimizer.state
        assert optimizer.state[model[0].weight]["step"] == 2
    assert_follows(ours[0], plain[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_under_autocast(reentrant, settings, torch_device):
    ours, plain = pair(mlp, settings, torch_device, "SGD", {"lr": 0.5})
    for model, optimizer in (ours, plain):
        torch.manual_seed(0)
        inputs = torch.randn(4, 96).to(torch_device).requires_grad_()
        with torch.autocast(torch_device.type, torch.bfloat16):
            hidden = torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=reentrant)
            model(hidden).float().square().mean().backward()
        optimizer.step()
    assert_follows(ours[0], plain[0])


def test_autocast_saves_no_copy_of_a_weight_for_backward():
    model = tierflow.offload(mlp(), device="cpu")
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, torch.autocast("cpu", torch.bfloat16):
        loss_of(model, 0)
    large = [tensor for tensor in saved if tensor.numel() == 96 * 200]
    assert large
    assert all(type(tensor) is type(model[0].weight) for tensor in large)


def test_64_micro_batches_in_fp32_match_an_fp32_sum(settings, torch_device):
    model = tierflow.offload(mlp().bfloat16(), grad_dtype="fp32", **settings)
    plain = mlp().bfloat16().to(torch_device)
    sums = [torch.zeros_like(p, dtype=torch.float32) for p in plain.parameters()]
    for seed in range(64):
        loss_of(model, seed).backward()
        gradients = torch.autograd.grad(loss_of(plain, seed), list(plain.parameters()))
        for total, gradient in zip(sums, gradients, strict=True):
            total += gradient
    assert_same_bits([p.grad.clone() for p in model.parameters()], sums)


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [2, "inf"])
def test_clipping_is_exact_and_moves_no_gradient(order, foreach):
    ours, plain = pair(mlp, {"device": "sim", "device_memory": "256KiB"}, "cpu", "SGD", {"lr": 1})
    norms = []
    for model, _ in (ours, plain):
        loss_of(model, 0).backward()
        before = tierflow.stats(ours[0]).moved_bytes
        if foreach:
            gradients = [p.grad for p in model.parameters()]
            each = torch.stack(torch._foreach_norm(gradients, float(order)))
            norms.append(torch.linalg.vector_norm(each, float(order)))
            torch._foreach_mul_(gradients, 0.01 / norms[-1])
        else:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order))
        after = tierflow.stats(ours[0]).moved_bytes
        assert all(after[route]["gradient"] == before[route]["gradient"] for route in after)
    torch.testing.assert_close(*norms)
    for _, optimizer in (ours, plain):
        optimizer.step()
    assert_follows(ours[0], plain[0])


def test_fp16_overflow_skips_the_step_exactly(settings, torch_device):
    def run(overflow_at):
        model = tierflow.offload(mlp(), dtype="fp16", **settings)
        optimizer = tierflow.AdamW(model.parameters())
        scaler = torch.amp.GradScaler(torch_device.type, init_scale=256)
        for step in range(4):
            for factor in [1e30, 1] if step == overflow_at else [1]:
                scaler.scale(loss_of(model, step) * factor).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
                assert scaler.get_scale() == (256 if factor == 1 else 128)
                scaler.update(256.0)
                optimizer.zero_grad()
        return weights(model), copy.deepcopy(optimizer.state_dict()["state"])

    expected = run(overflow_at=None)
    assert_same_bits(run(overflow_at=2), expected)

    plain = mlp()
    optimizer = torch.optim.AdamW(plain.parameters())
    for step in range(4):
        loss_of(plain, step).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    moment = optimizer.state[plain[2].bias]["exp_avg"]
    torch.testing.assert_close(expected[1][3]["exp_avg"], moment, rtol=0.01, atol=1e-6)


def test_a_second_offload_adopts_new_parameters(settings, torch_device):
    ours, plain = pair(mlp, settings, torch_device)
    for model, optimizer in (ours, plain):
        train(model, optimizer, steps=1)
        model.append(nn.Linear(96, 96).to(torch_device))
        if model is ours[0]:
            with pytest.raises(tierflow.UsageError, match="again after adding"):
                optimizer.add_param_group({"params": model[3].parameters()})
            tierflow.offload(model)
        optimizer.add_param_group({"params": model[3].parameters()})
        train(model, optimizer, steps=2)
    assert_follows(ours[0], plain[0])


def test_generation_between_steps(settings, torch_device):
    ours, plain = pair(lambda: build("llama"), settings, torch_device)
    texts = []
    for model, optimizer in (ours, plain):
        train(model, optimizer, steps=1)
        prompt = torch.tensor([[3, 4, 5]], device=model.device)
        texts.append(model.generate(prompt, max_new_tokens=4, do_sample=False).tolist())
    assert texts[0] == texts[1]


def test_a_stock_optimizer_works_too(settings, torch_device):
    ours, plain = tierflow.offload(mlp(), **settings), mlp().to(torch_device)
    for model in (ours, plain):
        train(model, torch.optim.RMSprop(model.parameters(), foreach=True), steps=2)
    assert_follows(ours, plain)
