"""`deepspeed.zero`: building a model that fits no rank, and looking at its weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from tierflow import _torch
from tierflow._config.deepspeed_options import Source
from tierflow._config.settings import Config
from tierflow._offload.building import init
from tierflow._offload.members import members_of
from tierflow._offload.model import offload
from tierflow._params.materialize import materialize
from tierflow._params.parameters import member_of
from tierflow.deepspeed._launch import init_distributed, refuse_split

__all__ = ["GatheredParameters", "Init", "register_external_parameter"]


class Init(ExitStack):
    """`tierflow.init`, with DeepSpeed's arguments. `settings` are those of `Config`.

    The budgets decide where weights live, so `remote_device` and `pin_memory` change nothing.
    """

    def __init__(
        self,
        module: torch.nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Source | None = None,
        config: Source | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._config: Config | None = None
        if not enabled:
            return
        refuse_split(mpu)
        init_distributed()
        given = {"dtype": dtype, "process_group": data_parallel_group}
        settings = {name: one for name, one in given.items() if one is not None} | settings
        source = config_dict_or_path if config is None else config
        self._config = (
            Config(**settings) if source is None else Config.from_deepspeed(source, **settings)
        )
        if module is not None:
            offload(module, config=self._config)

    def __enter__(self) -> "Init":
        if self._config is not None:
            self.enter_context(init(config=self._config))
        return self


@contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: torch.nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """All ranks enter. Inside, the weights are real tensors, which `modifier_rank` alone may write.

    Without `modifier_rank`, what all ranks write alike is kept.
    """
    listed = [params] if isinstance(params, torch.Tensor) else params
    ours = {id(one): one for one in listed if member_of(one)} if enabled else {}
    holder = torch.nn.Module()
    # Registering them would look to `Init` like another model.
    _torch.own_parameters(holder).update((str(key), one) for key, one in ours.items())
    sessions = list(dict.fromkeys(member.session for member in members_of(holder)))
    with materialize(holder):
        yield
        for session in sessions:
            session.ranks.gather(None)  # Serves a rank that has used other weights meanwhile.
        if modifier_rank is not None:
            for parameter in ours.values():
                _broadcast(parameter, modifier_rank)
    for session in sessions:
        session.ranks.gather(None)


def _broadcast(parameter: torch.Tensor, rank: int) -> None:
    member, values = member_of(parameter), parameter.detach()
    assert member is not None
    if member.session.ranks.size > 1:
        dense = values.contiguous()
        dist.broadcast(dense, group=member.config.process_group, group_src=rank)
        values.copy_(dense)


def register_external_parameter(module: torch.nn.Module, parameter: torch.Tensor) -> None:
    """Nothing is needed: any op fetches the weights that it uses."""
