"""Opens a checkpoint's files, and says what is wrong with a damaged one."""

import json
import os
from pathlib import Path
from typing import Any

from tierflow._core import CheckpointError

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


class ModelFiles:
    def __init__(self) -> None:
        self._holders: dict[str, Path] = {}

    def open(self, safe_open: Any, name: str | os.PathLike[str], **options: Any) -> Any:
        """`safetensors.safe_open`, with reads in place of a mapping."""
        import safetensors

        path = Path(name)
        try:
            file = safe_open(path, **{**options, "backend": "pread"})
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} {_damage(path) or error}; get the file again") from error
        self._holders.update(dict.fromkeys(file.keys(), path))
        _check_against_index(path, set(file.keys()))
        return file

    def holder_of(self, key: str) -> Path | None:
        """A file may have its keys with or without the prefix of the base model."""
        keys = (one for one in self._holders if key.endswith(f".{one}") or one.endswith(f".{key}"))
        return self._holders.get(key) or self._holders.get(next(keys, ""))


def _damage(path: Path) -> str | None:
    size_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_bytes = size_bytes - _LENGTH_BYTES - header_bytes
        if header_bytes > _MOST_HEADER_BYTES:
            return "is not a safetensors file; a Git LFS pointer or an error page looks like this"
        if data_bytes < 0:
            return f"is truncated: it ends after {size_bytes:,} bytes, before its first tensor"
        try:
            header = json.loads(file.read(header_bytes))
            header.pop("__metadata__", None)
            ends = sorted((entry["data_offsets"][1], key) for key, entry in header.items())
            cut = [key for end, key in ends if end > data_bytes]
        except (ValueError, TypeError, LookupError, AttributeError):
            return "has a damaged header"
    if not cut:
        return None
    return (
        f"is truncated: its last {ends[-1][0] - data_bytes:,} bytes are missing, from {cut[0]} on"
    )


def _check_against_index(path: Path, keys: set[str]) -> None:
    """transformers would give a tensor that its shard lacks random values."""
    for index in path.parent.glob("model.safetensors.index*.json"):
        for key, shard in json.loads(index.read_bytes()).get("weight_map", {}).items():
            if shard == path.name and key not in keys:
                raise CheckpointError(
                    f"{path} lacks {key}, which {index.name} places there; the files come from "
                    "different checkpoints"
                )
