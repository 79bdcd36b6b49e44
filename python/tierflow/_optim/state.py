"""Keeps a parameter's entry in `optimizer.state` and its record in step.

The entry is the authority: whatever a user or a checkpoint puts there goes into the record.
"""

from collections.abc import Iterable
from typing import Any

import torch

from tierflow._core import Field, UsageError
from tierflow._params.parameters import EXCLUDED
from tierflow._runtime.record import Record
from tierflow._runtime.sources import CPU, FieldSource, Zeros
from tierflow._tensor.handle import Handle, field_handle, is_field, make_handle, source_of

Entry = dict[str, Any]
# The entry's key for each moment.
Layout = dict[str, Field]

ADAM: Layout = {"exp_avg": Field.moment1, "exp_avg_sq": Field.moment2}
MOMENTUM: Layout = {"momentum_buffer": Field.moment1}
LION: Layout = {"exp_avg": Field.moment1}
CHECKSUM = "weight_checksum"
REMAINDER_KEYS = "remainder", "master"


def remainder_key(record: Record) -> str:
    """bf16 is completed by the master's low half, and fp16 keeps a whole master."""
    return "remainder" if record.dtype == torch.bfloat16 else "master"


def check_entry(entry: Entry, record: Record, layout: Layout) -> None:
    """Raises ValueError, as torch.optim does for a state_dict of another model."""
    # Other libraries' Lions count no steps, and a wrapper may keep its own keys in the entry.
    needed = ("step", *layout) if layout is ADAM else layout
    missing = [key for key in needed if entry.get(key) is None]
    if layout is not MOMENTUM and missing and any(key in entry for key in ("step", *layout)):
        raise ValueError(f"the optimizer state of {record.name} lacks {', '.join(missing)}")
    check_shapes(entry, record, layout)


def check_shapes(entry: Entry, record: Record, keys: Iterable[str]) -> None:
    for key in keys:
        value = entry.get(key)
        if value is not None and getattr(value, "shape", None) != record.shape:
            raise ValueError(
                f"{key} of {record.name} must be a tensor of shape {tuple(record.shape)}, "
                f"not {getattr(value, 'shape', type(value).__name__)}"
            )


def refuse_strays(parameters: Iterable[torch.Tensor]) -> None:
    """Takes parameters that have no record."""
    for one in parameters:
        trains = one.grad is not None or (one.requires_grad and one not in EXCLUDED)
        if trains and one.numel() > 0:
            raise UsageError(
                f"a {one.dtype} parameter of shape {tuple(one.shape)} is not offloaded; make the "
                "optimizer after tierflow.offload(model) or the end of tierflow.init, and call "
                "offload again after adding parameters"
            )


def take_over(record: Record, owner: object, entry: Entry) -> None:
    """A record has one set of moments. Those of another optimizer are dropped."""
    for field in (Field.moment1, Field.moment2):
        if not any(is_field(value, record, field) for value in entry.values()):
            record.revoke(field, _taken_over(record))
            record.clear(field)
    record.optimizer = owner


def check_owner(record: Record, owner: object, entry: Entry) -> None:
    if record.optimizer not in (owner, None) and any(map(_is_moment, entry.values())):
        raise UsageError(_taken_over(record))


def _is_moment(value: Any) -> bool:
    return isinstance(value, Handle) and type(source_of(value)) is FieldSource


def _taken_over(record: Record) -> str:
    return (
        f"another optimizer has taken over {record.name}, and this one's state for it is gone; "
        "use one optimizer for each parameter at a time"
    )


def store_moments(entry: Entry, record: Record, layout: Layout) -> None:
    """Afterwards the entry holds handles of the record's moments, which have its values."""
    if layout is not MOMENTUM:
        entry.setdefault("step", 0)
        if not isinstance(entry["step"], torch.Tensor) or entry["step"].device != CPU:
            entry["step"] = torch.tensor(float(entry["step"]), dtype=torch.float32, device=CPU)
    for key, field in layout.items():
        value = entry.get(key)
        if is_field(value, record, field):
            continue
        values = None if value is None else record.arrange(value, torch.float32, CPU)
        record.retire(field)
        # Blank moments take no room, which matters for parameters that are frozen.
        if values is None or (layout is not MOMENTUM and entry["step"] == 0 and not values.any()):
            record.clear(field)
        else:
            record.write(field, 0, values)
        entry[key] = field_handle(record, field)


def with_remainder(entry: Entry, record: Record, layout: Layout) -> Entry:
    """The entry for a state_dict."""
    if not record.has_remainder():
        return entry
    if not entry and layout is not MOMENTUM:
        # torch.optim takes any entry that is not empty to be complete.
        entry = {"step": torch.zeros((), dtype=torch.float32, device=CPU)}
        for key in layout:
            entry[key] = make_handle(Zeros(record), record.shape, record.stride, 0, torch.float32)
    return entry | remainder_of(record)


def remainder_of(record: Record) -> Entry:
    """What completes the weight to its master, and identifies that weight."""
    if not record.has_remainder():
        return {}
    checksum = make_handle(record.source(None), (), (), 0, torch.int64)
    return {remainder_key(record): field_handle(record, Field.remainder), CHECKSUM: checksum}


def pop_remainder(entry: Entry) -> Entry:
    return {key: entry.pop(key) for key in (*REMAINDER_KEYS, CHECKSUM) if key in entry}


def restore_remainder(saved: Entry, record: Record) -> None:
    remainder, checksum = saved.get(remainder_key(record)), saved.get(CHECKSUM)
    if is_field(remainder, record, Field.remainder):
        return
    dtype = FieldSource(record, Field.remainder).dtype
    # torch.optim casts what it loads, and does not keep a remainder up to date.
    usable = (
        record.dtype != torch.float32
        and getattr(remainder, "dtype", None) == dtype
        and getattr(checksum, "dtype", None) == torch.int64
    )
    record.retire(None)
    record.retire(Field.remainder)
    if usable and remainder is not None and checksum is not None:
        values = record.arrange(remainder, dtype, CPU)
        record.restore_remainder(values, int(checksum) + 2**63)
    else:
        record.clear(Field.remainder)
