"""A short batch under the default budget, with the steps that this takes to grow."""

from dataclasses import replace

from gpu_check.cases import (
    Figures,
    llama,
    placed,
    race,
)


def measure() -> Figures:
    case = llama(7e9, sequences=1, tokens=2048)
    yield from race(
        {"Compute": replace(case, trainer="Compute"), "Tierflow": placed(case, None)}, 8
    )
