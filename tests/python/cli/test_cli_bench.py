import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch

import tierflow
from tierflow.cli import main

QUICK = ["--seconds", "0.002", "--memory", "2MiB", "--size", "4MiB", "--block", "16KiB,64KiB"]
QUICK += ["--depth", "4", "--device", "cpu"]
MARKUP = "<!--<script><img src=x onerror=alert(1)>&amp; {{findings}} é<"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a whole run's files, and its JSON."""
    root = tmp_path_factory.mktemp("bench")
    swap = root / MARKUP / "script>"
    swap.mkdir(parents=True)
    files = ["--report", str(root / "report.html"), "--profile", str(root / "profile.json")]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", *QUICK, "--nvme", str(swap), "--json", *files]) == 0
    assert list(swap.iterdir()) == []
    return root, json.loads(output.getvalue())


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.texts.append(data)


def test_the_report_opens_in_chromium_and_a_path_stays_text(run):
    root, found = run
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--dump-dom"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={root / 'browser'}", (root / "report.html").as_uri()]
    page = Page(subprocess.check_output(command, encoding="utf-8", timeout=120))

    bars = 2 * len(found["ram"]) + len(found["adam"]) + 6 * len(found["disk"])
    bars += 2 * len(found["together"]) + (len(found["numa"]) if len(found["numa"]) > 1 else 0)
    assert page.tags.count("rect") == bars
    assert page.tags.count("section") == 6 + bool(found["numa"])
    assert any(text.endswith(f"{MARKUP}/script>") for text in page.texts)
    assert "absent: the cpu device makes no copies" in page.texts
    assert not {"img", "link", "iframe"} & set(page.tags)
    assert page.tags.count("script") == 2


def test_the_profile_holds_what_was_measured(run):
    root, found = run
    profile = json.loads((root / "profile.json").read_text())
    best = found["best_disk"]
    assert profile["io"] == {key: best[key] for key in ("engine", "block_bytes", "depth")}
    assert profile["disk_mixed_bytes_per_second"] == best["mixed"]["bytes_per_second"]
    assert profile["matmul_flops_per_second"] == found["matmul"][0]["flops_per_second"]
    assert profile["upload_bytes_per_second"] is None


def test_training_takes_its_engine_from_the_profile(run, tmp_path):
    profile = json.loads((run[0] / "profile.json").read_text())
    profile["io"]["engine"] = "threads"
    (tmp_path / "profile.json").write_text(json.dumps(profile))
    model = torch.nn.Linear(4, 4)
    tierflow.offload(model, device="cpu", nvme=tmp_path, profile=tmp_path / "profile.json")
    assert tierflow.stats(model).io_engine == "threads"
    tierflow.close(model)


def test_train_names_a_damaged_profile(tmp_path, capsys):
    (tmp_path / "cut.json").write_text('{"tierflow_profile": 1, "mach')
    assert main(["train", "--shape", "200K", "--profile", str(tmp_path / "cut.json")]) == 1
    assert 'cut.json" is damaged' in capsys.readouterr().err


def test_the_table_shows_an_absent_disk(capsys):
    assert main(["bench", *QUICK, "--only", "adam,disk"]) == 0
    table = capsys.readouterr().out
    assert "baseline" in table
    assert "Disk\n  absent: no folder was given" in table
    assert "RAM (" not in table


def test_a_full_disk_is_refused_before_anything_is_written(tmp_path, capsys):
    flags = ["--nvme", str(tmp_path), "--size", "1PiB", "--report", str(tmp_path / "report.html")]
    assert main(["bench", *flags]) == 1
    assert "1.0 PiB needed" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "tierflow", "bench", "--nvme", tmp_path, "--size", "8MiB"]
    command += ["--only", "ram,disk", "--seconds", "60", "--memory", "1MiB", "--device", "cpu"]
    command += ["--report", tmp_path / "report.html", "--profile", tmp_path / "profile.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = next(line for line in process.stderr if line.startswith("tierflow bench"))
            assert "writing at most" in said
            assert f"8.0 MiB of temporary space in {os.path.realpath(tmp_path)}" in said
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
    assert list(tmp_path.iterdir()) == []
