"""Makes a request mean to llama.cpp's server what it means to a hosted one."""

from __future__ import annotations

import json

import attrs

from espy._values.messages import Message
from espy._values.request import Request
from espy._values.usage import REFUSED
from espy.errors import ProviderError

# Unlimited, a small model that starts to repeat itself goes on until the context is full.
_MAX_TOKENS = 1024
# At the server's 0.8, which suits votes, a small model often denies having the tool that it needs.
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
    system, messages, output = request.system, request.messages, request.output
    tools, choice = request.tools, request.tool_choice
    if choice == "none":  # The model would still write its calls, as text.
        tools, choice = (), None
    elif choice not in (None, "auto"):
        if choice != "required":  # The server ignores a name.
            tools, choice = tuple(tool for tool in tools if tool.name == choice), "required"
        # The server only forbids the model to stop before a call. Unless asked for one, it talks on and on.
        wanted = f"the {tools[0].name} tool" if len(tools) == 1 else "one of the tools"
        messages = _ending_with(messages, f"Call {wanted} now.")
    if output is not None:
        # The server holds the reply to the schema but never shows it to the model.
        ask = f"Answer in JSON that fits this schema. {output.description}".strip()
        schema = json.dumps(output.parameters, ensure_ascii=False)
        system = f"{system or ''}\n\n{ask}\n{schema}".lstrip("\n")
        if tools:  # Held to a schema, the model could call no tool.
            output = None
    hints = {
        "max_tokens": _MAX_TOKENS,
        **({"temperature": _TOOL_TEMPERATURE} if tools else {}),
        **request.hints,
    }
    return attrs.evolve(
        request, system=system, messages=messages, tools=tools, tool_choice=choice, output=output, hints=hints
    )


def _ending_with(messages: tuple[Message, ...], note: str) -> tuple[Message, ...]:
    if messages and messages[-1].role == "user":  # Some chat templates refuse two user turns in a row.
        return (*messages[:-1], attrs.evolve(messages[-1], content=f"{messages[-1].text}\n\n{note}"))
    return (*messages, Message("user", note))
