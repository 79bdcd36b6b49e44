"""A checkpoint's tensors, as a trainer's hooks see them before anything is loaded.

A stock trainer reads a checkpoint into RAM, lets hooks rename, drop or edit its entries, and then
loads what is left. Here each large entry is a `StoredTensor`, which reads its values only if a hook
uses them. One that comes through unchanged still stands for its place in the files, so it can be
streamed, with its fp32 master.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch

from tierflow import _torch
from tierflow._checkpoint.stored import Stored, rounded
from tierflow._core import Field
from tierflow._params.adopt import record_excluded
from tierflow._params.materialize import pull
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU

Tensor = torch.Tensor

_LAYOUT_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "layout")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class StoredTensor(Tensor):
    """A key that the files lack is a moment that has not begun, and reads as zeros."""

    device = CPU
    is_meta = False
    stored: Stored
    key: str
    _loaded: Tensor | None

    @classmethod
    def of(cls, stored: Stored, key: str, shape: Sequence[int], dtype: torch.dtype) -> Any:
        self: Any = torch.empty(tuple(shape), dtype=dtype, device="meta").as_subclass(cls)
        self.stored, self.key, self._loaded = stored, key, None
        return self

    def read(self) -> Tensor:
        """Its values as a real tensor, which it does not keep."""
        return self._as_saved() if self._loaded is None else self._loaded

    def is_unchanged(self) -> bool:
        if self._loaded is None:
            return True
        saved = self._as_saved()
        return saved.dtype == self._loaded.dtype and torch.equal(saved, self._loaded)

    def _as_saved(self) -> Tensor:
        if self.key not in self.stored.infos:
            return torch.zeros(self.shape, dtype=self.dtype, device=CPU)
        return rounded(self.stored.read(self.key), self.dtype)

    def _keep(self) -> Tensor:
        """The op may write to it, or give a view."""
        self._loaded = self.read()
        return self._loaded

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LAYOUT_QUERIES and args[0]._loaded is None:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.copy_ and len(args) == 2 and not isinstance(args[0], cls):
            return _copy(*args)
        args, kwargs = _torch.map_tensors(cls, cls._keep, (args, kwargs or {}))
        return func(*args, **kwargs)


def _copy(target: Tensor, source: StoredTensor) -> Tensor:
    is_weight = record_of(target) is not None and target.shape == source.shape
    if not (is_weight and source.key in source.stored.infos and source.is_unchanged()):
        return target.copy_(source.read())
    values = source.stored.read(source.key)
    put_weight(target, values, is_master(values, target) and target.requires_grad)
    return target


def is_master(saved: Tensor, weight: Tensor) -> bool:
    return saved.dtype == torch.float32 != weight.dtype


def record_trained(model: torch.nn.Module, masters: Container[str]) -> None:
    """An excluded parameter needs a record if it trains, or if its name is among `masters`."""
    named = model.named_parameters()
    record_excluded(one for name, one in named if one.requires_grad or name in masters)


def put_weight(weight: Tensor, values: Tensor, as_master: bool) -> None:
    """For one that the runtime cannot stream."""
    record = record_of(weight)
    assert record is not None
    if as_master:
        record.session.reserve([(record, 0)])
    record.before_weight_changes()
    record.clear(Field.remainder)
    record.fill(values if as_master else rounded(values, record.dtype), as_master)
    after_load(weight, record)


def after_load(weight: Tensor, record: Record) -> None:
    """A graph that saved the old values then raises in backward, as after any write."""
    pull(weight, record)
    torch.autograd.graph.increment_version(weight)
