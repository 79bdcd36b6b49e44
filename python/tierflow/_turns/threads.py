"""The threads in which micro-batches run, and what they take over from the caller's."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch

from tierflow import _torch

Result = TypeVar("Result")


class Threads:
    """They are kept from step to step, since cuDNN and others keep their plans for each thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workers: list[ThreadPoolExecutor] = []
        self._own_bytes: int | None = None

    def submit(self, place: int, work: Callable[[], Result]) -> "Future[Result]":
        while len(self._workers) <= place:
            self._workers.append(ThreadPoolExecutor(1, f"tierflow-turn-{len(self._workers)}"))
        return self._workers[place].submit(work)

    def end(self, wait: bool = True) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.shutdown(wait)

    def own_bytes(self) -> int:
        """What each takes of the GPU: cuBLAS gives every thread a workspace."""
        if self._own_bytes is None:
            on_gpu = self._device.type == "cuda"
            self._own_bytes = self.submit(0, self._multiply).result() if on_gpu else 0
        return self._own_bytes

    def _multiply(self) -> int:
        torch.cuda.set_device(self._device)
        square = torch.zeros(16, 16, device=self._device)
        before = torch.cuda.memory_allocated(self._device)
        torch.nn.functional.linear(square @ square, square, square[0])
        return max(torch.cuda.memory_allocated(self._device) - before, 0)


class Surroundings:
    """What PyTorch and Python keep for each thread, as the thread that makes this has it."""

    def __init__(self, device: torch.device) -> None:
        self._context = contextvars.copy_context()
        self._has_graph = torch.is_grad_enabled()
        self._threads = torch.get_num_threads()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
        ]
        self._caches_casts = torch.is_autocast_cache_enabled()
        self._saved_hooks = _torch.saved_hooks()
        self._modes = _torch.modes()

    def run(self, work: Callable[[], object]) -> None:
        self._context.copy().run(self._run, work)

    def _run(self, work: Callable[[], object]) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self._stream is not None:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._has_graph))
            for kind, dtype, enabled in self._autocast:
                torch.set_autocast_dtype(kind, dtype)
                if enabled:
                    stack.enter_context(torch.autocast(kind, cache_enabled=self._caches_casts))
            if self._saved_hooks is not None:
                _torch.push_saved_hooks(*self._saved_hooks)
                stack.callback(_torch.pop_saved_hooks)
            stack.enter_context(_torch.within_modes(self._modes))
            work()
