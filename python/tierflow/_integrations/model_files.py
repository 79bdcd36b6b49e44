"""Opens a checkpoint's files, and says what is wrong with a damaged one."""

import json
import os
import re
from bisect import bisect_left
from os.path import commonprefix
from pathlib import Path
from typing import Any

from tierflow._core import CheckpointError
from tierflow._integrations.mapped_files import Entry, MappedFiles

_LENGTH_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.


class ModelFiles:
    def __init__(self, mapped: MappedFiles) -> None:
        self.entries: dict[str, Entry] = {}
        self._mapped = mapped
        self._holders: dict[str, Path] = {}

    def open(self, safe_open: Any, name: str | os.PathLike[str], **options: Any) -> Any:
        """`safetensors.safe_open`, without a mapping of the whole file, whose pages would stay."""
        import safetensors

        path = Path(name)
        try:
            file = safe_open(path, **{**options, "backend": "pread"})
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"{path} {_damage(path) or error}; get the file again") from error
        self._holders.update(dict.fromkeys(file.keys(), path))
        _check_against_index(path, set(file.keys()))
        entries = _entries(path)
        self.entries |= entries
        return self._mapped.wrap(file, path, entries)

    def check_scales(self, method: str | None) -> None:
        """transformers would make them up, or load the payload as plain numbers."""
        keys = sorted(self.entries)
        for key, entry in self.entries.items():
            layer = key.rpartition(".")[0] + "."
            siblings = keys[bisect_left(keys, layer) : bisect_left(keys, layer[:-1] + "/")]
            if method == "fp8" and (experts := re.match(r".*\.experts\.", key)):
                # transformers saves each expert's payload by itself, and their scales together.
                fused = (f"{experts[0]}{one}_proj_scale_inv" for one in ("gate_up", "down"))
                siblings += [one for one in fused if one in self.entries]
            if lacking := _lacking(
                method, key, entry, {one: self.entries[one] for one in siblings}
            ):
                raise CheckpointError(
                    f"{self._holders[key]} has the quantised {key}, but the checkpoint lacks "
                    f"{lacking}; get its files again"
                )

    def nearest_holder(self, key: str) -> Path | None:
        """The file that has the key's neighbours."""
        shared = {one: len(commonprefix([one, key])) for one in self._holders}  # noqa: RUF071
        return self._holders.get(max(shared, key=shared.__getitem__, default=""))

    def holder_of(self, key: str) -> Path | None:
        """A file may have its keys with or without the prefix of the base model."""
        keys = (one for one in self._holders if key.endswith(f".{one}") or one.endswith(f".{key}"))
        return self._holders.get(key) or self._holders.get(next(keys, ""))


def _lacking(method: str | None, key: str, entry: Entry, siblings: dict[str, Entry]) -> str | None:
    name = key.rpartition(".")[2]
    if method != "bitsandbytes":
        is_payload = name.endswith("_qdata") or (method == "fp8" and entry.dtype == "F8_E4M3")
        has_scales = any("scale" in one.rpartition(".")[2] for one in siblings)
        return "its scales" if is_payload and not has_scales else None
    if name != "weight":
        return None
    if entry.dtype == "I8" and entry.shape[1:] != (1,):
        wanted = [key.removesuffix("weight") + "SCB"]
    elif entry.dtype == "U8" or any(one.startswith(f"{key}.") for one in siblings):
        wanted = [f"{key}.{part}" for part in ("absmax", "quant_map", "quant_state")]
        if wanted[0] in siblings and siblings[wanted[0]].dtype == "U8":
            wanted += [f"{key}.nested_absmax", f"{key}.nested_quant_map"]
    else:
        return None
    return next((one for one in wanted if not any(has.startswith(one) for has in siblings)), None)


def _entries(path: Path) -> dict[str, Entry]:
    """safetensors has checked the header, but does not tell where a tensor lies."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        key: Entry(one["dtype"], tuple(one["shape"]), *(start + at for at in one["data_offsets"]))
        for key, one in header.items()
    }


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
