"""The object that a DeepSpeed script trains through."""

import contextlib
import functools
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tierflow import _torch
from tierflow._checkpoint import files, stepwise
from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import save
from tierflow._checkpoint.stored import Stored
from tierflow._config.deepspeed_options import Options
from tierflow._config.settings import Config, Folder
from tierflow._core import GRADIENT_ONLY, CheckpointError, Field, UsageError
from tierflow._offload.members import only_session
from tierflow._params.gradients import claim
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._tensor.handle import Handle, field_handle
from tierflow.deepspeed import _folders
from tierflow.deepspeed._batches import Batches, Loader
from tierflow.deepspeed._guard import Guard, parameters_of
from tierflow.deepspeed._loss_scale import LossScale

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_STATE = "tierflow.deepspeed"


class Engine(torch.nn.Module):
    """Made by `initialize`. Any attribute that it lacks is looked up in `module`."""

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        lr_scheduler: Any,
        training_dataloader: Loader | None,
        settings: Config,
        options: Options,
        batches: Batches,
        loss_scale: LossScale,
    ) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader = training_dataloader
        self.config = options._tree
        self.device = only_session(module).device
        self.global_rank = dist.get_rank()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.world_size = dist.get_world_size()
        self.dp_world_size = dist.get_world_size(settings.process_group)
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0

        self._options = options
        self._group = settings.process_group
        self._batches = batches
        self._loss_scale = loss_scale
        self._dtypes = {parameter.dtype for parameter in module.parameters()}
        self._boundary: bool | None = None
        self._step_applied = False
        self._norm: float | None = None
        self._guard = Guard(
            scales=batches.accumulation_steps > 1 or self.fp16_enabled(),
            keeps=self.zero_optimization_stage() >= 2,
        )
        if optimizer is not None:
            self._guard.watch(optimizer)
        self._publish(overflow=False)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            module = super().__getattr__("module")
        if not hasattr(module, name):
            raise AttributeError(f"neither tierflow's engine nor its module has {name!r}")
        return getattr(module, name)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self.fp16_enabled() and self._options.values.get("fp16.auto_cast"):
            inputs = _torch.map_tensors(
                torch.Tensor, lambda one: one.half() if one.is_floating_point() else one, inputs
            )
        return self.module(*inputs, **keywords)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Returns the loss, divided by the accumulation steps unless `scale_wrt_gas` is false."""
        self._guard.check(self._need_optimizer())
        if scale_wrt_gas:
            loss = loss / self._batches.accumulation_steps
        with self._guard.engine_call(), self._deferring():
            (loss.float() * self._loss_scale.value).backward(retain_graph=retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """Call it after each micro-batch. After the last of a batch, it clips and updates."""
        optimizer = self._need_optimizer()
        self._guard.check(optimizer)
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(optimizer, lr_kwargs or {})
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Always sets them to None, as DeepSpeed does."""
        self.module.zero_grad()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Changes nothing: `backward` knows which micro-batches need not be averaged yet."""
        yield

    def _deferring(self) -> Any:
        """An update would average offloaded gradients by itself, but not excluded ones."""
        trained = parameters_of(self._need_optimizer())
        if self.is_gradient_accumulation_boundary() or not all(
            isinstance(one, Handle) for one in trained
        ):
            return contextlib.nullcontext()
        no_sync: Any = self.module.no_sync
        return no_sync()

    def _update(self, optimizer: torch.optim.Optimizer, lr_kwargs: Mapping[str, Any]) -> None:
        _zero_unused(parameters_of(optimizer))
        parameters = [one for one in parameters_of(optimizer) if one.grad is not None]
        if self._loss_scale.value != 1 and parameters:
            gradients: list[Any] = [one.grad for one in parameters]
            _torch.multiply_each(gradients, 1 / self._loss_scale.value)
        limit = self.gradient_clipping() or math.inf
        norm = torch.nn.utils.clip_grad_norm_(parameters, limit).item() if parameters else 0.0
        overflow = not math.isfinite(norm)
        if not overflow:
            with self._guard.engine_call():
                optimizer.step()
        self._clear_gradients()

        self._norm, self._step_applied = norm, not overflow
        self.global_steps += 1
        self.global_samples += self._batches.samples
        self.skipped_steps += overflow
        self._loss_scale.update(overflow)
        self._publish(overflow)
        if overflow and not self._loss_scale.is_dynamic:
            warnings.warn(
                f"tierflow: step {self.global_steps} is skipped, since its gradient norm is {norm}",
                stacklevel=3,
            )
        if self.lr_scheduler is not None and not overflow:
            self._step_scheduler(lr_kwargs)

    def _step_scheduler(self, lr_kwargs: Mapping[str, Any]) -> None:
        """Megatron's schedulers count samples, and DeepSpeed gives those the batch size."""
        step = self.lr_scheduler.step
        try:
            inspect.signature(step).bind(**lr_kwargs)
        except TypeError:
            step(self._batches.samples)
        else:
            step(**lr_kwargs)

    def _clear_gradients(self) -> None:
        self.module.zero_grad()
        if self.optimizer is not None:
            self.optimizer.zero_grad()  # It may train more than the module.
        self._guard.reset()

    def _need_optimizer(self) -> torch.optim.Optimizer:
        if self.optimizer is None:
            raise UsageError('pass optimizer= to initialize, or give its config an "optimizer"')
        return self.optimizer

    def _publish(self, overflow: bool) -> None:
        """Scripts read these from DeepSpeed's wrapper of the optimizer."""
        if self.optimizer is not None:
            scale = self._loss_scale.value
            vars(self.optimizer).update(overflow=overflow, cur_scale=scale, loss_scale=scale)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` updates."""
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._batches.accumulation_steps == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """That of the last update, before clipping."""
        return self._norm

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self._need_optimizer().param_groups]

    def train_batch_size(self) -> int:
        return self._batches.samples

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batches.micro_samples

    def gradient_accumulation_steps(self) -> int:
        return self._batches.accumulation_steps

    def gradient_clipping(self) -> float:
        return float(self._options.values.get("gradient_clipping", 1))

    def zero_optimization_stage(self) -> int:
        return int(self._options.values.get("zero_optimization.stage", 0))

    def fp16_enabled(self) -> bool:
        return torch.float16 in self._dtypes

    def bfloat16_enabled(self) -> bool:
        return torch.bfloat16 in self._dtypes

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes a tierflow checkpoint to `save_dir/tag`. Every rank must call it."""
        root = Path(save_dir).expanduser()
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        folder = _folders.folder_of(root, name)
        _folders.refuse_deepspeed_files(folder)
        if self._guard.has_gradients:
            warnings.warn(
                "tierflow: a checkpoint holds no gradients, so a run that resumes from this one "
                "lacks the micro-batches since the last update",
                stacklevel=2,
            )
        state = {
            **{counter: getattr(self, counter) for counter in _COUNTERS},
            "loss_scale": self._loss_scale.state_dict(),
            "lr_scheduler": self.lr_scheduler and self.lr_scheduler.state_dict(),
        }
        extra = {_STATE: state, **self._client_states(client_state)}
        save(folder, self.module, self.optimizer, extra=extra, frozen=not exclude_frozen_parameters)
        if save_latest:
            only_session(self.module).ranks.on_first(lambda: _folders.set_latest(root, name))
        return True

    def _client_states(self, own: Mapping[str, Any] | None) -> dict[str, Any]:
        """DeepSpeed keeps each rank's at stage 3, and otherwise the first rank's."""
        is_each = self.zero_optimization_stage() == 3 and self.dp_world_size > 1
        if not is_each:
            return {"client_state": dict(own or {})}
        only_session(self.module).ranks.gather(None)  # Serves the ranks that still use the model.
        states: list[Any] = [None] * self.dp_world_size
        on_cpu = _torch.map_tensors(torch.Tensor, torch.Tensor.cpu, dict(own or {}))
        dist.all_gather_object(states, on_cpu, group=self._group)
        return {"client_state": states[0], "further_client_states": states[1:]}

    def _own_client_state(self, extra: dict[str, Any]) -> dict[str, Any]:
        states = [extra["client_state"], *extra.get("further_client_states", ())]
        rank = dist.get_rank(self._group)
        if len(states) not in (1, self.dp_world_size) and any(states):
            warnings.warn(
                f"tierflow: the checkpoint has the client_state of {len(states)} ranks, not of "
                f"{self.dp_world_size}; each rank gets that of its number, or else the first",
                stacklevel=3,
            )
        return dict(states[rank if rank < len(states) else 0])

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., object] | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Returns the checkpoint's folder and `client_state`, or Nones if there is no `latest`."""
        root = Path(load_dir).expanduser()
        name = _folders.latest(root) if tag is None else str(tag)
        if name is None:
            warnings.warn(f"tierflow: nothing is loaded, as {root} has no `latest`", stacklevel=2)
            return None, None
        folder = _folders.folder_of(root, name)
        _folders.refuse_deepspeed_files(folder)
        with_optimizer = load_optimizer_states and not load_module_only
        optimizer = self.optimizer if with_optimizer else None
        if load_module_strict and custom_load_fn is None:
            extra = load(folder, self.module, optimizer)
        else:
            extra = self._load_leniently(Stored(folder), optimizer, custom_load_fn)
        self._clear_gradients()
        if not isinstance(extra, dict) or _STATE not in extra:
            if not load_module_only:
                warnings.warn(
                    f"tierflow: {folder} is not from an engine, so the step counts, the schedule "
                    "and the loss scale stay as they are",
                    stacklevel=2,
                )
            return str(folder), {}
        if not load_module_only:
            self._restore(extra[_STATE], load_lr_scheduler_states)
        return str(folder), self._own_client_state(extra)

    def _load_leniently(
        self,
        stored: Stored,
        optimizer: torch.optim.Optimizer | None,
        custom_load_fn: Callable[..., object] | None,
    ) -> Any:
        module, state = _torch.uncompiled(self.module), stepwise.model_state(stored)
        states = stepwise.optimizer_states(stored) if optimizer else []
        if optimizer and not states:
            raise CheckpointError(
                f"{stored.path} was saved without an optimizer; pass load_optimizer_states=False"
            )
        if custom_load_fn is None:
            stepwise.load_model(stored, module, state, strict=False, resumes=bool(states))
        else:
            custom_load_fn(src=state, dst=self.module)
        if optimizer:
            stepwise.load_optimizers(stored, module, [(optimizer, states[0])])
        return stored.extra()

    def _restore(self, state: dict[str, Any], with_schedule: bool) -> None:
        for counter in _COUNTERS:
            setattr(self, counter, state[counter])
        self.micro_steps = self.global_steps * self._batches.accumulation_steps
        self._loss_scale.load_state_dict(state["loss_scale"])
        self._publish(overflow=False)
        if with_schedule and self.lr_scheduler is not None:
            if state["lr_scheduler"] is None:
                warnings.warn(
                    "tierflow: the checkpoint has no schedule, so this one stays where it is",
                    stacklevel=3,
                )
            else:
                self.lr_scheduler.load_state_dict(state["lr_scheduler"])

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        state = self.module.state_dict()
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(name, None)
        return state

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the `state_dict`, which the first rank holds in RAM. Every rank must call it."""
        path = Path(save_dir).expanduser() / save_filename
        write = functools.partial(torch.save, self.module_state_dict(exclude_frozen_parameters))
        only_session(self.module).ranks.on_first(lambda: files.replace(path, write))
        return True


def _zero_unused(parameters: list[torch.Tensor]) -> None:
    """DeepSpeed updates those that a batch did not use too, so their momentum and decay go on."""
    if all(one.grad is None for one in parameters):
        return
    unused = {one: record_of(one) for one in parameters if one.requires_grad and one.grad is None}
    offloaded: dict[torch.Tensor, Record] = {
        one: record for one, record in unused.items() if record and isinstance(one, Handle)
    }
    for session in dict.fromkeys(record.session for record in offloaded.values()):
        session.reserve(
            (one, GRADIENT_ONLY) for one in offloaded.values() if one.session is session
        )
    for parameter in unused:
        if (record := offloaded.get(parameter)) is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
            continue
        claim(parameter, record)
        record.start_gradient()
        parameter.grad = field_handle(record, Field.gradient)
