"""The ranks that torchrun has started, or this process alone."""

import torch

from tierflow._offload.members import only_session


class Team:
    """All ranks make each call."""

    def __init__(self, model: torch.nn.Module) -> None:
        ranks = only_session(model).ranks
        self.rank, self.size = ranks.rank, ranks.size
        self.gather, self.on_first = ranks.gather, ranks.on_first

    def sum(self, *values: float) -> list[float]:
        """Each of them over the ranks."""
        return [sum(column) for column in zip(*self.gather(values), strict=True)]
