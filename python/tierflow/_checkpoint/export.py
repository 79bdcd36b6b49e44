"""Writes a Hugging Face folder, with one shard in RAM at a time."""

import json
import os
import pathlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from tierflow._checkpoint import hugging_face
from tierflow._checkpoint.stored import TYPES, Path, Stored, rounded
from tierflow._config.settings import parse_dtype
from tierflow._core import CheckpointError
from tierflow._offload.members import members_of
from tierflow._params.materialize import push
from tierflow._params.parameters import record_of
from tierflow._runtime.sources import CPU
from tierflow._torch import uncompiled, uncompiled_name

SHARD_BYTES = 512 << 20

Tensors = dict[str, torch.Tensor]


@dataclass
class _Source:
    layouts: Tensors  # On the meta device, in the types to be written.
    read: Callable[[str], torch.Tensor]
    model: torch.nn.Module | None  # For the original names of its tensors.
    description: dict[str, Any] | None


def export(
    source: torch.nn.Module | Path, folder: Path, *, dtype: str | torch.dtype | None = None
) -> None:
    """Writes the weights of a model or a checkpoint as `save_pretrained` would. Replaces nothing.

    `dtype` defaults to each parameter's compute type. "fp32" gives the masters. All ranks of a
    model call, and rank 0 writes.
    """
    members = members_of(source) if isinstance(source, torch.nn.Module) else []
    if not members:
        export_alone(source, folder, dtype)
        return
    with torch.no_grad():
        for parameter in members[0].session.parameters():
            if record := record_of(parameter):
                push(parameter, record)
    members[0].session.ranks.on_first(lambda: export_alone(source, folder, dtype))


def export_alone(
    source: torch.nn.Module | Path, folder: Path, dtype: str | torch.dtype | None = None
) -> None:
    import safetensors

    wanted, folder = parse_dtype("dtype", dtype), pathlib.Path(os.path.expanduser(folder))
    for name in (*folder.glob("config.json"), *folder.glob("model*.safetensors*")):
        raise CheckpointError(f"{name} exists; export to a new folder")
    is_model = isinstance(source, torch.nn.Module)
    origin = _of_model(source, wanted) if is_model else _of_checkpoint(source, wanted)  # type: ignore[arg-type]

    written: list[pathlib.Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            for path in _write(origin, folder, written):
                _sync(path)
        _sync(folder)
    except BaseException as error:
        for path in written:
            path.unlink(missing_ok=True)
        if isinstance(error, OSError | safetensors.SafetensorError):
            raise CheckpointError(f"cannot export to {folder}: {error}") from error
        raise


def _of_model(model: torch.nn.Module, dtype: torch.dtype | None) -> _Source:
    model = uncompiled(model)
    tensors = model.state_dict(keep_vars=True)
    layouts = {}
    for key, one in tensors.items():
        if isinstance(one, torch.Tensor):
            converts = isinstance(one, torch.nn.Parameter) and one.is_floating_point()
            own = (dtype if converts else None) or one.dtype
            layouts[key] = torch.empty(one.shape, dtype=own, device="meta")

    def read(key: str) -> torch.Tensor:
        tensor, layout = tensors[key], layouts[key]
        if layout.dtype != tensor.dtype and (record := record_of(tensor)):
            push(tensor, record)
            tensor = record.master()
        return torch.empty_like(layout, device=CPU).copy_(tensor)

    description = hugging_face.describe(model)
    return _Source(layouts, read, model if description else None, description)


def _of_checkpoint(path: Path, dtype: torch.dtype | None) -> _Source:
    stored = Stored(path)
    layouts, keys, own_types = {}, {}, {}
    with stored.interpreting():
        for key, entry in stored.description["model"].items():
            if isinstance(entry, dict) and "left_out" in entry:
                raise CheckpointError(
                    f"{stored.path} was saved without frozen weights such as {key}; load it into "
                    "its model, and export that"
                )
            if isinstance(entry, dict) and "tensor" in entry:
                keys[key] = entry["tensor"]
                own = own_types[key] = TYPES.get(stored.description["parameters"].get(key))
                layout = stored.layout(keys[key])
                layouts[key] = layout.to(dtype or own) if own else layout
        description = stored.description["transformers"]
        model = description and hugging_face.skeleton(description)

    def read(key: str) -> torch.Tensor:
        values, wanted = stored.read(keys[key]), layouts[key].dtype
        return rounded(values, wanted) if wanted == own_types[key] else values.to(wanted)

    return _Source(layouts, read, model, description)


def _write(
    source: _Source, folder: pathlib.Path, written: list[pathlib.Path]
) -> Iterator[pathlib.Path]:
    """Gives each file once it is written. A folder does not load until it has config.json."""
    from safetensors.torch import save_file

    skipped = set(source.description["skipped"] if source.description else ())
    layouts = {key: layout for key, layout in source.layouts.items() if key not in skipped}
    shards = list(_shards(layouts))
    files = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        written.append(folder / f"model{suffix}.safetensors")
        tensors = {uncompiled_name(key): source.read(key) for key in shard}
        if source.model is not None:
            tensors = hugging_face.with_original_names(source.model, tensors)
        save_file(tensors, written[-1], {"format": "pt"})
        files.update(dict.fromkeys(tensors, written[-1].name))
        del tensors
        yield written[-1]

    texts = {}
    if len(shards) > 1:
        metadata = {"total_size": sum(layout.nbytes for layout in layouts.values())}
        texts["model.safetensors.index.json"] = {"metadata": metadata, "weight_map": files}
    if source.description:
        main = max(layouts.values(), key=lambda one: one.numel() * one.is_floating_point())
        texts |= hugging_face.configurations(source.description, main.dtype)
    for name, content in texts.items():
        written.append(folder / name)
        written[-1].write_text(json.dumps(content, indent=2) + "\n")
        yield written[-1]


def _shards(layouts: Tensors) -> Iterator[Tensors]:
    """A layer stays whole, since its original format may join or split its tensors."""
    shard: Tensors = {}
    for _, keys in groupby(layouts, hugging_face.layer_of):
        layer = {key: layouts[key] for key in keys}
        if shard and sum(layout.nbytes for layout in (shard | layer).values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= layer
    yield shard


def _sync(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
