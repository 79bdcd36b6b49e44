"""Handles for parameters of another library's class, such as the `Params4bit` of bitsandbytes.

Libraries know such a parameter by its class, or by the name of that. So its handle has a class of
the same name, which derives from both.
"""

import copy
import functools
from typing import Any

import torch

from tierflow._tensor.handle import PROXY_CLASSES, Handle, real_copy


class _OfLibrary(Handle):
    plain_class: type[torch.Tensor]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """The library's own would make a new parameter over the same memory."""
        if "copy" in kwargs:  # The library's refuses that, and yet its backward pass asks for it.
            return self.detach().to(*args, **kwargs)
        like = torch.empty(0, dtype=self.dtype, device=self.device)
        if like.to(*args, **kwargs) is like:
            return self
        layers = {id(one): one for one in vars(self).values() if isinstance(one, torch.nn.Module)}
        return copy.deepcopy(self, layers).to(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return back_with_its_library(super().__deepcopy__(memo))

    def _plain(self, device: torch.device) -> torch.Tensor:
        return real_copy(self, device).as_subclass(self.plain_class)


def back_with_its_library(plain: torch.Tensor) -> torch.Tensor:
    """An 8-bit layer of bitsandbytes takes its payload from `CB`, which has to be a bare tensor."""
    if getattr(plain, "SCB", None) is not None and "CB" in vars(plain):
        vars(plain)["CB"] = plain.data
    return plain


@functools.cache
def handle_class(plain: type[torch.Tensor]) -> type[Handle]:
    if plain in (torch.Tensor, torch.nn.Parameter):
        return Handle
    attributes = {"plain_class": plain, "__module__": __name__}
    kind = type(plain.__name__, (_OfLibrary, plain), attributes)
    PROXY_CLASSES.add(kind)
    return kind


def plain_class(tensor: torch.Tensor) -> type[torch.Tensor]:
    """The class that it has when it is not a handle."""
    if isinstance(tensor, _OfLibrary):
        return tensor.plain_class
    if not isinstance(tensor, Handle):
        return type(tensor)
    return torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else torch.Tensor
