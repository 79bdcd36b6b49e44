"""A Lightning strategy that offloads. docs/trainers/lightning.md describes it."""

import dataclasses
import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import save
from tierflow._checkpoint.scratch import file_backed, read_along
from tierflow._checkpoint.stored import bare_optimizer
from tierflow._config.settings import Config
from tierflow._core import CheckpointError, ConfigError, UsageError
from tierflow._offload.building import init
from tierflow._offload.members import members_of, settle
from tierflow._offload.model import offload
from tierflow._offload.ranks import serve_others
from tierflow._optim.optimizers import take_over
from tierflow._params.foreign import packed_in

__all__ = ["Strategy"]

Path = str | os.PathLike[str]


class Strategy(DDPStrategy):
    """Offloads the module, over one device or several. It takes the settings of `offload`."""

    strategy_name = "tierflow"

    def __init__(self, *, config: Config | None = None, **settings: Any) -> None:
        super().__init__()
        self._config = settle(config, settings, None)
        self._has_settings = config is not None or bool(settings)
        self._state_dict: dict[str, Any] = {}  # As last given to Lightning for a checkpoint.
        self._loaded_path: Path = ""

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _configure_launcher(self) -> None:
        if self.world_size > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.world_size == 1:
            return
        if members_of(self._module) and not torch.distributed.is_initialized():
            raise UsageError(
                "the module was offloaded before Lightning started its ranks, so each would train "
                "alone; build it in configure_model, or start the script with torchrun"
            )
        super().setup_distributed()

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """What `configure_model` builds goes straight into the tiers."""
        with nullcontext() if members_of(self._module) else init(config=self._settled()):
            yield

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if self.world_size == 1:
            # It would put the batches in another order than that of a run without this strategy.
            trainer._accelerator_connector.use_distributed_sampler = False
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self._layer_sync.apply(self._module)
        self.model_to_device()
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        module, precision = self._module, self.precision_plugin
        # A conversion to 16 bits comes after, or it would round the masters away.
        if not isinstance(precision, HalfPrecision):
            precision.convert_module(module)
        is_settled = members_of(module) and not self._has_settings
        offload(module, config=None if is_settled else self._settled())
        if isinstance(precision, HalfPrecision):
            precision.convert_module(module)

    def _settled(self) -> Config:
        config, device = self._config, self.root_device
        if config.device == "auto" and config.share is None:
            config = dataclasses.replace(config, device=str(device))
        elif config.device != "auto" and not str(device).startswith(
            config.device.replace("sim", "cpu")
        ):
            raise ConfigError(
                f"device={config.device!r} differs from Lightning's {device}; leave it out, and "
                "choose with the Trainer's accelerator= and devices="
            )
        if isinstance(precision := self.precision_plugin, HalfPrecision):
            dtype = torch.bfloat16 if precision.precision == "bf16-true" else torch.float16
            if config.dtype not in (None, dtype):
                raise ConfigError(
                    f"dtype={config.dtype} differs from precision={precision.precision!r}; "
                    "leave it out"
                )
            config = dataclasses.replace(config, dtype=dtype)
        return config

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            take_over(optimizer)
        self.optimizers = self.optimizers  # Lightning's wrappers derive from their classes.

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with getattr(self._module, "no_sync", nullcontext)():
            yield

    def barrier(self, *args: Any, **options: Any) -> None:
        self._serve_others()
        super().barrier(*args, **options)

    def broadcast(self, *args: Any, **options: Any) -> Any:
        self._serve_others()
        return super().broadcast(*args, **options)

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **options: Any) -> Any:
        self._serve_others(group)
        return super().reduce(tensor, group, *args, **options)

    def all_gather(self, tensor: Any, group: Any = None, *args: Any, **options: Any) -> Any:
        self._serve_others(group)
        return super().all_gather(tensor, group, *args, **options)

    def _serve_others(self, group: Any = None) -> None:
        is_world = group in (None, torch.distributed.group.WORLD)
        if self.world_size > 1 and is_world and self.lightning_module is not None:
            serve_others([self.lightning_module])

    def teardown(self) -> None:
        """Unlike other strategies, leaves the module and the optimizers where they are."""
        assert self.accelerator is not None and self.cluster_environment is not None
        if self._layer_sync and self._module.trainer.state.fn == TrainerFn.FITTING:
            self._layer_sync.revert(self._module)
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state_dict = super().lightning_module_state_dict()
        self._state_dict = dict(state_dict)
        return state_dict

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """The first one streams, and is not in Lightning's part of a checkpoint."""
        is_first = bare_optimizer(optimizer) is self._streamed_optimizer()
        return {} if is_first else super().optimizer_state(optimizer)

    def _streamed_optimizer(self) -> torch.optim.Optimizer | None:
        first = next(iter(self.optimizers), None)
        is_stand_in = type(first).__name__ == "_MockOptimizer"
        return None if is_stand_in else first

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        path, given, self._state_dict = os.fspath(filepath), self._state_dict, {}
        if "://" in path or storage_options is not None:
            raise CheckpointError(
                f"cannot save to {path}: tierflow streams to a local or mounted folder, and takes "
                "no storage_options"
            )
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if "optimizer_states" not in checkpoint:
            self._save_weights(checkpoint, path)
            return
        # What a hook has changed is not the module's state, and has to be kept beside it.
        if _same_entries(checkpoint.get("state_dict", {}), given):
            checkpoint = {**checkpoint, "state_dict": None}
        rest = io.BytesIO()
        torch.save(checkpoint, rest)
        # A folder cannot take the place of an earlier run's file in one step.
        target = f"{path}.new" if self.broadcast(os.path.isfile(path)) else path
        module, extra = self._module, {"lightning": rest.getvalue()}
        save(target, module, self._streamed_optimizer(), extra=extra, frozen=not packed_in(module))
        if target != path and self.is_global_zero:
            os.remove(path)
            os.rename(target, path)

    def _save_weights(self, checkpoint: dict[str, Any], path: str) -> None:
        """An ordinary Lightning file. The stock way would make all of it in RAM, twice."""
        if not self.is_global_zero:
            read_along(checkpoint["state_dict"])
            return
        weights = file_backed(checkpoint["state_dict"], os.path.dirname(path) or ".")
        torch.save({**checkpoint, "state_dict": weights}, f"{path}.partial")
        os.replace(f"{path}.partial", path)

    def load_checkpoint(
        self, checkpoint_path: Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if os.path.isfile(checkpoint_path):
            return dict(torch.load(checkpoint_path, "cpu", weights_only=weights_only, mmap=True))
        if not os.path.isdir(checkpoint_path):
            return super().load_checkpoint(os.fspath(checkpoint_path), weights_only)
        self.model_to_device()
        extra = load(checkpoint_path, self._module)
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise CheckpointError(
                f"{checkpoint_path} has no state of a Lightning Trainer; its weights are loaded, "
                "so leave ckpt_path out"
            )
        checkpoint = torch.load(io.BytesIO(extra["lightning"]), "cpu", weights_only=weights_only)
        if checkpoint["state_dict"] is None:
            checkpoint["state_dict"] = self._module.state_dict(keep_vars=True)
        self._loaded_path = checkpoint_path
        return dict(checkpoint)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            if state:
                optimizer.load_state_dict(state)
            else:
                load(self._loaded_path, self._module, optimizer)


def _same_entries(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return one.keys() == other.keys() and all(one[key] is other[key] for key in one)
