"""Recognises parameters that another library has a claim on, without importing it."""

import functools
import re

import torch

from tierflow import _torch
from tierflow._core import UsageError

_QUANTISERS = ("bitsandbytes", "torchao", "optimum", "hqq")


def refuse_managed(model: torch.nn.Module) -> None:
    """DeepSpeed and FSDP swap a parameter's memory behind its back, as tierflow does."""
    for name, module in model.named_modules():
        if manager := _manager_of(module):
            raise UsageError(
                f"cannot offload {name or 'the model'}: {manager} manages it already. tierflow "
                f"takes its place, so build the model without {manager}"
            )


def quantised_in(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """The parameters of quantised layers, with their names in those."""
    layers = filter(is_quantised, model.modules())
    return [pair for layer in layers for pair in layer.named_parameters(recurse=False)]


def needing_fp32_in(model: torch.nn.Module, dtype: torch.dtype | None) -> set[int]:
    """The ids of the parameters that transformers or diffusers keeps in fp32 under `dtype`."""
    found: set[int] = set()
    if dtype not in (torch.bfloat16, torch.float16):
        return found
    for module in model.modules():
        patterns = []
        if is_from(module, "transformers.modeling_utils"):
            names = [*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())]
            if dtype == torch.float16:
                names += getattr(module, "_keep_in_fp32_modules", None) or ()
            patterns = [name.replace("*", ".*") for name in names]
        elif is_from(module, "diffusers.models.modeling_utils"):
            names = getattr(module, "_keep_in_fp32_modules", None) or []
            patterns = [rf"(^|\.){re.escape(name)}(\.|$)" for name in names]
        if patterns:
            matches = re.compile("|".join(patterns)).search
            named = module.named_parameters(remove_duplicate=False)
            found.update(id(parameter) for name, parameter in named if matches(name))
    return found


def packed_in(model: torch.nn.Module) -> set[str]:
    """The keys of frozen quantised weights in forms that only their own library can restore."""
    keys = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(recurse=False):
            is_wrapper = hasattr(type(parameter), "__tensor_flatten__")
            if (is_wrapper or is_from(parameter, *_QUANTISERS)) and not parameter.requires_grad:
                # The layer adds keys of its own for the scales.
                known = dict([*module.named_parameters(), *module.named_buffers()])
                own = {name, *(module.state_dict(keep_vars=True).keys() - known.keys())}
                keys |= {f"{prefix}.{key}".lstrip(".") for key in own}
    return keys


def _manager_of(module: torch.nn.Module) -> str | None:
    parameters = list(module.parameters(recurse=False))
    # Stage 3 leaves the first mark, and stages 1 and 2 the second.
    if is_from(module, "deepspeed.runtime.engine") or any(
        hasattr(one, "ds_id") or hasattr(one, "_hp_mapping") for one in parameters
    ):
        return "DeepSpeed"
    is_fsdp = is_from(module, "torch.distributed.fsdp") or _torch.is_under_fsdp(module)
    return "FSDP" if is_fsdp else None


def is_quantised(module: torch.nn.Module) -> bool:
    buffers = (one for name, one in module.named_buffers(recurse=False) if "weight" in name)
    return any(
        is_from(one, *_QUANTISERS)
        or hasattr(type(one), "__tensor_flatten__")
        or (_is_narrow(one.dtype) and one.dim() > 1)
        for one in (*module.parameters(recurse=False), *buffers)
    )


def _is_narrow(dtype: torch.dtype) -> bool:
    """Weights of a few bits are packed into integers of up to 32."""
    if dtype.is_floating_point:
        return dtype.itemsize == 1
    return dtype != torch.bool and not dtype.is_complex and dtype.itemsize <= 4


def is_from(value: object, *packages: str) -> bool:
    kind: type = type(value)
    return _derives_from(kind, packages)


@functools.lru_cache(maxsize=1024)
def _derives_from(own: type, packages: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{kind.__module__}.".startswith(prefixes) for kind in own.__mro__)
