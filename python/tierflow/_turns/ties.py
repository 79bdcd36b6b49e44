"""Keeps a waiting micro-batch from holding a copy of a tied weight's gradient.

Autograd sums the gradients from all uses of a weight before it adds them to `grad`, so the head's
would wait for the embedding's through the whole backward pass. Here the same sum is made outside
autograd, where a part of it can be added to `grad` before the micro-batch waits.
"""

import functools
from collections import defaultdict
from typing import Any

import torch

Tensor = torch.Tensor


class Graph:
    """The leaves of a loss's graph, and the edges that lead to each."""

    def __init__(self, loss: Tensor) -> None:
        self.leaves: dict[int, Tensor] = {}  # By id, as are the edges.
        self.edges: dict[int, list[tuple[Any, int]]] = defaultdict(list)
        self._is_whole = True
        seen = {loss.grad_fn}
        pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
        while pending:
            node = pending.pop()
            # A reentrant checkpoint builds its part of the graph in backward.
            self._is_whole &= "Checkpoint" not in type(node).__name__
            for place, (target, _) in enumerate(node.next_functions):
                if type(target).__name__ == "AccumulateGrad":
                    self.leaves[id(target.variable)] = target.variable
                    self.edges[id(target.variable)].append((node, place))
                elif target is not None and target not in seen:
                    seen.add(target)
                    pending.append(target)

    def may_reach(self, parameter: Tensor) -> bool:
        return not self._is_whole or id(parameter) in self.leaves

    def tied(self) -> list[Tensor]:
        return [self.leaves[key] for key, edges in self.edges.items() if len(edges) > 1]


class PartialSums:
    def __init__(self, graph: Graph) -> None:
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        self._awaited: dict[int, int] = {}
        for parameter in graph.tied():
            self._awaited[id(parameter)] = len(graph.edges[id(parameter)])
            for node, place in graph.edges[id(parameter)]:
                node.register_hook(functools.partial(self._take, parameter, place))

    def add_to_gradients(self) -> None:
        while self._sums:
            _, (parameter, total) = self._sums.popitem()
            torch.autograd.backward(parameter, total)

    def _take(self, parameter: Tensor, place: int, results: tuple[Any, ...], _: object) -> Any:
        key, total = id(parameter), results[place]
        self._awaited[key] -= 1
        if total is None or self._awaited[key] < 0:
            return None
        if key in self._sums:
            total = _sum(self._sums.pop(key)[1], total)
        if self._awaited[key] > 0:
            self._sums[key], total = (parameter, total), None
        return (*results[:place], total, *results[place + 1 :])


def _sum(first: Tensor, second: Tensor) -> Tensor:
    """A sparse tensor can only be the second operand."""
    return second + first if first.is_sparse else first + second
