"""The built-in actions that make one reply, and push it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast, overload

from espy._engine.steering import hear
from espy._streams.partial import PartialStream
from espy._streams.stream import Stream
from espy._tools.json_schema import Mismatch
from espy._tools.notation import Function
from espy._tools.output import Output, read_json
from espy._tools.tool import Tool
from espy._values.messages import Message
from espy.errors import IncompleteReplyError, InvalidOutputError

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from espy._agent.agent import Agent

T = TypeVar("T")
Form: TypeAlias = Function | Tool[..., Any] | Output
CORRECTIONS = 2


async def io_completion(agent: Agent) -> str:
    """Get one reply, push it and return its text."""
    await hear(agent)
    reply = await agent.complete()
    agent.messages.push(reply)
    return reply.text


async def stream_completion(agent: Agent) -> Stream:
    """Return a `Stream` of the reply's text. The reply is pushed, and the action ends, when that does."""
    await hear(agent)
    return agent.stream().then(agent.messages.push)


class FunctionCompletion(Protocol):
    """The type of `function_completion`, which lets `do_action` infer its result from `args`."""

    returns_what_it_is_given: bool

    @overload
    def __call__(self, agent: Agent, target: Function | Tool[..., Any]) -> Awaitable[dict[str, Any]]: ...
    @overload
    def __call__(self, agent: Agent, target: TypeForm[T]) -> Awaitable[T]: ...


class PartialCompletion(Protocol):
    """The type of `partial_completion`."""

    streams: bool

    def __call__(self, agent: Agent, output: TypeForm[T]) -> Awaitable[PartialStream[T]]: ...


def _typed(fn: Any) -> FunctionCompletion:
    return cast(FunctionCompletion, fn)


@_typed
async def function_completion(agent: Agent, target: Any) -> Any:
    """Get a validated value of a type; or the validated arguments of a tool or `Function`, as a dict.

    No tool is run. An invalid reply goes back to the model with the reason, twice at most, and only
    the valid one is pushed.

    Raises:
        InvalidOutputError: The third reply was invalid too.
        IncompleteReplyError: `max_tokens` cut the value off.
    """
    return await valid_value(agent, form_of(target))


async def valid_value(agent: Agent, form: Form, first_try: Message | None = None, **params: Any) -> Any:
    """What `function_completion` does. `first_try` is a reply that has come, and is not pushed yet."""
    detour: list[Message] = []  # The invalid replies and their corrections, which are not kept.
    try:
        if first_try is None:
            await hear(agent)
        if first_try is None and agent.messages and agent.messages[-1].role == "assistant":
            detour.append(agent.messages.push("Now give the answer in the format asked for.", transient=True))
        for tries in range(1 + CORRECTIONS):
            if tries:
                await hear(agent)
            if first_try is not None and not tries:
                reply = first_try
            elif isinstance(form, Output):
                reply = await agent.complete(output=form.schema, **params)
            else:
                reply = await agent.complete(tools=[form.schema], tool_choice=form.name, **params)
            try:
                value = form.read(reply.text) if isinstance(form, Output) else _arguments(form, reply)
            except Mismatch as error:
                reason = str(error)
            else:
                agent.messages.push(reply)
                return value
            detour.append(agent.messages.push(reply, transient=True))
            detour += [agent.messages.push(m, transient=True) for m in _correction(reply, reason, form)]
    finally:
        # If this function was awaited directly, no action ends here to drop the transient messages.
        gone = set(map(id, detour))
        if gone:
            agent.messages[:] = [message for message in agent.messages if id(message) not in gone]
    raise InvalidOutputError(
        f"The model gave no valid {form.schema.name} in {1 + CORRECTIONS} tries. The last problem: {reason}. "
        "Describe the fields, simplify the type or use a stronger model.",
        text=reply.text,
        reason=reason,
    )


def form_of(target: Any) -> Form:
    if isinstance(target, Function | Tool):
        return target
    if target is None or (type(target) is tuple and not target) or isinstance(target, str):
        raise TypeError(
            "function_completion needs a type, a tool or a Function as its args, such as "
            "do_action(function_completion, list[str]). For espionox's notation, use Function.parse(text)."
        )
    return Tool(target) if inspect.isroutine(target) else Output.of(target)


def _arguments(function: Function | Tool[..., Any], reply: Message) -> Any:
    if reply.finish_reason == "length":
        raise IncompleteReplyError(f"max_tokens cut off the call of {function.name}. Raise it.")
    call = next((call for call in reply.tool_calls if call.name == function.name), None)
    if call is not None and call.malformed is None:
        return function.validate(call.args)
    if call is not None:
        raise Mismatch("the arguments are not a valid JSON object")
    # A server that ignores tool_choice lets the model write the arguments as text.
    if not reply.tool_calls and "{" in reply.text:
        written = read_json(reply.text)
        if isinstance(written, dict):
            return function.validate(written)
    raise Mismatch(f"{function.name} was not called")


def _correction(reply: Message, reason: str, form: Form) -> list[Message]:
    again = f"Call {form.schema.name} again."
    if isinstance(form, Output):
        again = f"Reply with only JSON that fits this schema: {json.dumps(form.schema.parameters)}"
    text = f"That is not valid: {reason}. {again}"
    results = [Message("tool", text, tool_call_id=c.id, name=c.name, is_error=True) for c in reply.tool_calls]
    return results or [Message("user", text)]


def _partial(fn: Any) -> PartialCompletion:
    fn.streams = True
    return cast(PartialCompletion, fn)


@_partial
async def partial_completion(agent: Agent, output: Any) -> PartialStream[Any]:
    """Return a `PartialStream` of a typed value as it grows. The reply is pushed once it is valid."""
    typed = Output.of(output)
    await hear(agent)
    partials: PartialStream[Any] = PartialStream(agent.stream(output=typed.schema), typed)
    partials.stream.then(agent.messages.push)
    return partials


stream_completion.streams = True  # type: ignore[attr-defined]
