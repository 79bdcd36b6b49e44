"""The functions that act on a whole model."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from tierflow import _patching
from tierflow._config.settings import Config
from tierflow._core import Field, UsageError
from tierflow._offload.members import all_members, join, members_of, only_session, settle
from tierflow._offload.originals import out_of_the_way
from tierflow._offload.ranks import attach, check_alike
from tierflow._params import blocks
from tierflow._params.adopt import adopt
from tierflow._params.candidates import excluded_in, find_candidates, in_order
from tierflow._params.formats import awaits_quantising, named_hidden_parts
from tierflow._params.gradients import forget_gradient
from tierflow._params.packed import find_packed, finish_packed
from tierflow._params.parameters import make_plain, member_of
from tierflow._runtime.session import Member
from tierflow._runtime.sources import CPU
from tierflow._stats import Stats
from tierflow._tensor.handle import Handle, source_of, view_of

Model = TypeVar("Model", bound=torch.nn.Module)


def offload(model: Model, *, config: Config | None = None, **settings: Any) -> Model:
    """Takes over the model's parameters in place, and moves its buffers to the device.

    `settings` are those of `Config`, and override `config`. A second call adopts the parameters
    that were added since, within the same budgets.
    """
    member = next(iter(members_of(model)), None)
    if member is not None:
        only_session(model)
    config = settle(config, settings, member)

    with torch.inference_mode(False), torch.no_grad(), _without_collections():
        # The names may have changed since the first call, as they do inside a wrapper.
        excluded = excluded_in([model], config, strict=member is None)
        blocks.check_patterns([model] if member is None else [], config)
        packed = find_packed(model, excluded)
        candidates = in_order(model, find_candidates(model, config, excluded) + packed)
        if member is None and not (candidates or any(map(awaits_quantising, model.parameters()))):
            raise UsageError("the model has no floating-point parameters to offload")
        origin = member.origin if member else candidates[0].values.device if candidates else CPU
        sharer = model if member else config.share
        with out_of_the_way(candidates, config, None if sharer is None else only_session(sharer)):
            member = member or join(config, origin)
            try:
                check_alike(member.session, model)
                adopt(member, candidates)
                finish_packed(member, model, excluded)
            except BaseException:
                if not members_of(model):
                    member.close()
                raise
        attach(member, model)
        blocks.attach(member, model)
        _patching.adapt(model)
        return model.to(member.session.device)


def synchronize(model: torch.nn.Module) -> None:
    """Waits for queued updates and saves, and raises the error of one that failed.

    With several ranks it also waits for them all, and serves those that still use the model.
    """
    for member in all_members(model):
        if (saving := member.session.saving) and not saving._reported:
            saving.wait()
        member.session.runtime.synchronize()
        member.session.show_notes()


def stats(model: torch.nn.Module) -> Stats:
    """Bytes held and moved per tier and field, and time stalled. Does not wait for updates.

    Models that share budgets have the same figures.
    """
    session = only_session(model)
    values = session.runtime.stats()
    for route, size_bytes in values.pop("moved_activation_bytes").items():
        values["moved_bytes"][route]["activation"] = size_bytes
    values["notes"] += session.notes.values()
    return Stats(**values)


def unwrap(model: Model) -> Model:
    """Makes the model plain again, on the device that it came from, and frees all else.

    Gradients stay. Optimizer state and the low bits of the fp32 masters do not.
    """
    members = all_members(model)
    with torch.inference_mode(False), torch.no_grad():
        for member in members:
            _unwrap(member, model)
        return model.to(members[0].origin)


def close(model: torch.nn.Module) -> None:
    """Frees everything, the weights included. Any later use of them raises."""
    for member in all_members(model):
        member.close()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Each tensor gets objects that last, and Python would walk all of them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _unwrap(member: Member, model: torch.nn.Module) -> None:
    member.session.runtime.synchronize()
    hidden = [one for _, one in named_hidden_parts(model)]
    everyone = {id(one): one for one in (*member.parameters(), *model.parameters(), *hidden)}
    parameters = [one for one in everyone.values() if member_of(one) is member]
    # All reads come first, so that running out of memory leaves the model offloaded.
    values = {
        source: source.read(0, source.elements, member.origin)
        if (flat := source.in_memory()) is None
        else flat.to(member.origin)
        for source in dict.fromkeys(source_of(one) for one in parameters if isinstance(one, Handle))
    }
    for source in values:
        source.record.detach_snapshots()
    for one in parameters:
        real = view_of(one, values[source_of(one)]) if isinstance(one, Handle) else one
        forget_gradient(one)
        make_plain(one, real.detach(), one.dtype)
    for source, flat in values.items():
        # A state_dict taken earlier goes on following the weights.
        if flat.device == source.device:
            source.real = flat
            source.detach()
            source.record.retire(Field.gradient)
    member.session.runtime.synchronize()  # Other ranks may still be reading.
    member.close()
