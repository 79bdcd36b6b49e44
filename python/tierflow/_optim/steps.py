"""What every way of stepping does around the update."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tierflow._params.adopt import record_excluded
from tierflow._params.gradients import claim
from tierflow._params.materialize import pull, push
from tierflow._params.parameters import record_of
from tierflow._runtime.record import Record
from tierflow._runtime.session import Session

Group = dict[str, Any]
# The parameters that have gradients. A session of several ranks is there even without any, since
# a rank must not slip a step ahead of the others.
Stepped = dict[Session, list[tuple[Group, torch.Tensor, Record]]]


def parameters_of(groups: Sequence[Group]) -> list[torch.Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


def with_records(groups: Sequence[Group]) -> dict[Record, torch.Tensor]:
    pairs = ((record_of(one), one) for one in parameters_of(groups))
    return {record: one for record, one in pairs if record is not None}


def find_stepped(groups: Sequence[Group]) -> tuple[Stepped, list[tuple[Group, torch.Tensor]]]:
    """Those with records, and the strays: those that have a gradient and are not offloaded."""
    stepped: Stepped = {}
    strays = []
    record_excluded(one for one in parameters_of(groups) if one.grad is not None)
    for group in groups:
        for parameter in group["params"]:
            record = record_of(parameter)
            if parameter.grad is None:
                if record is not None and record.session.ranks.size > 1:
                    stepped.setdefault(record.session, [])
            elif record is None:
                strays.append((group, parameter))
            else:
                claim(parameter, record)
                stepped.setdefault(record.session, []).append((group, parameter, record))
    return stepped, strays


def rounds(groups: list[Group]) -> Iterator[list[Group]]:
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


def begin_step(parameter: torch.Tensor, record: Record) -> None:
    push(parameter, record)
    record.before_weight_changes()


def end_step(session: Session, changed: Sequence[tuple[torch.Tensor, Record]]) -> None:
    """Brings real values up to date, which waits for their records' updates."""
    torch.autograd.graph.increment_version([parameter for parameter, _ in changed])
    for parameter, record in changed:
        pull(parameter, record)
    if session.aliases.on_any_rank and (name := session.aliases.settle()):
        session.note_once(
            "aliases",
            f"{name} shares its memory with another tensor, such as a view or a state_dict from "
            "before offload, so it stays outside the budgets and step() waits for its update; drop "
            "that tensor or clone() it",
        )
