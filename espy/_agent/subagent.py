"""An agent as another agent's tool."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from espy._engine.approval import effects_in
from espy._engine.choices import leave_behind
from espy._engine.context import AgentView, current
from espy._engine.core import Core
from espy._engine.tool_call import Suspended, ToolRun
from espy._tools.tool import Tool, mark_resumable
from espy.errors import Paused


@attrs.frozen
class Delegate:
    """A fresh fork of the sub-agent, which does one task.

    Attributes:
        ask: Answers a prompt.
        resume: Goes on with the calls that were paused.
    """

    agent: AgentView
    core: Core
    ask: Callable[[str], Awaitable[str]]
    resume: Callable[[], Awaitable[str]]


def as_tool(start: Callable[[], Delegate], **options: Any) -> Tool[[str], Any]:
    """A tool that gives each prompt to a new delegate. If that pauses, the tool's own call pauses."""

    async def ask(prompt: str) -> str:
        """Ask another agent.

        Args:
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        delegate = start()
        state = delegate.core.state
        run = current()
        if run is not None:
            leave_behind(run, delegate.core)
            if delegate.agent.data is None:
                delegate.agent.data = run.agent.data
        # If a user's tool calls this function, there is no call of its own to go on with later.
        call = run if isinstance(run, ToolRun) and run.tool and run.tool.__wrapped__ is ask else None
        resumed = call.resumed.inner if call and call.resumed else None
        try:
            if resumed is None:
                return await delegate.ask(prompt)
            state.restore(resumed)
            return await delegate.resume()
        except Paused as pause:
            if call is None or pause.agent is not delegate.agent:
                raise
            raise Suspended(state.snapshot()) from None
        except Exception as error:
            if state.committed is not None:
                error.add_note(effects_in(state.messages).strip())
            elif resumed is not None:  # The approved call has not run, and must not be lost.
                raise Suspended(resumed, error) from None
            raise

    tool = Tool(ask, **options)
    mark_resumable(tool)
    return tool
