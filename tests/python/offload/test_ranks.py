"""Several ranks train one model."""

import contextlib
import copy
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import models
import tierflow
from ranks import run_ranks
from tierflow._runtime import transport as _transport

STAGES = (1, 2, 3)
STEPS = 3


class Branching(nn.Module):
    """Odd sizes, tied, frozen and unused weights, and experts that only some ranks pick."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(501, 67)
        self.frozen = nn.Linear(67, 67).requires_grad_(False)
        self.experts = nn.ModuleList(nn.Linear(67, 67) for _ in range(5))
        self.unused = nn.Linear(3, 1)
        self.wide = nn.Sequential(nn.Linear(67, 777), nn.Tanh(), nn.Linear(777, 67))
        self.head = nn.Linear(67, 501, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(67))
        self.reentrant = None

    def forward(self, seed):
        ids = torch.randint(501, (8,), generator=torch.Generator().manual_seed(seed))
        hidden = self.frozen(self.embed(ids)) + self.shift
        for expert in self.experts[seed % 5 : seed % 5 + seed % 3]:
            hidden = expert(hidden)
        if self.reentrant is None:
            hidden = self.wide(hidden)
        else:
            hidden = checkpoint(self.wide, hidden, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(hidden).float(), ids.roll(1))


def train(model, optimizer, ranks, size, steps=range(STEPS)):
    """Two micro-batches of each of `ranks`, weighted so that their mean is that of all `size`."""
    norms = []
    for step in steps:
        for micro_batch in range(2):
            is_last = micro_batch == 1
            with contextlib.nullcontext() if is_last else model.no_sync():
                for rank in ranks:
                    seed = (2 * step + micro_batch) * size + rank
                    (model(seed) / len(ranks)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 20.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def adamw(model, kind=tierflow.AdamW, **options):
    # A large eps keeps rounding in tiny gradients from turning into whole steps.
    return kind(model.parameters(), lr=0.01, eps=1e-3, **options)


def alone(size):
    model = Branching()
    model.no_sync = contextlib.nullcontext
    norms = train(model, adamw(model, torch.optim.AdamW), range(size), size)
    return norms, models.weights(model)


def placement(rank, number, folder):
    """Ranks may differ in their budgets and folders."""
    device = ("cpu", "sim")[number % 2]
    host_bytes = (1600 + 400 * rank) * 1024
    nvme = folder / str(rank)
    nvme.mkdir(exist_ok=True)
    return {"device": device, "device_memory": "1500KiB", "host_memory": host_bytes, "nvme": nvme}


def each_stage(rank, size, folder):
    results = []
    for stage in STAGES:
        model = Branching(seed=rank)
        model.reentrant = (None, True, False)[(stage + size) % 3]
        exclude = ["experts.1", "frozen", "wide.0.bias"] if stage != size else None
        tierflow.offload(
            model, stage=stage, exclude=exclude, **placement(rank, stage + size, folder)
        )
        norms = train(model, adamw(model), [rank], size)
        assert model.unused.weight.grad is None
        models.assert_within_budgets(model)
        results.append((norms, models.weights(tierflow.unwrap(model))))
    return results


@pytest.mark.parametrize("size", [2, 3, 4])
def test_each_stage_follows_one_process_on_the_joined_batch(size, tmp_path):
    first, *others = run_ranks(size, each_stage, size, tmp_path)
    for result in first:
        torch.testing.assert_close(result, alone(size), rtol=2e-4, atol=2e-5)
    for other in others:
        models.assert_same_bits(other, first)


def against_pytorch(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def run(model, optimizer):
        for step in range(STEPS):
            ids = torch.randint(97, (2, 12), generator=torch.manual_seed(2 * step + rank))
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    plain = models.build("llama")
    optimizer = adamw(plain, ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    run(nn.parallel.DistributedDataParallel(plain), optimizer)
    ours = []
    for stage in STAGES:
        with tierflow.init(device="cpu", stage=stage, host_memory="4MiB"):
            model = models.build("llama")
        run(model, adamw(model))
        ours.append(models.weights(model))
        torch.testing.assert_close(ours[-1], models.weights(plain), rtol=1e-4, atol=1e-6)
    models.assert_same_bits(ours[1:], ours[:-1])

    for family in ("mixtral", "mixtral by slices"):
        plain = models.build(family)
        model = tierflow.offload(copy.deepcopy(plain), device="cpu", host_memory="2MiB")
        for seed in range(2):
            (models.loss_of(plain, seed) / 2).backward()
        models.loss_of(model, rank).backward()
        for one, other in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(one.grad.clone(), other.grad)


def test_the_stages_agree_with_each_other_and_with_pytorch():
    run_ranks(2, against_pytorch)


def measure(rank):
    results = []
    for stage in STAGES:
        layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(24))).bfloat16()
        model = tierflow.offload(layers, device="cpu", stage=stage, host_memory="16MiB")
        optimizer, sent = adamw(model), []
        for _ in range(3):
            model(torch.ones(1, 256, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            sent.append(sum(tierflow.stats(model).moved_bytes["send"].values()))
        count = sum(one.numel() for one in model.parameters())
        results.append((models.held(model) / count, (sent[2] - sent[1]) / count))
        tierflow.synchronize(model)
    return results


def test_bytes_held_and_sent_follow_the_zero_paper():
    all_reduce = 2 * 2 * (3 - 1) / 3
    for held, sent in (zip(*one, strict=True) for one in run_ranks(3, measure)):
        assert held == pytest.approx((4 + 10 / 3, 2 + 12 / 3, 14 / 3), rel=0.01)
        assert sent[:2] == pytest.approx((all_reduce, all_reduce), rel=0.01)
        assert all_reduce < sent[2] <= 1.5 * all_reduce


def state_of(model, optimizer):
    state = optimizer.state_dict()["state"]
    return models.weights(model), {
        index: {key: value.clone() for key, value in entry.items()}
        for index, entry in state.items()
    }


def bf16_run(stage, **settings):
    model = tierflow.offload(Branching(stage), dtype="bf16", stage=stage, **settings)
    model.shift = model.shift.bfloat16()
    return model, adamw(model)


def save_on_three(rank, folder):
    model, optimizer = bf16_run(3, **placement(rank, 1, folder))
    train(model, optimizer, [rank], 3)
    tierflow.save(folder / "saved", model, optimizer, extra={"rank": rank})
    tierflow.export(model, folder / "exported")
    saved = state_of(model, optimizer)
    train(model, optimizer, [rank], 3, [STEPS])

    again, its_optimizer = bf16_run(2, device="cpu")
    tierflow.load(folder / "saved", again, its_optimizer)
    train(again, its_optimizer, [rank], 3, [STEPS])
    torch.testing.assert_close(models.weights(again), models.weights(model), rtol=0.01, atol=1e-3)
    return saved


def resume(rank, size, folder):
    model, optimizer = bf16_run(1, device="cpu")
    assert tierflow.load(folder / "saved", model, optimizer) == {"rank": 0}
    loaded = state_of(model, optimizer)
    # Through state_dict, with the optimizer's first, whose remainders then wait for the weights.
    other, its_optimizer = bf16_run(3, device="cpu")
    its_optimizer.load_state_dict(optimizer.state_dict())
    other.load_state_dict(model.state_dict())
    models.assert_same_bits(state_of(other, its_optimizer), loaded)
    train(model, optimizer, [rank], size, [STEPS])
    return loaded


def test_a_checkpoint_from_three_ranks_resumes_on_two_and_on_one(tmp_path):
    saved, *_ = run_ranks(3, save_on_three, tmp_path)
    for loaded in (*run_ranks(2, resume, 2, tmp_path), resume(0, 1, tmp_path)):
        models.assert_same_bits(loaded, saved)
    exported = models.tensors_in(tmp_path / "exported")
    models.assert_same_bits({name: exported[name] for name in saved[0]}, saved[0])


def one_rank_alone(rank, folder):
    plain = models.build("llama")
    model = tierflow.from_pretrained(type(plain), folder / "base", device="cpu")
    assert models.held(model) < 0.51 * sum(one.nbytes for one in plain.parameters())
    if rank == 0:
        prompt = torch.tensor([[1, 2, 3]])
        assert torch.equal(*(one.generate(prompt, max_new_tokens=4) for one in (model, plain)))
        model.save_pretrained(folder / "again")
    tierflow.synchronize(model)
    dist.barrier()
    models.assert_same_bits(models.tensors_in(folder / "again"), plain.state_dict())

    half = tierflow.offload(models.mlp(), device="cpu", dtype="fp16")
    optimizer, scaler = adamw(half), torch.amp.GradScaler("cpu", init_scale=4.0)
    for overflows in (True, False):
        before = models.weights(half)
        loss = models.loss_of(half, rank) * (1e9 if overflows and rank == 1 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert torch.equal(before["0.weight"], half[0].weight) == overflows
    return scaler.get_scale()


def test_one_rank_may_read_alone_and_its_overflow_skips_the_step_on_all(tmp_path):
    models.build("llama").save_pretrained(tmp_path / "base")
    assert run_ranks(2, one_rank_alone, tmp_path) == [2.0, 2.0]


def transfers_keep_apart_from_the_users_collectives(rank):
    """The group that GPUs use, with the two kinds in another order on each rank."""
    groups = [dist.group.WORLD, _transport.group_for_gpus(dist.group.WORLD)]
    assert _transport.group_for_gpus(dist.group.WORLD) is groups[1]
    values = [torch.tensor([1.0]), torch.tensor([10.0])]
    order = (rank, 1 - rank)
    for work in [dist.all_reduce(values[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    assert values == [2, 20]


def refusals(rank):
    transfers_keep_apart_from_the_users_collectives(rank)
    with pytest.raises(tierflow.UsageError, match=r"weight of shape \(4, 6\).*rank 1.*\(6, 4\)"):
        tierflow.offload(nn.Linear(*((6, 4), (4, 6))[rank]), device="cpu")
    with pytest.raises(tierflow.UsageError, match=r"BF16.*rank 1.* F16"):
        tierflow.offload(models.mlp(), device="cpu", dtype=("bf16", "fp16")[rank])
    with pytest.raises(tierflow.ConfigError, match="one stage"):
        tierflow.offload(models.mlp(), device="cpu", stage=1 + rank)
    with pytest.raises(tierflow.CapacityError, match="host_memory"):
        tierflow.offload(models.mlp(), device="cpu", host_memory=(1 << 30, 4096)[rank])

    model = tierflow.offload(models.mlp(), device="cpu")
    with pytest.raises(tierflow.UsageError, match="drop the DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(model)
    with pytest.warns(UserWarning), pytest.raises(tierflow.UsageError, match="has a graph"):
        models.loss_of(model, rank).backward(create_graph=True)
    model.zero_grad()

    optimizer = tierflow.SGD(model.parameters(), lr=1 + rank)
    models.loss_of(model, rank).backward()
    with pytest.raises(tierflow.UsageError, match=r"lr=1 .*lr=2 "):
        optimizer.step()
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step()
    plain = models.mlp()
    sum(models.loss_of(plain, seed) / 2 for seed in range(2)).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    torch.testing.assert_close(models.weights(model), models.weights(plain))

    models.loss_of(model, rank).backward()
    if rank == 1:
        optimizer.zero_grad()
    models.loss_of(model, rank).backward()
    with pytest.raises(tierflow.UsageError, match="have not zeroed the gradient"):
        optimizer.step()
    optimizer.zero_grad()
    adamw(model).step()  # No rank has a gradient.
    torch.testing.assert_close(models.weights(model), models.weights(plain))

    with pytest.raises(tierflow.RankError, match="out of step"):
        if rank == 1:
            models.loss_of(model, rank).backward()
        optimizer.step()

    own, _ = dist.new_subgroups(1)
    model = tierflow.offload(models.mlp(rank), device="cpu", process_group=own)
    models.assert_same_bits(models.weights(model), models.weights(models.mlp(rank)))


def test_ranks_that_disagree_all_raise():
    run_ranks(2, refusals)


def buffers_as_under_data_parallel(rank):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        model.register_buffer("own", torch.zeros(2))
        model._ddp_params_and_buffers_to_ignore = ["own"]
        return model

    plain, ours = build(), tierflow.offload(build(), device="cpu")
    wrapped, outputs = nn.parallel.DistributedDataParallel(plain), []
    for model, bare, library in ((ours, ours, tierflow), (wrapped, plain, torch.optim)):
        optimizer = library.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(rank)
        bare.own += rank
        for _ in range(3):
            with model.no_sync():
                model(torch.randn(8, 8)).square().mean().backward()
            model(torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            outputs.append((model.eval()(torch.ones(1, 8)), dict(bare.named_buffers())))
        tierflow.synchronize(ours)
    torch.testing.assert_close(*outputs)

    # A graph that has saved the statistics outlives their update, and sizes may differ.
    ours[1].running_mean = torch.full((8,), float(rank))
    ours[1].num_batches_tracked = torch.zeros(1 + rank)
    for loss in [ours(torch.ones(2, 8)).sum() for _ in range(2)]:
        loss.backward()
    assert not ours[1].running_mean.any()
    assert len(ours[1].num_batches_tracked) == 1 + rank


def gradients_in_hooks_and_buffers(rank, stage):
    """The ranks' gradients are 1 and 3."""

    def start():
        model = nn.ParameterList([torch.zeros(70), torch.zeros(70)])
        return model, tierflow.SGD(
            tierflow.offload(model, device="cpu", stage=stage).parameters(), 1
        )

    def backward(model):
        sum(one.sum() for one in model).mul(1 + 2 * rank).backward()

    model, optimizer = start()
    for one in model:
        one.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
    for step in range(1, 4):
        backward(model)
        assert [(one.grad, one[0].item()) for one in model] == [(None, -2 * step)] * 2

    # One that is cleared before its turn in the same pass starts from zero.
    model, optimizer = start()
    backward(model)
    model[1].register_post_accumulate_grad_hook(lambda _: setattr(model[0], "grad", None))
    backward(model)
    assert [one.grad[0].item() for one in model] == [2, 4]

    model, optimizer = start()
    own, flat, memory = torch.zeros(70), torch.zeros(100), torch.full((70,), float(rank))
    model[0].grad, model[1].grad, model[1].data = own, flat[30:], memory
    for step in range(1, 3):
        own.zero_(), flat.zero_()
        backward(model)
        optimizer.step()
        assert (own[0], flat[30], model[0][0], memory[0]) == (2, 2, -2 * step, -2 * step)
    tierflow.synchronize(model)


def state_beside_the_weights(rank):
    buffers_as_under_data_parallel(rank)
    for stage in STAGES:
        gradients_in_hooks_and_buffers(rank, stage)

    model = models.mlp(rank)
    held = model.state_dict() if rank == 1 else None
    models.train(tierflow.offload(model, device="cpu"), adamw(model), 2)
    dist.barrier()
    ours = models.weights(model)
    models.assert_same_bits(dict(held or ours), ours)
    tierflow.synchronize(model)

    table = tierflow.offload(nn.Embedding(5, 4, sparse=True), device="cpu")
    table(torch.tensor([rank])).sum().backward()
    with pytest.raises(tierflow.UsageError, match="SparseAdam"):
        torch.optim.SparseAdam(table.parameters()).step()
    tierflow.synchronize(model)


def test_buffers_hooks_and_shared_memory_agree_across_ranks():
    run_ranks(2, state_beside_the_weights, timeout_seconds=60)


def loses_a_rank(rank):
    model = tierflow.offload(models.mlp(), device="cpu")
    optimizer = adamw(model)
    models.train(model, optimizer, 1)
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(tierflow.RankError, match="lost the other ranks"):
        models.train(model, optimizer, 1)


def test_a_rank_that_dies_ends_the_others():
    run_ranks(3, loses_a_rank, timeout_seconds=20, may_die=[1])
