"""An agent as another agent's tool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

from espy._agent.asking import answering
from espy._agent.shared_state import SharedState
from espy._engine import choices
from espy._engine.run import current
from espy._engine.tool_call import Suspended, ToolRun
from espy._engine.tool_results import effects_in
from espy._tools.tool import Tool
from espy._values.messages import Citation
from espy.errors import Paused

if TYPE_CHECKING:
    from espy._agent.agent import Agent


def as_tool(agent: Agent, output: Any, max_steps: int | None, **options: Any) -> Tool[[str], Any]:
    """A tool that gives each prompt to a new fork of `agent`. If that pauses, the tool's own call pauses."""
    go_on, args = answering(output, max_steps, with_tools=True)

    async def ask(prompt: str) -> Any:
        """Ask another agent.

        Args:
            prompt: The whole task. The agent sees nothing else of this conversation.
        """
        fork = agent.fork()
        conversation = fork._core.conversation
        run = current()
        if run is None:
            return await fork.ask(prompt, output=output, max_steps=max_steps)
        choices.exempt(fork._core)
        if fork.data is None:
            fork.data = run.agent.data
        # If a user's tool calls this function, there is no call of its own to go on with later.
        call = run if isinstance(run, ToolRun) and run.tool and run.tool.__wrapped__ is ask else None
        resumed = call.resumed.inner if call and call.resumed else None
        callers = run.core.conversation.state
        start = callers.freeze() if call is None or call.starting_state is None else call.starting_state
        state = SharedState(callers, start, conversation, resumed)
        try:
            if resumed is None:
                answer = await fork.ask(prompt, output=output, max_steps=max_steps)
            else:
                answer = await fork.do_action(go_on, args)
        except Paused as pause:
            if call is None or pause.agent is not fork:
                raise
            state.hand_back()
            raise Suspended(attrs.evolve(conversation.snapshot(), state=state.own_part())) from None
        except BaseException as error:
            if fork._core.has_side_effect:  # Its caller must not forget what the state says of that.
                state.hand_back()
            if isinstance(error, Exception) and conversation.committed is not None:
                error.add_note(effects_in(conversation.messages).strip())
            elif isinstance(error, Exception) and resumed is not None:
                raise Suspended(resumed, error) from None  # The approved call must not be lost.
            raise
        state.hand_back()
        if call is not None:
            call.citations = _citations_of_answer(fork)
        return answer

    tool = Tool(ask, **options)
    tool._definition.resumable = True
    return tool


def _citations_of_answer(agent: Agent) -> tuple[Citation, ...]:
    found: list[Citation] = []
    for message in reversed(agent.messages):
        if agent.messages.is_prompt(message):
            break
        found[:0] = message.citations
    return tuple(dict.fromkeys(found))
