"""Turns examples into pieces of at most one sequence, in which each token is trained or not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from tierflow.cli.errors import CommandError
from tierflow.cli.train.data.chats import Span, Template
from tierflow.cli.train.data.files import Text
from tierflow.cli.train.data.shapes import Completion, Example

# A token that is only read, and not learnt, is kept as its complement: `~id`.
Piece = NDArray[np.int32]

_SURROGATE = re.compile("[\ud800-\udfff]")


def ids_of(piece: Piece) -> Piece:
    return np.where(piece < 0, ~piece, piece)


@dataclass(frozen=True)
class Encoded:
    pieces: list[Piece]  # None of them if it has nothing to learn.
    was_cut: bool


@dataclass(frozen=True)
class _Framed:
    where: str
    before: list[int]
    text: str
    after: list[int]
    spans: list[Span] | None  # None if all of it is learnt.


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, seq_len: int, answers_only: bool
    ) -> None:
        self.seq_len = seq_len
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._answers_only = answers_only
        self._template = Template(tokenizer)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        # Many tokenizers define a start token that their model never saw in front of a document.
        self._start = [bos] if tokenizer.encode("a")[:1] == [bos] else []
        self._end = [] if eos is None else [eos]

    def encode(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        """The tokenizer spreads the examples of one call over all cores."""
        framed = [self._frame(one) for one in examples]
        for item in framed:
            if found := _SURROGATE.search(item.text):
                raise CommandError(
                    f"{item.where}: \\u{ord(found[0]):04x} is half of a character; remove it"
                )
        with_offsets = any(item.spans is not None for item in framed)
        if with_offsets and not self._tokenizer.is_fast:
            raise CommandError("this tokenizer cannot locate the answers; pass --loss-on all")
        encoded = self._tokenizer(
            [item.text for item in framed],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=with_offsets,
            verbose=False,
        )
        for number, item in enumerate(framed):
            offsets = encoded["offset_mapping"][number] if with_offsets else []
            tokens = self._join(item, encoded["input_ids"][number], offsets)
            # A document goes on in further pieces. The rest of a conversation would lack its start.
            end = len(tokens) if item.spans is None else min(len(tokens), self.seq_len)
            pieces = [tokens[first : first + self.seq_len] for first in range(0, end, self.seq_len)]
            yield Encoded([one for one in pieces if (one[1:] >= 0).any()], end < len(tokens))

    def _frame(self, example: Example) -> _Framed:
        before, after = self._start, self._end
        spans: list[Span] | None
        if isinstance(example, Text):
            before, after = before * example.starts, after * example.ends
            text, spans = example.text, None
        elif isinstance(example, Completion):
            text = example.prompt + example.answer
            spans = [(len(example.prompt), len(text))] if example.answer.strip() else []
        else:
            before, after = [] if self._tokenizer.chat_template else before, []
            text, spans = self._template.render(example, self._answers_only)
        return _Framed(example.where, before, text, after, spans if self._answers_only else None)

    def _join(self, item: _Framed, ids: list[int], offsets: list[Span]) -> Piece:
        # Text that was rendered elsewhere may carry its own start and end tokens.
        before = [] if ids[:1] == item.before else item.before
        after = [] if ids[-1:] == item.after else item.after
        tokens = np.array(before + ids + after, np.int32)
        if (largest := tokens.max(initial=0)) >= self._vocabulary:
            raise CommandError(
                f"{item.where} needs token {largest}, but the model has embeddings for only "
                f"{self._vocabulary}; resize them, or save the matching tokenizer with the model"
            )
        if item.spans is None:
            return tokens
        starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
        learnt = np.zeros(len(tokens), bool)
        for start, end in item.spans:
            # A token of spaces may have been trimmed to an empty range at its end.
            inside = (ends > start) & ((starts < end) | (ends == end))
            learnt[len(before) : len(before) + len(ids)] |= inside
        learnt[len(before) + len(ids) :] = bool(item.spans)
        return np.where(learnt, tokens, ~tokens)
