"""`tensor.data = values`. Other views keep the old values, as they do in PyTorch."""

import torch

from tierflow._core import Field, UsageError
from tierflow._params.adopt import adopt
from tierflow._params.candidates import Candidate
from tierflow._params.materialize import expose
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.sources import CPU, FieldSource
from tierflow._tensor.handle import Handle, is_dense, is_field, rebind, source_of, whole_field


def replace_values(handle: Handle, values: torch.Tensor) -> None:
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"data must be a tensor, not {type(values).__name__}")
    field, record = whole_field(handle), source_of(handle).record
    if values is handle or (field is not None and is_field(values, record, field)):
        return
    if field is Field.weight and record.is_shared:
        raise UsageError(f"{record.name} shares its memory with another parameter; use copy_")
    if isinstance(values, Handle) and source_of(values).field is Field.weight:
        other = source_of(values).record
        if field is Field.weight and other is not record:
            raise UsageError(
                f"{record.name} cannot share the memory of {other.name}; tie them as one "
                "Parameter, or assign a clone()"
            )
    old, new = ((tuple(t.shape), t.dtype, t.device) for t in (handle, values))
    is_parameter = isinstance(handle, torch.nn.Parameter)
    can_move = field is Field.weight and is_parameter and _can_change(handle, values)
    wants_new_layout = can_move and is_dense(values) and values.stride() != handle.stride()
    is_view = field is None or (field is Field.weight and not is_parameter)
    if old == new and not (is_view or wants_new_layout):
        assert field is not None
        _replace_field(handle, field, values)
    elif can_move:
        candidate = Candidate.of(record.name, handle, record.member.config, values.dtype, values)
        with torch.inference_mode(False), torch.no_grad():
            adopt(record.member, [candidate])
        source_of(handle).record.changed = True
    else:
        raise UsageError(
            f"{record.name} is offloaded as {old}, and cannot become {new} or other memory; only "
            "a parameter without a gradient can change its shape or its 16- or 32-bit type. Make "
            "this change before tierflow.offload, or after tierflow.unwrap"
        )


def _can_change(parameter: Handle, values: torch.Tensor) -> bool:
    return (
        values.device == parameter.device
        and values.dtype in DTYPES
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
        if record.materialized:
            expose(handle)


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
