"""Runs the ops of bitsandbytes on its CPU kernels, in place of its compiled CUDA ones."""

import torch

from fake_gpu.pytorch import run_on_host


def adapt():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("bitsandbytes::"):
            run_on_host(name)
