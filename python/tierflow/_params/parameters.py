"""Turns parameters into handles and back, in place."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tierflow import _torch
from tierflow._core import Field
from tierflow._runtime.record import Record
from tierflow._runtime.session import Member
from tierflow._runtime.sources import Source
from tierflow._tensor.handle import (
    OWN_ATTRIBUTES,
    Handle,
    field_handle,
    rebind,
    source_of,
    whole_field,
)
from tierflow._tensor.kinds import back_with_its_library, handle_class, plain_class


@dataclass
class Excluded:
    """A parameter that stays real. Its record follows it, for the optimizer."""

    member: Member
    name: str
    record: Record | None


EXCLUDED = WeakIdKeyDictionary()


def record_of(parameter: torch.Tensor) -> Record | None:
    if isinstance(parameter, Handle):
        return source_of(parameter).record if whole_field(parameter) is Field.weight else None
    entry: Excluded | None = EXCLUDED.get(parameter)
    return entry.record if entry else None


def member_of(parameter: torch.Tensor) -> Member | None:
    owner: Record | Excluded | None = record_of(parameter) or EXCLUDED.get(parameter)
    return owner.member if owner else None


def make_offloaded(parameter: torch.Tensor, record: Record) -> None:
    _become(parameter, field_handle(record, Field.weight), record.gradient_dtype)
    record.member.remember(parameter)


def make_excluded(
    parameter: torch.Tensor, values: torch.Tensor, gradient_dtype: torch.dtype, entry: Excluded
) -> None:
    make_plain(parameter, values, gradient_dtype)
    if gradient_dtype != parameter.dtype:
        parameter.grad_dtype = gradient_dtype
    EXCLUDED[parameter] = entry
    entry.member.remember(parameter)


def make_plain(parameter: torch.Tensor, values: torch.Tensor, gradient_dtype: torch.dtype) -> None:
    _become(parameter, values, gradient_dtype)
    back_with_its_library(parameter)
    EXCLUDED.pop(parameter, None)


def _become(parameter: torch.Tensor, other: torch.Tensor, gradient_dtype: torch.dtype) -> None:
    """Keeps the object, its attributes, gradient and hooks, all of which `swap_tensors` drops."""
    gradient = parameter.grad
    if gradient is not None:
        gradient = gradient.to(other.device, gradient_dtype, copy=isinstance(gradient, Handle))
    other.requires_grad_(parameter.requires_grad)
    if gradient_dtype != other.dtype:
        other.grad_dtype = None
    old, new = (source_of(one) if isinstance(one, Handle) else None for one in (parameter, other))
    kind = plain_class(parameter)
    _torch.swap_contents(parameter, other)
    _set_class(parameter, new, kind)
    _set_class(other, old, torch.nn.Parameter)
    other.grad = None
    parameter.grad = gradient
    if other.requires_grad and _torch.is_held_by_cpp(other):
        _forward_gradients(other, parameter)


def _set_class(parameter: torch.Tensor, source: Source | None, kind: type[torch.Tensor]) -> None:
    parameter.__class__ = kind if source is None else handle_class(kind)
    for name in OWN_ATTRIBUTES:
        vars(parameter).pop(name, None)
    if source is not None:
        rebind(parameter, source)
        if issubclass(kind, torch.nn.Parameter):
            vars(parameter)[_torch.PARAMETER_MARK] = True


def _forward_gradients(old: torch.Tensor, parameter: torch.Tensor) -> None:
    """Graphs and views that were made earlier lead to the parameter's old contents."""
    reference = weakref.ref(parameter)

    def forward(old: torch.Tensor) -> None:
        gradient, old.grad = old.grad, None
        if (new := reference()) is not None and new.requires_grad and gradient is not None:
            gradient = gradient.to(new.device, new.dtype)
            torch.autograd.backward(new, gradient, create_graph=torch.is_grad_enabled())

    # These replace the parameter's hooks there, which would otherwise run twice.
    old.register_hook(lambda _: None)
    old.register_post_accumulate_grad_hook(forward)
