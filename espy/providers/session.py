"""A completion model's calls: settle the request, encode it, send it once and decode the reply."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from importlib import import_module
from typing import Any

from espy._values.messages import Message
from espy._values.prices import ListPrice, Price
from espy._values.request import Request
from espy.providers.endpoint import Endpoint
from espy.providers.exchange import Exchange, conclude
from espy.providers.negotiation import learn, settle
from espy.providers.wires.wire import Wire

_WIRES = {"chat": "Chat", "responses": "Responses", "anthropic": "Messages"}


class Session:
    def __init__(self, endpoint: Endpoint, model: str, price: Price | ListPrice) -> None:
        provider = endpoint.provider
        kind = getattr(import_module(f"espy.providers.wires.{provider.wire}"), _WIRES[provider.wire])
        self._wire: Wire = kind(
            provider.name, model, "" if provider.name == "local" else endpoint.origin, price
        )
        self._endpoint, self._name = endpoint, f"{provider.name}:{model}"
        self._warned: set[str] = set()

    async def call(
        self, request: Request, own_params: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[str | Message, None]:
        """With `stream`, each piece of text; then the reply, once the connection has been handed back."""
        wire, endpoint = self._wire, self._endpoint
        if wire.provider == "local":
            from espy.providers import local

            endpoint.move(*await local.serve(wire.model))
            request = local.adapt(request)
        exchange = Exchange(endpoint, self._name)
        params: Mapping[str, Any] = {}
        decoder = failure = None
        known, spoken = frozenset[str](), False
        try:
            await exchange.reserve()
            request, params = settle(wire, own_params, request, self._warned)
            known = frozenset(wire.refused)
            body, decoder = wire.encode(request, params, stream)
            kind = await exchange.send(wire.path, body)
            del body
            # Some servers stream, or don't, whatever they were asked.
            if "stream" in kind or (stream and "json" not in kind and "html" not in kind):
                async with aclosing(exchange.pieces(decoder, kind)) as reads:
                    async for pieces in reads:
                        spoken = True
                        for piece in pieces if stream else ():
                            yield piece
            else:
                decoder.whole(await exchange.json())
            reply = conclude(decoder)
        except Exception as error:
            failure = exchange.explain(error, decoder)
        finally:
            await exchange.close()
        if failure is not None:
            learn(wire, request, params, known, failure)
            raise failure
        if stream and not spoken and reply.text:
            yield reply.text
        yield reply
