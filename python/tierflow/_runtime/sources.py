"""The flat arrays that handles are views of."""

from abc import ABC, abstractmethod
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from tierflow import _torch
from tierflow._core import Field, UsageError

if TYPE_CHECKING:
    from tierflow._runtime.aliases import Shared
    from tierflow._runtime.record import Record

CPU = torch.device("cpu")


def buffer(tensor: torch.Tensor) -> tuple[int, int]:
    """The address and size of a dense, real tensor."""
    return tensor.data_ptr(), tensor.nbytes


def current_stream(device: torch.device) -> int:
    return _torch.current_stream(device.index or 0) if device.type == "cuda" else 0


class Source(ABC):
    """Its values are in `real` while it is materialized or shared, and for good once detached."""

    field: Field | None = None  # Set while the values are that field of the record.
    real: torch.Tensor | None = None
    shared: "Shared | None" = None  # Set while it lies in memory of the user's.
    strided: torch.Tensor | None = None  # That memory, if it is in another order than `real`.
    # Of a weight: its block's lease while there is one, and weakly the last such block.
    loan: Any = None
    lender: Any = None

    def __init__(
        self, record: "Record", elements: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.record = record
        self.elements = elements
        self.dtype = dtype
        self.device = device

    @abstractmethod
    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        """A copy of a range."""

    def in_memory(self) -> torch.Tensor | None:
        """`real`, up to date, unless it need not be kept any longer. Call `wrote` after a write."""
        if self.shared is not None and self.shared.thread == get_ident():
            self.shared.release_if_unused()
        self.follow_strided()
        return self.real

    def follow_strided(self) -> None:
        if self.strided is not None and not self.record.materialized:
            self._arranged().copy_(self.strided)

    def wrote(self) -> None:
        if self.strided is not None:
            self.strided.copy_(self._arranged())

    def _arranged(self) -> torch.Tensor:
        assert self.real is not None
        return self.real.as_strided(self.record.shape, self.record.stride)

    def unshare(self) -> None:
        if self.shared is not None:
            self.shared.sources.discard(self)  # type: ignore[arg-type]
            self.shared = None

    def detach(self) -> None:
        self.unshare()
        if self.real is None:
            with torch.inference_mode(False), torch.no_grad():
                self.real = self.read(0, self.elements, self.device)
        self.field = None

    def make_writable(self) -> None:
        """For a lazy copy, of which there may be lazy copies in turn."""
        if self.real is None:
            self.record.detach_snapshots()
            self.detach()


class FieldSource(Source):
    """Optimizer state counts as being on the CPU, so that a copy of it never lands on the GPU."""

    revoked: str | None = None
    # Of a weight that was replaced, with its checksum, in case it is put back.
    remainder: tuple[torch.Tensor, int] | None = None

    def __init__(self, record: "Record", field: Field) -> None:
        dtype, device = torch.float32, CPU
        if field is Field.weight:
            dtype, device = record.dtype, record.session.device
        elif field is Field.gradient:
            dtype, device = record.gradient_dtype, record.session.device
        elif field is Field.remainder and record.dtype == torch.bfloat16:
            dtype = torch.int16
        super().__init__(record, record.shape.numel(), dtype, device)
        self.field = field

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        values = torch.empty(count, dtype=self.dtype, device=CPU)
        self.record.read(self._field(), first, values)
        return values.to(device)

    def write(self, first: int, values: torch.Tensor) -> None:
        """`values` is dense and real, and of this source's type."""
        if self.field is Field.weight:
            self.record.before_weight_changes()
        self.record.write(self._field(), first, values.cpu())

    def push(self) -> None:
        """Brings the record up to date with `real`."""
        assert self.real is not None
        self.write_if_changed(self.real.cpu())

    def write_if_changed(self, values: torch.Tensor) -> None:
        """A raw pointer leaves no trace, so only the bits can tell."""
        stored = self.read(0, self.elements, CPU)
        bits = torch.uint8 if self.dtype.itemsize == 1 else torch.int16
        if not torch.equal(values.view(bits), stored.view(bits)):
            self.write(0, values)

    def pull(self) -> None:
        """Waits for the record's update, and brings `real` up to date."""
        assert self.real is not None
        self.real.copy_(self.read(0, self.elements, CPU))
        self.wrote()

    def clear(self) -> None:
        self.record.clear(self._field())

    def _field(self) -> Field:
        if self.revoked:
            raise UsageError(self.revoked)
        assert self.field is not None
        return self.field


class Cast(Source):
    """A weight in another type, converted at each use. It is detached before either changes."""

    def __init__(self, weight: Source, dtype: torch.dtype) -> None:
        super().__init__(weight.record, weight.elements, dtype, weight.device)
        self.record.snapshots.add(self)

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        weight = FieldSource(self.record, Field.weight)
        return weight.read(first, count, device).to(self.dtype)


class Contiguous(Source):
    """A view of a weight, laid out anew at each use. It is detached before either changes."""

    def __init__(self, record: "Record", view: torch.Tensor) -> None:
        super().__init__(record, view.numel(), view.dtype, view.device)
        self._view = view
        record.snapshots.add(self)

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        values = torch.empty(self._view.shape, dtype=self.dtype, device=device).copy_(self._view)
        part = values.view(-1)[first : first + count]
        return part if count == self.elements else part.clone()


class Checksum(Source):
    """Computed when it is read, so that it follows the weight as the remainder does."""

    def __init__(self, record: "Record") -> None:
        super().__init__(record, 1, torch.int64, CPU)

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        return torch.tensor([self.record.checksum() - 2**63], device=device)[first : first + count]


class Zeros(Source):
    """A moment that no optimizer has touched."""

    def __init__(self, record: "Record") -> None:
        super().__init__(record, record.shape.numel(), torch.float32, CPU)

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        return torch.zeros(count, dtype=self.dtype, device=device)
