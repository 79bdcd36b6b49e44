"""Weights that other code gets as real memory, and may therefore write without telling.

A kernel that writes through a pointer leaves no trace but the bits. So for its first leases, and
always on `sim`, a weight is lent as a private copy that is compared afterwards. One that has been
written once is lent in that way for good.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from tierflow._core import Field
from tierflow._runtime.leases import Lease
from tierflow._runtime.record import Record

if TYPE_CHECKING:
    from tierflow._runtime.session import Session

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Lent:
    """One lease. `ranges` has each weight's first element and count, and `values` their memory.

    `trusted` code is known not to write.
    """

    def __init__(
        self, session: "Session", ranges: Sequence[tuple[Record, int, int]], trusted: bool
    ) -> None:
        self._ranges = ranges
        self._lease: Lease | None
        self._lease, self.values = session.lease(ranges)
        self._originals: dict[int, torch.Tensor | None] = {}  # Of those that are lent as copies.
        self._written: set[int] = set()
        try:
            for index, (record, _, _) in enumerate(ranges):
                if record.is_written_raw or (record.checks_left > 0 and not trusted):
                    record.checks_left -= 1
                    self._copy(index)
        except BaseException:
            self._lease.release()
            raise

    def leave_the_window(self) -> bool:
        """Goes on with private copies, so `values` changes. False if it has left already."""
        if self._lease is None:
            return False
        for index in range(len(self.values)):
            if index not in self._originals:
                self._copy(index)
            self._originals[index] = None
        self._lease.release()
        self._lease = None
        return True

    def note_write(self, record: Record) -> None:
        self._written.update(i for i, (one, _, _) in enumerate(self._ranges) if one is record)

    def close(self) -> None:
        """Gives the lease back, and keeps what was written."""
        try:
            changes = self._changes() if self._originals or self._written else ()
        finally:
            if self._lease is not None:
                self._lease.release()
                self._lease = None
        for index, values in changes:
            record, first, _ = self._ranges[index]
            record.is_written_raw = True
            record.before_weight_changes()
            record.write(Field.weight, first, values)
            if index not in self._originals:
                # Its home may have been written in place, where no bit now looks changed.
                record.clear(Field.remainder)

    def _copy(self, index: int) -> None:
        with torch.inference_mode(False):
            self._originals[index] = self.values[index]
            self.values[index] = self.values[index].clone()

    def _changes(self) -> list[tuple[int, torch.Tensor]]:
        changes = []
        for index in sorted(self._originals.keys() | self._written):
            record, values = self._ranges[index][0], self.values[index]
            if record.member.closed:
                continue
            if (original := self._originals.get(index)) is not None:
                changed = not torch.equal(_bits(values), _bits(original))
            else:
                changed = record.is_written_raw or index in self._written
            if changed:
                changes.append((index, values.to("cpu", copy=True)))
        return changes


def _bits(flat: torch.Tensor) -> torch.Tensor:
    """Wider elements compare faster."""
    return flat.view(_INTEGERS[math.gcd(flat.nbytes, 8)])
