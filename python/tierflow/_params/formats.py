"""Finds the tensors that a quantised weight consists of, without importing its library.

Each of them, the payload and the scales, becomes a handle over frozen bytes. tierflow knows no
format: the library's own ops run on the leased bytes.

bitsandbytes keeps a view of the weight on autograd's `ctx`, and a wrapper subclass hides its
tensors from the hooks for saved ones. Nothing would tell of their use in backward. So these parts
stay handles inside their block too, where an op finds them leased.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tierflow import _torch
from tierflow._params.foreign import is_from
from tierflow._runtime.record import DTYPES
from tierflow._tensor.handle import Handle

Module = torch.nn.Module
Tensor = torch.Tensor

# Code books and offsets, which are too small to be worth a record.
_MOST_CONSTANT_ELEMENTS = 16
# Their layers keep raw pointers or scales of their own, or rewrite their weights as they run.
_CANNOT_STREAM = (
    *("aqlm", "auto_gptq", "auto_round", "awq", "compressed_tensors", "eetq", "gptqmodel", "hqq"),
    *("fouroversix", "fp_quant", "quark", "sinq", "spqr_quant", "vptq"),
    *(
        f"transformers.integrations.{name}"
        for name in ("bitnet", "eetq", "fbgemm_fp8", "higgs", "mxfp4", "nvfp4")
    ),
)


class Part(NamedTuple):
    """`name` is within its module, and has no dot."""

    name: str
    tensor: Tensor
    owner: Tensor | Module  # What `exclude` has to match.
    is_constant: bool = False


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that consists of other tensors, as those of torchao do."""
    if not hasattr(type(tensor), "__tensor_flatten__") or is_from(tensor, "torch.distributed"):
        return False
    try:
        return all(map(_is_plain, tensors_in(tensor)))
    except NotImplementedError:
        return False


def tensors_in(wrapper: Tensor) -> list[Tensor]:
    return [one for _, one in _inside(wrapper, "")]


def is_packed(parameter: Tensor) -> bool:
    """Whether its bytes are not numbers that could be trained."""
    if type(parameter) is torch.nn.Parameter or type(parameter) is Handle:
        return not _is_trainable(parameter.dtype) and parameter.layout == torch.strided
    return is_4bit(parameter) or is_8bit(parameter) or is_wrapper(parameter)


def is_4bit(parameter: object) -> bool:
    return type(parameter).__name__ == "Params4bit" and is_from(parameter, "bitsandbytes")


def is_8bit(parameter: object) -> bool:
    return type(parameter).__name__ == "Int8Params" and is_from(parameter, "bitsandbytes")


def awaits_quantising(parameter: Any) -> bool:
    """bitsandbytes quantises a weight when it is first moved to a device."""
    if is_4bit(parameter):
        return not parameter.bnb_quantized
    return is_8bit(parameter) and parameter.dtype != torch.int8


def hidden_parts(module: Module) -> Iterator[Part]:
    """The module's own tensors that are neither parameters nor buffers. Some may come twice."""
    for name, parameter in _torch.own_parameters(module).items():
        if parameter is None or type(parameter) in (torch.nn.Parameter, Handle):
            continue
        if is_wrapper(parameter):
            for inner, one in _inside(parameter, name):
                yield Part(inner, one, parameter, one.numel() <= _MOST_CONSTANT_ELEMENTS)
        elif is_8bit(parameter):
            if (scales := row_scales(module, parameter)) is not None:
                yield Part(f"{name}:SCB", scales, parameter)
        else:
            yield from _scales(vars(parameter).get("quant_state"), name, parameter)
    yield from _scales(vars(module).get("quant_state"), "quant_state", module)


def named_hidden_parts(model: Module) -> Iterator[tuple[str, Tensor]]:
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        for part in hidden_parts(module):
            if id(part.tensor) not in seen:
                seen.add(id(part.tensor))
                yield f"{prefix}.{part.name}".lstrip("."), part.tensor


def row_scales(module: Module, weight: Any) -> Tensor | None:
    """Those of an 8-bit weight, which its layer takes over in its first call."""
    scales: Tensor | None = weight.SCB
    return getattr(getattr(module, "state", None), "SCB", None) if scales is None else scales


def problem(module: Module, parameter: Any) -> str | None:
    """Why a packed parameter cannot be offloaded."""
    if is_8bit(parameter) and parameter.has_fp16_weights:
        return "is an int8 weight for full fine-tuning; build it with has_fp16_weights=False"
    if is_wrapper(parameter) and parameter.requires_grad:
        return (
            f"is a {type(parameter).__name__}, which cannot be trained; freeze it and add "
            "adapters, or name it in exclude="
        )
    if awaits_quantising(parameter):
        return None
    if (is_4bit(parameter) and (parameter.quant_state or module.quant_state) is None) or (
        is_8bit(parameter) and row_scales(module, parameter) is None
    ):
        return "is quantised, and lacks its scales"
    return None


def unknown_format(module: Module) -> str | None:
    """The name of the module's format, if it is one that cannot stream."""
    if "quantization_scheme" in vars(module):
        return "compressed_tensors"
    if not is_from(module, *_CANNOT_STREAM):
        return None
    return next(name for name in _CANNOT_STREAM if is_from(module, name)).rpartition(".")[2]


def make_ready(module: Any) -> None:
    """Leaves each of the module's packed weights one tensor, in the form that training uses."""
    weight: Any = _torch.own_parameters(module).get("weight")
    if is_8bit(weight) and not awaits_quantising(weight) and hasattr(module, "state"):
        module.state.CB, module.state.SCB = weight, row_scales(module, weight)
        weight.CB, weight.SCB = None, module.state.SCB
    if is_4bit(weight) and getattr(weight.quant_state, "packing_format_for_cpu", False):
        module.state_dict()  # This undoes the repacking.


def quantise(module: Module, weight: Any, device: torch.device) -> None:
    """In place, with the kernels of that device. The result waits in RAM."""
    if is_8bit(weight):
        weight.data = weight.data.cpu()
    weight.to(device)
    weight.data = weight.data.cpu()
    make_ready(module)


def settle_on(module: Any, device: torch.device) -> None:
    """For a module whose parts are handles."""
    for holder in (module, *filter(is_4bit, _torch.own_parameters(module).values())):
        if is_from(state := vars(holder).get("quant_state"), "bitsandbytes"):
            state.to(device)
    # In evaluation it would write every weight anew, in a form that passes no gradient on.
    if vars(module).get("support_avx512bf16_for_cpu"):
        module.support_avx512bf16_for_cpu = False


def _scales(state: Any, name: str, owner: Tensor | Module) -> Iterator[Part]:
    if state is None or not is_from(state, "bitsandbytes"):
        return
    yield Part(f"{name}:absmax", state.absmax, owner)
    yield Part(f"{name}:code", state.code, owner, is_constant=True)
    if state.nested:
        yield Part(f"{name}:offset", state.offset, owner, is_constant=True)
        yield from _scales(state.state2, f"{name}:nested", owner)


def _inside(tensor: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    for attribute in tensor.__tensor_flatten__()[0]:
        inner = getattr(tensor, attribute)
        if hasattr(type(inner), "__tensor_flatten__"):
            yield from _inside(inner, f"{name}:{attribute}")
        else:
            yield f"{name}:{attribute}", inner


def _is_plain(tensor: Tensor) -> bool:
    is_own = type(tensor) in (Tensor, torch.nn.Parameter) or isinstance(tensor, Handle)
    return is_own and tensor.layout == torch.strided


def _is_trainable(dtype: torch.dtype) -> bool:
    return dtype in DTYPES or dtype == torch.float64 or dtype.is_complex
