"""Finds out which of a loaded model's weights are still just bytes of its files.

The loader of transformers reads each tensor, and may then convert, join or quantise it. Here it
gets a private mapping of the file in place of a copy. A parameter that arrives in such a mapping,
with no page written, is a range of the file. The runtime is told where, and nobody has read it.
"""

import mmap
import os
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tierflow import _core
from tierflow._checkpoint.stored import TYPES
from tierflow._core import CheckpointError
from tierflow._runtime.session import Session

# Each holds a file descriptor, of which a process may have as few as 1024.
MOST_MAPPINGS = 256
_SAMPLE_BYTES = 256
# Bits of an entry of /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_FILE = 63, 62, 61


class Entry(NamedTuple):
    """A tensor in a file. `dtype` is as safetensors names it."""

    dtype: str
    shape: tuple[int, ...]
    first_byte: int
    end_byte: int


class Place(NamedTuple):
    path: Path
    offset_bytes: int


class _Mapping(NamedTuple):
    pages: "weakref.ref[mmap.mmap]"
    place: Place


class MappedFiles:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._identities: dict[Path, tuple[int, ...]] = {}
        self._mappings: dict[int, _Mapping] = {}  # By the address of the tensor.

    def any_path(self) -> Path | None:
        return next(iter(self._identities), None)

    def wrap(self, file: Any, path: Path, entries: Mapping[str, Entry]) -> Any:
        """All ranks call, with what `safe_open` has given."""
        ranks, identity = self._session.ranks, _identity(path)
        usable = bool(self._session.config.nvme) and _core.is_local_file(path)
        # Each rank reads its shards from its own copy, and only rank 0's values count.
        marks = ranks.gather([usable, _sample(path, entries) if ranks.size > 1 else 0])
        if not usable or any(mark != marks[0] for mark in marks):
            return file
        self._identities[path] = identity
        return _File(file, lambda key: self._map(path, entries[key]))

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._mapping_of(tensor) is not None

    def place_of(self, tensor: torch.Tensor) -> Place | None:
        mapping = self._mapping_of(tensor)
        if mapping is None or not tensor.is_contiguous() or tensor.is_neg():
            return None
        if _is_written(tensor.data_ptr(), tensor.nbytes):
            return None
        path, offset_bytes = mapping.place
        return Place(path, offset_bytes + int(tensor.storage_offset()) * tensor.itemsize)

    def check_unchanged(self) -> None:
        """Once the runtime has opened the files, it does so itself."""
        for path, identity in self._identities.items():
            if _identity(path) != identity:
                raise CheckpointError(f"{path} has changed while the model was loading from it")

    def _mapping_of(self, tensor: torch.Tensor) -> _Mapping | None:
        is_subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_subclass or not tensor.is_cpu or tensor.layout != torch.strided:
            return None
        mapping = self._mappings.get(tensor.untyped_storage().data_ptr())
        return mapping if mapping is not None and mapping.pages() is not None else None

    def _map(self, path: Path, entry: Entry) -> torch.Tensor | None:
        dtype, size_bytes = TYPES.get(entry.dtype), entry.end_byte - entry.first_byte
        if dtype is None or size_bytes < mmap.PAGESIZE or entry.first_byte % dtype.itemsize:
            return None
        self._mappings = {key: one for key, one in self._mappings.items() if one.pages()}
        if len(self._mappings) >= MOST_MAPPINGS:
            return None
        if _identity(path) != self._identities[path]:
            self.check_unchanged()
        lead = entry.first_byte % mmap.ALLOCATIONGRANULARITY
        with path.open("rb") as file:
            start = entry.first_byte - lead
            pages = mmap.mmap(file.fileno(), lead + size_bytes, mmap.MAP_PRIVATE, offset=start)
        flat = torch.frombuffer(pages, dtype=dtype, offset=lead)
        place = Place(path, entry.first_byte)
        self._mappings[flat.data_ptr()] = _Mapping(weakref.ref(pages), place)
        return flat.view(entry.shape).detach()  # A view would keep a second tensor in the storage.


class _Forwarding:
    def __init__(self, stock: Any, mapped: Any) -> None:
        self._stock, self._mapped = stock, mapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


class _File(_Forwarding):
    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._stock.__exit__(*error)

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self._stock.get_slice(key), lambda: self._mapped(key))


class _Slice(_Forwarding):
    def __getitem__(self, index: object) -> Any:
        tensor = self._mapped() if index is ... else None
        return self._stock[index] if tensor is None else tensor


def _identity(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _sample(path: Path, entries: Mapping[str, Entry]) -> int:
    """A checksum of the header, and of the start, the middle and the end of each tensor."""
    total = zlib.crc32(repr(entries).encode())
    with path.open("rb") as file:
        for _, _, first, end in entries.values():
            for offset in (first, (first + end) // 2, max(first, end - _SAMPLE_BYTES)):
                total = zlib.crc32(os.pread(file.fileno(), _SAMPLE_BYTES, offset), total)
    return total


def _is_written(address: int, size_bytes: int) -> bool:
    """A write gives a private mapping a page of its own. No count of PyTorch's sees all writes."""
    first, last = address // mmap.PAGESIZE, (address + size_bytes - 1) // mmap.PAGESIZE
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            data = os.pread(file.fileno(), 8 * (last + 1 - first), 8 * first)
    except OSError:
        return True
    entries = np.frombuffer(data, np.uint64)
    present, swapped, of_file = (entries >> bit & 1 for bit in (_PRESENT, _SWAPPED, _OF_FILE))
    return len(entries) != last + 1 - first or bool(((present | swapped) > of_file).any())
