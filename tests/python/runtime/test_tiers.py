"""Any field in any tier, under any control flow, gives the bits of the run in RAM."""

import functools

import pytest
import torch
from torch import nn

import tierflow
from models import (
    OTHER_BUILDERS,
    assert_same_bits,
    assert_within_budgets,
    build,
    held,
    loss_of,
    mlp,
    train,
    weights,
)

pytestmark = pytest.mark.filterwarnings("error:tierflow.*tiles")


def run(model, **placement):
    tierflow.offload(model, **placement)
    optimizer = tierflow.AdamW(model.parameters())
    losses = train(model, optimizer, steps=3, micro_batches=2, clip=0.5)
    assert_within_budgets(model)
    return losses, weights(model)


@functools.cache
def in_ram(family, device, dtype):
    return run(build(family), device="cpu" if device == "sim" else device, dtype=dtype)


@pytest.mark.parametrize("family", [*OTHER_BUILDERS, "t5"])
def test_everything_on_disk(family, on_disk, device):
    model = build(family)
    assert_same_bits(run(model, **on_disk), in_ram(family, device, "fp32"))
    fields = tierflow.stats(model).held_bytes["disk"]
    assert all(fields[name] for name in ("weight", "gradient", "moment1", "moment2"))


def generate_between_steps(model, step):
    ids = torch.tensor([[1, 2, step]], device=model.device)
    new = model.generate(ids, max_new_tokens=2, do_sample=False, pad_token_id=0)
    return model(input_ids=new, labels=new).loss


def fail_in_the_middle(model, step):
    layer = model.model.layers[step % 2].mlp.down_proj
    with layer.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        loss_of(model, step)
    with pytest.raises(RuntimeError):
        model.lm_head(torch.ones(3, device=model.device))
    return loss_of(model, step)


def reorder_and_share_layers(model, step):
    layers = model.model.layers
    hidden = torch.ones(4, 64, device=model.device)
    for index in [(0, 1, 0), (1,), (1, 0, 0, 1)][step]:
        hidden = hidden + layers[index].mlp(hidden)
    return hidden.square().mean()


FLOWS = {
    "generate": generate_between_steps,
    "two forwards": lambda model, step: loss_of(model, step) + loss_of(model, step + 9),
    "exception": fail_in_the_middle,
    "shared layers": reorder_and_share_layers,
}


@pytest.mark.parametrize("flow", FLOWS)
def test_control_flow(flow, on_disk, device):
    results = []
    with_activations = on_disk | {"host_memory": "624KiB", "activation_memory": "64KiB"}
    for placement in (with_activations, {"device": device}):
        model = tierflow.offload(build("llama"), **placement)
        optimizer = tierflow.AdamW(model.parameters())
        for step in range(3):
            FLOWS[flow](model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(weights(model))
    assert_same_bits(*results)


def test_frozen_weights_are_never_written_and_get_nothing_else(on_disk):
    model = build("llama").requires_grad_(False)
    model.model.norm.requires_grad_()
    tierflow.offload(model, **on_disk)
    optimizer = tierflow.AdamW(model.parameters())
    before = tierflow.stats(model).moved_bytes
    train(model, optimizer, steps=2)
    with tierflow.materialize(model):
        pass
    stats = tierflow.stats(model)
    assert stats.moved_bytes["disk_write"]["weight"] == before["disk_write"]["weight"]
    assert stats.moved_bytes["disk_read"]["weight"] > before["disk_read"]["weight"]
    assert sum(tier["moment1"] for tier in stats.held_bytes.values()) == 64 * 4


def test_a_rule_without_gradients_that_writes_in_place(on_disk, torch_device):
    ours, plain = tierflow.offload(build("llama"), **on_disk), build("llama").to(torch_device)

    def perturb(model, seed, scale):
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=scale)

    for model in (ours, plain):
        for step in range(2):
            with torch.no_grad():
                perturb(model, step, 1e-3)
                slope = loss_of(model, step)
                perturb(model, step, -2e-3)
                slope -= loss_of(model, step)
                perturb(model, step, 1e-3 - slope.item())
    assert_same_bits(weights(ours), weights(plain))
    assert held(ours) <= 2 * sum(parameter.nbytes for parameter in plain.parameters())


def test_a_student_learns_from_a_streamed_teacher_within_one_budget(on_disk, torch_device):
    def distil(student, teacher, library):
        optimizer = library.SGD(student.parameters(), lr=1.0, momentum=0.5)
        ids, losses = torch.arange(24, device=torch_device).view(2, 12), []
        for _ in range(3):
            loss = (student(ids).logits - teacher(ids).logits).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert losses[-1] < losses[0]
        return weights(student)

    plain = [build("llama").to(torch_device), build("neox").to(torch_device).requires_grad_(False)]
    student = tierflow.offload(build("llama"), **on_disk)
    teacher = tierflow.offload(build("neox").requires_grad_(False), share=student)
    torch.testing.assert_close(distil(student, teacher, tierflow), distil(*plain, torch.optim))
    assert_within_budgets(student)
    assert tierflow.stats(teacher).moved_bytes["disk_read"]["weight"] > 0

    together = held(student)
    tierflow.close(teacher)
    assert held(student) < together
    with pytest.raises(tierflow.UsageError, match="released"):
        loss_of(teacher, 0)
    assert_same_bits(loss_of(student, 0), loss_of(tierflow.unwrap(student).to(torch_device), 0))


def test_one_optimizer_spans_models_that_share(settings):
    first = tierflow.offload(mlp(0), **settings)
    shared = nn.Sequential(first, tierflow.offload(mlp(1), share=first))
    train(shared, tierflow.AdamW(shared.parameters()), steps=3, micro_batches=2, clip=0.5)
    assert_same_bits(weights(shared), run(nn.Sequential(mlp(0), mlp(1)), **settings)[1])
    assert tierflow.offload(mlp(), share=first, dtype="bf16")[0].bias.dtype == torch.bfloat16
    with pytest.raises(tierflow.ConfigError, match=r"host_memory.*share="):
        tierflow.offload(mlp(), share=first, host_memory="1GiB")
