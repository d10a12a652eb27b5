"""Adapts a request so that llama.cpp's server treats it as a hosted model would."""

from __future__ import annotations

import json

import attrs

from espy._values.messages import Message
from espy._values.request import Request
from espy._values.usage import REFUSED
from espy.errors import ProviderError

# Without a limit, a small model that starts to repeat itself goes on until the context is full.
_MAX_TOKENS = 1024
# The server's default of 0.8 suits votes. But at 0.8, a small model often says that it lacks a tool it has.
_TOOL_TEMPERATURE = 0.3


def adapt(request: Request) -> Request:
    """The request to send in this one's place.

    Raises:
        ProviderError: The request holds an image.
    """
    if any(message.images for message in request.messages):
        raise ProviderError(
            "A local model reads text only. Remove the image, or use a provider with a vision model.",
            retryable=False,
            usage=REFUSED,
        )
    request = _adapt_tool_choice(request)
    request = _adapt_output(request)
    defaults: dict[str, float] = {"max_tokens": _MAX_TOKENS}
    if request.tools:
        defaults["temperature"] = _TOOL_TEMPERATURE
    return attrs.evolve(request, hints={**defaults, **request.hints})


def _adapt_tool_choice(request: Request) -> Request:
    choice = request.tool_choice
    if choice in (None, "auto"):
        return request
    if choice == "none":  # A model that sees the tools would still write calls, as text.
        return attrs.evolve(request, tools=(), tool_choice=None)
    tools = request.tools
    if choice != "required":  # The server ignores a tool's name here, so offer only that tool.
        tools = tuple(tool for tool in tools if tool.name == choice)
    # "required" only stops the model from ending before a call. Unless it is asked for one, it keeps talking.
    wanted = f"the {tools[0].name} tool" if len(tools) == 1 else "one of the tools"
    messages = _ending_with(request.messages, f"Call {wanted} now.")
    return attrs.evolve(request, messages=messages, tools=tools, tool_choice="required")


def _adapt_output(request: Request) -> Request:
    output = request.output
    if output is None:
        return request
    # The server makes the reply fit the schema, but never shows the schema to the model.
    ask = f"Answer in JSON that fits this schema. {output.description}".strip()
    schema = json.dumps(output.parameters, ensure_ascii=False)
    system = f"{request.system or ''}\n\n{ask}\n{schema}".lstrip("\n")
    # A reply that has to fit the schema could not call a tool.
    return attrs.evolve(request, system=system, output=None if request.tools else output)


def _ending_with(messages: tuple[Message, ...], note: str) -> tuple[Message, ...]:
    if messages and messages[-1].role == "user":  # Some chat templates refuse two user turns in a row.
        return (*messages[:-1], attrs.evolve(messages[-1], content=f"{messages[-1].text}\n\n{note}"))
    return (*messages, Message("user", note))
