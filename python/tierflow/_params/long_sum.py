"""Keeps a long sum of an excluded parameter's bf16 gradients in fp32, as the runtime does.

Autograd adds to the real gradient as always. From the ninth term on, the same addition is made to
an fp32 copy, whose rounded value then replaces autograd's.
"""

import weakref

import torch
from torch.utils.hooks import RemovableHandle

from tierflow import _core, _torch
from tierflow._params.parameters import EXCLUDED

Tensor = torch.Tensor


def keep_long_sums(parameter: Tensor) -> None:
    hooks = _torch.gradient_hooks(parameter).values()
    if parameter.dtype != torch.bfloat16 or any(type(hook) is _LongSum for hook in hooks):
        return
    # A frozen parameter refuses the hook, and needs it once it is unfrozen.
    requires_grad = parameter.requires_grad
    _LongSum(parameter.requires_grad_())
    parameter.requires_grad_(requires_grad)


class _LongSum:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter = weakref.ref(parameter)
        self._after = parameter.register_post_accumulate_grad_hook(self)
        self._before: RemovableHandle | None = None
        self._last: tuple[weakref.ref[Tensor], int] | None = None  # The gradient and its version.
        self._terms = 0
        self._sum: Tensor | None = None
        self._next: Tensor | None = None

    def __call__(self, parameter: Tensor) -> None:
        gradient, total, self._next = parameter.grad, self._next, None
        if parameter not in EXCLUDED:
            self._after.remove()
            gradient = None
        if gradient is None or not self._goes_on(gradient):
            self._terms, self._sum, total = 0, None, None
            if self._before is not None:
                self._before.remove()
                self._before = None
        if gradient is None or gradient.dtype != torch.bfloat16 or not _is_plain(gradient):
            return
        if total is not None:
            self._sum = total
            gradient.copy_(total)
        self._terms += 1
        self._last = weakref.ref(gradient), _torch.version(gradient)
        if self._terms == _core.PLAIN_TERMS:
            # Only now, so that it follows the user's hooks, and costs short sums nothing.
            self._before = parameter.register_hook(self._add)

    def _goes_on(self, gradient: Tensor) -> bool:
        """Whether nothing but autograd's addition has happened to it."""
        return self._last is not None and (
            self._last[0]() is gradient and _torch.version(gradient) == self._last[1] + 1
        )

    def _add(self, term: Tensor | None) -> None:
        parameter = self._parameter()
        old = None if parameter is None else parameter.grad
        if term is None or old is None or not (_is_plain(term) and _is_plain(old)):
            return
        wide = old.float()
        if self._sum is not None and self._sum.shape == old.shape:
            # A write through `data` leaves the version as it is.
            wide = torch.where(self._sum.to(old.dtype) == old, self._sum, wide)
        self._next = wide.add_(term)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.requires_grad
