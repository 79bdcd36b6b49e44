"""The runtime's collectives, on torch.distributed. include/tierflow/ranks.h has their contract."""

import atexit
import os
import weakref
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import torch
import torch.distributed as dist

from tierflow import _core, _torch
from tierflow._config.settings import Config, to_native
from tierflow._core import ConfigError

Buffer = tuple[int, int]

_TAGS = 1 << 30
_opened: Counter[str] = Counter()  # By the name of the group.
_live: "weakref.WeakSet[Transport]" = weakref.WeakSet()
_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, Any]" = weakref.WeakKeyDictionary()


def find_group(config: Config) -> "dist.ProcessGroup | None":
    """The ranks to shard over, if there are several. Under torchrun, joins them if need be."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not dist.is_available() or not (launched or dist.is_initialized()):
        return None
    uses_gpu = to_native(config).device.startswith("cuda")
    if uses_gpu and config.device in ("auto", "cuda") and torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if not dist.is_initialized():
        # Left to itself, NCCL's backend may take the GPU of LOCAL_RANK whatever `device` says.
        gpu = torch.device(to_native(config).device) if uses_gpu else None
        dist.init_process_group("nccl" if uses_gpu else "gloo", device_id=gpu)
    group = dist.group.WORLD if config.process_group is None else config.process_group
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(f"process_group={group!r} is not a group that this rank belongs to")
    return group if group.size() > 1 else None


def group_for_gpus(group: "dist.ProcessGroup") -> "dist.ProcessGroup":
    """All ranks call. The world has a twin. Making one of a smaller group would need all others.

    NCCL pairs a group's collectives by their order, and a rank does not wait for its own. So where
    ranks take different paths, one of the user's could pair with one of ours and mix their bytes.
    """
    if group is not dist.group.WORLD:
        return group
    if group not in _twins:
        _twins[group] = dist.new_group(timeout=_torch.timeout_of(group), group_desc="tierflow")
    return cast("dist.ProcessGroup", _twins[group])


def _check_fits_gpu(group: "dist.ProcessGroup", gpu: int) -> None:
    if "nccl" not in dist.get_backend_config(group):
        raise ConfigError('ranks on GPUs need a process group with the "nccl" backend')
    if (bound := group.bound_device_id) is not None and bound.index != gpu:
        raise ConfigError(
            f"this rank's process group is bound to {bound}, and the model is for cuda:{gpu}; "
            "leave device out, or pass that GPU as device_id to init_process_group"
        )


class Transport:
    """Bytes travel on connections of their own, which the user's collectives cannot mix with.

    Messages have theirs, so that they overtake the transfers. `gpu` is negative for host memory.
    """

    def __init__(self, group: "dist.ProcessGroup", gpu: int) -> None:
        if gpu >= 0:
            _check_fits_gpu(group, gpu)
            group = group_for_gpus(group)
        self.rank, self.size = group.rank(), group.size()
        self._group, self._gpu = group, gpu
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._works: dict[int, list[Any]] = {}
        _opened[group.group_name] += 1
        self._messages = self._connect("messages")
        self._transfers = None if gpu >= 0 else self._connect("transfers")
        _live.add(self)

    def share(self, mine: Buffer, everyone: Buffer) -> None:
        cells = self._cells(everyone, gpu=-1)
        cells[self.rank].copy_(_core.bytes_at(mine, -1))
        for work in self._swap(self._messages, 0, cells, [cells[self.rank]] * self.size):
            work.wait()

    def all_gather(self, ticket: int, buffer: Buffer, stream: int) -> None:
        cells = self._cells(buffer, self._gpu)
        if self._gpu < 0:
            own = [cells[self.rank]] * self.size
            self._works[ticket] = self._swap(self._transfers, ticket, cells, own)
            return
        whole = _core.bytes_at(buffer, self._gpu)
        with self._on(stream):
            work = dist.all_gather_into_tensor(whole, cells[self.rank], self._group, async_op=True)
        self._works[ticket] = [work]

    def all_to_all(self, ticket: int, to: Buffer, source: Buffer, used: int, stream: int) -> None:
        incoming, outgoing = (
            [
                cell[: 0 if rank == self.rank else used]
                for rank, cell in enumerate(self._cells(one, self._gpu))
            ]
            for one in (to, source)
        )
        if self._gpu < 0:
            self._works[ticket] = self._swap(self._transfers, ticket, incoming, outgoing)
            return
        with self._on(stream):
            self._works[ticket] = [dist.all_to_all(incoming, outgoing, self._group, async_op=True)]

    def finish(self, ticket: int, stream: int) -> None:
        with self._on(stream):
            for work in self._works.pop(ticket, ()):
                work.wait()

    def abandon(self) -> None:
        """After a failure nobody finishes the transfers, and gloo must let go of their buffers."""
        self._works.clear()

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Gives a real tensor rank 0's values. Blocks."""
        values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._messages.broadcast(values.view(-1).view(torch.uint8), 0).wait()
        if self.rank != 0 and not torch.equal(values, tensor.cpu()):
            tensor.detach().copy_(values)

    def _connect(self, purpose: str) -> Any:
        group: Any = self._group
        prefix = f"tierflow/{_opened[group.group_name]}/{purpose}"
        store = dist.PrefixStore(prefix, group.get_group_store())  # type: ignore[attr-defined]
        return dist.ProcessGroupGloo(store, self.rank, self.size, _torch.timeout_of(group))

    def _cells(self, buffer: Buffer, gpu: int) -> tuple[torch.Tensor, ...]:
        return _core.bytes_at(buffer, gpu).view(self.size, -1).unbind()

    def _swap(self, gloo: Any, ticket: int, incoming: Any, outgoing: Any) -> list[Any]:
        """Point to point, since gloo's collectives copy through buffers outside the budgets."""
        tag = ticket % _TAGS
        works = [gloo.recv([incoming[peer]], peer, tag) for peer in self._peers]
        return works + [gloo.send([outgoing[peer]], peer, tag) for peer in self._peers]

    def _on(self, stream: int) -> AbstractContextManager[Any]:
        if self._gpu < 0:
            return nullcontext()
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(self._gpu))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self._gpu))


@atexit.register
def _finish_all() -> None:
    """Their buffers are freed after Python has shut down."""
    for transport in _live:
        for ticket in list(transport._works):
            with suppress(RuntimeError):
                transport.finish(ticket, 0)
