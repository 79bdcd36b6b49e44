"""The one mechanism by which tierflow changes other libraries.

`_integrations/table.py` lists the changes. They are made when the first model is offloaded, or
when their library is imported after that, and are undone with the last offloaded model.
"""

import functools
import importlib.abc
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tierflow._core import UsageError

# Called with the stock function, and then the call's own arguments.
Wrapper = Callable[..., Any]
Undo = Callable[[], object]


@dataclass(frozen=True)
class Patch:
    """A function, method or property that gets a wrapper.

    `parameters` are the leading ones that the wrapper relies on. If they have changed or the target
    is gone, a call that involves an offloaded model raises instead: a call of `entry`, which is the
    public way to the target, or else of the target itself. A row without a wrapper gets one for a
    while, from `during`. `on_offload` revises what the target did to a model before it was ours.
    """

    module: str
    name: str
    parameters: str
    wrapper: Wrapper | None = None
    entry: str | None = None
    on_offload: Callable[[Any], None] | None = None

    def fault(self) -> str | None:
        """What is wrong with the target. Its module must be imported."""
        target, wanted = _find(self.module, self.name)[2], self.parameters.split()
        if target is None:
            problem = "is gone"
        elif wanted and list(inspect.signature(target).parameters)[: len(wanted)] != wanted:
            problem = f"no longer starts with the parameters ({', '.join(wanted)})"
        else:
            return None
        library = self.module.partition(".")[0]
        version = getattr(sys.modules[library], "__version__", "of an unknown version")
        return (
            f"{library} {version} cannot do this for an offloaded model: {self.module}.{self.name} "
            f"{problem}; upgrade tierflow, or install an earlier {library}"
        )


@dataclass(frozen=True)
class Hook:
    """A change through a library's own registry. `install` returns what undoes it."""

    name: str
    install: Callable[[], Undo]


_table: list[Patch | Hook] = []
_involves_ours: Callable[[Iterable[Any]], bool] = any
_lock = threading.RLock()
_holders = 0
_applied = ExitStack()


def declare(table: Sequence[Patch | Hook], involves_ours: Callable[[Iterable[Any]], bool]) -> None:
    """`involves_ours` says whether a call's arguments involve an offloaded model."""
    global _involves_ours
    _table[:], _involves_ours = table, involves_ours


def hold() -> None:
    """Keeps the table applied until the matching `release`."""
    global _holders
    with _lock:
        _holders += 1
        if _holders > 1:
            return
        for row in _table:
            if isinstance(row, Hook):
                _applied.callback(row.install())
        watcher = _ImportWatcher({row.module for row in _table if isinstance(row, Patch)})
        for module in watcher.modules & sys.modules.keys():
            _apply(module)
        # A new list each time, since an import may be walking the old one.
        sys.meta_path = [watcher, *sys.meta_path]
        _applied.callback(watcher.leave)


def release() -> None:
    global _holders
    with _lock:
        _holders -= 1
        if _holders == 0:
            _applied.close()


def adapt(model: Any) -> None:
    """Call it for each model that is offloaded."""
    for row in _table:
        if isinstance(row, Patch) and row.on_offload is not None:
            row.on_offload(model)


@contextmanager
def during(name: str, wrapper: Wrapper) -> Iterator[None]:
    """Applies the row of that name inside the block, for calls on this thread."""
    (row,) = (row for row in _table if isinstance(row, Patch) and row.name == name)
    importlib.import_module(row.module)
    if fault := row.fault():
        raise UsageError(fault)
    thread = threading.get_ident()

    def on_this_thread(stock: Any, /, *args: Any, **options: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(stock, *args, **options)
        return stock(*args, **options)

    undo = _wrap(row.module, row.name, on_this_thread)
    try:
        yield
    finally:
        undo()


def _apply(module: str) -> None:
    for row in _table:
        if not isinstance(row, Patch) or row.module != module or row.wrapper is None:
            continue
        name, wrapper = row.name, row.wrapper
        if fault := row.fault():
            name, wrapper = row.entry or row.name, functools.partial(_refuse, fault)
        if _find(module, name)[2] is not None:
            _applied.callback(_wrap(module, name, wrapper))


def _refuse(fault: str, stock: Any, /, *args: Any, **options: Any) -> Any:
    if _involves_ours([*args, *options.values()]):
        raise UsageError(fault)
    return stock(*args, **options)


def _find(module: str, name: str) -> tuple[Any, str, Any]:
    """The owner, the attribute and its value, which is None if it is gone."""
    *path, attribute = name.split(".")
    owner: Any = sys.modules[module]
    for part in path:
        owner = getattr(owner, part, None)
    return owner, attribute, getattr(owner, attribute, None)


def _wrap(module: str, name: str, wrapper: Wrapper) -> Undo:
    owner, attribute, stock = _find(module, name)
    is_inherited, active = attribute not in vars(owner), True

    function: Any = stock.fget if isinstance(stock, property) else stock

    @functools.wraps(function, updated=() if isinstance(stock, type) else ("__dict__",))
    def call(*args: Any, **options: Any) -> Any:
        return wrapper(function, *args, **options) if active else function(*args, **options)

    wrapped = stock.getter(call) if isinstance(stock, property) else call

    def undo() -> None:
        """If another library has wrapped ours since, ours stays there and only forwards."""
        nonlocal active
        active = False
        if vars(owner).get(attribute) is not wrapped:
            return
        if is_inherited:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, stock)

    setattr(owner, attribute, wrapped)
    return undo


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, modules: set[str]) -> None:
        self.modules = modules

    def find_spec(self, name: str, *args: Any, **options: Any) -> ModuleSpec | None:
        if name in self.modules and self in sys.meta_path:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if (spec := finder.find_spec(name, *args, **options)) is not None:
                    spec.loader = _ThenApply(spec.loader)  # type: ignore[assignment]
                    return spec
        return None

    def leave(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


class _ThenApply:
    """A module's loader, which also applies the module's rows."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        with _lock:
            if _holders:
                hold()  # A collection meanwhile must not undo half of it.
                try:
                    _apply(module.__spec__.name)
                finally:
                    release()
