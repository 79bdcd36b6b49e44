"""`transformers.Trainer` with offload. docs/trainers.md describes it."""

import dataclasses
import os
import pathlib
from typing import Any

import safetensors.torch
import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from tierflow._checkpoint.entries import entries_of, identity
from tierflow._checkpoint.files import check_mount
from tierflow._checkpoint.libraries import is_peft_model
from tierflow._checkpoint.load import load
from tierflow._checkpoint.save import Keeps, may_have_changed, save_chosen
from tierflow._checkpoint.stored import bare_optimizer
from tierflow._config.settings import Config
from tierflow._core import CheckpointError, ConfigError, UsageError
from tierflow._integrations.trainer_turns import keep_plain_order, run_step
from tierflow._offload.members import members_of
from tierflow._offload.model import offload
from tierflow._optim.conversion import take_over
from tierflow._optim.optimizers import Lion, Offloaded
from tierflow._torch import uncompiled

__all__ = ["Trainer"]

# With "optimizer" in this name, the stock Trainer fails on it, where it would resume without it.
_STATE = "tierflow-model-and-optimizer"


class Trainer(transformers.Trainer):
    """Offloads its model, trains it with tierflow's optimizer, and streams its checkpoints.

    `offload` has the settings for a model that is not offloaded yet. To give another trainer the
    same, list this class first: `class SFTTrainer(tierflow.hf.Trainer, trl.SFTTrainer)`.
    """

    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, offload: Config | None = None, **kwargs: Any) -> None:
        self._offload_config = offload
        self._step_batches: list[Any] = []
        self._step_losses: list[torch.Tensor] = []  # Of micro-batches that have run already.
        if isinstance(args[0] if args else kwargs.get("model"), str):
            for value in (*args, *kwargs.values()):
                _load_into_ram(value)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The first call in which a subclass has made its model, and before that is moved."""
        _refuse_other_parallelism(self.args)
        _load_into_ram(self.args)  # For a reference model, which comes later.
        if self.model is not None:
            self._offload(self.model)
        super().create_accelerator_and_postprocess()
        accelerator = self.accelerator

        def prepare_model(
            model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
        ) -> Any:
            if evaluation_mode and model is not self.model and not members_of(model):
                # A reference, a teacher or a reward model.
                dtype = members_of(self.model)[0].config.dtype
                offload(model.requires_grad_(False), share=self.model, dtype=dtype)
            stock = type(accelerator).prepare_model
            return stock(accelerator, model, device_placement, evaluation_mode)

        vars(accelerator)["prepare_model"] = prepare_model

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        samples = super().get_batch_samples(*args, **kwargs)
        self._step_batches, self._step_losses = list(samples[0]), []
        return samples

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The first call of a step runs all its micro-batches, and the others get their losses."""
        stock = super().training_step
        batches, self._step_batches = self._step_batches, []
        if len(batches) > 1 and inputs is batches[0] and self._may_run_ahead():
            losses = run_step(self, batches, lambda batch: stock(model, batch, *args, **kwargs))
            self._step_losses = losses[::-1]
        if self._step_losses:
            return self._step_losses.pop()
        return stock(model, inputs, *args, **kwargs)

    def _may_run_ahead(self) -> bool:
        """Not if code between two micro-batches could tell."""
        if getattr(self.training_step, "__func__", None) is not Trainer.training_step:
            return keep_plain_order(self, "training_step is overridden")
        for callback in self.callback_handler.callbacks:
            if type(callback).on_substep_end is not transformers.TrainerCallback.on_substep_end:
                return keep_plain_order(self, f"{type(callback).__name__} has on_substep_end")
        if getattr(self.args, "activation_offloading", False):
            return keep_plain_order(self, "activation_offloading is on")
        return True

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        # The last model would hold a budget of its own.
        self.model = self.model_wrapped = self.optimizer = self.lr_scheduler = None
        if handler := getattr(self, "callback_handler", None):
            handler.model = handler.optimizer = handler.lr_scheduler = None
        self.accelerator.free_memory()
        return self._offload(super().call_model_init(trial))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        kind, options = self.optimizer_cls_and_kwargs or (None, {})
        if isinstance(kind, type) and issubclass(kind, Offloaded):
            given: dict[str, Any] = {"lr": self.args.learning_rate}
            if issubclass(kind, torch.optim.Adam | Lion):
                given["betas"] = self.args.adam_beta1, self.args.adam_beta2
            if issubclass(kind, torch.optim.Adam):
                given["eps"] = self.args.adam_epsilon
            self.optimizer_cls_and_kwargs = kind, given | options
        return super().create_optimizer(*args, **kwargs)

    def _wrap_model(self, model: Any, training: bool = True, *args: Any, **kwargs: Any) -> Any:
        """The first call after the optimizer is made, by whichever subclass."""
        if training:
            if self.args.save_strategy != "no":
                check_mount(str(self.args.output_dir), _write_weights)
            offload(self.model)  # Adopts what was added since, such as an adapter.
            take_over(self.optimizer)
        return super()._wrap_model(model, training, *args, **kwargs)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """`offload` has done that."""

    def _offload(self, model: torch.nn.Module) -> torch.nn.Module:
        config = self._offload_config
        if not isinstance(config, Config | None):
            raise ConfigError(f"offload must be a tierflow.Config, not {type(config).__name__}")
        members = members_of(model)
        for one in filter(None, [config, *(member.config for member in members)]):
            _refuse_unapplied(one, self.args)
        if members:
            if config is not None and config.device == "auto":
                config = dataclasses.replace(config, device=members[0].config.device)
            return offload(model, config=config)
        if config is None or (config.device == "auto" and config.share is None):
            device = self.args.device
            return offload(model, config=config, device="cpu" if device.type == "cpu" else device)
        return offload(model, config=config)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer = bare_optimizer(self.optimizer)
        states = [(optimizer, optimizer.state_dict())]
        keeps = _stock_choice(uncompiled(self.model))
        save_chosen(os.path.join(output_dir, _STATE), self.model, states, None, keeps)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), os.path.join(output_dir, SCHEDULER_NAME))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if state := _state_in(resume_from_checkpoint):
            if not self.is_in_train:  # There, the weights come with the optimizer.
                load(state, self.model)
            return
        has_optimizer = os.path.isfile(os.path.join(resume_from_checkpoint, OPTIMIZER_NAME))
        if self.is_in_train and not has_optimizer:
            raise CheckpointError(
                f"cannot resume from {resume_from_checkpoint}: it has neither {_STATE} nor "
                f"{OPTIMIZER_NAME}. If DeepSpeed, FSDP or save_only_model wrote it, load its "
                "weights with from_pretrained and start a new run"
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not (state := _state_in(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        schedule = torch.load(os.path.join(checkpoint, SCHEDULER_NAME), weights_only=True)
        load(state, self.model, self.optimizer)
        self.lr_scheduler.load_state_dict(schedule)

    def _load_best_model(self) -> None:
        self.accelerator.wait_for_everyone()
        if state := _state_in(str(self.state.best_model_checkpoint)):
            load(state, self.model)
        else:
            super()._load_best_model()


def _load_into_ram(args: Any) -> None:
    """TRL would fill the GPU with a model that it loads, and give the rest Accelerate's hooks."""
    if isinstance(args, transformers.TrainingArguments) and hasattr(args, "model_init_kwargs"):
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}


def _write_weights(folder: pathlib.Path) -> None:
    safetensors.torch.save_file({"weight": torch.zeros(1, device="cpu")}, folder / "trial")


def _stock_choice(model: Any) -> Keeps:
    """All of a model or, as in the stock checkpoint, its adapters without the base.

    Beside an adapter's own weights, trained or not, PEFT saves embeddings that were resized.
    """
    if not (is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)):
        return lambda *_: True
    from peft import get_peft_model_state_dict

    state = entries_of(model)
    adapters = [get_peft_model_state_dict(model, state.copy(), name) for name in model.peft_config]
    chosen = {identity(one) for adapter in adapters for one in adapter.values()}
    return lambda _, tensor: identity(tensor) in chosen or may_have_changed(tensor)


def _state_in(checkpoint: str) -> str | None:
    path = os.path.join(checkpoint, _STATE)
    return path if os.path.isdir(path) else None


def _refuse_other_parallelism(args: transformers.TrainingArguments) -> None:
    if args.deepspeed or args.deepspeed_plugin:
        raise ConfigError(
            "tierflow.hf.Trainer takes DeepSpeed's place; remove deepspeed= from the "
            "TrainingArguments (and DeepSpeed from `accelerate config`), and pass "
            "offload=tierflow.Config.from_deepspeed(path) to the Trainer"
        )
    if args.fsdp:
        raise ConfigError(
            "tierflow.hf.Trainer takes FSDP's place; remove fsdp= from the TrainingArguments"
        )
    if args.n_gpu > 1:
        raise UsageError(
            f"this process sees {args.n_gpu} GPUs, and DataParallel cannot copy an offloaded "
            "model; start the script with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )


def _refuse_unapplied(config: Config, args: transformers.TrainingArguments) -> None:
    """With `deepspeed=`, the file decided these. Here the arguments do, so they must agree."""
    if config.deepspeed is None:
        return
    asked = dict(config.deepspeed.values)
    for key, value in asked.pop("optimizer.params", {}).items():
        asked[f"optimizer.params.{key}"] = list(value) if isinstance(value, tuple) else value
    if args.optim.startswith("adamw_torch") and asked.get("optimizer.type") in ("Adam", "AdamW"):
        del asked["optimizer.type"]
    batch_size, batches = args.per_device_train_batch_size, args.gradient_accumulation_steps
    applied = {
        "train_micro_batch_size_per_gpu": batch_size,
        "gradient_accumulation_steps": batches,
        "train_batch_size": batch_size * batches * args.world_size,
        "gradient_clipping": args.max_grad_norm,
        "optimizer.params.lr": args.learning_rate,
        "optimizer.params.betas": [args.adam_beta1, args.adam_beta2],
        "optimizer.params.eps": args.adam_epsilon,
        "optimizer.params.weight_decay": args.weight_decay,
    }
    if unapplied := [
        key
        for key, value in asked.items()
        if (key in applied or key.startswith(("optimizer.", "scheduler.type")))
        and value not in ("auto", applied.get(key))
    ]:
        raise ConfigError(
            f"{config.deepspeed.source}: the Trainer would not apply {', '.join(unapplied)}; say "
            "that in the TrainingArguments, and remove it from the file"
        )
    if config.dtype == torch.float16 and not args.fp16:
        raise ConfigError(
            f"{config.deepspeed.source}: fp16 needs a loss scale; pass fp16=True to the "
            "TrainingArguments"
        )
