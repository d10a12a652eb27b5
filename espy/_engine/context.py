"""Which action, model call, tool call or listener the running code is inside, and what it inherits."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from espy._concurrency import LOCK, next_number, process_id
from espy._engine.budget import Budget
from espy._engine.ledger import Hold
from espy._engine.limits import Limits
from espy._engine.registry import Registration, Registry
from espy._engine.unfinished import NOTHING_UNFINISHED, Unfinished
from espy._private_data import Copier
from espy._values.messages import Message
from espy._values.request import Model
from espy._values.usage import Tally, Usage

_NOTHING = Usage()


class AgentView(Protocol):
    """The public attributes of an `Agent` that the engine reads."""

    name: str | None
    data: Any
    budget: Budget | None

    @property
    def system(self) -> str | Callable[[Any], object] | None: ...
    @property
    def model(self) -> Model: ...
    @property
    def messages(self) -> Sequence[Message]: ...


class Meter:
    """A running total of usage."""

    __slots__ = ("__weakref__", "_charged", "number", "total")

    def __init__(self, total: Usage = _NOTHING) -> None:
        self.number = next_number()
        self.total = total
        self._charged: Usage | None = None  # It is kept only once it differs from the total.

    def add(self, usage: Usage, charged: Usage) -> None:
        if charged is not usage or self._charged is not None:
            self._charged = self.tally().charged + charged
        self.total += usage

    def tally(self) -> Tally:
        return Tally(self.total, self._charged or self.total)


class Host:
    """The private parts of an agent that every run on it inherits.

    Attributes:
        ancestors: The meters of the agents that this one was forked from, which its usage adds to.
        speculative: Whether this is a fork that may be thrown away.
        seed_offset: What this fork adds to the seed of each request that has one.
        labels: What each kind of wrapper noted about this fork when it was made.
        exempt: The ids of the actions whose choices it ignores, since it is a sub-agent inside them.
        overruled: The ids of the actions whose chosen model it ignores, since it was given one inside them.
        wrappers: The `Wrapper`s that are attached to this agent, whichever task uses it.
        blocks: The `with` blocks of wrappers that it was made in; see `steps.active`.
        copier: What made its `data`, if it serves one caller among many.
    """

    __slots__ = (
        "ancestors",
        "blocks",
        "copier",
        "exempt",
        "labels",
        "meter",
        "overruled",
        "registry",
        "seed_offset",
        "speculative",
        "wrappers",
    )

    def __init__(self) -> None:
        self.registry = Registry()
        self.meter = Meter()
        self.ancestors: tuple[weakref.ref[Meter], ...] = ()
        self.speculative = False
        self.seed_offset = 0
        self.labels: Mapping[type, Any] = {}
        self.exempt: tuple[str, ...] = ()
        self.overruled: tuple[str, ...] = ()
        self.wrappers: tuple[Any, ...] = ()
        self.blocks: tuple[Any, ...] = ()
        self.copier: Copier | None = None

    def is_fork_of(self, other: Host) -> bool:
        return any(ancestor() is other.meter for ancestor in self.ancestors)

    def meters(self) -> list[Meter]:
        """Its own meter, and those of its ancestors that still exist."""
        ancestors = [ancestor() for ancestor in self.ancestors]
        return [self.meter, *filter(None, ancestors)]


class Choice(NamedTuple):
    """What the action `run_id` chose for the agent `host` and its forks, in place of their own settings.

    Attributes:
        prompted: Whether the action has a prompt.
    """

    run_id: str
    host: Host
    model: Model | None
    params: Mapping[str, Any]
    keep_pending: bool | None
    prompted: bool


class Run:
    """One action, model call, tool call or listener call, with what it inherits from the runs around it.

    Attributes:
        number: A later run has a higher number.
        action: The innermost action.
        budgets, meters: Everything that a model call made here is charged to.
        choices: What the actions around it chose, outermost first.
        holds: The reservations of the model calls whose listeners this run is inside.
        listeners: The per-call listeners, and those that follow an agent into other agents.
        listener_error: What one of those listeners raised in here. A tool must not make it its result.
        listener: For the call of a listener, which listener it is.
        caller: For the call of a listener, the run whose task makes the call.
        muted: The listeners that are running. What they start must not fire them again.
        places: For each kind of wrapper, a name for this spot that is the same each time the program runs.
        wrappers: The `Wrapper`s of its agent, and of the agents of the runs around it.
        blocks: The blocks that those agents were made in, the outermost agent's first.
        copier: That of the nearest of those agents that has one.
        preparing: Whether this is inside a `ModelStart` listener, whose calls are no part of the answer.
        speculative: Whether only repeatable tools may run.
        toolless: Whether this is inside a `ToolStart` listener, where no tool may run.
    """

    action: ActionScope | None = None
    budgets: tuple[Budget, ...] = ()
    meters: tuple[Meter, ...] = ()
    choices: tuple[Choice, ...] = ()
    holds: tuple[Hold, ...] = ()
    listeners: tuple[Registration, ...] = ()
    listener_error: Exception | None = None
    listener: Registration | None = None
    caller: Run | None = None
    muted: tuple[Registration, ...] = ()
    places: Mapping[type, str] = {}
    wrappers: tuple[Any, ...] = ()
    blocks: tuple[Any, ...] = ()
    copier: Copier | None = None
    preparing = False
    speculative = False
    toolless = False
    ended = False

    def __init__(self, agent: AgentView, host: Host, parent: Run | None) -> None:
        self.number = next_number()
        self.id = f"{process_id()}-{self.number:x}"  # Several processes may add to one trace.
        self.agent = agent
        self.host = host
        self.parent = parent
        if parent is not None:
            self.action = parent.action
            self.budgets = parent.budgets
            self.meters = parent.meters
            self.choices = parent.choices
            self.holds = parent.holds
            self.listeners = parent.listeners
            self.muted = parent.muted
            self.places = parent.places
            self.wrappers = parent.wrappers
            self.blocks = parent.blocks
            self.copier = parent.copier
            self.speculative = parent.speculative
            self.toolless = parent.toolless
            self.preparing = parent.preparing

    def join_agent(self) -> None:
        """Add the agent's budget, meters and following listeners to the inherited ones, and start a meter."""
        self.meter = Meter()
        self.meters += (self.meter,)
        budget = self.agent.budget
        if budget is not None and budget not in self.budgets:
            self.budgets += (budget,)
        own = self.host.registry.entries
        if own and own != self.listeners:
            self.listeners += tuple(each for each in own if each.follow and each not in self.listeners)
        if self.parent is None or self.parent.agent is not self.agent:
            self.meters = tuple(dict.fromkeys([*self.meters, *self.host.meters()]))
            self.speculative |= self.host.speculative
            self.copier = self.host.copier or self.copier
            if self.host.blocks:
                self.blocks = tuple(dict.fromkeys([*self.blocks, *self.host.blocks]))
            if self.host.wrappers:
                self.wrappers = tuple(dict.fromkeys([*self.wrappers, *self.host.wrappers]))

    def ids(self) -> dict[str, Any]:
        """The fields that all of this run's events have."""
        return {"agent": self.agent, "run_id": self.id, "parent_id": self.parent.id if self.parent else None}

    def lineage(self) -> Iterator[Run]:
        """This run and those around it that are still going, innermost first."""
        run: Run | None = self
        while run is not None:
            if not run.ended:
                yield run
            run = run.parent

    def count(self, usage: Usage, charged: Usage) -> None:
        """Add to every meter what a step used, and what budgets were charged for it apart from this."""
        with LOCK:
            for meter in self.meters:
                meter.add(usage, charged)


class OpenStream(Protocol):
    """A stream, as the action that opened it knows one."""

    async def finish(self) -> None: ...
    async def stop(self, reason: Exception) -> None: ...


class ActionScope(Run):
    """What the code inside an action can see of it. `ActionRun` adds the steps that run it.

    Attributes:
        outer: The action around this one, on any agent.
        began: When it got its turn, by `time.perf_counter`. It is `None` before that, and after its end.
        streams: The streams that were opened inside it. It does not end before they do.
        cleanups: Functions to call once it has succeeded or failed.
        settled: Whether it has succeeded or failed, so that its transient messages are due to go.
        forks_made: How many forks of each agent have been made directly inside it.
    """

    def unfinished(self) -> Unfinished:
        """What `resume` would miss of it, if it ended now."""
        return NOTHING_UNFINISHED

    def __init__(self, agent: AgentView, host: Host, parent: Run | None, name: str, limits: Limits) -> None:
        super().__init__(agent, host, parent)
        self.outer: ActionScope | None = self.action
        self.action = self
        self.name = name
        self.limits = limits
        self.thread = threading.get_ident()
        self.began: float | None = None
        self.streams: dict[OpenStream, None] = {}
        self.cleanups: list[Callable[[], object]] = []
        self.settled = False
        self.forks_made: dict[Host, int] = {}


CURRENT: ContextVar[Run | None] = ContextVar("espy.run", default=None)


def current() -> Run | None:
    """The innermost run that is still going. A task that outlives its action is no longer inside it."""
    run = CURRENT.get()
    while run is not None and run.ended:
        run = run.parent
    return run


def current_action() -> ActionScope | None:
    run = current()
    return run.action if run else None
