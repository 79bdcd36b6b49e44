"""Lets a step of an unknown optimizer be taken back."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from tierflow._params.materialize import pull, push
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU

_MOST_BYTES_IN_RAM = 64 << 20
_PART_ELEMENTS = 4 << 20


@contextmanager
def all_or_nothing(
    optimizer: torch.optim.Optimizer, parameters: Mapping[Record, torch.Tensor]
) -> Iterator[None]:
    """After an error, the masters are as before, and so are the optimizer's options and counters.

    State that it has begun is dropped. Only its first step on a parameter shows whether an
    optimizer can run and what room it needs, so only that step pays for this copy of the masters.
    """
    attributes = dict(vars(optimizer))
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    begun = {id(key) for key, entry in optimizer.state.items() if _is_begun(entry)}
    folders = [folder for record in parameters for folder in record.session.config.nvme]
    with tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_RAM, dir=next(iter(folders), None)) as file:
        for record, parameter in parameters.items():
            push(parameter, record)
            for first, values in _parts(record):
                record.read_master(first, values)
                file.write(values.numpy().data)
        try:
            yield
        except BaseException:
            file.seek(0)
            for record, parameter in parameters.items():
                record.before_weight_changes()
                for first, values in _parts(record):
                    values.numpy().data.cast("B")[:] = file.read(values.nbytes)
                    record.write_master(first, values)
                pull(parameter, record)
            vars(optimizer).clear()
            vars(optimizer).update(attributes)
            for group, options in groups:
                group.clear()
                group.update(options)
            for key in [key for key in optimizer.state if id(key) not in begun]:
                del optimizer.state[key]
            raise


def _is_begun(entry: object) -> bool:
    return not isinstance(entry, dict) or bool(entry)


def _parts(record: Record) -> Iterator[tuple[int, torch.Tensor]]:
    elements = record.shape.numel()
    for first in range(0, elements, _PART_ELEMENTS):
        count = min(_PART_ELEMENTS, elements - first)
        yield first, torch.empty(count, dtype=torch.float32, device=CPU)
