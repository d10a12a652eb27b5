"""What the engine asks of a model."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any, ClassVar, Protocol, runtime_checkable

import attrs

from espy._values.memo import Memoized
from espy._values.messages import Message

OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""The names that the wires have for `max_tokens`, any of which may stand in `extra_body`."""

PAUSED = "paused"
"""The `finish_reason` of a reply that the server has paused. The engine has the model go on with it."""

PAUSED_REPLY = "paused_reply"
"""The hint that holds such a reply. The model's next reply is the whole turn, with that part in it."""


@attrs.frozen
class Schema(Memoized):
    """A named JSON Schema of an object: a tool's parameters, or the shape of a typed reply.

    It is plain JSON Schema. Each wire derives its own strict form.

    Attributes:
        runs_at_provider: Whether it stands for a `ProviderTool`. Then `parameters` holds its options.
    """

    runs_at_provider: ClassVar[bool] = False

    name: str
    description: str
    parameters: dict[str, Any] = attrs.field(hash=False)


@attrs.frozen
class ProviderSchema(Schema):
    """A `ProviderTool`, as it stands among a request's tools."""

    runs_at_provider: ClassVar[bool] = True


@attrs.frozen(kw_only=True)
class Request:
    """One call to a model.

    Attributes:
        system: The system prompt.
        messages: The conversation as the buffer has it, so possibly with unanswered calls.
        tools: The tools on offer.
        tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name.
        output: The shape that the reply's text must have, as JSON.
        params: This call's parameters, which override the model's own.
        hints: Parameters that help but aren't needed. A wire that lacks one drops it silently.
    """

    system: str | None = None
    messages: tuple[Message, ...] = ()
    tools: tuple[Schema, ...] = ()
    tool_choice: str | None = None
    output: Schema | None = None
    params: Mapping[str, Any] = attrs.field(factory=dict)
    hints: Mapping[str, Any] = attrs.field(factory=dict)

    @property
    def functions(self) -> list[Schema]:
        """The tools on offer that the model calls, and the agent runs."""
        return [tool for tool in self.tools if not tool.runs_at_provider]

    @property
    def provider_tools(self) -> list[Schema]:
        """The tools on offer that the provider runs."""
        return [tool for tool in self.tools if tool.runs_at_provider]


@runtime_checkable
class Model(Protocol):
    """What an agent needs of a model. Each method makes one attempt, and fails with a `ProviderError`.

    The agent retries, falls back and keeps the budget. For that it reads these attributes, where a
    model has them: `max_retries` (an int), `fallback` (a sequence of models), `price` (a `Price`),
    `params` (a mapping, for its `max_tokens`) and `longest_reply` (the most tokens that it writes when
    it is sent no `max_tokens`).
    """

    @property
    def name(self) -> str:
        """Its name in events, traces and saved agents, such as `"openai:gpt-6-luna"`."""

    async def complete(self, request: Request) -> Message:
        """The whole reply."""

    def stream(self, request: Request) -> AsyncGenerator[str | Message, None]:
        """Each piece of text, then the whole reply. Closing the generator closes the request.

        Any task may advance it, so it must not hold a cancel scope across a `yield`.
        """


def with_fallbacks(model: Any) -> Iterator[Any]:
    """The model, and then each of its fallbacks, in the order in which they are tried."""
    yield model
    for fallback in getattr(model, "fallback", None) or ():
        yield from with_fallbacks(fallback)
