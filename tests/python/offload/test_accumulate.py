"""`tierflow.accumulate`: the plain loop's results, with the traffic of one micro-batch."""

import gc
import os
import random
import signal
import threading
import time
import weakref
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

import tierflow
from models import VOCABULARY, assert_same_bits, assert_within_budgets, build, weights
from ranks import run_ranks
from tierflow._offload.members import only_session
from tierflow._runtime.hint import Spent
from tierflow._turns import step as steps

SIM = {"device": "sim", "sim": {"max_delay_seconds": 0}}
SMALL = SIM | {"device_memory": "512KiB"}


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)
        self.gain = 1.0

    def forward(self, hidden):
        return hidden + self.gain * self.down(self.up(hidden).tanh())


class Stack(nn.Module):
    def __init__(self, layers=12, width=96, kind=Layer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(kind(width) for _ in range(layers))

    def forward(self, hidden, skipped=()):
        for number, layer in enumerate(self.layers):
            if number not in skipped:
                hidden = layer(hidden)
        return hidden.float().square().mean()


def rows(count, seed=0, width=96, size=lambda _: 2):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size(i), width, generator=generator) for i in range(count)]


def plain_loop(_model, batches, loss_of):
    losses = []
    for batch in batches:
        (loss := loss_of(batch)).backward()
        losses.append(loss.detach())
    return losses


def gradients(model):
    found = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    return {name: one.detach().cpu().clone() for name, one in found.items()}


def run(make, make_loss, all_batches, loop=tierflow.accumulate, **settings):
    """The model, and each step's losses and gradients."""
    model = tierflow.offload(make(), **(settings or SMALL))
    optimizer = tierflow.AdamW([one for one in model.parameters() if one.requires_grad])
    loss_of, seen = make_loss(model), []
    torch.manual_seed(1)
    for batches in all_batches:
        optimizer.zero_grad()
        seen.append(([one.cpu() for one in loop(model, batches, loss_of)], gradients(model)))
        optimizer.step()
    return model, seen


def as_in_the_plain_loop(make, make_loss, all_batches, **settings):
    _, expected = run(make, make_loss, all_batches, plain_loop, **settings)
    model, found = run(make, make_loss, all_batches, **settings)
    assert_same_bits(found, expected)
    return tierflow.stats(model)


def turn_threads():
    return {one for one in threading.enumerate() if one.name.startswith("tierflow-turn")}


# Results


_FAMILIES = ["llama", "tied", "mixtral", "t5", "vit", "lora"]
_RECOMPUTE = [None, "plain", "reentrant"]


def _family(name, recompute, dropout):
    small = build("llama" if name in ("tied", "lora") else name)
    config = small.config
    if name == "t5":
        config.dropout_rate = 0.1 * dropout
    else:
        config.num_hidden_layers, config.tie_word_embeddings = 4, name == "tied"
        config.attention_dropout = config.hidden_dropout_prob = 0.1 * dropout
        config.output_router_logits = name == "mixtral"
    model = type(small)(config)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    if name == "lora":
        lora = peft.LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
    return model.train()


def _family_loss(model):
    device = next(model.parameters()).device

    def loss_of(batch):
        return model(**{key: one.to(device) for key, one in batch.items()}).loss

    return loss_of


def _family_batches(name, count, seed):
    generator = torch.Generator().manual_seed(seed)
    for number in range(count):
        ids = torch.randint(VOCABULARY, (1, 4 - number % 2), generator=generator)
        if name == "vit":
            pixels = torch.randn(1, 3, 8, 8, generator=generator)
            yield {"pixel_values": pixels, "labels": ids[:, 0] % 2}
        else:
            yield {"input_ids": ids, "labels": ids}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("gpu", "name", "recompute"),
    [(False, name, recompute) for name in _FAMILIES for recompute in _RECOMPUTE]
    + [
        pytest.param(True, name, _RECOMPUTE[(number + way) % 3], marks=pytest.mark.cuda)
        for number, name in enumerate(_FAMILIES)
        for way in range(2 if name == "llama" else 1)
    ],
)
def test_budgets_and_groups_change_no_bit(gpu, name, recompute, tmp_path, monkeypatch):
    draw = random.Random(f"{name} {recompute} {gpu} {os.environ.get('TIERFLOW_SEED', 0)}")
    count, dropout = draw.choice([3, 4, 5]), draw.random() < 0.5
    job = (
        lambda: _family(name, recompute, dropout),
        _family_loss,
        [list(_family_batches(name, count, step)) for step in range(2)],
    )
    device = "cuda" if gpu else draw.choice(["cpu", "sim", "sim"])
    # With room for all, nothing streams, and accumulate keeps the plain order.
    ample = {"device": device, "device_memory": "64MiB"}
    model, expected = run(*job, tierflow.accumulate if dropout else plain_loop, **ample)
    assert tierflow.stats(model).micro_batches_together == 1

    # For models so small, the plan often finds that turns do not pay. They must be right anyway.
    together, plan = draw.randint(2, count), steps.Step._plan
    monkeypatch.setattr(steps, "MOST_TOGETHER", together)
    monkeypatch.setattr(steps.Step, "_plan", lambda *args: plan(*args)._replace(together=together))
    size_bytes = sum(one.nbytes for one in model.parameters())
    budget = int(size_bytes * draw.uniform(0.5, 1))
    settings = {"device": device, "device_memory": budget}
    if device == "cpu" or draw.random() < 0.3:
        settings |= {"host_memory": budget + (128 << 10), "nvme": tmp_path}
    model, found = run(*job, **settings)
    stats = tierflow.stats(model)
    assert stats.micro_batches_together > 1, (settings, stats.notes)
    assert_within_budgets(model)
    if name in ("tied", "t5"):
        torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-6)
    else:
        assert_same_bits(found, expected)


def test_long_bf16_sums_have_the_plain_loops_bits():
    batches = [[one.bfloat16() for one in rows(12, step)] for step in range(2)]
    settings = {**SIM, "device_memory": "320KiB", "exclude": ["layers.0.up.bias"]}
    stats = as_in_the_plain_loop(lambda: Stack().bfloat16(), lambda one: one, batches, **settings)
    assert stats.micro_batches_together > 1


def test_different_paths_keep_the_order_of_additions():
    def batches(step):
        draw = random.Random(step)
        return [(one, draw.sample(range(12), draw.randrange(11))) for one in rows(6, step)]

    stats = as_in_the_plain_loop(Stack, lambda one: lambda b: one(*b), [*map(batches, range(4))])
    assert stats.micro_batches_together > 1


def test_a_model_with_its_own_parameter_and_two_passes():
    class Scaled(Stack):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(96))

        def forward(self, hidden):
            return super().forward(hidden * self.scale)

    job = Scaled, lambda one: lambda b: one(b) + one(b.flip(1)), [rows(4)]
    model, found = run(*job)
    torch.testing.assert_close(found, run(*job, plain_loop)[1])
    assert tierflow.stats(model).micro_batches_together > 1


def test_without_blocks_it_is_the_plain_loop():
    stats = as_in_the_plain_loop(Stack, lambda one: one, [rows(3)], **SMALL, blocks=[])
    assert stats.micro_batches_together == 1


def test_random_draws_follow_the_seed_in_any_order():
    def make_loss(model):
        def loss_of(batch):
            hidden = model.layers[0](batch)
            return model(nn.functional.dropout(hidden)) * random.uniform(1, 2)

        return loss_of

    results = []
    for settings in (SMALL, {**SIM, "device_memory": "64MiB"}):
        random.seed(0)
        model, seen = run(Stack, make_loss, [rows(1) * 4] * 2, **settings)
        results.append([loss for losses, _ in seen for loss in losses][:4])
        assert len({loss.item() for losses, _ in seen for loss in losses}) == 8
    assert_same_bits(*results)

    before = torch.get_rng_state(), random.getstate()
    tierflow.accumulate(model, rows(3), model)
    assert (torch.equal(torch.get_rng_state(), before[0]), random.getstate()) == (True, before[1])


def test_the_callers_autocast_hooks_and_modes_hold_in_every_turn():
    packed = set()

    def pack(tensor):
        packed.add(threading.get_ident())
        return tensor.detach()

    def within(loop):
        def wrapped(*args):
            hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda one: one)
            with torch.autocast("cpu", torch.bfloat16), hooks, _DoubledOnes():
                return loop(*args)

        return wrapped

    def loss_with_ones(model):
        return lambda batch: model(batch) * torch.ones(())

    _, expected = run(Stack, loss_with_ones, [rows(4)], within(plain_loop))
    _, found = run(Stack, loss_with_ones, [rows(4)], within(tierflow.accumulate))
    assert_same_bits(found, expected)
    assert len(packed) > 2


class _DoubledOnes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return 2 * result if function is torch.ones else result


# Where the order matters


class Normed(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, hidden):
        return self.norm(super().forward(hidden))


class Averaging(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, hidden):
        self.mean.data.lerp_(hidden.detach().mean(0), 0.5)
        return super().forward(hidden - self.mean)


class Routed(Layer):
    def forward(self, hidden):
        self.balance = hidden.mean().square()
        return super().forward(hidden)


def _with_balance(model):
    return lambda batch: model(batch) + sum(one.balance for one in model.layers)


def _with_hook(model):
    features = {}
    model.layers[3].register_forward_hook(lambda *call: features.update(seen=call[2].detach()))
    return lambda batch: model(batch) * features["seen"].mean()


def _with_carried_state(model):
    carried = torch.zeros(())

    def loss_of(batch):
        nonlocal carried
        loss = model(batch + carried)
        carried = loss.detach().tanh()
        return loss

    return loss_of


def _with_own_generator(model):
    generator = torch.Generator().manual_seed(0)
    noise = lambda: torch.rand((), generator=generator)  # noqa: E731
    return lambda batch: model(batch * noise()) * noise()


@pytest.mark.parametrize(
    ("kind", "make_loss", "cause"),
    [
        (Normed, lambda one: one, "norm"),
        (Averaging, lambda one: one, "mean"),
        (Routed, _with_balance, "balance"),
        (Layer, _with_hook, "layers.3 has a hook"),
        (Layer, _with_carried_state, "carried"),
        (Layer, _with_own_generator, "generator"),
    ],
)
def test_state_gives_the_plain_order_and_a_note(kind, make_loss, cause):
    stats = as_in_the_plain_loop(lambda: Stack(kind=kind), make_loss, [rows(4), rows(4, 1)])
    assert stats.micro_batches_together == 1
    assert [cause in note for note in stats.notes if "plain order" in note] == [True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_that_all_batches_share_is_state():
    def losses(loop):
        model, cache = tierflow.offload(build("llama"), **SMALL), hf.DynamicCache()

        def loss_of(batch):
            loss = model(**batch).loss
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
            return loss

        batches = [one | {"past_key_values": cache} for one in _family_batches("llama", 3, 0)]
        return loop(model, batches, loss_of), gradients(model)

    assert_same_bits(losses(tierflow.accumulate), losses(plain_loop))


@contextmanager
def _gain(model, gain):
    model.layers[5].gain = gain
    try:
        yield
    finally:
        model.layers[5].gain = 1.0


def test_a_setting_that_is_put_back_is_seen_by_no_other():
    def make_loss(model):
        log = []

        def loss_of(batch):
            loss = model(batch)
            with torch.no_grad(), _gain(model, 0.0):
                reference = model(batch)
            log.append(reference.item())
            return (loss - reference).square()

        return loss_of

    assert as_in_the_plain_loop(Stack, make_loss, [rows(4)] * 2).micro_batches_together == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_setting_that_a_recomputation_puts_back_is_seen_by_no_other(reentrant):
    def make_loss(model):
        def tail(hidden):
            with _gain(model, 0.25):
                return model(hidden, skipped=range(3))

        def loss_of(batch):
            for layer in model.layers[:3]:
                batch = layer(batch)
            return checkpoint(tail, batch, use_reentrant=reentrant)

        return loss_of

    assert as_in_the_plain_loop(Stack, make_loss, [rows(4)] * 2).micro_batches_together > 1


class Averaging(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.scale = nn.Parameter(torch.ones(width), requires_grad=False)

    def forward(self, hidden):
        self.scale.data.lerp_(hidden.detach().square().mean(0).add(1).rsqrt(), 0.5)
        return super().forward(hidden * self.scale)


@pytest.mark.parametrize("exclude", [[], ["*.scale"]])
def test_a_parameter_that_is_written_through_data_is_state(exclude):
    stats = as_in_the_plain_loop(
        lambda: Stack(kind=Averaging), lambda model: model, [rows(4)] * 2, **SMALL, exclude=exclude
    )
    assert any("plain order" in note for note in stats.notes)


def test_a_batch_that_was_written_to_cannot_start_again():
    model, seen = tierflow.offload(Stack(), **SMALL), {"most": 2}

    def loss_of(batch):
        hidden = model.layers[0](batch.mul_(0.5))
        hidden = model.layers[1](hidden)
        seen["most"] = max(seen["most"], len(batch) - 8)
        return model(hidden, skipped=(0, 1))

    tierflow.accumulate(model, rows(4, size=lambda _: 10), loss_of)
    with pytest.raises(tierflow.UsageError, match="written to its batch"):
        tierflow.accumulate(model, rows(4, size=lambda i: 10 + (i == 1)), loss_of)


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.gate, self.down = (
            nn.Parameter(torch.randn(4, width, width) / 10) for _ in range(3)
        )

    def forward(self, hidden):
        for i in range(4):
            hidden = (
                hidden + ((hidden @ self.up[i]).tanh() * (hidden @ self.gate[i])) @ self.down[i] / 9
            )
        return hidden


class Positioned(Stack):
    def __init__(self):
        super().__init__(8, kind=Experts)
        self.position = nn.Parameter(torch.zeros(2, 96))

    def forward(self, hidden):
        return super().forward(hidden + self.position)


def test_nobody_waits_for_the_lease_of_a_micro_batch_that_waits():
    stats = as_in_the_plain_loop(
        Positioned, lambda model: model, [rows(4)] * 2, **SIM, device_memory="1MiB"
    )
    assert stats.micro_batches_together == 4


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_a_change_that_only_a_late_batch_makes(when):
    def make_loss(model):
        def loss_of(batch):
            def switch(now):
                if now == when and (gain := batch.pop("gain", None)):
                    model.layers[5].gain = gain

            switch("before")
            hidden = model.layers[0](batch["rows"])
            switch("between")
            loss = model(hidden, [0])
            switch("after")
            return loss

        return loss_of

    def batches():
        gains = [None, None, None, 0.5, None, 2.0, None]
        return [[{"rows": one, "gain": gain} for one, gain in zip(rows(7), gains, strict=True)]]

    assert_same_bits(
        run(Stack, make_loss, batches())[1], run(Stack, make_loss, batches(), plain_loop)[1]
    )


# Traffic and memory


def _moved_in_a_step(model, optimizer, batches, loss_of):
    marks = []
    for _ in range(3):
        tierflow.accumulate(model, batches, loss_of)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tierflow.synchronize(model)
        marks.append(tierflow.stats(model).moved_bytes)
    count = sum(one.numel() for one in model.parameters())
    return {
        route: {field: (size - marks[1][route][field]) / count for field, size in fields.items()}
        for route, fields in marks[2].items()
    }


@pytest.mark.parametrize("count", [8, 16])
def test_many_micro_batches_move_what_one_does(count):
    model = tierflow.offload(Stack(8, 256).bfloat16(), **SIM, device_memory="1280KiB")
    batches = [one.bfloat16() for one in rows(count, width=256, size=lambda _: 1)]
    moved = _moved_in_a_step(model, tierflow.AdamW(model.parameters()), batches, model)
    link = [size for route in ("upload", "download") for size in moved[route].values()]
    assert sum(link) - 2 * moved["upload"]["activation"] <= (6 if count == 8 else 8)
    assert tierflow.stats(model).micro_batches_together == count
    assert_within_budgets(model)


@pytest.mark.parametrize(
    ("ram", "has_disk", "spills"),
    [("8MiB", False, False), ("8MiB", True, False), ("5MiB", True, True)],
)
def test_activations_go_to_ram_and_disk_or_split_the_step(ram, has_disk, spills, tmp_path):
    settings = {**SIM, "device_memory": "1MiB", "host_memory": ram}
    settings |= {"nvme": tmp_path} if has_disk else {}
    batches = [rows(12, width=128, size=lambda _: 16)] * 2
    stats = as_in_the_plain_loop(lambda: Stack(12, 128), lambda one: one, batches, **settings)
    assert stats.moved_bytes["download"]["activation"] > 0
    assert (stats.moved_bytes["disk_write"]["activation"] > 0) == spills
    assert (stats.micro_batches_together == 12) == spills
    assert stats.micro_batches_together > 1
    assert stats.peak_bytes["host"] <= stats.budget_bytes["host"]


@pytest.mark.parametrize("opaque", [False, True])
def test_a_much_larger_batch_does_not_wait_beside_others(opaque):
    model = tierflow.offload(Stack(), **SMALL)
    sizes, events = [2, 2, 2, 64, 2, 2], []

    def loss_of(batch):
        number = batch if opaque else batch[0]
        hidden = model.layers[0](torch.ones(sizes[number], 96))
        events.append(number)
        loss = model(hidden, [0])
        events.append(number)
        return loss

    batches = range(6) if opaque else [(i, torch.ones(size)) for i, size in enumerate(sizes)]
    tierflow.accumulate(model, batches, loss_of)
    assert events[6:8] == [3, 3]
    assert tierflow.stats(model).micro_batches_together > 1


@pytest.mark.cuda
@pytest.mark.usefixtures("fake_gpu")
def test_logits_and_a_tied_gradient_exist_once():
    def peak(loop):
        config = build("llama").config
        config.tie_word_embeddings, config.vocab_size = True, 4096
        config.num_hidden_layers, config.intermediate_size = 6, 2048
        model = hf.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable()
        tierflow.offload(model.train(), device="cuda", device_memory="6MiB")
        batches = list(_family_batches("llama", 8, 0))
        loop(model, batches, loss_of := _family_loss(model))
        torch.cuda.reset_peak_memory_stats()
        loop(model, batches, loss_of)
        together = tierflow.stats(model).micro_batches_together
        tierflow.close(model)
        return torch.cuda.max_memory_allocated(), together

    (plain, _), (turns, together) = peak(plain_loop), peak(tierflow.accumulate)
    assert together == 8
    assert turns < plain + 4096 * 64 * 4 / 2


def _sent_on_ranks(rank):
    results = {}
    for stage, count in ((3, 1), (3, 8), (1, 4)):
        batches = rows(count, rank)
        settings = {"device": "cpu", "stage": stage, "exclude": ["layers.0.up.bias"]}
        settings["host_memory"] = "6MiB"
        _, expected = run(lambda: Stack(12), lambda one: one, [batches], plain_loop, **settings)
        model, found = run(lambda: Stack(12), lambda one: one, [batches], **settings)
        torch.testing.assert_close(found, expected)
        moved = _moved_in_a_step(model, tierflow.AdamW(model.parameters()), batches, model)
        results[stage, count] = sum(moved["send"].values())
    return results


def test_several_ranks_gather_and_reduce_once():
    for sent in run_ranks(2, _sent_on_ranks):
        assert sent[3, 8] <= 1.1 * sent[3, 1]


# Bad input


@pytest.mark.parametrize("failure", ["forward", "backward", "interrupt"])
def test_a_failure_stops_all_and_the_model_goes_on(failure):
    class Breaks(torch.autograd.Function):
        @staticmethod
        def forward(_, hidden):
            if failure == "interrupt":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                while not interrupted():
                    time.sleep(0.001)
            elif failure == "forward":
                raise ArithmeticError("first")
            return hidden.clone()

        @staticmethod
        def backward(_, gradient):
            if failure == "backward":
                raise ArithmeticError("first")
            return gradient

    def interrupted():
        return only_session(model).blocks.order._group.failure

    def loss_of(batch):
        hidden = model.layers[1](model.layers[0](batch[0]))
        return model(Breaks.apply(hidden) if batch[1] else hidden, [0, 1])

    others = turn_threads()
    model = tierflow.offload(Stack(), **SMALL)
    optimizer = tierflow.AdamW(model.parameters())
    good = [(one, False) for one in rows(5)]
    with pytest.raises(KeyboardInterrupt if failure == "interrupt" else ArithmeticError):
        tierflow.accumulate(model, [*good[:3], (good[3][0], True), good[4]], loss_of)
    assert turn_threads() <= others

    optimizer.zero_grad()
    found = tierflow.accumulate(model, good, loss_of), gradients(model)
    optimizer.step()  # It refuses a weight that is still leased.
    model = tierflow.offload(Stack(), **SMALL)
    assert_same_bits(found, (plain_loop(model, good, loss_of), gradients(model)))


def test_threads_end_with_the_model():
    others = turn_threads()
    model, _ = run(Stack, lambda one: one, [rows(4)])
    assert turn_threads() - others
    tierflow.close(model)
    assert turn_threads() <= others

    model, _ = run(Stack, lambda one: one, [rows(4)])
    threads, layer = turn_threads() - others, weakref.ref(model.layers[0])
    del model
    gc.collect()
    assert layer() is None
    for thread in threads:
        thread.join(60)
    assert turn_threads() <= others


def test_any_iterable_of_any_sizes_works():
    unequal = rows(5, size=lambda number: 1 + number)
    as_in_the_plain_loop(Stack, lambda one: one, [[], unequal, unequal[:1]])
    model = tierflow.offload(Stack(), **SMALL)
    assert len(tierflow.accumulate(model, iter(unequal), model)) == 5


def test_what_cannot_work_is_refused():
    model = tierflow.offload(Stack(2), **SMALL)
    before = weights(model)

    def reused():
        batch = torch.zeros(2, 96)
        for number in range(3):
            yield batch.fill_(number)

    for batches, loss_of, error, message in [
        (rows(2), model.layers[0], tierflow.UsageError, r"scalar tensor, not one of shape \(2, 96"),
        (rows(2), lambda _: None, tierflow.UsageError, "not None"),
        (rows(2), None, TypeError, "function of one batch"),
        ({"input_ids": 1}, model, TypeError, "list of micro-batches"),
        (iter(int, 1), model, tierflow.UsageError, "at most 16,384"),
        (reused(), model, tierflow.UsageError, "must not reuse"),
        (rows(2), lambda b: tierflow.accumulate(model, [b], model), tierflow.UsageError, "overlap"),
    ]:
        with pytest.raises(error, match=message):
            tierflow.accumulate(model, batches, loss_of)
    with pytest.raises(tierflow.UsageError, match="not offloaded"):
        tierflow.accumulate(Stack(2), rows(2), model)
    assert not gradients(model)
    assert_same_bits(weights(model), before)


# The hint


def test_only_a_slow_plain_loop_is_told_of_accumulate():
    assert "8 micro-batches" in Spent(10, 4, 0, 80, 10).advice()
    assert "tierflow.accumulate" in Spent(10, 0, 200e9, 80, 10).advice()
    assert Spent(10, 1, 50e9, 80, 10).advice() is None
    assert Spent(10, 9, 200e9, 10, 10).advice() is None


@pytest.mark.parametrize("loop", [plain_loop, tierflow.accumulate])
def test_the_hint_is_given_once(loop, monkeypatch, recwarn):
    monkeypatch.setattr("tierflow._runtime.hint._LEAST_SECONDS", 0)
    monkeypatch.setattr("tierflow._runtime.hint._LINK_BYTES_PER_SECOND", 1)
    run(lambda: Stack(8), lambda one: one, [rows(3)] * 4, loop)
    hints = [one for one in recwarn if "step's 3 micro-batches" in str(one.message)]
    assert len(hints) == (loop is plain_loop)
