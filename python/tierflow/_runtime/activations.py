"""Hands what autograd saves to the runtime, once nothing else refers to it.

Until then a copy would save no memory, and the values might still change.
"""

import threading
import weakref
from typing import Any

import torch

from tierflow import _core, _torch
from tierflow._runtime.sources import buffer, current_stream


def check_unchanged(tensor: torch.Tensor, version: int) -> None:
    """Autograd leaves this check to whoever packs its tensors."""
    if _torch.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        )


class _Memory:
    """One storage, and the saved tensors that lie in it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: torch.UntypedStorage | None = storage
        self.size_bytes = 0
        self.saved: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.stream = current_stream(storage.device)
        self.stash: int | None = None
        self.awaited_uses = 0


class _Saved:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor.detach()
        self.version = _torch.version(tensor)
        self.memory: _Memory | None = None
        self.geometry: tuple[Any, ...] = ()
        self.dtype = tensor.dtype

    def is_intact(self) -> bool:
        return self.tensor is None or _torch.version(self.tensor) == self.version


class Activations:
    def __init__(self, runtime: _core.Runtime, device: torch.device) -> None:
        self._runtime = runtime
        self._device = device
        self._in_use: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def begin(self) -> bool:
        """Takes over what this thread saves until `end`, unless other hooks have it already."""
        if not torch.is_grad_enabled() or not _torch.saved_hooks_are_allowed():
            return False
        if _torch.saved_hooks() is not None:
            return False
        _torch.push_saved_hooks(self.pack, self.unpack)
        return True

    def end(self) -> None:
        _torch.pop_saved_hooks()
        self.stash_unused()

    @_torch.untraced
    def pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor)
        if _is_plain(tensor) and tensor.device == self._device:
            storage = tensor.untyped_storage()
            with self._lock:
                if (memory := self._in_use.get(id(storage))) is None:
                    memory = self._in_use[id(storage)] = _Memory(storage)
                memory.saved.add(saved)
                saved.memory = memory
            self.stash_unused()
        return saved

    def stash_unused(self) -> None:
        with self._lock:
            for key, memory in list(self._in_use.items()):
                assert memory.storage is not None
                if _torch.storage_users(memory.storage) == len(memory.saved):
                    del self._in_use[key]
                    self._stash(memory, memory.storage)

    def unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.tensor is not None:
            check_unchanged(saved.tensor, saved.version)
            return saved.tensor
        memory = saved.memory
        assert memory is not None and memory.stash is not None
        storage = memory.storage
        if storage is None:
            values = torch.empty(memory.size_bytes, dtype=torch.uint8, device=self._device)
            self._runtime.restore(memory.stash, buffer(values), current_stream(self._device))
            storage, memory.awaited_uses = values.untyped_storage(), len(memory.saved)
        memory.awaited_uses -= 1
        memory.storage = storage if memory.awaited_uses > 0 else None
        tensor = torch.empty(0, dtype=saved.dtype, device=self._device)
        return tensor.set_(storage, *saved.geometry)

    def _stash(self, memory: _Memory, storage: torch.UntypedStorage) -> None:
        if self._runtime.closed or not all(saved.is_intact() for saved in memory.saved):
            return
        memory.size_bytes = storage.nbytes()
        memory.stash = self._runtime.stash((storage.data_ptr(), memory.size_bytes), memory.stream)
        if memory.stash is None:
            return
        weakref.finalize(memory, _drop, self._runtime, memory.stash)
        memory.storage = None
        for saved in memory.saved:
            assert saved.tensor is not None
            saved.geometry = (
                saved.tensor.storage_offset(),
                saved.tensor.shape,
                saved.tensor.stride(),
            )
            saved.tensor = None


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not _torch.is_lazy_zero(tensor)
    )


def _drop(runtime: _core.Runtime, stash: int) -> None:
    if not runtime.closed:
        runtime.drop(stash)
