"""Sends one HTTP request, reads its response, and turns any failure into a `ProviderError`."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any

import anyio
import httpx2
from pydantic_core import from_json

from espy._values.messages import Message
from espy.errors import AuthError, IncompleteReplyError, ProviderError, mark_unsent
from espy.providers import failures
from espy.providers.credentials import redacted
from espy.providers.endpoint import Endpoint
from espy.providers.http import sse
from espy.providers.http.connection import ON_SENT
from espy.providers.http.pool import BODY, Pool
from espy.providers.wires.wire import Decoder

MAX_REPLY_BYTES = 128 * 2**20
_DRAIN_SECONDS = 0.5  # How long to wait for the end of a body after its last event.
_KEEP_ALIVES = ("ping", "keepalive", "keep_alive", "heartbeat", "response.in_progress", "response.queued")


class Exchange:
    """One request and its response.

    The caller reserves a connection, sends and reads. It passes any exception to `explain`, and always
    calls `close`. It must raise the error from `explain` outside its `except` block. Otherwise Python
    would attach the SDK's exception, which may quote the key.
    """

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        try:
            endpoint.open()
        except ProviderError as error:
            error.model = model
            raise
        self._endpoint = endpoint
        self._model = model
        self._fresh_key: str | None = None
        self._pool: Pool | None = None
        self._response: httpx2.Response | None = None
        self.on_output: Callable[[], None] | None = None
        """A function to call once, when the model's first output has come."""

    def report_output(self) -> None:
        if self.on_output is not None:
            self.on_output()
            self.on_output = None

    async def reserve(self) -> None:
        """Wait for a connection. Encode afterwards, so that queued requests hold no bodies in memory."""
        pool = await Pool.of(self._endpoint.origin)
        try:
            await pool.reserve(self._endpoint.timeout)
        except anyio.get_cancelled_exc_class() as cancellation:
            mark_unsent(cancellation)
            raise
        self._pool = pool

    async def send(self, path: str, body: bytes) -> str:
        """Send the request, and return the response's content type."""
        # A timer may keep a copy of this context, so what is put in it must not refer to the model.
        sent: list[bool] = []
        token = ON_SENT.set(lambda: sent.append(True))
        try:
            self._fresh_key = await self._endpoint.fresh_key()
            # Interim responses, or an error's body that trickles in, would keep resetting the socket's timer.
            with anyio.move_on_after(2 * self._endpoint.timeout):
                self._response = await self._endpoint.post(path, body, self._fresh_key)
        except BaseException as error:  # On trio, a cancelled connection attempt raises a group.
            # The user's own client does not say when it sends.
            if not (sent or self._endpoint.borrowed or isinstance(error, Exception)):
                mark_unsent(error)
            raise
        finally:
            ON_SENT.reset(token)
        if self._response is None:
            raise failures.stalled(self._endpoint.origin)
        content_type: str = self._response.headers.get("content-type", "")
        return content_type.lower()

    async def json(self) -> Any:
        """Read the whole body, and parse it."""
        assert self._response is not None
        content = bytearray()
        last_heard = time.monotonic()
        blocks = _blocks(self._response)
        async with aclosing(blocks):
            async for block in blocks:
                content += block
                if len(content) > MAX_REPLY_BYTES:
                    raise failures.too_large("The reply", MAX_REPLY_BYTES)
                # Some servers send blank lines while they wait, which reset the socket's timeout.
                if not block.isspace():
                    last_heard = time.monotonic()
                elif time.monotonic() - last_heard > self._endpoint.timeout:
                    raise failures.stalled(self._endpoint.origin)
        await self._response.aclose()  # `close` would do this behind a shield, which costs more.
        try:
            return from_json(content)
        except ValueError as error:
            if content.lstrip().startswith((b"{", b"[")):
                raise failures.garbled(f"it is not JSON ({error})") from None
        raise failures.garbled(failures.describe(bytes(content)))

    def pieces(self, decoder: Decoder, content_type: str) -> AsyncGenerator[list[str], None]:
        """Feed a streamed body to `decoder`. Yield the pieces of text that each network read brings."""
        if "amazon.eventstream" in content_type:
            return self._bedrock_pieces(decoder)
        return self._event_pieces(decoder, sse.Lines() if "ndjson" in content_type else sse.Events())

    async def _bedrock_pieces(self, decoder: Decoder) -> AsyncGenerator[list[str], None]:
        """Bedrock wraps each event in a binary frame, which the user's Anthropic client can read."""
        import anthropic

        assert self._response is not None
        events = anthropic.AsyncStream(cast_to=object, response=self._response, client=self._endpoint.client)
        async for event in events:
            decoder.identify(event)
            piece = decoder.feed(event)
            if decoder.deltas:
                yield [*decoder.deltas]
                decoder.deltas.clear()
            if self.on_output is not None and decoder.started:
                self.report_output()
            if piece:
                yield [piece]

    async def _event_pieces(self, decoder: Decoder, splitter: sse.Events) -> AsyncGenerator[list[str], None]:
        assert self._response is not None
        size = 0
        quiet_since = None
        blocks = _blocks(self._response)
        async with aclosing(blocks):
            while not decoder.closed:
                try:
                    block = await anext(blocks, None)
                except Exception:
                    if decoder.finished:  # Only the usage or the end marker was still to come.
                        return
                    raise
                size += len(block or b"")
                if size > MAX_REPLY_BYTES:
                    raise failures.too_large("The reply", MAX_REPLY_BYTES)
                texts: list[str] = []
                try:
                    events = splitter.end() if block is None else splitter.feed(block)
                    made_progress = _feed(decoder, events, texts)
                except Exception:
                    # The text before an error is delivered even if both came in the same read.
                    if texts:
                        yield texts
                    raise
                if self.on_output is not None and decoder.started:
                    self.report_output()
                if texts:
                    yield texts
                if block is None:
                    return
                # Keep-alive messages reset the socket's timeout, so a stalled reply is timed here.
                if made_progress:
                    quiet_since = None
                elif quiet_since is None:
                    quiet_since = time.monotonic()
                elif time.monotonic() - quiet_since > self._endpoint.timeout:
                    raise failures.stalled(self._endpoint.origin)
            # A connection can be used again only if its body was read to the end.
            with anyio.move_on_after(_DRAIN_SECONDS), suppress(Exception):
                async for _ in blocks:
                    pass

    def explain(self, error: Exception, decoder: Decoder | None = None) -> ProviderError:
        """The `ProviderError` to raise for `error`. If the provider is not the cause, `error` is raised."""
        response = self._response
        error_response: Any = getattr(error, "response", None)
        error_body = getattr(error, "body", None)
        if isinstance(error, ProviderError):
            failure = error
            failure.__context__ = None
        elif response is None and getattr(error_response, "status_code", 0) >= 300:
            response = error_response
            failure = failures.rejected(error_response)
        elif response is not None and isinstance(error, failures.MALFORMED):
            failure = failures.garbled(f"it has an unexpected shape ({type(error).__name__}: {error})")
        elif decoder is not None and isinstance(error_body, dict):
            failure = decoder.failure(error_body)  # The SDK found an error event in Bedrock's frames.
        elif failures.is_network_error(error):
            failure = failures.broken(error, self._endpoint.origin, reading=response is not None)
            if not self._quotes_a_key(error):
                failure.__cause__ = error
        elif self._endpoint.borrowed and isinstance(error, RuntimeError) and "loop is closed" in str(error):
            # The user's client had kept a connection of an earlier event loop, and has now dropped it.
            failure = failures.broken(error, self._endpoint.origin, reading=False)
        else:
            raise error
        if decoder is not None and failure.usage is None and decoder.finished:
            failure.usage = decoder.usage
        self._make_showable(failure, response)
        return failure

    def _make_showable(self, error: ProviderError, response: httpx2.Response | None) -> None:
        """The error's message becomes one short line that names the model and has no key.

        If the error has a second argument, that is advice for the user, and it is never cut off.
        """
        secrets = self._secrets({} if response is None else response.request.headers)
        reason, *advice = error.args
        reason = failures.as_short_sentence(redacted(reason, secrets))
        advice_on_key = self._endpoint.advice_on_key() if isinstance(error, AuthError) else None
        if advice_on_key:
            advice = [advice_on_key]
        error.args = (" ".join([f"{self._model}: {reason}", *advice]).strip(),)
        error.model = self._model
        if error.code:
            error.code = redacted(error.code, secrets)[:100]
        if response is not None:
            request_id = response.headers.get("x-request-id", response.headers.get("request-id"))
            if request_id:
                error.request_id = redacted(request_id, secrets)

    def _quotes_a_key(self, error: Exception) -> bool:
        shown = " ".join(f"{cause} {cause!r}" for cause in failures.causes(error))
        return redacted(shown, self._secrets({})) != shown

    def _secrets(self, sent_headers: Mapping[str, str]) -> list[object]:
        return [self._fresh_key, *self._endpoint.secrets(sent_headers)]

    async def close(self) -> None:
        """Close the response, and free the place in the pool."""
        try:
            if self._response is not None and not self._response.is_closed:
                with anyio.CancelScope(shield=True):
                    await self._response.aclose()
        finally:
            if self._pool is not None:
                self._pool.release()


def _feed(decoder: Decoder, events: list[bytes], texts: list[str]) -> bool:
    """Decode `events`, adding their text to `texts`. Return whether any was more than a keep-alive."""
    made_progress = False
    for event in events:
        data = sse.parse(event)
        if data is None:
            continue
        if not decoder.response:
            decoder.identify(data)
        piece = decoder.feed(data)
        made_progress = made_progress or bool(piece) or not _is_keep_alive(data)
        if decoder.deltas:
            texts += decoder.deltas
            decoder.deltas.clear()
        if piece:
            texts.append(piece)
        if decoder.closed:
            break
    return made_progress


def _is_keep_alive(event: Any) -> bool:
    choices = event.get("choices")
    if not choices:
        return choices is not None or event.get("type") in _KEEP_ALIVES
    # On Chat Completions, a keep-alive is a chunk with nothing in it.
    delta = choices[0].get("delta") or {}
    return not (choices[0].get("finish_reason") or any(delta[name] for name in delta if name != "role"))


def _blocks(response: httpx2.Response) -> Any:
    """An async generator of the body's bytes."""
    if BODY not in response.extensions:  # It came through the user's own client.
        return response.aiter_bytes()
    # Skip the wrappers that httpx and the SDK put round the body. Anthropic's leaves a generator open.
    body = response.extensions[BODY]
    response.stream = body
    if "content-encoding" in response.headers:
        return response.aiter_bytes()  # This decompresses it.
    return aiter(body)


def finished_reply(decoder: Decoder) -> Message:
    """The decoder's reply. Raises `IncompleteReplyError` if the stream stopped before its end."""
    if not decoder.finished:
        raise IncompleteReplyError("The stream ended before the reply was complete.", retryable=True)
    return decoder.message()
