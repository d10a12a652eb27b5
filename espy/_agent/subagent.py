"""An agent as another agent's tool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from espy._actions.react import react
from espy._engine import choices
from espy._engine.run import current
from espy._engine.tool_call import Suspended, ToolRun
from espy._engine.tool_results import effects_in
from espy._tools.tool import Tool
from espy.errors import Paused

if TYPE_CHECKING:
    from espy._agent.agent import Agent


def as_tool(agent: Agent, **options: Any) -> Tool[[str], Any]:
    """A tool that gives each prompt to a new fork of `agent`. If that pauses, the tool's own call pauses."""

    async def ask(prompt: str) -> str:
        """Ask another agent.

        Args:
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        fork = agent.fork()
        conversation = fork._core.conversation
        run = current()
        if run is not None:
            choices.exempt(fork._core)
            if fork.data is None:
                fork.data = run.agent.data
        # If a user's tool calls this function, there is no call of its own to go on with later.
        call = run if isinstance(run, ToolRun) and run.tool and run.tool.__wrapped__ is ask else None
        resumed = call.resumed.inner if call and call.resumed else None
        try:
            if resumed is None:
                return await fork.ask(prompt)
            conversation.restore(resumed)
            return await fork.do_action(react)
        except Paused as pause:
            if call is None or pause.agent is not fork:
                raise
            raise Suspended(conversation.snapshot()) from None
        except Exception as error:
            if conversation.committed is not None:
                error.add_note(effects_in(conversation.messages).strip())
            elif resumed is not None:  # The approved call has not run, and must not be lost.
                raise Suspended(resumed, error) from None
            raise

    tool = Tool(ask, **options)
    tool._definition.resumable = True
    return tool
