"""Refusals name the cause and leave the model as it was."""

import gc
import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import tierflow
from models import assert_same_bits, mlp, train, weights


@pytest.mark.parametrize(
    ("size", "expected"),
    [("48GB", 48 * 10**9), ("48 GiB", 48 << 30), ("48g", 48 << 30), (48e9, 48 * 10**9), (7, 7)],
)
def test_sizes(size, expected):
    assert tierflow.Config(host_memory=size).host_memory == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"host_memory": "12 bananas"}, 'host_memory="12 bananas" is not a size'),
        ({"device_memory": -1}, "device_memory"),
        ({"host_memory": True}, "host_memory"),
        ({"host_memroy": "1GiB"}, "did you mean host_memory"),
        ({"host_memory": "64KiB"}, 'KiB of weights.*raise it to "'),
        ({"device": "sim", "device_memory": "16KiB"}, "device_memory.*raise it to.*0.weight"),
        ({"activation_memory": "1KiB"}, "activation_memory"),
        ({"exclude": "3.*"}, "matches no parameter"),
        ({"exclude": [3]}, "exclude must be"),
        ({"share": "teacher"}, "share must be"),
        ({"share": nn.Linear(1, 1)}, "not offloaded"),
        ({"device": "sim", "device_memory": "1GiB", "sim": {"memory_bytes": 999}}, "device_memory"),
        ({"device": "tpu"}, "unknown"),
        ({"device": "cuda:99"}, 'device="cuda:99"'),
        ({"nvme": "/no/such/folder"}, "/no/such/folder.*does not exist"),
        ({"nvme": "/proc"}, "/proc"),
        ({"nvme": 3}, "nvme=3"),
        ({"dtype": "int8"}, "bf16"),
        ({"threads": 0}, "threads=0"),
        ({"threads": "two"}, "threads='two'"),
        ({"sim": {"sead": 1}}, "did you mean seed"),
        ({"config": {"device": "cpu"}}, "tierflow.Config"),
    ],
)
def test_bad_settings(settings, cause):
    model = mlp()
    with pytest.raises(tierflow.Error, match=cause):
        tierflow.offload(model, **{"device": "cpu", **settings})
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert_same_bits(weights(model), weights(mlp()))


def test_a_keyword_overrides_the_config_and_settings_cannot_change_later():
    config = tierflow.Config(device="sim", host_memory="2MiB")
    model = tierflow.offload(mlp(), config=config, host_memory="3MiB")
    stats = tierflow.stats(tierflow.offload(model, host_memory="3MiB"))
    assert (stats.device, stats.budget_bytes["host"]) == ("sim", 3 << 20)
    with pytest.raises(tierflow.ConfigError, match="offloaded already"):
        tierflow.offload(model, host_memory="4MiB")


def test_state_that_does_not_fit_is_refused_by_the_constructor():
    model = tierflow.offload(mlp(), device="cpu", host_memory="464KiB")
    with pytest.raises(tierflow.CapacityError, match=r"optimizer state.*nvme="):
        tierflow.AdamW(model.parameters())
    assert_same_bits(weights(model), weights(mlp()))
    assert train(model, tierflow.SGD(model.parameters()), steps=1)[0] > 0


def test_a_full_disk_is_refused_by_the_constructor(tmp_path):
    model = tierflow.offload(mlp(), device="cpu", host_memory="564KiB", nvme=tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
    try:
        with pytest.raises(tierflow.CapacityError, match=r"disk tier.*KiB"):
            tierflow.AdamW(model.parameters())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_bits(weights(model), weights(mlp()))
    train(model, tierflow.AdamW(model.parameters()), steps=2)
    assert tierflow.stats(model).held_bytes["disk"]["moment1"] > 0


def swap_files(folder):
    links = (link for link in Path("/proc/self/fd").iterdir() if link.is_symlink())
    return [link for link in links if str(folder) in os.readlink(link)]


def test_a_background_io_error_is_raised_by_the_next_call(tmp_path):
    model = tierflow.offload(mlp(), device="cpu", host_memory="564KiB", nvme=tmp_path)
    optimizer = tierflow.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    tierflow.synchronize(model)
    os.truncate(*swap_files(tmp_path), 0)
    with pytest.raises(tierflow.IoError, match=r"reading the moment. of \d\.(weight|bias) failed"):
        train(model, optimizer, steps=2)
    with pytest.raises(tierflow.IoError):
        tierflow.synchronize(model)
    tierflow.close(model)


def test_a_dropped_model_frees_its_swap_file(tmp_path):
    model = tierflow.offload(mlp(), device="cpu", host_memory="564KiB", nvme=tmp_path)
    train(model, tierflow.AdamW(model.parameters()), steps=1)
    assert swap_files(tmp_path)
    del model
    gc.collect()
    assert not swap_files(tmp_path)


def test_an_op_larger_than_the_window_raises_and_the_model_goes_on():
    model = tierflow.offload(mlp(), device="sim", device_memory="100KiB")
    with pytest.raises(tierflow.CapacityError, match=r"0.weight, 2.weight.*device_memory"):
        torch.linalg.lstsq(model[0].weight, model[2].weight.t())
    assert_same_bits(weights(model), weights(mlp()))


@pytest.mark.parametrize("option", ["capturable", "differentiable"])
def test_an_optimizer_option_that_we_lack_raises(option):
    model = tierflow.offload(mlp(), device="cpu")
    with pytest.raises(tierflow.UsageError, match=option):
        tierflow.AdamW(model.parameters(), **{option: True})
    with pytest.raises(tierflow.UsageError, match=option):
        tierflow.Adam([{"params": model.parameters(), option: True}])


def overlapping():
    model = mlp()
    model.part = nn.Parameter(model[0].weight.data[3:5])
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: mlp().double(), "float64"),
        (lambda: mlp().to("meta"), "meta"),
        (lambda: nn.LazyLinear(3), "not initialised"),
        (nn.ReLU, "no floating-point parameters"),
        (overlapping, "overlap"),
    ],
)
def test_models_that_cannot_be_offloaded(make, cause):
    with pytest.raises(tierflow.UsageError, match=cause):
        tierflow.offload(make(), device="cpu")


def test_two_trained_parameters_over_one_memory_are_refused():
    model = mlp()
    model.twin = nn.Parameter(model[0].weight.data)
    with pytest.raises(tierflow.UsageError, match="same memory"):
        tierflow.AdamW(tierflow.offload(model, device="cpu").parameters())


def test_ctrl_c_ends_a_wait_and_exit_ends_queued_work():
    script = """
        import signal, torch, tierflow

        # The update waits for a gradient on a link that needs over a second for it.
        model = torch.nn.Linear(256, 256, bias=False)
        sim = {"link_bytes_per_second": 2e5}
        tierflow.offload(model, device="sim", device_memory="800KiB", sim=sim)
        optimizer = tierflow.AdamW(model.parameters())
        model.weight.grad = torch.ones(256, 256)
        optimizer.step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            tierflow.synchronize(model)
        except KeyboardInterrupt:
            print("interrupted before the update:", tierflow.stats(model).update_seconds == 0)
    """
    script = textwrap.dedent(script)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "interrupted before the update: True\n")


def test_an_error_names_a_path_that_is_not_utf_8(tmp_path):
    with pytest.raises(tierflow.ConfigError, match=r"caf\\xe9"):
        tierflow.offload(mlp(), device="cpu", nvme=tmp_path / "caf\udce9")
