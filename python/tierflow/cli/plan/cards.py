"""Common NVIDIA cards, with their maker's figures."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float  # What programs can get: less than the nominal size where ECC takes a part.
    half_tflops: float  # Dense 16-bit products that are summed in fp32.
    fp32_tflops: float
    memory_gb_per_second: float
    pcie: int  # The generation of its 16 lanes.

    def rates(self, is_fp32: bool) -> dict[str, float]:
        """The shares of those peaks that large products and copies usually reach."""
        link = 25e9 * 2.0 ** (self.pcie - 4)
        return {
            "matmul": 0.8e12 * (self.fp32_tflops if is_fp32 else self.half_tflops),
            "memory": 0.75e9 * self.memory_gb_per_second,
            "upload": link,
            "download": link,
        }


CARDS = {
    "3090": Card("RTX 3090", 24, 71, 35.6, 936, 4),
    "4080": Card("RTX 4080", 16, 97.5, 48.7, 717, 4),
    "4090": Card("RTX 4090", 24, 165.2, 82.6, 1008, 4),
    "5090": Card("RTX 5090", 32, 209.5, 104.8, 1792, 5),
    "t4": Card("T4", 15, 65, 8.1, 320, 3),
    "l4": Card("L4", 22.5, 121, 30.3, 300, 4),
    "a10": Card("A10", 22.5, 125, 31.2, 600, 4),
    "a6000": Card("RTX A6000", 48, 154.8, 38.7, 768, 4),
    "l40s": Card("L40S", 45, 362, 91.6, 864, 4),
    "a100-40": Card("A100 40GB", 40, 312, 19.5, 1555, 4),
    "a100-80": Card("A100 80GB SXM", 80, 312, 19.5, 2039, 4),
    "h100": Card("H100 SXM", 79.6, 989, 67, 3350, 5),
    "h200": Card("H200 SXM", 140, 989, 67, 4800, 5),
}


def named(text: str) -> Card:
    """Reads "4090", "RTX 4090" or "A100-80GB"."""
    key = re.sub(r"nvidia|geforce|tesla|rtx|gb$|[\s_-]", "", text.lower())
    for name, card in CARDS.items():
        if name.replace("-", "") == key:
            return card
    raise ArgumentTypeError(
        f"{text!r} is not among {', '.join(CARDS)}; for others pass --device-memory and --rate"
    )
