"""`tierflow train` on conversations: adapters, epochs, held-out data, the log and a flag file."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import models
from tierflow.cli import shape
from tierflow.cli.train.data import sample

PAIRS = [("a?", "b"), ("what is up?", "the sky, mostly"), ("c?", "seven"), ("why?", "no")]
JOB = "train --model base --data pairs.json --device cpu --seq-len 32 --lr 1e-2"


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    torch.manual_seed(0)
    LlamaForCausalLM(shape.llama_config(200_000)).save_pretrained(tmp_path / "base")
    shape.byte_tokenizer().save_pretrained(tmp_path / "base")
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))


@pytest.fixture
def succeed(command):
    def run(words):
        status, printed = command(words)
        assert status == 0, printed
        return printed

    return run


def answers_loss(model, pairs=PAIRS):
    """The mean over all tokens of all answers, from one example at a time."""
    tokenizer, total, count = AutoTokenizer.from_pretrained("base"), 0, 0
    for prompt, answer in pairs:
        ids = tokenizer(f"{prompt}{answer}<|end|>", return_tensors="pt").input_ids
        labels = ids.where(torch.arange(ids.shape[1]) >= len(prompt), -100)
        total += model(input_ids=ids, labels=labels).loss * (len(answer) + 1)
        count += len(answer) + 1
    return total / count


def logged(folder, key):
    entries = map(json.loads, Path(folder, "train-log.jsonl").read_text().splitlines())
    return {entry["step"]: entry[key] for entry in entries if key in entry}


@pytest.mark.parametrize("split", ["--accumulate 2", "--no-packing --accumulate 3 --batch-size 2"])
def test_every_token_of_the_answers_counts_alike_however_a_step_is_split(succeed, split):
    flags = "--epochs 1 --weight-decay 0.5 --clip-norm 1e-6 --eval-data pairs.json"
    printed = succeed(f"{JOB} --output run {flags} {split}")
    assert re.search(r"^(a\?|what is up\?|c\?|why\?)\[\[[a-z, ]+<\|end\|>\]\]$", printed, re.M)

    plain = AutoModelForCausalLM.from_pretrained("base")
    before = answers_loss(plain)
    before.backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e-6)
    groups = [
        {"params": [one], "weight_decay": 0.5 * (one.dim() > 1)} for one in plain.parameters()
    ]
    torch.optim.AdamW(groups, lr=1e-2).step()

    torch.testing.assert_close(models.tensors_in(Path("run")), plain.state_dict())
    assert logged("run", "loss") == pytest.approx({1: before.item()})
    assert logged("run", "grad_norm") == pytest.approx({1: norm.item()}, rel=1e-5)
    expected = {0: before.item(), 1: answers_loss(plain).item()}
    assert logged("run", "eval_loss") == pytest.approx(expected)
    assert len(ElementTree.parse("run/loss.svg").findall("{*}polyline")) == 2


@pytest.mark.parametrize("quantize", ["", "--quantize nf4", "--quantize int8"])
def test_adapters_learn_resume_and_merge(succeed, command, quantize):
    peft = pytest.importorskip("peft")
    if quantize:
        pytest.importorskip("bitsandbytes")
    job = (
        f"{JOB} --lora 4 --steps 4 --accumulate 2 --eval-data pairs.json --eval-every 2 {quantize}"
    )
    succeed(f"{job} --output run --save-every 2 --recompute --merge")
    held_out = logged("run", "eval_loss")
    assert held_out[4] < held_out[2] < held_out[0] - 0.1

    base = AutoModelForCausalLM.from_pretrained("base")
    adapted = peft.PeftModel.from_pretrained(base, "run/adapter")
    assert answers_loss(adapted).item() == pytest.approx(
        held_out[4], rel=0.02 if quantize else 1e-5
    )
    merged = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(models.tensors_in(Path("run")), merged)

    assert sum(path.stat().st_size for path in Path("run/checkpoint-2").iterdir()) < 400_000
    shutil.copytree("run/checkpoint-2", "again/checkpoint-2")
    shutil.copy("run/train-log.jsonl", "again")
    assert "with --lora 4, not 8" in command(f"{job} --output again --resume --lora 8")[1]
    succeed(f"{job} --output again --resume")
    name = "adapter_model.safetensors"
    assert Path("again", name).read_bytes() == Path("run/adapter", name).read_bytes()
    for key in ("loss", "eval_loss"):
        assert logged("again", key) == logged("run", key)


def test_a_short_run_learns_every_topic_of_a_sorted_file_and_can_be_made_longer(
    succeed, monkeypatch
):
    monkeypatch.setattr(sample, "MINIMUM_TOKENS", 500)
    monkeypatch.setattr(sample, "_CHARS_PER_CALL", 500)
    rows = (json.dumps({"prompt": p, "completion": a}) for p, a in PAIRS for _ in range(1000))
    Path("sorted.jsonl").write_text("\n".join(rows))
    job = "train --model base --data sorted.jsonl --device cpu --seq-len 64 --batch-size 2"
    job += " --lr 3e-3 --schedule constant --warmup 0"
    assert "of which a random" in succeed(f"{job} --output long --steps 60")
    model = AutoModelForCausalLM.from_pretrained("long")
    assert max(answers_loss(model, [pair]) for pair in PAIRS) < 1  # From 5.5.

    succeed(f"{job} --output short --steps 3 --save-every 2")
    shutil.copytree("short/checkpoint-2", "longer/checkpoint-2")
    succeed(f"{job} --output longer --steps 12 --resume")
    assert logged("longer", "loss").items() <= logged("long", "loss").items()


def test_a_run_of_release_0_1_resumes(succeed):
    """The release ran this command with --save-every 2, and left the checkpoint and the weights."""
    released = Path(__file__).parent / "run_0_1"
    shutil.copytree(released / "checkpoint-2", "run/checkpoint-2")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(released)).save_pretrained("tiny")
    shape.byte_tokenizer().save_pretrained("tiny")
    Path("fox.txt").write_text("the quick brown fox jumps over!")
    job = "train --model tiny --data fox.txt --device cpu --seq-len 32 --steps 4 --lr 1e-2"
    assert "resuming after step 2" in succeed(f"{job} --output run --resume")
    assert list(logged("run", "loss")) == [3, 4]
    torch.testing.assert_close(models.tensors_in(Path("run")), models.tensors_in(released))


def test_flags_come_from_a_file_unless_the_command_line_has_them(succeed):
    Path("job.yaml").write_text(
        "\ufeffmodel: base\r\ndata: [missing.txt]\r\noutput: 007\r\nlr: 2e-3\r\nseq_len: 32\r\n"
        "steps: 9\r\nno-packing: true\r\nrecompute: no\r\nlora:\r\ndevice: cpu\r\nwarmup: 0\r\n"
    )
    succeed("train --config job.yaml --data pairs.json --epochs 0.5")
    assert logged("007", "lr") == {1: 2e-3, 2: 1e-3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 2\nseq_length: 8", "line 2: there is no flag seq_length; try seq-len"),
        ("lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("recompute: maybe", "true or false"),
        ("lr: [1, 2]", "takes one value"),
        ("lora: {r: 8}", "line 1: a flag takes a value"),
        ("lr: [", "not valid YAML"),
        ("", "must hold lines"),
    ],
)
def test_a_bad_flag_file_is_named(command, text, message):
    Path("job.yaml").write_text(text)
    status, printed = command("train --config job.yaml")
    assert (status, message in printed) == (1, True), printed
