"""Whose system prompt, model and tools answer a conversation. A handoff in its state can change that."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from espy._engine.events import Event, ToolEnd, ToolStart
from espy._engine.run import Run, current_action
from espy._engine.toolbox import Toolbox
from espy._tools.tool import handoff_target
from espy.errors import EspyError

if TYPE_CHECKING:
    from espy._agent.agent import Agent

KEY = "espy.handoff"
Setting: TypeAlias = Literal["_system", "_model", "_tools"]


class _BorrowedTools(Toolbox):
    """A copy of the holder's tools, which one conversation may change without changing another's."""

    def __init__(self, original: Toolbox) -> None:
        super().__init__(original)
        self._original = self._by_name

    def is_untouched(self) -> bool:
        return self._by_name is self._original

    def is_copy_of(self, original: Toolbox) -> bool:
        return self._original is original._by_name


def holder_of(agent: Agent) -> str | None:
    """The name of the agent that the conversation has been handed to, if it has."""
    name = agent._core.conversation.state.peek(KEY)
    return None if name is None or name == agent.name else str(name)


def reachable(agent: Agent) -> Iterator[Agent]:
    """The agent itself, and each agent that one or more handoffs lead to, the nearest first."""
    queue = [agent]
    names = {agent.name}
    for each in queue:
        yield each
        own = agent._changed.get((each.name, "_tools"))
        is_unchanged = own is None or (isinstance(own, _BorrowedTools) and own.is_untouched())
        for tool in each._tools if is_unchanged else own or ():
            target = handoff_target(tool)
            if target is not None and target.name not in names:
                names.add(target.name)
                queue.append(target)


def find(agent: Agent, name: str) -> Agent:
    target = next((each for each in reachable(agent) if each.name == name), None)
    if target is None:
        raise EspyError(
            f"This conversation was handed to the agent {name!r:.80}, and no handoff among this agent's "
            f'tools leads to one of that name. Add it, or take the conversation back: del state["{KEY}"].'
        )
    return target


def setting_of(agent: Agent, setting: Setting, holder: str | None) -> Any:
    """The system prompt, model or tools with which `agent` answers while `holder` has the conversation."""
    if holder is None or setting in agent._pinned:
        return getattr(agent, setting)
    own = agent._changed.get((holder, setting))
    if (holder, setting) in agent._changed and not (isinstance(own, _BorrowedTools) and own.is_untouched()):
        return own
    value = getattr(find(agent, holder), setting)
    if setting != "_tools":
        return value
    if own is None or not own.is_copy_of(value):
        change_for(agent, setting, holder, _BorrowedTools(value))
    return agent._changed[holder, setting]


def change(agent: Agent, setting: Setting, value: Any) -> None:
    """Set the system prompt, model or tools with which the agent answers now.

    A prompt or a model that a flow gives to one of its forks holds through any handoff.
    """
    if agent._core.ancestors and setting != "_tools":
        action = current_action()
        if action is not None and all(run.agent is not agent for run in action.lineage()):
            agent._pinned |= {setting}
    change_for(agent, setting, None if setting in agent._pinned else holder_of(agent), value)


def change_for(agent: Agent, setting: Setting, holder: str | None, value: Any) -> None:
    if holder is None:
        setattr(agent, setting, value)
    else:
        agent._changed = {**agent._changed, (holder, setting): value}


def join_holder(run: Run, holder: str | None) -> None:
    """Bring a call under the holder's budget, and under the listeners that guard the holder's tools."""
    if holder is None:
        return
    target = find(run.agent, holder)
    context = run.context
    if target.budget is not None and target.budget not in context.budgets:
        run.update(budgets=(*context.budgets, target.budget))
    guards = [
        each
        for each in target._core.registry.entries
        if each.key in (ToolStart, ToolEnd) or (each.key is Event and not each.passive)
    ]
    if guards and run.is_tool_call:
        run.update(listeners=(*context.listeners, *guards))
