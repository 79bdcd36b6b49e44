import contextlib
import io
import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from tierflow import cli

BENCH = Path(__file__).parents[3] / "bench/step"
GPU = "--device-memory 20GiB --host-memory 512GiB"


def plan(flags, *more, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["plan", "--json", *flags.split(), *map(str, more)]) == status
    return json.loads(output.getvalue())


def tiny(tied):
    return LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=8,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        dtype=torch.bfloat16,
    )


def wider():
    config = tiny(tied=False)
    config.hidden_size, config.intermediate_size, config.head_dim = 256, 768, 128
    return config


def totals(table):
    return {name: sum(row.values()) for name, row in table.items()}


def planned_and_real(folder, config, settings, job, error=0.02):
    bench = runpy.run_path(BENCH / "bytes_against_plan.py")
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    planned, real = (bench[side](folder, settings, job, 8) for side in ("planned", "real"))
    assert any(real.moved.values())
    assert planned.together == real.together
    assert planned.moved == pytest.approx(real.moved, rel=error)
    return planned, real


@pytest.mark.parametrize(
    ("settings", "job", "tied"),
    [
        ({"device": "cpu", "host_memory": "3MiB", "moment_dtype": "int8"}, "", False),
        ({"device": "cpu", "host_memory": "800KiB"}, "--accumulate 3 --recompute", True),
        ({"device": "sim", "host_memory": "800KiB", "device_memory": "400KiB"}, "", False),
        ({"device": "sim", "host_memory": "2MiB", "device_memory": "2MiB"}, "", False),
    ],
)
def test_bytes_are_those_of_a_real_step(tmp_path, settings, job, tied):
    planned, real = planned_and_real(tmp_path, tiny(tied), settings, job)
    assert planned.held == real.held


@pytest.mark.parametrize(
    ("settings", "job"),
    [
        ({"device": "sim", "device_memory": "8MiB", "host_memory": "48MiB"}, "--accumulate 2"),
        ({"device": "cpu", "host_memory": "12MiB"}, "--lora 4 --accumulate 2 --recompute"),
        (
            {"device": "sim", "device_memory": "4MiB", "host_memory": "48MiB"},
            "--lora 4 --quantize nf4 --accumulate 2 --recompute",
        ),
    ],
)
def test_bytes_are_those_of_micro_batches_that_take_turns(tmp_path, settings, job):
    """The room that they need is an estimate, so a few small tensors may get another home."""
    if "--quantize" in job:
        pytest.importorskip("bitsandbytes")
    planned, real = planned_and_real(tmp_path, wider(), settings, job)
    assert planned.together > 1
    held = totals(real.held)
    assert totals(planned.held) == pytest.approx(held, rel=0.02, abs=sum(held.values()) / 100)


def test_without_room_for_a_layer_each_micro_batch_fetches_it_to_recompute(tmp_path):
    settings, job = {"device": "cpu", "host_memory": "4MiB"}, "--accumulate 3 --recompute"
    assert planned_and_real(tmp_path, wider(), settings, job, error=0.1)[0].together == 3


def test_the_advised_accumulation_is_the_least_that_hides_the_offload():
    job = "--params 17B --ranks 4 --device-memory 16GiB --host-memory 64GiB --disk 0 --recompute"
    job += " --seq-len 4096 --accumulate"
    advised = plan(job, 1)["step"]["hiding_batches"]
    steps = [plan(job, count)["step"] for count in (2, 3, 4, 16)]
    assert (advised, [step["hidden"] for step in steps]) == (4, [False, False, True, True])
    assert steps[-1]["micro_batches_together"] > 1


def test_activations_that_wait_on_disk_count_as_its_wear():
    job = "--params 7B --device-memory 8GiB --host-memory 8GiB --lora 8 --recompute --accumulate 8"
    step = plan(f"{job} --seq-len 4096")["step"]
    assert not any(step["moved_bytes"]["disk_write"].values())
    written = step["disk_write_bytes_per_day"] / 86400 * step["seconds"]
    assert written == pytest.approx(step["moved_activation_bytes"]["disk_write"])
    assert written > 4 << 30


def test_a_card_by_name_and_the_command_that_it_recommends(command):
    job = "--params 7B --gpu 'RTX 4090' --ram 64GiB --disk 2TB --seq-len 4096 --batch-size 4"
    status, printed = command(f"plan {job}")
    assert (status, "fits: no" in printed, "fits: yes" in printed) == (1, True, False)
    advised = re.search(r"this fits instead:\ntierflow train --shape 7B .* tuned (.*)", printed)[1]
    assert "--recompute" in advised

    status, printed = command(f"plan {job} {advised.partition('--nvme')[0]}")
    assert (status, "fits: yes" in printed) == (0, True)
    assert re.search(r"matmul +132.2 TFLOP/s +data sheet", printed)
    assert re.search(r"estimated step: [\d.]+ to [\d.]+ s", printed)
    assert re.search(r"rated for 1,200 TB of writes wears out in [\d.]+ days", printed)
    assert printed.endswith(f" tuned {advised}\n")


def test_the_recommended_command_quotes_the_users_text(command):
    tiny(tied=False).save_pretrained("a b; c")
    printed = command("plan --model 'a b; c' --gpu t4")[1]
    assert shlex.split(printed.splitlines()[-1])[:4] == ["tierflow", "train", "--model", "a b; c"]


@pytest.mark.cuda
@pytest.mark.usefixtures("fake_gpu")
@pytest.mark.parametrize("job", ["--no-packing", "--recompute"])
def test_activations_are_those_of_a_real_step(tmp_path, job):
    bench = runpy.run_path(BENCH / "activations_against_plan.py")
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
    bench["save_model"]("llama", sizes | {"num_attention_heads": 2, "vocab_size": 257}, tmp_path)
    planned, peak = bench["compare"](tmp_path, 128, job)
    assert planned == pytest.approx(peak, rel=0.15)


def test_a_trillion_parameters_on_gpus_that_are_not_here():
    result = plan("--params 1T --ranks 64 --device-memory 40GiB --host-memory 128GiB")
    assert result["parameters"] == pytest.approx(1e12, rel=0.02)
    assert result["budget_bytes"] == {"device": 40 << 30, "host": 128 << 30, "disk": None}
    sent = sum(result["step"]["moved_bytes"]["send"].values())
    assert sent == pytest.approx(3 * 2 * result["parameters"] * 63 / 64, rel=0.01)
    assert {rate["origin"] for rate in result["step"]["rates"].values()} == {"assumed"}


@pytest.mark.parametrize(
    ("flags", "key"),
    [("--disk 0", "largest_without_disk"), ("--disk 4GB --moment-dtype int8", "largest_with_disk")],
)
def test_the_largest_model_fits_and_a_larger_does_not(flags, key, capsys):
    flags += " --device cpu --host-memory 2GiB --params"
    largest = plan(flags, "100M")[key]
    assert plan(flags, round(0.96 * largest))["refusal"] is None
    refused = plan(flags, round(1.04 * largest), status=1)
    assert refused["step"] is None
    assert "--host-memory" in refused["refusal"]
    assert refused["refusal"] in capsys.readouterr().err


def test_experts_that_a_token_skips_cost_no_compute(tmp_path):
    def compute_seconds(active):
        MixtralConfig(num_hidden_layers=4, num_experts_per_tok=active).save_pretrained(tmp_path)
        return plan(f"{GPU} --tokens 1e6 --model", tmp_path)["step"]["busy_seconds"]["compute"]

    assert 3 < compute_seconds(8) / compute_seconds(2) < 4


def test_the_text_marks_the_origin_of_each_rate(capsys):
    flags = "--params 1B --device-memory 2GiB --host-memory 6GiB --rate disk_read=12GB"
    assert cli.main(["plan", *flags.split()]) == 0
    lines = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    assert lines["disk_read"] == ["disk_read", "12", "GB/s", "given"]
    assert lines["disk_write"][-1] == "assumed"
    assert lines["bottleneck:"][1] == "disk"
    assert {"held", "estimated", "offload:", "SSD", "largest"} <= set(lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--params 17", "--params must be from 20,000"),
        ("--params 1e300", "--params must be from 20,000"),
        ("--params 1M --ranks 5000", "from 1 to 4096 ranks"),
        ("--params 1M --device tpu", "'tpu' is unknown"),
        ("--params 1M --rate ssd=1GB", 'no rate "ssd"'),
        ("--params 1M --rate upload=nan", "must be from"),
        ("--params 1M --profile /nowhere.json", "/nowhere.json"),
        ("--params 1M --nvme /nowhere", "does not exist"),
        ("--model /nowhere", "there is no folder"),
        ("--params 70B --ranks 2 --device cpu --host-memory 1MiB", "stripes"),
    ],
)
def test_bad_input_is_named(flags, message, capsys):
    assert cli.main(["plan", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_in_the_description_is_named(encoding, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding=encoding)
    assert cli.main(["plan", "--model", str(tmp_path)]) == 1
    assert "byte-order mark" in capsys.readouterr().err
