"""The output folder: checked before the run, and never written over."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from tierflow._checkpoint.files import move
from tierflow._core import CheckpointError, check_checkpoint_path
from tierflow.cli.errors import CommandError, reason
from tierflow.cli.train import checkpoints, log

ADAPTER = "adapter"  # Its folder, beside a merged model.


def check(folder: Path, needed_bytes: int = 0, resume: bool = False) -> None:
    """Creates nothing, so that a refused run leaves no trace."""
    try:
        if entry := _foreign_entry(folder):
            raise CommandError(
                f"{folder} is not empty (it holds {entry.name}); "
                "pass a new or empty folder as --output"
            )
        if not resume and (saved := checkpoints.find(folder)):
            raise CommandError(
                f"{folder} holds {saved[-1].name}; pass --resume to go on, or a new --output"
            )
        existing = _nearest_existing(folder)
        if not existing.is_dir():
            raise CommandError(f"{existing} is not a folder; pass another --output")
        check_checkpoint_path(folder)
        total_bytes, _, free_bytes = shutil.disk_usage(existing)
    except CheckpointError as error:
        raise CommandError(f"cannot write to --output: {error}") from error
    except OSError as error:
        raise CommandError(
            f"cannot write to {folder}: {reason(error)}; pass another --output"
        ) from error
    # A bucket has no size, and may say so with zeros.
    if total_bytes > 0 and free_bytes < needed_bytes:
        raise CommandError(
            f"the output takes {needed_bytes / 2**20:,.1f} MiB, but {existing} has "
            f"{free_bytes / 2**20:,.1f} MiB free; free space there or pass another --output"
        )


def save(folder: Path, write: Callable[[Path], None], *own: str) -> None:
    """Calls `write` on `folder`. If that fails, writes elsewhere and raises to say where.

    `own` names what this run has saved there already.
    """
    try:
        _write_into(folder, write, own)
        return
    except CommandError:
        raise
    # safetensors and tokenizers report I/O errors with types of their own or as plain Exception.
    except Exception as error:
        failure = f"cannot save to {folder}: {reason(error)}"

    for parent in (folder.absolute().parent, Path(tempfile.gettempdir())):
        if rescued := _write_to_new_folder(parent, f"{folder.name}-rescued-", write):
            raise CommandError(f"{failure}. The trained model is in {rescued} instead")
    raise CommandError(f"{failure}. Saving beside it and in {tempfile.gettempdir()} failed too")


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))


def _foreign_entry(folder: Path, own: Sequence[str] = ()) -> Path | None:
    patterns = (checkpoints.NAME, checkpoints.HIDDEN_NAME)
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    entries = [one for one in entries if one.name not in (log.NAME, *own)]
    return next((one for one in entries if not any(p.fullmatch(one.name) for p in patterns)), None)


def _write_into(folder: Path, write: Callable[[Path], None], own: Sequence[str]) -> None:
    """Through a hidden folder, so that a run which is killed meanwhile can be resumed."""
    partial = folder / ".export.partial"
    if checkpoints.find(folder):  # Then this run holds the folder's lock.
        shutil.rmtree(partial, ignore_errors=True)
    # Of two runs that finish together, only one can create this.
    partial.mkdir(parents=True)
    try:
        write(partial)
        if _foreign_entry(folder, own):
            raise FileExistsError("files appeared in it during the run")
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    try:
        for path in sorted(partial.iterdir(), key=lambda path: path.name.endswith("config.json")):
            move(path, folder / path.name)
    except OSError as error:
        raise CommandError(
            f"cannot move {path.name} to {folder}: {reason(error)}. The trained model is whole "
            f"once the files in {partial} are moved there"
        ) from error
    shutil.rmtree(partial, ignore_errors=True)


def _write_to_new_folder(parent: Path, prefix: str, write: Callable[[Path], None]) -> Path | None:
    try:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError:
        return None
    try:
        write(folder)
    except Exception:
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder
