"""Addresses for weights that no block has leased, such as the head's in a fused loss.

Asking for one leases the weight until the enclosing `forward` or `backward` returns. The
lease is hung into that call's frame, and so ends with it.
"""

import sys
import threading
import weakref
from types import FrameType

import torch

from tierflow import _torch
from tierflow._core import CapacityError
from tierflow._runtime.lent import Lent
from tierflow._runtime.record import Record


class _Pointer:
    def __init__(self, frame: FrameType, record: Record, first: int, count: int) -> None:
        self.thread, self.frame = threading.get_ident(), id(frame)
        self.record, self.first, self.end = record, first, first + count
        self.lent = Lent(record.session, [(record, first, count)], trusted=False)
        if count == record.shape.numel() and record.session.blocks.is_mine():
            record.lent = self.lent.values[0]  # Ops then see what is written through the pointer.
        self.release = weakref.finalize(self, _close, record, self.lent)
        self.release.atexit = False

    def is_due(self) -> bool:
        frame = sys._current_frames().get(self.thread)
        while frame is not None and id(frame) != self.frame:
            frame = frame.f_back
        return frame is None


def _close(record: Record, lent: Lent) -> None:
    if record.lent is lent.values[0]:
        record.lent = None
    lent.close()


_live: "weakref.WeakSet[_Pointer]" = weakref.WeakSet()


def values_in_this_call(record: Record, first: int, end: int) -> tuple[torch.Tensor, int] | None:
    """Flat values that cover the range, and their first element. None outside any such call."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_call(frame):
        frame = frame.f_back
    if frame is None:
        return None
    taken: list[_Pointer] = frame.f_locals.setdefault("tierflow's leases", [])
    for one in taken:
        if one.record is record and one.first <= first and end <= one.end:
            return one.lent.values[0], one.first
    try:
        pointer = _Pointer(frame, record, first, end - first)
    except CapacityError:
        if not record.session.blocks.make_way():
            raise
        pointer = _Pointer(frame, record, first, end - first)
    taken.append(pointer)
    _live.add(pointer)
    return pointer.lent.values[0], first


def release_finished() -> None:
    """A traceback keeps its frames, and with them their leases."""
    if _live:
        for pointer in list(_live):
            if pointer.is_due():
                pointer.release()


def _is_call(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name == "backward":
        return isinstance(_torch.current_node(), torch.autograd.function.FunctionCtx)
    return name == "forward"
