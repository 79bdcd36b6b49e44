"""A parameter while its storage points at the window. `loans.py` decides when that is."""

import functools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from tierflow import _torch
from tierflow._core import Field
from tierflow._runtime.activations import check_unchanged
from tierflow._runtime.lent import Lent
from tierflow._tensor.handle import Handle, source_of

if TYPE_CHECKING:
    from tierflow._params.blocks import Block

Tensor = torch.Tensor


@functools.cache
def switches() -> _torch.Switches:
    with torch.inference_mode(False):
        return _torch.Switches(Handle)


class Leased(Handle):
    """A parameter inside its block. It is a plain tensor, but for keeping an eye on `data`."""

    __torch_dispatch__ = _torch.NO_TORCH_DISPATCH
    data_ptr, untyped_storage = Tensor.data_ptr, Tensor.untyped_storage
    __dlpack__ = Tensor.__dlpack__  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        """Writes to it are counted apart from the parameter's own."""
        with torch.inference_mode(False):
            alias: Tensor = _torch.stock_data.__get__(self)
        source_of(self).record.session.blocks.watch(self, alias)
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        source_of(self).record.session.blocks.give_up(self, values)
        self.data = values

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        source_of(self).record.session.blocks.give_up(self, args)
        return self.set_(*args, **kwargs)


class Loan:
    """Parameters that have addresses. Several blocks may use it, as tied weights make them."""

    def __init__(self, parameters: Sequence[Any], block: "Block") -> None:
        self.users = 1
        self.parameters = parameters
        self._block = block
        self.open()

    def open(self) -> None:
        block, sources = self._block, [one._source for one in self.parameters]
        ranges = [(source.record, 0, source.elements) for source in sources]
        self.lent = Lent(block.session, ranges, block.is_trusted)
        self._storages = storages = list(map(_torch.own_storage, self.parameters))
        self._sources = sources
        lender = weakref.ref(block)
        for source, storage in zip(sources, storages, strict=True):
            storage.source, source.lender, source.loan = source, lender, self
        self.point()

    def point(self) -> None:
        point = switches().point
        for source, storage, flat in zip(
            self._sources, self._storages, self.lent.values, strict=True
        ):
            source.record.lent = flat
            point(storage, flat.data_ptr())

    def views(self) -> list[int]:
        return list(map(_torch.storage_users, self._storages))

    def close(self) -> None:
        empty = switches().empty
        for source, storage in zip(self._sources, self._storages, strict=True):
            empty(storage)
            source.loan = source.record.lent = None
        if self._sources:
            self._sources, self._storages = [], []
            self.lent.close()


def lendable(parameter: Any) -> Any:
    """Its source, unless it has been materialized, unwrapped or closed since it was found."""
    source = vars(parameter).get("_source")
    if source is None or source.real is not None or source.field is not Field.weight:
        return None
    return None if source.record.member.closed else source


def weight_under(tensor: Tensor) -> Any:
    """The source in whose storage a plain tensor lies."""
    if not _torch.has_storage(tensor):
        return None
    return getattr(_torch.own_storage(tensor), "source", None)


@_torch.untraced
def pack_in_place(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), _torch.version(tensor)


def unpack_in_place(packed: tuple[Tensor, int]) -> Tensor:
    check_unchanged(*packed)
    return packed[0]
