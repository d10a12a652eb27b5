"""Runs one call of a `CompletionModel`: fit the params, encode the request, send it and decode the reply."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from espy._values.deltas import WANTS_DELTAS
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.prices import ListPrice, Price
from espy._values.request import PAUSED_REPLY, Request
from espy.errors import IncompleteReplyError, ProviderError, mark_unsent
from espy.providers.endpoint import Endpoint
from espy.providers.exchange import Exchange, finished_reply
from espy.providers.lessons import Lessons
from espy.providers.negotiation import fit_request
from espy.providers.ollama import OllamaModel
from espy.providers.pacing import Rates
from espy.providers.refusals import suggest_another_way
from espy.providers.wires.abilities import check_abilities
from espy.providers.wires.caching import plan_of
from espy.providers.wires.ollama import Ollama
from espy.providers.wires.sdks import ANTHROPIC
from espy.providers.wires.think_tags import ThinkTags
from espy.providers.wires.wire import Wire


class Session:
    """What one model keeps between calls: its wire, its lessons, and the params that it has warned about."""

    def __init__(self, endpoint: Endpoint, model: str, price: Price | ListPrice, *, strict: bool) -> None:
        provider = endpoint.provider
        # A local server has a new port at each start, but it is still the same model.
        origin = "" if provider.run_by_espy else endpoint.origin
        wire_class = provider.wire()
        self._wire = wire_class(provider.name, model, origin, price, endpoint.quirks)
        if not strict:
            self._wire = self._wire.without({"strict"})
        self._lessons = Lessons(self._wire.author)
        self._ollama = OllamaModel(endpoint, model) if isinstance(self._wire, Ollama) else None
        # Only a stream shows when a reply begins. But some servers send no usage with one.
        self._streams_have_usage = endpoint.is_providers_own or not self._wire.usage_is_optional
        self._endpoint = endpoint
        self._name = f"{provider.name}:{model}"
        self._warned: set[str] = set()

    async def call(
        self, request: Request, model_params: Mapping[str, Any], stream: bool, rates: Rates | None
    ) -> AsyncGenerator[str | Message, None]:
        """Make one attempt. Yield each piece of text if `stream` is true, and then the whole reply.

        The connection is back in the pool before the whole reply is yielded.
        """
        check_abilities(self._name, self._wire.quirks, request)
        given = {**model_params, **request.params}
        original = request
        wire = self._wire.without(self._lessons.recall(original, given))
        request = await self._prepare(self._lessons.without_refused_echoes(request), given)
        exchange = Exchange(self._endpoint, self._name)
        plan = plan_of(request)
        if plan is not None:
            plan.sending()
            exchange.on_output = plan.began
        can_watch = self._streams_have_usage and wire.refused.isdisjoint(("stream", "stream_options"))
        streamed = stream or (plan is not None and plan.awaited and can_watch)
        ticket = None
        params: Mapping[str, Any] = {}
        decoder = None
        failure = None
        has_read_text = False
        is_sent = False
        try:
            if rates is not None:
                ticket = await rates.wait(request, given, wire.quirks)
            await exchange.reserve()
            request, params = fit_request(wire, model_params, request, self._warned)
            body, decoder = wire.encode(request, params, streamed)
            if WANTS_DELTAS in request.hints:
                decoder.deltas = []
            is_sent = True
            content_type = await exchange.send(wire.request_path(streamed), body)
            del body  # It may be large, and the reply may take minutes.
            if _is_streamed(content_type, asked_for_stream=streamed):
                tags = ThinkTags()
                async with aclosing(exchange.pieces(decoder, content_type)) as reads:
                    async for read in reads:
                        pieces = tags.filter(read, with_deltas=decoder.deltas is not None)
                        has_read_text = has_read_text or any(pieces)
                        if stream:
                            for piece in pieces:
                                yield piece
            else:
                whole = await exchange.json()
                decoder.whole(whole)
                decoder.identify(whole)
            reply = finished_reply(decoder)
            self._streams_have_usage |= streamed and reply.usage is not None
            _check_not_empty(reply, original, given, wire)
            memo_of(reply)["response"] = decoder.response  # It is for `ModelEnd`, and is not saved.
            exchange.report_output()
        except BaseException as error:
            if not is_sent:
                mark_unsent(error)
            if not isinstance(error, Exception):
                raise
            failure = exchange.explain(error, decoder)
        finally:
            await exchange.close()
        if ticket is not None:
            ticket.settle(reply.usage if failure is None else failure.usage)
        if failure is not None:
            suggest_another_way(wire, request, params, failure)
            if self._ollama is not None:
                await self._ollama.after_failure(request, failure)
            raise failure
        self._lessons.note_success(original, given)
        if self._ollama is not None:
            self._ollama.note_success(request)
        if stream and not has_read_text and reply.text:
            paused = request.hints.get(PAUSED_REPLY)
            yield reply.text.removeprefix(paused.text) if paused else reply.text
        yield reply

    async def _prepare(self, request: Request, params: Mapping[str, Any]) -> Request:
        """The request to send to a server on the user's own computer. A local model's is started first."""
        try:
            if self._ollama is not None:
                return await self._ollama.prepare(request, params)
            if not self._endpoint.provider.run_by_espy:
                return request
            from espy.providers import local

            url, key = await local.serve(self._wire.model)
            self._endpoint.point_at(url, key)
            return local.adapt(request)
        except BaseException as error:
            mark_unsent(error)
            if isinstance(error, ProviderError):
                error.model = self._name
            raise


def _check_not_empty(reply: Message, request: Request, params: Mapping[str, Any], wire: Wire) -> None:
    """A reply with nothing in it is a fault of the server's, which the next attempt may not have."""
    if reply.text.strip() or reply.finish_reason != "stop" or params.get("stop"):
        return
    is_claude = wire.sdk is ANTHROPIC or "claude" in wire.model
    if is_claude and request.messages and request.messages[-1].role == "tool":
        return  # Claude may have said all that it had to before it called the tool.
    error = IncompleteReplyError(
        "The reply was empty.", code="empty_reply", retryable=True, usage=reply.usage
    )
    error.reply = reply
    raise error


def _is_streamed(content_type: str, *, asked_for_stream: bool) -> bool:
    """Whether a response is a stream. Some servers ignore what was asked for, so the content type decides."""
    if "stream" in content_type or "ndjson" in content_type:
        return True
    return asked_for_stream and "json" not in content_type and "html" not in content_type
