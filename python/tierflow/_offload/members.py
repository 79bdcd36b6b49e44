"""Finds the session that a model belongs to, or should join."""

from collections.abc import Mapping
from typing import Any

import torch

from tierflow._config.settings import OF_THE_MODEL, Config
from tierflow._core import ConfigError, UsageError
from tierflow._params.backward import Passes
from tierflow._params.formats import named_hidden_parts
from tierflow._params.loans import Loans
from tierflow._params.parameters import member_of
from tierflow._runtime.session import Member, Session


def settle(config: Config | None, settings: Mapping[str, Any], member: Member | None) -> Config:
    """The settings of one call. `member` is the model's, if it is offloaded already."""
    if not isinstance(config, Config | None):
        raise ConfigError(f"config must be a tierflow.Config, not {type(config).__name__}")
    base = config or (member.config if member else Config())
    wanted = Config(**{**vars(base), **settings})
    shared = None if wanted.share is None else only_session(wanted.share)
    if shared is not None:
        wanted = _within(shared, wanted, settings)
    if member and (
        _changed(wanted, share=None) != member.config or shared not in (None, member.session)
    ):
        raise ConfigError(
            f"the model is offloaded already, with {member.config}; to change settings, call "
            "tierflow.unwrap(model) first"
        )
    return wanted


def join(config: Config, origin: torch.device) -> Member:
    own = _changed(config, share=None)  # The member must not keep the other model alive.
    session = Session(own, Loans) if config.share is None else only_session(config.share)
    if config.share is None and session.ranks.size > 1:
        passes = Passes()
        session.ranks.before_gradient, session.ranks.as_one_pass = passes.enter, passes.as_one
    return Member(session, own, origin)


def members_of(model: torch.nn.Module) -> list[Member]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    members = [member for member in dict.fromkeys(map(member_of, model.parameters())) if member]
    if members:
        return members
    others = (*model.buffers(), *(one for _, one in named_hidden_parts(model)))
    return [member for member in dict.fromkeys(map(member_of, others)) if member]


def all_members(model: torch.nn.Module) -> list[Member]:
    if members := members_of(model):
        return members
    raise UsageError("the model is not offloaded; call tierflow.offload(model) first")


def only_session(model: torch.nn.Module) -> Session:
    members = all_members(model)
    if any(member.closed for member in members):
        raise UsageError("the model was released by tierflow.close")
    if any(member.session is not members[0].session for member in members):
        raise UsageError("the model's parts were offloaded separately; pass one of those parts")
    return members[0].session


def _changed(config: Config, **settings: Any) -> Config:
    return Config(**{**vars(config), **settings})


def _within(session: Session, wanted: Config, named: Mapping[str, Any]) -> Config:
    common = {
        name: value for name, value in vars(session.config).items() if name not in OF_THE_MODEL
    }
    defaults = Config()
    for name, value in common.items():
        asked = getattr(wanted, name)
        if asked != value and (name in named or asked != getattr(defaults, name)):
            raise ConfigError(
                f"{name}={asked!r} differs from the {value!r} of the model in share=, whose "
                "budgets and device this one joins; set it there"
            )
    return _changed(wanted, **common)
