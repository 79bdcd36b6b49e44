"""bf16 matrix products for a CPU that has none, where PyTorch's own are up to 200 times slower."""

import functools

import torch

_scratch = [torch.empty(0) for _ in range(3)]  # Kept, so that a product touches no new page.


def _wide(index: int, like: torch.Tensor) -> torch.Tensor:
    if _scratch[index].numel() < like.numel():
        _scratch[index] = torch.empty(like.numel())
    flat = _scratch[index][: like.numel()]
    return flat.view(like.shape) if like.stride(1) == 1 else flat.view(like.shape[::-1]).T


def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    result = left.new_empty(left.shape[0], right.shape[1])
    if left.dtype != torch.bfloat16:
        return torch.mm(left, right, out=result)
    operands = _wide(0, left).copy_(left), _wide(1, right).copy_(right)
    return result.copy_(torch.mm(*operands, out=_wide(2, result)))


@functools.cache
def widen() -> torch.library.Library:
    """From now on this process multiplies in fp32, and rounds the result. One thread at a time."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", _mm, "CPU")
    return library
