"""A batch's loss, without ever holding its logits.

The model's own forward pass runs, so whatever it does before the head stays. Only the head's
`forward` is replaced, by one that goes through the vocabulary in tiles and returns the loss. What
the model does to its logits after the head is taken from its configuration, and a trial on the
loaded model shows whether that gives the model's own loss. If not, that one is used.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tierflow.cli.plan.activations import tile_rows
from tierflow.cli.train.data.batches import IGNORED, Batch


@dataclass(frozen=True)
class Squash:
    """What turns the head's output into logits."""

    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def candidates(config: PreTrainedConfig) -> list["Squash"]:
        def first(*names: str) -> Any:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (first("logit_scale", "lm_head_multiplier") or 1) / (first("logits_scaling") or 1)
        cap = first("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
        return [Squash(scale, cap), Squash(1.0, cap)]  # Some apply the scale before the head.

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        values = values if self.scale == 1 else values * self.scale
        return torch.tanh(values / self.cap) * self.cap if self.cap else values

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        return (1 - (logits / self.cap).square_()).mul_(self.scale) if self.cap else self.scale


def _tiles(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, squash: Squash
) -> Iterator[tuple[slice, torch.Tensor]]:
    count = tile_rows(hidden.shape[1])
    for first in range(0, len(weight), count):
        rows = slice(first, min(first + count, len(weight)))
        part = None if bias is None else bias[rows]
        yield rows, squash(torch.nn.functional.linear(hidden, weight[rows], part).float())


def _within(targets: torch.Tensor, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's column in a tile, and whether it lies in that tile at all."""
    columns = (targets - rows.start).clamp(0, rows.stop - rows.start - 1)
    return columns[:, None], (columns + rows.start == targets)[:, None]


class _TiledLoss(torch.autograd.Function):
    """Tiles of the vocabulary, not of the tokens: each pass then reads the weight once, a part at
    a time, and each row of its gradient is one product, with no sum in 16 bits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        squash: Squash,
    ) -> torch.Tensor:
        log_total = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        chosen = torch.zeros_like(log_total)
        for rows, logits in _tiles(hidden, weight, bias, squash):
            columns, inside = _within(targets, rows)
            chosen = torch.where(inside, logits.gather(1, columns), chosen)
            log_total = torch.logaddexp(log_total, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, bias, targets, log_total)
        ctx.squash = squash
        return (log_total - chosen).mean()

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, log_total = ctx.saved_tensors
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = hidden.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        of_bias = hidden.new_empty(len(weight)) if ctx.needs_input_grad[2] else None
        for rows, logits in _tiles(hidden, weight, bias, ctx.squash):
            factor = ctx.squash.slope(logits) * (outer / len(hidden))
            columns, inside = _within(targets, rows)
            errors = logits.sub_(log_total).exp_().scatter_add_(1, columns, -inside.float())
            errors = errors.mul_(factor).to(hidden.dtype)
            of_hidden += errors @ weight[rows]
            if of_weight is not None:
                torch.mm(errors.T, hidden, out=of_weight[rows])
            if of_bias is not None:
                of_bias[rows] = errors.sum(0)
        return of_hidden.to(hidden.dtype), of_weight, of_bias, None, None


class Loss:
    """Calling it gives the mean over a batch's targets. Threads may call it side by side.

    All ranks make it together. It lasts until `close`.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._head = model.get_output_embeddings()
        config = model.config.get_text_config()
        routes = getattr(config, "output_router_logits", False)
        self._router_factor = getattr(config, "router_aux_loss_coef", 0.0) if routes else 0.0
        self._call = threading.local()
        self._undo = ExitStack()
        base = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        self._takes_positions = "position_ids" in inspect.signature(base.forward).parameters
        self._squash, self.separates_examples = self._try_model(config)
        if self._squash is not None:
            self._head.forward = self._head_forward
            self._undo.callback(delattr, self._head, "forward")
            self._undo.enter_context(self._head.register_forward_hook(self._keep_loss))

    @property
    def is_tiled(self) -> bool:
        return self._squash is not None

    def close(self) -> None:
        self._undo.close()

    def __call__(self, batch: Batch) -> torch.Tensor:
        inputs, labels = self._inputs(batch)
        device = self._model.device
        inputs = {name: value.to(device) for name, value in inputs.items()}
        if self._squash is None:
            output = self._model(**inputs, labels=labels.to(device), use_cache=False)
            return cast(torch.Tensor, output.loss)
        # Found on the CPU, so that the host does not wait for a GPU. No row starts with a label.
        places = (labels.flatten() != IGNORED).nonzero().flatten()
        self._call.wanted = (places - 1).to(device), labels.flatten()[places].to(device)
        output = self._model(**inputs, use_cache=False)
        loss = vars(self._call).pop("loss").reshape(())
        if self._router_factor:
            loss = loss + self._router_factor * output.aux_loss
        return cast(torch.Tensor, loss)

    def _inputs(self, batch: Batch) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        inputs, labels = {"input_ids": batch.ids}, batch.labels.clone()
        labels[:, 0] = IGNORED
        if is_packed := bool((batch.positions[:, 1:] == 0).any()):
            inputs["position_ids"] = batch.positions
        if self._router_factor and min(batch.lengths) < max(batch.lengths):
            # A router's loss would count the padding. A mask hides that, but ends the packing.
            real = torch.arange(max(batch.lengths)) < torch.tensor(batch.lengths)[:, None]
            if is_packed:
                return {name: one[real][None] for name, one in inputs.items()}, labels[real][None]
            inputs["attention_mask"] = real.long()
        return inputs, labels

    def _head_forward(self, hidden: torch.Tensor) -> torch.Tensor:
        places, targets = vars(self._call).pop("wanted")
        hidden = hidden.flatten(0, -2).index_select(0, places)
        head = self._head
        loss: torch.Tensor = _TiledLoss.apply(hidden, head.weight, head.bias, targets, self._squash)
        return loss.reshape(1, 1, 1).clone()

    def _keep_loss(self, _module: Any, _args: Any, output: torch.Tensor) -> torch.Tensor:
        self._call.loss = output
        return output.detach().clone()  # For the model to treat as logits.

    def _try_model(self, config: PreTrainedConfig) -> tuple[Squash | None, bool]:
        """Runs two packed examples of two tokens, with values of all sizes as the head's output."""
        model, seen = self._model, {}
        if not isinstance(self._head, torch.nn.Module):
            return None, False

        def cut(_module: Any, _args: Any, output: torch.Tensor) -> torch.Tensor:
            seen["embedded"] = output.detach().requires_grad_()
            return seen["embedded"].clone()

        def swap(_module: Any, args: Any, output: torch.Tensor) -> torch.Tensor:
            seen["hidden"] = args[0]
            # The largest comes first, and is each token's label.
            values = torch.linspace(64, -64, output.shape[-1], device=output.device)
            seen["values"] = values.to(output.dtype).expand_as(output)
            return seen["values"].clone()

        ids = torch.arange(4, 8, device=model.device)[None]
        positions = {"position_ids": ids % 2} if self._takes_positions else {}
        model.eval()
        with (
            model.get_input_embeddings().register_forward_hook(cut),
            self._head.register_forward_hook(swap),
        ):
            output = model(input_ids=ids, labels=ids * 0, use_cache=False, **positions)
        if "hidden" not in seen or seen["hidden"].shape[:-1] != ids.shape:
            return None, False

        # If the examples are kept apart, the first has no bearing at all on the second.
        separates = bool(positions) and "embedded" in seen
        if separates:
            second = seen["hidden"][0, 2:].float().sin().sum()
            (bearing,) = torch.autograd.grad(second, seen["embedded"])
            separates = bool(bearing[0, 2:].any() and not bearing[0, :2].any())

        if type(self._head) is not torch.nn.Linear or output.logits.shape != seen["values"].shape:
            return None, separates
        own = output.logits.detach().float()
        loss = torch.nn.functional.cross_entropy(own[0, :-1], ids[0, 1:] * 0)
        if self._router_factor:
            loss = loss + self._router_factor * (getattr(output, "aux_loss", None) or torch.nan)
        if not torch.allclose(loss, output.loss.float(), rtol=1e-5, atol=1e-5):
            return None, separates
        rounding = 4 * torch.finfo(seen["values"].dtype).eps
        for squash in Squash.candidates(config):
            if torch.allclose(squash(seen["values"].float()), own, rtol=rounding, atol=1e-4):
                return squash, separates
        return None, separates
