"""Lets any optimizer's own code run, with each parameter standing for its fp32 master.

Nothing is known of such an optimizer: it may keep sums across parameters, go over them twice, or
hold them in tables of its own. So while it runs, each 16-bit parameter stays the same object but
has other contents: a handle of its master, whose `grad` is a lazy fp32 copy of the gradient. Every
op then fetches what it reads and writes back what it changes, which is right and slow.

State that the optimizer makes is real at first. An optimizer asks for each parameter's `grad` as it
comes to it, and that is when the state of the earlier ones moves into the tiers.

A closure, or another optimizer that this one calls, gets the parameters as they were.
"""

import functools
import operator
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import starmap
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import CapacityError
from tierflow._optim.slots import (
    Slots,
    fills_words,
    layout_for,
    layout_of,
    lazy,
    loose_in,
    tensors_in,
)
from tierflow._optim.steps import with_records
from tierflow._params.master import Master, master_handle
from tierflow._params.materialize import pull, push
from tierflow._runtime.record import Record
from tierflow._runtime.sources import Source
from tierflow._tensor.handle import OWN_ATTRIBUTES, STOCK_GRAD, Handle, Watched, source_of

Tensor = torch.Tensor

# Planning again is slow, so this much state may gather before it moves.
MOST_LOOSE_BYTES = 64 << 20

_here = threading.local()


def current() -> "Exposure | None":
    """The one that this thread is inside."""
    return getattr(_here, "exposure", None)


@contextmanager
def suspended() -> Iterator[None]:
    """Inside it, the parameters are what they are outside any exposure."""
    if (exposure := current()) is None:
        yield
        return
    exposure.hide()
    try:
        yield
    finally:
        exposure.show()


class Exposure:
    """`may_refuse` says whether state that does not fit raises, or stays real with a warning."""

    def __init__(self, optimizer: torch.optim.Optimizer, slots: Slots, may_refuse: bool) -> None:
        self.optimizer = optimizer
        self.parameters = with_records(optimizer.param_groups)
        self._slots = slots
        self._may_refuse = may_refuse
        self._records = {id(one): record for record, one in self.parameters.items()}
        self._undo = ExitStack()
        self._widened: dict[Record, Tensor] = {}  # The lazy gradients.
        self._scratch: dict[Record, Tensor] = {}  # Those of them that have moved to slots.
        self._last: Record | None = None
        self._loose_bytes: dict[Record, int] = {}
        self._total_bytes = 0

    def __enter__(self) -> "Exposure":
        self.show()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                # Gradients are about to go home, so those that are still real need no slot.
                self._scratch = {r: one for r, one in self._scratch.items() if not loose_in(one)}
                entries = {record: self._held_by(record) for record in self.parameters}
                self._absorb(entries)
                self._slots.keep_only(entries)
                del entries
        finally:
            self.hide()

    def show(self) -> None:
        with ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
            for session in dict.fromkeys(record.session for record in self.parameters):
                undo.enter_context(session.leases.alone())
            for record, parameter in self.parameters.items():
                if record.dtype != torch.float32 or record.gradient_dtype != torch.float32:
                    undo.enter_context(self._as_master(parameter, record))
                elif type(parameter) is Handle:
                    parameter.__class__ = Watched
                    undo.callback(setattr, parameter, "__class__", Handle)
            self._undo = undo.pop_all()
        _here.exposure, Watched.on_gradient = self, _visit

    def hide(self) -> None:
        _here.exposure = None
        self._scratch.clear()
        with torch.inference_mode(False), torch.no_grad():
            self._undo.close()

    @contextmanager
    def _as_master(self, parameter: Tensor, record: Record) -> Iterator[None]:
        push(parameter, record)
        gradient, kind = parameter.grad, type(parameter)
        attributes = {
            key: vars(parameter).pop(key) for key in OWN_ATTRIBUTES if key in vars(parameter)
        }
        other = master_handle(Master(record)).requires_grad_(parameter.requires_grad)
        if gradient is not None and gradient.is_sparse:
            STOCK_GRAD.__set__(other, gradient.to(torch.float32))
        elif gradient is not None:
            self._widened[record] = lazy(record, record.shape, lambda: gradient)
            STOCK_GRAD.__set__(other, self._widened[record])
        vars(parameter).update({"_source": vars(other).pop("_source"), _torch.PARAMETER_MARK: True})
        _torch.swap_bare(parameter, other)
        parameter.__class__ = Watched
        try:
            yield
        finally:
            left, version = STOCK_GRAD.__get__(parameter), _torch.version(parameter)
            STOCK_GRAD.__set__(parameter, None)
            _torch.swap_bare(parameter, other)
            parameter.__class__ = kind
            for key in OWN_ATTRIBUTES:
                vars(parameter).pop(key, None)
            vars(parameter).update(attributes)
            pull(parameter, record)
            if version > 0:
                torch.autograd.graph.increment_version(parameter)
            written = left if self._was_written(record, left) else None
            if left is None:
                parameter.grad = None
            old = _source_or_none(self._widened.pop(record, None))
            del left
            _put_gradient_back(parameter, record, written, old)

    def _was_written(self, record: Record, gradient: Tensor | None) -> bool:
        if gradient is None or gradient.is_sparse:
            return False
        if gradient is not self._widened.get(record):
            return True
        return source_of(gradient).real is not None or source_of(gradient).field is not None

    def _entry(self, record: Record) -> Any:
        return self.optimizer.state.get(self.parameters[record])

    def _held_by(self, record: Record) -> list[Any]:
        return [self._entry(record), self._scratch.get(record)]

    def visit(self, parameter: Tensor) -> None:
        """The optimizer has come to this parameter, and is probably done with the last."""
        record, last = self._records.get(id(parameter)), self._last
        if record is last:
            return
        self._last = record
        if last is None:
            return
        if self._was_written(last, gradient := self._widened.get(last)):
            assert gradient is not None
            self._scratch[last] = gradient
        size_bytes = sum(one.numel() * one.dtype.itemsize for one in loose_in(self._held_by(last)))
        self._total_bytes += size_bytes - self._loose_bytes.get(last, 0)
        if size_bytes > 0 or last in self._loose_bytes:
            self._loose_bytes[last] = size_bytes
        if self._total_bytes > MOST_LOOSE_BYTES:
            visited, self._loose_bytes, self._total_bytes = self._loose_bytes, {}, 0
            self._absorb({one: self._held_by(one) for one in visited}, foresee=True)

    def _absorb(self, entries: dict[Record, Any], foresee: bool = False) -> None:
        try:
            with torch.inference_mode(False), torch.no_grad():
                if foresee and self._may_refuse:
                    self._foresee(entries)
                self._slots.absorb(entries)
        except CapacityError as refusal:
            if self._may_refuse:
                raise
            next(iter(entries)).session.note_once(
                "state",
                f"the state of {type(self.optimizer).__name__} has grown, and the rest of it stays "
                f"outside the budgets ({refusal})",
            )

    def _foresee(self, entries: dict[Record, Any]) -> None:
        """Makes room for the later parameters too, so that a refusal names a budget for them all.

        They are taken to get the tensors that all of these have.
        """

        def kinds(record: Record, entry: Any) -> Counter[tuple[torch.Size | None, torch.dtype]]:
            loose = loose_in(entry)
            return Counter((None if t.shape == record.shape else t.shape, t.dtype) for t in loose)

        common = functools.reduce(operator.and_, starmap(kinds, entries.items()))
        wanted = {record: list(map(layout_of, loose_in(one))) for record, one in entries.items()}
        for record, parameter in self.parameters.items():
            held = (self._slots.slot_of(one, record) for one in tensors_in(self._entry(record)))
            if not (record in entries or STOCK_GRAD.__get__(parameter) is None or any(held)):
                layouts = (
                    layout_for(record, record.shape if shape is None else shape, dtype)
                    for shape, dtype in common.elements()
                )
                wanted[record] = list(filter(fills_words, layouts))
        self._slots.take(wanted, entries)


def _visit(parameter: Tensor) -> None:
    if (exposure := current()) is not None:
        exposure.visit(parameter)


def _source_or_none(tensor: Tensor | None) -> "weakref.ref[Source] | None":
    return None if tensor is None else weakref.ref(source_of(tensor))


def _put_gradient_back(
    parameter: Tensor,
    record: Record,
    written: Tensor | None,
    lazy_copy: "weakref.ref[Source] | None",
) -> None:
    # Whoever has kept the lazy copy must not see later gradients in it.
    if lazy_copy is not None and (source := lazy_copy()) is not None and source.field is None:
        source.detach()
    if written is None:
        return
    if parameter.grad is None:
        parameter.grad = written.to(record.gradient_dtype, copy=True)
    else:
        parameter.grad.copy_(written)
