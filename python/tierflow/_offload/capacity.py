"""Refuses a model that will not fit, while it is still on the meta device."""

import torch

from tierflow._config.settings import Config
from tierflow._offload.members import join
from tierflow._params.candidates import Candidate, compute_types, excluded_in, is_offloadable
from tierflow._runtime.record import DTYPES
from tierflow._runtime.session import Member
from tierflow._runtime.sources import CPU


def expect(member: Member, skeleton: torch.nn.Module, moments: int | None = None) -> None:
    """Raises the `CapacityError` that the model would, and takes the disk space that it needs."""
    # While it loads, transformers has not tied them yet.
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    excluded = excluded_in([skeleton], member.config, strict=False)
    type_of = compute_types(skeleton, member.config, excluded)
    candidates = [
        Candidate.of(name, parameter, member.config, type_of(parameter))
        for name, parameter in skeleton.named_parameters(remove_duplicate=False)
        if name not in tied and is_offloadable(parameter)
    ]
    member.session.make_room()
    specs = [one.spec(member.config) for one in candidates if one.layout.dtype in DTYPES]
    member.session.runtime.expect(specs, moments)


def check_room_to_train(skeleton: torch.nn.Module, config: Config, moments: int) -> None:
    """The same for training. Keeps nothing."""
    member = join(config, origin=CPU)
    try:
        expect(member, skeleton, moments)
    finally:
        member.close()
