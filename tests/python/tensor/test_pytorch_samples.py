"""A seeded share of PyTorch's samples. `python pytorch_samples.py --all` runs every entry."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_no_sample_gives_a_wrong_result_or_crashes():
    pytest.importorskip("expecttest", reason="PyTorch's samples import it")
    script = Path(__file__).with_name("pytorch_samples.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("'right'") == 3
