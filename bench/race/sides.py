"""Who races, and on what."""

from dataclasses import dataclass
from typing import Any

from harness.case import MIB, Case, Shape

LLAMA_478M = Shape(1536, 4096, 16, 12, 12, 8192)
LLAMA_252M = Shape(1536, 4096, 8, 12, 12, 8192)
LLAMA_200M = Shape(1024, 2816, 14, 8, 8, 9728)


@dataclass(frozen=True)
class Side:
    group: str
    case: Case
    ranks: int = 1

    @property
    def on_disk(self) -> bool:
        return self.group.startswith("disk") or self.group == "accumulate"

    @property
    def is_ours(self) -> bool:
        return self.case.trainer in ("Tierflow", "Turns")


def _side(group: str, trainer: str, settings: dict[str, Any] | None = None) -> Side:
    return Side(group, Case(LLAMA_478M, trainer, settings or {}))


def _state_on_disk(moment_dtype: str, state_bytes: int) -> Side:
    # Weights and gradients, 16 staging slots of a chunk each, and the fixed buffers.
    host_bytes = 4 * LLAMA_478M.parameters + (16 * state_bytes + 30) * MIB
    settings = {"host_memory": host_bytes, "moment_dtype": moment_dtype}
    return Side("disk-bound", Case(LLAMA_478M, settings=settings, tokens=16, update_alone=True))


def _two_ranks(trainer: str, settings: dict[str, Any]) -> Side:
    return Side("ranks", Case(LLAMA_200M, trainer, settings), ranks=2)


def _accumulating(trainer: str, settings: dict[str, Any] | None = None) -> Side:
    return Side("accumulate", Case(LLAMA_252M, trainer, settings or {}, micro_batches=8))


_IN_RAM = {"device": "cpu"}
_ON_NVME = {"device": "nvme"}
_STAGE_2 = {"stage": 2, "offload_optimizer": _IN_RAM, "reduce_bucket_size": 2e7}
_STAGE_3 = {
    "stage": 3,
    "offload_optimizer": _IN_RAM,
    "reduce_bucket_size": 2e7,
    "sub_group_size": 2e7,
    "stage3_prefetch_bucket_size": 2e7,
}
_NVME = _STAGE_3 | {
    "offload_optimizer": dict(_ON_NVME),
    "offload_param": _ON_NVME | {"buffer_size": 2e7, "buffer_count": 8, "max_in_cpu": 0},
    "stage3_max_live_parameters": 5e7,
    "stage3_max_reuse_distance": 0,
}
_PIPELINED = _NVME | {
    "offload_optimizer": _ON_NVME
    | {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12},
    "sub_group_size": 1e7,
}

SIDES = {
    "compute alone": _side("ram", "Compute"),
    "update alone": Side("ram", Case(LLAMA_478M, tokens=16, update_alone=True)),
    "tierflow in RAM": _side("ram", "Tierflow"),
    "PyTorch, fp32 masters": _side("ram", "Masters"),
    "FSDP2 with offload": _side("gpu", "Fsdp2"),
    "DeepSpeed stage 2": _side("ram", "DeepSpeed", _STAGE_2),
    "DeepSpeed stage 3, Reflow": _side("gpu", "DeepSpeed", _STAGE_3 | {"reflow": {}}),
    "tierflow in 3 GiB": _side("disk", "Tierflow", {"host_memory": "3GiB"}),
    "DeepSpeed on NVMe": _side("disk", "DeepSpeed", _NVME),
    "DeepSpeed on NVMe, pipelined": _side("disk", "DeepSpeed", _PIPELINED),
    "tierflow in 256 MiB": _side("disk", "Tierflow", {"host_memory": "256MiB"}),
    "8 micro-batches, compute alone": _accumulating("Compute"),
    "8 micro-batches, accumulate": _accumulating("Turns", {"host_memory": "256MiB"}),
    "8 micro-batches, plain loop": _accumulating("Tierflow", {"host_memory": "256MiB"}),
    "8 micro-batches, DeepSpeed": _accumulating("DeepSpeed", _NVME),
    "fp32 moments": _state_on_disk("fp32", 10),
    "bf16 moments": _state_on_disk("bf16", 6),
    "int8 moments": _state_on_disk("int8", 4),
    "tierflow, 2 ranks, stage 2": _two_ranks("Tierflow", {"stage": 2}),
    "DeepSpeed, 2 ranks, stage 2": _two_ranks("DeepSpeed", _STAGE_2),
    "tierflow, 2 ranks, stage 3": _two_ranks("Tierflow", {"stage": 3}),
    "DeepSpeed, 2 ranks, stage 3": _two_ranks("DeepSpeed", _STAGE_3),
}
