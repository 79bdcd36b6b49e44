"""Times a save and a load of a bf16 model with Adam, against fio on the same disk traffic."""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import tierflow

sys.path.append(str(Path(__file__).parents[1]))
from harness import timing
from harness.case import TENSOR_SHAPE
from harness.fio import Fio

TARGET_RATIO = 0.8


def measure(work: Callable[[], object]) -> tuple[float, int, int, int]:
    """Seconds, bytes read, bytes written, and the peak of RSS in KiB."""
    Path("/proc/self/clear_refs").write_text("5")
    span = timing.timed(work)
    return span.seconds, span.read_bytes, span.written_bytes, timing.counters("status", "VmHWM")[0]


def fio_seconds(folder: Path, read_bytes: int, written_bytes: int, source: Path) -> float:
    """Both directions at once. It writes a new file too."""
    jobs = {}
    if read_bytes > 2**24:
        jobs["read"] = ["--rw=read", f"--filename={source}", f"--io_size={read_bytes}"]
    if written_bytes > 2**24:
        jobs["write"] = ["--rw=write", f"--filename={folder / 'fio'}", f"--size={written_bytes}"]
        jobs["write"].append("--end_fsync=1")
    seconds = timing.timed(lambda: Fio().run(jobs)).seconds
    (folder / "fio").unlink(missing_ok=True)
    return seconds


def run(args: argparse.Namespace, folder: Path) -> None:
    with tierflow.init(device="cpu", host_memory=args.host_memory, nvme=folder):
        model = torch.nn.ParameterList(
            torch.randn(TENSOR_SHAPE, dtype=torch.bfloat16) for _ in range(args.tensors)
        )
    optimizer = tierflow.AdamW(model.parameters())

    def train() -> None:
        for parameter in model:
            parameter.backward(torch.randn_like(parameter))
        optimizer.step()
        tierflow.synchronize(model)

    training_kib = measure(train)[3]
    print(f"{sum(one.numel() for one in model):,} parameters\n{tierflow.stats(model).placement()}")
    path = folder / "saved"
    operations: dict[str, Callable[[], object]] = {
        "save": lambda: tierflow.save(path, model, optimizer),
        "load": lambda: tierflow.load(path, model, optimizer),
    }
    ratios: dict[str, list[float]] = {name: [] for name in operations}
    for _ in range(args.rounds):
        for name, work in operations.items():
            seconds, read, written, peak_kib = measure(work)
            source = max(path.iterdir(), key=lambda file: file.stat().st_size)
            theirs = fio_seconds(folder, read, written, source)
            ratios[name].append(theirs / seconds)
            print(
                f"{name}: {read / 1e9:.1f} GB read and {written / 1e9:.1f} written in "
                f"{seconds:.1f} s, fio {theirs:.1f} s; RSS {(peak_kib - training_kib) / 1024:+.0f} "
                "MiB against training",
                flush=True,
            )
        shutil.rmtree(path)
    for name, values in ratios.items():
        print(f"{name}: {statistics.median(values):.2f} of fio's speed (target {TARGET_RATIO})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", required=True)
    parser.add_argument("--host-memory")
    parser.add_argument("--tensors", type=int, default=240, help="of 4Mi parameters each")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        run(args, Path(folder))


if __name__ == "__main__":
    main()
