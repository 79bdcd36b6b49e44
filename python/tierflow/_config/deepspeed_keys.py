"""Every key of DeepSpeed's configuration, and what it means here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A kind returns the value in its plain form, or raises a ValueError that says what it must be.
Kind = Callable[[Any], Any]


def flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return str(value).lower() in ("true", "1")


def number(value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a number that is not negative")


def whole(least: int, most: float = math.inf) -> Kind:
    def kind(value: Any) -> int:
        try:
            if least <= number(value) <= most and number(value).is_integer():
                return int(number(value))
        except ValueError:
            pass
        raise ValueError(f"a whole number from {least}" + f" to {most}" * (most < math.inf))

    return kind


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("text")
    return value


def choice(*names: str) -> Kind:
    def kind(value: Any) -> str:
        if str(value).lower() not in names:
            raise ValueError("one of " + ", ".join(f'"{name}"' for name in names))
        return str(value).lower()

    return kind


def table(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("an object")
    return dict(value)


def anything(value: Any) -> Any:
    return value


def _scalar(value: Any) -> Any:
    """Hjson reads a mistyped number as text, along with any keys on the rest of its line."""
    try:
        if str(value).lower() not in ("true", "false"):
            float(value)
    except (TypeError, ValueError):
        raise ValueError("a number, true or false") from None
    return value


def _is_enabled(section: Any) -> bool:
    if not isinstance(section, Mapping):
        return flag(section)
    enabled = section.get("enabled") or False
    return enabled != "auto" and flag(enabled)


def _has_enabled_part(section: Any) -> bool:
    return isinstance(section, Mapping) and (
        _is_enabled(section) or any(map(_has_enabled_part, section.values()))
    )


def _above_one(key: str | None = None) -> Callable[[Any], bool]:
    return lambda value: number(table(value).get(key, 0) if key else value) > 1


@dataclass(frozen=True)
class Unneeded:
    """It tunes DeepSpeed's buffers, collectives or logs."""

    kind: Kind = _scalar


@dataclass(frozen=True)
class Lacking:
    """It changes results when it `is_on`, in a way that tierflow cannot follow."""

    instead: str
    is_on: Callable[[Any], bool] = _is_enabled


@dataclass(frozen=True)
class Unused:
    """It changes no result, but a user who switched it on would miss what it does."""

    instead: str


# A key that is read has its kind, and a section has a dict.
Schema = dict[str, "Kind | Unneeded | Lacking | Unused | Schema"]


def _unneeded(names: str, kind: Kind = _scalar) -> Schema:
    return dict.fromkeys(names.split(), Unneeded(kind))


def _lacking(names: str, instead: str, is_on: Callable[[Any], bool] = _is_enabled) -> Schema:
    return dict.fromkeys(names.split(), Lacking(instead, is_on))


def _present(_: Any) -> bool:
    return True


_TYPE = choice("fp32", "float32", "float", "bf16", "bfloat16", "fp16", "float16", "half")
_FULL_STATE = "remove it to keep fp32 masters and moments"
_UNQUANTISED = "remove it to train without quantisation"
_DATA_PARALLEL = "tierflow splits only the data among ranks, so remove it"

_OFFLOAD: Schema = {
    "device": choice("none", "cpu", "nvme"),
    "nvme_path": lambda value: text(str(value) if hasattr(value, "__fspath__") else value),
    **_unneeded("buffer_count buffer_size max_in_cpu pin_memory pipeline pipeline_read"),
    **_unneeded("pipeline_write fast_init ratio super_offload cpuadam_cores_perc"),
}

_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save allgather_sequential
gather_fp16_weights_on_model_save module_granularity_threshold use_all_reduce_for_fetch_params"""

_ZERO: Schema = {
    "stage": whole(0, 3),
    "offload_optimizer": _OFFLOAD,
    "offload_param": _OFFLOAD,
    **_unneeded(_STAGE_3),
    **_unneeded(" ".join(f"stage3_{name}" for name in _STAGE_3.split())),
    **_unneeded("""
        cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory
        contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm sub_group_size
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint
        ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment
        zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather
        memory_efficient_linear pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory"""),
    **_unneeded("leaf_module reflow", table),
    **_lacking("zenflow", "remove it to update every weight at each step", _present),
    **_lacking("zeropp_loco_param", _UNQUANTISED, _present),
    **_lacking("zero_quantized_weights zero_quantized_nontrainable_weights", _UNQUANTISED),
    **_lacking("zero_quantized_gradients", _UNQUANTISED),
}

_BF16: Schema = {
    "enabled": flag,
    **_unneeded("immediate_grad_update check_grad_overflow check_overflow"),
    **_lacking("bf16_master_weights_and_grads bf16_optimizer_states", _FULL_STATE),
}

_FP16: Schema = {
    "enabled": flag,
    "auto_cast": flag,
    "loss_scale": number,
    "initial_scale_power": whole(0, 127),
    "loss_scale_window": whole(0),
    "hysteresis": whole(0),
    "consecutive_hysteresis": flag,
    "min_loss_scale": number,
    **_unneeded("fp16"),  # GPT-NeoX's files have it beside `enabled`.
    **_lacking("fp16_master_weights_and_grads", _FULL_STATE),
}

TOP: Schema = {
    "train_batch_size": whole(1),
    "train_micro_batch_size_per_gpu": whole(1),
    "gradient_accumulation_steps": whole(1),
    "gradient_clipping": number,
    "dataloader_drop_last": flag,
    "optimizer": {"type": text, "params": table, **_unneeded("legacy_fusion")},
    "scheduler": {"type": text, "params": table},
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "zero_optimization": _ZERO,
    "data_types": {
        "grad_accum_dtype": _TYPE,
        **_unneeded("param_dtype", _TYPE),
        **_lacking("buffer_dtype", "convert the buffers yourself, and remove it", _present),
        **_lacking("keep_in_fp32_modules", "remove it, or use autocast on an fp32 model", bool),
    },
    "tierflow": table,
    **_unneeded("""
        steps_per_print wall_clock_breakdown memory_breakdown dump_state disable_python_gc
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather allgather_size
        prescale_gradients gradient_predivide_factor fp32_allreduce sparse_gradients
        graph_harvesting vocabulary_size use_data_before_expert_parallelism data_parallel_size"""),
    **_unneeded("communication_data_type seq_parallel_communication_data_type", _TYPE),
    **_unneeded("aio activation_checkpointing checkpoint compile datastates nebula", table),
    **_unneeded("pipeline timers", table),
    **_unneeded("log_level", anything),
    **dict.fromkeys(
        ("tensorboard", "wandb", "comet", "csv_monitor"), Unused("log from your own loop")
    ),
    **dict.fromkeys(("flops_profiler", "comms_logger"), Unused("use torch.profiler")),
    "autotuning": Unused("give budgets, from which the buffers are planned"),
    "hybrid_engine": Unused("generate works on the model as it is"),
    **_lacking("amp torch_autocast", "remove it, and run the forward pass under torch.autocast"),
    **_lacking("deterministic_mode", "call torch.use_deterministic_algorithms, and remove it"),
    **_lacking(
        "managed_gradient_accumulation",
        "call engine.set_gradient_accumulation_boundary(True), and remove it",
        lambda value: not flag(value),
    ),
    **_lacking(
        "gradient_allreduce_op",
        "multiply the loss by the number of ranks, and remove it",
        lambda value: choice("mean", "sum")(value) == "sum",
    ),
    **_lacking("quantization quantize_training eigenvalue", _UNQUANTISED),
    **_lacking("weight_quantization", _UNQUANTISED, bool),
    **_lacking("compression_training", "remove it to train the whole model", _has_enabled_part),
    **_lacking("data_efficiency curriculum_learning", "do it in your data loader, and remove it"),
    **_lacking("progressive_layer_drop", "drop layers in the model, and remove it"),
    **_lacking("sparse_attention", "choose the attention in the model, and remove it", bool),
    **_lacking("elasticity", "give the batch sizes, and remove it"),
    **_lacking("expert_parallel", _DATA_PARALLEL),
    **_lacking("tensor_parallel", _DATA_PARALLEL, _above_one("autotp_size")),
    **_lacking("sequence_parallel_size", _DATA_PARALLEL, _above_one()),
}
