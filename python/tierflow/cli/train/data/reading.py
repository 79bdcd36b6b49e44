"""Reads all that the flags name, and says what it found."""

import argparse
import math
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from tierflow.cli.errors import CommandError, reason
from tierflow.cli.progress import progress_bar
from tierflow.cli.train.data import files, shapes, sources
from tierflow.cli.train.data.sample import MINIMUM_TOKENS, Sample, Sampler
from tierflow.cli.train.data.tokens import Encoder, Piece

LEAST_PASSAGE_CHARS = 2**14

# Its multiples spread evenly, so a share of few rows is met, and follow no pattern of the rows.
_GOLDEN = (math.sqrt(5) - 1) / 2
_KINDS = {files.Text: "text", shapes.Completion: "completions", shapes.Chat: "conversations"}
_SHOWN_CHARS = 400


@dataclass(frozen=True)
class Data:
    training: Sample
    held_out: Sample | None
    description: str


def read(args: argparse.Namespace, encoder: Encoder, needed_tokens: int) -> Data:
    scratch = args.nvme[0] if args.nvme else None
    found = [
        sources.find(one or [], args.format, args.text_field) for one in (args.data, args.eval_data)
    ]
    kinds: set[str] = set()
    try:
        with ExitStack() as stack:
            training, held_out = (
                stack.enter_context(closing(Sampler(encoder, tokens, args.seed, scratch)))
                for tokens in (needed_tokens, 0)
            )
            for number, example in enumerate(_examples(found[0], args.text_field, encoder), 1):
                kinds.add(_KINDS[type(example)])
                is_held_out = number * _GOLDEN % 1 < (args.eval_share or 0)
                (held_out if is_held_out else training).add(example)
            for example in _examples(found[1], args.text_field, encoder):
                held_out.add(example)
            samples = training.finish(), held_out.finish()
    except OSError as error:
        raise CommandError(
            f"cannot keep the tokens in {scratch or tempfile.gettempdir()}: {reason(error)}; "
            "free space there or pass another --nvme folder"
        ) from error

    evaluates = bool(args.eval_data or args.eval_share)
    if evaluates and not all(one.examples_read for one in samples):
        raise CommandError(
            f"--eval-share {args.eval_share:g} of {sum(one.examples_read for one in samples)} "
            "examples leaves one side empty; change it, or pass --eval-data"
        )
    lines = [f"data: {_names(args.data)} as {' and '.join(sorted(kinds))}, "]
    lines[0] += _describe(samples[0], "--data", encoder.seq_len)
    if evaluates:
        lines.append(f"held out: {_describe(samples[1], 'the held-out data', encoder.seq_len)}")
    return Data(samples[0], samples[1] if evaluates else None, "\n".join(lines))


def random_bytes(seq_len: int, seed: int) -> Data:
    starts = np.arange(0, MINIMUM_TOKENS, seq_len)
    tokens = np.random.default_rng(seed).integers(256, size=len(starts) * seq_len, dtype=np.int32)
    index = np.stack([starts, np.full_like(starts, seq_len)], axis=1)
    return Data(Sample(tokens, [index], Counter(), len(starts), checksum=0), None, "random bytes")


def show(sample: Sample, tokenizer: PreTrainedTokenizerBase) -> str:
    """One example, for the terminal, which data must not steer."""
    text = marked(sample.piece(*min(sample.stages[0].tolist())), tokenizer)
    text = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def marked(piece: Piece, tokenizer: PreTrainedTokenizerBase) -> str:
    """As the model sees it, with what it learns in double brackets."""
    text = ""
    for learnt, tokens in groupby(piece.tolist(), lambda token: token >= 0):
        part = str(tokenizer.decode([token if learnt else ~token for token in tokens]))
        if len(part) > _SHOWN_CHARS:
            part = f"{part[: _SHOWN_CHARS // 2]} ... {part[-_SHOWN_CHARS // 2 :]}"
        text += f"[[{part}]]" if learnt else part
    return text


def _examples(
    found: Sequence[sources.File], field: str | None, encoder: Encoder
) -> Iterator[shapes.Example]:
    # A passage is several sequences long, so that most of its pieces are whole ones.
    chars = max(LEAST_PASSAGE_CHARS, 32 * encoder.seq_len)
    with progress_bar("reading", None, "row", transient=True) as bar:
        for file in found:
            is_empty = True
            for item in files.read(file, chars):
                inside: Iterable[shapes.Example] = (
                    shapes.recognise(item, field, chars) if isinstance(item, files.Row) else [item]
                )
                for example in inside:
                    is_empty &= isinstance(example, files.Text) and not example.text.strip()
                    yield example
                bar.update()
            if is_empty:
                raise CommandError(f"{file.name} is empty or holds only blank text")


def _describe(sample: Sample, name: str, seq_len: int) -> str:
    counts = sample.counts
    if not counts["tokens"]:
        remedy = "raise --seq-len" if counts["cut"] else "check its roles, or pass --loss-on all"
        raise CommandError(f"no example of {name} has an answer in {seq_len:,} tokens; {remedy}")
    text = f"{sample.examples_read:,} examples"
    if counts["examples"] < sample.examples_read:
        text += f", of which a random {counts['examples']:,} are enough"
    text += f", with {counts['tokens']:,} tokens"
    if counts["cut"]:
        text += f"; {counts['cut']:,} cut at --seq-len {seq_len}"
    if counts["unanswered"]:
        text += f"; {counts['unanswered']:,} left out for want of an answer"
    return text


def _names(paths: Sequence[Path]) -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return ", ".join(map(str, paths[:3])) + more
