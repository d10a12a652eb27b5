"""What a job's rows depend on besides its items, so that a changed experiment is noticed."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs

from espy import Agent
from espy._engine.handoff import reachable
from espy._replay import keys

# Each part of a setup, as an error names another one.
_PARTS = {
    "system": "another system prompt",
    "params": "a model with other params",
    "messages": "other starting messages",
    "state": "another starting state",
    "tools": "other tools",
    "handoffs": "other agents to hand off to",
    "settings": "a flow with other settings",
}


def setup_of(agent: Agent, action: object) -> dict[str, str]:
    """The model's name, and a digest of each other part."""
    handoffs = [_parts_of(each) for each in reachable(agent) if each is not agent]
    return {
        **_parts_of(agent),
        "handoffs": keys.digest(handoffs),
        "settings": keys.digest(_settings_of(action)),
    }


def _parts_of(agent: Agent) -> dict[str, str]:
    system: object = agent.system
    if callable(system):  # A function's repr holds its address, which differs from run to run.
        system = getattr(system, "__qualname__", type(system).__qualname__)
    return {
        "model": agent.model.name,
        "system": hashlib.sha256(repr(system).encode()).hexdigest(),
        "params": keys.digest(keys.params_of(getattr(agent.model, "params", None) or {})),
        "messages": keys.digest(keys.of_history(agent.messages)),
        "state": keys.digest(agent.state),
        "tools": keys.digest(sorted(keys.of_schema(tool.schema) for tool in agent.tools)),
    }


def _settings_of(value: Any) -> Any:
    """The numbers and texts in one of espy's flows, and in the flows that it holds."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return [_settings_of(each) for each in value]
    if attrs.has(type(value)) and type(value).__module__.startswith("espy."):
        # Defaults are left out, so that a setting which a later release adds changes nothing.
        given = [field for field in attrs.fields(type(value)) if getattr(value, field.name) != field.default]
        return {field.name: _settings_of(getattr(value, field.name)) for field in given}
    return None


def describe_change(earlier: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """What the earlier results came from, if that differs. An older job has not kept every part."""
    if earlier["model"] != now["model"]:
        return earlier["model"]
    changed = [words for part, words in _PARTS.items() if part in earlier and earlier[part] != now[part]]
    return " and ".join(changed) or None
