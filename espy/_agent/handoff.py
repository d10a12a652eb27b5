"""The tool that hands a conversation to another agent."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from espy._engine import handoff
from espy._engine.state import thawed
from espy._engine.tool_call import ToolContext
from espy._tools.tool import Tool, ToolOptions, legal_name

if TYPE_CHECKING:
    from espy._agent.agent import Agent


def as_handoff(target: Agent, **options: Any) -> Tool[..., Any]:
    name = target.name
    if not name:
        raise ValueError('A handoff is stored under its agent\'s name. Give it one: Agent(name="billing").')

    async def transfer(ctx: ToolContext) -> str:
        agent = ctx.agent
        found = handoff.find(agent, name)
        if found is agent:
            agent.state.pop(handoff.KEY, None)
            return f"Transferred back to {name}. You are now {name}."
        if found is not target and not _are_forks(found, target):
            raise ValueError(f"Two agents that handoffs lead to are named {name!r}. Rename one.")
        for key, value in thawed(target._core.starting_state).items():
            agent.state.setdefault(key, value)  # Its tools expect these.
        agent.state[handoff.KEY] = name
        return f"Transferred to {name}. You are now {name}."

    defaults: ToolOptions = {
        "name": legal_name(f"transfer_to_{name}"),
        "description": f"Hand the conversation to {name}, who answers from then on.",
        "repeatable": True,
        "sequential": True,
    }
    tool = Tool(transfer, **{**defaults, **options})
    tool._definition.handoff = target
    return tool


def _are_forks(one: Agent, other: Agent) -> bool:
    return one._core.is_fork_of(other._core) or other._core.is_fork_of(one._core)


def reachable_tools(agent: Agent) -> list[Tool[..., Any]]:
    """Every tool that the agent could be offered, whichever handoffs it takes."""
    return [tool for each in handoff.reachable(agent) for tool in each._tools]
