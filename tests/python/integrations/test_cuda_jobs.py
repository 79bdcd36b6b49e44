"""The examples and the command line on a GPU, from a pretrained folder."""

import json
import subprocess
import sys

import pytest
import torch
import transformers as hf

import tierflow
from models import assert_same_bits, tensors_in, weights
from tierflow import cli
from trainers import EXAMPLES, run_example, save_base

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("fresh_accelerate")]

NEEDS = {
    "accelerate": "accelerate",
    "lightning": "lightning",
    "peft": "peft",
    "trainer": "accelerate",
    "trl_dpo": "trl",
    "trl_sft": "trl",
}


def assert_trained_on_the_gpu(model):
    stats = tierflow.stats(model)
    assert stats.device == "cuda:0" and stats.steps == 2
    assert all(one.isfinite().all() for one in weights(model).values())


@pytest.mark.parametrize("name", NEEDS)
def test_the_example(name, tmp_path):
    pytest.importorskip(NEEDS[name])
    assert_trained_on_the_gpu(run_example(f"with_{name}.py", tmp_path, host_memory="8MiB"))


def test_the_notebook(tmp_path):
    names = {"MODEL": save_base(tmp_path / "base"), "FOLDER": str(tmp_path)}
    names |= {"HOST_MEMORY": "8MiB", "STEPS": 2}
    for cell in json.loads((EXAMPLES / "colab.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code" and cell["id"] not in ("install", "settings"):
            exec("".join(cell["source"]), names)
    assert names["after"] < names["before"]
    assert_trained_on_the_gpu(names["model"])
    assert_same_bits(tensors_in(tmp_path), weights(names["model"]))


@pytest.fixture
def train_flags(tmp_path):
    (tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog " * 40)
    flags = ["train", "--model", save_base(tmp_path / "base"), "--data", str(tmp_path / "a.txt")]
    flags += ["--output", str(tmp_path / "out"), "--nvme", str(tmp_path), "--device", "cuda"]
    return [*flags, "--steps", "3", "--seq-len", "16", "--lr", "1e-2", "--device-memory", "1MiB"]


def assert_the_loss_fell(folder):
    ids = torch.tensor([hf.AutoTokenizer.from_pretrained(folder / "out")("the lazy dog").input_ids])
    before, after = (
        hf.AutoModelForCausalLM.from_pretrained(folder / name)(ids, labels=ids).loss
        for name in ("base", "out")
    )
    assert after < before - 0.2


def test_the_command_line(train_flags, tmp_path):
    assert cli.main([*train_flags, "--host-memory", "1MiB", "--recompute"]) == 0
    assert_the_loss_fell(tmp_path)


@pytest.mark.usefixtures("fake_gpu")
def test_the_command_line_on_two_cards(train_flags, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GPUS", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node=2", "-m", "tierflow", *train_flags]
    subprocess.run(command, check=True, timeout=240)
    assert_the_loss_fell(tmp_path)
