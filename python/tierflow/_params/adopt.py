"""Moves parameters into a session."""

from collections import Counter
from collections.abc import Iterable

import torch

from tierflow import _torch
from tierflow._core import Field
from tierflow._params.candidates import Candidate
from tierflow._params.gradients import forget_gradient, watch_gradient
from tierflow._params.long_sum import keep_long_sums
from tierflow._params.parameters import EXCLUDED, Excluded, make_excluded, make_offloaded
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.session import Member
from tierflow._runtime.sources import FieldSource
from tierflow._tensor.handle import Handle, field_handle, is_dense, source_of


def adopt(member: Member, candidates: list[Candidate]) -> None:
    """Each original is freed as soon as it is copied. If interrupted, the rest stay as they are."""
    # An excluded weight needs a record only for the optimizer.
    recorded = [one for one in candidates if one.trained or not one.excluded]
    records = dict(zip(map(id, recorded), member.add(recorded), strict=True))
    session, shared = member.session, _with_other_tensors(candidates)
    for candidate in candidates:
        record = records.get(id(candidate))
        if record is not None:
            if candidate.packed:
                record.set_packed(candidate.stays_handle)
            if candidate.place is None:
                record.fill(candidate.values.detach(), candidate.keeps_master)
            record.is_shared = len(candidate.parameters) > 1
        if candidate.excluded:
            _exclude(member, candidate, record)
            continue
        assert record is not None
        # As under `model.to`, a new type or device leaves earlier views behind.
        stays = id(candidate) in shared and _is_in_place(candidate, member)
        memory = candidate.values.detach() if stays else None
        for parameter in candidate.parameters:
            make_offloaded(parameter, record)
            if not candidate.packed:
                watch_gradient(parameter)
        if memory is not None:
            source = record.source(Field.weight)
            assert isinstance(source, FieldSource)
            session.aliases.tie(source, memory)
    session.aliases.on_any_rank = any(session.ranks.gather(session.aliases.on_any_rank))
    session.show_notes()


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


def _with_other_tensors(candidates: list[Candidate]) -> set[int]:
    """The ids of those in whose storage lies a tensor that is not among them."""
    real = [
        (one, one.values.untyped_storage())
        for one in candidates
        if one.values is one.parameters[0] and not isinstance(one.values, Handle)
    ]
    own = Counter(id(storage) for one, storage in real for _ in one.parameters)
    return {id(one) for one, storage in real if _torch.storage_users(storage) > own[id(storage)]}


def _is_in_place(candidate: Candidate, member: Member) -> bool:
    values = candidate.values
    return (values.dtype, values.device) == (candidate.layout.dtype, member.session.device)


def _exclude(member: Member, candidate: Candidate, record: Record | None) -> None:
    values, ranks = candidate.values.detach(), member.session.ranks
    stays = _is_in_place(candidate, member)
    if stays and type(values) is torch.Tensor and is_dense(values) and not values.is_inference():
        real = values
    else:
        real = torch.empty_like(candidate.layout, device=member.session.device).copy_(values)
    if record is not None and ranks.size > 1:
        real.copy_(field_handle(record, Field.weight))  # Rank 0's values count.
    if stays and isinstance(values, Handle) and source_of(values).real is None:
        # Views that were made under `init` go on following it.
        old = source_of(values)
        old.real = real.as_strided((old.elements,), (1,))
        old.record.detach_snapshots()
        old.record.retire(Field.weight)
    for parameter in candidate.parameters:
        forget_gradient(parameter)
        entry = Excluded(member, candidate.name, record)
        make_excluded(parameter, real.detach(), candidate.gradient_dtype, entry)
        if ranks.size > 1:
            watch_gradient(parameter)
        keep_long_sums(parameter)
