"""Gives weights addresses in a scratch file, for writers that take all of them before writing."""

import copy
import mmap
import os
import tempfile
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch

from tierflow._runtime.sources import CPU
from tierflow._tensor.handle import Handle, real_copy, source_of

Folder = str | os.PathLike[str]
Tensors = dict[str, torch.Tensor]


def has_handles(values: Iterable[Any]) -> bool:
    return any(isinstance(one, Handle) for one in values)


def file_backed(tensors: Tensors, folder: Folder) -> Tensors:
    """Handles become pages of the file, and tied ones stay tied."""
    real = in_a_file(_read(tensors), folder)
    result = copy.copy(tensors)  # With the versions of the modules, which it has as an attribute.
    result.update(
        (key, real[_identity(one)]) for key, one in tensors.items() if isinstance(one, Handle)
    )
    return result


def read_along(tensors: Tensors) -> None:
    """What a rank that writes nothing does meanwhile, since `file_backed` needs its shards."""
    for _ in _read(tensors):
        pass


def in_a_file(tensors: Iterable[tuple[Any, torch.Tensor]], folder: Folder) -> dict[Any, Any]:
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        places = {}
        for key, one in tensors:
            places[key] = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR), one.dtype, one.shape
            file.write(one.cpu().reshape(-1).view(torch.uint8).numpy().data)
        if not places:
            return {}
        file.flush()
        pages = mmap.mmap(file.fileno(), 0)
    return {
        key: torch.frombuffer(pages, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
        for key, (offset, dtype, shape) in places.items()
    }


def _read(tensors: Tensors) -> Iterator[tuple[Hashable, torch.Tensor]]:
    distinct = {_identity(one): one for one in tensors.values() if isinstance(one, Handle)}
    return ((same, real_copy(one, CPU)) for same, one in distinct.items())


def _identity(handle: Handle) -> Hashable:
    return source_of(handle), handle.storage_offset(), handle.shape, handle.stride(), handle.dtype
