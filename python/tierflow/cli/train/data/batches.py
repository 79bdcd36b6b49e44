"""Packs a sample's pieces into sequences, and deals them out as batches."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import torch
from numpy.typing import NDArray

from tierflow.cli.train.data.sample import Index, Sample
from tierflow.cli.train.data.tokens import Piece, ids_of

IGNORED = -100

_PACKED_TOGETHER = 4096


@dataclass(frozen=True)
class Batch:
    """On the CPU. Rows are padded at their end, where no causal model looks."""

    ids: torch.Tensor
    labels: torch.Tensor  # As transformers takes them: not shifted, and IGNORED where not learnt.
    positions: torch.Tensor  # They start from 0 in each example.
    lengths: list[int]
    targets: int  # How many labels count. 0 in a batch that only keeps a rank in step.

    @staticmethod
    def of(rows: list[list[Piece]]) -> "Batch":
        if not rows:
            ids = torch.zeros(1, 2, dtype=torch.int64)
            return Batch(ids, ids, torch.arange(2)[None], [2], targets=0)
        lengths = [sum(map(len, row)) for row in rows]
        tokens = np.full((len(rows), max(lengths)), ~0, np.int32)
        positions = np.tile(np.arange(max(lengths)), (len(rows), 1))
        for number, row in enumerate(rows):
            start = 0
            for piece in row:
                tokens[number, start : start + len(piece)] = piece
                positions[number, start:] -= positions[number, start]
                start += len(piece)
        labels = np.where((tokens < 0) | (positions == 0), IGNORED, tokens)
        tensors = (torch.from_numpy(one).long() for one in (ids_of(tokens), labels, positions))
        return Batch(*tensors, lengths, int((labels != IGNORED).sum()))  # type: ignore[call-arg,arg-type]

    @property
    def tokens(self) -> int:
        return sum(self.lengths) if self.targets else 0


class Sequences:
    """The same for the same seed. A sample with more stages has the same ones first."""

    def __init__(self, sample: Sample, seq_len: int, seed: int, packs: bool) -> None:
        self._sample, self._seed = sample, seed
        random = np.random.default_rng(seed)
        indexes, sizes = [], [np.zeros(1, np.int64)]
        for stage in sample.stages:
            shuffled = stage[random.permutation(len(stage))]
            for first in range(0, len(stage), _PACKED_TOGETHER):
                some = shuffled[first : first + _PACKED_TOGETHER]
                groups = _pack(some, seq_len) if packs else [[n] for n in range(len(some))]
                groups = [groups[n] for n in random.permutation(len(groups))]
                indexes.append(some[np.concatenate(groups)])
                sizes.append(np.array([len(group) for group in groups]))
        self._index = np.concatenate(indexes)
        self._starts: NDArray[np.int64] = np.cumsum(np.concatenate(sizes))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, number: int) -> list[Piece]:
        rows = self._index[self._starts[number] : self._starts[number + 1]]
        return [self._sample.piece(*row) for row in rows]

    def order(self) -> Iterator[int]:
        """Endless: one pass after another, each in a new order."""
        yield from range(len(self))
        for number in count(1):
            yield from np.random.default_rng([self._seed, number]).permutation(len(self))


@dataclass(frozen=True)
class Batches:
    """Endless. The ranks take the batches of one run in turn, and those past `limit` are empty."""

    sequences: Sequences
    limit: int  # In sequences.
    batch_size: int
    rank: int = 0
    ranks: int = 1

    def starting_at(self, first: int) -> Iterator[Batch]:
        order = islice(self.sequences.order(), first * self.ranks * self.batch_size, self.limit)
        while True:
            joined = list(islice(order, self.ranks * self.batch_size))
            own = joined[self.rank * self.batch_size :][: self.batch_size]
            yield Batch.of([self.sequences[number] for number in own])

    def __len__(self) -> int:
        """How many each rank takes to reach the limit."""
        return -(-self.limit // (self.ranks * self.batch_size))


def _pack(index: Index, seq_len: int) -> list[list[int]]:
    """The longest piece first, each into the fullest sequence that has room for it."""
    groups: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for number in np.argsort(-index[:, 1], kind="stable").tolist():
        length = int(index[number, 1])
        place = bisect_left(rooms, (length, 0))
        if place < len(rooms):
            room, group = rooms.pop(place)
        else:
            room, group = seq_len, len(groups)
            groups.append([])
        groups[group].append(number)
        insort(rooms, (room - length, group))
    return groups
