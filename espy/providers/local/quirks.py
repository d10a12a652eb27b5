"""Makes a request mean to llama.cpp's server what it means to a hosted one."""

from __future__ import annotations

import json

import attrs

from espy.errors import ProviderError
from espy.request import Request
from espy.usage import REFUSED

# Unlimited, a small model that starts to repeat itself goes on until the context is full.
_HINTS = {"max_tokens": 1024}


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
    tools, choice, output = request.tools, request.tool_choice, request.output
    notes = []
    if choice == "none":  # The model would still write its calls, as text.
        tools, choice = (), None
    elif choice not in (None, "auto", "required"):  # The server ignores a name.
        tools, choice = tuple(tool for tool in tools if tool.name == choice), "required"
    if output is not None:
        # The server holds the reply to the schema but never shows it to the model.
        schema = json.dumps(output.parameters, ensure_ascii=False)
        notes.append(f"Answer in JSON that fits this schema. {output.description}".strip() + f"\n{schema}")
        if tools:  # Held to a schema, the model could call no tool.
            output = None
    return attrs.evolve(
        request,
        system="\n\n".join(filter(None, [request.system, *notes])) or None,
        tools=tools,
        tool_choice=choice,
        output=output,
        hints={**_HINTS, **request.hints},
    )
