"""`tensor.data = values`. As in PyTorch, the two share memory, and older views keep theirs."""

import weakref

import torch
from torch.nn import Parameter

from tierflow._core import Field, UsageError
from tierflow._params.adopt import adopt
from tierflow._params.candidates import Candidate
from tierflow._params.master import Master
from tierflow._params.materialize import expose
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.sources import CPU, FieldSource
from tierflow._runtime.state import State
from tierflow._tensor.handle import (
    Handle,
    is_dense,
    is_field,
    real_copy,
    rebind,
    source_of,
    view_of,
    whole_field,
)
from tierflow._tensor.kinds import plain_class

_COMPARED_ELEMENTS = 1 << 24


def replace_values(handle: Handle, values: torch.Tensor) -> None:
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"data must be a tensor, not {type(values).__name__}")
    if isinstance(source_of(handle), Master | State):
        _replace_for_optimizer(handle, values)
        return
    field, record = whole_field(handle), source_of(handle).record
    if values is handle or (field is not None and is_field(values, record, field)):
        return
    if field is Field.weight and record.is_shared:
        raise UsageError(f"{record.name} shares its memory with another parameter; use copy_")
    record.session.aliases.release_latest()
    memory = _memory_of(values)
    _check_unclaimed(handle, values, memory)
    old, new = ((tuple(t.shape), t.dtype, t.device) for t in (handle, values))
    is_parameter = isinstance(handle, Parameter) or record.member.remembers(handle)
    can_move = field is Field.weight and is_parameter and _can_change(handle, values)
    wants_new_layout = can_move and is_dense(values) and values.stride() != handle.stride()
    is_view = field is None or (field is Field.weight and not is_parameter)
    if old == new and not (is_view or wants_new_layout):
        assert field is not None
        with record.session.blocks.paused():
            _replace_field(handle, field, values)
            _tie(handle, memory)
        if field is Field.weight and record.materialized:
            expose(handle)
    elif can_move:
        if record.is_packed and (
            values.dtype not in DTYPES or plain_class(handle) is not Parameter
        ):
            candidate = Candidate.of_packed(record.name, handle, record.stays_handle, values)
        else:
            candidate = Candidate.of(
                record.name, handle, record.member.config, values.dtype, values
            )
        changed = record.changed or not _only_widens(handle, values)
        with record.session.blocks.paused(), torch.inference_mode(False), torch.no_grad():
            adopt(record.member, [candidate])
            source_of(handle).record.changed = changed
            _tie(handle, memory)
    else:
        raise UsageError(
            f"{record.name} is offloaded as {old}, and cannot become {new} or other memory; only "
            "a parameter without a gradient can change its shape or its 16- or 32-bit type. Make "
            "this change before tierflow.offload, or after tierflow.unwrap"
        )


def _replace_for_optimizer(handle: Handle, values: torch.Tensor) -> None:
    """These take a copy, and older views keep the old values."""
    old, record = source_of(handle), source_of(handle).record
    is_over_it = isinstance(values, Handle) and source_of(values) is old
    if is_over_it and (values.shape, values.stride()) == (handle.shape, handle.stride()):
        return
    is_whole = handle.numel() == old.elements and is_dense(handle)
    is_alike = (values.shape, values.dtype) == (handle.shape, handle.dtype)
    is_master = isinstance(old, Master)
    if not (is_whole and is_alike) or (is_master and not isinstance(handle, torch.nn.Parameter)):
        raise UsageError(
            f"the data of this fp32 master or optimizer state of {record.name} cannot be replaced "
            f"with a {values.dtype} tensor of shape {tuple(values.shape)}; use copy_"
        )
    layout = torch.empty_strided(handle.shape, handle.stride(), dtype=handle.dtype, device="meta")
    copy = torch.empty_like(layout, device=CPU).copy_(values.detach())
    if not is_master:
        rebind(handle, new := State(record, layout, old.device, lambda: copy))
        new.detach()
        return
    rebind(handle, master := Master(record))
    reference = weakref.ref(old)
    del old
    if (held := reference()) is not None:
        held.detach()
    master.write(0, copy.as_strided((copy.numel(),), (1,)))
    torch.autograd.graph.increment_version(handle)


def _only_widens(frozen: Handle, values: torch.Tensor) -> bool:
    """PEFT does that to a quantised model's other weights, which checkpoints need not then hold."""
    if frozen.requires_grad or (frozen.shape, values.dtype) != (values.shape, torch.float32):
        return False
    if frozen.itemsize != 2 or frozen.dim() == 0 or source_of(frozen).real is not None:
        return False
    rows = max(_COMPARED_ELEMENTS * len(values) // values.numel(), 1)
    pairs = zip(frozen.detach().split(rows), values.detach().split(rows), strict=True)
    return all(torch.equal(real_copy(old, new.device).float(), new) for old, new in pairs)


def _memory_of(values: torch.Tensor) -> torch.Tensor | None:
    """The real tensor that a later write to `values` would change."""
    if not isinstance(values, Handle):
        return values if values.layout == torch.strided else None
    source = source_of(values)
    if source.field is not None:
        return None
    source.make_writable()
    real = source.in_memory()
    assert real is not None
    return view_of(values, real)


def _check_unclaimed(handle: Handle, values: torch.Tensor, memory: torch.Tensor | None) -> None:
    own, other = source_of(handle), None
    if memory is not None and is_dense(memory):
        other = own.record.session.aliases.holder_of(memory)
    elif isinstance(values, Handle) and isinstance(source := source_of(values), FieldSource):
        other = source if source.field is not None else None
    if other is not None and other is not own and Field.weight in (own.field, other.field):
        raise UsageError(
            f"{own.record.name} cannot share memory with an offloaded tensor of "
            f"{other.record.name}; tie them as one Parameter, or assign a clone()"
        )


def _tie(handle: Handle, memory: torch.Tensor | None) -> None:
    source = source_of(handle)
    if memory is not None and source.field in (Field.weight, Field.gradient):
        assert isinstance(source, FieldSource)
        source.record.session.aliases.tie(source, memory)
        source.record.gradient_was_assigned |= source.field is Field.gradient


def _can_change(parameter: Handle, values: torch.Tensor) -> bool:
    return (
        values.device == parameter.device
        and (values.dtype in DTYPES or source_of(parameter).record.is_packed)
        and values.layout == torch.strided
        and values.numel() > 0
        and parameter.grad is None
        and not source_of(parameter).record.materialized
    )


def _replace_field(handle: Handle, field: Field, values: torch.Tensor) -> None:
    record = source_of(handle).record
    arranged = record.arrange(values, handle.dtype, CPU)
    rebind(handle, FieldSource(record, field))  # Lets go of the old one, which may be unused.
    if field is Field.weight:
        _keep_remainder(record)
    record.retire(field)
    rebind(handle, source := record.source(field))
    assert isinstance(source, FieldSource)
    source.write(0, arranged)
    if field is Field.weight:
        _put_remainder_back(record, values)


def _keep_remainder(record: Record) -> None:
    """Swapping an average in for evaluation, and the weight back, must not cost the master."""
    old = record.live_source(Field.weight)
    if isinstance(old, FieldSource) and record.has_remainder():
        values = FieldSource(record, Field.remainder).read(0, old.elements, CPU)
        old.remainder = values, record.checksum()


def _put_remainder_back(record: Record, values: torch.Tensor) -> None:
    old = source_of(values) if isinstance(values, Handle) else None
    if not isinstance(old, FieldSource) or old.remainder is None or old.record is not record:
        return
    if old.remainder[1] == record.checksum():
        FieldSource(record, Field.remainder).write(0, old.remainder[0])
