"""`tierflow train` on several ranks."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import models
from ranks import run_ranks
from tierflow.cli import main
from tierflow.cli.train import loop

JOB = "train --shape 200K --device cpu --dtype fp32 --seq-len 16 --steps 4 --accumulate 2 --lr 1e-3"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def two_hosts():
    """Two network namespaces with one cable between them, and no other way out."""
    names = [f"tierflow-{os.getpid()}-{host}" for host in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for host, name in enumerate(names, 1):
            ip(f"-n {name} address add 192.0.2.{host}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def assert_like_one_process(folder, job=JOB):
    assert main(shlex.split(f"{job} --batch-size 2 --output {folder}/alone")) == 0
    ours, expected = (models.tensors_in(folder / name) for name in ("run", "alone"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=2e-5)


def test_torchrun_on_two_hosts_follows_one_process(two_hosts, tmp_path):
    launch = "--nnodes 2 --master-addr 192.0.2.1 --master-port 29500"
    hosts = [
        subprocess.Popen(
            shlex.split(
                f"ip netns exec {name} {sys.executable} -m torch.distributed.run {launch} "
                f"--node-rank {rank} -m tierflow {JOB} --output {tmp_path}/run"
            ),
            env=os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, name in enumerate(two_hosts)
    ]
    try:
        first, second = (host.communicate(timeout=300)[0] for host in hosts)
    finally:
        for host in hosts:
            host.terminate()
    assert [host.returncode for host in hosts] == [0, 0]
    assert "4 steps, 256 tokens" in first
    assert "loss" not in second
    assert_like_one_process(tmp_path)


def stop_and_resume(rank, job):
    update, calls = loop.Run._update, []

    def signal_one_rank(*args):
        calls.append(None)
        if rank == 1 and len(calls) == 2:
            signal.raise_signal(signal.SIGTERM)
        return update(*args)

    loop.Run._update = signal_one_rank
    return [main(shlex.split(f"{job} --resume --stage {stage}")) for stage in (1, 2)]


def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path):
    """Their answers differ in length, and the data ends with no batch for one of them."""
    rows = (json.dumps({"prompt": "p", "completion": "ab"[n % 2] * n}) for n in range(1, 14))
    (tmp_path / "d.jsonl").write_text("\n".join(rows))
    job = JOB.replace("--steps 4", f"--data {tmp_path}/d.jsonl --no-packing --epochs 1")
    statuses = run_ranks(2, stop_and_resume, f"{job} --output {tmp_path}/run")
    assert statuses == [[128 + signal.SIGTERM, 0]] * 2
    assert (tmp_path / "run/checkpoint-2").is_dir()
    assert_like_one_process(tmp_path, job)
