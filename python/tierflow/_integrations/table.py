"""All that tierflow changes in other libraries. docs/trainers.md says why, row by row.

Each wrapped function behaves as before for a model that is not offloaded.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tierflow import _patching, _torch
from tierflow._integrations import (
    accelerate,
    accelerate_state,
    hub_kernels,
    lightning,
    peft,
    pytorch,
    quantisers,
    save_pretrained,
    stock_trainer,
)
from tierflow._offload.members import members_of
from tierflow._optim import interception
from tierflow._params.parameters import member_of
from tierflow._patching import Hook, Patch

_OPTIMIZER = "torch.optim.optimizer"
_MODELS = "transformers.modeling_utils"
_TRAINER = "transformers.trainer"
_ACCELERATOR = "accelerate.accelerator"
_TUNERS = "peft.tuners.tuners_utils"

TABLE: list[Patch | Hook] = [
    Hook("foreach types", pytorch.allow_foreach),
    Hook("kernels for tensor subclasses", pytorch.copy_for_subclass_branches),
    Hook("optimizer step pre-hook", interception.watch_steps),
    Patch(_OPTIMIZER, "Optimizer.__init__", "self params", interception.construct),
    Patch(_OPTIMIZER, "Optimizer.state_dict", "self", interception.state_dict),
    Patch(_OPTIMIZER, "Optimizer.load_state_dict", "self state_dict", interception.load_state_dict),
    Patch("torch.optim", "Adagrad.__init__", "self params", interception.construct_adagrad),
    Patch(
        "torch.nn.parallel.distributed",
        "DistributedDataParallel.__init__",
        "self module",
        pytorch.refuse_data_parallel,
    ),
    Patch("torch.nn.modules.module", "Module.__setstate__", "self state"),
    Patch("torch.nn.modules.module", "Module.compile", "self", pytorch.compile_in_place),
    Patch(_torch.COMPILER, "OptimizedModule.__init__", "self mod", pytorch.wrap_compiled),
    Patch("torch.nn.modules.rnn", "RNNBase.flatten_parameters", "self", pytorch.flatten_parameters),
    Patch(
        _MODELS,
        "PreTrainedModel.set_use_kernels",
        "self use_kernels",
        hub_kernels.set_use_kernels,
        on_offload=hub_kernels.swap_for_the_device,
    ),
    Patch(_MODELS, "safe_open", ""),
    Patch(_MODELS, "get_hf_quantizer", "config quantization_config device_map"),
    Patch(_MODELS, "caching_allocator_warmup", "model"),
    Patch(_MODELS, "PreTrainedModel.dequantize", "self", quantisers.replacing_weights),
    Patch(
        _MODELS,
        "PreTrainedModel.save_pretrained",
        "self save_directory is_main_process state_dict",
        save_pretrained.save_pretrained,
    ),
    Patch(_MODELS, "revert_weight_conversion", "model state_dict"),
    Patch(_TRAINER, "Trainer.create_optimizer", "self", stock_trainer.create_optimizer),
    Patch(_TRAINER, "Trainer.save_model", "self output_dir", stock_trainer.save_model),
    Patch(
        _TRAINER,
        "Trainer._save",
        "self output_dir state_dict",
        stock_trainer.save,
        entry="Trainer.save_model",
    ),
    Patch(
        _TRAINER,
        "Trainer._save_optimizer_and_scheduler",
        "self output_dir",
        stock_trainer.save_optimizer,
        entry="Trainer.save_model",
    ),
    Patch(_ACCELERATOR, "Accelerator.prepare", "self args", accelerate.prepare),
    Patch(
        _ACCELERATOR,
        "Accelerator.prepare_model",
        "self model device_placement evaluation_mode",
        accelerate.prepare_model,
        entry="Accelerator.prepare",
    ),
    Patch(
        _ACCELERATOR,
        "Accelerator.prepare_optimizer",
        "self optimizer device_placement",
        accelerate.prepare_optimizer,
        entry="Accelerator.prepare",
    ),
    Patch(
        _ACCELERATOR, "Accelerator.save_model", "self model save_directory", accelerate.save_model
    ),
    Patch(_ACCELERATOR, "Accelerator.get_state_dict", "self model"),
    Patch(_ACCELERATOR, "Accelerator.save_state", "self", accelerate_state.save_state),
    Patch(_ACCELERATOR, "Accelerator.load_state", "self", accelerate_state.load_state),
    Patch("accelerate.checkpointing", "load_model", "model filename"),
    Patch(_ACCELERATOR, "Accelerator.gather", "self", accelerate.collective),
    Patch(_ACCELERATOR, "Accelerator.gather_for_metrics", "self", accelerate.collective),
    Patch(_ACCELERATOR, "Accelerator.pad_across_processes", "self", accelerate.collective),
    Patch(_ACCELERATOR, "Accelerator.reduce", "self", accelerate.collective),
    Patch(_ACCELERATOR, "Accelerator.wait_for_everyone", "self", accelerate.collective),
    Patch(
        "peft.peft_model",
        "get_peft_model_state_dict",
        "model",
        peft.adapter_state,
        entry="PeftModel.save_pretrained",
    ),
    Patch(
        _TUNERS,
        "cast_adapter_dtype",
        "model adapter_name",
        peft.cast_adapter,
        entry="BaseTuner.inject_adapter",
    ),
    Patch(
        _TUNERS,
        "BaseTuner._unload_and_optionally_merge",
        "self merge",
        peft.unload,
        entry="BaseTuner.merge_and_unload",
    ),
    Patch(_TUNERS, "BaseTuner.merge_adapter", "self", quantisers.replacing_weights),
    Patch(_TUNERS, "BaseTuner.unmerge_adapter", "self", quantisers.replacing_weights),
    Patch(
        "diffusers.models.modeling_utils",
        "ModelMixin.save_pretrained",
        "self save_directory",
        save_pretrained.save_diffusion_model,
    ),
    Patch(
        "lightning.pytorch.trainer.connectors.accelerator_connector",
        "_AcceleratorConnector.is_distributed",
        "",
        lightning.is_distributed,
    ),
]


def _involves_ours(values: Iterable[Any]) -> bool:
    return any(map(_is_ours, values))


def _is_ours(value: Any) -> bool:
    """An offloaded model, its optimizer, or a Trainer or an Accelerator that has one."""
    if isinstance(value, torch.nn.Module):
        # One whose constructor is being called has no parameters yet.
        return bool(vars(value) and members_of(value))
    if isinstance(value, torch.optim.Optimizer):
        return any(member_of(one) for group in value.param_groups for one in group["params"])
    held = [getattr(value, "model", None), *getattr(value, "_models", ())]
    return any(isinstance(one, torch.nn.Module) and members_of(one) for one in held)


_patching.declare(TABLE, _involves_ours)
