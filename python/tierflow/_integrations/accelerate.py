"""Lets an `Accelerator` prepare, save and load offloaded models and their optimizers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import save
from tierflow._checkpoint.scratch import Folder, file_backed, has_handles
from tierflow._checkpoint.stored import bare_optimizer
from tierflow._core import UsageError
from tierflow._offload.members import members_of
from tierflow._offload.ranks import serve_others
from tierflow._optim.optimizers import Offloaded
from tierflow._params.foreign import packed_in
from tierflow._params.parameters import member_of
from tierflow._patching import during

Module = torch.nn.Module
Optimizer = torch.optim.Optimizer
# The contents of one checkpoint.
Part = tuple[list[Module], Optimizer | None]


def collective(stock: Any, accelerator: Any, /, *args: Any, **options: Any) -> Any:
    if accelerator.num_processes > 1:
        serve_others(accelerator._models)
    return stock(accelerator, *args, **options)


def _refuse_other_sharding(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        kind = "parallelism_config"
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise UsageError(
            f"Accelerate is set up for {kind}, which cannot manage an offloaded model; take it "
            "out of the script and of `accelerate config`, since tierflow shards the model itself"
        )


def prepare(stock: Any, accelerator: Any, *objects: Any, **options: Any) -> Any:
    if any(isinstance(one, Module) and members_of(one) for one in objects):
        _refuse_other_sharding(accelerator)
    return stock(accelerator, *objects, **options)


def prepare_model(
    stock: Any,
    accelerator: Any,
    model: Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    if not (members := members_of(model)):
        return stock(accelerator, model, device_placement, evaluation_mode)
    _refuse_other_sharding(accelerator)
    if accelerator.device_placement if device_placement is None else device_placement:
        ours, theirs = members[0].session.device, accelerator.device
        is_other_gpu = ours.type == "cuda" and theirs.index not in (None, ours.index)
        if ours.type != theirs.type or is_other_gpu:
            raise UsageError(
                f"the model is offloaded for {ours}, and Accelerate puts its batches on {theirs}; "
                "offload it after making the Accelerator or the TrainingArguments, for that device"
            )
        model.to(ours)  # What was added since it was offloaded.
    # All that this mode leaves out is DistributedDataParallel, whose work tierflow does.
    return stock(accelerator, model, device_placement=False, evaluation_mode=True)


def prepare_optimizer(
    stock: Any, accelerator: Any, optimizer: Optimizer, device_placement: bool | None = None
) -> Any:
    """Placing it would copy all its state to the device."""
    return stock(
        accelerator, optimizer, False if isinstance(optimizer, Offloaded) else device_placement
    )


def save_model(
    stock: Any, accelerator: Any, model: Module, save_directory: Folder, *args: Any, **options: Any
) -> Any:
    if not has_handles(model.parameters()):
        return stock(accelerator, model, save_directory, *args, **options)
    tensors = file_backed(accelerator.get_state_dict(model), save_directory)
    with during("Accelerator.get_state_dict", lambda *_: tensors):
        return stock(accelerator, model, save_directory, *args, **options)


def save_state(stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
    if not (parts := _parts(accelerator)):
        return stock(accelerator, *args, **options)

    def write(_models: list[Module], weights: list[Any], folder: str) -> None:
        for number, (models, optimizer) in enumerate(parts):
            model = _as_one(models)
            save(_path(folder, number), model, optimizer, frozen=not packed_in(model))
        weights[:] = [one for one in weights if not has_handles(one.values())]
        _leave_out_optimizers(accelerator, parts)

    with _keeping_optimizers(accelerator), accelerator.register_save_state_pre_hook(write):
        return stock(accelerator, *args, **options)


def load_state(stock: Any, accelerator: Any, *args: Any, **options: Any) -> Any:
    if not (parts := _parts(accelerator)):
        return stock(accelerator, *args, **options)

    def read(to_load: list[Module], folder: str) -> None:
        if not os.path.exists(_path(folder, 0)):
            # It is from a plain run.
            plain.enter_context(during("load_model", _load_weights))
            return
        for number, (models, optimizer) in enumerate(parts):
            load(_path(folder, number), _as_one(models), optimizer)
        to_load[:] = [one for one in to_load if not has_handles(one.parameters())]
        _leave_out_optimizers(accelerator, parts)

    with (
        _keeping_optimizers(accelerator),
        accelerator.register_load_state_pre_hook(read),
        ExitStack() as plain,
    ):
        return stock(accelerator, *args, **options)


def _load_weights(_stock: Any, model: Module, file: str, device: str, **options: Any) -> None:
    """The file has one name for tied weights, and safetensors finds the others by address."""
    from safetensors.torch import load_file

    saved, own = load_file(file), model.state_dict(keep_vars=True)
    found = {id(own[key]): one for key, one in saved.items() if key in own}
    tied = {key: found[id(one)] for key, one in own.items() if id(one) in found}
    model.load_state_dict(tied | saved, **options)


def _parts(accelerator: Any) -> list[Part]:
    """Each optimizer of offloaded parameters with its models, and each other offloaded model."""
    parts: list[Part] = []
    for optimizer in accelerator._optimizers:
        trained = {one for group in optimizer.param_groups for one in group["params"]}
        models = [one for one in accelerator._models if not trained.isdisjoint(one.parameters())]
        if models and any(map(member_of, trained)):
            parts.append((models, bare_optimizer(optimizer)))
    for model in accelerator._models:
        if members_of(model) and not any(model in models for models, _ in parts):
            parts.append(([model], None))
    return parts


def _as_one(models: list[Module]) -> Module:
    return models[0] if len(models) == 1 else torch.nn.ModuleList(models)


def _path(folder: str, number: int) -> str:
    return os.path.join(folder, f"tierflow_{number}" if number else "tierflow")


def _leave_out_optimizers(accelerator: Any, parts: list[Part]) -> None:
    """In place, since the call under way holds the list."""
    done, optimizers = [optimizer for _, optimizer in parts], accelerator._optimizers
    optimizers[:] = [one for one in optimizers if bare_optimizer(one) not in done]


@contextmanager
def _keeping_optimizers(accelerator: Any) -> Iterator[None]:
    optimizers = list(accelerator._optimizers)
    try:
        yield
    finally:
        accelerator._optimizers[:] = optimizers
