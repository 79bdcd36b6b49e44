"""Saving to buckets, Drive, WSL, CIFS and ZFS, whose refusals mounts.c imitates.

The first test runs the others in a process that has it preloaded.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tierflow
from models import assert_same_bits, build, mlp, train, weights
from tierflow import CheckpointError
from tierflow.cli import main
from trainers import arguments, samples

SETTINGS = {"device": "cpu", "host_memory": "8MiB", "io_engine": "threads"}
IS_PRELOADED = "mounts.so" in os.environ.get("LD_PRELOAD", "")
preloaded = pytest.mark.skipif(not IS_PRELOADED, reason="another test runs it, under mounts.c")


@pytest.mark.skipif(IS_PRELOADED, reason="this is the process that it starts")
def test_all_of_these_under_the_imitation(tmp_path):
    library, source = tmp_path / "mounts.so", Path(__file__).with_name("mounts.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    command = [sys.executable, "-m", "pytest", "-q", __file__, f"--basetemp={tmp_path}/inner"]
    environment = os.environ | {"LD_PRELOAD": str(library)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed, 1 skipped" in result.stdout


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@preloaded
def test_a_checkpoint_is_made_replaced_loaded_and_exported_in_a_bucket(tmp_path):
    model = tierflow.offload(build("llama"), dtype="bf16", **SETTINGS)
    optimizer, path = tierflow.AdamW(model.parameters()), tmp_path / "bucket/run/last"
    for step in range(2):
        train(model, optimizer, 1, step)
        tierflow.save(path, model, optimizer)
    assert all(name.startswith(("tierflow-2-", "tierflow-checkpoint.json")) for name in names(path))
    with pytest.raises(OSError, match="not implemented"):
        path.rename(path.with_name("other"))

    other = tierflow.offload(build("llama", 1), dtype="bf16", **SETTINGS)
    tierflow.load(path, other, resumed := tierflow.AdamW(other.parameters()))
    tierflow.export(path, path.with_name("tuned"))
    assert_same_bits(weights(type(model).from_pretrained(path.with_name("tuned"))), weights(model))
    assert train(other, resumed, 2, 2) == train(model, optimizer, 2, 2)


@preloaded
@pytest.mark.parametrize("has_swap", [False, True])
def test_save_pretrained_leaves_no_scratch_file(has_swap, tmp_path):
    model = tierflow.offload(build("mixtral"), nvme=tmp_path if has_swap else None, **SETTINGS)
    model.save_pretrained(folder := tmp_path / "fuse/model")
    assert names(folder) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_same_bits(weights(type(model).from_pretrained(folder)), weights(model))


@preloaded
def test_an_upload_that_fails_at_the_close_is_a_failed_save(tmp_path):
    model = tierflow.offload(mlp(), **SETTINGS)
    for write in (tierflow.save, lambda path, model: tierflow.export(model, path)):
        with pytest.raises(CheckpointError, match="Input/output error"):
            write(tmp_path / "offline/out", model)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@preloaded
def test_the_engines_own_files_in_a_bucket(tmp_path):
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}
    engine, *_ = tierflow.deepspeed.initialize(model=mlp(), config=config, **SETTINGS)
    for tag in ("one", "two"):
        engine.save_checkpoint(tmp_path / "bucket/run", tag)
        engine.save_16bit_model(tmp_path / "bucket/run")
    assert engine.load_checkpoint(tmp_path / "bucket/run")[0].endswith("two")
    assert names(tmp_path / "bucket/run") == ["latest", "one", "pytorch_model.bin", "two"]
    torch.distributed.destroy_process_group()


@preloaded
def test_the_command_trains_into_a_bucket_and_refuses_an_unsafe_mount_first(tmp_path, capsys):
    def run(mount):
        (tmp_path / mount).mkdir(exist_ok=True)
        flags = "--shape 1M --seq-len 8 --steps 3 --save-every 1 --keep 1 --resume --device cpu"
        output = tmp_path / mount / "run"
        return main(["train", *flags.split(), f"--output={output}"])

    (killed := tmp_path / "bucket/run/checkpoint-7").mkdir(parents=True)
    (killed / "tierflow-1-00000.safetensors").write_text("cut short")
    assert not run("bucket")
    found = names(killed.parent)
    assert "model.safetensors" in found
    assert len([name for name in found if name.startswith((".", "checkpoint"))]) == 1
    capsys.readouterr()
    for mount in ("keeps", "offline"):
        assert run(mount)
        out, err = capsys.readouterr()
        assert "cannot be kept safely" in err and "model:" not in out


@preloaded
@pytest.mark.parametrize(("mount", "cause"), [("keeps", "cannot remove"), ("bucket", "own files")])
def test_the_trainer_refuses_before_its_first_step(mount, cause, tmp_path):
    args, config = arguments(tmp_path / mount / "run"), tierflow.Config(**SETTINGS)
    trainer = tierflow.hf.Trainer(build("gpt2"), args, train_dataset=samples(), offload=config)
    with pytest.raises(CheckpointError, match=cause):
        trainer.train()
    assert trainer.state.global_step == 0
