"""Reads a file once from its start, as rows or as passages of text, in bounded memory."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO, TextIO

from tierflow.cli.errors import CommandError, reason, require
from tierflow.cli.train.data.sources import File

LONGEST_LINE_CHARS = 2**26
LONGEST_ARRAY_CHARS = 2**30
DEEPEST_NESTING = 64

# surrogateescape turns each byte that is not UTF-8 into one of these, so its line can be named.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_JSON_FORMS = "a file is one array of objects, or has one object on each line"
_TABLE_ROWS = 256


@dataclass(frozen=True)
class Row:
    where: str
    columns: dict[str, Any]


@dataclass(frozen=True)
class Text:
    """A document, or a part of a long one."""

    where: str
    text: str
    starts: bool = True
    ends: bool = True


def read(file: File, passage_chars: int) -> Iterator[Row | Text]:
    try:
        with file.open() as raw:
            if file.format in ("parquet", "arrow"):
                yield from _table(raw, file)
                return
            with io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as text:
                if file.format == "text":
                    yield from _plain(text, file.name, passage_chars)
                else:
                    yield from (_json if file.format == "json" else _csv)(text, file.name)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CommandError(f"cannot read {file.name}: {reason(error)}") from error


def parse_json(text: str, where: str, hint: str = "") -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * ("\n" in text) + f"column {error.colno}"
        raise CommandError(f"{where}, {place}: not valid JSON ({error.msg}){hint}") from error
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:  # A number of thousands of digits.
        raise CommandError(f"{where}: {reason(error).partition(';')[0]}") from error


def too_deep(where: str) -> CommandError:
    return CommandError(f"{where}: nested more than {DEEPEST_NESTING} levels deep")


def _plain(file: TextIO, name: str, chars: int) -> Iterator[Text]:
    def next_part() -> str:
        # Ending on a line break keeps words whole.
        return file.read(chars) + file.readline(chars)

    line, starts, text = 1, True, next_part()
    while text:
        _check_is_text(text, name, line)
        following = next_part()
        yield Text(f"{name}, line {line}", text, starts, ends=not following)
        line, starts, text = line + text.count("\n"), False, following


def _lines(file: TextIO, name: str, number: int = 1, start: str = "") -> Iterator[str]:
    while line := start + file.readline(LONGEST_LINE_CHARS):
        _check_is_text(line, name, number)
        if len(line) >= LONGEST_LINE_CHARS:
            raise CommandError(f"{name}, line {number}: {LONGEST_LINE_CHARS:,} characters or more")
        yield line
        number, start = number + 1, ""


def _json(file: TextIO, name: str) -> Iterator[Row]:
    first_line = 1
    while (start := file.read(1)).isspace():
        first_line += start == "\n"
    if start == "[":
        for number, value in enumerate(_array(file, name, first_line), 1):
            yield _object(value, f"{name}, row {number}")
        return
    for number, line in enumerate(_lines(file, name, first_line, start), first_line):
        if line.strip():
            where = f"{name}, line {number}"
            yield _object(parse_json(line.rstrip(), where, f"; {_JSON_FORMS}"), where)


def _array(file: TextIO, name: str, first_line: int) -> Any:
    """The file has been read up to its opening bracket."""
    parts, chars = ["\n" * (first_line - 1) + "["], 0
    while part := file.read(2**20):
        parts.append(part)
        if (chars := chars + len(part)) > LONGEST_ARRAY_CHARS:
            raise CommandError(
                f"{name} is a JSON array of more than {LONGEST_ARRAY_CHARS:,} characters; "
                "convert it to JSON Lines, for example with `jq -c '.[]'`"
            )
    text = "".join(parts)
    del parts
    _check_is_text(text, name, 1)
    return parse_json(text, name, f"; {_JSON_FORMS}")


def _object(value: Any, where: str) -> Row:
    if not isinstance(value, dict):
        raise CommandError(f"{where}: not a JSON object; {_JSON_FORMS}")
    return Row(where, value)


def _csv(file: TextIO, name: str) -> Iterator[Row]:
    lines, skipped = _lines(file, name), 0
    while (first := next(lines, "")).isspace():
        skipped += 1
    # Names of columns hold none of these, though their cells may.
    delimiter = max("\t,;" if ".tsv" in name.lower() else ",;\t", key=first.count)
    csv.field_size_limit(LONGEST_LINE_CHARS)
    # A space that starts a cell is text, unless the header shows that the file is written so.
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    reader = csv.reader(
        chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True
    )
    where = f"{name}, line {skipped + 1}"
    try:
        header = next(reader)
        if twice := {one for one in header if one and header.count(one) > 1}:
            raise CommandError(f"{where}: two columns are named {min(twice)!r}")
        while True:
            where = f"{name}, line {skipped + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if len(cells) != len(header):
                raise CommandError(
                    f"{where}: {len(cells)} cells, but line {skipped + 1} names {len(header)} "
                    f"columns; it must be the header, and a cell that holds {delimiter!r} or a "
                    "line break must be in double quotes"
                )
            yield Row(where, dict(zip(header, cells, strict=True)))
    except csv.Error as error:
        raise CommandError(f"{where}: not valid CSV ({reason(error)}); check its quotes") from error


def _table(raw: BinaryIO, file: File) -> Iterator[Row]:
    require("pyarrow")
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        if file.format == "arrow":
            batches = pyarrow.ipc.open_stream(raw)
        else:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_TABLE_ROWS)
        for batch in batches:
            for columns in batch.to_pylist():
                number += 1
                yield Row(f"{file.name}, row {number}", _without_nulls(columns))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise CommandError(f"cannot read {file.name} as {file.format}: {reason(error)}") from error


def _without_nulls(value: Any) -> Any:
    """A table gives each object the keys of all others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return [_without_nulls(one) for one in value] if isinstance(value, list) else value


def _check_is_text(text: str, name: str, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        raise CommandError(
            f"{name}, line {line}: not UTF-8 text (byte 0x{ord(found[0]) & 0xFF:02x}). "
            "If the file is in UTF-16 or another encoding, save it as UTF-8; "
            "if it is compressed or binary, give it the suffix of its format"
        )
