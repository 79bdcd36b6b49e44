"""The engine against plain PyTorch. bench/step compares it with DeepSpeed itself."""

import argparse
import copy
import math
import types

import pytest
import torch
import torch.distributed as dist

import tierflow
from models import assert_same_bits, assert_within_budgets, loss_of, masters, mlp, weights
from ranks import run_ranks
from tierflow import CheckpointError, ConfigError, UsageError, deepspeed

# The large eps keeps Adam from magnifying the rounding of tiny gradients.
ADAM = {"lr": 1e-2, "betas": [0.8, 0.9], "eps": 1e-4, "weight_decay": 0.1}
WARMUP = {"warmup_min_lr": 1e-3, "warmup_max_lr": 1e-2, "warmup_num_steps": 3}
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "optimizer": {"type": "Adam", "params": ADAM},
    "scheduler": {"type": "WarmupLR", "params": {**WARMUP, "warmup_type": "linear"}},
    "zero_optimization": {"stage": 3},
}
RATES = [1e-3, 1e-3, 4e-3, 7e-3, 1e-2, 1e-2]
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}


@pytest.fixture(autouse=True)
def no_process_group_afterwards():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


def start(changes=None, model=None, device="cpu", **arguments):
    config = CONFIG | (changes or {})
    return deepspeed.initialize(model=model or mlp(), config=config, device=device, **arguments)[0]


def run(engine, steps, overflows=()):
    losses = []
    for _ in range(steps * engine.gradient_accumulation_steps()):
        loss = loss_of(engine.module, engine.micro_steps)
        engine.backward(loss * (math.inf if engine.global_steps in overflows else 1))
        engine.step()
        losses.append(loss.item())
    return losses


def run_plain(model, optimizer, rates):
    losses = []
    for step, rate in enumerate(rates):
        for index in range(2):
            loss = loss_of(model, 2 * step + index)
            (loss / 2).backward()
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses


def assert_follows(engine, make_optimizer, rates):
    plain = mlp().to(engine.device)
    expected = run_plain(plain, make_optimizer(plain.parameters()), rates)
    assert run(engine, len(rates)) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(engine.module), weights(plain), rtol=1e-5, atol=1e-6)


def adamw(parameters):
    return torch.optim.AdamW(parameters, **ADAM)


def test_it_follows_a_plain_run_within_its_budgets(on_disk):
    engine = start(**on_disk)
    assert_follows(engine, adamw, RATES)
    assert (engine.global_steps, engine.global_samples) == (6, 48)
    assert engine.get_global_grad_norm() > 0.1
    assert tierflow.stats(engine.module).peak_bytes["disk"] > 0
    assert_within_budgets(engine.module)


@pytest.mark.parametrize(
    ("kind", "params", "plain"),
    [
        ("Adam", ADAM | {"adam_w_mode": False}, lambda p: torch.optim.Adam(p, **ADAM)),
        ("AdamW", {"eps": 1e-4}, lambda p: torch.optim.Adam(p, eps=1e-4)),
        ("SGD", {"momentum": 0.9}, lambda p: torch.optim.SGD(p, momentum=0.9)),
        ("Adam", ADAM | {"amsgrad": True}, lambda p: torch.optim.AdamW(p, amsgrad=True, **ADAM)),
        ("RMSprop", {"lr": 1e-3, "eps": 1e-3}, lambda p: torch.optim.RMSprop(p, 1e-3, eps=1e-3)),
    ],
)
def test_optimizers_have_deepspeeds_meaning(kind, params, plain):
    assert_follows(start({"optimizer": {"type": kind, "params": params}}), plain, RATES)


@pytest.mark.parametrize(("name", "moment_bytes"), [("Lion", 4), ("paged_lion_8bit", 1)])
def test_lion_and_the_8_bit_names_are_ours(name, moment_bytes):
    engine = start({"optimizer": {"type": name, "params": {"lr": 1e-4, "betas": [0.9, 0.9]}}})
    engine.backward(loss_of(engine.module, 0))
    engine.step()
    assert type(engine.optimizer) is tierflow.Lion
    held = sum(one["moment1"] for one in tierflow.stats(engine.module).held_bytes.values())
    assert held // sum(one.numel() for one in engine.module.parameters()) == moment_bytes


class FusedAdam(torch.optim.Optimizer):
    """Has the name and the groups of DeepSpeed's and Apex's."""

    def __init__(self, parameters, adam_w_mode=True, bias_correction=True):
        super().__init__(parameters, ADAM | {"bias_correction": bias_correction})
        self.adam_w_mode = adam_w_mode


@pytest.mark.parametrize(
    ("own", "plain"),
    [
        (adamw, adamw),
        (FusedAdam, adamw),
        (lambda p: FusedAdam(p, adam_w_mode=False), lambda p: torch.optim.Adam(p, **ADAM)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_scripts_own_optimizer_and_scheduler_move_onto_the_runtime(own, plain):
    model = mlp()
    optimizer = own(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    engine = start(model=model, optimizer=optimizer, lr_scheduler=scheduler)
    assert engine.optimizer is optimizer
    assert isinstance(optimizer, tierflow.AdamW | tierflow.Adam)
    assert_follows(engine, plain, [1e-2, 5e-3, 2.5e-3])


@pytest.mark.parametrize("own", [adamw, FusedAdam])
def test_an_optimizer_that_has_stepped_keeps_its_state(own):
    plain, model = mlp(), mlp()
    plain_optimizer, optimizer = adamw(plain.parameters()), own(model.parameters())
    run_plain(plain, plain_optimizer, [1e-2, 1e-2])
    model.load_state_dict(plain.state_dict())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        optimizer.state[ours] = copy.deepcopy(plain_optimizer.state[theirs])
        if own is FusedAdam:
            optimizer.state[ours]["step"] = 2
    engine = start({"scheduler": None}, model, optimizer=optimizer)
    expected = run_plain(plain, plain_optimizer, [1e-2, 1e-2])
    assert run(engine, 2) == pytest.approx(expected, rel=1e-5)


def test_factories_and_a_model_that_was_built_into_the_tiers():
    with tierflow.init(device="cpu"):
        model = mlp()
    with pytest.raises(ConfigError, match=r"dtype=torch\.bfloat16, and the model is offloaded"):
        start(BF16, tierflow.offload(mlp(), device="cpu", dtype="fp16"))
    engine = start(
        model=model,
        optimizer=adamw,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    assert_follows(engine, adamw, [1e-2, 5e-3])


@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_max_lr": 1}, [0, 0, 0.5, 0.792481, 1, 1]),
        (
            "WarmupDecayLR",
            {"warmup_num_steps": 2, "warmup_max_lr": 1, "total_num_steps": 4},
            [0, 0, 1, 1, 0.5, 0, 0],
        ),
        (
            "WarmupCosineLR",
            {"warmup_num_steps": 2, "total_num_steps": 5, "cos_min_ratio": 0},
            [0, 0, 0.01, 0.0075, 0.0025, 0],
        ),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, [1, 1.5, 2]),
        (
            "OneCycle",
            {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2},
            [1, 2, 3, 2, 1, 1],
        ),
        ("StepLR", {"step_size": 2}, [0.01, 0.01, 0.001]),
    ],
)
def test_schedules(kind, params, rates):
    engine = start({"scheduler": {"type": kind, "params": params}})
    for rate in rates:
        assert engine.get_lr() == [pytest.approx(rate)]
        engine.optimizer.step()
        engine.lr_scheduler.step()


def test_bf16_resumes_bit_for_bit_under_another_placement(on_disk, device, tmp_path):
    engine = start(BF16, **on_disk)
    run(engine, 2)
    engine.save_checkpoint(tmp_path / "run", client_state={"epoch": 7})
    expected = run(engine, 3)

    resumed = start(BF16, mlp(seed=1), device)
    path, client_state = resumed.load_checkpoint(tmp_path / "run")
    assert (path, client_state) == (str(tmp_path / "run" / "global_step2"), {"epoch": 7})
    assert run(resumed, 3) == expected
    assert_same_bits(*(masters(one.module, one.optimizer) for one in (resumed, engine)))


def test_fp16_skips_an_overflow_and_resumes_with_its_loss_scale(tmp_path):
    engine = start(FP16)
    before = weights(engine.module)
    run(engine, 2, overflows=(0, 1))
    assert_same_bits(weights(engine.module), before)
    assert (engine.skipped_steps, engine.optimizer.cur_scale) == (2, 128)
    assert engine.optimizer.overflow
    assert not engine.was_step_applied()

    engine.micro_steps, plain = 0, mlp()
    expected = run_plain(plain, adamw(plain.parameters()), RATES[:2])
    assert run(engine, 2) == pytest.approx(expected, rel=2**-10)
    engine.save_checkpoint(tmp_path, "tag")
    resumed = start(FP16, mlp(seed=1))
    resumed.load_checkpoint(tmp_path, "tag")
    engine.micro_steps = resumed.micro_steps
    assert run(resumed, 2) == run(engine, 2)
    assert resumed.optimizer.cur_scale == engine.optimizer.cur_scale == 256


def test_the_loss_scale_does_not_reach_the_update():
    fixed = {"fp16": {"enabled": True, "loss_scale": 1024}, "gradient_clipping": 0}
    engines = start(fixed), start()
    for engine in engines:
        run(engine, 1)
    ours, unscaled = (engine.get_global_grad_norm() for engine in engines)
    assert ours == pytest.approx(unscaled, rel=2**-8)


def test_a_gradient_that_is_never_finite_warns_or_raises():
    with pytest.warns(UserWarning, match="step 1 is skipped"):
        run(start(BF16), 1, overflows=[0])
    with pytest.raises(UsageError, match="min_loss_scale"):
        run(start(FP16), 12, overflows=range(12))


def test_checkpoint_folders(tmp_path):
    engine = start(BF16)
    with pytest.warns(UserWarning, match="no `latest`"):
        assert engine.load_checkpoint(tmp_path) == (None, None)
    run(engine, 1)
    engine.save_checkpoint(tmp_path)
    engine.save_16bit_model(tmp_path)
    assert_same_bits(dict(torch.load(tmp_path / "pytorch_model.bin")), weights(engine.module))

    (tmp_path / "latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    other = start(BF16, mlp(seed=1))
    other.load_checkpoint(tmp_path, load_module_only=True)
    assert_same_bits(weights(other.module), weights(engine.module))
    assert (other.global_steps, other.optimizer.state) == (0, {})

    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "mp_rank_00_model_states.pt").touch()
    for call in (engine.load_checkpoint, engine.save_checkpoint):
        with pytest.raises(CheckpointError, match="written by DeepSpeed"):
            call(tmp_path, "theirs")
    with pytest.raises(CheckpointError, match="cannot write"):
        engine.save_16bit_model(tmp_path / "latest")
    engine.backward(loss_of(engine.module, 0))
    with pytest.warns(UserWarning, match="holds no gradients"):
        engine.save_checkpoint(tmp_path)


def test_the_command_line_the_loader_and_auto(tmp_path):
    pytest.importorskip("hjson")
    (tmp_path / "ds.json").write_text(
        '{"train_batch_size": 6, "gradient_accumulation_steps": 2, "gradient_clipping": "auto",'
        ' "steps_per_print": 5, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}'
    )
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(tmp_path / "ds.json")])
    with pytest.raises(ConfigError, match=r'ds\.json: optimizer\.params\.lr is "auto"'):
        deepspeed.initialize(args, mlp())
    engine, _, loader, scheduler = deepspeed.initialize(
        args, mlp(), training_data=range(9), auto={"lr": 0.25}, device="cpu"
    )
    assert (engine.get_lr(), engine.gradient_clipping(), scheduler) == ([0.25], 1, None)
    assert [len(batch) for batch in loader] == [3, 3, 3]
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(9))
    assert any("steps_per_print" in note for note in tierflow.stats(engine.module).notes)


def test_gpt_neoxs_call():
    config = CONFIG | {"fp16": {"fp16": True, "enabled": True}}
    args, model = types.SimpleNamespace(deepspeed_config=config), mlp()
    mpu = types.SimpleNamespace(get_model_parallel_world_size=lambda: 1)
    call = {"args": args, "model": model, "dist_init_required": False, "mpu": mpu, "device": "cpu"}
    with pytest.raises(ConfigError, match="configuration once"):
        deepspeed.initialize(**call, config_params=CONFIG)
    groups = [{"params": [model[0].weight]}, {"params": [model[0].bias], "weight_decay": 0}]
    engine, optimizer, _, _ = deepspeed.initialize(
        **call, optimizer=FusedAdam(groups), config_params=config
    )
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
    assert engine(torch.ones(96).half()).dtype == torch.float16


def own(kind, **options):
    return lambda model: {"optimizer": kind(model.parameters(), **options)}


def split(_):
    return {"mpu": types.SimpleNamespace(get_model_parallel_world_size=lambda: 2)}


@pytest.mark.parametrize(
    ("changes", "arguments", "cause"),
    [
        ({"train_batch_size": 9}, None, r"train_batch_size \(9\) must be the product"),
        ({"train_micro_batch_size_per_gpu": "auto"}, None, 'per_gpu is "auto"'),
        ({"optimizer": {"type": "Lamb"}}, None, 'optimizer.type is "Lamb"'),
        ({"optimizer": {"type": "Adam", "params": {"ep": 1}}}, None, "did you mean eps"),
        ({"optimizer": {"type": "Adam", "params": {"capturable": True}}}, None, "capturable"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, None, "needs scheduler.params.total_num"),
        ({"optimizer": {"type": "Adam", "params": {"lr": None}}}, None, "lr must be a number"),
        ({"scheduler": {"params": WARMUP}}, None, "params and no type"),
        ({"scheduler": {"type": "Warmup"}}, None, "unknown scheduler.type"),
        ({"zero_optimization": {"zenflow": {}}}, None, "zenflow"),
        ({}, own(FusedAdam, bias_correction=False), "bias_correction"),
        ({}, split, "model-parallel size"),
    ],
)
def test_what_cannot_be_followed_raises_before_the_model_is_touched(changes, arguments, cause):
    model = mlp()
    with pytest.raises(tierflow.Error, match=cause):
        start(changes, model, **(arguments(model) if arguments else {}))
    assert type(model[0].weight) is torch.nn.Parameter


def test_calls_that_go_around_the_engine_raise():
    engine = start()
    loss_of(engine.module, 0).backward()
    with pytest.raises(UsageError, match=r"use engine\.backward"):
        engine.step()
    engine.zero_grad()

    for owner in (engine, engine.module, engine.optimizer):
        engine.backward(loss_of(engine.module, 0))
        with pytest.raises(UsageError, match=r"call engine\.step"):
            engine.optimizer.step()
        owner.zero_grad()
        with pytest.raises(UsageError, match="zero_grad has dropped"):
            engine.step()
    assert_follows(engine, adamw, RATES)


@pytest.mark.parametrize("exclude", [None, "2.bias"])
def test_a_parameter_that_a_batch_did_not_use_is_updated_with_a_zero_gradient(exclude):
    engine, plain = start({"gradient_accumulation_steps": 1}, exclude=exclude), mlp()
    optimizer = adamw(plain.parameters())
    for step, layers in enumerate([1, 3, 1, 1]):
        engine.backward(loss_of(engine.module[:layers], step))
        engine.step()
        for parameter in plain.parameters():
            parameter.grad = torch.zeros_like(parameter)
        loss_of(plain[:layers], step).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] = RATES[step]
        optimizer.step()
    torch.testing.assert_close(weights(engine.module), weights(plain), rtol=1e-5, atol=1e-6)


def test_a_scheduler_that_counts_samples_gets_the_batch_size():
    seen = []
    run(start(lr_scheduler=types.SimpleNamespace(step=lambda count: seen.append(count))), 2)
    assert seen == [8, 8]


@pytest.mark.parametrize(
    ("make", "plain"),
    [
        (lambda p: deepspeed.ops.adam.FusedAdam(p, **ADAM), adamw),
        (
            lambda p: deepspeed.ops.adam.DeepSpeedCPUAdam(p, adamw_mode=False, **ADAM),
            lambda p: torch.optim.Adam(p, **ADAM),
        ),
    ],
)
def test_the_adams_that_scripts_import(make, plain):
    model = mlp()
    engine = start(model=model, optimizer=make(model.parameters()))
    assert isinstance(engine.optimizer, tierflow.AdamW | tierflow.Adam)
    assert_follows(engine, plain, RATES)


@pytest.mark.parametrize("told", [{}, {"config_dict_or_path": CONFIG | BF16}])
def test_a_model_from_zero_init_trains_like_any_other(told):
    with deepspeed.zero.Init(remote_device="cpu", device="cpu", **told):
        model = mlp()
    assert tierflow.stats(model).budget_bytes["host"] > 0
    assert run(start(BF16, model), 3) == run(start(BF16), 3)
    with deepspeed.zero.Init(enabled=False):
        assert type(mlp()[0].weight) is torch.nn.Parameter


def test_frozen_parameters_can_be_left_out_and_names_need_not_match(tmp_path):
    def adapted(seed):
        model = mlp(seed)
        model[0].requires_grad_(False)
        return model

    run(engine := start(BF16, adapted(0)), 1)
    engine.save_16bit_model(tmp_path, exclude_frozen_parameters=True)
    assert list(torch.load(tmp_path / "pytorch_model.bin")) == ["2.weight", "2.bias"]
    engine.save_checkpoint(tmp_path, exclude_frozen_parameters=True)

    def custom(src, dst):
        dst.load_state_dict(src, strict=False)

    expected = run(engine, 2)
    for options in ({"load_module_strict": False}, {"custom_load_fn": custom}):
        model = adapted(1)
        model[0] = adapted(0)[0]
        model.register_buffer("new", torch.ones(1))
        with pytest.raises(CheckpointError, match="lacks the model's new"):
            (other := start(BF16, model)).load_checkpoint(tmp_path)
        other.load_checkpoint(tmp_path, **options)
        assert run(other, 2) == expected


def as_scripts_do(rank, folder):
    comm, zero = deepspeed.comm, deepspeed.zero
    with zero.Init(device="cpu"):
        model = mlp(seed=rank)
    with zero.GatheredParameters(model[0].parameters(), modifier_rank=1):
        if comm.get_rank() == 1:
            model[0].weight.data.fill_(0.5)
    with zero.GatheredParameters(model[0].weight):
        assert model[0].weight.detach().numpy().mean() == 0.5

    args = argparse.Namespace(local_rank=-1)
    engine = start(model=model, args=args)
    engine.save_checkpoint(folder, client_state={"position": torch.tensor(100 + rank)})
    position = engine.load_checkpoint(folder)[1]["position"]
    if rank == 0:  # It needs the other's shards, while that waits in a collective.
        position += model[0].weight.max().mul(2).long()
    total = position.clone()
    comm.all_reduce(total, op=comm.ReduceOp.SUM, prof=False)
    comm.barrier()
    return args.local_rank, position.item(), total.item()


def test_two_ranks_have_their_own_client_state_and_gather_weights(tmp_path):
    assert run_ranks(2, as_scripts_do, tmp_path) == [(0, 101, 202), (1, 101, 202)]
    with pytest.warns(UserWarning, match="client_state of 2 ranks"):
        assert start().load_checkpoint(tmp_path)[1] == {"position": 100}


def run_shared(engine, rank, steps, overflow=False):
    """Two ranks share the micro-batches that `run` gives to one."""
    for _ in range(steps * 2):
        loss = loss_of(engine.module, 2 * engine.micro_steps + rank)
        engine.backward(loss * (math.inf if overflow else 1))
        engine.step()
    return weights(engine.module)


def on_each_rank(rank, folder):
    engine = start(BF16, host_memory="640KiB", nvme=folder)
    run_shared(engine, rank, 2)
    engine.save_checkpoint(folder / "run")
    expected = run_shared(engine, rank, 2)
    assert_within_budgets(engine.module)
    resumed = start(BF16, mlp(seed=1))
    resumed.load_checkpoint(folder / "run")
    assert_same_bits(run_shared(resumed, rank, 2), expected)
    resumed.save_16bit_model(folder)
    assert_same_bits(dict(torch.load(folder / "pytorch_model.bin")), expected)

    engine = start(FP16, training_data=range(16))
    assert_same_bits(weights(engine.module), run_shared(engine, rank, 2, overflow=rank == 1))
    assert (engine.optimizer.cur_scale, engine.global_samples) == (128, 32)
    samples = torch.cat(list(engine.training_dataloader)).tolist()

    engines = [start({"zero_optimization": {"stage": n}}, mlp(seed=rank)) for n in (1, 2, 3)]
    return samples, [(run_shared(one, rank, 3), one.get_global_grad_norm()) for one in engines]


def test_two_ranks_follow_one_skip_together_and_resume(tmp_path):
    (first_samples, first), (second_samples, second) = run_ranks(2, on_each_rank, tmp_path)
    assert sorted(first_samples + second_samples) == list(range(16))
    assert_same_bits(first, second)
    alone = start({"gradient_accumulation_steps": 4})
    run(alone, 3)
    expected = [(weights(alone.module), alone.get_global_grad_norm())] * 3
    torch.testing.assert_close(first, expected, rtol=1e-5, atol=1e-6)


def test_processes_of_another_launcher_do_not_train_alone(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="torchrun"):
        start()
