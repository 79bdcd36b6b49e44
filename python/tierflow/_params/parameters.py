"""Turns parameters into handles and back, in place, and takes over their gradients."""

import weakref
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tierflow import _core, _torch
from tierflow._core import Field, UsageError
from tierflow._runtime.record import Record
from tierflow._runtime.session import Member
from tierflow._tensor.handle import (
    OWN_ATTRIBUTES,
    Handle,
    field_handle,
    is_field,
    rebind,
    source_of,
    whole_field,
)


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
    handle = field_handle(record, Field.weight)
    _swap(parameter, handle, record.gradient_dtype)
    parameter.__class__ = Handle
    rebind(parameter, source_of(handle))
    vars(parameter)[_torch.PARAMETER_MARK] = True
    _hook(parameter)
    record.member.remember(parameter)


def make_excluded(
    parameter: torch.Tensor, values: torch.Tensor, gradient_dtype: torch.dtype, entry: Excluded
) -> None:
    make_plain(parameter, values, gradient_dtype)
    if gradient_dtype != parameter.dtype:
        parameter.grad_dtype = gradient_dtype
    EXCLUDED[parameter] = entry
    if entry.member.session.ranks.size > 1:
        _hook(parameter)
    entry.member.remember(parameter)


def make_plain(parameter: torch.Tensor, values: torch.Tensor, gradient_dtype: torch.dtype) -> None:
    hooks = _torch.gradient_hooks(parameter)
    for key in [key for key, hook in hooks.items() if hook is _take_gradient]:
        del hooks[key]
    _swap(parameter, values, gradient_dtype)
    parameter.__class__ = torch.nn.Parameter
    for name in OWN_ATTRIBUTES:
        vars(parameter).pop(name, None)
    EXCLUDED.pop(parameter, None)


def _hook(parameter: torch.Tensor) -> None:
    if _take_gradient not in _torch.gradient_hooks(parameter).values():
        # A frozen parameter refuses the hook, and needs it once it is unfrozen.
        requires_grad = parameter.requires_grad
        parameter.requires_grad_().register_post_accumulate_grad_hook(_take_gradient)
        parameter.requires_grad_(requires_grad)


def _swap(parameter: torch.Tensor, other: torch.Tensor, gradient_dtype: torch.dtype) -> None:
    """Keeps the object, its attributes, gradient and hooks, all of which `swap_tensors` drops."""
    gradient = parameter.grad
    if gradient is not None:
        gradient = gradient.to(other.device, gradient_dtype, copy=isinstance(gradient, Handle))
    other.requires_grad_(parameter.requires_grad)
    if gradient_dtype != other.dtype:
        other.grad_dtype = None
    _torch.swap_contents(parameter, other)
    other.grad = None
    parameter.grad = gradient


def claim(parameter: torch.Tensor, record: Record) -> None:
    """A record has one gradient and one optimizer state, so one parameter trains it."""
    trainer = record.trained_as() if record.trained_as else None
    if trainer is None:
        record.trained_as = weakref.ref(parameter)
    elif trainer is not parameter:
        raise UsageError(
            f"{record.name} is trained through two parameters over the same memory; tie them by "
            "assigning one Parameter object to both modules"
        )


def store_gradient(parameter: torch.Tensor, record: Record) -> None:
    """Makes the record's gradient equal to `parameter.grad`, which is not None."""
    gradient = parameter.grad
    assert gradient is not None
    if is_field(gradient, record, Field.gradient):
        return
    claim(parameter, record)
    session = record.session
    if record.reserved < _core.GRADIENT_ONLY:
        trained = [record_of(other) for other in session.parameters() if other.requires_grad]
        session.reserve((one, _core.GRADIENT_ONLY) for one in (record, *trained) if one)
    record.start_gradient()
    record.accumulate(gradient)


def take_averaged_gradient(parameter: torch.Tensor, record: Record) -> None:
    """For several ranks, in a backward pass that has cleared the record's old gradient."""
    gradient = parameter.grad
    if gradient is None or is_field(gradient, record, Field.gradient):
        return
    is_offloaded = isinstance(parameter, Handle)
    if gradient.requires_grad or (is_offloaded and _torch.is_view(gradient)):
        raise UsageError(
            f"the gradient of {record.name} has a graph or lies in another tensor, so it cannot "
            "be averaged over ranks; use torch.autograd.grad for create_graph=True"
        )
    if is_offloaded:
        claim(parameter, record)
        record.send_gradient(gradient)
        parameter.grad = field_handle(record, Field.gradient)


def _take_gradient(parameter: torch.Tensor) -> None:
    """The first gradient arrives as a real tensor. Autograd adds later ones to the handle."""
    gradient, record, member = parameter.grad, record_of(parameter), member_of(parameter)
    if member is not None and member.session.ranks.size > 1:
        member.session.ranks.before_gradient(member.session)
        if record is not None:
            take_averaged_gradient(parameter, record)
        return
    # A gradient with a graph, or one in a buffer of the user's, has to stay what it is.
    if record is None or type(gradient) is not torch.Tensor:
        return
    if gradient.requires_grad or _torch.is_view(gradient):
        return
    store_gradient(parameter, record)
    parameter.grad = field_handle(record, Field.gradient)
