"""Where the running code stands: inside which action, model call, tool call or listener."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from espy._values.usage import Usage

if TYPE_CHECKING:
    from espy._agent.agent import Agent
    from espy._engine.action import ActionRun
    from espy._engine.budget import Budget, Hold
    from espy._engine.listeners import Registration
    from espy._replay.journal import Journal

_PROCESS = os.urandom(4).hex()  # Several processes may add to one trace.
next_number = itertools.count(1).__next__

LOCK = threading.RLock()
"""Guards turns, budgets and meters, since `ask_sync` lets several threads' loops share them."""


class Meter:
    """A running total of usage."""

    __slots__ = ("__weakref__", "total")

    def __init__(self, total: Usage = Usage()) -> None:  # noqa: B008
        self.total = total


class Run:
    """One action, model call, tool call or listener call, and what it inherits from those around it.

    Attributes:
        action: The innermost action.
        budgets, meters: Everything that a model call made here is charged to.
        holds: The reservations of the model calls whose listener this is.
        listeners: Per-call listeners, and those that follow an agent into other agents.
        listener_error: What one of those has raised in here, which no tool may turn into its result.
        listener, caller: On a listener's call, its registration and the run whose task makes the call.
        number: Later runs have higher ones.
        muted: The listeners that are running, which what they start must not fire.
        place: A name for this spot that is the same each time the program runs, for the journal.
        preparing: Whether this is inside a `ModelStart` listener, whose calls are no part of the answer.
        speculative: Whether only repeatable tools may run.
        toolless: Whether this is inside a `ToolStart` listener.
    """

    action: ActionRun | None = None
    budgets: tuple[Budget, ...] = ()
    meters: tuple[Meter, ...] = ()
    holds: tuple[Hold, ...] = ()
    listeners: tuple[Registration, ...] = ()
    listener_error: Exception | None = None
    listener: Registration | None = None
    caller: Run | None = None
    muted: tuple[Registration, ...] = ()
    place = ""
    preparing = False
    speculative = False
    toolless = False
    ended = False

    def __init__(self, agent: Agent, parent: Run | None) -> None:
        self.number = next_number()
        self.id = f"{_PROCESS}-{self.number:x}"
        self.agent = agent
        self.parent = parent
        if parent is not None:
            self.action = parent.action
            self.budgets, self.meters, self.holds = parent.budgets, parent.meters, parent.holds
            self.listeners, self.muted, self.place = parent.listeners, parent.muted, parent.place
            self.speculative, self.toolless = parent.speculative, parent.toolless
            self.preparing = parent.preparing

    def join_agent(self) -> None:
        """Come under the agent's budget, meters and followers too, and start a meter of this run's own."""
        agent, parent = self.agent, self.parent
        self.meter = Meter()
        self.meters += (self.meter,)
        if agent.budget is not None and agent.budget not in self.budgets:
            self.budgets += (agent.budget,)
        if agent._listeners and agent._listeners != self.listeners:
            self.listeners += tuple(r for r in agent._listeners if r.follow and r not in self.listeners)
        if parent is None or parent.agent is not agent:
            meters = (agent._meter, *(meter for ref in agent._ancestors if (meter := ref()) is not None))
            self.meters = tuple(dict.fromkeys(self.meters + meters))
            self.speculative |= agent._speculative
        if journal := JOURNAL.get():
            self.place = journal.place_of(self)

    def ids(self) -> dict[str, Any]:
        """The fields that all of this run's events have."""
        return {"agent": self.agent, "run_id": self.id, "parent_id": self.parent_id}

    @property
    def parent_id(self) -> str | None:
        return self.parent.id if self.parent else None

    def lineage(self) -> Iterator[Run]:
        """This run and those around it that are still going, innermost first."""
        run: Run | None = self
        while run is not None:
            if not run.ended:
                yield run
            run = run.parent

    def charge(self, usage: Usage) -> None:
        with LOCK:
            for meter in self.meters:
                meter.total += usage


CURRENT: ContextVar[Run | None] = ContextVar("espy.run", default=None)
JOURNAL: ContextVar[Journal | None] = ContextVar("espy.journal", default=None)


def current() -> Run | None:
    """The innermost run that is still going. A task that outlives its action is no longer inside it."""
    run = CURRENT.get()
    while run is not None and run.ended:
        run = run.parent
    return run


def current_action() -> ActionRun | None:
    run = current()
    return run.action if run else None
