"""The training loop: ordinary PyTorch on an offloaded model."""

import math
import sys
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from transformers import PreTrainedModel

import tierflow
from tierflow.cli import interrupt
from tierflow.cli.errors import CommandError
from tierflow.cli.optimizers import Optimizers
from tierflow.cli.progress import progress_bar
from tierflow.cli.train.checkpoints import Checkpoints, warn
from tierflow.cli.train.data.batches import Batch, Batches
from tierflow.cli.train.log import Log
from tierflow.cli.train.loss import Loss
from tierflow.cli.train.team import Team

PROBE_BATCHES = 4


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup: float = 0.1  # In steps, or below 1 as a share of them.
    shape: str = "linear"

    def factor(self, step: int) -> float:
        """Of the learning rate. No step gets zero."""
        rising = self.warmup if self.warmup >= 1 else round(self.warmup * self.steps, 6)
        rising = max(1, math.ceil(rising))
        if step < rising:
            return (step + 1) / rising
        left = (self.steps - step) / (self.steps - rising + 1)
        cosine = math.sin(left * math.pi / 2) ** 2
        return {"linear": left, "cosine": cosine, "constant": 1.0}[self.shape]


@dataclass(frozen=True)
class Recipe:
    batches: Batches
    held_out: Batches | None
    schedule: Schedule
    accumulate: int
    clip_norm: float
    save_every: int | None
    eval_every: int | None
    has_new_batches: bool  # Whether the checkpoint's run had others.

    @property
    def steps(self) -> int:
        return self.schedule.steps


@dataclass
class Progress:
    """With the model and the optimizer, all that a run needs to go on after a step."""

    loss_before: float
    steps: int = 0
    skipped_steps: int = 0  # Those whose fp16 gradients overflowed.
    scaler: dict[str, Any] = field(default_factory=dict)
    generators: list[dict[str, bytes]] = field(default_factory=list)  # One for each rank.


@dataclass(frozen=True)
class Outcome:
    progress: Progress
    loss_after: float
    timed_steps: int
    tokens: int
    seconds: float
    log: Log


@dataclass
class Run:
    model: PreTrainedModel
    optimizer: Optimizers
    loss: Loss
    recipe: Recipe
    checkpoints: Checkpoints | None

    def __post_init__(self) -> None:
        self._team = Team(self.model)
        self._states: dict[str, str] = {}  # Of the generators, at the start of this step.
        self._log = Log(None, 0)
        self._tokens = 0
        self._held_out_seconds = 0.0

    def train(self) -> Outcome:
        model, recipe = self.model, self.recipe
        # Losses of different batches differ by more than a short run gains.
        count = min(PROBE_BATCHES, recipe.steps * recipe.accumulate)
        probe = list(islice(recipe.batches.starting_at(0), count))
        progress = self._resumed() or Progress(self._first_loss(probe))
        if recipe.has_new_batches:
            progress.loss_before = self._first_loss(probe)
        self._team.on_first(partial(self._open_log, progress.steps))
        if progress.steps == 0:
            self._log_held_out(0)
        timed_steps = recipe.steps - progress.steps
        if self.checkpoints:
            interrupt.defer()

        start = time.perf_counter() - self._held_out_seconds
        try:
            self._run_steps(progress)
        except interrupt.Stop:
            self._save_and_wait(progress)
            raise
        finally:
            if self.checkpoints:
                self.checkpoints.settle(wait=True)
        tierflow.synchronize(model)
        seconds = time.perf_counter() - start - self._held_out_seconds

        loss_after = self._evaluate(probe)
        _check_finite("loss", loss_after, "after the last step", model)
        self._log_held_out(recipe.steps)
        return Outcome(progress, loss_after, timed_steps, self._tokens, seconds, self._log)

    def _open_log(self, steps_done: int) -> None:
        try:
            self._log = Log(self.checkpoints.folder if self.checkpoints else None, steps_done)
        except OSError as error:
            warn(error)

    def _resumed(self) -> Progress | None:
        saved = self.checkpoints and self.checkpoints.resume(self.model, self.optimizer)
        if not saved:
            return None
        progress = Progress(**saved)
        if progress.steps > self.recipe.steps:
            raise CommandError(f"the run is at step {progress.steps} already; raise --steps")
        states = dict(enumerate(progress.generators)).get(self._team.rank, {})
        for kind, module in _generators(self.model.device).items():
            if kind in states:
                module.set_rng_state(torch.tensor(list(states[kind]), dtype=torch.uint8))
        print(f"resuming after step {progress.steps:,}", flush=True)
        return progress

    def _run_steps(self, progress: Progress) -> None:
        model, recipe = self.model, self.recipe
        scaler = torch.amp.GradScaler(model.device.type, enabled=model.dtype == torch.float16)
        if progress.scaler:
            scaler.load_state_dict(progress.scaler)
        first = progress.steps
        batches = recipe.batches.starting_at(first * recipe.accumulate)
        team = self._team
        with progress_bar("training", recipe.steps, "step", initial=first) as bar:
            for step in range(first, recipe.steps):
                start = time.perf_counter()
                progress.scaler = scaler.state_dict()
                self._states = {
                    kind: module.get_rng_state().numpy().tobytes().hex()
                    for kind, module in _generators(model.device).items()
                }
                self._save_if_due(progress, is_new=step > first)
                # Nothing that a checkpoint holds changes before the optimizer's step. But several
                # ranks must stop at one place.
                if team.size > 1:
                    interrupt.stop_if(max(team.gather(interrupt.received())))
                with interrupt.abandonable() if team.size == 1 else nullcontext():
                    if step and recipe.eval_every and step % recipe.eval_every == 0:
                        self._log_held_out(step)
                        start = time.perf_counter()
                    loss, tokens = self._accumulate(
                        scaler, list(islice(batches, recipe.accumulate))
                    )
                _check_finite("loss", loss, f"at step {step + 1}", model)
                scale = scaler.get_scale()
                figures = self._update(step, scaler)
                progress.skipped_steps += scaler.get_scale() < scale
                progress.steps += 1
                self._tokens += tokens

                seconds = time.perf_counter() - start
                self._log.add(step=step + 1, loss=loss, **figures, tokens=tokens, seconds=seconds)
                rate = tokens / seconds
                bar.set_postfix_str(f"loss {loss:.4f}, {rate:,.0f} tokens/s", refresh=False)
                bar.update()
                if step in (first, recipe.steps - 1):
                    bar.refresh()

    def _accumulate(self, scaler: torch.amp.GradScaler, batches: list[Batch]) -> tuple[float, int]:
        """Returns the mean loss of all ranks' targets, and the number of their tokens."""
        model, team = self.model, self._team
        targets, tokens = team.sum(
            sum(batch.targets for batch in batches), sum(batch.tokens for batch in batches)
        )

        def loss_of(batch: Batch) -> torch.Tensor:
            # The ranks' gradients are averaged.
            return scaler.scale(self.loss(batch) * (batch.targets * team.size / targets))

        model.train()
        losses = tierflow.accumulate(model, batches, loss_of)
        (total,) = team.sum(sum(loss.item() for loss in losses) / scaler.get_scale())
        return total / team.size, int(tokens)

    def _update(self, step: int, scaler: torch.amp.GradScaler) -> dict[str, float]:
        """Returns figures for the log."""
        optimizer: Any = self.optimizer  # The scaler needs only its groups and its `step`.
        recipe = self.recipe
        figures = {"lr": optimizer.lr * recipe.schedule.factor(step)}
        scaler.unscale_(optimizer)
        if recipe.clip_norm:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip_norm).item()
            if not scaler.is_enabled():
                _check_finite("gradient norm", norm, f"at step {step + 1}", self.model)
            figures |= {"grad_norm": norm} if math.isfinite(norm) else {}
        # Not a scheduler: those warn when the scaler skips the first step.
        for group in optimizer.param_groups:
            group["lr"] = figures["lr"]
        scaler.step(optimizer)
        scaler.update()
        if self.checkpoints:
            self.checkpoints.settle(wait=False)
        optimizer.zero_grad()
        return figures

    def _first_loss(self, probe: list[Batch]) -> float:
        loss = self._evaluate(probe)
        if not math.isfinite(loss):
            is_fp16 = self.model.dtype == torch.float16
            cause = "try --dtype bf16" if is_fp16 else "check the model's weights"
            raise CommandError(f"the loss is {loss} before any training; {cause}")
        return loss

    def _log_held_out(self, step: int) -> None:
        if (held_out := self.recipe.held_out) is not None:
            start = time.perf_counter()
            loss = self._evaluate(islice(held_out.starting_at(0), len(held_out)))
            _check_finite("held-out loss", loss, f"after step {step}", self.model)
            self._log.add(step=step, eval_loss=loss)
            self._held_out_seconds += time.perf_counter() - start

    def _evaluate(self, batches: Iterable[Batch]) -> float:
        self.model.eval()
        total, targets = 0.0, 0
        with torch.no_grad():
            for batch in batches:
                total += self.loss(batch).item() * batch.targets
                targets += batch.targets
        total, count = self._team.sum(total, targets)
        return total / count

    def _save_if_due(self, progress: Progress, is_new: bool) -> None:
        every = self.recipe.save_every
        if self.checkpoints and is_new and every and progress.steps % every == 0:
            try:
                self._start_save(progress)
            except tierflow.CheckpointError as error:
                warn(error)

    def _start_save(self, progress: Progress) -> tierflow.Saving:
        assert self.checkpoints is not None
        progress.generators = [
            {kind: bytes.fromhex(state) for kind, state in states.items()}
            for states in self._team.gather(self._states)
        ]
        return self.checkpoints.start(progress.steps, self.model, self.optimizer, vars(progress))

    def _save_and_wait(self, progress: Progress) -> None:
        assert self.checkpoints is not None
        self.checkpoints.settle(wait=True)
        path = self.checkpoints.path(progress.steps)
        if not self._team.gather(path.exists())[0]:
            self._start_save(progress).wait()
        with suppress(OSError):
            print(f"tierflow: saved {path}; add --resume to go on", file=sys.stderr)


def _generators(device: torch.device) -> dict[str, Any]:
    return {"cpu": torch} | ({"cuda": torch.cuda} if device.type == "cuda" else {})


def _check_finite(name: str, value: float, when: str, model: PreTrainedModel) -> None:
    if not math.isfinite(value):
        remedy = "lower --lr" + (" or use --dtype bf16" if model.dtype == torch.float16 else "")
        raise CommandError(f"the {name} is {value} {when}, so the model was not saved; {remedy}")
