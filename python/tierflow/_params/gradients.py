"""Takes a parameter's gradient over.

The first gradient arrives as a real tensor, which a hook sends to the record and replaces with a
handle. Autograd adds later ones to that handle. It guards its addition with a lock, but calls the
hook outside it, when another thread may be adding to the real tensor. So each thread says
beforehand that its gradient is arriving, and the last one to finish makes the exchange.

Inside a block's backward, small gradients wait as real tensors, and go over in one call when the
block ends. A real gradient is right to whoever looks at it meanwhile.
"""

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident

import torch

from tierflow import _core, _torch
from tierflow._core import Field, UsageError
from tierflow._params.parameters import member_of, record_of
from tierflow._runtime.record import Record
from tierflow._runtime.sources import FieldSource
from tierflow._tensor.handle import Handle, field_handle, give_gradients, is_field, source_of

_MOST_WAITING_ELEMENTS = 2 << 20


def watch_gradient(parameter: torch.Tensor) -> None:
    """For one that is offloaded, or excluded on several ranks."""
    forget_gradient(parameter)
    member, record = member_of(parameter), record_of(parameter)
    assert member is not None
    if record is not None:
        record.gradient_was_assigned = parameter.grad is not None
    # A frozen parameter refuses hooks, and needs them once it is unfrozen.
    requires_grad = parameter.requires_grad
    parameter.requires_grad_()
    if member.session.ranks.size == 1:
        assert record is not None
        parameter.register_hook(_Announce(record))
        parameter.register_post_accumulate_grad_hook(_take_gradient)
    else:
        # Ours comes first, so that the user's hooks see the mean.
        hooks = _torch.gradient_hooks(parameter)
        theirs = {key: hooks.pop(key) for key in list(hooks)}
        parameter.register_post_accumulate_grad_hook(_take_gradient_of_rank)
        hooks.update(theirs)
    parameter.requires_grad_(requires_grad)


def forget_gradient(parameter: torch.Tensor) -> None:
    for hooks in (_torch.tensor_hooks(parameter), _torch.gradient_hooks(parameter)):
        for key, hook in list(hooks.items()):
            if hook is _take_gradient or hook is _take_gradient_of_rank or type(hook) is _Announce:
                del hooks[key]


def claim(parameter: torch.Tensor, record: Record) -> None:
    """A record has one gradient and one optimizer state, so one parameter trains it."""
    trainer = record.trained_as() if record.trained_as else None
    if trainer is None:
        record.trained_as = weakref.ref(parameter)
    elif trainer is not parameter:
        raise UsageError(
            f"{record.name} is trained through two parameters over the same memory; tie them by "
            "assigning one Parameter object to both modules"
        )


def store_gradient(parameter: torch.Tensor, record: Record) -> None:
    """Makes the record's gradient equal to `parameter.grad`, which is not None."""
    gradient = parameter.grad
    assert gradient is not None
    if is_field(gradient, record, Field.gradient):
        source = source_of(gradient)
        if source.real is not None and source.in_memory() is not None:
            assert isinstance(source, FieldSource)
            source.push()
        return
    claim(parameter, record)
    _reserve_gradients(record)
    record.start_gradient()
    record.accumulate(gradient)
    record.gradient_was_seen = True


def _reserve_gradients(record: Record) -> None:
    if record.reserved < _core.GRADIENT_ONLY:
        session = record.session
        trained = [record_of(other) for other in session.parameters() if other.requires_grad]
        session.reserve((one, _core.GRADIENT_ONLY) for one in (record, *trained) if one)


def has_own_buffer(parameter: torch.Tensor, record: Record) -> bool:
    """Whether the user has put `grad` in memory that they can still reach in another way."""
    if not record.gradient_was_assigned or parameter.grad is None:
        return False
    if isinstance(parameter.grad, Handle):
        return source_of(parameter.grad).real is not None
    return _torch.gradient_has_other_names(parameter) or _torch.gradient_is_shared(parameter)


def take_averaged_gradient(parameter: torch.Tensor, record: Record) -> None:
    """For several ranks, in a backward pass that has cleared the record's old gradient."""
    if parameter.grad is None or is_field(parameter.grad, record, Field.gradient):
        return
    if parameter.grad.requires_grad:
        raise UsageError(
            f"the gradient of {record.name} has a graph, so it cannot be averaged over ranks; use "
            "torch.autograd.grad for create_graph=True"
        )
    if isinstance(parameter, Handle) and not has_own_buffer(parameter, record):
        claim(parameter, record)
        if record.gradient_was_seen:  # So a hook has cleared it since.
            record.start_gradient()
        record.send_gradient(parameter.grad)
        record.gradient_was_seen = True
        parameter.grad = field_handle(record, Field.gradient)


class Waiting:
    """The first gradients of a session's block, which autograd has made on one stream."""

    def __init__(self) -> None:
        self.parameters: dict[Record, torch.Tensor] = {}
        self._elements = 0
        self._stream = 0
        self._gpu_stream: torch.cuda.Stream | None = None

    def add(self, record: Record, parameter: torch.Tensor, elements: int) -> None:
        if (gpu := record.session.gpu) >= 0:
            if (stream := _torch.current_stream(gpu)) != self._stream:
                self.take()
            if not self.parameters:
                self._stream, self._gpu_stream = stream, torch.cuda.current_stream(gpu)
        self.parameters[record] = parameter
        self._elements += elements
        if self._elements > _MOST_WAITING_ELEMENTS:
            self.take()

    def take(self) -> None:
        if self.parameters:
            parameters, self.parameters, self._elements = self.parameters, {}, 0
            with self._on_their_stream():
                _exchange(parameters.items())

    def _on_their_stream(self) -> AbstractContextManager[object]:
        theirs = self._gpu_stream
        if theirs is None or self._stream == _torch.current_stream(theirs.device_index):
            return nullcontext()
        return torch.cuda.stream(theirs)


class _Announce:
    def __init__(self, record: Record) -> None:
        self._record = record

    def __call__(self, _gradient: torch.Tensor | None) -> None:
        record = self._record
        record.session.blocks.gradient_arrives(record)
        with record.session.gradient_lock:
            record.arriving.add(get_ident())


def _take_gradient(parameter: Handle) -> None:
    source = parameter._source
    record = source.record
    record.arriving.discard(get_ident())
    if type(parameter.grad) is not torch.Tensor:
        return
    blocks = record.session.blocks
    # A hook of the user's may step the parameter, or keep its gradient.
    if blocks.is_in_backward() and len(_torch.gradient_hooks(parameter)) == 1:
        blocks.gradients.add(record, parameter, source.elements)
    else:
        _exchange([(record, parameter)])


def _exchange(parameters: Iterable[tuple[Record, torch.Tensor]]) -> None:
    """Takes at least one."""
    for record, parameter in parameters:
        if (
            record.reserved < _core.GRADIENT_ONLY
            and not record.member.closed
            and getattr(parameter.grad, "layout", 0) == torch.strided
        ):
            _reserve_gradients(record)  # It may wait for a thread that is about to take the lock.
    session = record.session
    with session.gradient_lock, torch.no_grad():
        taken = [(record, one) for record, one in parameters if _claim_gradient(one, record)]
        if taken:
            session.start_gradients([(record, one.grad) for record, one in taken])
            give_gradients(taken)


def _claim_gradient(parameter: torch.Tensor, record: Record) -> bool:
    """False if it has to stay what it is: the user holds it, or it has a graph."""
    if record.arriving or type(parameter.grad) is not torch.Tensor or record.member.closed:
        return False
    if _torch.gradient_has_other_names(parameter) or has_own_buffer(parameter, record):
        return False
    gradient = parameter.grad
    # Other optimizers than the fused ones may need a sparse gradient as it is.
    if gradient.requires_grad or (gradient.is_sparse and not record.takes_dense_gradients):
        return False
    claim(parameter, record)
    return True


def _take_gradient_of_rank(parameter: torch.Tensor) -> None:
    member = member_of(parameter)
    assert member is not None
    member.session.blocks.end_recomputation()
    member.session.ranks.before_gradient(member.session)
    if (record := record_of(parameter)) is not None:
        take_averaged_gradient(parameter, record)
