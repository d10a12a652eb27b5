"""What passes between the layers of a model call.

A layer is `layer(call, request, send)`. It may change the request, call `send` any number of times, or
answer by itself. No layer reads what another has set on `call`: what one needs of another comes with the
request, the response or the error.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

import attrs

from espy._engine.run import Held, Meter
from espy._values.messages import Message
from espy._values.request import Model, Request

if TYPE_CHECKING:
    from espy._engine.model_call import ModelCall


@attrs.frozen(kw_only=True)
class RoutedRequest(Request):
    """A request on its way through the layers. The model sees none of these added fields.

    Attributes:
        models: The model to ask, and then its fallbacks.
        streamed: Whether the reply's text is wanted in pieces.
        has_begun: Whether some of that text has already been given out, so that it cannot start again.
        failures: How many of the model's retries it has used up.
        meters: What its usage is added to.
        held: What has been reserved for it.
        extensions: Values for a layer further in, as in httpx.
    """

    models: tuple[Model, ...]
    streamed: bool
    meters: tuple[Meter, ...]
    has_begun: bool = False
    failures: int = 0
    held: tuple[Held, ...] = ()
    extensions: Mapping[str, Any] = {}

    @property
    def model(self) -> Model:
        return self.models[0]

    def extended(self, name: str, value: Any) -> Self:
        return attrs.evolve(self, extensions={**self.extensions, name: value})


def fields_of(request: Request) -> dict[str, Any]:
    """The fields that a model sees."""
    return {name: getattr(request, name) for name in _FIELDS}


_FIELDS = [field.name for field in attrs.fields(Request) if field.init]


class Response(NamedTuple):
    """A whole reply, with the request as it was when a model or a layer answered it."""

    message: Message
    request: RoutedRequest


ResponseStream: TypeAlias = AsyncGenerator[str | Response, None]
"""The pieces of a reply's text, if it streams, and then the response."""
Send: TypeAlias = Callable[[RoutedRequest], ResponseStream]


class Layer(Protocol):
    def __call__(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream: ...


def chain(call: ModelCall, layers: Sequence[Layer], send: Send) -> Send:
    """`send`, wrapped in the layers. The first is the outermost."""
    for layer in reversed(layers):
        send = functools.partial(layer, call, send=send)
    return send


def is_text(item: str | Response) -> bool:
    """Whether this is a piece of the reply's text. Reasoning and tool arguments pass by as empty text."""
    return isinstance(item, str) and bool(item)
