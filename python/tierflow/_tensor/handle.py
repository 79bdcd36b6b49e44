"""The tensor that stands for bytes which live in the tiers.

A handle has a tensor's true shape, strides, type and device, and no memory. It is a view of a
source: a flat array that is a field of a record, or a lazy copy of one. PyTorch hands every op on
a handle to `__torch_dispatch__`. A view only makes another handle. Any other op leases the weights
that it reads, runs on real tensors over the window, and gives the lease back; what it writes goes
back to the record. Autograd therefore saves handles and not bytes, and fetches a weight again in
backward. Since no op can get around this, any code that touches a weight is correct, whether or
not it runs inside a module.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np
import torch

from tierflow import _torch
from tierflow._core import Field, UsageError
from tierflow._runtime.sources import CPU, Source
from tierflow._tensor.pointers import values_in_this_call

if TYPE_CHECKING:
    from tierflow._runtime.record import Record

_NO_ADDRESS = (
    "an offloaded tensor has an address only inside its block, or from data_ptr() inside a forward "
    "call or an autograd function. For other code that takes raw pointers or storages, use "
    "tierflow.materialize(module); to keep a pointer or a view made in a block, pass exclude= to "
    "tierflow.offload"
)
# Up to this size, a weight that is asked for its address outside any call keeps it for good.
_SMALL_BYTES = 16 << 10
OWN_ATTRIBUTES = ("_source", _torch.PARAMETER_MARK)


STOCK_GRAD: Any = torch.Tensor.grad


def _set_gradient(handle: "Handle", gradient: torch.Tensor | None) -> None:
    STOCK_GRAD.__set__(handle, gradient)
    record = handle._source.record
    record.gradient_was_assigned = gradient is not None and type(gradient) is not Handle
    # `torch.autograd.grad` and a pass that fails announce gradients which never arrive.
    record.arriving.clear()


class Handle(torch.Tensor):
    """A view of a source, with the true shape, strides, type and device, and no storage."""

    _source: Source
    # The layers above set these: the rule for an op, and what assigning `data` does.
    route: ClassVar["staticmethod[[Any], Callable[..., Any]]"]
    assign: ClassVar["staticmethod[[Handle, torch.Tensor], None]"]

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    @_torch.untraced
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return Handle.route(op)(op, args, kwargs or {})

    grad = property(STOCK_GRAD.__get__, _set_gradient, STOCK_GRAD.__delete__)

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined,no-any-return]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        Handle.assign(self, values)

    def set_(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Parametrizations set a parameter to a tensor, which is assigning its data."""
        is_tensor = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        if not (is_tensor and isinstance(self, torch.nn.Parameter)):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def numpy(self, *, force: bool = False) -> "np.ndarray[Any, Any]":
        """A copy. It is read-only, because a write to it would not reach the tensor."""
        if not force and self.requires_grad and torch.is_grad_enabled():
            raise RuntimeError("numpy() needs a tensor without grad; use tensor.detach().numpy()")
        if self._source.in_memory() is not None:
            return self._in_memory().numpy(force=force)
        array = real_copy(self, CPU).numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return real_copy(self, CPU).tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._source.real is None and self._source.record.member.closed:
            return f"<released tensor of shape {tuple(self.shape)}>"
        return f"offloaded {real_copy(self, CPU)!r}"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        plain = memo[id(self)] = self._plain(self.device)
        vars(plain).update(copy.deepcopy(user_attributes(self), memo))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A state_dict larger than the GPU must be fit to be saved and loaded.
        plain = self._plain(self.device if isinstance(self, torch.nn.Parameter) else CPU)
        vars(plain).update(user_attributes(self))
        return plain.__reduce_ex__(protocol)

    def _plain(self, device: torch.device) -> torch.Tensor:
        values = real_copy(self, device)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def is_shared(self) -> bool:
        return False

    @_torch.untraced
    def _in_memory(self, whole: bool = False) -> torch.Tensor:
        source, record = self._source, self._source.record
        if source.field is None:
            source.make_writable()
        if (real := source.in_memory()) is not None:
            return view_of(self, real)
        if source.field is not Field.weight:
            self._refuse()
        if (lent := record.session.blocks.lent(record)) is not None:
            return view_of(self, lent)
        reach = (0, source.elements) if whole else extent(self)
        if (leased := values_in_this_call(record, *reach)) is not None:
            return view_of(self, *leased)
        if source.elements * source.dtype.itemsize > _SMALL_BYTES:
            self._refuse()
        record.detach_snapshots()
        record.materialized += 1
        with torch.inference_mode(False):
            source.real = source.read(0, source.elements, source.device)
        return view_of(self, source.real)

    def data_ptr(self) -> int:
        return self._in_memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # The compiler describes a weight together with its gradient, and needs only sizes for that.
        if self._source.field is Field.gradient and _torch.compilation() is not None:
            return _torch.own_storage(self)  # type: ignore[no-any-return]
        return self._in_memory(whole=True).untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._in_memory().__dlpack__(**options)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"{self._source.record.name}: {_NO_ADDRESS}")

    storage = share_memory_ = _refuse


def _watched_gradient(parameter: "Watched") -> Any:
    Watched.on_gradient(parameter)
    return STOCK_GRAD.__get__(parameter)


class Watched(Handle):
    """A parameter that tells when its `grad` is asked for."""

    on_gradient: ClassVar[Callable[[torch.Tensor], None]]

    grad = property(_watched_gradient, _set_gradient, STOCK_GRAD.__delete__)


# Those whose ops reach `__torch_dispatch__`, which a parameter that a block has made real is not.
PROXY_CLASSES: set[type] = {Handle, Watched}


def make_handle(
    source: Source, shape: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype
) -> Handle:
    handle: Handle = _torch.without_storage(
        Handle, shape, stride, offset, dtype, source.device, _NO_ADDRESS
    )
    handle._source = source
    return handle


def source_of(handle: Any) -> Source:
    source: Source = handle._source
    return source


def rebind(handle: torch.Tensor, source: Source) -> None:
    """Makes it the same view of another source."""
    if hasattr(_torch.own_storage(handle), "source"):
        # Views that a block has made lie in this storage, and must go on meaning the old source.
        fresh = make_handle(source, handle.shape, handle.stride(), 0, handle.dtype)
        _torch.stock_data.__set__(handle, fresh)
    vars(handle)["_source"] = source


def field_handle(record: "Record", field: Field) -> Handle:
    source = record.source(field)
    with torch.inference_mode(False):
        return make_handle(source, record.shape, record.stride, 0, source.dtype)


def give_gradients(parameters: Iterable[tuple["Record", torch.Tensor]]) -> None:
    """Makes each record's gradient the `grad` of its parameter."""
    with torch.inference_mode(False):
        for record, parameter in parameters:
            source = record.source(Field.gradient)
            STOCK_GRAD.__set__(
                parameter, make_handle(source, record.shape, record.stride, 0, source.dtype)
            )
            record.gradient_was_assigned, record.gradient_was_seen = False, True


def whole_field(tensor: object) -> Field | None:
    """The field that the tensor is all of, in the record's own shape."""
    if not isinstance(tensor, Handle):
        return None
    source = tensor._source
    if tensor.shape != source.record.shape or tensor.stride() != source.record.stride:
        return None
    return source.field if tensor.dtype == source.dtype else None


def is_field(tensor: object, record: "Record", field: Field) -> bool:
    return whole_field(tensor) is field and source_of(tensor) is record.live_source(field)


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a range of memory, each place once."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def extent(handle: Any, of: torch.dtype | None = None) -> tuple[int, int]:
    """The first and the end of the source's elements, of type `of`, that the handle can reach."""
    if handle.numel() == 0:
        return 0, 0
    first = handle.storage_offset()
    end = first + 1 + sum((n - 1) * s for n, s in zip(handle.shape, handle.stride(), strict=True))
    own, theirs = handle.dtype.itemsize, (of or handle._source.dtype).itemsize
    return int(first * own // theirs), int(-(-end * own // theirs))


def view_of(handle: Handle, flat: torch.Tensor, first: int = 0) -> torch.Tensor:
    """The handle's view of real values, which start at the source's element `first`."""
    if handle.numel() == 0:
        return flat.new_empty(handle.shape, dtype=handle.dtype)
    offset = handle.storage_offset()
    if handle.dtype == flat.dtype:
        return flat.as_strided(
            handle.shape, handle.stride(), flat.storage_offset() + offset - first
        )
    offset = offset * handle.dtype.itemsize - first * flat.dtype.itemsize
    data = flat.view(torch.uint8)[offset:]
    data = data[: len(data) - len(data) % handle.dtype.itemsize].view(handle.dtype)
    return data.as_strided(handle.shape, handle.stride())


def real_copy(handle: Handle, device: torch.device) -> torch.Tensor:
    source = handle._source
    if (real := source.in_memory()) is not None:
        return view_of(handle, real).to(device, copy=True)
    first, end = extent(handle)
    values = view_of(handle, source.read(first, end - first, device), first)
    return values if is_dense(values) else values.clone()
