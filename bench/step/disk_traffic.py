"""Counts the disk bytes of a bf16 AdamW step with the state on disk, as the kernel saw them."""

import argparse
import sys
from pathlib import Path

import torch

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import TENSOR_SHAPE

STATE_BYTES = 10  # Per parameter: the remainder and two moments.
TARGET_BYTES = 20.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--tensors", type=int, default=32, help="of 4Mi parameters each")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    model = torch.nn.ParameterList(
        torch.randn(TENSOR_SHAPE, dtype=torch.bfloat16) for _ in range(args.tensors)
    )
    parameters = sum(parameter.numel() for parameter in model)
    # Weights, gradients and staging.
    host_bytes = 4 * parameters + 128 * 2**20
    tierflow.offload(model, device="cpu", host_memory=host_bytes, nvme=args.folder)
    optimizer = tierflow.AdamW(model.parameters())
    torch.autograd.backward(list(model), [torch.randn_like(parameter) for parameter in model])
    optimizer.step()  # The first step has no state to read.
    tierflow.synchronize(model)

    span = timing.timed(*[optimizer.step] * args.steps, lambda: tierflow.synchronize(model))
    moved, seconds = span.read_bytes + span.written_bytes, span.seconds

    stats = tierflow.stats(model)
    on_disk = sum(stats.held_bytes["disk"].values()) / STATE_BYTES
    print(stats.placement())
    print(f"{parameters:,} parameters, {on_disk / parameters:.1%} with their state on disk")
    print(
        f"{moved / on_disk / args.steps:.2f} disk bytes for each of those per step "
        f"(target {TARGET_BYTES}), at {moved / seconds / 1e9:.2f} GB/s through {stats.io_engine}"
    )


if __name__ == "__main__":
    main()
