"""Optimizers other than tierflow's own: on masters, with their state in the tiers."""

import copy
import io
import re

import pytest
import torch

import tierflow
from models import assert_same_bits, assert_within_budgets, loss_of, mlp, train, weights
from optimizer_cases import (
    CASES,
    RATE,
    Lion,
    SumsAcross,
    all_state_on_disk,
    assert_follows,
    masters_of,
    run,
    weights_of_each_kind,
)
from ranks import run_ranks
from tierflow._optim import blockwise, exposure
from tierflow._optim.manager import manager_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*casts non-step state")
OF_EACH_WAY = ["AdamW", "Muon", "amsgrad", "transformers", "sums across", "wrapper"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a test model has several, and state moves in the middle of a step."""
    monkeypatch.setattr(blockwise, "BLOCK_ELEMENTS", 32768)
    monkeypatch.setattr(exposure, "MOST_LOOSE_BYTES", 1024)


def start(name, seed=0, dtype="bf16", **settings):
    model = tierflow.offload(weights_of_each_kind(seed), dtype=dtype, **settings)
    return model, CASES[name](list(model))


def reference(name, steps, device="cpu"):
    plain = weights_of_each_kind().to(device)
    run(plain, CASES[name](list(plain)), steps)
    return plain


def real_bytes(optimizers):
    found = torch.utils._pytree.tree_leaves([list(one.state.values()) for one in optimizers])
    return sum(one.nbytes for one in found if type(one) is torch.Tensor)


def test_the_cases_cover_torch_optim():
    kinds = [one for one in vars(torch.optim).values() if isinstance(one, type)]
    assert {one.__name__ for one in kinds} - set(CASES) == {"Optimizer", "LBFGS", "SparseAdam"}


@pytest.mark.parametrize("name", CASES)
def test_each_follows_itself_on_fp32_weights(name, tmp_path):
    model, optimizers = start(name, **all_state_on_disk(tmp_path))
    run(model, optimizers, steps=6)
    assert_follows(masters_of(model), reference(name, steps=6))
    assert real_bytes(optimizers) < 200
    assert tierflow.stats(model).held_bytes["disk"]["remainder"] > 0
    assert_within_budgets(model)


@pytest.mark.cuda
@pytest.mark.parametrize("name", OF_EACH_WAY)
def test_each_way_follows_on_a_gpu(name):
    model, optimizers = start(name, device="cuda")
    run(model, optimizers, steps=3)
    assert_follows(masters_of(model), reference(name, 3, "cuda"))


@pytest.mark.parametrize("name", OF_EACH_WAY)
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_other_types_and_excluded_parameters_follow_too(name, dtype):
    model, optimizers = start(name, dtype=dtype, device="cpu", exclude="4")
    run(model, optimizers, steps=3)
    assert_follows(masters_of(model), reference(name, steps=3))


@pytest.mark.parametrize("name", [*OF_EACH_WAY, "Adagrad", "NAdam"])
@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_resume_in_another_placement_has_the_bits_of_the_unbroken_run(name, through, tmp_path):
    unbroken = start(name, device="cpu")
    run(*unbroken, steps=4)
    model, optimizers = start(name, **all_state_on_disk(tmp_path, "sim"))
    run(model, optimizers, steps=2)
    resumed = start(name, seed=1, **all_state_on_disk(tmp_path))
    if through == "checkpoint":
        tierflow.save(tmp_path / "saved", model, optimizers, background=True)
        run(model, optimizers, steps=1)
        tierflow.synchronize(model)
        tierflow.load(tmp_path / "saved", *resumed)
    else:
        torch.save([one.state_dict() for one in (*optimizers, model)], file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        for one, state in zip((*resumed[1], resumed[0]), saved, strict=True):
            one.load_state_dict(state)
    assert real_bytes(resumed[1]) < 200
    run(*resumed, steps=2, first=2)
    assert_same_bits(masters_of(resumed[0]), masters_of(unbroken[0]))


@pytest.mark.parametrize("name", ["Muon", "amsgrad", "sums across"])
def test_state_moves_to_a_plain_model_and_back(name):
    plain = weights_of_each_kind()
    runs = [start(name, dtype="fp32", device="cpu"), (plain, CASES[name](list(plain)))]
    for step in range(3):
        (model, optimizers), (other, others) = runs[step % 2], runs[1 - step % 2]
        run(model, optimizers, steps=1, first=step)
        for target, source in zip((other, *others), (model, *optimizers), strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_follows(weights(plain).values(), reference(name, steps=3))


@pytest.mark.parametrize("name", ["Muon", "amsgrad"])
def test_each_byte_of_state_is_read_once_and_written_once(name, tmp_path):
    model = torch.nn.ParameterList(torch.randn(64, 128) for _ in range(24))
    model.append(torch.randn(4096))
    tierflow.offload(model, dtype="bf16", **all_state_on_disk(tmp_path))
    optimizers, moved = CASES[name](list(model)), []
    for _ in range(2):
        run(model, optimizers, steps=1)
        tierflow.synchronize(model)
        moved.append(tierflow.stats(model).moved_bytes)
    for field in ("remainder", "moment1"):
        held = tierflow.stats(model).held_bytes["disk"][field]
        for route in ("disk_read", "disk_write"):
            assert moved[1][route][field] - moved[0][route][field] == held > 0


def test_a_stock_adamw_has_the_bits_of_ours_even_if_it_was_made_first(settings):
    def trained(stock):
        model = mlp()
        if not stock:
            tierflow.offload(model, dtype="bf16", **settings)
        optimizer = (torch.optim.AdamW if stock else tierflow.AdamW)(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        calls = []
        optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))
        tierflow.offload(model, dtype="bf16", **settings)
        for step in range(3):
            train(model, optimizer, steps=1, first=step, clip=0.1)
            scheduler.step()
        assert calls == ["before", "after"] * 3
        return masters_of(model.parameters()), tierflow.stats(model).held_bytes

    assert_same_bits(trained(stock=True), trained(stock=False))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "sums across"])
def test_parameters_that_are_not_offloaded_train_beside_those_that_are(name):
    model = weights_of_each_kind()
    tierflow.offload(torch.nn.ParameterList(list(model)[:3]), dtype="bf16", device="cpu")
    run(model, CASES[name](list(model)), steps=3)
    assert_follows([*masters_of(list(model)[:3]), *list(model)[3:]], reference(name, steps=3))


def test_a_stock_adamw_stays_fused_once_the_compiler_has_wrapped_its_helpers():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    model = tierflow.offload(mlp(), device="cpu")
    train(model, optimizer := torch.optim.AdamW(model.parameters()), steps=1)
    assert manager_of(optimizer).is_fused()


def test_eight_micro_batches_take_no_carries_with_any_optimizer():
    model = tierflow.offload(mlp(), device="cpu", dtype="bf16")
    train(model, torch.optim.RMSprop(model.parameters()), steps=2, micro_batches=8)
    assert tierflow.stats(model).held_bytes["host"]["carry"] == 0


def test_two_stock_optimizers_of_one_parameter_each_keep_their_state():
    def trained(model):
        optimizers = [*CASES["Adam"](list(model)), *CASES["SGD"](list(model))]
        run(model, optimizers, steps=3)
        return model

    model = trained(tierflow.offload(weights_of_each_kind(), dtype="bf16", device="cpu"))
    assert_follows(masters_of(model), trained(weights_of_each_kind()))


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.RMSprop, SumsAcross])
def test_a_closure_gets_the_model_as_it_is(kind):
    def losses(model):
        optimizer = kind(model.parameters(), lr=0.5 if kind is torch.optim.LBFGS else 1e-3)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, 0)).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(2)]

    torch.testing.assert_close(losses(tierflow.offload(mlp(), device="sim")), losses(mlp()))
    first, second = losses(tierflow.offload(mlp(), device="cpu", dtype="bf16"))
    assert second < first


def test_a_schedule_free_optimizer_moves_the_masters_when_it_changes_mode():
    class Averaging(SumsAcross):
        @torch.no_grad()
        def eval(self):
            for one in self.param_groups[0]["params"]:
                one.lerp_(self.state[one]["start"], 0.25)

    def trained(model):
        run(model, [optimizer := Averaging(list(model), RATE)], steps=2)
        optimizer.eval()
        return model

    model = trained(tierflow.offload(weights_of_each_kind(), dtype="bf16", device="cpu"))
    assert_follows(masters_of(model), trained(weights_of_each_kind()))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_scaler_that_leaves_its_work_to_a_fused_optimizer_gets_it_done(amsgrad):
    def trained(model):
        optimizer = torch.optim.Adam(model.parameters(), eps=1e-2, fused=True, amsgrad=amsgrad)
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        for factor in (1, torch.inf, 1):
            scaler.scale(loss_of(model, 0) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return weights(model)

    torch.testing.assert_close(trained(tierflow.offload(mlp(), device="cpu")), trained(mlp()))


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "sums across"])
def test_state_that_does_not_fit_is_refused_with_a_budget_that_does(name):
    def begin(host_memory):
        torch.manual_seed(0)
        model = torch.nn.ParameterList(torch.randn(128, 128) for _ in range(6))
        tierflow.offload(model, dtype="bf16", device="cpu", host_memory=host_memory)
        return model, CASES[name](list(model))

    model, optimizers = begin("800KiB")
    before = masters_of(model)
    with pytest.raises(tierflow.CapacityError, match="raise it to") as refusal:
        run(model, optimizers, steps=1)
    assert_same_bits(masters_of(model), before)
    assert not any(optimizers[0].state.values())
    assert optimizers[0].param_groups[0].get("k", 0) == 0
    run(*begin(re.search(r'raise it to "(\w+)"', str(refusal.value))[1]), steps=2)


class NeedsAddresses(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].grad.data_ptr()
        self.param_groups[0]["params"][0].data_ptr()


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda one: NeedsAddresses(one, lr=1), tierflow.UsageError, "address"),
        (lambda one: torch.optim.SGD(one, differentiable=True), tierflow.UsageError, "different"),
        (torch.optim.SparseAdam, RuntimeError, "dense gradients"),
    ],
)
def test_one_that_cannot_run_raises_and_changes_no_weight(make, error, cause):
    model = tierflow.offload(weights_of_each_kind(), dtype="bf16", device="cpu")
    with pytest.raises(error, match=cause):
        run(model, [make(list(model))], steps=1)
    assert_same_bits(masters_of(model), [one.detach() for one in weights_of_each_kind()])
    assert {one.dtype for one in model} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("make", "make_plain"),
    [
        (lambda one: [tierflow.Lion(one, RATE, weight_decay=9)], lambda one: [Lion(one, RATE, 9)]),
        (lambda one: [tierflow.AdamW(one, RATE, (0.9, 0.5), amsgrad=True)], CASES["amsgrad"]),
    ],
)
def test_lion_and_amsgrad_follow_their_definitions(make, make_plain, on_disk, tmp_path):
    model = tierflow.offload(weights_of_each_kind(), dtype="bf16", **on_disk)
    run(model, optimizers := make(list(model)), steps=2)
    tierflow.save(tmp_path / "saved", model, optimizers)
    tierflow.load(tmp_path / "saved", model, optimizers := make(list(model)))
    run(model, optimizers, steps=2, first=2)
    run(plain := weights_of_each_kind(), make_plain(list(plain)), steps=4)
    assert_follows(masters_of(model), plain)
    assert not any(fields["moment2"] for fields in tierflow.stats(model).held_bytes.values())


def _on_ranks(rank, folder):
    results = []
    for name, stage in (("Muon", 1), ("Muon", 2), ("Muon", 3), ("sums across", 3)):
        settings = {"device": "cpu", "stage": stage, "host_memory": "2MiB", "nvme": folder}
        model, optimizers = start(name, **settings)
        run(model, optimizers, steps=2)
        tierflow.save(folder / f"{name} {stage}", model, optimizers)
        model, optimizers = start(name, seed=1, **settings | {"stage": stage % 3 + 1})
        tierflow.load(folder / f"{name} {stage}", model, optimizers)
        run(model, optimizers, steps=2, first=2)
        results.append((name, stage, masters_of(model)))
    with pytest.raises(tierflow.UsageError, match="LBFGS"):
        torch.optim.LBFGS(list(model)).step(lambda: 0)
    return results


def test_ranks_step_whole_matrices_and_their_checkpoints_reshard(tmp_path):
    first, second = run_ranks(2, _on_ranks, tmp_path)
    for (name, stage, masters), (_, _, others) in zip(first, second, strict=True):
        assert_follows(masters, reference(name, steps=4))
        tierflow.load(tmp_path / f"{name} {stage}", *(alone := start(name, 1, device="cpu")))
        run(*alone, steps=2, first=2)
        assert_same_bits(masters, others)
        assert_same_bits(masters, masters_of(alone[0]))
