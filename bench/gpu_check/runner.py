"""Runs the stages' commands until the deadline, and keeps the report on disk up to date."""

import contextlib
import ctypes
import json
import os
import subprocess
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/gpu-check"
FIGURES = BUILD / "figures.jsonl"
DISK = os.environ.get("TIERFLOW_NVME", str(BUILD))
ON_STAND_IN = "FAKE_CUDA_BUILD" in os.environ

_LOG_TAIL_CHARACTERS = 4000
_PR_SET_CHILD_SUBREAPER = 36


def is_rehearsal(device: str) -> bool:
    return device == "sim" or ON_STAND_IN


class Ended(Exception):
    """Ends a stage with a status, and the reason."""


class Run:
    def __init__(self, device: str, output: Path, seconds: float) -> None:
        self.device, self.output = device, output
        self.figures: dict[str, Any] = {}  # Those of the current stage.
        self.report_path = output / "gpu-check.json"
        self._log = output / "gpu-check.log"
        self._deadline = time.monotonic() + seconds
        kind = "stand-in" if ON_STAND_IN else device
        self._report: dict[str, Any] = {"device": kind, "stages": {}}
        if self.report_path.exists():
            try:
                earlier = json.loads(self.report_path.read_text())
                # A rehearsal's entries never mix with measured ones.
                if earlier["device"] == kind:
                    self._report["stages"] = dict(earlier["stages"])
            except (ValueError, KeyError, TypeError):
                raise SystemExit(f"{self.report_path} is not a report; move it") from None
        for folder in (output, BUILD):
            folder.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        # Orphans become our children, so `command` finds even those that left their session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def stage(self, name: str, body: Callable[["Run"], None]) -> str:
        with self._log.open("a") as log:
            for file in (log, None):
                print(f"== {name}", file=file, flush=True)
        start = time.monotonic()
        self.figures = {}
        entry: dict[str, Any] = {
            "status": "unfinished",
            "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "figures": self.figures,
        }
        self._report["stages"][name] = entry
        self._save()
        try:
            body(self)
            entry["status"] = self._verdict()
        except Ended as ended:
            entry["status"], entry["reason"] = ended.args
            print(entry["reason"])
        finally:
            entry["seconds"] = round(time.monotonic() - start, 1)
            self._save()
        targets = {key: value for key, value in self.figures.items() if _is_target(value)}
        print(f"{entry['status']} in {entry['seconds']} s", targets or "", flush=True)
        return str(entry["status"])

    def command(self, *words: object) -> str:
        """Returns its output. The built package comes before any that is installed."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise Ended("not run", "the deadline had passed")
        paths = [str(BUILD / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
        environment |= {"GPU_CHECK_DEVICE": self.device, "GPU_CHECK_OUTPUT": str(self.output)}
        if ON_STAND_IN:
            environment["FAKE_CUDA_BUILD"] = str(BUILD / "tests/fake_cuda")
        line, first_byte = list(map(str, words)), self._log.stat().st_size
        status, problem = "failed", None
        try:
            with self._log.open("ab") as log:
                options: Any = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
                subprocess.run(line, timeout=seconds, check=True, **options)
        except subprocess.TimeoutExpired:
            status, problem = "timed out", f"{' '.join(line)} was stopped at the deadline"
        except (OSError, subprocess.CalledProcessError) as error:
            problem = str(error)
        finally:
            _end_children()
        output = self._log.read_bytes()[first_byte:].decode(errors="replace")
        if problem is not None:
            raise Ended(status, f"{output[-_LOG_TAIL_CHARACTERS:]}\n{problem}")
        return output

    def _verdict(self) -> str:
        if is_rehearsal(self.device):
            return "rehearsed"
        targets = [value for value in self.figures.values() if _is_target(value)]
        for target in targets:
            ratio = target["ratio"]
            target["met"] = target.get("at_least", ratio) <= ratio <= target.get("at_most", ratio)
        return "passed" if all(target["met"] for target in targets) else "missed a target"

    def _save(self) -> None:
        draft = self.report_path.with_suffix(".part")
        draft.write_text(json.dumps(self._report, indent=2) + "\n")
        draft.replace(self.report_path)


def _end_children() -> None:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=1)


def _is_target(value: object) -> bool:
    return isinstance(value, dict) and "ratio" in value
