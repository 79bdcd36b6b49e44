"""A fair sample of the data, as large as the run, from one pass over files of any size.

Each example draws a level: 0 with a chance of 1/2, 1 with 1/4, and so on. The examples from some
level up are a fair sample, and each level below doubles it. Once the levels above the lowest hold
all the tokens that the run takes, the lowest is given up, and its later examples are not even
tokenised. A run goes through the levels from the top. So a longer run, which keeps more levels,
starts with the same batches, and `--steps` may change on a resume.
"""

import random
import tempfile
import zlib
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tierflow.cli.train.data.shapes import Example
from tierflow.cli.train.data.tokens import Encoder, Piece

# Kept even for a short run, so that a small file is checked and shuffled as a whole.
MINIMUM_TOKENS = 2**20

_CHARS_PER_CALL = 2**18

# A row for each piece: where it starts among the tokens, and its length.
Index = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    tokens: Piece  # In a temporary file.
    stages: list[Index]  # In the order of use. Only how many there are depends on the run's length.
    counts: Counter[str]  # Of its examples, tokens, and the examples "cut" and "unanswered".
    examples_read: int
    checksum: int  # Of all that were read.

    def piece(self, start: int, length: int) -> Piece:
        return self.tokens[start : start + length]


@dataclass
class _Level:
    index: "array[int]" = field(default_factory=lambda: array("q"))
    counts: Counter[str] = field(default_factory=Counter)


class Sampler:
    """Raises `OSError` if the tokens cannot be written to `scratch`."""

    def __init__(self, encoder: Encoder, needed_tokens: int, seed: int, scratch: Path | None):
        self._encoder = encoder
        self._needed = max(needed_tokens, MINIMUM_TOKENS)
        self._random = random.Random(seed)
        self._file: IO[bytes] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._levels: defaultdict[int, _Level] = defaultdict(_Level)
        self._waiting: list[tuple[int, Example]] = []
        self._lowest = self._waiting_chars = self._written = self._read = self._checksum = 0

    def close(self) -> None:
        """The sample stays readable."""
        self._file.close()

    def add(self, example: Example) -> None:
        content = repr([value for name, value in vars(example).items() if name != "where"])
        self._checksum = zlib.crc32(content.encode(), self._checksum)
        self._read += 1
        level = 64 - self._random.getrandbits(64).bit_length()
        if level >= self._lowest:
            self._waiting.append((level, example))
            self._waiting_chars += len(content)
            if self._waiting_chars >= _CHARS_PER_CALL:
                self._write_waiting()

    def finish(self) -> Sample:
        if self._waiting:
            self._write_waiting()
        self._file.flush()
        stages: list[Index] = []
        counts: Counter[str] = Counter()
        for _, level in sorted(self._levels.items(), reverse=True):
            index = np.array(level.index, np.int64).reshape(-1, 2)
            if stages and counts["tokens"] < MINIMUM_TOKENS:
                index = np.concatenate([stages.pop(), index])
            stages.append(index)
            counts += level.counts
        tokens = np.memmap(self._file, np.int32, "r") if self._written else np.empty(0, np.int32)
        return Sample(tokens, stages, counts, self._read, self._checksum)

    def _write_waiting(self) -> None:
        numbers, examples = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_chars = [], 0
        for number, encoded in zip(numbers, self._encoder.encode(examples), strict=True):
            level = self._levels[number]
            level.counts.update(examples=1, cut=encoded.was_cut, unanswered=not encoded.pieces)
            for piece in encoded.pieces:
                self._file.write(piece.tobytes())
                level.index.extend((self._written, len(piece)))
                level.counts["tokens"] += len(piece)
                self._written += len(piece)
        while self._tokens_above(self._lowest) >= self._needed:
            self._levels.pop(self._lowest, None)
            self._lowest += 1

    def _tokens_above(self, lowest: int) -> int:
        return sum(one.counts["tokens"] for number, one in self._levels.items() if number > lowest)
