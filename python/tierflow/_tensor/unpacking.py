"""Puts the weights that are unpacked on the CPU on huge pages.

bitsandbytes unpacks a whole weight for each product, and frees it again. glibc gives such memory
back to the system, so the next weight faults in page by page, which takes longer than unpacking
it. The tensor is still PyTorch's own, with the same values: only the size of its pages changes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tierflow import _core, _torch
from tierflow._runtime.sources import buffer

aten = torch.ops.aten

# What a smaller payload becomes covers too few huge pages to pay for watching its kernel.
_LEAST_PAYLOAD_BYTES = 1 << 20
_PLAIN = torch.Tensor, torch.nn.Parameter
_LIBRARY = "bitsandbytes"


def kernel_of(op: Any) -> Callable[..., Any]:
    """What to call in place of the op, on real tensors."""
    if op is aten._to_copy.default:
        return _unpack_bytes
    return functools.partial(_unpack, op) if op.namespace == _LIBRARY else op


def _unpack_bytes(values: torch.Tensor, **options: Any) -> Any:
    if values.itemsize == 1 and values.nbytes >= _LEAST_PAYLOAD_BYTES:
        return _convert(values, **options)
    return aten._to_copy.default(values, **options)


def _unpack(op: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor)]
    is_plain = all(type(one) in _PLAIN and one.is_cpu for one in tensors)
    if not is_plain or max(one.nbytes for one in tensors) < _LEAST_PAYLOAD_BYTES:
        return op(*args, **kwargs)
    result = _Watcher().watch(op, args, kwargs)
    node = _torch.current_node() if op.name().endswith("::dequantize_4bit") else None
    is_for_backward = node is not None and node.name() == "MatMul4BitBackward"
    return result.as_subclass(_ForBackward) if is_for_backward else result


def _convert(values: torch.Tensor, **options: Any) -> Any:
    if not values.is_cpu or options.keys() != {"dtype"}:
        return aten._to_copy.default(values, **options)
    return _on_huge_pages(torch.empty_like(values, **options)).copy_(values)


def _on_huge_pages(unwritten: torch.Tensor) -> torch.Tensor:
    if unwritten.is_cpu:
        _core.prefer_huge_pages(buffer(unwritten))
    return unwritten


class _Watcher(_torch.KernelWatcher):
    @_torch.untraced
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op.namespace == _LIBRARY or op is aten.to.dtype:  # The second is autocast's.
            return self.watch(op, args, kwargs)
        if op is aten._to_copy.default:
            return _convert(*args, **kwargs)
        result = op(*args, **kwargs)
        return _on_huge_pages(result) if op is aten.empty.memory_format else result


class _ForBackward(torch.Tensor):
    """The library converts it to the gradient's type outside any kernel. No user sees one."""

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) is torch.dtype and args[0] != self.dtype:
            return _convert(self, dtype=args[0])
        return super().to(*args, **kwargs)
