"""Runs any optimizer of offloaded parameters on fp32 masters, with its state in the tiers.

An optimizer keeps its class. It gets a manager when it is first seen with such a parameter, and its
`step`, `state_dict` and `load_state_dict` then come here. Each step takes one of three ways:

| Module      | For                                        | The update is done by                 |
| `fused`     | AdamW, Adam, SGD and Lion                  | the runtime, in the background        |
| `blockwise` | others that treat parameters independently | their own code, on real blocks        |
| `exposure`  | all others                                 | their own code, on handles of masters |

All three keep state as handles in `optimizer.state`, and copy in whatever else they find there. So
an optimizer may change its way between steps, and loads what any of them has saved.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from tierflow._core import Field, UsageError
from tierflow._optim import blockwise, exposure, fused
from tierflow._optim import state as _state
from tierflow._optim.blockwise import Rule
from tierflow._optim.exposure import Exposure
from tierflow._optim.journal import all_or_nothing
from tierflow._optim.known import rule_of
from tierflow._optim.slots import Slots, layout_of, loose_in, tensors_in, without_memory
from tierflow._optim.steps import (
    Group,
    end_step,
    find_stepped,
    parameters_of,
    rounds,
    with_records,
)
from tierflow._params.adopt import record_excluded
from tierflow._params.materialize import push
from tierflow._params.parameters import member_of, record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle

Tensor = torch.Tensor
Optimizer = torch.optim.Optimizer

# The key of a `state_dict` for what completes the weights, where the entries are not ours.
MASTERS = "tierflow_masters"
ATTRIBUTE = "_tierflow"
# Schedule-free optimizers move the weights in the first two.
_EXPOSED_METHODS = ("train", "eval", "load_state_dict")

_here = threading.local()


def manager_of(optimizer: Optimizer) -> "Manager | None":
    """None for an optimizer without offloaded parameters."""
    manager: Manager | None = getattr(optimizer, ATTRIBUTE, None)
    if manager is None and any(map(member_of, parameters_of(optimizer.param_groups))):
        return attach(optimizer)
    return manager


def attach(optimizer: Optimizer) -> "Manager":
    if vars(optimizer).get(ATTRIBUTE) is None:
        vars(optimizer)[ATTRIBUTE] = Manager(optimizer)
        for name in _EXPOSED_METHODS:
            own = getattr(type(optimizer), name, None)
            if inspect.isfunction(own) and own is not getattr(Optimizer, name, None):
                vars(optimizer).setdefault(name, _Exposed(optimizer, name))
    manager: Manager = vars(optimizer)[ATTRIBUTE]
    return manager


@contextmanager
def keeping_masters() -> Iterator[None]:
    """A `state_dict` that is loaded inside it leaves the masters alone if it has none."""
    _here.keeps_masters = True
    try:
        yield
    finally:
        _here.keeps_masters = False


class Manager:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.fused = fused.Fused(optimizer, self._give_way)
        self._slots = Slots()
        self._rules: dict[type, Rule | None] = {}
        self._has_given_way = False
        self._proven: set[int] = set()  # The records that it has stepped in an exposure, by id.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the optimizer has plain tensors, and no manager."""
        return type(None), ()

    @property
    def optimizer(self) -> Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def rule(self) -> Rule | None:
        kind = type(self.optimizer)
        if kind not in self._rules:
            # A subclass of ours reaches the manager from its `super().step()`.
            kinds = kind.__mro__ if self.fused.is_ours else [kind]
            rules = (rule_of(one) for one in kinds if issubclass(one, Optimizer))
            self._rules[kind] = next(filter(None, rules), None)
        return self._rules[kind]

    def is_fused(self, groups: Sequence[Group] | None = None) -> bool:
        optimizer = self.optimizer
        if self._has_given_way or not isinstance(optimizer, fused.KINDS) or self.rule is None:
            return False
        groups = optimizer.param_groups if groups is None else groups
        return not any(group.get(one) for group in groups for one in fused.LACKING_OPTIONS)

    def check_options(self, groups: Sequence[Group]) -> None:
        refused = ("differentiable", "capturable") if self.fused.is_ours else ("differentiable",)
        for option in refused:
            if any(group.get(option) for group in groups):
                raise UsageError(
                    f"{type(self.optimizer).__name__} cannot step offloaded parameters with "
                    f"{option}=True; leave it out"
                )

    def reserve(self, groups: Sequence[Group], may_wait: bool = False) -> None:
        """Makes room ahead of the first step, where it is known what that takes."""
        self.check_options(groups)
        if self.is_fused(groups):
            needs = self.fused.needs(self.optimizer, groups, lambda one: one.requires_grad)
            self.fused.reserve(needs, may_wait)

    def announce(self) -> None:
        """For a new optimizer that may never step. If there are many, they share one plan."""
        members = filter(None, map(member_of, parameters_of(self.optimizer.param_groups)))
        crowded = [session.is_crowded() for session in {member.session for member in members}]
        if all(crowded) and self.is_fused():
            self.reserve(self.optimizer.param_groups, may_wait=True)

    # A step

    def step(self, own_step: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`own_step` takes the optimizer and these arguments, and runs no hooks."""
        optimizer, inside = self.optimizer, exposure.current()
        if inside is not None and inside.optimizer is optimizer:
            return own_step(optimizer, *args, **options)  # That of its base class.
        with exposure.suspended() if inside else nullcontext():
            self.check_options(optimizer.param_groups)
            if (rule := self.rule) is None:
                return self._step_exposed(own_step, args, options)
            return self._step_known(rule, *args, **options)

    def _step_known(self, rule: Rule, closure: Callable[[], Any] | None = None) -> Any:
        optimizer, loss = self.optimizer, None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.inference_mode(False), torch.no_grad():
            if not _unscale(optimizer):
                return loss
            for groups in rounds(optimizer.param_groups):
                if self.is_fused():
                    strays = self.fused.step(optimizer, groups)
                else:
                    self.fused.forget()
                    stepped, strays = find_stepped(groups)
                    _check_dense(optimizer, list(stepped))
                    if self.fused.is_ours:
                        _state.refuse_strays(parameter for _, parameter in strays)
                    blockwise.step(optimizer, rule, self._slots, stepped)
                    self._slots.keep_only(self._entries())
                if strays:
                    blockwise.step_twin(optimizer, rule, strays, optimizer.state)
        return loss

    def _step_exposed(
        self, own_step: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]
    ) -> Any:
        optimizer = self.optimizer
        record_excluded(one for one in parameters_of(optimizer.param_groups) if one.requires_grad)
        everyone = with_records(optimizer.param_groups)
        trained = {
            record: one
            for record, one in everyone.items()
            if one.requires_grad or one.grad is not None
        }
        sessions = list(dict.fromkeys(record.session for record in everyone))
        if isinstance(optimizer, torch.optim.LBFGS) and any(s.ranks.size > 1 for s in sessions):
            raise UsageError(
                "LBFGS steers by the loss, which differs between ranks; use one rank, or another "
                "optimizer"
            )
        is_new = not self._proven.issuperset(map(id, trained))
        if is_new:
            self._slots.take(dict.fromkeys(trained, ()), {})
        with all_or_nothing(optimizer, trained) if is_new else nullcontext():
            if not self._proven:
                _widen_early_state(optimizer, everyone)
            with Exposure(optimizer, self._slots, may_refuse=is_new):
                options = {name: _outside(one) for name, one in options.items()}
                result = own_step(optimizer, *map(_outside, args), **options)
        self._proven.update(map(id, trained))
        for session in sessions:
            end_step(session, [])
            session.step([])
        return result

    def exposed(self) -> AbstractContextManager[object]:
        return Exposure(self.optimizer, self._slots, may_refuse=False)

    def _entries(self) -> dict[Record, Any]:
        state = self.optimizer.state
        pairs = with_records(self.optimizer.param_groups).items()
        return {record: state[one] for record, one in pairs if one in state}

    def _give_way(self) -> None:
        """Another optimizer wants the records' moments."""
        old = self._entries()
        new = {record: without_memory(entry, record, self._slots) for record, entry in old.items()}
        self._slots.absorb(new)
        self.fused.forget()
        for record, entry in old.items():
            entry.update(new[record])
            if record.optimizer is self.fused.token:
                record.optimizer = None
                for field in (Field.moment1, Field.moment2):
                    record.retire(field)
        self._has_given_way = True

    # Saving and loading

    def add_masters(self, state_dict: Any) -> Any:
        """Adds what completes each 16-bit weight. Like the state, it follows later steps."""
        optimizer, masters, is_fused = self.optimizer, {}, self.is_fused()
        for index, record, parameter in _numbered(optimizer.param_groups):
            push(parameter, record)
            if not is_fused:
                if record.dtype != torch.float32:
                    masters[index] = _state.remainder_of(record)
                continue
            entry = state_dict["state"].get(index, {})
            _state.check_owner(record, self.fused.token, entry)
            if entry := _state.with_remainder(entry, record, fused.layout_of(optimizer)):
                state_dict["state"][index] = entry
        if masters and isinstance(state_dict, dict):
            state_dict[MASTERS] = masters
        return state_dict

    def check(self, saved: dict[str, Any]) -> "Loading | None":
        """Makes room for a `state_dict`, or raises. None if torch is going to refuse it."""
        optimizer = self.optimizer
        live, theirs = optimizer.param_groups, saved["param_groups"]
        if [len(one["params"]) for one in live] != [len(one["params"]) for one in theirs]:
            return None
        groups = [
            {**optimizer.defaults, **other, "params": group["params"]}
            for group, other in zip(live, theirs, strict=True)
        ]
        self.check_options(groups)
        pairs = dict(zip(parameters_of(theirs), parameters_of(live), strict=True))
        record_excluded(one for index, one in pairs.items() if saved["state"].get(index))
        indices = {record: index for index, one in pairs.items() if (record := record_of(one))}
        loading = Loading(saved, self.is_fused(groups))
        entries = {}
        for record, index in indices.items():
            if entry := loading.take_entry(index, record):
                entries[record] = entry
        if loading.is_fused:
            self.fused.seal(optimizer, groups, entries)
        else:
            entries = {r: without_memory(entry, r, self._slots) for r, entry in entries.items()}
            wanted = {r: list(map(layout_of, loose_in(entry))) for r, entry in entries.items()}
            self._slots.take(wanted, entries)
        loading.state |= {indices[record]: entry for record, entry in entries.items()}
        return loading

    def load(self, stock: Callable[[Any, Any], None], state_dict: Any) -> None:
        """The model's state may be loaded before or after."""
        optimizer = self.optimizer
        loading: Loading | None = None

        def before(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal loading
            if (loading := self.check(saved)) is None:
                return saved
            if not loading.is_fused:
                self.fused.forget()
                # torch.optim casts what it loads to the type of the parameter.
                exposed.enter_context(self.exposed())
            return {**saved, "state": loading.state}

        def after(_: Optimizer) -> None:
            assert loading is not None
            exposed.close()
            if loading.is_fused:
                self.fused.unseal(optimizer)
                self._slots.keep_only({})
            loading.restore_masters(optimizer)

        with (
            exposure.suspended(),
            ExitStack() as exposed,
            optimizer.register_load_state_dict_pre_hook(before),
            optimizer.register_load_state_dict_post_hook(after, prepend=True),
        ):
            stock(optimizer, state_dict)


class Loading:
    """A `state_dict`, parted into the optimizer's own state and what completes the weights."""

    def __init__(self, saved: dict[str, Any], is_fused: bool) -> None:
        self.is_fused = is_fused
        self.state = dict(saved["state"])
        self._apart = saved.get(MASTERS) or {}
        self._masters: dict[Record, _state.Entry] = {}

    def take_entry(self, index: Any, record: Record) -> _state.Entry:
        entry = dict(self.state.pop(index, None) or {})
        if _state.CHECKSUM in entry:
            self._masters[record] = _state.pop_remainder(entry)
        elif index in self._apart:
            self._masters[record] = self._apart[index]
        _state.check_shapes(self._masters.get(record, {}), record, _state.REMAINDER_KEYS)
        return entry

    def restore_masters(self, optimizer: Optimizer) -> None:
        """A `state_dict` without them is from a run whose masters were its weights."""
        if self._masters or not getattr(_here, "keeps_masters", False):
            for record in with_records(optimizer.param_groups):
                _state.restore_remainder(self._masters.get(record, {}), record)


class _Exposed:
    """Stands in for a method of an unknown optimizer that may use the weights with its state."""

    def __init__(self, optimizer: Optimizer, name: str) -> None:
        self._optimizer, self._name = weakref.ref(optimizer), name

    def __call__(self, *args: Any, **options: Any) -> Any:
        optimizer, inside = self._optimizer(), exposure.current()
        assert optimizer is not None
        manager = attach(optimizer)
        call = functools.partial(getattr(type(optimizer), self._name), optimizer, *args, **options)
        if manager.rule is not None or (inside is not None and inside.optimizer is optimizer):
            return call()
        with exposure.suspended():
            with manager.exposed():
                result = call()
            saved = next(iter([*args, *options.values()]), None)
            # A loader of its own need not have called torch's.
            if self._name == "load_state_dict" and isinstance(saved, dict) and MASTERS in saved:
                for index, record, _ in _numbered(optimizer.param_groups):
                    _state.restore_remainder(saved[MASTERS].get(index, {}), record)
        return result


def _numbered(groups: Sequence[Group]) -> Iterator[tuple[int, Record, Tensor]]:
    """Each offloaded parameter, under the index that a `state_dict` gives it."""
    seen = set()
    for index, parameter in enumerate(parameters_of(groups)):
        if (record := record_of(parameter)) is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            yield index, record, parameter


def _outside(argument: Any) -> Any:
    """A closure runs the model, which needs its own parameters."""
    if not callable(argument) or isinstance(argument, torch.nn.Module | type):
        return argument

    def closure(*args: Any, **options: Any) -> Any:
        with exposure.suspended():
            return argument(*args, **options)

    return closure


def _unscale(optimizer: Any) -> bool:
    """`GradScaler` leaves this to an optimizer with `fused=True`. False if the step is skipped."""
    overflowed, scale = (
        getattr(optimizer, "found_inf", None),
        getattr(optimizer, "grad_scale", None),
    )
    if overflowed is not None and overflowed.item():
        return False
    if scale is not None:
        factor = 1 / scale.item()
        for parameter in dict.fromkeys(parameters_of(optimizer.param_groups)):
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
    return True


def _check_dense(optimizer: Optimizer, sessions: list[Session]) -> None:
    if isinstance(optimizer, torch.optim.SparseAdam) and any(s.ranks.size > 1 for s in sessions):
        raise UsageError(
            "on several ranks tierflow makes gradients dense to average them, which SparseAdam "
            "refuses; use tierflow.Adam"
        )


def _widen_early_state(optimizer: Optimizer, parameters: dict[Record, Tensor]) -> None:
    """What a constructor has made has the type of the weight, and would lose small changes too."""
    for record, parameter in parameters.items():
        for tensor in tensors_in(optimizer.state.get(parameter)):
            if not isinstance(tensor, Handle) and tensor.dtype == record.dtype != torch.float32:
                tensor.data = tensor.float()
