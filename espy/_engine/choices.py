"""What one call chose in place of its agent's own settings: `model=`, `params=` and `keep_pending=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from espy._engine.core import Core
from espy._engine.run import Run, RunContext, current_context
from espy._values.request import Model
from espy.providers.model import as_model, check_params


class Choice(NamedTuple):
    """What the action `run_id` chose for the agent with `core`, and for its forks.

    Attributes:
        prompted: Whether the action has a prompt.
    """

    run_id: str
    core: Core
    model: Model | None
    params: Mapping[str, Any]
    keep_pending: bool | None
    prompted: bool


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
    choice = Choice(action.id, action.core, model, dict(params or {}), keep_pending, prompted)
    action.update(choices=(*action.context.choices, choice))


def _choices_for(context: RunContext, core: Core) -> list[Choice]:
    """The choices that hold for an agent here, outermost first."""
    if not context.choices:
        return []
    related = [each for each in context.choices if core is each.core or core.is_fork_of(each.core)]
    return [each for each in related if each.run_id not in core.exempt]


def chosen_model(run: Run, own: Model) -> Model:
    model = own
    for choice in _choices_for(run.context, run.core):
        if choice.model is not None and choice.run_id not in run.core.overruled:
            model = choice.model
    return model


def chosen_params(run: Run, own: dict[str, Any]) -> dict[str, Any]:
    """`own` laid over the chosen params. The innermost call has the last word on each param."""
    merged: dict[str, Any] = {}
    for choice in _choices_for(run.context, run.core):
        merged |= choice.params
    return merged | own


def keeping_pending(core: Core) -> Choice | None:
    """The choice by which this agent goes on here although calls are pending, if there is one."""
    stated = [each for each in _choices_for(current_context(), core) if each.keep_pending is not None]
    return stated[-1] if stated and stated[-1].keep_pending else None


def overrule(core: Core) -> None:
    """A model that is set on an agent from inside a call takes the place of the one that the call chose."""
    core.overruled = tuple(each.run_id for each in current_context().choices)


def exempt(core: Core) -> None:
    """Keep the choices that hold here from a sub-agent, even one that is a fork of its caller."""
    core.exempt = tuple(each.run_id for each in current_context().choices)
