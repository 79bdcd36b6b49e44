"""Takes over what is never trained: quantised weights, integer parameters and large buffers."""

from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from tierflow import _torch
from tierflow._core import UsageError, format_size
from tierflow._params import formats
from tierflow._params.adopt import adopt
from tierflow._params.candidates import Candidate, merge_aliases
from tierflow._params.foreign import is_quantised
from tierflow._params.formats import Part
from tierflow._params.parameters import make_plain, record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Member
from tierflow._tensor.handle import Handle, is_dense, real_copy

Module = torch.nn.Module

_LEAST_LARGE_BUFFER_BYTES = 1 << 20
_BATCH_BYTES = 128 << 20


def find_packed(model: Module, excluded: Collection[int]) -> list[Candidate]:
    """Raises for any that cannot be offloaded, and changes no value."""
    for prefix, module in model.named_modules():
        _check(module, prefix, excluded)
    return merge_aliases(
        candidate
        for prefix, module in model.named_modules()
        for candidate in packed_of(module, _namer(prefix), excluded)
    )


def packed_of(
    module: Module, name_of: Callable[[str], str], excluded: Collection[int] = ()
) -> list[Candidate]:
    """The module's own that have values and no record yet."""
    if not any(id(part.owner) not in excluded for part in _parts(module)):
        return []
    formats.make_ready(module)
    return [
        Candidate.of_packed(name_of(part.name), part.tensor, part.tensor is not part.owner)
        for part in _parts(module)
        if not (id(part.owner) in excluded or part.is_constant or record_of(part.tensor))
        and not (part.tensor.is_meta or formats.awaits_quantising(part.tensor))
        and part.tensor.numel() > 0
    ]


def finish_packed(member: Member, model: Module, excluded: Collection[int]) -> None:
    """All ranks call, once the candidates of `find_packed` are adopted."""
    device = member.session.device
    waiting: list[Candidate] = []
    for prefix, module in model.named_modules():
        for part in _parts(module):
            if id(part.owner) in excluded:
                if isinstance(part.tensor, Handle):
                    make_plain(part.tensor, real_copy(part.tensor, device), part.tensor.dtype)
            elif formats.awaits_quantising(part.tensor):
                formats.quantise(module, part.tensor, device)
                waiting += packed_of(module, _namer(prefix), excluded)
        if sum(one.layout.nbytes for one in waiting) >= _BATCH_BYTES:
            adopt(member, merge_aliases(waiting))
            waiting = []
    if waiting := waiting + _large_buffers(member, model, excluded):
        adopt(member, merge_aliases(waiting))
    for module in model.modules():
        if any(isinstance(part.tensor, Handle) for part in _parts(module)):
            formats.settle_on(module, device)


def check_frozen(parameters: Sequence[torch.Tensor]) -> None:
    """For those of a new optimizer. If it has all else to train, a full fine-tune was meant."""
    packed = {id(one): found for one in parameters if (found := _packed_record(one))}
    for one in parameters:
        if id(one) in packed and one.requires_grad:
            raise UsageError(
                f"{packed[id(one)].name} is quantised, so it cannot be trained; freeze it, and "
                "train adapters on top"
            )
    if packed and all(one.requires_grad or id(one) in packed for one in parameters):
        first = next(iter(packed.values()))
        first.session.note_once(
            "packed",
            f"{first.name} and the other quantised weights stay frozen; to tune their layers, "
            "add adapters",
        )


def _packed_record(parameter: torch.Tensor) -> Record | None:
    inner = formats.tensors_in(parameter) if formats.is_wrapper(parameter) else [parameter]
    return next((one for one in map(record_of, inner) if one and one.is_packed), None)


def _namer(prefix: str) -> Callable[[str], str]:
    return lambda name: f"{prefix}.{name}".lstrip(".")


def _parts(module: Module) -> list[Part]:
    parts = [
        Part(name, one, one)
        for name, one in _torch.own_parameters(module).items()
        if one is not None and formats.is_packed(one) and not formats.is_wrapper(one)
    ]
    if _torch.own_buffers(module) and is_quantised(module):
        # What has one element is often a counter or a flag, which the layer replaces.
        parts += [Part(name, one, one, one.numel() == 1) for name, one in _buffers(module)]
    return [*parts, *formats.hidden_parts(module)]


def _buffers(module: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, one in _torch.own_buffers(module).items():
        is_plain = type(one) in (torch.Tensor, Handle) and one.layout == torch.strided
        if (
            is_plain
            and not (one.requires_grad or one.is_quantized or one.is_meta)
            and is_dense(one)
        ):
            yield name, one


def _check(module: Module, prefix: str, excluded: Collection[int]) -> None:
    own = {**_torch.own_parameters(module), **_torch.own_buffers(module)}
    for name, one in own.items():
        if one is None or id(one) in excluded or record_of(one):
            continue
        reason = None
        if (kind := formats.unknown_format(module)) is not None:
            reason = (
                f"is in the format of {kind}, which cannot stream. Use bitsandbytes, torchao or "
                "FP8, or name such layers in exclude= to keep them on the device"
            )
        elif isinstance(one, torch.nn.Parameter) and formats.is_packed(one):
            reason = formats.problem(module, one)
        if reason is not None:
            raise UsageError(f"cannot offload {_namer(prefix)(name)}: it {reason}")


def _large_buffers(member: Member, model: Module, excluded: Collection[int]) -> list[Candidate]:
    """They stay as they are, unless together they would add much to the budget."""
    large = merge_aliases(
        Candidate.of_packed(_namer(prefix)(name), one)
        for prefix, module in model.named_modules()
        for name, one in _buffers(module)
        if one.nbytes >= _LEAST_LARGE_BUFFER_BYTES
        and not (isinstance(one, Handle) or id(one) in excluded)
    )
    if not large:
        return []
    session = member.session
    stats = session.runtime.stats()
    tier = "host" if stats["device"] == "cpu" else "device"
    budget_bytes = min(session.ranks.gather(stats["budget_bytes"][tier]))
    size_bytes = sum(one.layout.nbytes for one in large)
    if session.card.follows or size_bytes <= budget_bytes // 4:
        return []  # A budget that follows the card has counted them.
    if session.ranks.size > 1:
        # A rank may write to its buffers alone, which it cannot do to a shard.
        raise UsageError(
            f"buffers such as {large[0].name} take {format_size(size_bytes)} on each rank, beside "
            f"the {format_size(budget_bytes)} of {tier}_memory; make them frozen parameters, or "
            "name them in exclude="
        )
    return large
