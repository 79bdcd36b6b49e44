"""A 7B Llama whose weights stream, with many micro-batches that take turns."""

from dataclasses import replace

from gpu_check.cases import SHRINK, Figures, default_host_bytes, llama, placed, race
from harness.case import GIB


def measure() -> Figures:
    case = llama(7e9, sequences=1, tokens=2048, micro_batches=32 if SHRINK == 1 else 4)
    ours = replace(placed(case, 8 * GIB), trainer="Turns")
    seconds = yield from race({"Compute": replace(case, trainer="Compute"), "Turns": ours}, steps=2)
    yield "against_Compute", {"ratio": seconds["Turns"] / seconds["Compute"], "at_most": 1.1}

    # FSDP2's master, gradient and moments take 16 bytes, and PyTorch rounds pinned blocks up.
    share = min(0.25, default_host_bytes() / (24 * case.shape.parameters))
    shape = replace(case.shape, num_hidden_layers=max(1, int(case.shape.num_hidden_layers * share)))
    yield "layers_beside_Fsdp2", shape.num_hidden_layers
    cases = {
        "Fsdp2": replace(case, shape=shape, trainer="Fsdp2"),
        "Turns_beside_Fsdp2": replace(placed(case, 3 * GIB), shape=shape, trainer="Turns"),
    }
    seconds = yield from race(cases, steps=1)
    yield "against_Fsdp2", {"ratio": seconds["Turns_beside_Fsdp2"] / seconds["Fsdp2"], "at_most": 1}
