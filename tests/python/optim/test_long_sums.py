"""The sum of many bf16 micro-batches."""

import pytest
import torch

import tierflow
from models import assert_same_bits, assert_within_budgets, loss_of, mlp
from ranks import run_ranks


def summed(count, first=0, **settings):
    """The gradients of a step, and their sum in fp64."""
    model = tierflow.offload(mlp().bfloat16(), **settings)
    optimizer = tierflow.AdamW(model.parameters())
    exact = {one: torch.zeros(one.shape, dtype=torch.float64) for one in model.parameters()}

    def note(total):
        def add(term):
            total.add_(term.cpu())

        return add

    for one, total in exact.items():
        one.register_hook(note(total))
    for seed in range(first, first + count):
        with model.no_sync() if seed + 1 < first + count else torch.enable_grad():
            loss_of(model, seed).backward()
    found = [one.grad.cpu().clone() for one in exact]
    optimizer.step()
    return model, found, list(exact.values())


def worst_error(found, exact):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, exact, strict=True))


def test_a_thousand_micro_batches_are_within_half_a_percent():
    _, found, exact = summed(1024, device="cpu", exclude=["2.bias"])
    assert worst_error(found, exact) < 0.003


def test_eight_micro_batches_have_pytorchs_bits_and_take_no_room():
    model, found, _ = summed(8, device="cpu", exclude=["2.bias"])
    plain = mlp().bfloat16()
    for seed in range(8):
        loss_of(plain, seed).backward()
    assert_same_bits(found, [one.grad for one in plain.parameters()])
    assert not any(tier["carry"] for tier in tierflow.stats(model).held_bytes.values())


def test_every_placement_gives_the_same_bits(settings, tmp_path):
    device = settings["device"]
    _, expected, exact = summed(24, device=device)
    assert worst_error(expected, exact) < 0.003
    for extra in ({}, {"host_memory": "400KiB", "nvme": tmp_path}):
        model, found, _ = summed(24, **settings, **extra)
        assert_same_bits(found, expected)
        assert_within_budgets(model)
    assert tierflow.stats(model).held_bytes["disk"]["carry"] > 0


@pytest.mark.parametrize("exclude", [[], ["*"]])
@pytest.mark.parametrize(
    "clear", [lambda one: setattr(one, "grad", None), lambda one: one.grad.data.zero_()]
)
def test_a_cleared_sum_leaves_nothing_behind(exclude, clear):
    model = tierflow.offload(mlp().bfloat16(), device="cpu", exclude=exclude)
    for seed in range(12):
        (1000 * loss_of(model, seed)).backward()
    for one in model.parameters():
        clear(one)
    plain = mlp().bfloat16()
    for one in (model, plain):
        loss_of(one, 0).backward()
    assert_same_bits(
        [one.grad.clone() for one in model.parameters()], [one.grad for one in plain.parameters()]
    )


def _on_ranks(rank):
    errors = []
    for stage in (1, 3):
        _, found, exact = summed(64, 1000 * rank, device="cpu", stage=stage, exclude=["2.bias"])
        for total in exact:
            torch.distributed.all_reduce(total.div_(2))
        errors.append(worst_error(found, exact))
    return errors


def test_several_ranks_sum_as_well():
    assert max(map(max, run_ranks(2, _on_ranks))) < 0.004
