"""Writes ordinary files with what every mount has. src/checkpoint/file_system.h lists that."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import torch

from tierflow import _core
from tierflow._checkpoint.stored import TYPE_NAMES
from tierflow._core import CheckpointError

Write = Callable[[BinaryIO], object]


def write_new(path: Path, write: Write) -> None:
    """The contents are durable afterwards. A failure leaves no file."""
    file = open(path, "xb")  # noqa: SIM115  A bucket reports its failure in `close`.
    try:
        with file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with suppress(OSError):
            path.unlink()
        raise


def sync_folder(folder: Path) -> None:
    """Any other error is from a mount that has no such step."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def replace(path: Path, write: Write) -> None:
    """The old file, or checkpoint, stays until the new file is whole beside it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        if path.is_dir() and not path.is_symlink() and not _core.is_checkpoint(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)
        write_new(partial, write)
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from None
    try:
        if path.is_symlink():
            path.unlink()
        elif path.is_dir():
            shutil.rmtree(path)
        move(partial, path)
        sync_folder(path.parent)
    except OSError as error:
        where = f"; the new file is {partial}" if partial.exists() else ""
        raise CheckpointError(f"cannot write {path}: {error.strerror}{where}") from None


def move(source: Path, target: Path) -> None:
    """Renames it or, where the mount cannot, copies it."""

    def copy(one: str | Path, other: str | Path) -> None:
        Path(other).unlink(missing_ok=True)
        with open(one, "rb") as old:
            write_new(Path(other), lambda file: shutil.copyfileobj(old, file))

    shutil.move(source, target, copy_function=copy)


def write_safetensors(tensors: Mapping[str, torch.Tensor], file: BinaryIO) -> None:
    """For real tensors on the CPU. The library's own writer truncates and renames."""
    # With the widest type first, each tensor starts at a multiple of its element's size.
    keys = sorted(tensors, key=lambda key: -tensors[key].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key in keys:
        one = tensors[key]
        place = [offset, offset := offset + one.nbytes]
        header[key] = {"dtype": TYPE_NAMES[one.dtype], "shape": one.shape, "data_offsets": place}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for key in keys:
        file.write(bytes_of(tensors[key]))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def check_mount(
    folder: str | os.PathLike[str], trial: Callable[[Path], object] | None = None
) -> None:
    """Rehearses a save before training. `trial` tries a trainer's own needs in a new folder."""
    folder = Path(folder).expanduser()
    _core.check_checkpoint_path(folder)
    if trial is None:
        return
    nearest = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    place = Path(tempfile.mkdtemp(prefix=".tierflow-check-", dir=nearest))
    try:
        trial(place)
    except Exception as error:  # safetensors has a type of its own for I/O errors.
        raise CheckpointError(
            f"the trainer's own files cannot be written to {folder}: {error}; save to another "
            "mount, and copy them from there"
        ) from error
    finally:
        shutil.rmtree(place, ignore_errors=True)
