"""Gives weights addresses in a scratch file, for writers that take all of them before writing."""

import contextlib
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from tierflow._checkpoint.entries import replaced
from tierflow._checkpoint.files import bytes_of
from tierflow._params.formats import is_wrapper
from tierflow._runtime.sources import CPU
from tierflow._tensor.handle import Handle, real_copy, source_of

Folder = str | os.PathLike[str]
Tensors = dict[str, torch.Tensor]
Value = TypeVar("Value")

# FUSE refuses a shared mapping. Without MAP_NORESERVE, which Python names only from 3.13 on, the
# kernel would refuse a private one that is larger than RAM.
_MAPPING = mmap.MAP_PRIVATE | 0x4000


def has_handles(values: Iterable[Any]) -> bool:
    return any(isinstance(one, Handle) for one in values)


def file_backed(value: Value, folder: Folder) -> Value:
    """Handles in nested dicts and lists become pages of the file, and tied ones stay tied."""
    handles = _handles_in(value)
    real = in_a_file(_read(handles), folder, roomy_swap_folders(handles.values()))
    return _with_handles(value, lambda one: real[_identity(one)])  # type: ignore[no-any-return]


def read_along(value: Any) -> None:
    """What a rank that writes nothing does meanwhile, since `file_backed` needs its shards."""
    for _ in _read(_handles_in(value)):
        pass


def roomy_swap_folders(tensors: Iterable[Any]) -> list[str]:
    """Those of the tensors' runtime that have room for a copy of them."""
    handles = [one for one in tensors if isinstance(one, Handle)]
    folders = source_of(handles[0]).record.session.config.nvme if handles else ()
    size_bytes = sum(one.nbytes for one in handles)
    return [folder for folder in folders if shutil.disk_usage(folder).free > size_bytes]


def in_a_file(
    tensors: Iterable[tuple[Any, torch.Tensor]], folder: Folder, others: Sequence[Folder]
) -> dict[Any, Any]:
    """The file goes away with the last of the tensors.

    A mount that has no nameless files is remote or slow, so then one of `others` is tried first.
    """
    os.makedirs(folder, exist_ok=True)
    for place in (folder, *others):
        try:
            descriptor = os.open(place, os.O_TMPFILE | os.O_RDWR, 0o600)
        except OSError:
            continue
        with open(descriptor, "r+b") as file:
            places = _write(tensors, file)
            return _views(_map(file), places)

    # Such a mount may read a file only once it is closed, and only while it has a name.
    path = Path(folder, f".tierflow-scratch-{secrets.token_hex(4)}")
    try:
        with open(path, "xb") as new:
            places = _write(tensors, new)
        with open(path, "rb") as old:
            pages = _map(old)
    except BaseException:
        _remove(path, os.getpid())
        raise
    weakref.finalize(pages, _remove, path, os.getpid())
    return _views(pages, places)


def _write(tensors: Iterable[tuple[Any, torch.Tensor]], file: BinaryIO) -> dict[Any, Any]:
    places, size_bytes = {}, 0
    for key, one in tensors:
        places[key] = size_bytes, one.dtype, one.shape
        size_bytes += file.write(bytes_of(one)) + file.write(bytes(-one.nbytes % mmap.PAGESIZE))
    file.write(bytes(1))  # An empty file cannot be mapped.
    file.flush()
    return places


def _map(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, flags=_MAPPING)


def _views(pages: mmap.mmap, places: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: torch.frombuffer(pages, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        for key, (offset, dtype, shape) in places.items()
    }


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            path.unlink()


def _handles_in(value: Any) -> dict[Hashable, Handle]:
    found: dict[Hashable, Handle] = {}
    _with_handles(value, lambda one: found.setdefault(_identity(one), one))
    return found


def _with_handles(value: Any, replace: Callable[[Handle], torch.Tensor]) -> Any:
    def visit(one: Any) -> Any:
        if isinstance(one, torch.Tensor) and is_wrapper(one):
            names, context = one.__tensor_flatten__()  # type: ignore[attr-defined]
            inner = {name: visit(getattr(one, name)) for name in names}
            return type(one).__tensor_unflatten__(inner, context, one.shape, one.stride())  # type: ignore[attr-defined]
        return replace(one) if isinstance(one, Handle) else one

    return replaced(value, visit)


def _read(handles: dict[Hashable, Handle]) -> Iterator[tuple[Hashable, torch.Tensor]]:
    return ((same, real_copy(one, CPU)) for same, one in handles.items())


def _identity(handle: Handle) -> Hashable:
    return source_of(handle), handle.storage_offset(), handle.shape, handle.stride(), handle.dtype
