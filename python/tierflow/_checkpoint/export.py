"""Writes a Hugging Face folder, with one shard in RAM at a time."""

import contextlib
import functools
import json
import os
import pathlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import BinaryIO, NoReturn

import torch

from tierflow._checkpoint import files, libraries
from tierflow._checkpoint.entries import entries_of
from tierflow._checkpoint.merged import Made, merged_entries
from tierflow._checkpoint.stored import TYPE_NAMES, TYPES, Path, Stored, rounded
from tierflow._config.settings import parse_dtype
from tierflow._core import CheckpointError
from tierflow._offload.members import members_of
from tierflow._params.foreign import needing_fp32_in, packed_in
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
    format: libraries.Format
    model: torch.nn.Module | None  # For the original names of its tensors.


def export(
    source: torch.nn.Module | Path,
    folder: Path,
    *,
    dtype: str | torch.dtype | None = None,
    merge: bool = False,
) -> None:
    """Writes the weights of a model or a checkpoint as `save_pretrained` would. Replaces nothing.

    `dtype` defaults to each parameter's compute type. "fp32" gives the masters. All ranks of a
    model call, and rank 0 writes. What would not load back as the same model is refused.

    `merge=True` writes a model's quantised weights unpacked, and with its active LoRA adapters
    added. `dtype` then defaults to that of its configuration. The model stays as it is.
    """
    members = members_of(source) if isinstance(source, torch.nn.Module) else []
    if not members:
        export_alone(source, folder, dtype, merge)
        return
    with torch.no_grad():
        for parameter in members[0].session.parameters():
            if record := record_of(parameter):
                push(parameter, record)
    members[0].session.ranks.on_first(lambda: export_alone(source, folder, dtype, merge))


def export_alone(
    source: torch.nn.Module | Path,
    folder: Path,
    dtype: str | torch.dtype | None = None,
    merge: bool = False,
) -> None:
    wanted, folder = parse_dtype("dtype", dtype), pathlib.Path(os.path.expanduser(folder))
    if isinstance(source, torch.nn.Module):
        origin = (_of_merged if merge else _of_model)(source, wanted)
    elif merge:
        raise CheckpointError(f"merge=True needs a model; load {source} into its own first")
    else:
        origin = _of_checkpoint(source, wanted)
    for path in (*folder.glob("config.json"), *folder.glob(f"{origin.format.stem}*.safetensors*")):
        raise CheckpointError(f"{path} exists; export to a new folder")

    written: list[pathlib.Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            for name, write in _contents(origin):
                files.write_new(folder / name, write)
                written.append(folder / name)
                del write
    except BaseException as error:
        for path in written:
            with contextlib.suppress(OSError):
                path.unlink()
        if isinstance(error, OSError):
            raise CheckpointError(f"cannot export to {folder}: {error}") from error
        raise
    try:
        files.sync_folder(folder)
    except OSError as error:
        raise CheckpointError(f"{folder} is written, but not synced: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise CheckpointError(f"cannot export this model, since {reason}")


def _checked_skeleton(layouts: Tensors, form: libraries.Format) -> torch.nn.Module | None:
    for key, one in layouts.items():
        if one.dtype not in TYPE_NAMES:
            _refuse(f"{key} is {one.dtype}; write it with save_pretrained")
    skeleton = form.skeleton()
    if skeleton is not None and (difference := libraries.difference(layouts, skeleton)):
        _refuse(
            f"it would load as another: {difference}. Bring the two in line, or keep it with "
            "tierflow.save"
        )
    return skeleton


def _of_model(model: torch.nn.Module, dtype: torch.dtype | None) -> _Source:
    model = uncompiled(model)
    tensors = entries_of(model)
    form = libraries.Format(libraries.describe(model, tensors), type(model))
    if reason := form.refusal():
        _refuse(reason)
    if packed := packed_in(model):
        _refuse(
            f"only its quantiser can write {min(packed)}; pass merge=True, or use save_pretrained"
        )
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

    _checked_skeleton(layouts, form)
    return _Source(layouts, read, form, model)


def _of_merged(model: torch.nn.Module, dtype: torch.dtype | None) -> _Source:
    base, entries = merged_entries(uncompiled(model))
    description = libraries.describe(base, entries)
    description.pop("adapters", None)
    form = libraries.Format(description, type(base))
    form.forget_quantiser_and_lost_ties(base)
    dtype = dtype or getattr(getattr(base, "config", None), "dtype", None) or torch.bfloat16
    wide = needing_fp32_in(base, dtype)

    def layout_of(one: torch.Tensor | Made) -> torch.Tensor:
        own = torch.float32 if id(one) in wide else dtype
        if isinstance(one, torch.Tensor):
            own = (
                own
                if isinstance(one, torch.nn.Parameter) and one.is_floating_point()
                else one.dtype
            )
        return torch.empty(one.shape, dtype=own, device="meta")

    def read(key: str) -> torch.Tensor:
        values = one.make() if isinstance(one := entries[key], Made) else one
        return torch.empty_like(layouts[key], device=CPU).copy_(values)

    layouts = {key: layout_of(one) for key, one in entries.items()}
    # The model itself would write the names of a quantised checkpoint.
    return _Source(layouts, read, form, _checked_skeleton(layouts, form) or base)


def _of_checkpoint(path: Path, dtype: torch.dtype | None) -> _Source:
    stored = Stored(path)
    layouts, keys, own_types = {}, {}, {}
    with stored.interpreting():
        form = libraries.Format(stored.description)
        if reason := form.refusal():
            _refuse(reason)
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
        model = _checked_skeleton(layouts, form)

    def read(key: str) -> torch.Tensor:
        values, wanted = stored.read(keys[key]), layouts[key].dtype
        return rounded(values, wanted) if wanted == own_types[key] else values.to(wanted)

    return _Source(layouts, read, form, model)


def _contents(source: _Source) -> Iterator[tuple[str, files.Write]]:
    """Each file's name, and what writes it. A folder does not load until it has config.json."""
    form = source.format
    layouts = {key: layout for key, layout in source.layouts.items() if key not in form.skipped}
    shards = list(_shards(layouts))
    holders = {}
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        name = f"{form.stem}{suffix}.safetensors"
        tensors = {uncompiled_name(key): source.read(key) for key in shard}
        if form.is_transformer and source.model is not None:
            tensors = libraries.with_original_names(source.model, tensors)
        holders.update(dict.fromkeys(tensors, name))
        yield name, functools.partial(files.write_safetensors, tensors)
        del tensors

    texts = {}
    if len(shards) > 1:
        metadata = {"total_size": sum(layout.nbytes for layout in layouts.values())}
        texts[f"{form.stem}.safetensors.index.json"] = {"metadata": metadata, "weight_map": holders}
    main = max(layouts.values(), key=lambda one: one.numel() * one.is_floating_point())
    for name, content in (texts | form.configurations(main.dtype)).items():
        yield name, functools.partial(_write_json, content)


def _write_json(content: object, file: BinaryIO) -> None:
    file.write(json.dumps(content, indent=2).encode() + b"\n")


def _shards(layouts: Tensors) -> Iterator[Tensors]:
    """A layer stays whole, since its original format may join or split its tensors."""
    shard: Tensors = {}
    size_bytes = 0
    for _, keys in groupby(layouts, libraries.layer_of):
        layer = {key: layouts[key] for key in keys}
        layer_bytes = sum(layout.nbytes for layout in layer.values())
        if shard and size_bytes + layer_bytes > SHARD_BYTES:
            yield shard
            shard, size_bytes = {}, 0
        shard |= layer
        size_bytes += layer_bytes
    yield shard
