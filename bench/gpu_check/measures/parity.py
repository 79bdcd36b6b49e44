"""Against plain PyTorch in fp32, and the same bf16 bits in every placement."""

import os
from dataclasses import replace
from typing import Any

import torch

from gpu_check.cases import TORCH_DEVICE, Figures, llama, placed
from gpu_check.runner import DISK
from harness import timing
from harness.case import ADAMW, GIB, Case
from harness.trainers import training


def measure() -> Figures:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    # Adam turns the rounding noise of a gradient near zero into a step, unless eps is large.
    adamw = ADAMW | {"lr": 1e-3, "eps": 1e-5}
    # Large enough for copies to be in flight while it computes, so that a race shows.
    case = llama(4e8, 2, 512, micro_batches=2, attention="eager", adamw=adamw)

    def trained(case: Case) -> tuple[torch.Tensor, torch.Tensor]:
        with training(case, TORCH_DEVICE) as trainer:
            losses = torch.tensor(timing.run(trainer, 3)[1])
            weights = [one.detach().to("cpu", copy=True) for one in trainer.model.parameters()]
        return losses, torch.cat([weight.flatten() for weight in weights])

    wide = replace(case, dtype=torch.float32)
    expected, actual = trained(replace(wide, trainer="Fused")), trained(placed(wide, GIB))
    yield "fp32_losses", {"torch": expected[0].tolist(), "tierflow": actual[0].tolist()}
    yield "fp32_largest_weight_difference", (actual[1] - expected[1]).abs().max().item()
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=adamw["lr"] / 20)

    expected = trained(placed(case, 16 * GIB))
    on_disk: dict[str, Any] = {"host_memory": 8 * case.shape.parameters, "nvme": DISK}
    for name, variant in {
        "default_budget": placed(case, None),
        "partly_on_device": placed(case, 3 * GIB),
        "streamed": placed(case, GIB // 2),
        "streamed_with_state_on_disk": placed(case, GIB // 2, **on_disk),
    }.items():
        torch.testing.assert_close(trained(variant), expected, rtol=0, atol=0)
        yield f"bf16_{name}", "the bits of the run that fits on the device"
