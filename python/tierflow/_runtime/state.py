"""The state of an optimizer that runs its own code."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tierflow import _core
from tierflow._config.settings import Config
from tierflow._core import Field
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU, FieldSource

WORD_BYTES = 4  # The runtime counts state in fp32 elements, and never looks at their bits.


class NewState(NamedTuple):
    """Asks for a record that holds one tensor of state, in `Field.moment1`."""

    name: str
    layout: torch.Tensor
    gradient_dtype: torch.dtype = torch.float32

    def spec(self, config: Config) -> _core.TensorSpec:
        return _core.TensorSpec.of_state(self.name, self.layout.nbytes // WORD_BYTES)


class State(FieldSource):
    """One tensor of state, of any type.

    Until `settle` gives it a record of its own, `record` is that of its parameter, and its values
    are what `load` gives at each read, or a real copy once they have been written.
    """

    def __init__(
        self,
        record: Record,
        layout: torch.Tensor,
        device: torch.device,
        load: Callable[[], torch.Tensor] | None,
    ) -> None:
        super().__init__(record, Field.moment1)
        self.field = None
        self.elements, self.dtype, self.device = layout.numel(), layout.dtype, device
        self.layout = layout
        self._load = load

    @classmethod
    def of(cls, slot: Record) -> "State":
        """What has been written to a record that has no source."""
        layout = torch.empty_strided(slot.shape, slot.stride, dtype=slot.dtype, device="meta")
        state = cls(slot, layout, slot.session.device, None)
        state._become(slot)
        return state

    def settle(self, slot: Record) -> None:
        """Moves into a record of its layout. Whoever holds what was there gets a copy."""
        values = self.read(0, self.elements, CPU) if self.real is None else self.real.cpu()
        slot.retire(Field.moment1)
        slot.write(Field.moment1, 0, values)
        self._become(slot)

    def _become(self, slot: Record) -> None:
        self.record, self.field, self.real, self._load = slot, Field.moment1, None, None
        slot.set_source(Field.moment1, self)

    def detach(self) -> None:
        super().detach()
        self._load = None

    def read(self, first: int, count: int, device: torch.device) -> torch.Tensor:
        if self._load is not None:
            whole = torch.empty_like(self.layout, device=CPU).copy_(self._load())
            part = whole.as_strided((count,), (1,), first)
            return part.to(device, copy=count < self.elements)
        word, words, part = self._words(first, count)
        self.record.read(Field.moment1, word, words)
        return part.to(device, copy=part.nbytes < words.nbytes)

    def write(self, first: int, values: torch.Tensor) -> None:
        word, words, part = self._words(first, values.numel())
        if part.nbytes < words.nbytes:
            self.record.read(Field.moment1, word, words)
            part.copy_(values)
        self.record.write(
            Field.moment1, word, words if part.nbytes < words.nbytes else values.cpu()
        )

    def clear(self) -> None:
        """Not blank, since a checkpoint would then lack it."""
        self.write(0, torch.zeros(self.elements, dtype=self.dtype, device=CPU))

    def _words(self, first: int, count: int) -> tuple[int, torch.Tensor, torch.Tensor]:
        """The first word that a range touches, memory for those words, and the range in it."""
        size = self.dtype.itemsize
        word, lead_bytes = divmod(first * size, WORD_BYTES)
        size_bytes = -(-(lead_bytes + count * size) // WORD_BYTES) * WORD_BYTES
        words = torch.empty(size_bytes // size, dtype=self.dtype, device=CPU)
        return word, words, words.narrow(0, lead_bytes // size, count)
