"""What a model needs, beside its records, to be one model on several ranks."""

import itertools
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tierflow import _torch
from tierflow._core import UsageError
from tierflow._offload.members import members_of
from tierflow._params.buffers import watch_buffers
from tierflow._params.formats import is_wrapper, named_hidden_parts
from tierflow._params.parameters import record_of
from tierflow._runtime.session import Member, Session
from tierflow._tensor.handle import Handle

Module = torch.nn.Module

_sessions = WeakIdKeyDictionary()  # For each model with our hook, a reference to its session.


def check_alike(session: Session, model: Module) -> None:
    """All ranks call. Raises on all, unless their models match."""
    if session.ranks.size == 1:
        return
    own = [
        f"{name} of shape {tuple(one.shape)}"
        + ("" if one.is_contiguous() else " in another layout")
        + f" in {one.dtype}"
        + (", trained" if one.requires_grad else "")
        for name, one in itertools.chain(model.named_parameters(), model.named_buffers())
        if not torch.nn.parameter.is_lazy(one)
    ]
    first, *others = session.ranks.gather(own)
    for rank, other in enumerate(others, 1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise UsageError(
                    f"all ranks need the same model, but rank 0 has {ours}, and rank {rank} has "
                    f"{theirs}"
                )


def attach(member: Member, model: Module) -> None:
    """All ranks call, once the parameters are adopted."""
    session = member.session
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = _NoSync(weakref.ref(session))
        member.at_close(model, lambda one: vars(one).pop("no_sync", None))
    if session.ranks.size == 1:
        return
    named = model.named_parameters(), model.named_buffers(), named_hidden_parts(model)
    for name, tensor in itertools.chain(*named):
        if isinstance(tensor, Handle) or record_of(tensor) or tensor.numel() == 0:
            continue
        if tensor.requires_grad:
            raise UsageError(
                f"the gradient of {name} cannot be averaged over ranks, since it is not a plain "
                "16- or 32-bit parameter; convert or freeze it"
            )
        if tensor.layout == torch.strided and not (tensor.is_meta or is_wrapper(tensor)):
            session.ranks.broadcast(tensor)
    watch_buffers(member, model)
    if model not in _sessions:
        _sessions[model] = weakref.ref(session)
        hook = model.register_forward_hook(_end_forward)
        member.at_close(model, lambda _: hook.remove())
        member.at_close(model, _sessions.pop)


def serve_others(models: Iterable[Module]) -> None:
    """All ranks call, before a collective that is not ours.

    Inside that one, a rank could not send its shards to another that is still using the model.
    """
    members = (member for model in models for member in members_of(model))
    for session in dict.fromkeys(member.session for member in members if not member.closed):
        session.ranks.gather(None)


@_torch.untraced
def _end_forward(model: Module, *_: Any) -> None:
    if model in _sessions and (session := _sessions[model]()):
        session.runtime.end_forward()


class _NoSync:
    """`model.no_sync()`. A copy of the model is plain, so its copy does nothing."""

    def __init__(self, session: "weakref.ref[Session] | None" = None) -> None:
        self._session = session

    def __reduce__(self) -> tuple[Any, ...]:
        return _NoSync, ()

    def __call__(self) -> AbstractContextManager[None]:
        session = self._session() if self._session else None
        return session.ranks.without_reduction() if session else nullcontext()
