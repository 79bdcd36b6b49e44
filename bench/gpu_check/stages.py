"""The stages, the most telling first."""

import functools
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from gpu_check import bundle
from gpu_check.runner import ROOT, WORK, Ended, Run

BUILD = WORK / "cmake"
KERNELS_TEST = BUILD / "tests/kernels/kernels_test"
TARGETS = ["_core", "core_test", "kernels_test", "device_adam_bench", "tierflow-bench"]


def build(run: Run) -> None:
    # Tests would be skipped without a GPU, and a stage of skipped tests must not pass.
    measure("machine", run)
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_PREFIX_PATH": bundle.unpack(run.bundle, WORK / "libraries"),
        "Python_EXECUTABLE": sys.executable,
        **bundle.nccl_options(),
        **{f"TIERFLOW_{part}": "ON" for part in ("CUDA", "TESTS", "BENCH", "PYTHON")},
    }
    run.command("cmake", "-S", ROOT, "-B", BUILD, *(f"-D{k}={v}" for k, v in options.items()))
    jobs = str(len(os.sched_getaffinity(0)))
    run.command("cmake", "--build", BUILD, "--parallel", jobs, "--target", *TARGETS)
    package = WORK / "site/tierflow"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "python/tierflow", package)
    for module in (BUILD / "python/bindings").glob("_core*.so"):
        shutil.copy(module, package)


def cpp_tests(run: Run) -> None:
    run.figures["core_test"] = _totals(run.command(BUILD / "tests/core_test", "--gtest_brief=1"))
    run.figures["kernels_test"] = _totals(run.command(KERNELS_TEST, "--gtest_brief=1"))


def nccl(run: Run) -> None:
    """Built here, so that a machine without NCCL fails this stage alone."""
    run.command("cmake", "--build", BUILD, "--target", "nccl_test")
    _need_gpu(run)
    results = WORK / "nccl.json"
    options = ["--gtest_brief=1", f"--gtest_output=json:{results}"]
    output = run.command(BUILD / "tests/nccl_test", *options)
    run.figures["nccl_test"] = _totals(output)
    first_test = json.loads(results.read_text())["testsuites"][0]["testsuite"][0]
    run.figures["gpus"] = int(first_test.get("gpus", 0))
    if run.figures["gpus"] == 0:
        raise Ended("failed", "the tests found no GPU")


def python_tests(run: Run) -> None:
    options = [
        "-q",
        "--tb=short",
        "--ignore=tests/python/runtime/test_properties.py",
        "-k",
        run.device,
    ]
    output = run.command(sys.executable, "-m", "pytest", *options)
    run.figures["pytest"] = output.splitlines()[-1]


def sanitizer(run: Run) -> None:
    _need_gpu(run)
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        output = run.command(*command, KERNELS_TEST, "--gtest_brief=1", "--gtest_filter=-*Huge*")
        run.figures[tool] = output.splitlines()[-1]


def device_adam(run: Run) -> None:
    _need_gpu(run)
    result = json.loads(run.command(BUILD / "bench/adam/device_adam_bench"))
    run.figures["cases"] = result["cases"]
    run.figures["against_copy"] = {"ratio": result["ratio"], "at_least": result["target_ratio"]}


def bench(run: Run) -> None:
    """Simulated copies run, and their rates are marked as simulated."""
    folder = os.environ.get("TIERFLOW_NVME", WORK)
    flags: list[str | Path] = ["--device", run.device, "--nvme", folder, "--json"]
    if run.device != "cuda":
        flags += ["--seconds", "0.01", "--memory", "16MiB", "--size", "16MiB"]
    files: list[str | Path] = ["--report", WORK / "bench.html", "--profile", WORK / "profile.json"]
    commands: dict[str, list[str | Path]] = {
        "python": [sys.executable, "-m", "tierflow", "bench", *files],
        "native": [BUILD / "bench/tiers/tierflow-bench"],
    }
    for name, command in commands.items():
        output = run.command(*command, *flags)
        # The progress comes first.
        found = json.loads(output[output.index("{\n") :])
        run.figures[name] = {key: value for key, value in found.items() if key != "disk"}
        if not found["link"]:
            raise Ended("failed", f"the {name} bench measured no copies")


def measure(name: str, run: Run) -> None:
    """In a process of its own, whose figures count even if it then fails or is killed."""
    lines = WORK / "figures.jsonl"
    lines.write_text("")
    try:
        run.command(sys.executable, "-m", "gpu_check.measure", name, run.device, lines)
    finally:
        for line in lines.read_text().splitlines():
            run.figures.update(json.loads(line))


def _totals(output: str) -> list[str]:
    return [line for line in output.splitlines() if line.startswith(("[  PASSED", "[  SKIPPED"))]


def _need_gpu(run: Run) -> None:
    if run.device != "cuda":
        raise Ended("skipped", "this stage needs a GPU")


STAGES: dict[str, Callable[[Run], None]] = {
    "build": build,
    "cpp-tests": cpp_tests,
    "parity": functools.partial(measure, "parity"),
    "python-tests": python_tests,
    "nccl": nccl,
    "resident": functools.partial(measure, "resident"),
    "streamed": functools.partial(measure, "streamed"),
    "copies": functools.partial(measure, "copies"),
    "trace": functools.partial(measure, "trace"),
    "bench": bench,
    "device-adam": device_adam,
    "fits": functools.partial(measure, "fits"),
    "fsdp2": functools.partial(measure, "fsdp2"),
    "largest": functools.partial(measure, "largest"),
    "sanitizer": sanitizer,
}
