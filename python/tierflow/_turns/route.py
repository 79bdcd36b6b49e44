"""Follows one micro-batch through the blocks, and finds its stops.

A stop is a place where it may wait for the others: before a block's forward, and before a block's
backward. The last block of the forward pass has no stop before its backward. So the head, the loss
and the head's backward are one turn, and only one micro-batch has logits at a time.

A block that the window cannot take twice is leased in parts. Those are stops only if it cannot take
it once, since a micro-batch holds more in the middle of a layer than between two.
"""

import functools
from collections.abc import Iterator, Mapping
from threading import get_ident
from typing import Any

import torch

from tierflow import _torch
from tierflow._params.blocks import Block
from tierflow._params.loans import Order

Tensor = torch.Tensor


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, torch.nn.Module | type):
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for item in value.values() if isinstance(value, Mapping) else value:
            if not isinstance(item, int | float | str):
                yield from tensors_in(item, depth - 1)


class Numbering:
    """The blocks in the order of a forward pass. One that is new follows the one before it."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __getitem__(self, block: Block) -> int:
        return self._numbers[id(block)]

    def meet(self, block: Block, after: Block | None) -> None:
        if id(block) in self._numbers:
            return
        number = 0 if after is None else self[after] + 1
        if number < len(self._numbers):
            self._numbers = {key: old + (old >= number) for key, old in self._numbers.items()}
        self._numbers[id(block)] = number


class Route(Order):
    """A lap is one pass through the model, of which a loss may take several."""

    def __init__(self, numbering: Numbering, stops_at_parts: bool = False) -> None:
        self._numbering, self._stops_at_parts = numbering, stops_at_parts
        self._open: list[Block] = []
        self._thread: int | None = None
        self._path: list[tuple[int, Block]] = []  # The forward stops, with their laps.
        self._here = -1
        self.in_backward = False

    def stop(self, inputs: Any) -> None:
        """`inputs` are the block's in forward, and None in backward."""
        raise NotImplementedError

    def pass_part(self, inputs: Any) -> None:
        """In forward, where it would stop if it did at parts."""

    def set_out(self) -> None:
        """The calling thread starts it from the beginning."""
        self._thread, self._path, self._here, self.in_backward = get_ident(), [], -1, False

    def arrive(self) -> None:
        self._thread, self._path, self._here, self._open = None, [], -1, []

    def is_running_here(self) -> bool:
        return self._thread == get_ident()

    @property
    def is_in_a_call(self) -> bool:
        return bool(self._open)

    @property
    def block(self) -> Block | None:
        return self._path[self._here][1] if self._path else None

    def position(self) -> tuple[int, ...]:
        """Grows along the way, and is the same for all that are at the same stop."""
        if not self._path:
            return ()
        lap, block = self._path[self._here]
        number = self._numbering[block]
        return (1, -lap, -number) if self.in_backward else (0, lap, number)

    def before_forward(self, block: Block, inputs: Any) -> None:
        if not self.is_running_here():
            return
        is_passed = not self._stops_at_parts and any(one.is_split for one in self._open)
        self._open.append(block)
        if block is self.block:
            return
        if is_passed:
            if _torch.current_pass() == -1:
                self.pass_part(inputs)
        elif self.in_backward:
            # A reentrant checkpoint gives no other notice than its recomputation.
            earlier = (i for i in range(self._here - 1, -1, -1) if self._path[i][1] is block)
            self._go_back(next(earlier, self._here))
        elif _torch.current_pass() == -1:
            lap, last = self._path[-1] if self._path else (0, None)
            self._numbering.meet(block, last)
            if last is not None and self._numbering[block] < self._numbering[last]:
                lap += 1
            self._path.append((lap, block))
            self._here += 1
            self.stop(inputs)

    def after_forward(self, block: Block, output: Any) -> None:
        if not self.is_running_here():
            return
        del self._open[-1:]
        # If there were stops inside it, the backward pass meets those.
        if block is self.block and _torch.current_pass() == -1:
            hook = functools.partial(self._go_back, self._here)
            for tensor in tensors_in(output, depth=2):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(hook)

    def before_backward(self, loss: Tensor) -> None:
        self.in_backward = True

    @_torch.untraced
    def _go_back(self, place: int, _gradients: object = None) -> None:
        if self.in_backward and place < self._here and self.is_running_here():
            self._here = place
            self.stop(None)
