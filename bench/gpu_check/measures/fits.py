"""A model that fits on the card, and one that nearly does."""

from gpu_check.cases import Figures, against, llama, placed, race
from harness.case import GIB


def measure() -> Figures:
    case = llama(1e9, sequences=4)
    yield from against("Fused", case, 16 * GIB, 1.1)
    # 1B parameters take 13 GiB, so this budget is a tenth short.
    yield from race({"nearly_fits": placed(case, 12 * GIB)})
