"""The libraries that a GPU machine may lack, as packages and wheels that need no installing."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from gpu_check.runner import BUILD, ROOT

FOLDER = ROOT / "build/gpu-bundle"
PACKAGES = [
    *("libtbb-dev", "libtbb12", "libtbbmalloc2", "libtbbbind-2-5"),
    *("liburing-dev", "liburing2", "libaio-dev", "libaio1"),
    *("libxsimd-dev", "libxxhash-dev", "libcli11-dev", "nlohmann-json3-dev"),
    *("libgtest-dev", "libgmock-dev"),
]
WHEELS = ["bitsandbytes", "torchao"]


def prepare() -> None:
    """Downloads for x86-64, whatever this machine is. Needs Debian 12's apt sources, not root."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    for old in FOLDER.iterdir():
        old.unlink()
    with tempfile.TemporaryDirectory() as state:
        Path(state, "partial").mkdir()
        options = {
            "APT::Architecture": "amd64",
            "APT::Architectures": "amd64",
            "APT::Sandbox::User": "root",
            "Dir::State::Lists": state,
            "Dir::Cache": state,
        }
        apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", *PACKAGES], check=True, cwd=FOLDER)
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    platforms = (f"--platform=manylinux_2_{minor}_x86_64" for minor in (24, 28))
    subprocess.run([*pip, *platforms, "--dest", FOLDER, *WHEELS], check=True)
    size_bytes = sum(package.stat().st_size for package in FOLDER.iterdir())
    print(f"{FOLDER}: {size_bytes / 2**20:.1f} MiB. Copy it with the checkout.")


def nccl_options() -> dict[str, Path]:
    """NCCL is too large for the bundle, and PyTorch's wheel brings one. Else CMake searches."""
    for folder in (Path(entry, "nvidia/nccl").resolve() for entry in sys.path):
        include, library = folder / "include", folder / "lib/libnccl.so.2"
        if (include / "nccl.h").is_file() and library.is_file():
            return {"TIERFLOW_NCCL_INCLUDE_DIR": include, "TIERFLOW_NCCL_LIBRARY": library}
    return {}


def unpack() -> Path:
    """Returns the prefix for CMake. Without a bundle it is empty, and the system's are used."""
    root = BUILD / "libraries"
    for package in FOLDER.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    for wheel in FOLDER.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(BUILD / "site")
    return root / "usr"
