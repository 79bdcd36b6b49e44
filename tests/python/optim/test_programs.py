"""Random training programs. TIERFLOW_PROGRAMS=1000 runs that many of each kind."""

import os

import pytest
import torch

import programs

SEEDS = range(int(os.environ.get("TIERFLOW_PROGRAMS", 12)))

pytestmark = pytest.mark.filterwarnings("ignore:tierflow")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_follows_plain_pytorch(seed):
    programs.check(seed, torch.float32, ["cpu", "sim"])


@pytest.mark.parametrize("seed", SEEDS)
def test_placements_and_detours_change_no_bit_of_a_master(seed):
    programs.check(1000 + seed, torch.bfloat16 if seed % 3 else torch.float16, ["cpu", "sim"])
