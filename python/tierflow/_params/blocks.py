"""Finds the modules whose weights are leased together, and wraps their calls.

A block is an element of a `ModuleList` or `Sequential`, such as a decoder layer, or any other small
module with parameters, such as the embedding. A module that holds a stack of layers is a block
only of its own parameters. So is one that the window cannot take whole: its parts then take over.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from tierflow import _torch
from tierflow._config.settings import Config
from tierflow._core import ConfigError, Field
from tierflow._params.formats import named_hidden_parts
from tierflow._params.leased import switches
from tierflow._params.loans import Visit
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Member, Session
from tierflow._tensor.handle import Handle, field_handle

Tensor = torch.Tensor
# By name. They are weakly held, so that one which is replaced gives its room back.
Weight = Callable[[], Tensor | None]
Weights = dict[str, Weight]

# A module outside any list is a block if it has no more than this, or a quarter of the model.
_SMALL_BYTES = 1 << 20
_NEW_CALLS = 2


class Block:
    """`finder` is set if it may hand its work to its parts."""

    def __init__(
        self, module: Module, session: Session, whole: bool, finder: "_Finder | None" = None
    ) -> None:
        self.session = session
        self._module = weakref.ref(module)
        self._finder = finder
        self._own = _own_weights(module)
        self._all = dict(_weights(module)) if whole else self._own
        # Its lease leaves room for others, unless nothing else could serve it.
        self._must_fit = finder is not None or not whole
        self._is_stock = type(module) is torch.nn.Linear or (
            type(module) is torch.nn.Embedding and module.max_norm is None
        )
        tables = (one for one in module.modules() if isinstance(one, torch.nn.Embedding))
        self._tables = {id(one.weight) for one in tables}
        self.calls_others = not whole  # Whether another block's call has begun inside its own.
        self.made_real: Sequence[weakref.ref[Tensor]] = ()  # By its last call.
        self.is_split = False
        self._plan_number = -1
        self._calls = 0
        self._choose(self._all)

    @property
    def records(self) -> list[Record]:
        return [record for record in map(record_of, _alive(self._weights)) if record]

    @property
    def is_trusted(self) -> bool:
        """Whether it is one op of PyTorch's own, which writes nothing and saves what it needs."""
        module = self._module() if self._is_stock else None
        return not (module is None or "forward" in vars(module) or _torch.has_forward_hooks(module))

    def uses_a_table(self) -> bool:
        """Whether it is an embedding, or a head that is tied to one."""
        return bool(self._tables) or any(record.is_table for record in self.records)

    def wanted(self, plan_number: int, whole: bool) -> Sequence[Tensor]:
        """Without `whole`, experts stay handles, since `generate` uses few of them for a token."""
        self._follow_plan(plan_number)
        return _alive(self._weights if whole else self._without_experts)

    def wanted_in_backward(self) -> Sequence[Tensor]:
        """A lookup's gradient does not need the table."""
        return _alive(self._without_tables)

    def hook(self) -> Callable[[object], None]:
        """For the gradient of the present call's output."""
        return functools.partial(self._on_gradient, self._chosen)

    @_torch.untraced
    def _on_gradient(self, chosen: Weights, _: object) -> None:
        """Backward needs the weights that forward had, even if a new plan has less room."""
        if chosen is not self._chosen:
            self._split(chosen is not self._all)
            self._choose(chosen)
            self._plan_number = -1
        self.session.blocks.reach(self)

    def is_new(self) -> bool:
        self._calls += 1
        return self._calls <= _NEW_CALLS

    def attributes(self) -> list[Any]:
        """Where its modules may have kept a view of a weight."""
        module = self._module()
        return [vars(one) for one in module.modules()] if module else []

    def keep_whole(self) -> None:
        """Parts with leases of their own would break a compiled graph."""
        if self._finder is not None:
            self._split(False)
            self._finder, self._must_fit = None, False
            self._choose(self._all)

    def _follow_plan(self, plan_number: int) -> None:
        if self._plan_number == plan_number or not self._must_fit:
            return
        if _torch.current_pass() != -1 and self._calls:  # A recomputation is as its forward was.
            return
        self._plan_number = plan_number
        fits = self._fits(self._all)
        self._split(not fits)
        self._choose(self._all if fits else self._own if self._fits(self._own) else {})

    def _fits(self, weights: Weights) -> bool:
        records = [record for record in map(record_of, _alive(weights.values())) if record]
        return self.session.fits_as_block([one for one in records if not one.member.closed])

    def _split(self, split: bool) -> None:
        module = self._module()
        if self._finder is None or module is None or split == self.is_split:
            return
        self.is_split = self.calls_others = split
        for child in module.children():
            if split:
                self._finder.visit(child, is_element=True)
            else:
                _forget_blocks(child, self.session)

    def _choose(self, weights: Weights) -> None:
        self._chosen, self._weights = weights, list(weights.values())
        self._without_experts = [one for name, one in weights.items() if "expert" not in name]
        self._without_tables = [one for one in self._weights if id(one()) not in self._tables]


class Call:
    """Stands around a module's call, outside its hooks and whatever has been compiled of it."""

    def __init__(self, module: Module, session: Session) -> None:
        self.session = session
        self.block: Block | None = None
        self.offloads_activations = False
        self.starts_pass = self.is_root = False
        self.compiled = _torch.call_of(module)
        self._checkpointed_with: object = None
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @_torch.untraced_itself
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = _torch.compiler_callback()
        compiler = self._compiler(given)
        saving, visit = self.enter((args, kwargs), self.compiled is not None, compiler)
        output = None
        try:
            if compiler is not given:
                _torch.set_compiler_callback(compiler)
            if self.compiled is None:
                output = _torch.plain_call(self._module(), *args, **kwargs)
            else:
                output = self.compiled(*args, **kwargs)
            return output
        finally:
            if compiler is not given:
                _torch.set_compiler_callback(given)
            self.leave(saving, visit, output)

    @_torch.untraced
    def _compiler(self, given: object) -> object:
        """A checkpoint around a block runs uncompiled, since the block breaks its graph. The block
        is then compiled as the rest of the model is, and in the same way for its recomputation."""
        blocks = self.session.blocks
        if _torch.current_pass() != -1:
            return given or self._checkpointed_with
        if given is None and blocks.compiler is not None and _is_checkpointed():
            self._checkpointed_with = blocks.compiler
            return blocks.compiler
        blocks.compiler, self._checkpointed_with = given or None, None
        return given

    @_torch.untraced
    def enter(self, inputs: Any, is_compiled: bool, compiler: object) -> tuple[bool, Visit | None]:
        if self.starts_pass:
            self.session.card.begin_pass(inputs, self.is_root)
        saving = self.offloads_activations and self.session.activations.begin()
        if (block := self.block) is None:
            return saving, None
        try:
            self.session.blocks.order.before_forward(block, inputs)
            forward = vars(self._module()).get("forward")
            if is_compiled := is_compiled or _torch.is_compiled_function(forward):
                block.keep_whole()
            return saving, self.session.blocks.enter(block, is_compiled or compiler is not None)
        except BaseException:
            self.leave(saving, None, None)
            raise

    @_torch.untraced
    def leave(self, saving: bool, visit: Visit | None, output: Any) -> None:
        try:
            if self.block is not None:
                self.session.blocks.order.after_forward(self.block, output)
            if visit is not None:
                self.session.blocks.leave(visit, output)
        finally:
            if saving:
                self.session.activations.end()


class CompiledCall:
    """Stands around the wrapper that `torch.compile` makes, and does what the module's would."""

    def __init__(self, wrapper: Module) -> None:
        self._wrapper = weakref.ref(wrapper)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @_torch.untraced_itself
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        wrapper: Any = self._wrapper()
        module = _torch.uncompiled(wrapper)
        if not isinstance(call := _torch.call_of(module), Call):
            return _torch.plain_call(wrapper, *args, **kwargs)
        saving, visit = call.enter((args, kwargs), True, None)
        output = None
        try:
            _torch.set_call(module, call.compiled)
            output = _torch.plain_call(wrapper, *args, **kwargs)
            return output
        finally:
            _torch.set_call(module, call)
            call.leave(saving, visit, output)


def attach(member: Member, model: Module) -> None:
    """Finds the model's blocks anew."""
    session, config = member.session, member.config
    _forget_blocks(model, session)
    for module in model.modules():
        if _torch.uncompiled(module) is not module:
            _torch.set_call(module, CompiledCall(module))
    if config.activation_memory:
        # Trainers often call the parts of a model, and never the whole.
        for module in (model, *model.children()):
            _call_for(_torch.uncompiled(module), session).offloads_activations = True
    for module in session.card.starts_of_passes(_torch.uncompiled(model)):
        call = _call_for(_torch.uncompiled(module), session)
        call.starts_pass, call.is_root = True, module is _torch.uncompiled(model)
    member.at_close(model, lambda one: _detach(one, session))
    if config.blocks == ():
        return
    try:
        switches()
    except LookupError as error:
        problem = f"blocks cannot be leased with PyTorch {torch.__version__}: {error}"
        if config.blocks:
            raise ConfigError(problem) from None
        session.note_once("blocks", f"{problem}; every op on a weight goes through Python")
        return
    for module in _named(model, config.blocks or ()):
        _call_for(module, session).block = Block(module, session, whole=True)
    if config.blocks is None:
        _Finder(session, model).visit(model, is_element=False)


def keep_outside(module: Module, compile_it: Callable[[], object]) -> None:
    """`module.compile()` takes the place of the module's `Call`, which has to stand around it."""
    call = _torch.call_of(module)
    compile_it()
    if isinstance(call, Call):
        call.compiled = _torch.call_of(module)
        _torch.set_call(module, call)


class _Finder:
    def __init__(self, session: Session, model: Module) -> None:
        self._session = session
        self._most_bytes = max(_size_bytes(model) // 4, _SMALL_BYTES)

    def visit(self, module: Module, is_element: bool) -> None:
        module, session = _torch.uncompiled(module), self._session
        if not (size_bytes := _size_bytes(module)):
            return
        is_called = type(module).forward is not Module.forward or "forward" in vars(module)
        has_parts = len(_own_weights(module)) < sum(1 for _ in _weights(module))
        if is_element:
            is_whole = not _has_stack(module)
        else:
            has_list = any(isinstance(one, ModuleList | Sequential) for one in module.modules())
            is_whole = not has_parts or (not has_list and size_bytes <= self._most_bytes)
        if is_called and is_whole:
            block = Block(module, session, True, self if has_parts else None)
            _call_for(module, session).block = block
            return
        if is_called and _own_weights(module):
            _call_for(module, session).block = Block(module, session, whole=False)
        for child in module.children():
            self.visit(child, isinstance(module, ModuleList | Sequential | ModuleDict))


def _is_checkpointed() -> bool:
    pack, _ = _torch.saved_hooks() or (None, None)
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def _has_stack(module: Module) -> bool:
    """Whether it holds a list of like modules with parts, other than experts."""
    for name, one in module.named_modules():
        if isinstance(one, ModuleList | Sequential) and "expert" not in name:
            layers = (_torch.uncompiled(child) for child in one.children())
            kinds = Counter(type(layer) for layer in layers if _is_layer(layer))
            if any(count > 1 for count in kinds.values()):
                return True
    return False


def _is_layer(module: Module) -> bool:
    has_adapter = hasattr(module, "base_layer")
    return not has_adapter and any(map(_size_bytes, module.children()))


def check_patterns(models: Sequence[Module], config: Config) -> None:
    for pattern in config.blocks or ():
        if models and not any(_named(model, [pattern]) for model in models):
            example = [name for name, _ in models[0].named_modules()][-1]
            raise ConfigError(
                f"blocks={pattern!r} matches no module; a pattern is a module's name such as "
                f"{example!r}, in which * stands for any text"
            )


def _named(model: Module, patterns: Sequence[str]) -> list[Module]:
    """The outermost modules that match. A wrapper may have put a prefix before the names."""
    matches = {
        name: _torch.uncompiled(module)
        for name, module in model.named_modules()
        if any(fnmatchcase(f".{name}", f"*.{pattern}") for pattern in patterns)
    }
    return [one for name, one in matches.items() if matches.keys().isdisjoint(_ancestors(name))]


def _ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _weights(module: Module) -> Iterator[tuple[str, Weight]]:
    """Two parameters over one memory have a storage each, so they stay handles."""
    for name, one in chain(
        module.named_parameters(), module.named_buffers(), named_hidden_parts(module)
    ):
        if isinstance(one, Handle) and (record := record_of(one)) and not record.is_shared:
            yield name, _any_handle_of(record) if record.stays_handle else weakref.ref(one)


def _any_handle_of(record: Record) -> Weight:
    """A wrapper subclass gets new inner tensors at each `model.to`, over the same records."""
    reference = weakref.ref(record)
    return lambda: field_handle(one, Field.weight) if (one := reference()) else None


def _alive(weights: Iterable[Weight]) -> list[Tensor]:
    return [weight for one in weights if (weight := one()) is not None]


def _own_weights(module: Module) -> Weights:
    """Lists of parameters are never called, so theirs count as the module's."""
    lists = torch.nn.ParameterList | torch.nn.ParameterDict
    owners = ["", *(name for name, one in module.named_children() if isinstance(one, lists))]
    return {name: one for name, one in _weights(module) if name.rpartition(".")[0] in owners}


def _size_bytes(module: Module) -> int:
    return sum(one.nbytes for one in _alive(one for _, one in _weights(module)))


def _call_for(module: Module, session: Session) -> Call:
    call = _torch.call_of(module)
    if not isinstance(call, Call):
        _torch.set_call(module, call := Call(module, session))
    call.session = session
    return call


def _calls_in(model: Module, session: Session) -> Iterator[tuple[Module, Call]]:
    for module in model.modules():
        if isinstance(call := _torch.call_of(module), Call) and call.session is session:
            yield module, call


def _forget_blocks(model: Module, session: Session) -> None:
    for module, call in _calls_in(model, session):
        call.block = None
        if not (call.offloads_activations or call.starts_pass):
            _torch.set_call(module, call.compiled)


def _detach(model: Module, session: Session) -> None:
    for module, call in _calls_in(model, session):
        _torch.set_call(module, call.compiled)
    for module in model.modules():
        if isinstance(_torch.call_of(module), CompiledCall):
            _torch.set_call(module, None)
