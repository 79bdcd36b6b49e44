"""Turns the optimizers that trainers are given into ours, where ours do the same."""

from typing import Any, NamedTuple

import torch

from tierflow import _torch
from tierflow._optim.interception import intercept
from tierflow._optim.lion import PlainLion
from tierflow._optim.manager import attach, manager_of
from tierflow._optim.optimizers import SGD, Adam, AdamW, Lion, Offloaded
from tierflow._optim.steps import parameters_of
from tierflow._params.parameters import member_of

Optimizer = torch.optim.Optimizer


class StandIn(NamedTuple):
    kind: type[Offloaded]
    moment_dtype: str | None = None


_STOCK: dict[type, StandIn] = {
    torch.optim.AdamW: StandIn(AdamW),
    torch.optim.Adam: StandIn(Adam),
    torch.optim.SGD: StandIn(SGD),
    PlainLion: StandIn(Lion),
}
# The names of `TrainingArguments.optim`. Paging moves state to RAM, which the tiers do already.
NAMES = {
    **dict.fromkeys(
        ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"),
        StandIn(AdamW, "int8"),
    ),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), StandIn(Lion, "int8")),
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), StandIn(Lion)),
    "paged_adamw_32bit": StandIn(AdamW),
}
# By package and class, so that none of them is imported.
_CLASSES = {
    ("torchao", "AdamW8bit"): StandIn(AdamW, "int8"),
    ("torchao", "Adam8bit"): StandIn(Adam, "int8"),
    ("lion_pytorch", "Lion"): StandIn(Lion),
    ("deepspeed", "FusedLion"): StandIn(Lion),
    ("deepspeed", "DeepSpeedCPULion"): StandIn(Lion),
}


def take_over(optimizer: Optimizer, name: str | None = None) -> None:
    """Converts it in place, so that its schedulers and hooks stay with it.

    Any that ours cannot stand in for, a subclass included, keeps its class. `name` is the one of
    `NAMES` that it was made for.
    """
    parameters = parameters_of(optimizer.param_groups)
    ours = NAMES[name] if name else _ours_for(optimizer)
    if ours is None or manager_of(optimizer) is None:
        return
    if any(member_of(one) is None and one.requires_grad and one.numel() for one in parameters):
        return
    stock, attributes = type(optimizer), dict(vars(optimizer))
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    intercept(stock)  # A scheduler goes on calling that class's `step`.
    if stock not in _STOCK:
        _translate_options(optimizer, ours.kind)
    optimizer.__class__ = ours.kind
    assert isinstance(optimizer, Offloaded)
    try:
        optimizer._begin(ours.moment_dtype)
    except BaseException:
        attach(optimizer).fused.moment_type = None
        optimizer.__class__, optimizer.__dict__ = stock, attributes  # type: ignore[assignment]
        for group, options in groups:
            group.clear()
            group.update(options)
        raise
    _torch.attach_step_hooks(optimizer)
    if name or stock not in _STOCK:
        note_stand_in(optimizer, name or f"{_package(stock)}'s {stock.__name__}", ours)


def note_stand_in(optimizer: Optimizer, name: str, ours: StandIn) -> None:
    moments = f", with {ours.moment_dtype} moments" if ours.moment_dtype else ""
    for member in filter(None, map(member_of, parameters_of(optimizer.param_groups))):
        member.session.notes[name] = f"{name} runs as tierflow.{ours.kind.__name__}{moments}"


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _ours_for(optimizer: Any) -> StandIn | None:
    kind = type(optimizer)
    if any(group.get("capturable") for group in optimizer.param_groups):
        return None
    if kind in _STOCK:
        return _STOCK[kind]
    if any(optimizer.state.values()):
        return None  # It is in a form of its own.
    if _package(kind) != "bitsandbytes":
        is_plain = not getattr(optimizer, "decoupled_wd", False)
        return _CLASSES.get((_package(kind), kind.__name__)) if is_plain else None
    # Its Adam decays as AdamW does.
    ours: Any = {"adam": AdamW, "lion": Lion}.get(getattr(optimizer, "optimizer_name", ""))
    options = vars(optimizer.args) if ours else {}
    usual = {"percentile_clipping": 100, "max_unorm": 0.0, "skip_zeros": False}
    if ours is None or any(options.get(key, value) != value for key, value in usual.items()):
        return None
    return StandIn(ours, "int8" if options["optim_bits"] == 8 else None)


def _translate_options(optimizer: Optimizer, kind: type[Offloaded]) -> None:
    plain: Any = kind.__bases__[-1]
    defaults = plain([torch.zeros(1, device="cpu")]).defaults
    shared = [key for key in ("lr", "betas", "eps", "weight_decay", "amsgrad") if key in defaults]
    optimizer.defaults = defaults | {k: v for k, v in optimizer.defaults.items() if k in shared}
    for group in optimizer.param_groups:
        group.update(optimizer.defaults | group)
