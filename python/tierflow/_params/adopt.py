"""Moves parameters into a session."""

from collections.abc import Iterable

import torch

from tierflow._core import Field
from tierflow._params.candidates import Candidate
from tierflow._params.parameters import EXCLUDED, Excluded, make_excluded, make_offloaded
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.session import Member
from tierflow._tensor.handle import field_handle


def adopt(member: Member, candidates: list[Candidate]) -> None:
    """Each original is freed as soon as it is copied. If interrupted, the rest stay as they are."""
    # An excluded weight needs a record only for the optimizer.
    recorded = [one for one in candidates if one.trained or not one.excluded]
    records = dict(zip(map(id, recorded), member.add(recorded), strict=True))
    for candidate in candidates:
        record = records.get(id(candidate))
        if record is not None:
            record.fill(candidate.values.detach(), candidate.keeps_master)
            record.is_shared = len(candidate.parameters) > 1
        if candidate.excluded:
            _exclude(member, candidate, record)
            continue
        assert record is not None
        for parameter in candidate.parameters:
            make_offloaded(parameter, record)
    member.session.show_notes()


def record_excluded(parameters: Iterable[torch.Tensor]) -> None:
    """Makes records for the excluded ones that were frozen, or have changed their shape or type."""
    for parameter in parameters:
        entry = EXCLUDED.get(parameter) if type(parameter) is torch.nn.Parameter else None
        if entry is None or parameter.dtype not in DTYPES:
            continue
        old = entry.record
        if old is None or (old.shape, old.dtype) != (parameter.shape, parameter.dtype):
            one = Candidate.of(entry.name, parameter, entry.member.config, parameter.dtype)
            (entry.record,) = entry.member.add([one])


def _exclude(member: Member, candidate: Candidate, record: Record | None) -> None:
    # The record's weight, so that the two round alike.
    values = candidate.values.detach() if record is None else field_handle(record, Field.weight)
    real = torch.empty_like(candidate.layout, device=member.session.device).copy_(values)
    for parameter in candidate.parameters:
        entry = Excluded(member, candidate.name, record)
        make_excluded(parameter, real.detach(), candidate.gradient_dtype, entry)
