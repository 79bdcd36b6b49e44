import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaForCausalLM,
)

import tierflow
from tierflow.cli import main, settings, shape
from tierflow.cli.source import Source
from tierflow.cli.train import loop
from tierflow.cli.train.loop import Schedule

# With its end token this is one sequence of 32, so every batch is known.
SENTENCE = "the quick brown fox jumps over!"
NO_DATA = "--model llama --output run --device cpu --seq-len 32 --steps 3 --lr 1e-3"
JOB = f"{NO_DATA} --data fox.txt"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    torch.manual_seed(0)
    llama = LlamaForCausalLM(shape.llama_config(200_000, positions=64))
    gpt2 = {"n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    gpt2 |= {"bos_token_id": None, "eos_token_id": None}
    for name, model in {
        "llama": llama,
        "gpt2": GPT2LMHeadModel(GPT2Config(vocab_size=257, **gpt2)),
        "few-embeddings": GPT2LMHeadModel(GPT2Config(vocab_size=100, **gpt2)),
        "bert": BertConfig(),
        "no-weights": llama.config,
    }.items():
        model.save_pretrained(folder / name)
        shape.byte_tokenizer().save_pretrained(folder / name)
    GPT2Config(vocab_size=257, **gpt2).save_pretrained(folder / "no-tokenizer")
    (folder / "fox.txt").write_text(SENTENCE)
    (folder / "long.txt").write_text(" ".join(str(n * n) for n in range(200)))
    (folder / "cut.jsonl").write_text('{"text": "a"}\n{"text": ')
    (folder / "swap").mkdir()
    return folder


@pytest.fixture
def train(inputs, tmp_path, command):
    """Runs `tierflow train` in a copy of the inputs."""
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    return lambda flags: command(f"train {flags}")


def losses(printed):
    return tuple(map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups()))


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def sentence_loss(model):
    ids = AutoTokenizer.from_pretrained("run")(SENTENCE + "<|end|>", return_tensors="pt").input_ids
    return model(ids, labels=ids).loss


def test_the_saved_model_is_what_plain_pytorch_trains(train):
    status, printed = train(f"{JOB} --accumulate 2 --clip-norm 0.5")
    assert status == 0, printed

    expected = AutoModelForCausalLM.from_pretrained("llama")
    before = sentence_loss(expected).item()
    optimizer = torch.optim.AdamW(expected.parameters(), weight_decay=0)
    for factor in (1, 2 / 3, 1 / 3):
        optimizer.param_groups[0]["lr"] = 1e-3 * factor
        sentence_loss(expected).backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    saved = AutoModelForCausalLM.from_pretrained("run")
    torch.testing.assert_close(saved.state_dict(), expected.state_dict())
    after = sentence_loss(saved).item()
    assert losses(printed) == pytest.approx((before, after), abs=1e-4)
    assert after < before - 0.2
    assert re.search(rf"1/3 .*loss {before:.4f}, [\d,]+ tokens/s", printed)
    assert "3 steps, 192 tokens" in printed
    assert "\r" not in printed


@pytest.mark.parametrize("name", ["lion", "muon", "adafactor"])
def test_another_optimizer_learns_and_holds_what_plan_says(name, train, monkeypatch, capsys):
    taken = []
    stats = tierflow.stats
    monkeypatch.setattr(tierflow, "stats", lambda model: taken.append(stats(model)) or taken[-1])
    status, printed = train(f"{JOB} --optimizer {name} --save-every 2")
    assert status == 0, printed
    before, after = losses(printed)
    assert after < before - 0.05
    for result in Path("run").iterdir():
        if result.is_file():
            result.unlink()
    status, printed = train(f"{JOB} --resume")
    assert status != 0
    assert f"--optimizer {name}, not adamw" in printed

    flags = f"plan --model llama --device cpu --seq-len 8 --optimizer {name} --json"
    assert main(flags.split()) == 0
    planned = json.loads(capsys.readouterr().out)["step"]["held_bytes"]["host"]
    held = taken[-1].held_bytes["host"]
    assert held == pytest.approx(planned, abs=held["weight"] / 10 * (name == "adafactor"))


def test_disk_and_recomputation_change_no_bit(train, monkeypatch):
    taken = []
    stats = tierflow.stats
    monkeypatch.setattr(tierflow, "stats", lambda model: taken.append(stats(model)) or taken[-1])
    job = "--shape 2M --data long.txt --device cpu --seq-len 8 --steps 2 --lr 1e-3"

    assert train(f"{job} --output in-ram")[0] == 0
    assert sum(taken[-1].held_bytes["disk"].values()) == 0
    status, printed = train(f"{job} --output on-disk --host-memory 16MiB --nvme swap --recompute")
    assert status == 0, printed
    assert sum(taken[-1].held_bytes["disk"].values()) > 10**7
    assert taken[-2].placement() in printed
    assert str(taken[-1]) in printed

    torch.testing.assert_close(weights("on-disk"), weights("in-ram"), rtol=0, atol=0)
    assert {weight.dtype for weight in weights("on-disk").values()} == {torch.bfloat16}
    assert list(Path("swap").iterdir()) == []


def test_recompute_runs_each_layer_again(train, monkeypatch):
    calls = []
    load = Source.load

    def load_and_watch(*args):
        model = load(*args)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda m, _: calls.append(m.training))
        return model

    monkeypatch.setattr(Source, "load", load_and_watch)
    assert train(f"{JOB} --recompute")[0] == 0
    assert calls.count(True) == 2 * 3


def test_weights_and_activations_on_disk_and_shards_give_the_same_model(train, monkeypatch):
    assert train(f"{JOB} --output whole")[0] == 0
    monkeypatch.setattr("tierflow._checkpoint.export.SHARD_BYTES", 1)
    budgets = "--host-memory 704KiB --activation-memory 64KiB --nvme swap"
    status, printed = train(f"{JOB} {budgets} --output parts")
    assert status == 0
    assert re.search(r"^disk_read( +[\d.]+ .iB){2}", printed, re.MULTILINE), printed
    assert len(list(Path("parts").glob("*.safetensors"))) > 1
    whole, parts = (AutoModelForCausalLM.from_pretrained(name) for name in ("whole", "parts"))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_seed_decides_the_result(train):
    job = "--model gpt2 --data long.txt --device cpu --steps 2 --lr 1e-2"
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        assert train(f"{job} --output {name} --seed {seed}")[0] == 0
    a, b, c = (weights(name)["transformer.wte.weight"] for name in "abc")
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_learns_and_is_saved_as_such(train, dtype):
    status, printed = train(f"{JOB} --steps 6 --dtype {dtype} --grad-dtype fp32")
    assert status == 0, printed
    before, after = losses(printed)
    assert after < before - 0.2
    saved = AutoModelForCausalLM.from_pretrained("run")
    assert saved.dtype == settings.DTYPES[dtype]
    assert sentence_loss(saved).item() == pytest.approx(after, abs=1e-2)


def test_a_shape_needs_no_data_and_saves_nothing_unasked(train):
    files = set(Path().rglob("*"))
    status, printed = train("--shape 50K --device cpu --steps 2 --seq-len 16 --batch-size 3")
    assert status == 0, printed
    assert "2 steps, 96 tokens" in printed
    assert set(Path().rglob("*")) == files


@pytest.mark.parametrize(("steps", "when"), [(1, "after the last step"), (5, "at step 2")])
def test_a_diverged_run_saves_nothing(train, steps, when):
    status, printed = train(f"{JOB} --lr 1e30 --model gpt2 --seq-len 16 --steps {steps}")
    assert status == 1
    assert re.search(rf"is (nan|inf) {when}, so the model was not saved; lower --lr", printed)
    assert [path.name for path in Path("run").iterdir()] == ["train-log.jsonl"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model llama --output run", "--model needs --data"),
        ("--model llama --data fox.txt", "--model needs --output"),
        ("--shape large", "parameter count such as 478M"),
        ("--shape 7", "at least 20,000 parameters"),
        ("--shape 90000B", "TiB of optimizer state.*--host-memory.*--nvme"),
        (f"{JOB} --shape 1M", "not allowed with"),
        (f"{JOB} --step 1", "unrecognized arguments: --step"),
        (f"{JOB} --steps 0", "--steps: expected a whole number from 1"),
        (f"{JOB} --batch-size -1", "--batch-size: expected a whole number from 1"),
        (f"{JOB} --accumulate 1.5", "--accumulate: expected a whole number"),
        (f"{JOB} --seq-len 1", "--seq-len: expected a whole number from 2"),
        (f"{JOB} --lr 0", "--lr: expected a number above 0"),
        (f"{JOB} --lr nan", "--lr: expected a number above 0"),
        (f"{JOB} --clip-norm -1", "--clip-norm: expected 0 or more"),
        (f"{JOB} --host-memory '12 bananas'", "12 bananas"),
        (f"{JOB} --nvme swap nowhere", "nowhere"),
        (f"{JOB} --output ''", "--output: expected a path"),
        (f"{JOB} --output llama", "llama is not empty"),
        (f"{NO_DATA} --data nothing.txt", "cannot read nothing.txt: No such file"),
        (f"{NO_DATA} --data swap", "swap holds no data files"),
        (f"{NO_DATA} --data cut.jsonl", "cut.jsonl, line 2"),
        (f"{JOB} --epochs 2", "not allowed with"),
        (f"{JOB} --quantize nf4", "--quantize needs --lora"),
        (f"{JOB} --eval-every 2", "--eval-every needs --eval-data"),
        (f"{JOB} --eval-share 5", "expected a share"),
        (f"{JOB} --chat-template fox.txt", "not a Jinja template"),
        (f"{JOB} --batch-size 500000", "activations of 16,000,000 tokens take about .*--recompute"),
        (f"{JOB} --seq-len 65", "more than the 64 positions"),
        (f"{JOB} --model gpt2", "more than the 16 positions"),
        (f"{JOB} --model ./lama", "there is no folder ./lama"),
        (f"{JOB} --model no/such/model", "cannot load the model 'no/such/model'"),
        (f"{JOB} --model swap", "swap has no config.json"),
        (f"{JOB} --model bert", "not a causal language model"),
        (f"{JOB} --model no-tokenizer", "no tokenizer files"),
        (f"{JOB} --model few-embeddings --seq-len 8", "needs token 256, .* only 100"),
    ],
    ids=lambda value: value.removeprefix(JOB).removeprefix(NO_DATA)[:24],
)
def test_bad_input_is_refused_before_the_weights_load(train, monkeypatch, flags, message):
    monkeypatch.setattr(Source, "load", lambda *_: pytest.fail("the weights were loaded"))
    status, printed = train(flags)
    assert status in (1, 2)
    assert re.search(f"error: .*{message}", printed), printed
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model no-weights", "cannot load the weights of no-weights"),
        ("--host-memory 1KiB", "--host-memory"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(train, flags, message):
    status, printed = train(f"{JOB} {flags}")
    assert status == 1
    assert re.search(f"error: .*{message}", printed), printed
    assert "training" not in printed


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule(30), {0: 1 / 3, 1: 2 / 3, 2: 1, 3: 27 / 28, 29: 1 / 28}),
        (Schedule(5, warmup=2, shape="cosine"), {0: 0.5, 1: 1, 2: 0.85355, 3: 0.5, 4: 0.14645}),
        (Schedule(3, warmup=0, shape="constant"), {0: 1, 2: 1}),
    ],
)
def test_the_learning_rate_warms_up_then_falls(schedule, expected):
    assert {step: schedule.factor(step) for step in expected} == pytest.approx(expected, abs=1e-5)


def test_library_messages_name_flags():
    message = "1 GiB left of host_memory in /mnt/host_memory; raise it or pass nvme="
    assert settings.with_flag_names(message) == (
        "1 GiB left of --host-memory in /mnt/host_memory; raise it or pass --nvme"
    )


def test_help_does_not_import_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "tierflow", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--host-memory" in result.stdout
    assert not re.search(r"\| +transformers$", result.stderr, re.MULTILINE)


def test_ctrl_c_without_an_output_ends_a_run_at_once():
    flags = "train --shape 50K --device cpu --seq-len 8 --steps 1e9"
    command = [sys.executable, "-m", "tierflow", *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("tokens/s" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
            assert process.stderr.read().strip() == "tierflow: interrupted"
        finally:
            process.kill()


DROPOUT_JOB = "--model gpt2 --data long.txt --device cpu --steps 7 --lr 1e-2 --accumulate 2"


@pytest.mark.parametrize(
    ("number", "dtype", "owner", "inside"),
    [
        (signal.SIGINT, "bf16", loop.Loss, "__call__"),
        (signal.SIGTERM, "fp16", loop, "_check_finite"),
    ],
)
def test_a_signal_saves_and_the_resumed_run_ends_with_the_same_bits(
    train, monkeypatch, number, dtype, owner, inside
):
    job = f"{DROPOUT_JOB} --dtype {dtype}"
    unbroken = train(f"{job} --output whole")[1]
    calls, function = [], getattr(owner, inside)

    def signal_once(*args):
        calls.append(None)
        if len(calls) == (12 if inside == "__call__" else 3):
            signal.raise_signal(number)
        return function(*args)

    monkeypatch.setattr(owner, inside, signal_once)
    status, printed = train(f"{job} --output parts --resume")
    assert status == 128 + number
    assert "saved parts/checkpoint-3; add --resume" in printed

    for flags, cause in (("", "pass --resume"), ("--resume --seed 1", "with --seed 0, not 1")):
        status, printed = train(f"{job} --output parts {flags}")
        assert (status, cause in printed) == (1, True), printed
    status, printed = train(f"{job} --output parts --resume --host-memory 400KiB --nvme swap")
    assert (status, losses(printed)) == (0, losses(unbroken))
    torch.testing.assert_close(weights("parts"), weights("whole"), rtol=0, atol=0)


def test_the_last_checkpoints_stay_and_export_with_their_tokenizer(train):
    assert train(f"{DROPOUT_JOB} --output run --save-every 2")[0] == 0
    folders = sorted(path.name for path in Path("run").iterdir() if path.is_dir())
    assert folders == ["checkpoint-4", "checkpoint-6"]

    shutil.copytree("run/checkpoint-4", "again/checkpoint-4")
    assert train(f"{DROPOUT_JOB} --output again --resume")[0] == 0
    torch.testing.assert_close(weights("again"), weights("run"), rtol=0, atol=0)

    assert main(["export", "run/checkpoint-6", "early", "--dtype", "bf16"]) == 0
    assert AutoModelForCausalLM.from_pretrained("early").dtype == torch.bfloat16
    assert len(AutoTokenizer.from_pretrained("early")) == 257
    assert main(["export", "run/checkpoint-6", "early"]) == 1


def test_a_failed_checkpoint_does_not_end_the_run(train, monkeypatch):
    save = tierflow.save
    monkeypatch.setattr(tierflow, "save", lambda _, *args, **rest: save("swap/..", *args, **rest))
    status, printed = train(f"{JOB} --save-every 1")
    assert (status, printed.count("warning")) == (0, 2)
