"""Sets training up from a DeepSpeed configuration."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from tierflow._config.deepspeed_options import Options, Source
from tierflow._config.settings import Config
from tierflow._core import ConfigError, UsageError
from tierflow._offload.building import Builder
from tierflow._offload.members import members_of, only_session, settle
from tierflow._offload.model import offload
from tierflow.deepspeed import _optimizers, _schedules, comm
from tierflow.deepspeed._batches import Batches, Loader
from tierflow.deepspeed._engine import Engine
from tierflow.deepspeed._launch import init_distributed, refuse_split
from tierflow.deepspeed._loss_scale import LossScale

Optimizer = torch.optim.Optimizer


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize` finds in `args`."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="the configuration to train by")
    return parser


def initialize(
    args: Any = None,
    model: torch.nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: Source | Config | None = None,
    mesh_param: Any = None,
    config_params: Source | None = None,
    **settings: Any,
) -> tuple[Engine, Any, Loader | None, Any]:
    """Offloads the model, and returns the engine, the optimizer, the loader and the scheduler.

    The arguments are DeepSpeed's. `settings` are those of `Config.from_deepspeed`.
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError("initialize needs model=, a torch.nn.Module")
    _refuse_model_parallelism(model, mpu, mesh_param)
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    sources = [config, config_params, getattr(args, "deepspeed_config", None)]
    options, wanted = _settle(model, sources, settings)

    group = wanted.process_group
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    batches = Batches.of(options, ranks)
    is_fp16 = any((wanted.dtype or one.dtype) == torch.float16 for one in model.parameters())
    loss_scale = LossScale(options, is_fp16)
    loader = None
    if training_data is not None:
        drop_last = options.values.get("dataloader_drop_last", False)
        loader = Loader(training_data, collate_fn, batches, drop_last, rank, ranks)

    # As much as can be is checked before the model is touched.
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    is_configured = optimizer is None
    if optimizer is None:
        optimizer = _optimizers.from_options(options, parameters)
    elif callable(optimizer):
        offload(model, config=wanted)
        optimizer = optimizer(parameters)
    if optimizer is not None:
        _optimizers.check(optimizer)
        if lr_scheduler is None:
            lr_scheduler = _schedules.from_options(options, optimizer)
        elif callable(lr_scheduler):
            lr_scheduler = lr_scheduler(optimizer)
    offload(model, config=wanted)
    if optimizer is not None:
        _optimizers.take_over(optimizer, options if is_configured else None)

    if options.unneeded:
        note = f"{options.source} has keys that are not needed: {', '.join(options.unneeded)}"
        only_session(model).notes["deepspeed"] = note
    engine = Engine(model, optimizer, lr_scheduler, loader, wanted, options, batches, loss_scale)
    if hasattr(args, "local_rank"):
        args.local_rank = engine.local_rank
    if group in (None, dist.group.WORLD):
        comm._engines[engine] = None
    return engine, optimizer, loader, lr_scheduler


def _settle(
    model: torch.nn.Module, sources: list[Any], settings: dict[str, Any]
) -> tuple[Options, Config]:
    given = [source for source in sources if source is not None]
    if not given or any(other != given[0] for other in given):
        raise ConfigError("give the configuration once, as config= or as args.deepspeed_config")
    config = given[0]
    if not isinstance(config, Config):
        config = Config.from_deepspeed(config, **settings)
        settings.pop("auto", None)
    if (options := config.deepspeed) is None:
        raise ConfigError("config must be a file, a dict or the result of Config.from_deepspeed")
    member = next(iter(members_of(model)), None)
    if member is None:
        return options, settle(config, settings, None)

    # It came from `init` or `from_pretrained`. Its placement stays, which changes no result.
    options._set_up(())
    own = member.config
    dtypes = {one.dtype for one in model.parameters() if one.is_floating_point()}
    if own.dtype is None and config.dtype is not None and dtypes != {config.dtype}:
        # As under DeepSpeed, a model that was built without a type takes the engine's.
        grad_dtype = own.grad_dtype or config.grad_dtype
        member.config = dataclasses.replace(own, dtype=config.dtype, grad_dtype=grad_dtype)
        Builder(member).convert(model)
        dtypes = {config.dtype}
    differs = {
        "dtype": config.dtype not in (None, member.config.dtype) and dtypes != {config.dtype},
        "grad_dtype": config.grad_dtype not in (None, member.config.grad_dtype)
        and (member.config.grad_dtype or torch.bfloat16 in dtypes),
    }
    for name in filter(differs.get, differs):
        raise options._error(
            f"it asks for {name}={getattr(config, name)}, and the model is offloaded otherwise; "
            "pass config=Config.from_deepspeed(...) where it is built"
        )
    return options, settle(None, settings, member)


def _refuse_model_parallelism(model: torch.nn.Module, mpu: Any, mesh_param: Any) -> None:
    way_out = "tierflow splits only the data among ranks"
    if any(cls.__name__ == "PipelineModule" for cls in type(model).__mro__):
        raise UsageError(f"{way_out}; pass the layers of the PipelineModule as a plain module")
    for name, parameter in model.named_parameters():
        if getattr(parameter, "allreduce", True) is False:
            raise UsageError(f"{way_out}, and {name} is an expert of one rank; use plain experts")
    if mesh_param is not None:
        raise UsageError(f"{way_out}; leave out mesh_param")
    refuse_split(mpu)
