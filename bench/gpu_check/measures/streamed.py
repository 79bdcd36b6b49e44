"""A 7B Llama whose weights stream through a window."""

from gpu_check.cases import Figures, against, llama
from harness.case import GIB


def measure() -> Figures:
    yield from against("Compute", llama(7e9, sequences=8), 8 * GIB, 1.1)
