"""Steps AdamW, Adam, SGD and Lion with the runtime's own kernels."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tierflow import _torch
from tierflow._core import Field, Hyperparameters, MomentType, Rule
from tierflow._optim import state as _state
from tierflow._optim.lion import PlainLion
from tierflow._optim.steps import Group, begin_step, end_step, find_stepped, with_records
from tierflow._params.adopt import record_excluded
from tierflow._params.gradients import claim, store_gradient
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle

Tensor = torch.Tensor
Optimizer = torch.optim.Optimizer
Needs = dict[Session, list[tuple[Record, int]]]

KINDS = (torch.optim.Adam, torch.optim.SGD, PlainLion)
LACKING_OPTIONS = ("amsgrad", "capturable", "differentiable")


def layout_of(optimizer: Optimizer) -> _state.Layout:
    if isinstance(optimizer, PlainLion):
        return _state.LION
    return _state.MOMENTUM if isinstance(optimizer, torch.optim.SGD) else _state.ADAM


def hyperparameters(optimizer: Optimizer, group: Group) -> Hyperparameters:
    """`fused` and `foreach` choose among torch's own kernels, so here they mean nothing."""
    hyper = Hyperparameters()
    hyper.lr = float(group["lr"])
    hyper.weight_decay = float(group["weight_decay"])
    hyper.maximize = bool(group["maximize"])
    if isinstance(optimizer, torch.optim.SGD):
        hyper.rule = Rule.sgd
        hyper.momentum = float(group["momentum"])
        hyper.dampening = float(group["dampening"])
        hyper.nesterov = bool(group["nesterov"])
        return hyper
    hyper.beta1, hyper.beta2 = map(float, group["betas"])
    if isinstance(optimizer, PlainLion):
        hyper.rule = Rule.lion
    else:
        hyper.rule = Rule.adamw if group["decoupled_weight_decay"] else Rule.adam
        hyper.eps = float(group["eps"])
    return hyper


@dataclass(slots=True)
class _Ready:
    """An offloaded parameter as its last step left it. While all this holds, it needs no work."""

    parameter: Tensor  # Keeps its id taken.
    source: Any
    record: Record
    moments: int
    entry: _state.Entry | None
    items: tuple[tuple[str, Any], ...]
    counter: Tensor | None
    count: float


@dataclass
class _Sealed:
    """Hides a loaded entry from torch.optim, which would cast it to the parameter's type."""

    entry: _state.Entry


class Ours:
    """Marks tierflow's own classes, which are stricter than those of torch.optim."""


class Fused:
    """One optimizer's use of the records' own moments, of which each has one set.

    If another optimizer wants them, `give_way` moves this one's state elsewhere. But where both are
    `Ours`, the older one just loses it.
    """

    def __init__(self, optimizer: Optimizer, give_way: Callable[[], None]) -> None:
        self.moment_type: MomentType | None = None  # In place of the model's setting.
        self.token = weakref.ref(self)
        self._optimizer = weakref.ref(optimizer)
        self._give_way = weakref.WeakMethod(give_way)
        self._ready: dict[int, _Ready] = {}
        self._loaded = False

    @property
    def is_ours(self) -> bool:
        return isinstance(self._optimizer(), Ours)

    def forget(self) -> None:
        self._ready.clear()

    # Room

    def needs(
        self, optimizer: Optimizer, groups: Sequence[Group], trains: Callable[[Tensor], bool]
    ) -> Needs:
        needs: Needs = defaultdict(list)
        for group in groups:
            moments = hyperparameters(optimizer, group).moments
            trained = list(filter(trains, group["params"]))
            record_excluded(trained)
            for parameter in trained:
                if (record := record_of(parameter)) is not None:
                    claim(parameter, record)
                    needs[record.session].append((record, moments))
        return needs

    def reserve(self, needs: Needs, may_wait: bool = False) -> None:
        for session, wanted in needs.items():
            self._set_moment_types(session, [record for record, moments in wanted if moments > 0])
            if may_wait:
                session.reserve_soon(wanted)
            else:
                session.reserve(wanted)
            for record, _ in wanted:
                record.takes_dense_gradients = True

    def _set_moment_types(self, session: Session, records: list[Record]) -> None:
        changes = defaultdict(list)
        for record in records:
            if record.moment_type is not self.moment_type:
                changes[self.moment_type, record.member.config.moment_dtype].append(record)
        for (own, setting), some in changes.items():
            self._push_others_out(some)
            for record in some:
                _state.take_over(record, self.token, {})
                record.moment_type = own
            session.set_moment_type(some, own or MomentType[setting])

    def _push_others_out(self, records: Sequence[Record]) -> None:
        def others() -> list[Fused]:
            tokens: dict[int, Any] = {id(one.optimizer): one.optimizer for one in records}
            living = filter(None, (token() for token in filter(None, tokens.values())))
            return [one for one in living if one is not self and not (self.is_ours and one.is_ours)]

        if others():
            gc.collect()  # One that is garbage need not keep its state.
            for other in others():
                if other._optimizer() is not None and (give_way := other._give_way()) is not None:
                    give_way()

    # A step

    def step(self, optimizer: Optimizer, groups: list[Group]) -> list[tuple[Group, Tensor]]:
        """Queues the update. Returns the parameters that it leaves, which are not offloaded."""
        hypers = [hyperparameters(optimizer, group) for group in groups]
        work: dict[Session, dict[int, list[_Ready]]] = defaultdict(lambda: defaultdict(list))
        others = []
        for index, group in enumerate(groups):
            unready = self._sort(optimizer.state, group, hypers[index].moments, index, work)
            if unready:
                others.append({**group, "params": unready, "index": index})
        changed: dict[Session, list[tuple[Tensor, Record]]] = defaultdict(list)
        strays = self._prepare(optimizer, others, hypers, work, changed) if others else []

        for session, by_group in work.items():
            session.step(
                (hypers[index], [one.record for one in by_group[index]])
                for index in sorted(by_group)
            )
            stepped = [one for some in by_group.values() for one in some]
            for one in stepped:
                one.count += 1
            torch.autograd.graph.increment_version([one.parameter for one in stepped])
            if counters := [one.counter for one in stepped if one.counter is not None]:
                # With a Python number, each addition would make a tensor of it.
                _torch.add_to_each(counters, torch.ones((), device="cpu"), alpha=1)
            end_step(session, changed[session])
            if self._loaded:
                session.show_notes()
        self._loaded = False
        return strays

    def _sort(
        self,
        state: Any,
        group: Group,
        moments: int,
        index: int,
        work: dict[Session, dict[int, list[_Ready]]],
    ) -> list[Tensor]:
        """Adds the ready ones to `work`, and returns the rest. It runs for each in each step."""
        unready, token, gradient_field = [], self.token, Field.gradient
        for parameter in group["params"]:
            known, gradient = self._ready.get(id(parameter)), parameter.grad
            if known is None or type(gradient) is not Handle:
                unready.append(parameter)
                continue
            record, source, entry = known.record, gradient._source, known.entry
            if (
                source.field is gradient_field
                and source.record is record
                and source.real is None
                and gradient.stride() == record.stride
                and getattr(parameter, "_source", None) is known.source
                and known.source.real is None  # type: ignore[union-attr]
                and record.stepped_by is token
                and known.moments == moments
                and (entry is None or (record.optimizer is token and state.get(parameter) is entry))
                and (known.counter is None or known.counter.item() == known.count)
            ):
                for key, value in known.items:
                    if entry.get(key) is not value:  # type: ignore[union-attr]
                        break
                else:
                    record.before_weight_changes()
                    work[record.session][index].append(known)
                    continue
            unready.append(parameter)
        return unready

    def _prepare(
        self,
        optimizer: Optimizer,
        groups: list[Group],
        hypers: list[Hyperparameters],
        work: dict[Session, dict[int, list[_Ready]]],
        changed: dict[Session, list[tuple[Tensor, Record]]],
    ) -> list[tuple[Group, Tensor]]:
        stepped, strays = find_stepped(groups)
        if self.is_ours:
            _state.refuse_strays(parameter for _, parameter in strays)
        items = [item for some in stepped.values() for item in some]
        for _, parameter, _ in items:
            self._ready.pop(id(parameter), None)  # It would keep replaced moments alive.
        if len(self._ready) > sum(len(group["params"]) for group in optimizer.param_groups):
            self.forget()
        needs = {
            session: [(record, hypers[group["index"]].moments) for group, _, record in some]
            for session, some in stepped.items()
        }
        self._push_others_out([one for some in needs.values() for one, count in some if count > 0])
        self.reserve(needs)

        layout = layout_of(optimizer)
        for session in stepped:
            work.setdefault(session, defaultdict(list))
        for group, parameter, record in items:
            begin_step(parameter, record)
            store_gradient(parameter, record)
            moments = hypers[group["index"]].moments
            source = getattr(parameter, "_source", None)
            known = _Ready(parameter, source, record, moments, None, (), None, 0)
            if moments > 0:
                entry = known.entry = optimizer.state[parameter]
                _state.check_owner(record, self.token, entry)
                self._store(entry, record, layout)
                known.items = tuple((key, entry[key]) for key in layout)
                if layout is not _state.MOMENTUM:
                    known.counter, known.count = entry["step"], entry["step"].item()
                    known.items += (("step", known.counter),)
                    record.set_step_count(int(known.count))
            record.stepped_by = self.token
            if source is not None:
                self._ready[id(parameter)] = known
            work[record.session][group["index"]].append(known)
            changed[record.session].append((parameter, record))
        return strays

    def _store(self, entry: _state.Entry, record: Record, layout: _state.Layout) -> None:
        _state.check_entry(entry, record, layout)
        if record.optimizer is not self.token:
            _state.take_over(record, self.token, entry)
        _state.store_moments(entry, record, layout)

    # Loading

    def seal(self, optimizer: Optimizer, groups: list[Group], entries: dict[Record, Any]) -> None:
        """Refuses what does not fit while nothing has changed yet, and replaces the entries."""
        layout, trained = layout_of(optimizer), set()
        for record, entry in entries.items():
            _state.check_entry(entry, record, layout)
            if float(entry.get("step", any(key in entry for key in layout))) > 0:
                trained.add(record)
        needs = self.needs(optimizer, groups, lambda one: record_of(one) in trained)
        self._push_others_out(list(entries))
        self.reserve(needs)
        for record, entry in entries.items():
            # With a tensor in the entry, torch would search its group for each index.
            entries[record] = {"step": 0, "sealed": _Sealed(entry)}

    def unseal(self, optimizer: Optimizer) -> None:
        self.forget()
        layout = layout_of(optimizer)
        for record, parameter in with_records(optimizer.param_groups).items():
            sealed = optimizer.state.pop(parameter, {}).get("sealed")
            entry = sealed.entry if sealed else {}
            if isinstance(entry.get("step"), Tensor):
                entry["step"] = float(entry["step"])
            if any(entry.get(key) is not None for key in layout):
                self._store(entry, record, layout)
            if entry:
                optimizer.state[parameter] = entry
        self._loaded = True
