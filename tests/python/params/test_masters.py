"""`tierflow.master`, and what writes to a weight do to it."""

import pytest
import torch

import tierflow
from models import assert_same_bits, mlp, train


def masters_of(model):
    return [tierflow.master(one).cpu().clone() for one in model.parameters()]


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_an_average_that_is_swapped_in_and_out_costs_no_bit(dtype, on_disk):
    def run(swaps):
        model = tierflow.offload(mlp(), dtype=dtype, **on_disk)
        optimizer = tierflow.AdamW(model.parameters(), lr=1e-5)
        for step in range(3):
            train(model, optimizer, steps=1, first=step)
            kept = [one.detach().cpu().clone() for one in model.parameters()]
            for values in ([one / 2 for one in kept], kept) if swaps else ():
                for parameter, new in zip(model.parameters(), values, strict=True):
                    parameter.data.copy_(new)
                    assert values is kept or tierflow.master(parameter).cpu().equal(new.float())
        return masters_of(model)

    assert_same_bits(run(swaps=True), run(swaps=False))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_master_follows_its_parameter(dtype, settings, torch_device):
    model = tierflow.offload(mlp(), dtype=dtype, **settings)
    masters = [tierflow.master(one) for one in model.parameters()]
    assert_same_bits(masters, [one.detach().to(torch_device) for one in mlp().parameters()])
    averages = [one.clone() for one in masters]
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter, dtype=parameter.grad_dtype or torch.float32)
    tierflow.SGD(model.parameters(), lr=2**-20).step()
    for average, master, start in zip(averages, masters, mlp().parameters(), strict=True):
        assert_same_bits(master.cpu(), start.detach() - 2**-20)
        torch.testing.assert_close(
            average.lerp_(master, 0.5).cpu(), start - 2**-21, rtol=0, atol=1e-8
        )


@pytest.mark.parametrize("exclude", [(), "0.weight"])
def test_a_master_and_its_weight_see_each_others_writes(exclude, settings):
    model = tierflow.offload(mlp().bfloat16(), exclude=exclude, **settings)
    weight = model[0].weight
    master = tierflow.master(weight)
    master[3] = 1.001
    with torch.no_grad():
        weight[4] = 2
    assert master[3:5, 0].tolist() == [torch.tensor(1.001).item(), 2]
    assert weight[3:5, 0].tolist() == [1, 2]


def test_a_read_of_a_master_moves_only_what_it_uses(tmp_path):
    model = torch.nn.Linear(1024, 1024)
    expected = model.weight[700].detach().clone()
    tierflow.offload(model, device="cpu", dtype="bf16", host_memory="600KiB", nvme=tmp_path)
    before = sum(tierflow.stats(model).moved_bytes["disk_read"].values())
    assert tierflow.master(model.weight)[700].equal(expected)
    assert 0 < sum(tierflow.stats(model).moved_bytes["disk_read"].values()) - before <= 2 * 4096


def test_only_an_offloaded_parameter_has_a_master():
    model = tierflow.offload(mlp(), device="cpu")
    for tensor in (mlp()[0].weight, model[0].weight[1]):
        with pytest.raises(tierflow.UsageError, match="no master"):
            tierflow.master(tensor)


def test_an_optimizer_for_each_parameter_does_not_plan_for_each(monkeypatch):
    model = torch.nn.ParameterList(torch.ones(8) for _ in range(100))
    tierflow.offload(model, device="cpu")
    plans, session = [], tierflow._offload.members.only_session(model)
    monkeypatch.setattr(session, "make_room", lambda: plans.append(None))
    optimizers = [tierflow.AdamW([one], lr=0.5, weight_decay=0) for one in model]
    sum(one.sum() for one in model).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert len(plans) < 12
    torch.testing.assert_close(torch.stack(list(model)), torch.full((100, 8), 0.5))
