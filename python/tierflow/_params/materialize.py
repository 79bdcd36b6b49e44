"""Weights whose values are in real tensors for a while, or for good if they are excluded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tierflow._core import Field
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU, FieldSource
from tierflow._tensor.handle import Handle, field_handle, source_of, view_of

# Replaces a tensor's storage, and keeps its place in every graph.
_data: Any = torch.Tensor.data


@contextmanager
def materialize(module: torch.nn.Module) -> Iterator[None]:
    """Gives the module's parameters real memory on the device, outside the budgets.

    They have addresses, and their views are plain tensors. What is written to them is kept.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    with ExitStack() as stack:
        for parameter in module.parameters():
            if isinstance(parameter, Handle) and (record := record_of(parameter)):
                expose(parameter)
                record.materialized += 1
                stack.callback(_leave, parameter, record)
        yield


def expose(parameter: Handle) -> None:
    source = source_of(parameter)
    with torch.inference_mode(False), torch.no_grad():
        if source.real is None:
            source.record.detach_snapshots()
            source.real = source.read(0, source.elements, source.device)
        _data.__set__(parameter, view_of(parameter, source.real))


def _leave(parameter: Handle, record: Record) -> None:
    record.materialized -= 1
    if record_of(parameter) is not record or (record.materialized and not record.is_shared):
        return
    with torch.inference_mode(False), torch.no_grad():
        if not record.materialized:
            if not record.member.closed:
                push(parameter, record)
            source_of(parameter).real = None
        _data.__set__(parameter, field_handle(record, Field.weight))


def real_values(parameter: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(parameter, Handle):
        return parameter.detach()
    flat = source_of(parameter).real
    return None if flat is None else view_of(parameter, flat)


def push(parameter: torch.Tensor, record: Record) -> None:
    """Brings the record up to date. A raw pointer leaves no trace, so only the bits can tell."""
    if (values := real_values(parameter)) is None:
        return
    weight = FieldSource(record, Field.weight)
    flat = record.arrange(values, record.dtype, CPU).as_strided((weight.elements,), (1,))
    stored = weight.read(0, weight.elements, CPU)
    if not torch.equal(flat.view(torch.int16), stored.view(torch.int16)):
        weight.write(0, flat)


def pull(parameter: torch.Tensor, record: Record) -> None:
    """Waits for the record's update, and brings the real values up to date."""
    if (values := real_values(parameter)) is not None:
        weight = FieldSource(record, Field.weight)
        values.copy_(weight.read(0, weight.elements, CPU).as_strided(record.shape, record.stride))
