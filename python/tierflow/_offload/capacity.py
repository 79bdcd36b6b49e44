"""Refuses a model that will not fit, while it is still on the meta device."""

from collections.abc import Callable

import torch

from tierflow._config.settings import Config
from tierflow._offload.members import join
from tierflow._params.candidates import Candidate, compute_types, excluded_in, is_offloadable
from tierflow._params.formats import is_packed
from tierflow._runtime.record import DTYPES
from tierflow._runtime.session import Member
from tierflow._runtime.sources import CPU


def expect(
    member: Member,
    skeleton: torch.nn.Module,
    moments: int | None = None,
    foresee: Callable[[Candidate], Candidate] = lambda one: one,
) -> None:
    """Raises the `CapacityError` that the model would, and takes the disk space that it needs.

    `foresee` gives what a parameter of the skeleton will have become by then.
    """
    # While it loads, transformers has not tied them yet.
    tied = getattr(skeleton, "all_tied_weights_keys", {})
    excluded = excluded_in([skeleton], member.config, strict=False)
    type_of = compute_types(skeleton, member.config, excluded)
    candidates = [
        foresee(
            Candidate.of_packed(name, parameter)
            if is_packed(parameter)
            else Candidate.of(name, parameter, member.config, type_of(parameter))
        )
        for name, parameter in skeleton.named_parameters(remove_duplicate=False)
        if name not in tied and (is_offloadable(parameter) or is_packed(parameter))
    ]
    member.session.make_room()
    specs = [
        one.spec(member.config) for one in candidates if one.packed or one.layout.dtype in DTYPES
    ]
    member.session.runtime.expect(specs, moments)


def check_room_to_train(skeleton: torch.nn.Module, config: Config, moments: int) -> None:
    """The same for training. Keeps nothing."""
    member = join(config, origin=CPU)
    try:
        expect(member, skeleton, moments)
    finally:
        member.close()
