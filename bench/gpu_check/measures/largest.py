"""Fills the card and RAM, and as much of the disk as a few steps have time for."""

import shutil

import torch

from gpu_check.cases import (
    DEVICE,
    SHRINK,
    Figures,
    default_host_bytes,
    llama,
    placed,
    race,
)
from gpu_check.runner import DISK
from harness import forecast
from harness.case import GIB


def measure() -> Figures:
    device_bytes, host_bytes, disk_bytes = (gib * GIB // SHRINK for gib in (64, 96, 16))
    if SHRINK == 1:
        device_bytes, host_bytes = torch.cuda.mem_get_info()[0] * 3 // 4, default_host_bytes()
        disk_bytes = min(disk_bytes, shutil.disk_usage(DISK).free // 2)
    budgets = "--device-memory", device_bytes, "--host-memory", host_bytes, "--nvme", DISK
    planned = forecast.plan("--device", DEVICE, "--params", host_bytes // 16, *budgets)
    # Each further one takes 14 bytes, and its weight on the device pushes 2 more off that.
    parameters = planned["largest_without_disk"] + disk_bytes // 16
    case = llama(parameters * SHRINK, sequences=2)
    yield "parameters", case.shape.parameters
    case = placed(case, device_bytes * SHRINK, host_memory=host_bytes, nvme=DISK)
    for name, figures in race({"Tierflow": case}, steps=1):
        yield name, figures
        yield "tokens_per_second", case.sequences * case.tokens / figures["seconds"][-1]
        if not any(figures["stats"]["held_bytes"]["disk"].values()):
            raise AssertionError("nothing was on disk")
