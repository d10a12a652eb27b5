"""The tool loop."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from espy._actions.completions import form_of, valid_value
from espy._engine.model_call import OptionalOutput
from espy._engine.steering import hear
from espy._engine.tool_results import without_note_of_edit
from espy._engine.toolbox import Toolbox
from espy._tools.output import Output
from espy._values.messages import Message
from espy._warnings import warn
from espy.errors import StepLimitError

if TYPE_CHECKING:
    from espy._agent.agent import Agent

# The start of a reply that is a tool call, bare or in the marks that chat templates put round one.
_CALL_AS_TEXT = re.compile(
    r"""
    (?:\s|```\w*+|<\|?(?:tool_call|python_tag)\|?>|\[TOOL_CALLS\]|\[)*+
    (?:
        \{\s*(?:"type"\s*:\s*"function"\s*,\s*)?(?:"function"\s*:\s*\{\s*)?
        "name"\s*:\s*"(?P<in_json>[\w-]+)"\s*,\s*"(?:arguments|parameters)"
        | <function=(?P<in_tag>[\w-]+)>
    )
    """,
    re.VERBOSE,
)


MAX_STEPS = 25
Step: TypeAlias = Callable[[], Awaitable[Message | None]]
"""Gives the model's next reply, or `None` if the model must be asked again."""


async def react(agent: Agent, *, max_steps: int = MAX_STEPS) -> str:
    """Call the model and run its tool calls until it answers, and return that text.

    It first goes on with any paused calls. A `return_direct` tool's result is the answer itself.

    Raises:
        StepLimitError: The model was called `max_steps` times and gave no answer.
        Paused: A call awaits approval.
    """
    return await _react(agent, max_steps)


async def _react(agent: Agent, max_steps: int, **options: Any) -> str:
    answer = await loop(agent, lambda: agent.complete(tools=agent.tools, **options), "react", max_steps)
    written = _CALL_AS_TEXT.match(answer)
    if written and agent.tools.get(written["in_json"] or written["in_tag"]):
        warn(
            f"{agent.model.name} wrote a tool call as its answer, so no tool ran. Its server may not read "
            "tool calls. Use do_action(react_text), which works with any model."
        )
    return answer


async def react_to_value(agent: Agent, target: Any, *, max_steps: int = MAX_STEPS) -> Any:
    """The tool loop, with a typed answer. A model that cannot take tools and a schema at once restates it."""
    form = form_of(target)  # A type that no model can be asked for should fail before any tool runs.
    output = OptionalOutput(form.schema) if isinstance(form, Output) else None
    await _react(agent, max_steps, output=output)
    while await hear(agent):  # A steer may need the tools, which a restatement does not have.
        await _react(agent, max_steps, output=output)
    return await valid_value(agent, form, typed_reply(agent, output))


def typed_reply(agent: Agent, output: OptionalOutput | None) -> Message | None:
    """Take the tool loop's answer out of the buffer to be checked, if it was asked for as the value."""
    is_typed = output is not None and output.sent and agent.messages[-1].role == "assistant"
    return agent.messages.pop() if is_typed else None


async def loop(agent: Agent, step: Step, name: str, max_steps: int) -> str:
    """Go on with any paused calls, and then take steps until there is an answer."""
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, not {max_steps}.")
    resumed = await agent.run_tools()
    answer = _direct_answer(agent, agent.tools) if resumed else None
    if answer is not None:
        return answer
    reply = await take_steps(agent, step, max_steps)
    if reply is None:
        raise StepLimitError(
            f"{name} took {max_steps} steps without a final answer. To allow more, "
            f"pass max_steps={2 * max_steps} to ask, "
            f"or run functools.partial({name}, max_steps={2 * max_steps}).",
            max_steps=max_steps,
        )
    return reply.text


async def take_steps(agent: Agent, step: Step, max_steps: int) -> Message | None:
    """Alternate `step` and tools, and return the answer, or `None` if there is none after `max_steps`.

    An answer from a `return_direct` tool is not pushed.
    """
    for _ in range(max_steps):
        await hear(agent)
        reply = await step()
        if reply is None:
            continue
        agent.messages.push(reply)
        if not reply.tool_calls:
            return reply
        tools = agent.tools  # One of the calls may hand the conversation to an agent with other tools.
        await agent.run_tools(reply.tool_calls)
        answer = _direct_answer(agent, tools)
        if answer is not None:
            return Message("assistant", answer)
    return None


def _direct_answer(agent: Agent, tools: Toolbox) -> str | None:
    """The latest step's first good result from a `return_direct` tool, even from before a pause."""
    answer = None
    for message in reversed(agent.messages):
        if message.tool_calls:
            break
        tool = tools.get(message.name or "")
        if message.role == "tool" and tool and tool.return_direct and not message.is_error:
            answer = without_note_of_edit(message.text)
    return answer
