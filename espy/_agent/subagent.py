"""An agent as another's tool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from espy._actions.react import react
from espy._engine.approval import effects_in
from espy._engine.context import current
from espy._engine.tool_call import Suspended, ToolRun
from espy._tools.tool import Tool, ToolOptions, legal_name
from espy.errors import Paused

if TYPE_CHECKING:
    from espy._agent.agent import Agent


def as_tool(agent: Agent, **given: Unpack[ToolOptions]) -> Tool[[str], Any]:
    async def ask(prompt: str) -> str:
        """Ask another agent.

        Args:
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        fork, run = agent.fork(), current()
        # Called from inside a hand-written tool, it has no call of its own to go on with later.
        call = run if isinstance(run, ToolRun) and run.tool and run.tool.__wrapped__ is ask else None
        resumed = call.resumed.inner if call and call.resumed else None
        try:
            if resumed is not None:
                fork._restore(resumed)
                return await fork.do_action(react)
            return await fork.ask(prompt)
        except Paused as pause:
            if call is None or pause.agent is not fork:
                raise
            raise Suspended(fork._state()) from None
        except Exception as error:
            if fork._committed is not None:
                error.add_note(effects_in(fork.messages).strip())
            elif resumed is not None:  # The approved call has not run, and is not to be lost.
                raise Suspended(resumed, error) from None
            raise

    options: ToolOptions = {
        "name": legal_name(agent.name or "agent"),
        "description": f"Ask {agent.name or 'another agent'} to do a task.",
        "repeatable": all(each.repeatable for each in agent.tools),
        **given,
    }
    made = Tool(ask, **options)
    made._resumable = True
    return made
