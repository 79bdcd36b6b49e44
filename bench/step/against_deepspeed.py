"""Times one clipped bf16 AdamW step in RAM against DeepSpeed's, from the gradients on."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import CLIP_NORM, TENSOR_SHAPE

Step = Callable[[], None]

TARGET_RATIO = 2.2


def tierflow_step(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> Step:
    model = torch.nn.ParameterList(weights)
    tierflow.offload(model, device="cpu", threads=torch.get_num_threads())
    optimizer = tierflow.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    torch.autograd.backward(list(model), gradients)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        # What backward does with each gradient. The norm is taken in this pass.
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.grad.add_(gradient)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        tierflow.synchronize(model)

    return step


def deepspeed_step(weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> Step:
    """ZeRO-Offload's passes over one flat fp32 partition, with none of its bookkeeping."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    narrow = torch.cat([weight.flatten() for weight in weights])
    master = torch.nn.Parameter(narrow.float())
    wide = master.grad = torch.empty_like(master)
    parts = wide.view(len(gradients), *TENSOR_SHAPE)
    optimizer = DeepSpeedCPUAdam([master], lr=1e-3, weight_decay=0.01)

    @torch.no_grad()
    def step() -> None:
        for part, gradient in zip(parts, gradients, strict=True):
            part.copy_(gradient)
        norm = torch.linalg.vector_norm(wide).item()
        wide.mul_(min(1.0, CLIP_NORM / (norm + 1e-6)))
        optimizer.step()
        narrow.copy_(master)

    return step


def after_a_rest(step: Step) -> timing.Span:
    time.sleep(0.25)  # OpenMP threads spin for a while after the other side's last op.
    return timing.timed(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=32, help="of 4Mi parameters each")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()

    torch.manual_seed(0)
    weights, gradients = (
        [torch.randn(TENSOR_SHAPE, dtype=torch.bfloat16) for _ in range(args.tensors)]
        for _ in range(2)
    )
    steps = {
        "DeepSpeed": partial(after_a_rest, deepspeed_step(weights, gradients)),
        "tierflow": partial(after_a_rest, tierflow_step(weights, gradients)),
    }
    spans = timing.alternate(steps, args.rounds + 1)

    parameters = sum(weight.numel() for weight in weights)
    medians = {name: timing.median_seconds(spans[name][1:]) for name in steps}
    print(f"{parameters:,} parameters, {torch.get_num_threads()} threads")
    for name, median in medians.items():
        print(f"{name:<10}{median * 1e3:8.1f} ms{parameters / median / 1e9:7.2f} G parameters/s")
    ratio = medians["DeepSpeed"] / medians["tierflow"]
    print(f"tierflow is {ratio:.2f} times as fast (target {TARGET_RATIO})")


if __name__ == "__main__":
    main()
