"""fio, as the reference for every disk figure."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

# Puts fio's buffers on huge pages, as tierflow's are. It can double a virtual disk's rate. Without
# a fixed threshold, only the buffers of its first job would be.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=131072"}
_PATTERNS = {"fill": "write", "read": "read", "write": "write", "mixed": "rw"}


@dataclass(frozen=True)
class Fio:
    engine: str = "io_uring"  # Under tierflow's name.
    depth: int = 16
    block_bytes: int = 2**20

    def run(self, jobs: dict[str, list[str]]) -> dict[str, float]:
        """Each job's bytes a second. They run at once, but for those that have `--stonewall`."""
        command = ["fio", "--output-format=json", "--direct=1", "--thread", "--group_reporting"]
        command += ["--scramble_buffers=0", "--iomem_align=2M", f"--bs={self.block_bytes}"]
        if self.engine == "threads":
            command += ["--ioengine=psync", f"--numjobs={self.depth}"]
        else:
            command += [f"--ioengine={self.engine}", f"--iodepth={self.depth}"]
        for name, options in jobs.items():
            command += [f"--name={name}", *options]
        found = json.loads(subprocess.check_output(command, env=os.environ | _HUGE_PAGES))["jobs"]
        return {job["jobname"]: job["read"]["bw_bytes"] + job["write"]["bw_bytes"] for job in found}

    def rates(self, folder: Path, size_bytes: int, *ways: str, loops: int = 1) -> dict[str, float]:
        """Of "read", "write" or "mixed" passes over a new file, after a write that fills it."""
        share = size_bytes // (self.depth if self.engine == "threads" else 1)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size_bytes)
            common = [f"--filename=/proc/{os.getpid()}/fd/{file.fileno()}", "--stonewall"]
            common += [f"--size={share}", f"--offset_increment={share}"]
            jobs = {way: [*common, f"--rw={_PATTERNS[way]}"] for way in ("fill", *ways)}
            for way in ways:
                jobs[way].append(f"--loops={loops}")
            found = self.run(jobs)
        return {way: found[way] for way in ways}
