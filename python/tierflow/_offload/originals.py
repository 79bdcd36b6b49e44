"""Makes room on a GPU that is filled by the very model which is about to be offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tierflow._config.settings import Config
from tierflow._params.candidates import Candidate
from tierflow._params.parameters import member_of
from tierflow._runtime.gpu import free_bytes
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle


@contextmanager
def out_of_the_way(
    candidates: list[Candidate], config: Config, session: Session | None
) -> Iterator[None]:
    """Homes are allocated before the originals are freed, and a default budget is read before that.

    So as many originals as it takes wait in RAM. Those that were not adopted in the end go back.
    """
    moved: list[tuple[Candidate, torch.device]] = []
    try:
        staying = [
            one
            for one in reversed(candidates)
            if one.values.is_cuda and not isinstance(one.values, Handle)
        ]
        if staying and config.device not in ("cpu", "sim"):
            device = staying[0].values.device
            wanted_bytes = _wanted_bytes(staying, config, session, device)
            # PyTorch returns a block only once all the tensors in it are gone.
            while staying and (lacking_bytes := wanted_bytes - free_bytes(device)) > 0:
                while staying and lacking_bytes > 0:
                    candidate = staying.pop()
                    moved.append((candidate, candidate.values.device))
                    lacking_bytes -= candidate.values.nbytes
                    _move(candidate, torch.device("cpu"))
        yield
    finally:
        for candidate, origin in moved:
            if member_of(candidate.values) is None:
                _move(candidate, origin)


def _wanted_bytes(
    originals: list[Candidate], config: Config, session: Session | None, device: torch.device
) -> int:
    if session is not None:
        stats = session.runtime.stats()
        held = sum(stats["held_bytes"]["device"].values()) + stats["staging_bytes"]["device"]
        return int(stats["budget_bytes"]["device"] - held)
    if config.device_memory is not None:
        return config.device_memory
    return (free_bytes(device) + sum(one.values.nbytes for one in originals)) // 2


def _move(candidate: Candidate, device: torch.device) -> None:
    values = candidate.values.detach().to(device)
    for parameter in candidate.parameters:
        parameter.data = values
