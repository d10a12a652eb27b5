"""Adapts a request so that llama.cpp's server treats it as a hosted model would."""

from __future__ import annotations

import attrs

from espy._values.request import Request
from espy._values.usage import REFUSED
from espy.errors import ProviderError
from espy.providers.adapting import with_choice_in_words, with_schema_in_words
from espy.providers.catalog import LOCAL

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
    request = with_choice_in_words(request)
    # The server makes the reply fit the schema, but never shows the schema to the model. And a reply
    # that has to fit the schema could not call a tool.
    request = with_schema_in_words(request, enforced=not request.tools)
    defaults: dict[str, float] = {"max_tokens": LOCAL.quirks.longest_reply}
    if request.tools:
        defaults["temperature"] = _TOOL_TEMPERATURE
    return attrs.evolve(request, hints={**defaults, **request.hints})
