"""A step against FSDP2 with offload."""

from dataclasses import replace

from gpu_check.cases import Figures, against, default_host_bytes, llama
from harness.case import GIB


def measure() -> Figures:
    case = llama(7e9, sequences=2)
    # Master, gradient and moments take 16 bytes, and PyTorch rounds pinned blocks up.
    share = min(1.0, default_host_bytes() / (24 * case.shape.parameters))
    layers = max(1, int(case.shape.num_hidden_layers * share))
    yield "layers", layers
    case = replace(case, shape=replace(case.shape, num_hidden_layers=layers))
    yield from against("Fsdp2", case, 24 * GIB, 0.5)
