"""The runtime's uploads and downloads, against plain copies of pinned memory."""

from collections.abc import Callable

import torch

import tierflow
from gpu_check.cases import DEVICE, SHRINK, TORCH_DEVICE, Figures
from harness import timing


def measure() -> Figures:
    one = torch.ones(2**25 // SHRINK, dtype=torch.bfloat16, device=TORCH_DEVICE)
    pinned = torch.ones(64, len(one), dtype=one.dtype, pin_memory=one.is_cuda)
    weights = torch.nn.ParameterList(one.clone() for _ in pinned)
    tierflow.offload(weights, device=DEVICE, device_memory=8 * one.nbytes)
    torch.autograd.backward(list(weights), [one] * len(weights))

    def moved() -> dict[str, int]:
        return timing.by_route(tierflow.stats(weights).moved_bytes)

    def drain() -> None:
        tierflow.synchronize(weights)
        one[0].item()

    def seconds(move: Callable[[int], object], rounds: int) -> float:
        return timing.timed(
            lambda: [move(i % len(pinned)) for i in range(rounds * len(pinned))], drain
        ).seconds

    routes: dict[str, tuple[Callable[[int], object], ...]] = {
        "upload": (lambda i: weights[i].detach().max(), lambda i: one.copy_(pinned[i], True)),
        "download": (
            lambda i: weights[i].grad.zero_().add_(one),
            lambda i: pinned[i].copy_(one, True),
        ),
    }
    for route, (ours, plain) in routes.items():
        seconds(plain, 1)
        plain_rate = 5 * pinned.nbytes / seconds(plain, 5)
        yield f"plain_{route}_bytes_per_second", plain_rate
        seconds(ours, 1)  # Shows the order of use.
        before, took = moved()[route], seconds(ours, 5)
        yield route, {"ratio": (moved()[route] - before) / took / plain_rate, "at_least": 0.9}
