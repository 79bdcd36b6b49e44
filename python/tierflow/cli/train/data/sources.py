"""Finds the files that `--data` names, and the format of each."""

import bz2
import gzip
import lzma
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from tierflow.cli.errors import CommandError, reason, require

FORMATS = {
    "text": (".txt", ".text", ".md", ".rst", ".tex"),
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    "arrow": (".arrow",),
}
_COMPRESSIONS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]+))??(?::([\w.-]+))?")
_NOT_DATA = re.compile(r"\..*|(readme|licen[cs]e)(\..*)?|dataset_(info|infos|dict)\.json", re.I)
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|eval|dev)(?![a-z])", re.I)


@dataclass(frozen=True)
class File:
    name: str
    format: str
    open_raw: Callable[[], Any]

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with ExitStack() as stack:
            file = stack.enter_context(self.open_raw())
            if decompress := _COMPRESSIONS.get(PurePath(self.name).suffix.lower()):
                file = stack.enter_context(decompress(file))
            yield file


def find(paths: Sequence[Path], format: str | None, field: str | None) -> list[File]:
    """Opens none of them, so they may be pipes."""
    try:
        return [
            File(name, format or _format_of(name, field), opener)
            for path in paths
            for name, opener in _expand(path)
        ]
    except OSError as error:
        raise CommandError(f"cannot read {error.filename}: {reason(error)}") from error


def _expand(path: Path) -> list[tuple[str, Callable[[], Any]]]:
    hub = _HUB_NAME.fullmatch(str(path))
    if hub and not path.parent.exists() and _named_format(path.name) is None:
        return _hub_files(hub[1], hub[2], hub[3] or "train")
    path.stat()
    files = _files_in(path) if path.is_dir() else [path]
    return [(str(one), partial(one.open, "rb")) for one in files]


def _files_in(folder: Path) -> list[Path]:
    names = [path.relative_to(folder) for path in sorted(folder.rglob("*")) if not path.is_dir()]
    names = [name for name in names if not any(map(_NOT_DATA.fullmatch, name.parts))]
    if any(name.suffix == ".arrow" for name in names):  # What `save_to_disk` leaves beside them.
        names = [n for n in names if n.name != "state.json" and not n.name.startswith("cache-")]
    if not names:
        raise CommandError(f"{folder} holds no data files")
    held_out = [name for name in names if _HELD_OUT.search(str(name))]
    if held_out and any(re.search("train", str(name), re.I) for name in names):
        raise CommandError(
            f"{folder} holds training files and also {held_out[0]}; name the files themselves, "
            "in --data and --eval-data"
        )
    return [folder / name for name in names]


def _hub_files(name: str, subset: str | None, split: str) -> list[tuple[str, Callable[[], Any]]]:
    """`datasets` only lists them, since its readers would turn text into numbers and dates."""
    require("datasets")
    import datasets
    import fsspec

    try:
        splits = datasets.load_dataset_builder(name, subset).config.data_files or {}
    # The hub's client and `datasets` share no narrower type.
    except Exception as error:
        raise CommandError(
            f"there is no file {name}, nor can it be had from the Hugging Face Hub: {reason(error)}"
        ) from error
    if split not in splits:
        raise CommandError(
            f"{name} has no split {split!r}, only {', '.join(map(str, splits))}; "
            "write NAME:SPLIT or NAME:SUBSET:SPLIT"
        )
    return [(url, partial(fsspec.open, url)) for url in splits[split]]


def _named_format(name: str) -> str | None:
    path = PurePath(name.lower())
    suffix = (path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix
    return next((format for format, suffixes in FORMATS.items() if suffix in suffixes), None)


def _format_of(name: str, field: str | None) -> str:
    format = _named_format(name)
    if field is not None and format in (None, "text"):
        return "json"
    if format is None:
        raise CommandError(
            f"the name of {name} does not tell its format; pass --format {'|'.join(FORMATS)}"
        )
    return format
