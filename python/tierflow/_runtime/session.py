"""One runtime, and the models that share it."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.utils.weak

from tierflow import _core, _patching
from tierflow._config.settings import Config, to_native
from tierflow._runtime import gpu
from tierflow._runtime.activations import Activations
from tierflow._runtime.aliases import Aliases
from tierflow._runtime.card import Card
from tierflow._runtime.hint import Hint
from tierflow._runtime.leases import Lease, Leases
from tierflow._runtime.ranks import Ranks, SeveralRanks
from tierflow._runtime.record import DTYPES, Record
from tierflow._runtime.saving import Saving
from tierflow._runtime.sources import buffer, current_stream
from tierflow._runtime.transport import Transport, find_group

if TYPE_CHECKING:
    from tierflow._params.loans import Loans

Module = torch.nn.Module

_MOST_PLANS_FOR_OPTIMIZERS = 8  # Between two steps.


class NewTensor(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def layout(self) -> torch.Tensor: ...
    @property
    def gradient_dtype(self) -> torch.dtype: ...
    def spec(self, config: Config) -> _core.TensorSpec: ...


class Session:
    """Lives as long as any tensor that refers to it."""

    def __init__(self, config: Config, make_blocks: "Callable[[Session], Loans]") -> None:
        self.config = config
        group = find_group(config)
        native = to_native(config)
        wants_gpu = config.device not in ("cpu", "sim")
        # It also empties PyTorch's cache, which must not count against a default budget.
        why_not = gpu.obstacle(native.device) if wants_gpu else None
        if why_not is not None:
            # The other ranks would stay on their GPUs.
            if config.device != "auto" or (group is not None and native.device != "cpu"):
                raise type(why_not)(f'{why_not}; pass device="cpu" to train without a GPU')
            native.device = "cpu"
        self.device = torch.device("cpu" if native.device == "sim" else native.device)
        self.gpu = (self.device.index or 0) if self.device.type == "cuda" else -1
        if group is None:
            self.ranks = Ranks(_core.Runtime(native))
        else:
            self.ranks = SeveralRanks(native, Transport(group, self.gpu), config.stage or 3)
        self.runtime = self.ranks.runtime
        self.aliases = Aliases(self.ranks)
        self.has_buffers = False  # Whether any member has had buffers to keep alike on the ranks.
        # In the order in which they joined, which is the same on all ranks.
        self.members: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        self.activations = Activations(self.runtime, self.device)
        self.gradient_lock = threading.RLock()  # Held while real gradients become handles.
        self.weight_changes = 0
        self.unused: list[int] = []  # Records that no tensor refers to any more.
        self.notes: dict[str, str] = {}  # By topic, beside those of the runtime.
        self.saving: Saving | None = None
        self.hint = Hint(self.runtime)
        self.at_close: list[Callable[[], object]] = []
        self._notes_shown = 0
        self._new_optimizers = 0
        self._put_off: weakref.WeakKeyDictionary[Record, int] = weakref.WeakKeyDictionary()
        self.blocks = make_blocks(self)
        self.leases = Leases(self.runtime, self.blocks.paused)
        self.card = Card(self.runtime, self.leases, native.device, config.device_memory is not None)
        if why_not is not None:
            self.note_once("device", f"training on the CPU, because {why_not}")

    def stream(self) -> int:
        return current_stream(self.device) if self.gpu >= 0 else 0

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for member in self.members for parameter in member.parameters()]

    def make_room(self) -> None:
        if self.unused:
            with self.leases.alone():
                if unused := self.unused[:]:
                    self.runtime.remove(unused)
                    del self.unused[: len(unused)]
        # PyTorch keeps the device memory that it has freed, where the runtime cannot get it.
        if self.gpu >= 0:
            torch.cuda.empty_cache()

    def lease(self, ranges: Sequence[tuple[Record, int, int]]) -> tuple[Lease, list[torch.Tensor]]:
        """Takes each weight's first element and count. Gives their flat values on the device."""
        slices = [(one.id, first * one.unit, count * one.unit) for one, first, count in ranges]
        self.card.before_lease(len(slices))
        lease = self.leases.take(slices, self.stream())
        try:
            places = zip(ranges, lease.native.addresses(len(slices)), strict=True)
            return lease, [record.leased(address, count) for (record, _, count), address in places]
        except BaseException:
            lease.release()
            raise

    def fits_as_block(self, records: Iterable[Record]) -> bool:
        return self.runtime.fits_as_block([record.id for record in records])

    def start_gradients(self, gradients: Iterable[tuple[Record, Any]]) -> None:
        """Sets each record's gradient to those values. Whoever holds an old one gets a copy."""
        terms, alive = [], []
        for record, gradient in gradients:
            record.retire(_core.Field.gradient)
            alive.append(values := record.as_term(gradient))
            terms.append((record.id, DTYPES[values.dtype], buffer(values)))
        self.hint.gradients += len(terms)
        self.runtime.start_gradients(terms, self.stream())

    def gradient_infos(self, records: Iterable[Record]) -> list[_core.GradientInfo]:
        return self.runtime.gradient_infos([record.id for record in records])

    def scale_gradients(self, records: Iterable[Record], factor: float) -> None:
        self.runtime.scale_gradients([record.id for record in records], factor)

    def step(self, groups: Iterable[tuple[_core.Hyperparameters, Iterable[Record]]]) -> None:
        self.end_save(wait=False)
        self._new_optimizers = 0
        ids = [(hyper, sorted(one.id for one in records)) for hyper, records in groups]
        with self.leases.alone():
            self.card.report(_core.Moment.step)
            self.runtime.step([_core.Group(*one) for one in ids], self.stream())
        if advice := self.hint.after_step(sum(len(one) for _, one in ids)):
            self.note_once("hint", advice)

    def reserve(self, needs: Iterable[tuple[Record, int]]) -> None:
        """Takes each record with its number of moments."""
        lacking = [(record, moments) for record, moments in needs if record.reserved < moments]
        if not lacking:
            return
        lacking += [
            (one, moments) for one, moments in self._put_off.items() if not one.member.closed
        ]
        self._put_off.clear()
        self.make_room()
        with self.leases.alone():
            self.runtime.reserve([_core.Reservation(one.id, moments) for one, moments in lacking])
        for record, moments in lacking:
            record.reserved = max(record.reserved, moments)
        self.show_notes()

    def set_moment_type(self, records: Sequence[Record], kind: _core.MomentType) -> None:
        """Their moments have to be reserved again."""
        with self.leases.alone():
            self.runtime.set_moment_type([record.id for record in records], kind)
        for record in records:
            record.reserved = min(record.reserved, 0)

    def is_crowded(self) -> bool:
        """Counts a new optimizer, and says whether many have come since the last step."""
        self._new_optimizers += 1
        return self._new_optimizers > _MOST_PLANS_FOR_OPTIMIZERS

    def reserve_soon(self, needs: Iterable[tuple[Record, int]]) -> None:
        """For a new optimizer. A plan takes time for every record, so where each parameter gets an
        optimizer of its own, the later ones wait for the next plan and share it."""
        if self.is_crowded():
            self._put_off.update(needs)
        else:
            self.reserve(needs)

    def end_save(self, wait: bool = True) -> None:
        """Warns if the last save has failed unnoticed."""
        if self.saving is not None and (wait or self.saving.done()):
            self.saving._end()
            self.saving = None

    def note_once(self, topic: str, note: str) -> None:
        if topic not in self.notes:
            self.notes[topic] = note
            warnings.warn(f"tierflow: {note}", stacklevel=2)

    def show_notes(self) -> None:
        notes = self.runtime.stats()["notes"]
        for note in notes[self._notes_shown :]:
            warnings.warn(f"tierflow: {note}", stacklevel=2)
        self._notes_shown = len(notes)


class Member:
    """One model's part of a session. `origin` is the device that `unwrap` returns it to."""

    def __init__(self, session: Session, config: Config, origin: torch.device) -> None:
        self.session = session
        self.config = config
        self.origin = origin
        self.closed = False
        # By id, the modules whose buffers are kept alike on the ranks, with those buffers' names.
        self.buffers: dict[int, tuple[weakref.ref[Module], list[str]]] = {}
        self._parameters = torch.utils.weak.WeakIdKeyDictionary()
        self._releases: list[weakref.finalize[[int], Record]] = []
        self._undo: list[tuple[weakref.ref[Module], Callable[[Module], object]]] = []
        session.members[self] = None
        _patching.hold()
        self._release_patches = weakref.finalize(self, _patching.release)

    def add(self, tensors: Sequence[NewTensor]) -> list[Record]:
        """Makes their records, which hold zeros. All or nothing."""
        self.session.make_room()
        with self.session.leases.alone():
            ids = self.session.runtime.add([one.spec(self.config) for one in tensors])
        self.session.card.added(len(ids))
        records = [
            Record(self, record_id, one.name, one.layout, one.gradient_dtype)
            for one, record_id in zip(tensors, ids, strict=True)
        ]
        self._releases += [
            weakref.finalize(one, self.session.unused.append, one.id) for one in records
        ]
        return records

    def remember(self, parameter: torch.Tensor) -> None:
        self._parameters[parameter] = None

    def remembers(self, tensor: torch.Tensor) -> bool:
        return tensor in self._parameters

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters)

    def at_close(self, module: Module, undo: Callable[[Module], object]) -> None:
        self._undo.append((weakref.ref(module), undo))

    def close(self) -> None:
        if self.closed:
            return
        session = self.session
        session.end_save()
        with session.blocks.paused():
            self.closed = True
        session.aliases.forget(self)
        for reference, undo in self._undo:
            if (module := reference()) is not None:
                undo(module)
        del session.members[self]
        self._release_patches()
        if not session.members:
            for action in session.at_close:
                action()
            session.runtime.close()
            return
        for release in self._releases:
            release()
        session.make_room()
