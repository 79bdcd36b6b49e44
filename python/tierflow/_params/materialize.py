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
    with source.record.session.blocks.paused(), torch.inference_mode(False), torch.no_grad():
        if source.in_memory() is None:
            source.record.detach_snapshots()
            source.real = source.read(0, source.elements, source.device)
        assert source.real is not None
        _data.__set__(parameter, view_of(parameter, source.real))


def _leave(parameter: Handle, record: Record) -> None:
    record.materialized -= 1
    if record_of(parameter) is not record or (record.materialized and not record.is_shared):
        return
    with torch.inference_mode(False), torch.no_grad():
        if not record.materialized:
            source = source_of(parameter)
            source.wrote()
            if not record.member.closed:
                push(parameter, record)
            if source.shared is None:
                source.real = None
        _data.__set__(parameter, field_handle(record, Field.weight))


def push(parameter: torch.Tensor, record: Record) -> None:
    """Brings the record up to date with the parameter's real values, if it has any."""
    if not isinstance(parameter, Handle):
        values = record.arrange(parameter.detach(), record.dtype, CPU)
        flat = values.as_strided((values.numel(),), (1,))
        FieldSource(record, Field.weight).write_if_changed(flat)
    elif (source := source_of(parameter)).real is not None and source.in_memory() is not None:
        assert isinstance(source, FieldSource)
        source.push()


def pull(parameter: torch.Tensor, record: Record) -> None:
    """Waits for the record's update, and brings the real values up to date."""
    if not isinstance(parameter, Handle):
        weight = FieldSource(record, Field.weight)
        values = weight.read(0, weight.elements, CPU)
        parameter.detach().copy_(values.as_strided(record.shape, record.stride))
    elif (source := source_of(parameter)).real is not None:
        assert isinstance(source, FieldSource)
        source.pull()
