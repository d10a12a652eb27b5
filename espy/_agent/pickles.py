"""Loading an agent from a pickle in the older layout, where the core's fields are on the agent itself."""

from __future__ import annotations

from typing import Any

from espy._engine.core import Core
from espy._engine.state import State


def upgraded(attributes: dict[str, Any]) -> dict[str, Any]:
    """A pickled agent's attributes, as an agent has them today."""
    if "_core" in attributes:
        return attributes
    attributes = dict(attributes)
    core = Core(State(attributes.pop("_messages"), attributes.pop("_waiting")))
    core.state.committed = attributes.pop("_committed")
    core.registry.entries = attributes.pop("_listeners")
    core.meter = attributes.pop("_meter")
    core.speculative = attributes.pop("_speculative")
    for name in ("_aside", "_turn", "_ancestors", "_place"):  # They mean something only to running actions.
        del attributes[name]
    return {**attributes, "_core": core}
