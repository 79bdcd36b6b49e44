"""A tensor's place in a runtime."""

import math
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from tierflow import _core, _torch
from tierflow._core import DType, Field
from tierflow._runtime.sources import CPU, Checksum, FieldSource, Source, buffer

if TYPE_CHECKING:
    from tierflow._runtime.session import Member

DTYPES = {torch.bfloat16: DType.bf16, torch.float16: DType.fp16, torch.float32: DType.fp32}
_CHECKED_LEASES = 4  # Forward and backward, for two steps.


class Record:
    """Its fields share one order of elements. Lives as long as any tensor that refers to it.

    It has all the runtime's calls on one tensor. Their values are dense, real and on the CPU.
    """

    def __init__(
        self,
        member: "Member",
        record_id: int,
        name: str,
        layout: torch.Tensor,
        gradient_dtype: torch.dtype,
    ) -> None:
        self.member = member
        self.session = member.session
        self.id = record_id
        self._runtime = member.session.runtime
        self.name = name
        self.shape = layout.shape
        self.stride = layout.stride()
        self.dtype = layout.dtype
        self.gradient_dtype = gradient_dtype
        self.reserved = _core.GRADIENT_ONLY - 1  # The most moments asked for.
        self.is_packed = False  # Whether the runtime holds it as frozen bytes.
        self.unit = 1  # How many of the runtime's elements make one of its own.
        self.stays_handle = False  # Also inside its block.
        self.is_shared = False  # Whether several parameters lie over it.
        self.is_table = False  # Whether an embedding has looked rows up in it.
        self.changed = False  # Whether the weight may differ from what the model came with.
        self.trained_as: weakref.ref[torch.Tensor] | None = None
        self.optimizer: object = None  # The token of the one whose moments these are.
        self.stepped_by: object = None  # That of the last one that had the runtime update it.
        self.moment_type: _core.MomentType | None = None  # If it is not that of the settings.
        self.takes_dense_gradients = False
        self.snapshots: weakref.WeakSet[Source] = weakref.WeakSet()  # Lazy copies of the weight.
        self.materialized = 0  # The `materialize` blocks that it is in.
        self.arriving: set[int] = set()  # The threads that autograd is adding a gradient for.
        self.gradient_was_assigned = False  # Whether `grad` is a tensor that the user has set.
        self.gradient_was_seen = False  # On several ranks: whether it has been `grad` in this pass.
        self.lent: torch.Tensor | None = None  # The flat weight, while its block is leased.
        self.checks_left = math.inf if self.session.config.device == "sim" else _CHECKED_LEASES
        self.is_written_raw = False  # Whether code that had its memory has written to it.
        self._sources: dict[Field | None, weakref.ref[Source]] = {}
        self._leased: tuple[tuple[int, int], torch.Tensor] | None = None

    def set_packed(self, stays_handle: bool) -> None:
        self.is_packed, self.unit, self.stays_handle = True, self.dtype.itemsize, stays_handle

    def source(self, field: Field | None) -> Source:
        """The one source of a field's present values. None stands for the weight's checksum."""
        source = self.live_source(field)
        if source is None:
            source = Checksum(self) if field is None else FieldSource(self, field)
            self._sources[field] = weakref.ref(source)
        return source

    def set_source(self, field: Field, source: Source) -> None:
        """For a field that has none."""
        self._sources[field] = weakref.ref(source)

    def live_source(self, field: Field | None) -> Source | None:
        ref = self._sources.get(field)
        return ref() if ref else None

    def retire(self, field: Field | None) -> None:
        """The field is about to stand for another tensor. Whoever holds the old one gets a copy."""
        if (source := self.live_source(field)) is not None:
            source.detach()
            del self._sources[field]

    def revoke(self, field: Field, reason: str) -> None:
        """The same, but the old tensor raises when it is used."""
        if isinstance(source := self.live_source(field), FieldSource):
            source.revoked = reason
            del self._sources[field]

    def before_weight_changes(self) -> None:
        self.changed = True
        self.session.weight_changes += 1
        self.detach_snapshots()

    def detach_snapshots(self) -> None:
        if self.snapshots:
            with suppress(KeyError):  # Other threads may add or take some meanwhile.
                while True:
                    source = self.snapshots.pop()
                    try:
                        source.detach()
                    except BaseException:
                        self.snapshots.add(source)
                        raise

    def leased(self, address: int, elements: int) -> torch.Tensor:
        """The flat values at the address that a lease gave."""
        place, leased = (address, elements * self.dtype.itemsize), self._leased
        if leased is None or leased[0] != place:
            leased = self._leased = place, _core.bytes_at(place, self.session.gpu).view(self.dtype)
        return leased[1]

    def arrange(
        self, values: torch.Tensor, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Real values in the record's order of elements, copied only if they are not so yet."""
        if values.layout != torch.strided:
            values = values.to_dense()
        if (
            type(values) is torch.Tensor
            and (values.shape, values.stride()) == (self.shape, self.stride)
            and (values.dtype, values.device) == (dtype, device)
            and not (values.is_neg() or _torch.is_lazy_zero(values))
        ):
            return values
        arranged = torch.empty_strided(self.shape, self.stride, dtype=dtype, device=device)
        return arranged.copy_(values.detach())

    def fill(self, values: torch.Tensor, as_master: bool) -> None:
        """Sets the whole weight and, `as_master`, its remainder."""
        arranged = self.arrange(values, torch.float32 if as_master else self.dtype, CPU)
        if as_master:
            self.write_master(0, arranged)
        else:
            self.write(Field.weight, 0, arranged)

    def read(self, field: Field, first: int, values: torch.Tensor) -> None:
        self.session.blocks.is_mine()  # Notices a second thread.
        self._runtime.read(self.id, field, first * self.unit, buffer(values))

    def write(self, field: Field, first: int, values: torch.Tensor) -> None:
        with self.session.leases.alone():
            self._runtime.write(self.id, field, first * self.unit, buffer(values))

    def clear(self, field: Field) -> None:
        self._runtime.clear(self.id, field)

    def master(self) -> torch.Tensor:
        """A copy of the fp32 master."""
        master = torch.empty_strided(self.shape, self.stride, dtype=torch.float32, device=CPU)
        self.read_master(0, master)
        return master

    def read_master(self, first: int, values: torch.Tensor) -> None:
        self._runtime.read_master(self.id, first, buffer(values))

    def write_master(self, first: int, values: torch.Tensor) -> None:
        with self.session.leases.alone():
            self._runtime.write_master(self.id, first, buffer(values))

    def has_remainder(self) -> bool:
        return self._runtime.has_remainder(self.id)

    def checksum(self) -> int:
        """Identifies the weight that the remainder completes."""
        return self._runtime.remainder_checksum(self.id)

    def restore_remainder(self, values: torch.Tensor, checksum: int) -> None:
        with self.session.leases.alone():
            self._runtime.restore_remainder(self.id, buffer(values), checksum)

    def set_step_count(self, count: int) -> None:
        self._runtime.set_step_count(self.id, count)

    def named(
        self, key: str, with_state: bool, with_master: bool, with_weight: bool = True
    ) -> _core.NamedRecord:
        """Its entry in a checkpoint."""
        return _core.NamedRecord(key, self.id, self.shape, with_state, with_master, with_weight)

    def start_gradient(self) -> None:
        """Sets the gradient to zero. Whoever holds the old one gets a copy."""
        self.retire(Field.gradient)
        self.clear(Field.gradient)

    def accumulate(self, gradient: torch.Tensor) -> None:
        self.session.ranks.before_gradient(self.session)
        self.send_gradient(gradient)

    def send_gradient(self, gradient: torch.Tensor) -> None:
        values = self.as_term(gradient)
        self.session.hint.gradients += 1
        self._runtime.accumulate(
            self.id, DTYPES[values.dtype], buffer(values), self.session.stream()
        )

    def as_term(self, gradient: torch.Tensor) -> torch.Tensor:
        """In a form that the runtime can add."""
        dtype = gradient.dtype
        return self.arrange(
            gradient, dtype if dtype in DTYPES else torch.float32, self.session.device
        )
