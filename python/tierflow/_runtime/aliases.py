"""Weights and gradients that share their memory with a tensor of the user's.

A view made before `offload`, or the `x` of `p.data = x`, is a real tensor that we cannot reach. So
the source stays in that memory, which the user keeps alive anyway, and its record follows it as
under `materialize`. Once no other tensor lies in the storage, the source lets go of it.
"""

import weakref
from collections import deque
from threading import get_ident
from typing import TYPE_CHECKING

import torch

from tierflow import _torch
from tierflow._core import Field
from tierflow._runtime.sources import FieldSource

if TYPE_CHECKING:
    from tierflow._runtime.ranks import Ranks
    from tierflow._runtime.session import Member


class Shared:
    """The sources in one storage, each of which holds one tensor there."""

    def __init__(self, thread: int | None) -> None:
        self.sources: weakref.WeakSet[FieldSource] = weakref.WeakSet()
        self.end_address = 0  # No dense one reaches further.
        # Only this thread lets go during an op, so that none does in the middle of its `step`.
        self.thread = thread

    def release_if_unused(self) -> None:
        source = next(iter(self.sources), None)
        if source is None:
            return
        memory = source.real if source.strided is None else source.strided
        assert memory is not None
        if _torch.storage_users(memory.untyped_storage()) > len(self.sources):
            return
        for source in list(self.sources):
            if not source.record.materialized:
                source.follow_strided()
                source.push()
                source.unshare()
                source.real = source.strided = None


class Aliases:
    """Those of one session."""

    def __init__(self, ranks: "Ranks") -> None:
        self.on_any_rank = False
        self._ranks = ranks
        self._shared: weakref.WeakValueDictionary[int, Shared] = weakref.WeakValueDictionary()
        self._latest: deque[weakref.ref[Shared]] = deque(maxlen=4)

    def tie(self, source: FieldSource, values: torch.Tensor) -> None:
        """`values` is real, has the source's shape, type and device, and is in the record."""
        # Letting go may write to the record, which ranks can only do together.
        thread = get_ident() if self._ranks.size == 1 else None
        shared = self._shared.setdefault(id(values.untyped_storage()), Shared(thread))
        values = _torch.writable_alias(values)
        if values.stride() == source.record.stride and not values.is_neg():
            source.real = values.as_strided((source.elements,), (1,)).detach()
            shared.end_address = max(shared.end_address, values.data_ptr() + values.nbytes)
        else:
            source.real, source.strided = values.new_empty(source.elements), values
        source.shared = shared
        shared.sources.add(source)
        self._latest.append(weakref.ref(shared))
        self.on_any_rank = True
        if self._ranks.size > 1:
            source.pull()  # Rank 0's values count.

    def holder_of(self, values: torch.Tensor) -> FieldSource | None:
        """A source that lies in the memory of these dense, real values."""
        shared, first = self._shared.get(id(values.untyped_storage())), values.data_ptr()
        if shared is None or first >= shared.end_address:
            return None
        for source in shared.sources:
            assert source.real is not None
            if -source.real.nbytes < source.real.data_ptr() - first < values.nbytes:
                return source
        return None

    def release_latest(self) -> None:
        """Keeps a loop that assigns a temporary to each weight from holding them all."""
        for reference in list(self._latest):
            if (shared := reference()) is not None:
                shared.release_if_unused()

    def forget(self, member: "Member") -> None:
        """Its tensors are released, and the memory is the user's alone."""
        for shared in list(self._shared.values()):
            for source in [one for one in shared.sources if one.record.member is member]:
                source.unshare()
                source.real = source.strided = None

    def settle(self) -> str | None:
        """All ranks call. Lets go of what it can, and names a weight that is still shared."""
        for shared in list(self._shared.values()):
            shared.release_if_unused()
        sources = [source for shared in self._shared.values() for source in shared.sources]
        # This also serves a rank that alone has such a weight to read.
        self.on_any_rank = any(self._ranks.gather(bool(sources)))
        return next((one.record.name for one in sources if one.field is Field.weight), None)
