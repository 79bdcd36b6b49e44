"""The stages, and the rounds that they make up."""

import json
import os
import pkgutil
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu_check import bundle, measures
from gpu_check.runner import BUILD, DISK, FIGURES, ON_STAND_IN, ROOT, Ended, Run, is_rehearsal

ROUNDS = {
    "works": ["cpp-tests", "parity", "triton", "python-tests", "train"],
    "speed": ["resident", "fits", "copies", "device-adam", "trace"],
    "size": ["largest"],
}
# Beside the Python module, `build` makes the programs of the stages that are to run.
PROGRAMS = {
    "cpp-tests": ["tests/core_test", "tests/kernels/kernels_test"],
    "sanitizer": ["tests/kernels/kernels_test"],
    "device-adam": ["bench/adam/device_adam_bench"],
    "bench": ["bench/tiers/tierflow-bench"],
}
_CORES = len(os.sched_getaffinity(0))
_DESCRIBE = """
import json, torch
from importlib.metadata import version
found = {name: version(name) for name in ("torch", "transformers", "nanobind")}
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    found.update(gpu=gpu.name, gpu_bytes=gpu.total_memory, sm=f"{gpu.major}{gpu.minor}")
print(json.dumps(found))
"""


def build(stages: list[str], run: Run) -> None:
    machine = json.loads(run.command(sys.executable, "-c", _DESCRIBE).splitlines()[-1])
    run.figures.update(machine, python=sys.version.split()[0], cores=_CORES)
    # Tests would be skipped without a GPU, and a stage of skipped tests must not pass.
    if run.device == "cuda" and "gpu" not in machine:
        raise Ended("failed", "PyTorch sees no GPU; scripts/fake-cuda rehearses without one")
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_UNITY_BUILD": "ON",
        "CMAKE_UNITY_BUILD_BATCH_SIZE": 0,
        "CMAKE_CUDA_ARCHITECTURES": machine.get("sm", 75),
        "CMAKE_PREFIX_PATH": bundle.unpack(),
        "Python_EXECUTABLE": sys.executable,
        **bundle.nccl_options(),
        **{f"TIERFLOW_{part}": "ON" for part in ("CUDA", "TESTS", "BENCH", "PYTHON")},
        "TIERFLOW_FAKE_CUDA": ON_STAND_IN,
    }
    definitions = (f"-D{name}={value}" for name, value in options.items())
    run.command("cmake", "-G", "Ninja", "-S", ROOT, "-B", BUILD, *definitions)
    names = ["_core", *(Path(one).name for stage in stages for one in PROGRAMS.get(stage, []))]
    targets = (f"fake_cuda_{name}" if ON_STAND_IN else name for name in names)
    run.command("cmake", "--build", BUILD, "--parallel", _CORES, "--target", *targets)
    package = BUILD / "site/tierflow"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "python/tierflow", package)
    for module in (BUILD / "python/bindings").glob("_core*.so"):
        shutil.copy(module, package)


def _programs(stage: str) -> list[Path]:
    twins = BUILD / "tests/fake_cuda"
    return [twins / Path(one).name if ON_STAND_IN else BUILD / one for one in PROGRAMS[stage]]


def cpp_tests(run: Run) -> None:
    core, kernels = _programs("cpp-tests")
    _gtest(run, core, "--gtest_filter=*cuda*:*Cuda*")
    _gtest(run, kernels, "--gtest_filter=-*Huge*" if ON_STAND_IN else "--gtest_filter=*")


def nccl(run: Run) -> None:
    """Built here, so that a machine without NCCL fails this stage alone."""
    run.command("cmake", "--build", BUILD, "--parallel", _CORES, "--target", "nccl_test")
    _need_real_gpu(run)
    results = BUILD / "nccl.json"
    _gtest(run, BUILD / "tests/nccl_test", f"--gtest_output=json:{results}")
    first_test = json.loads(results.read_text())["testsuites"][0]["testsuite"][0]
    run.figures["gpus"] = int(first_test.get("gpus", 0))
    if run.figures["gpus"] == 0:
        raise Ended("failed", "the tests found no GPU")


def python_tests(run: Run) -> None:
    workers = f"--numprocesses={min(_CORES // 2, 8)}"
    output = run.command(
        sys.executable, "-m", "pytest", "-q", "--tb=short", workers, "-k", run.device
    )
    run.figures["pytest"] = _summary(output)


def triton(run: Run) -> None:
    """Apart from the other tests, so that it cannot pass by being skipped or interpreted."""
    test = "tests/python/params/test_kernels.py::test_a_triton_kernel"
    with tempfile.TemporaryDirectory() as cache:
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
        device = "cuda" if run.device == "cuda" else "cpu"
        output = run.command("env", f"TRITON_CACHE_DIR={cache}", *pytest, f"{test}[{device}]")
        compiled = sorted({one.stem for one in Path(cache).rglob("*.cubin")})
    run.figures.update(pytest=_summary(output), compiled=compiled)
    if not run.figures["pytest"].startswith("1 passed"):
        raise Ended("failed", f"the test did not run:\n{output}")
    if not compiled and not is_rehearsal(run.device):
        raise Ended("failed", "Triton compiled no kernel; unset TRITON_INTERPRET")


def sanitizer(run: Run) -> None:
    _need_real_gpu(run)
    for tool in ("memcheck", "racecheck", "synccheck"):
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        test = [*_programs("sanitizer"), "--gtest_brief=1", "--gtest_filter=-*Huge*"]
        run.figures[tool] = run.command(*command, *test).splitlines()[-1]


def device_adam(run: Run) -> None:
    if run.device != "cuda":
        raise Ended("skipped", "this stage needs CUDA")
    sizes = ["--parameters", 2**20] if ON_STAND_IN else []
    result = json.loads(run.command(*_programs("device-adam"), *sizes))
    run.figures["cases"] = result["cases"]
    run.figures["against_copy"] = {"ratio": result["ratio"], "at_least": result["target_ratio"]}


def bench(run: Run) -> None:
    flags = ["--device", run.device, "--nvme", DISK, "--json"]
    if is_rehearsal(run.device):
        flags += ["--seconds", "0.01", "--memory", "16MiB", "--size", "16MiB"]
    files = ["--report", run.output / "bench.html", "--profile", run.output / "profile.json"]
    python = [sys.executable, "-m", "tierflow", "bench", *files]
    for name, command in (("python", python), ("native", _programs("bench"))):
        output = run.command(*command, *flags)
        # The progress comes first.
        found = json.loads(output[output.index("{\n") :])
        run.figures[name] = {key: value for key, value in found.items() if key != "disk"}
        if not found["link"]:
            raise Ended("failed", f"the {name} bench measured no copies")


def measure(name: str, run: Run) -> None:
    FIGURES.write_text("")
    try:
        run.command(sys.executable, "-m", "gpu_check.measure", name)
    finally:
        for line in FIGURES.read_text().splitlines():
            run.figures.update(json.loads(line))


def _summary(output: str) -> str:
    """Pytest's last line. Triton may print more as the process ends."""
    return str(re.findall(r"^\d+ \w+.* in [\d.]+s.*", output, re.MULTILINE)[-1])


def _gtest(run: Run, program: Path, option: str) -> None:
    lines = run.command(program, "--gtest_brief=1", option).splitlines()
    run.figures[program.name] = [one for one in lines if one.startswith(("[  PASS", "[  SKIP"))]


def _need_real_gpu(run: Run) -> None:
    if is_rehearsal(run.device):
        raise Ended("skipped", "this stage needs a real GPU")


_MEASURES = [one.name for one in pkgutil.iter_modules(measures.__path__)]
STAGES: dict[str, Callable[[Run], None]] = {
    "cpp-tests": cpp_tests,
    "triton": triton,
    "python-tests": python_tests,
    **{name.replace("_", "-"): partial(measure, name) for name in _MEASURES},
    "device-adam": device_adam,
    "bench": bench,
    "nccl": nccl,
    "sanitizer": sanitizer,
}
