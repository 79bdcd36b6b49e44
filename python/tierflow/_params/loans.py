"""Makes the weights of a block real, for its forward and again for its backward.

A parameter keeps one storage for life. A lease points that storage at the window, and between
leases any use of it raises. In forward, the parameter also stops being a handle, so no op goes
through Python, and kernels and compilers see an ordinary tensor. It stays the same object, so
autograd, hooks and tied weights notice nothing.

What autograd saves of a weight lies in that storage. In backward, the block is leased again when a
gradient reaches its output, or at the latest when a saved view of one of its weights is unpacked,
and stays leased until the next block is. Where it cannot be, that view becomes a handle.

One thread does this at a time. Once two have been seen at work together, all use handles.
"""

import functools
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch

from tierflow import _torch
from tierflow._core import CapacityError
from tierflow._params.gradients import Waiting
from tierflow._params.leased import (
    Leased,
    Loan,
    lendable,
    pack_in_place,
    switches,
    unpack_in_place,
    weight_under,
)
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session
from tierflow._tensor.handle import Handle, make_handle
from tierflow._tensor.pointers import release_finished

if TYPE_CHECKING:
    from tierflow._params.blocks import Block

Tensor = torch.Tensor

# A branch that leads to no loss keeps its views for good, and must not fill the window.
_MOST_LINGERING = 2


class Visit:
    """One forward call of a block."""

    __slots__ = ("block", "first_node", "has_hooks", "loans", "real")

    def __init__(self, block: "Block", loans: list[Loan]) -> None:
        self.block, self.loans = block, loans
        self.real: list[Any] = []
        self.has_hooks = False
        self.first_node = _torch.next_node_number()


class _EndOfPass:
    """Autograd calls it after a backward pass, and drops it after one that has failed."""

    def __init__(self, leases: "Loans") -> None:
        self._leases, self._pass = leases, _torch.current_pass()

    def __call__(self) -> None:
        self._leases.end_pass(self._pass)

    __del__ = __call__


class Order:
    """Is told what the running micro-batch is about to do. `accumulate` lets it wait there."""

    def before_forward(self, block: "Block", inputs: Any) -> None: ...
    def after_forward(self, block: "Block", output: Any) -> None: ...
    def before_backward(self, loss: Tensor) -> None: ...
    def before_gradient(self, parameter: Tensor) -> None: ...


class Loans:
    """A session's leased blocks."""

    def __init__(self, session: Session) -> None:
        self.order = Order()
        self.plan_number = 0  # Changes whenever the window may have.
        self.compiler: object = None  # `torch.compile`'s, as last seen outside a checkpoint.
        self.gradients = Waiting()
        self._notes = session.notes
        self._loans: list[Loan] = []
        # By id, each real parameter with the tensors that count writes to it, and their counts.
        self._real: dict[int, list[tuple[Any, int]]] = {}
        self._held: dict[Block, list[Loan]] = {}  # For backward.
        self._real_in_backward: list[Any] = []
        self._views: dict[Loan, list[int]] = {}  # As they were before a recomputation.
        self._lingering: list[Loan] = []  # Those of earlier blocks whose backward is not over.
        self._open: list[Block] = []  # Those in their forward call.
        self._node: object = None  # The last one that unpacked a weight.
        self._pass = -1
        self._thread: int | None = None
        self._is_shared = False
        self._is_paused = False
        self._lock = threading.RLock()

    # Threads

    def is_mine(self) -> bool:
        """Whether this thread may use blocks. It takes them over if they are free."""
        with self._lock:
            if self._is_shared or self._thread == threading.get_ident():
                return not self._is_shared
            # In this order, since a thread makes its loans while it is at work.
            if self._thread is None or not (_is_at_work(self._thread) or self._loans):
                self._thread = threading.get_ident()
                return True
            self._is_shared = True
            self._make_handles([watched[0][0] for watched in self._real.values()])
        self._notes["threads"] = "several threads use the model at once, so blocks are not leased"
        return False

    def lent(self, record: Record) -> Tensor | None:
        """The flat weight, if this thread has it leased."""
        return record.lent if self.is_mine() else None

    def may_hand_over(self) -> bool:
        """Not while a node needs a weight that has been unpacked or recomputed for it."""
        if any(map(self._has_new_views, self._views)):
            return False
        return self._node is None or self._node is not _torch.current_node()

    def hand_over(self) -> None:
        """The calling thread will do nothing until another has handed over in turn."""
        self._let_go()
        self._thread = None

    # Forward

    def enter(self, block: "Block", compiling: bool) -> Visit | None:
        if not self.is_mine():
            return None
        for outer in self._open:
            outer.calls_others = True
        in_backward = _torch.current_pass() != -1
        if in_backward and block not in self._held:
            self._make_room_to_hold()
        has_graph = torch.is_grad_enabled()
        parameters = block.wanted(self.plan_number, whole=has_graph or in_backward or compiling)
        # A lookup is one op anyway, and handles spare a tied weight a third copy of its gradient.
        if not compiling and block.is_trusted and block.uses_a_table():
            parameters = ()
        if not (loans := self._borrow(block, parameters)):
            return None
        visit = Visit(block, loans)
        self._open.append(block)
        try:
            if not has_graph or self._hook_saved_tensors(visit):
                # Autocast's copy of a real weight would live until backward. A handle's is lazy.
                if not compiling and torch.is_autocast_enabled(block.session.device.type):
                    parameters = [one for one in parameters if one.dtype != torch.float32]
                block.made_real = list(map(weakref.ref, parameters))
                visit.real = self._make_real(parameters)
        except BaseException:
            self.leave(visit, None)
            raise
        return visit

    def leave(self, visit: Visit, output: Any) -> None:
        block = visit.block
        try:
            self._open.remove(block)
            if visit.has_hooks:
                _torch.pop_saved_hooks()
            with self._lock:
                self._make_handles(visit.real)
            self._follow(visit, output)
            if block.is_new():
                self._follow(None, block.attributes())
            if _torch.current_pass() != -1:
                self._hold(block)  # This was a recomputation.
        finally:
            self._give_back(visit.loans)

    def watch(self, parameter: Tensor, alias: Tensor) -> None:
        if (watched := self._real.get(id(parameter))) is not None:
            watched.append((alias, _torch.version(alias)))

    def give_up(self, parameter: Any, values: Any) -> None:
        """Makes it a handle inside its block, since it is about to be set to `values`."""
        self._follow(None, values)
        with self._lock:
            self._make_handles([parameter])

    def _make_real(self, parameters: Sequence[Any]) -> list[Any]:
        make_plain, version = switches().make_plain, _torch.version
        with self._lock:
            if self._is_shared:
                return []
            real = [one for one in parameters if type(one) is Handle and one._source.loan]
            real = [one for one in real if not one._source.record.stays_handle]
            for one in real:
                make_plain(one)
                one.__class__ = Leased
                self._real[id(one)] = [(one, version(one))]
        return real

    def _make_handles(self, parameters: Sequence[Any]) -> None:
        make_subclass = switches().make_subclass
        for one in parameters:
            if (watched := self._real.pop(id(one), None)) is None:
                continue
            one.__class__ = Handle
            make_subclass(one)
            for tensor, version in watched:
                if _torch.version(tensor) != version:
                    one._source.loan.lent.note_write(one._source.record)

    def _follow(self, visit: Visit | None, value: Any, depth: int = 4) -> None:
        """Views of weights that leave become handles. The visit's block is leased in backward."""
        if type(value) is Tensor:
            if (source := weight_under(value)) is not None:
                value.__class__ = Handle
                vars(value)["_source"] = source
                switches().make_subclass(value)
            node = visit and _node_of(value)
            # What it only hands on, as T5 does its position bias, does not lead into it.
            if visit and node and _torch.node_number(node) >= visit.first_node:
                node.register_prehook(visit.block.hook())
        elif depth and isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._follow(visit, item, depth - 1)

    # Backward

    def reach(self, block: "Block") -> None:
        """A gradient has reached the block's output."""
        if block in self._held:
            return
        if not block.is_trusted:
            self._hold(block)
        # For a checkpoint inside it. What that recomputes is unpacked without notice, so the loans
        # stay for as long as there are more views of their weights than now.
        if block in self._held and not (block.calls_others or torch.is_grad_enabled()):
            self._views |= {
                loan: loan.views() for loan in self._held[block] if loan not in self._views
            }
            self._real_in_backward += self._make_real([one() for one in block.made_real])

    def is_in_backward(self) -> bool:
        """Whether this thread holds a block for backward, whose end takes what `gradients` has."""
        return bool(self._held) and self._thread == threading.get_ident() and not self._is_shared

    def gradient_arrives(self, record: Record) -> None:
        if self._real_in_backward:
            self.end_recomputation()
        if record in self.gradients.parameters and self._thread == threading.get_ident():
            self.gradients.take()  # So that the runtime makes the sum.

    def end_recomputation(self) -> None:
        """Hooks that step a parameter then find it a handle again."""
        if self._real_in_backward:
            with self._lock:
                real, self._real_in_backward = self._real_in_backward, []
                self._make_handles(real)

    def end_pass(self, number: int) -> None:
        if self._pass == number:
            self._let_go()

    def _hook_saved_tensors(self, visit: Visit) -> bool:
        if not _torch.saved_hooks_are_allowed():
            return False
        pack, unpack = _torch.saved_hooks() or (pack_in_place, unpack_in_place)
        if getattr(unpack, "func", None) != self._unpack:
            _torch.push_saved_hooks(pack, functools.partial(self._unpack, unpack))
            visit.has_hooks = True
        return True

    @_torch.untraced
    def _unpack(self, unpack: Callable[[Any], Tensor], packed: Any) -> Tensor:
        tensor = unpack(packed)
        if type(tensor) is not Tensor or (source := weight_under(tensor)) is None:
            return tensor
        # A graph that is built in backward would use the view at a time that nothing announces.
        if _torch.current_pass() != -1 and not torch.is_grad_enabled() and self.is_mine():
            if not self._holds(source) and (block := source.lender()) is not None:
                self._hold(block)
            self._node = _torch.current_node()
            if self._holds(source) and switches().is_pointed(_torch.own_storage(tensor)):
                return tensor
        geometry = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return make_handle(source, *geometry, tensor.dtype)

    def _holds(self, source: Any) -> bool:
        return any(source.loan in loans for loans in self._held.values())

    def _hold(self, block: "Block") -> None:
        if block in self._held:
            return
        if not self.is_mine():
            if self._thread == threading.get_ident():
                self._make_room_to_hold()
            return
        self._make_room_to_hold()
        wanted = block.wanted_in_backward()
        self._held[block] = self._borrow(block, wanted) or self._borrow_copies(block, wanted)
        if self._pass != _torch.current_pass():
            self._pass = _torch.current_pass()
            _torch.at_end_of_pass(_EndOfPass(self))

    def _make_room_to_hold(self) -> None:
        """What the running node has unpacked must stay."""
        if self._held and (self._node is None or self._node is not _torch.current_node()):
            self.end_recomputation()
            held, self._held, self._node = self._held, {}, None
            self._release_unused([*self._lingering, *itertools.chain(*held.values())])
            self.gradients.take()

    def _release_unused(self, loans: list[Loan]) -> None:
        self._lingering = list(filter(self._has_new_views, loans))[-_MOST_LINGERING:]
        self._views = {loan: self._views[loan] for loan in self._lingering}
        self._give_back([loan for loan in loans if loan not in self._views])

    def _has_new_views(self, loan: Loan) -> bool:
        before = self._views.get(loan)
        return before is not None and any(map(operator.gt, loan.views(), before))

    def _let_go(self) -> None:
        self._node, self._pass, self._views = None, -1, {}
        self._make_room_to_hold()
        self._release_unused(self._lingering)

    # Loans

    def _borrow(self, block: "Block", parameters: Sequence[Any]) -> list[Loan]:
        loans: dict[Loan, None] = {}
        missing = []
        for one in parameters:
            if (source := lendable(one)) is None:
                continue
            if source.loan is None:
                missing.append(one)
            else:
                loans[source.loan] = None
        new = []
        if missing:
            with suppress(CapacityError):
                new.append(Loan(missing, block))
        self._loans += new
        for loan in loans:
            loan.users += 1
        return [*loans, *new]

    def _borrow_copies(self, block: "Block", parameters: Sequence[Any]) -> list[Loan]:
        """For a window that has shrunk since forward, whose functions may have kept views."""
        loans = []
        for one in parameters:
            for loan in self._borrow(block, [one]):
                loan.lent.leave_the_window()
                loan.point()
                loans.append(loan)
        return loans

    def _give_back(self, loans: list[Loan]) -> None:
        for loan in loans:
            loan.users -= 1
            if loan.users == 0:
                self._loans.remove(loan)
                loan.close()

    def make_way(self) -> bool:
        """Frees the window for an op that needs all of it. False if that changes nothing."""
        release_finished()
        if self._thread != threading.get_ident():
            return False
        moved = [loan for loan in self._loans if loan.lent.leave_the_window()]
        for loan in moved:
            loan.point()
        return bool(moved)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For whatever changes or moves weights. Their blocks then go on with handles that have
        addresses, and views of them stay right."""
        release_finished()
        self.plan_number += 1
        if self._is_paused or not self._loans or self._thread != threading.get_ident():
            yield
            return
        with self._lock:
            self._make_handles([watched[0][0] for watched in self._real.values()])
        try:
            self._is_paused = True
            for loan in self._loans[:]:
                loan.close()
            yield
        finally:
            self._is_paused = False
            for loan in self._loans[:]:
                loan.parameters = [one for one in loan.parameters if lendable(one) is not None]
                if loan.parameters:
                    with suppress(CapacityError):
                        loan.open()


def _node_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # A view that was made under `no_grad`, and written since, has none.
        return None


def _is_at_work(thread: int) -> bool:
    """Whether it is inside a module's call, or in this file."""
    frame = sys._current_frames().get(thread)
    while frame is not None:
        if frame.f_code is _torch.MODULE_CALL or frame.f_globals is globals():
            return True
        frame = frame.f_back
    return False
