"""A run's checkpoints: `checkpoint-STEP` folders in its output folder."""

import fcntl
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

import tierflow
from tierflow._checkpoint.stored import Stored
from tierflow.cli.errors import CommandError, reason
from tierflow.cli.optimizers import Optimizers
from tierflow.cli.train.team import Team

BATCH_SIZE = "--batch-size"  # That of all ranks together.
NAME = re.compile(r"checkpoint-(\d+)")
# The model while it is written, and the trial of the mount.
HIDDEN_NAME = re.compile(r"\.(checkpoint-\d+|export)\.(partial|old)|\.tierflow-check-\d+")


def find(folder: Path) -> list[Path]:
    """The oldest first."""
    return [path for path in _numbered(folder) if not _is_unfinished(path)]


def _numbered(folder: Path) -> list[Path]:
    steps = {
        int(match[1]): path for path in folder.glob("*") if (match := NAME.fullmatch(path.name))
    }
    return [steps[step] for step in sorted(steps)]


def _is_unfinished(path: Path) -> bool:
    """Whether it is what a kill has left of a save or of a removal, and holds nothing else."""
    return (
        path.is_dir()
        and all(one.name.startswith("tierflow-") for one in path.glob("*"))
        and not tierflow.is_checkpoint(path)
    )


def saved_identity(folder: Path) -> dict[str, Any] | None:
    """That of the run whose checkpoints are there. Reads no weights."""
    if not (found := find(folder)):
        return None
    stored = Stored(found[-1])
    with stored.interpreting():
        extra = stored.decode(stored.description["extra"])
    if not isinstance(extra, dict) or "run" not in extra:
        raise CommandError(f"{found[-1]} was not saved by tierflow train")
    identity: dict[str, Any] = {"--optimizer": "adamw"} | extra["run"]
    # Release 0.1 learnt every token, and its checksum is of tokens that were cut in another way.
    return identity if "--loss-on" in identity else identity | {"--loss-on": "all", "--data": None}


def check_identity(folder: Path, saved: dict[str, Any], ours: dict[str, Any], ranks: int) -> None:
    for flag in ours | saved:
        before, now = saved.get(flag), ours.get(flag)
        if flag == "--data" and before is None:
            print("note: the checkpoint is from release 0.1, so --data is taken on trust")
        elif (before or None) != (now or None):
            flag += " times the ranks" if flag == BATCH_SIZE and ranks > 1 else ""
            raise CommandError(
                f"{find(folder)[-1]} was trained with {flag} {before}, not {now}; resume with "
                "the same, or pass a new --output"
            )


class Checkpoints:
    """`identity` is what a resumed run must share with the first, by flag."""

    def __init__(
        self,
        folder: Path,
        keep: int,
        identity: dict[str, Any],
        tokenizer_files: dict[str, bytes],
        team: Team,
    ) -> None:
        self.folder = folder
        self._team = team
        self._keep = keep
        self._identity = identity
        self._tokenizer_files = tokenizer_files
        self._saving: tierflow.Saving | None = None
        self._lock: int | None = None
        self._found = find(folder)

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def resume(self, model: torch.nn.Module, optimizer: Optimizers) -> Any:
        """Claims the folder. Returns the progress that the newest one holds, if any."""
        self._team.on_first(self._claim)
        if not self._found:
            return None
        return tierflow.load(self._found[-1], model, optimizer)["progress"]

    def start(
        self, step: int, model: torch.nn.Module, optimizer: Optimizers, progress: Any
    ) -> tierflow.Saving:
        self.settle(wait=True)
        extra = {
            "run": self._identity,
            "progress": progress,
            "tokenizer_files": self._tokenizer_files,
        }
        whole = not self._identity["--lora"]
        self._saving = tierflow.save(
            self.path(step), model, optimizer, extra=extra, frozen=whole, background=True
        )
        return self._saving

    def settle(self, wait: bool) -> None:
        """Removes old ones once the newest is durable. A failed save does not end the run."""
        if self._saving is None or not (wait or self._saving.done()):
            return
        saving, self._saving = self._saving, None
        try:
            saving.wait()
            if self._team.rank > 0:
                return
            for path in find(self.folder)[: -self._keep]:
                # The manifest goes first, so that a kill leaves no checkpoint that lacks files.
                for manifest in path.glob("tierflow-checkpoint.*"):
                    manifest.unlink()
                shutil.rmtree(path)
            for path in list(self.folder.iterdir()):
                if HIDDEN_NAME.fullmatch(path.name) or (
                    NAME.fullmatch(path.name) and _is_unfinished(path)
                ):
                    shutil.rmtree(path)
        except (tierflow.CheckpointError, OSError) as error:
            warn(error)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def _claim(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise tierflow.CheckpointError(f"cannot use {self.folder}: {reason(error)}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken = find(self.folder) != self._found
        except OSError as error:
            # Other errors are from a file system that has no locks for folders.
            taken = isinstance(error, BlockingIOError)
        if taken:
            raise CommandError(f"another run is using {self.folder}; pass another --output")


def warn(error: Exception) -> None:
    print(f"\ntierflow train: warning: {error}", file=sys.stderr)
