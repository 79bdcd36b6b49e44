"""Gives all ranks the buffers of rank 0, as DistributedDataParallel does.

That one sends them at the start of the next forward pass. Here one rank may run a forward pass
alone, so they go at the end of each backward pass outside `no_sync`, which all ranks reach.
"""

import weakref

import torch

from tierflow import _torch
from tierflow._params.foreign import is_quantised
from tierflow._runtime.session import Member, Session


def watch_buffers(member: Member, model: torch.nn.Module) -> None:
    """A quantised layer's buffers are its frozen weights, and are left out."""
    ignored = _torch.ignored_by_data_parallel(model)
    for prefix, module in model.named_modules():
        names = [
            name
            for name in _torch.own_buffers(module)
            if f"{prefix}.{name}".lstrip(".") not in ignored
        ]
        if names and not is_quantised(module):
            member.buffers[id(module)] = weakref.ref(module), names
            member.session.has_buffers = True


def agree_on_buffers(session: Session) -> None:
    """All ranks call."""
    if not session.has_buffers:
        return
    buffers = [
        _torch.own_buffers(module).get(name) if (module := reference()) is not None else None
        for member in session.members
        for reference, names in member.buffers.values()
        for name in names
    ]
    # One whose size differs among the ranks, such as a cache of positions, is each rank's own.
    everyone = session.ranks.gather([_form(one) for one in buffers])
    if len(set(map(len, everyone))) > 1:
        everyone = [[]]  # A model has been dropped, and not yet on all ranks.
    alike = [
        one
        for one, *forms in zip(buffers, *everyone, strict=False)
        if one is not None and forms[0] and len(set(forms)) == 1
    ]
    if not alike:
        return
    parts = [one.detach().contiguous().view(-1).view(torch.uint8) for one in alike]
    own = torch.cat([part.to(session.device) for part in parts]).cpu()
    first = own.clone()
    session.ranks.broadcast(first)
    sizes = [len(part) for part in parts]
    with torch.inference_mode():
        for one, old, new in zip(alike, own.split(sizes), first.split(sizes), strict=True):
            if not torch.equal(old, new):
                # Through `data`, since a graph that has saved the buffer may still be run.
                one.data.copy_(new.clone().view(one.dtype).view(one.shape))


def _form(buffer: torch.Tensor | None) -> str:
    if buffer is None or type(buffer) is not torch.Tensor or buffer.layout != torch.strided:
        return ""
    return "" if buffer.is_meta or buffer.numel() == 0 else f"{buffer.dtype}{tuple(buffer.shape)}"
