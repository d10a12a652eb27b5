"""What one call chose in place of its agent's own settings: `model=`, `params=` and `keep_pending=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from espy._engine.context import Choice, Host, Run, current
from espy._values.request import Model
from espy.providers.model import as_model, check_params


def choose(
    action: Run,
    model: Model | str | None,
    params: Mapping[str, Any] | None,
    keep_pending: bool | None = None,
    *,
    prompted: bool = False,
) -> None:
    """Make a choice that holds inside `action`, for its agent and that agent's forks."""
    if model is None and params is None and keep_pending is None:
        return
    if params is not None:
        if not isinstance(params, Mapping):
            raise TypeError(f'params takes a dict, such as {{"temperature": 0}}, not {params!r:.80}.')
        check_params(params)
    model = None if model is None else as_model(model)
    action.choices += (Choice(action.id, action.host, model, dict(params or {}), keep_pending, prompted),)


def _choices_for(run: Run | None, host: Host) -> list[Choice]:
    """The choices that hold for an agent here, outermost first."""
    if run is None:
        return []
    related = [each for each in run.choices if host is each.host or host.is_fork_of(each.host)]
    return [each for each in related if each.run_id not in host.exempt]


def chosen_model(run: Run | None, host: Host, own: Model) -> Model:
    model = own
    for choice in _choices_for(run, host):
        if choice.model is not None and choice.run_id not in host.overruled:
            model = choice.model
    return model


def chosen_params(run: Run, own: dict[str, Any]) -> dict[str, Any]:
    """`own` laid over the chosen params. The innermost call has the last word on each param."""
    merged: dict[str, Any] = {}
    for choice in _choices_for(run, run.host):
        merged |= choice.params
    return merged | own


def keeping_pending(run: Run | None, host: Host) -> Choice | None:
    """The choice by which this agent goes on although calls are pending, if there is one."""
    stated = [choice for choice in _choices_for(run, host) if choice.keep_pending is not None]
    return stated[-1] if stated and stated[-1].keep_pending else None


def overrule(host: Host) -> None:
    """A model that is set on an agent from inside a call takes the place of the one that the call chose."""
    run = current()
    host.overruled = tuple(each.run_id for each in run.choices) if run else ()


def leave_behind(run: Run, host: Host) -> None:
    """Keep the choices around `run` from a sub-agent, even one that is a fork of its caller."""
    host.exempt = tuple(each.run_id for each in run.choices)
