"""Runs one request on its fork. A call of one of the client's own tools goes back to the client."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import attrs

from espy import (
    Agent,
    IncompleteReplyError,
    Message,
    Schema,
    StepLimitError,
    ToolCall,
)
from espy._actions.completions import valid_value
from espy._actions.react import MAX_STEPS, take_steps, typed_reply
from espy._agent.agent import change_systems, listeners_of
from espy._agent.handoff import reachable_tools
from espy._engine.events import Trigger
from espy._engine.model_call import OptionalOutput
from espy._tools.json_schema import Mismatch, as_text, drop_nulls
from espy._tools.output import Output, read_json
from espy.serve._refusals import Refusal
from espy.serve._service import has_guardrail


class _CallsForClient(Exception):
    """Ends the tool loop with a reply whose calls only the client can run."""

    def __init__(self, reply: Message) -> None:
        self.reply = reply


class _ClientsOutput(Output):
    """A client's schema. The provider enforces most of it: a client's `pattern` could hang this process."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    def read(self, text: str) -> Any:
        value = drop_nulls(read_json(text), self.schema.parameters)
        if not isinstance(value, dict):
            raise Mismatch("it is not a JSON object")
        missing = [name for name in self.schema.parameters.get("required", ()) if name not in value]
        if missing:
            raise Mismatch(f"it lacks {', '.join(missing)}")
        return value


@attrs.frozen(kw_only=True)
class Question:
    """What a client asks for.

    Attributes:
        system: The client's system prompt, which follows the agent's.
        tools: The client's own tools, by name. Only the client runs them.
        tool_choice: `"required"`, the name of one of `tools`, or `None` to let the model choose.
        one_call: Whether the client takes only one tool call at a time.
        output: The shape that the answer must have, as JSON.
    """

    messages: Sequence[Message]
    system: str = ""
    tools: Mapping[str, Schema] = attrs.field(factory=dict)
    tool_choice: str | None = None
    one_call: bool = False
    output: Schema | None = None
    params: Mapping[str, Any] = attrs.field(factory=dict)


class Turn:
    """One question, on one fork.

    Args:
        say: If given, it gets the answer's text, in pieces as early as that is safe.
    """

    def __init__(
        self,
        fork: Agent,
        triggers: list[Trigger],
        question: Question,
        say: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        own = {tool.name for tool in reachable_tools(fork)} if question.tools else ()
        for name in question.tools:
            if name in own:
                raise Refusal(400, f"The agent has its own tool {name!r}. Rename yours.", param="tools")
        self._fork = fork
        self._triggers = triggers
        self._question = question
        self._say = say
        self._live = say is not None and question.output is None and not _may_change_answer(fork, triggers)
        self._said = ""  # The latest reply that was streamed with any text.
        # A flow gets and returns text, as it does from `ask`. This leads from that text to the whole reply.
        self._replies: dict[str, Message] = {}
        self._cut: Message | None = None  # A plain answer that a limit on its length has cut off.

    async def run(self) -> Message:
        """The answer. Any tool calls in it are for the client."""
        fork = self._fork
        history = list(self._question.messages)
        prompt = history.pop() if history and history[-1].role == "user" else None
        fork.messages.extend(history)
        if self._question.system:
            change_systems(fork, lambda system: _followed_by(system, self._question.system))
        try:
            result = await fork.do_action(self.answer, (), self._triggers or None, prompt=prompt)
        except IncompleteReplyError as error:
            if (
                error.reply is None
                or error.reply is not self._cut
                or _may_change_answer(fork, self._triggers)
            ):
                raise
            reply = error.reply  # The protocol has its own way to say that an answer was cut off.
        else:
            text = as_text(result)
            reply = self._replies.get(text) or Message("assistant", text)
        if self._say is not None and reply.text and reply.text != self._said:
            await self._say(f"\n\n{reply.text}" if self._said else reply.text)
        return reply

    async def answer(self, agent: Agent) -> str:
        """The action. It runs only calls that the model has just made, and never one from the history."""
        reply = await self._until_answer(agent)
        text = reply.text
        if reply.tool_calls:  # A vote then counts equal calls as one answer, whatever their ids.
            text = json.dumps([[call.name, call.args] for call in reply.tool_calls], sort_keys=True)
        self._replies.setdefault(text, reply)
        return text

    async def _until_answer(self, agent: Agent) -> Message:
        question = self._question

        def tools() -> list[Any]:
            # A client that demands a call means one of its own tools. It can never force the agent's.
            return [*(() if question.tool_choice else agent.tools), *question.tools.values()]

        if question.output is not None and not tools():
            return await self._formatted(agent, question.output)
        output = None if question.output is None else OptionalOutput(question.output)

        async def step() -> Message:
            choice = question.tool_choice
            reply = await self._complete(agent, tools=tools(), tool_choice=choice, output=output)
            theirs = [self._cleaned(call) for call in reply.tool_calls if call.name in question.tools]
            if theirs:
                # The agent's own calls in this reply are dropped, as the client's history could not hold
                # their results. The model makes them again in the next request.
                calls = theirs[:1] if question.one_call else theirs
                raise _CallsForClient(attrs.evolve(reply, tool_calls=calls))
            return reply

        try:
            reply = await take_steps(agent, step, MAX_STEPS)
        except _CallsForClient as calls:
            return agent.messages.push(calls.reply)
        if reply is None:
            raise StepLimitError(f"The agent took {MAX_STEPS} steps without an answer.", max_steps=MAX_STEPS)
        if output is None:
            return reply
        return await self._formatted(agent, output.schema, typed_reply(agent, output))

    async def _complete(self, agent: Agent, **options: Any) -> Message:
        try:
            return await self._call_model(agent, **options)
        except IncompleteReplyError as error:
            reply = error.reply
            is_plain = reply is not None and reply.text and not (reply.tool_calls or self._question.output)
            if reply is not None and is_plain and reply.finish_reason == "length":
                self._cut = reply
                self._said = reply.text if self._live else self._said
            raise

    async def _call_model(self, agent: Agent, **options: Any) -> Message:
        options |= _within_model_limit(agent, self._question.params)
        self._live = self._live and not has_guardrail(agent)  # A trigger may have added one.
        if not self._live:
            return await agent.complete(**options)
        assert self._say is not None
        gap = "\n\n" if self._said else ""  # The model made a remark before its last tool call.
        async with agent.stream(**options) as stream:
            async for piece in stream:
                await self._say(gap + piece)
                gap = ""
        self._said = stream.text or self._said
        assert stream.message is not None
        return stream.message

    async def _formatted(self, agent: Agent, schema: Schema, first_try: Message | None = None) -> Message:
        """A valid reply, as bare JSON. `first_try` is the tool loop's answer, if that was asked for so."""
        params = _within_model_limit(agent, self._question.params)
        value = await valid_value(agent, _ClientsOutput(schema), first_try, **params)
        text = json.dumps(value, ensure_ascii=False)
        return agent.messages.push(attrs.evolve(agent.messages.pop(), content=text, tool_calls=()))

    def _cleaned(self, call: ToolCall) -> ToolCall:
        """The call without the nulls that a provider's strict form puts in place of optional arguments."""
        return attrs.evolve(call, args=drop_nulls(call.args, self._question.tools[call.name].parameters))


def _may_change_answer(agent: Agent, triggers: list[Trigger]) -> bool:
    """Whether a flow or a guardrail could replace the model's text. A stream must not get round either."""
    return has_guardrail(agent) or any(each.around and each.key in triggers for each in listeners_of(agent))


def _followed_by(system: Any, addition: str) -> Any:
    """The agent's system prompt, which may be a function, with the client's after it."""
    if not callable(system):
        return f"{system}\n\n{addition}" if system else addition

    async def joined(agent: Agent) -> Any:
        text = system(agent)
        return _followed_by(await text if inspect.isawaitable(text) else text, addition)

    return joined


def _within_model_limit(agent: Agent, params: Mapping[str, Any]) -> Mapping[str, Any]:
    """A client may lower the `max_tokens` that the served model was given, but it may not raise it."""
    limit = (getattr(agent.model, "params", None) or {}).get("max_tokens")
    if limit and params.get("max_tokens", 0) > limit:
        return {**params, "max_tokens": limit}
    return params
