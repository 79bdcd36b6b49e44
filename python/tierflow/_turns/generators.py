"""Gives each micro-batch its own state of the global random generators, whatever the order.

The first goes on from the caller's state, and the caller goes on from where the first ended. The
others are seeded from the caller's state and their number. A generator that none of them uses is
left as it was, so that a model without dropout has the plain loop's bits.
"""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]
    draw: Callable[[], object]


def _global_generators(device: torch.device) -> list[_Generator]:
    def of_torch(one: torch.Generator) -> _Generator:
        def draw() -> torch.Tensor:
            return torch.rand(1, generator=one, device=one.device)

        return _Generator(one.get_state, one.set_state, one.manual_seed, draw)

    found = [
        of_torch(torch.default_generator),
        _Generator(random.getstate, random.setstate, random.seed, random.random),
    ]
    if device.type == "cuda":
        found.append(of_torch(torch.cuda.default_generators[device.index or 0]))
    if numpy := sys.modules.get("numpy.random"):
        found.append(_Generator(numpy.get_state, numpy.set_state, numpy.seed, numpy.random))
    return found


def state_bytes(state: Any) -> bytes:
    if isinstance(state, torch.Tensor):
        return bytes(state.tolist())
    if isinstance(state, tuple) and isinstance(state[0], str):  # NumPy's, which has an array.
        return bytes(state[1].tobytes()) + repr(state[2:]).encode()
    return repr(state).encode()


class Generators:
    """For one call of `accumulate`. Used by whoever holds the baton."""

    def __init__(self, device: torch.device) -> None:
        self._generators = _global_generators(device)
        self._callers = self._states()
        self._digests = [hashlib.blake2b(state_bytes(one)).digest() for one in self._callers]
        self._after_first = self._callers
        self._seeded: dict[int, list[Any]] = {}
        self._paused: dict[int, list[Any]] = {}
        self._used_later: set[int] = set()

    def start(self, index: int) -> None:
        if index == 0:
            self._set(self._callers)
            return
        for generator, digest in zip(self._generators, self._digests, strict=True):
            seed = hashlib.blake2b(digest + index.to_bytes(8, "little"), digest_size=4).digest()
            generator.seed(int.from_bytes(seed, "little"))
        self._seeded[index] = self._states()

    def pause(self, index: int) -> None:
        self._paused[index] = self._states()

    def resume(self, index: int) -> None:
        self._set(self._paused.pop(index))

    def end(self, index: int) -> None:
        if index == 0:
            self._after_first = self._states()
        else:
            self._used_later |= _differing(self._seeded.pop(index), self._states())

    def close(self) -> None:
        self._set(self._after_first)
        # Otherwise the next step would give the later ones the same seeds again.
        for place in self._used_later - _differing(self._callers, self._after_first):
            self._generators[place].draw()

    def _states(self) -> list[Any]:
        return [generator.get() for generator in self._generators]

    def _set(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set(state)


def _differing(before: list[Any], after: list[Any]) -> set[int]:
    pairs = enumerate(zip(before, after, strict=True))
    return {place for place, (old, new) in pairs if state_bytes(old) != state_bytes(new)}
