"""Which action, model call, tool call or listener the running code is inside, and what it inherits."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from espy._concurrency import LOCK, next_number, process_id
from espy._engine.registry import Registration
from espy._private_data import Copier
from espy._values.usage import Allowance, Tally, Usage

if TYPE_CHECKING:
    from espy._agent.agent import Agent
    from espy._engine.action import ActionRun
    from espy._engine.choices import Choice
    from espy._engine.wrappers import Block, Wrapper

_NOTHING = Usage()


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
        self.total = usage if self.total is _NOTHING else self.total + usage

    def tally(self) -> Tally:
        return Tally(self.total, self._charged or self.total)


def count(meters: Iterable[Meter], usage: Usage, charged: Usage) -> None:
    """Add to each meter what a request used, and what budgets were charged for it."""
    with LOCK:
        for meter in meters:
            meter.add(usage, charged)


class Held(Protocol):
    """Something scarce that a model call holds until it ends, such as its part of a budget."""

    def stalled(self, lock: Any = None) -> AbstractContextManager[None]:
        """Inside the block the call cannot end, because one of its listeners is waiting, as for `lock`."""


class RunContext(NamedTuple):
    """What a run inherits from the runs around it.

    Attributes:
        budgets, meters: Everything that a model call made here is charged to.
        held: What the model calls hold whose listeners this run is inside.
        choices: What the actions around it chose, outermost first.
        listeners: The per-call listeners, and those that follow an agent into other agents.
        muted: The listeners that are running. What they start must not fire them again.
        places: For each kind of wrapper, a name for this spot that is the same each time the program runs.
        agent_wrappers: The wrappers of its agent, and of the agents of the runs around it.
        blocks: The blocks that those agents were made in, the outermost agent's first.
        copier: The copier of the nearest of those agents that has one.
        preparing: Whether this is inside a `ModelStart` listener, whose calls are no part of the answer.
        speculative: Whether only repeatable tools may run.
        no_tools: Whether this is inside a `ToolStart` listener, where no tool may run.
    """

    budgets: tuple[Allowance, ...] = ()
    meters: tuple[Meter, ...] = ()
    held: tuple[Held, ...] = ()
    choices: tuple[Choice, ...] = ()
    listeners: tuple[Registration, ...] = ()
    muted: tuple[Registration, ...] = ()
    places: Mapping[type, str] = {}
    agent_wrappers: tuple[Wrapper, ...] = ()
    blocks: tuple[Block, ...] = ()
    copier: Copier | None = None
    preparing: bool = False
    speculative: bool = False
    no_tools: bool = False


OUTSIDE = RunContext()
"""The context of code that is inside no run."""


class Run:
    """One action, model call, tool call or call of a listener.

    Attributes:
        number: A later run has a higher number.
        action: The innermost action.
        listener: For the call of a listener, which listener it is.
        caller: For the call of a listener, the run whose task makes the call.
        listener_error: What an inherited listener raised in here. A tool must not make it its result.
        stands_in_for: For an action that an `around` listener runs on a fork, the agent that was asked.
        before_push: A wrapper may set this. It gets each message that this very run pushes to its agent, and
            returns the one to push.
        on_end: Wrappers add functions here, which an action or a tool call awaits last, with itself.
    """

    listener: Registration | None = None
    caller: Run | None = None
    listener_error: Exception | None = None
    is_tool_call = False
    before_push: Callable[[Any], Any] | None = None
    stands_in_for: Any = None
    on_end: tuple[Callable[[Any], Awaitable[None]], ...] = ()
    ended = False

    def __init__(self, agent: Agent, parent: Run | None) -> None:
        self.number = next_number()
        self.id = f"{process_id()}-{self.number:x}"  # Several processes may add to one trace.
        self.agent = agent
        self.core = agent._core
        self.parent = parent
        self.action: ActionRun | None = parent.action if parent else None
        self.context: RunContext = parent.context if parent else OUTSIDE

    def update(self, **changes: Any) -> None:
        """Change its context, for itself and for the runs that start inside it from now on."""
        self.context = self.context._replace(**changes)

    def join_agent(self) -> None:
        """Start a meter, and add what its agent has to what it has inherited."""
        context = self.context
        core = self.core
        self.meter = Meter()
        changes: dict[str, Any] = {"meters": (*context.meters, self.meter)}
        budget = self.agent.budget
        if budget is not None and budget not in context.budgets:
            changes["budgets"] = (*context.budgets, budget)
        own = core.registry.entries
        if own and own != context.listeners:
            changes["listeners"] = _joined(context.listeners, [each for each in own if each.follow])
        if self.parent is None or self.parent.agent is not self.agent:
            changes["meters"] = _joined(changes["meters"], core.meters())
            changes["speculative"] = context.speculative or core.speculative
            changes["copier"] = core.copier or context.copier
            changes["blocks"] = _joined(context.blocks, core.blocks)
            changes["agent_wrappers"] = _joined(context.agent_wrappers, core.wrappers)
        self.context = context._replace(**changes)

    @property
    def is_aside(self) -> bool:
        """Whether what its agent does inside it is apart from the conversation with the user."""
        return self.is_tool_call or (self.listener is not None and not self.listener.around)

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


def _joined(inherited: tuple[Any, ...], own: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys([*inherited, *own])) if own else inherited


CURRENT: ContextVar[Run | None] = ContextVar("espy.run", default=None)


def current() -> Run | None:
    """The innermost run that is still going. A task that outlives its action is no longer inside it."""
    run = CURRENT.get()
    while run is not None and run.ended:
        run = run.parent
    return run


def current_action() -> ActionRun | None:
    run = current()
    return run.action if run else None


def action_ids() -> list[str]:
    """The `run_id` of each action that the running code is inside, on any agent, the outermost first."""
    run = current()
    return [each.id for each in run.lineage() if each.action is each][::-1] if run else []


def current_context() -> RunContext:
    run = current()
    return run.context if run else OUTSIDE
