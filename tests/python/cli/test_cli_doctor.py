import json
import os
import subprocess

import torch

import tierflow
from tierflow import cli


def test_it_reports_what_training_then_uses(tmp_path, capsys):
    assert cli.main(["doctor", "--json", "--nvme", str(tmp_path)]) == 0
    findings = {one["topic"]: one for one in json.loads(capsys.readouterr().out)["findings"]}
    model = tierflow.offload(torch.nn.Linear(2, 2), device="cpu", nvme=tmp_path)
    stats = tierflow.stats(model)
    tierflow.close(model)
    assert findings["instruction set"]["text"].startswith(stats.instruction_set)
    assert (findings["io_uring"]["severity"] == "ok") == (stats.io_engine == "io_uring")
    assert torch.__version__ in findings["build"]["text"]
    assert all((one["severity"] == "ok") == (one["remedy"] is None) for one in findings.values())
    assert not list(tmp_path.iterdir())


def test_the_remedy_for_a_missing_folder_makes_it(tmp_path, capsys):
    folder = tmp_path / "it's $HOME; a b"
    assert cli.main(["doctor", "--nvme", str(folder)]) == 1
    remedy = capsys.readouterr().out.splitlines()[-1]
    subprocess.run(remedy[remedy.index("mkdir") :], shell=True, check=True, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [folder]
    assert cli.main(["doctor", "--nvme", str(folder)]) == 0


def test_a_name_need_not_be_utf_8(tmp_path, capsys):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    assert cli.main(["doctor", "--nvme", str(folder)]) == 0
    assert "caf\ufffd" in capsys.readouterr().out
