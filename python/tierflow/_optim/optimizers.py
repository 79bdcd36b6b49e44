"""torch.optim's AdamW, Adam and SGD, with the update done by the runtime."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import Hyperparameters, Rule, UsageError
from tierflow._optim import state as _state
from tierflow._params.adopt import record_excluded
from tierflow._params.gradients import claim, store_gradient
from tierflow._params.materialize import pull, push
from tierflow._params.parameters import EXCLUDED, record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session

Group = dict[str, Any]

_LACKING_OPTIONS = ("amsgrad", "capturable", "differentiable")


@dataclass
class _Sealed:
    """Hides a loaded entry from torch.optim, which would cast it to the parameter's type."""

    entry: _state.Entry


class Offloaded(torch.optim.Optimizer):
    _constructed = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._begin()

    def _begin(self) -> None:
        # `fused` and `foreach` choose among torch's own kernels, so here they mean nothing.
        _torch.leave_unscaling_to_the_scaler(self)
        self._token = object()
        self._loaded = False
        self._reserve(self.param_groups, lambda parameter: parameter.requires_grad)
        self._constructed = True

    def _hyperparameters(self, group: Group) -> Hyperparameters:
        for option in _LACKING_OPTIONS:
            if group.get(option):
                raise UsageError(f"tierflow.{type(self).__name__} does not support {option}=True")
        hyper = Hyperparameters()
        hyper.lr = float(group["lr"])
        hyper.weight_decay = float(group["weight_decay"])
        hyper.maximize = bool(group["maximize"])
        if isinstance(self, torch.optim.SGD):
            hyper.rule = Rule.sgd
            hyper.momentum = float(group["momentum"])
            hyper.dampening = float(group["dampening"])
            hyper.nesterov = bool(group["nesterov"])
        else:
            hyper.rule = Rule.adamw if group["decoupled_weight_decay"] else Rule.adam
            hyper.beta1, hyper.beta2 = map(float, group["betas"])
            hyper.eps = float(group["eps"])
        return hyper

    @property
    def _layout(self) -> _state.Layout:
        return _state.MOMENTUM if isinstance(self, torch.optim.SGD) else _state.ADAM

    def _records(self, parameters: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, Record]]:
        for parameter in parameters:
            if (record := record_of(parameter)) is not None:
                yield parameter, record
            elif parameter.numel() > 0 and (parameter.requires_grad or parameter.grad is not None):
                if parameter in EXCLUDED and parameter.grad is None:
                    continue
                raise UsageError(
                    f"a {parameter.dtype} parameter of shape {tuple(parameter.shape)} is not "
                    "offloaded; make the optimizer after tierflow.offload(model) or the end of "
                    "tierflow.init, and call offload again after adding parameters"
                )

    def _all_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _reserve(self, groups: list[Group], trains: Callable[[torch.Tensor], bool]) -> None:
        needs = defaultdict(list)
        for group in groups:
            moments = self._hyperparameters(group).moments
            record_excluded(one for one in group["params"] if trains(one) or one.grad is not None)
            for parameter, record in self._records(group["params"]):
                if trains(parameter):
                    claim(parameter, record)
                    needs[record.session].append((record, moments))
        for session, wanted in needs.items():
            (session.reserve if self._constructed else session.reserve_soon)(wanted)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if self._constructed:
            try:
                self._reserve(self.param_groups[-1:], lambda parameter: parameter.requires_grad)
            except BaseException:
                self.param_groups.pop()
                raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queues the update and returns. Each weight's next use waits for its own update."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._reserve(self.param_groups, lambda parameter: parameter.grad is not None)
            for groups in _rounds(self.param_groups):
                self._step(groups)
        return loss

    def _step(self, param_groups: list[Group]) -> None:
        work: dict[Session, list[tuple[Hyperparameters, list[Record]]]] = defaultdict(list)
        stepped: dict[Session, list[tuple[torch.Tensor, Record]]] = defaultdict(list)
        for group in param_groups:
            hyper = self._hyperparameters(group)
            updated = defaultdict(list)
            for parameter, record in self._records(group["params"]):
                if parameter.grad is not None:
                    self._prepare(parameter, record, hyper.moments)
                    updated[record.session].append(record)
                    stepped[record.session].append((parameter, record))
                elif record.session.ranks.size > 1:
                    # A rank without gradients must not slip a step ahead of those that have some.
                    work.setdefault(record.session, [])
            for session, records in updated.items():
                work[session].append((hyper, records))

        for session, groups in work.items():
            session.step(groups)
            parameters = [parameter for parameter, _ in stepped[session]]
            torch.autograd.graph.increment_version(parameters)
            if parameters and self._layout is _state.ADAM:
                _torch.add_to_each([self.state[p]["step"] for p in parameters], 1)
            for parameter, record in stepped[session]:
                pull(parameter, record)
            if session.aliases.on_any_rank and (name := session.aliases.settle()):
                session.note_once(
                    "aliases",
                    f"{name} shares its memory with another tensor, such as a view or a state_dict "
                    "from before offload, so it stays outside the budgets and step() waits for its "
                    "update; drop that tensor or clone() it",
                )
            if self._loaded:
                session.show_notes()
        self._loaded = False

    def _prepare(self, parameter: torch.Tensor, record: Record, moments: int) -> None:
        push(parameter, record)
        record.before_weight_changes()
        store_gradient(parameter, record)
        if moments == 0:
            return
        entry = self.state[parameter]
        _state.check_owner(record, self._token, entry)
        self._store(entry, record)
        if "step" in entry:
            record.set_step_count(int(entry["step"]))

    def _store(self, entry: _state.Entry, record: Record) -> None:
        _state.check_entry(entry, record, self._layout)
        if record.optimizer is not self._token:
            _state.take_over(record, self._token, entry)
        _state.store_moments(entry, record, self._layout)

    def state_dict(self) -> dict[str, Any]:
        """torch's layout, plus what completes each 16-bit weight to its fp32 master.

        As in torch, the tensors follow later steps. They take no memory until they are copied.
        """
        result = super().state_dict()
        indices = [index for group in result["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, self._all_parameters(), strict=True):
            if (record := record_of(parameter)) is None:
                continue
            push(parameter, record)
            entry = result["state"].get(index, {})
            _state.check_owner(record, self._token, entry)
            if entry := _state.with_remainder(entry, record, self._layout):
                result["state"][index] = entry
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The model's state may be loaded before or after. That of torch.optim loads too."""
        with (
            self.register_load_state_dict_pre_hook(Offloaded._check_and_seal),  # type: ignore[arg-type]
            self.register_load_state_dict_post_hook(Offloaded._import, prepend=True),  # type: ignore[arg-type]
        ):
            super().load_state_dict(state_dict)

    def _check_and_seal(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Refuses what does not fit while nothing has changed yet."""
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != [len(group["params"]) for group in saved["param_groups"]]:
            return saved  # For torch to refuse.
        state, groups, trained = dict(saved["state"]), [], set()
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            groups.append({**self.defaults, **saved_group, "params": group["params"]})
            for index, parameter in dict(
                zip(saved_group["params"], group["params"], strict=True)
            ).items():
                record_excluded([parameter] if state.get(index) else [])
                if (record := record_of(parameter)) is not None and state.get(index):
                    _state.check_entry(state[index], record, self._layout)
                    if float(state[index].get("step", "momentum_buffer" in state[index])) > 0:
                        trained.add(id(parameter))
                    # With a tensor in the entry, torch would search its group for each index.
                    state[index] = {"step": 0, "sealed": _Sealed(dict(state[index]))}
        self._reserve(groups, lambda parameter: id(parameter) in trained)
        return {**saved, "state": state}

    def _import(self) -> None:
        for parameter, record in self._records(dict.fromkeys(self._all_parameters())):
            sealed = self.state.pop(parameter, {}).get("sealed")
            entry = sealed.entry if sealed else {}
            _state.restore_remainder(entry, record)
            if isinstance(entry.get("step"), torch.Tensor):
                entry["step"] = float(entry["step"])
            if any(entry.get(key) is not None for key in self._layout):
                self._store(entry, record)
            if entry:
                self.state[parameter] = entry
        self._loaded = True


def _rounds(groups: list[Group]) -> Iterator[list[Group]]:
    """As in torch.optim, a parameter that a group lists twice is updated twice."""
    while any(len(set(map(id, group["params"]))) < len(group["params"]) for group in groups):
        now, later = [], []
        for group in groups:
            first: dict[int, torch.Tensor] = {}
            again = []
            for parameter in group["params"]:
                if id(parameter) in first:
                    again.append(parameter)
                first[id(parameter)] = parameter
            now.append({**group, "params": list(first.values())})
            later.append({**group, "params": again})
        yield now
        groups = later
    yield groups


class AdamW(Offloaded, torch.optim.AdamW):
    """`torch.optim.AdamW` for offloaded parameters, on fp32 masters."""


class Adam(Offloaded, torch.optim.Adam):
    """`torch.optim.Adam` for offloaded parameters, on fp32 masters."""


class SGD(Offloaded, torch.optim.SGD):
    """`torch.optim.SGD` for offloaded parameters, on fp32 masters."""


_OURS: dict[type, type[Offloaded]] = {
    torch.optim.AdamW: AdamW,
    torch.optim.Adam: Adam,
    torch.optim.SGD: SGD,
}


def take_over(optimizer: torch.optim.Optimizer) -> None:
    """Turns one of torch.optim into ours in place, so that its schedulers and hooks stay with it.

    Any that ours cannot stand in for, a subclass included, stays as it is.
    """
    stock, own_step = type(optimizer), vars(optimizer).get("step")
    lacks = any(group.get(one) for group in optimizer.param_groups for one in _LACKING_OPTIONS)
    if stock not in _OURS or lacks or (own_step and not _torch.is_schedulers_step(own_step)):
        return
    attributes = dict(vars(optimizer))
    optimizer.__class__ = _OURS[stock]
    assert isinstance(optimizer, Offloaded)
    try:
        optimizer._begin()
    except BaseException:
        optimizer.__class__, optimizer.__dict__ = stock, attributes  # type: ignore[assignment]
        raise
    _torch.attach_step_hooks(optimizer)
    if own_step:
        # A scheduler's wrapper, which would go on calling torch's step.
        reference = weakref.ref(optimizer)

        @functools.wraps(own_step)
        def step(*args: Any, **kwargs: Any) -> Any:
            ours: Any = reference()
            _torch.tell_schedulers_of_step(ours)
            return _OURS[stock].step(ours, *args, **kwargs)

        vars(optimizer)["step"] = step
