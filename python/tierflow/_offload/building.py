"""Takes parameters over while their model is still being built."""

import functools
import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.utils.weak import WeakIdKeyDictionary

from tierflow import _patching, _torch
from tierflow._config.settings import Config
from tierflow._core import UsageError
from tierflow._offload.members import join, settle
from tierflow._offload.ranks import attach, check_alike
from tierflow._params import blocks, formats
from tierflow._params.adopt import adopt
from tierflow._params.candidates import (
    Candidate,
    compute_types,
    excluded_in,
    find_candidates,
    in_order,
    is_plain,
    merge_aliases,
)
from tierflow._params.packed import find_packed, finish_packed, packed_of
from tierflow._params.parameters import EXCLUDED, member_of, record_of
from tierflow._patching import during
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.session import Member
from tierflow._runtime.sources import CPU

Module = torch.nn.Module

_MOST_BATCH_BYTES = 128 << 20
# A layer registers up to this many and then initialises them, which is quicker while they are real.
_LAYER_PARAMETERS = 4
_one_at_a_time = threading.Lock()


@contextmanager
def init(*, config: Config | None = None, **settings: Any) -> Iterator[None]:
    """Offloads the models built inside the block as they grow, so that they never fill RAM.

    The result is that of building them on the device and calling `offload` with these settings.
    """
    builder = Builder(join(settle(config, settings, None), origin=CPU))
    device = builder.member.session.device
    with builder.watching(), ExitStack() as stack:
        if torch.get_default_device() != device:
            stack.enter_context(device)
        yield
    builder.finish(builder.roots())


def is_building() -> bool:
    """Whether `init` or `from_pretrained` is under way."""
    return _one_at_a_time.locked()


class Builder:
    """Parameters move in batches and in their own type. `finish` applies the settings."""

    def __init__(self, member: Member) -> None:
        self.member = member
        # By id, since a module that is half built may raise when it is asked for any attribute.
        self.modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._waiting = WeakIdKeyDictionary()  # Parameters, with their names.
        # Layers with packed weights, which move once the next layer has begun.
        self._layers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._arrived_bytes = 0
        self._thread = threading.get_ident()
        # Each batch plans again, and is outside the budgets until then.
        budget_bytes = member.session.runtime.stats()["budget_bytes"]["host"]
        self._batch_bytes = min(*member.session.ranks.gather(budget_bytes // 8), _MOST_BATCH_BYTES)

    @contextmanager
    def watching(self) -> Iterator[None]:
        def after_copy(restore_state: Any, module: Module, state: Any) -> None:
            restore_state(module, state)
            for name, parameter in _torch.own_parameters(module).items():
                self._on_parameter(module, name, parameter)

        if not _one_at_a_time.acquire(blocking=False):
            raise UsageError("another tierflow.init or tierflow.from_pretrained has not ended yet")
        try:
            with (
                module_hooks.register_module_parameter_registration_hook(self._on_parameter),
                module_hooks.register_module_module_registration_hook(self._on_module),
                during("Module.__setstate__", after_copy),  # `deepcopy` has no hook.
            ):
                yield
        finally:
            _one_at_a_time.release()

    def roots(self) -> list[Module]:
        """The modules that got parameters or children, and are not inside another such."""
        gc.collect()  # A model that was dropped may linger in a cycle.
        modules = list(self.modules.values())
        inner = {id(one) for module in modules for one in module.modules() if one is not module}
        return [module for module in modules if id(module) not in inner]

    def finish(self, models: list[Module]) -> None:
        member = self.member
        with torch.inference_mode(False), torch.no_grad():
            excluded = excluded_in(models, member.config, strict=True)
            blocks.check_patterns(models, member.config)
            for model in models:
                check_alike(member.session, model)
                for batch in self._batches(self._to_convert(model, excluded)):
                    adopt(member, batch)
                packed = find_packed(model, excluded)
                self.adopt(
                    in_order(model, find_candidates(model, member.config, excluded) + packed)
                )
                finish_packed(member, model, excluded)
                attach(member, model)
                blocks.attach(member, model)
                _patching.adapt(model)
                model.to(member.session.device)
            member.session.aliases.settle()
        for record in filter(None, map(record_of, member.parameters())):
            record.changed = False
        member.session.make_room()

    def convert(self, model: Module) -> None:
        """Applies a `dtype` that the member has been given since its model was finished."""
        member = self.member
        changed = [one for one in model.parameters() if getattr(record_of(one), "changed", False)]
        with torch.inference_mode(False), torch.no_grad():
            for batch in self._batches(self._to_convert(model, set())):
                adopt(member, batch)
        for record in filter(None, map(record_of, changed)):
            record.changed = True
        member.session.make_room()

    def take_all(self) -> None:
        """In place of `finish`, for a model that was offloaded before."""
        self._adopt_waiting(Module())

    def adopt(self, candidates: list[Candidate]) -> None:
        adopt(self.member, candidates)

    def cost_bytes(self, tensor: torch.Tensor) -> int:
        """What it counts for in a batch."""
        return tensor.nbytes

    def name_of(self, module: Module, name: str) -> str:
        return f"{type(module).__name__}.{name}"

    def _on_module(self, module: Module, _name: str, _child: Module | None) -> None:
        if threading.get_ident() == self._thread:
            self.modules[id(module)] = module

    def _on_parameter(self, module: Module, name: str, parameter: torch.Tensor | None) -> None:
        if parameter is None or threading.get_ident() != self._thread:
            return
        self.modules[id(module)] = module
        if parameter.is_meta or member_of(parameter) is not None:
            return
        is_packed = formats.is_packed(parameter)
        if not (is_packed or (is_plain(parameter) and parameter.dtype in DTYPES)):
            return
        if parameter.numel() == 0:
            return
        full_name = self.name_of(module, name)
        if self._arrived_bytes >= self._batch_bytes and parameter not in self._waiting:
            self._adopt_waiting(module)
        if is_packed:
            self._layers[id(module)] = module
        else:
            self._waiting[parameter] = full_name
        self._arrived_bytes += self.cost_bytes(parameter)

    def _adopt_waiting(self, growing: Module) -> None:
        newest = {
            id(one) for one in list(_torch.own_parameters(growing).values())[-_LAYER_PARAMETERS:]
        }
        # A write through another tensor over the same memory has to arrive, so such ones wait.
        ready = [
            Candidate.of(name, parameter, self.member.config, parameter.dtype)
            for parameter, name in self._waiting.items()
            if id(parameter) not in newest
            and parameter.dtype in DTYPES
            and parameter.numel() > 0
            and not parameter.is_meta
            and _torch.storage_users(parameter.untyped_storage()) == 1
        ]
        for candidate in ready:
            del self._waiting[candidate.values]
        self._arrived_bytes = sum(
            self.cost_bytes(one) for one in self._waiting if id(one) in newest
        )
        layers = [self._layers.pop(key) for key in list(self._layers) if key != id(growing)]
        with torch.inference_mode(False), torch.no_grad():
            packed = [
                one
                for layer in layers
                if formats.unknown_format(layer) is None
                for one in packed_of(layer, functools.partial(self.name_of, layer))
            ]
            self.adopt(ready + merge_aliases(packed))
            for layer in layers:
                formats.settle_on(layer, self.member.session.device)
            if packed:
                self.member.session.aliases.settle()

    def _to_convert(self, model: Module, excluded: set[int]) -> list[Candidate]:
        candidates: dict[Record, Candidate] = {}
        type_of = compute_types(model, self.member.config, excluded)
        for name, parameter in model.named_parameters():
            record = record_of(parameter)
            if record is None or record.member is not self.member or parameter in EXCLUDED:
                continue
            record.name = name
            if record.is_packed:
                continue
            candidate = candidates.setdefault(
                record, Candidate.of(name, parameter, self.member.config, type_of(parameter))
            )
            if candidate.values is not parameter:
                candidate.parameters.append(parameter)
            candidate.excluded |= id(parameter) in excluded
        return [
            one
            for one in candidates.values()
            if one.excluded or one.layout.dtype != one.values.dtype or len(one.parameters) > 1
        ]

    def _batches(self, candidates: list[Candidate]) -> Iterator[list[Candidate]]:
        batch, size_bytes = [], 0
        for candidate in candidates:
            batch.append(candidate)
            size_bytes += candidate.values.nbytes
            if size_bytes >= self._batch_bytes:
                yield batch
                batch, size_bytes = [], 0
        yield batch
