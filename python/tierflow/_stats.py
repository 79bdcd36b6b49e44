"""What a runtime holds and has moved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tierflow._core import format_size


@dataclass(frozen=True)
class Stats:
    """Tiers are device, host and disk. Routes are upload, download, disk_read, disk_write and send.

    Fields are weight, gradient, remainder, moment1, moment2 and carry. Routes also count
    activation. A stall awaits an update, weights, gradients, activations, a save or ranks.
    """

    device: str
    instruction_set: str
    io_engine: str
    threads: int
    held_bytes: dict[str, dict[str, int]]
    staging_bytes: dict[str, int]
    peak_bytes: dict[str, int]
    budget_bytes: dict[str, int]
    in_files_bytes: int  # Of the weights on disk, those that are read from the model's own files.
    moved_bytes: dict[str, dict[str, int]]
    steps: int
    micro_batches_together: int
    stall_seconds: float
    awaited_seconds: dict[str, float]
    update_seconds: float
    notes: list[str]

    def placement(self) -> str:
        """A table of the bytes in each tier."""
        rows = {
            tier: {
                **fields,
                "staging": self.staging_bytes[tier],
                "peak": self.peak_bytes[tier],
                "budget": self.budget_bytes[tier],
            }
            for tier, fields in self.held_bytes.items()
        }
        if not self.in_files_bytes:
            return _table("held", rows)
        in_files = format_size(self.in_files_bytes)
        return f"{_table('held', rows)}\n{in_files} on disk are read from the model's own files"

    def __str__(self) -> str:
        moved = {
            route: {**fields, "total": sum(fields.values())}
            for route, fields in self.moved_bytes.items()
        }
        engine = f", disk through {self.io_engine}" if self.io_engine else ""
        together = self.micro_batches_together
        lines = [
            f"{self.device}, optimizer on {self.threads} {self.instruction_set} threads{engine}",
            self.placement(),
            _table("moved", moved),
            f"{self.steps:,} steps: {self.update_seconds:.2f} s in the CPU optimizer, "
            f"{self.stall_seconds:.2f} s stalled",
            f"accumulate takes {together} micro-batches together" if together > 1 else "",
            _table("stalled", {"seconds": self.awaited_seconds}, "{:.2f}".format),
            *(f"note: {note}" for note in self.notes),
        ]
        return "\n".join(line for line in lines if line)


def _table(
    title: str, rows: Mapping[str, Mapping[str, Any]], show: Callable[[Any], str] = format_size
) -> str:
    rows = {name: row for name, row in rows.items() if any(row.values())}
    if not rows:
        return ""
    keys = [key for key in next(iter(rows.values())) if any(row[key] for row in rows.values())]
    cells = [[title, *keys]]
    cells += [[name, *(show(r[k]) if r[k] else "-" for k in keys)] for name, r in rows.items()]
    return "\n".join(f"{line[0]:<10}" + "".join(f"{c:>12}" for c in line[1:]) for line in cells)
