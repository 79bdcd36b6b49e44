"""Notices when a micro-batch changes something that another could read.

Running statistics, a cache that is passed from batch to batch, a router's loss left on its module,
an adapter that is switched off for a while: each is right only in the plain order. All are a change
to something that the model or the user's function can reach. So that is walked once for a step,
and compared by identity before the baton passes.
"""

import functools
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from tierflow import _torch
from tierflow._runtime.session import Session
from tierflow._turns.generators import state_bytes

Tensor = torch.Tensor
Module = torch.nn.Module

_DEPTH = 5  # Counted from the nearest module or root.
_MOST_ITEMS = 1024  # Of a larger container, only the length is watched.
_MOST_ELEMENTS = 1 << 20  # Of a real tensor whose values are compared.
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Their objects hold nothing that a loss depends on, or change by themselves.
_UNWATCHED = sys.stdlib_module_names | {"torch", "tierflow", "numpy", "tqdm", "rich", "wandb"}
_UNWATCHED -= {"__main__"}
_EMPTY = object()


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def is_harmless_hook(hook: object) -> bool:
    """Ours, and those of transformers and PEFT that are known to keep nothing."""
    hook = getattr(hook, "func", hook)
    name = getattr(hook, "__name__", "")
    is_known = name.startswith(("output_capturing_hook", "make_inputs_require_grad"))
    return _package(hook) == "tierflow" or (
        is_known and _package(hook) in ("transformers", "peft", "trl")
    )


def hook_in_the_way(modules: Mapping[Module, str], parameters: Iterable[Tensor]) -> str | None:
    """What a hook keeps may be anywhere, so one that we do not know rules turns out."""
    if not all(map(is_harmless_hook, _torch.global_module_hooks())):
        return "there is a hook on all modules"
    for module, name in modules.items():
        for table in _torch.module_hooks(module):
            if table and not all(map(is_harmless_hook, table.values())):
                return f"{name} has a hook"
    for parameter in parameters:
        if not all(map(is_harmless_hook, _torch.gradient_hooks(parameter).values())):
            return "a parameter has a post-accumulate hook"
    return None


class _Container(NamedTuple):
    name: str
    live: Any  # A dict, list, deque or set.
    copy: Any


class _Variable(NamedTuple):
    name: str
    get: Callable[[], Any]
    set: Callable[[Any], object] | None
    value: Any


class Reach(NamedTuple):
    """All that `roots` lead to, but for `unwatched` objects and attributes named in `ignored`."""

    roots: Mapping[str, object]
    unwatched: Sequence[object] = ()
    ignored: Collection[str] = ()


class Watch:
    """With `compares_values`, it also sees a write through `data`, which leaves no other trace."""

    def __init__(self, session: Session, reach: Reach, compares_values: bool = False) -> None:
        roots, unwatched, ignored = reach
        self.modules: dict[Module, str] = {}
        self._ignored = {*ignored, _torch.AROUND}  # Blocks come and go with the plan.
        self._containers: list[_Container] = []
        self._variables: list[_Variable] = []
        self._tensors: list[Tensor] = []
        self._tensor_names: list[str] = []
        self._seen = {id(one): one for one in unwatched}
        self._pending = deque((name, root, _DEPTH) for name, root in roots.items())
        while self._pending:
            self._visit(*self._pending.popleft())
        for name, get, set_it in _switches():
            self._variables.append(_Variable(name, get, set_it, get()))
        self._watch_weights(session)

        self._marks = self._tensor_marks()
        self._values = [
            (f"{name}.{key}", one, one.detach().clone())
            for module, name in (self.modules.items() if compares_values else ())
            for key, one in (_torch.own_buffers(module) | _torch.own_parameters(module)).items()
            if type(one) in (Tensor, torch.nn.Parameter)
            and one.layout == torch.strided
            and not one.is_meta
            if one.numel() <= _MOST_ELEMENTS
        ]
        self._views = [_items(one.live) for one in self._containers]
        self._last_items = list(itertools.chain.from_iterable(self._views))
        self._last_change: str | None = None

    def flags(self) -> int:
        """Differs after a change of mode, such as `eval()`, checkpointing or unfreezing."""
        attributes = itertools.chain.from_iterable(vars(one).values() for one in self.modules)
        switches = [one for one in attributes if type(one) is bool]
        return hash((*switches, *(one.requires_grad for one in self.parameters())))

    def parameters(self) -> list[Tensor]:
        tables = map(_torch.own_parameters, self.modules)
        found = {id(one): one for table in tables for one in table.values() if one is not None}
        return list(found.values())

    def change(self) -> str | None:
        """The name of something that is not as it was."""
        items = list(itertools.chain.from_iterable(self._views))
        last = self._last_items
        if len(items) != len(last) or not all(map(operator.is_, items, last)):
            self._last_items = items
            self._last_change = next(filter(None, map(self._change_in, self._containers)), None)
        if self._last_change:
            return self._last_change
        for name, get, _, value in self._variables:
            if (now := get()) is not value and not _is_same(value, now):
                return name
        if (marks := self._tensor_marks()) != self._marks:
            places = zip(self._tensor_names, marks, self._marks, strict=True)
            return next(name for name, new, old in places if new != old)
        return None

    def overwritten(self) -> str | None:
        return next((name for name, one, old in self._values if not _is_equal(one, old)), None)

    def undo(self) -> Callable[[], None]:
        """Puts back all but what was written into tensors. The result makes the changes again."""
        steps: list[tuple[Callable[[Any], object], Any, Any]] = []
        for one in self._containers:
            if isinstance(one.live, dict):
                for key in self._changed_keys(one):
                    old, new = one.copy.get(key, _EMPTY), one.live.get(key, _EMPTY)
                    steps.append((functools.partial(_put, one.live, key), old, new))
            elif self._change_in(one):
                steps.append((functools.partial(_refill, one.live), one.copy, _copy(one.live)))
        for _, get, set_it, value in self._variables:
            if set_it is not None and not _is_same(value, now := get()):
                steps.append((set_it, value, now))
        for tensor, (_, requires_grad) in zip(self._tensors, self._marks, strict=True):
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                steps.append((tensor.requires_grad_, requires_grad, not requires_grad))
        for set_it, old, _ in steps:
            set_it(old)

        def redo() -> None:
            for set_it, _, new in steps:
                set_it(new)

        return redo

    def _watch_weights(self, session: Session) -> None:
        count = functools.partial(getattr, session, "weight_changes")
        self._variables.append(_Variable("a weight", count, None, count()))

    def _tensor_marks(self) -> list[tuple[int, bool]]:
        return list(map(_torch.version_and_requires_grad, self._tensors))

    def _change_in(self, container: _Container) -> str | None:
        name, live, copy = container
        if len(live) == len(copy) and all(map(operator.is_, _items(live), _items(copy))):
            return None
        if not isinstance(live, dict):
            return None if _is_same(copy, _copy(live)) or _is_log(copy, live) else name
        return next((_name_of(name, key) for key in self._changed_keys(container)), None)

    def _changed_keys(self, container: _Container) -> Iterator[Any]:
        _, live, copy = container
        for key in {**copy, **live}:
            old, new = copy.get(key, _EMPTY), live.get(key, _EMPTY)
            if key not in self._ignored and not _is_same(old, new):
                yield key

    # The walk. It is breadth first, so that everything gets its shortest name.

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, _ATOMS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Module):
            self._visit_module(name, value)
        elif isinstance(value, Tensor):
            if not value.is_inference():
                self._tensors.append(value)
                self._tensor_names.append(name)
        elif depth == 0:
            return
        elif isinstance(value, dict | list | deque | set | tuple):
            self._visit_container(name, value, depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, MethodType):
            self._follow(name, [("", value.__self__), ("", value.__func__)], depth)
        elif isinstance(value, functools.partial):
            self._follow(name, [("", value.func), ("", value.args), ("", value.keywords)], depth)
        elif isinstance(value, type):
            self._visit_class(value, depth)
        elif state := _state_of_generator(value):
            self._variables.append(_Variable(name, state, None, state()))
        elif _package(type(value)) not in _UNWATCHED or isinstance(value, SimpleNamespace):
            if isinstance(attributes := getattr(value, "__dict__", None), dict):
                self._visit_container(name, attributes, depth)
            if callable(value):
                self._follow(name, [("", type(value).__call__)], depth)

    def _follow(self, name: str, items: Iterable[tuple[object, object]], depth: int) -> None:
        for key, value in items:
            if not isinstance(value, _ATOMS) and key not in self._ignored:
                self._pending.append((_name_of(name, key), value, depth - 1))

    def _visit_module(self, name: str, module: Module) -> None:
        self.modules[module] = name
        attributes = vars(module)
        tables = _torch.own_parameters(module), _torch.own_buffers(module)
        for one in (attributes, *tables, *_torch.module_hooks(module)[:2]):
            self._containers.append(_Container(name, one, dict(one)))
        own = [(key, one) for key, one in attributes.items() if key not in _torch.MODULE_ATTRIBUTES]
        for items in (own, *(table.items() for table in tables), module.named_children()):
            self._follow(name, items, _DEPTH + 1)
        self._follow(name, [("", type(module))], _DEPTH + 1)

    def _visit_container(self, name: str, container: Any, depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            if not (isinstance(container, list) and _is_figure(container[-1])):
                self._variables.append(_Variable(name, container.__len__, None, len(container)))
            return
        copy = _copy(container)
        if not isinstance(container, tuple):
            self._containers.append(_Container(name, container, copy))
        self._follow(name, copy.items() if isinstance(copy, dict) else enumerate(copy), depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        code = function.__code__
        if _package(function) not in _UNWATCHED:
            names = _names_in(code)
            self._visit_names(function.__globals__, names, depth)
            for one in map(function.__globals__.get, names):
                if isinstance(one, ModuleType) and one.__name__.split(".")[0] not in _UNWATCHED:
                    self._visit_names(vars(one), names, depth)
            self._follow(function.__name__, [("", function.__defaults__)], depth)
        # A decorator may be anybody's, and its closure leads to the user's function.
        is_ours = str(function.__globals__.get("__name__")).partition(".")[0] in _UNWATCHED
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_ours:
                if isinstance(wrapped := _content(cell), FunctionType | MethodType):
                    self._follow(name, [("", wrapped)], depth + 1)
            else:
                put = functools.partial(setattr, cell, "cell_contents")
                self._watch(name, functools.partial(_content, cell), put, depth)

    def _visit_names(self, names: dict[str, Any], used: Iterable[str], depth: int) -> None:
        for name in used:
            if name in names and not isinstance(names[name], ModuleType):
                get = functools.partial(names.get, name, _EMPTY)
                self._watch(name, get, functools.partial(_put, names, name), depth)

    def _visit_class(self, kind: type, depth: int) -> None:
        if _package(kind) in _UNWATCHED:
            return
        self._follow(kind.__name__, (("", base) for base in kind.__bases__), depth + 1)
        for key, value in list(vars(kind).items()):
            if key == "forward":
                self._follow(kind.__name__, [(key, value)], depth)
            elif not (key.startswith("__") or callable(value) or hasattr(value, "__get__")):
                get = functools.partial(vars(kind).get, key)
                self._watch(f"{kind.__name__}.{key}", get, functools.partial(setattr, kind, key), 2)

    def _watch(
        self, name: str, get: Callable[[], Any], put: Callable[[Any], object], depth: int
    ) -> None:
        self._variables.append(_Variable(name, get, put, value := get()))
        self._follow(name, [("", value)], depth)


def _switches() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], object]]]:
    """PyTorch's global settings that code changes for a while. They are not each thread's own."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    for kind in ("flash", "mem_efficient", "math", "cudnn"):
        get, put = getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp")
        yield "the attention backends", get, put
    yield "the default dtype", torch.get_default_dtype, torch.set_default_dtype
    for owner, key in ((cudnn, "enabled"), (cudnn, "deterministic")):
        yield key, functools.partial(getattr, owner, key), functools.partial(setattr, owner, key)


def _state_of_generator(value: Any) -> Callable[[], bytes] | None:
    """For one of the user's own, whose draws the order would deal out differently."""
    if isinstance(value, torch.Generator) and value is not torch.default_generator:
        return lambda: state_bytes(value.get_state())
    if isinstance(value, random.Random):
        return lambda: state_bytes(value.getstate())
    if _package(type(value)) == "numpy" and hasattr(value, "bit_generator"):
        return lambda: state_bytes(value.bit_generator.state)
    return None


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _name_of(owner: str, key: object) -> str:
    if key == "":
        return owner
    return f"{owner}.{key}" if isinstance(key, str) else f"{owner}[{key!r}]"


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _put(table: dict[Any, Any], key: object, value: object) -> None:
    if value is _EMPTY:
        table.pop(key, None)
    else:
        table[key] = value


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _is_equal(tensor: Tensor, old: Tensor) -> bool:
    return (tensor.dtype, tensor.device) == (old.dtype, old.device) and tensor.equal(old)


def _is_same(old: Any, new: Any) -> bool:
    """Code that restores a setting often makes an equal object in the place of the old one."""
    if old is new or (_is_nothing(old) and _is_nothing(new)):
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, functools.partial):
        return _is_same((old.func, old.args, old.keywords), (new.func, new.args, new.keywords))
    if isinstance(old, dict):
        return _is_same(list(old.items()), list(new.items()))
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return isinstance(old, (*_ATOMS, MethodType)) and bool(old == new)


def _is_nothing(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_nothing, value))
    is_hook = isinstance(value, FunctionType) and is_harmless_hook(value)
    return value is _EMPTY or is_hook or isinstance(value, RemovableHandle)


def _is_log(old: list[Any], new: Any) -> bool:
    """Whether figures have only been appended, which the micro-batches do in their order."""
    return (
        isinstance(new, list)
        and len(new) > len(old)
        and all(map(operator.is_, old, new))
        and all(map(_is_figure, new[len(old) :]))
    )


def _is_figure(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not value.requires_grad
    if isinstance(value, dict | tuple):
        return all(map(_is_figure, _items(value)))
    return isinstance(value, _ATOMS)
