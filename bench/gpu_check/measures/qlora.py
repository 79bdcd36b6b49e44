"""LoRA over a 70B Llama in NF4 within 24 GiB of the card, against the same with all of the card."""

from dataclasses import replace

import torch

from gpu_check.cases import SHRINK, Figures, llama, placed, race
from harness import adapters
from harness.case import ADAMW, GIB, Shape

_CARD_BYTES = 24 * GIB


def measure() -> Figures:
    case = llama(7e10, 1, 2048, micro_batches=8, adamw=ADAMW, trainer=adapters.Lora.__name__)
    if SHRINK > 1:  # A 512th would still be a large model for a CPU.
        case = replace(case, shape=Shape.of(4e6))
    yield "parameters", case.shape.parameters
    alone = yield from race({"Compute": replace(case, trainer=adapters.Nf4Compute.__name__)}, 2)

    if SHRINK > 1:
        seconds = yield from race({"Tierflow": placed(case, GIB)}, 2)
    else:
        # What is left has to hold the context, the activations and all that tierflow keeps.
        ballast_bytes = torch.cuda.mem_get_info()[1] - _CARD_BYTES
        ballast = torch.empty(ballast_bytes, dtype=torch.uint8, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        seconds = yield from race({"Tierflow": placed(case, None)}, 2)
        del ballast
    yield "against_Compute", {"ratio": seconds["Tierflow"] / alone["Compute"], "at_most": 1.15}
