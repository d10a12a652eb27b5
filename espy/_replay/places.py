"""Names for the spots in a program at which steps happen. A name is the same each time the program runs."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

from espy._agent.agent import Agent
from espy._engine.run import Run, current
from espy._engine.tool_call import ToolRun
from espy._engine.wrappers import WRAPPERS, Wrapper
from espy._replay import keys

# How many forks of each agent this task has made since it last began an action or a call.
_FORKS_MADE: ContextVar[Mapping[str, int] | None] = ContextVar("espy.forked", default=None)


class _Label(NamedTuple):
    """The place of a fork. It holds only in the block that the fork was made in, which `token` stands for."""

    token: object
    place: str


class PlacingWrapper(Wrapper):
    """A wrapper that gives each run a place.

    A place is named by the forks and tool calls that lead to it, so it doesn't depend on which reply
    came first.
    """

    def __init__(self) -> None:
        _FORKS_MADE.set(None)
        self._token = object()

    def place_of(self, run: Run | None) -> str:
        return run.context.places.get(type(self), "") if run else ""

    def move(self, run: Run, place: str) -> None:
        run.update(places={**run.context.places, type(self): place})

    def fork_made(self, parent: Agent, fork: Agent) -> None:
        """Number the forks that one task makes in a row.

        Which task forks first, or takes which job, differs from run to run. So forks that different tasks
        make share a place, and their requests tell them apart.
        """
        # A pool's thread does one job after another, and which jobs it gets differs too.
        is_in_pool = current() is None and self not in WRAPPERS.get()
        made = {} if is_in_pool else _FORKS_MADE.get() or {}
        stem = keys.digest(self.place_of(current()), self._place_of_agent(parent))
        number = made.get(stem, 0) + 1
        _FORKS_MADE.set({**made, stem: number})
        fork._core.labels = {**fork._core.labels, type(self): _Label(self._token, f"{stem}.{number}")}

    def run_began(self, run: Run) -> None:
        _FORKS_MADE.set(None)
        place = self.place_of(run)
        if run.parent is None or run.parent.agent is not run.agent or not place:
            place = keys.digest(place, self._place_of_agent(run.agent))
        if isinstance(run, ToolRun):  # Two conversations may have a call with the same id and arguments.
            messages = list(run.agent.messages)
            while messages and messages[-1].role == "tool":
                messages.pop()
            place = keys.digest(place, keys.of_history(messages))
        self.move(run, place)

    def _place_of_agent(self, agent: Agent) -> str:
        label: _Label | None = agent._core.labels.get(type(self))
        if label is not None and label.token is self._token:
            return label.place
        return agent.name or ""
