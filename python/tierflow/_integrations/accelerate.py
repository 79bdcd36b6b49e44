"""Lets an `Accelerator` prepare offloaded models and their optimizers."""

from typing import Any

import torch

from tierflow._checkpoint.scratch import Folder, file_backed, has_handles
from tierflow._core import UsageError
from tierflow._offload.members import members_of
from tierflow._offload.ranks import serve_others
from tierflow._optim.manager import manager_of
from tierflow._patching import during

Module = torch.nn.Module
Optimizer = torch.optim.Optimizer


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
        accelerator, optimizer, device_placement if manager_of(optimizer) is None else False
    )


def save_model(
    stock: Any, accelerator: Any, model: Module, save_directory: Folder, *args: Any, **options: Any
) -> Any:
    if not has_handles(model.parameters()):
        return stock(accelerator, model, save_directory, *args, **options)
    tensors = file_backed(accelerator.get_state_dict(model), save_directory)
    with during("Accelerator.get_state_dict", lambda *_: tensors):
        return stock(accelerator, model, save_directory, *args, **options)
