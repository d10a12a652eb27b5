"""Giving a tool call the outcome that a record holds, as a journal and an evaluation both do."""

from __future__ import annotations

from typing import Any

from espy._engine.handoff import setting_of
from espy._engine.state import with_changes
from espy._engine.tool_call import ToolRun
from espy._replay.entries import Entry
from espy._tools.tool import takes_context
from espy.errors import ToolError


def give(run: ToolRun, result: Any, *, failed: bool) -> None:
    run.replayed = True
    run.finish(result, ToolError(result) if failed else None)


def give_recorded(run: ToolRun, result: Entry) -> None:
    """Give the call its result, its citations and its changes to the state."""
    give(run, result.value, failed=result.failed)
    run.citations = result.citations
    if result.state:
        state = run.core.conversation.state
        changed = with_changes(state.freeze(), result.state)
        state.replace({**{key: changed[key] for key in result.state_order if key in changed}, **changed})


def setup_of(run: ToolRun) -> object:
    """A value that compares equal until the tool changes what its agent would send, state apart."""
    if run.tool is None or not takes_context(run.tool):
        return None
    system, model, tools = (
        setting_of(run.agent, name, run.holder) for name in ("_system", "_model", "_tools")
    )
    return [system, model, list(tools), list(run.agent.messages)]


def describe_lost_change(run: ToolRun) -> str:
    return (
        f"{run.call.name} changed its agent, which a replay cannot do again. Keep the change in agent.state, "
        "or make it in a ToolEnd listener."
    )
