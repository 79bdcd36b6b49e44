"""What other optimizers cost: Muon's RSS and disk bytes, and the host's time in a fused step."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import CLIP_NORM, Case, Shape

LLAMA_478M = Shape(1536, 4096, 16, 12, 12, 8192)
TARGET_RSS_GIB = 1.7
TARGET_MICROSECONDS = 8


def muon(args: argparse.Namespace) -> None:
    """Muon for the layers' matrices and AdamW for the rest, with nearly everything on disk."""
    shape = Shape.of(args.parameters) if args.parameters else LLAMA_478M
    with tierflow.init(device="cpu", host_memory=args.host_memory, nvme=args.folder):
        model = Case(shape).model()
    matrices = [one for one in model.model.layers.parameters() if one.dim() == 2]
    chosen = set(matrices)
    optimizers = [
        torch.optim.Muon(matrices, lr=1e-5, ns_steps=args.ns_steps),
        torch.optim.AdamW([one for one in model.parameters() if one not in chosen], lr=1e-5),
    ]
    ids = torch.randint(shape.vocab_size, (1, 16))
    for _ in range(timing.WARM_STEPS):  # The first has no state to read.
        model.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        before = tierflow.stats(model).moved_bytes
        span = timing.timed(*(one.step for one in optimizers), lambda: tierflow.synchronize(model))

    stats = tierflow.stats(model)
    print(f"{shape.parameters:,} parameters\n{stats.placement()}\nupdate: {span.seconds:.1f} s")
    for field, size_bytes in stats.held_bytes["disk"].items():
        read, written = (
            stats.moved_bytes[route][field] - before[route][field]
            for route in ("disk_read", "disk_write")
        )
        if size_bytes:
            print(
                f"{field}: read {read / size_bytes:.3f} times, written {written / size_bytes:.3f}"
            )
    peak_gib = timing.counters("status", "VmHWM")[0] / 2**20
    print(f"peak RSS {peak_gib:.2f} GiB (target {TARGET_RSS_GIB})")


def host(args: argparse.Namespace) -> None:
    """The calling thread's own time, since the update runs on others."""
    for kind in (tierflow.AdamW, torch.optim.AdamW):
        model = torch.nn.ParameterList(torch.ones(64, 64) for _ in range(300))
        tierflow.offload(model, device="cpu", dtype="bf16")
        optimizer, parameters = kind(model.parameters()), list(model)
        seconds: dict[str, list[float]] = {"step": [], "zero_grad": []}
        for _ in range(20):
            torch.autograd.backward(parameters, [torch.ones(64, 64).bfloat16()] * len(model))
            for name, spent in seconds.items():
                start = time.thread_time()
                getattr(optimizer, name)()
                spent.append(time.thread_time() - start)
        step, zero = (1e6 * statistics.median(one) / len(model) for one in seconds.values())
        print(
            f"{kind.__module__.partition('.')[0]}'s AdamW, microseconds a parameter: step "
            f"{step:.1f}, zero_grad {zero:.1f} (target {TARGET_MICROSECONDS} together)"
        )
        tierflow.close(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("host", help=host.__doc__).set_defaults(run=host)
    command = commands.add_parser("muon", help=muon.__doc__)
    command.set_defaults(run=muon)
    command.add_argument("--folder", required=True)
    command.add_argument("--parameters", type=float, help="default: the 478M shape")
    command.add_argument("--host-memory", default="256MiB")
    command.add_argument("--ns-steps", type=int, default=5, help="fewer change only the time")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
