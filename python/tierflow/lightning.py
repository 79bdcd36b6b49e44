"""A Lightning strategy that offloads. docs/trainers.md describes it."""

import dataclasses
import functools
import os
import pathlib
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import HalfPrecision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from tierflow import _patching
from tierflow._checkpoint import files, lightning_folder, stepwise
from tierflow._checkpoint.scratch import file_backed, read_along
from tierflow._checkpoint.stored import is_checkpoint
from tierflow._config.settings import Config
from tierflow._core import CheckpointError, ConfigError, UsageError
from tierflow._offload.building import init
from tierflow._offload.members import members_of, only_session, settle
from tierflow._offload.model import offload
from tierflow._offload.ranks import serve_others
from tierflow._optim.conversion import take_over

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
        # The tuner asks about the strategy before any module is offloaded.
        _patching.hold()
        weakref.finalize(self, _patching.release)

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
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting and not self._has_plugin and not getattr(trainer, "fast_dev_run", False):
            for callback in trainer.checkpoint_callbacks:
                _check_destination(callback)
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

    @property
    def _has_plugin(self) -> bool:
        return type(self.checkpoint_io) is not TorchCheckpointIO

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Path, storage_options: Any = None
    ) -> None:
        path, given, self._state_dict = os.fspath(filepath), self._state_dict, {}
        if self._has_plugin:
            # It gets what it would get from a plain run. Its path may be a URL.
            folder = self._module.trainer.default_root_dir if "://" in path else _folder_of(path)
            if (
                plain := self._as_plain(checkpoint, "." if "://" in folder else folder)
            ) is not None:
                self.checkpoint_io.save_checkpoint(plain, filepath, storage_options)  # type: ignore[arg-type]
            return
        _refuse_remote(path, storage_options)
        if "optimizer_states" in checkpoint:
            with self._in_place_of_a_file(pathlib.Path(path)):
                lightning_folder.write(path, self._module, self.optimizers, checkpoint, given)
        elif (plain := self._as_plain(checkpoint, _folder_of(path))) is not None:
            # An ordinary Lightning file. The stock way would make all of it in RAM, twice.
            files.replace(pathlib.Path(path), functools.partial(torch.save, plain))

    def _as_plain(self, checkpoint: dict[str, Any], folder: str) -> dict[str, Any] | None:
        """On the rank that writes, the same with real tensors."""
        if self.is_global_zero:
            return file_backed(checkpoint, folder)
        read_along(checkpoint)
        return None

    @contextmanager
    def _in_place_of_a_file(self, path: pathlib.Path) -> Iterator[None]:
        """A file at the path waits beside it, until the folder that replaces it is whole."""
        aside = path.with_name(f"{path.name}.old")
        moves = self.is_global_zero and path.is_file()
        only_session(self._module).ranks.on_first(
            lambda: files.move(path, aside) if moves else None
        )
        try:
            yield
        except BaseException:
            if moves and not path.exists():
                files.move(aside, path)
            raise
        if moves:
            aside.unlink()

    def load_checkpoint(
        self, checkpoint_path: Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path = os.fspath(checkpoint_path)
        if os.path.isdir(path) and (is_checkpoint(path) or not self._has_plugin):
            return lightning_folder.read(path, weights_only)
        if os.path.isfile(path) and not self._has_plugin:
            return dict(torch.load(path, "cpu", weights_only=weights_only, mmap=True))
        return super().load_checkpoint(path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if (stored := lightning_folder.origin_of(checkpoint)) is None:
            super().load_model_state_dict(checkpoint, strict)
            return
        self.model_to_device()
        resumes = self._module.trainer.state.fn == TrainerFn.FITTING
        stepwise.load_model(stored, self._module, checkpoint["state_dict"], strict, resumes)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = list(zip(self.optimizers, checkpoint["optimizer_states"], strict=False))
        if (stored := lightning_folder.origin_of(checkpoint)) is not None:
            stepwise.load_optimizers(stored, self._module, states)
            return
        for optimizer, state in states:
            optimizer.load_state_dict(state)


def _folder_of(path: str) -> str:
    return os.path.dirname(path) or "."


def _refuse_remote(path: str, storage_options: Any = None) -> None:
    if "://" in path or storage_options is not None:
        raise CheckpointError(
            f"cannot save to {path}: tierflow streams to a local or mounted folder, and takes "
            "no storage_options; for anything else, give the Trainer a CheckpointIO plugin"
        )


def _check_destination(callback: object) -> None:
    if not isinstance(callback, ModelCheckpoint) or callback.dirpath is None:
        return
    if callback.save_top_k == 0 and not callback.save_last:
        return
    _refuse_remote(os.fspath(callback.dirpath))
    # Where it cannot link, Lightning copies, which fails for a folder.
    links = callback.save_last == "link" and not callback.save_weights_only
    files.check_mount(callback.dirpath, _make_link if links else None)


def _make_link(folder: pathlib.Path) -> None:
    (folder / "last.ckpt").symlink_to("best.ckpt")
