"""One attempt: a request goes out, and a reply or a `ProviderError` comes back."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import anyio
import httpx2
from pydantic_core import from_json

from espy._values.messages import Message
from espy.errors import IncompleteReplyError, ProviderError
from espy.providers import failures
from espy.providers.endpoint import Endpoint
from espy.providers.http import sse
from espy.providers.http.pool import BODY, Pool
from espy.providers.wires.wire import Decoder

MAX_REPLY_BYTES = 128 * 2**20
_DRAIN_SECONDS = 0.5
_NETWORK_PACKAGES = {"httpx2", "httpx", "httpcore2", "h11", "openai", "anthropic", "ssl", "anyio"}


class Exchange:
    """The slot, the response and the error handling of one request.

    Use it as `try: reserve, send, read; except Exception: explain; finally: close`, and raise what
    `explain` gave outside the `except`, so that the SDK's error, which may quote the key, is not chained.
    """

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        endpoint.open()
        self._endpoint, self._model = endpoint, model
        self._pool: Pool | None = None
        self._response: httpx2.Response | None = None

    async def reserve(self) -> None:
        """Wait for a connection. Encode afterwards, so that queued requests hold no bodies in memory."""
        pool = await Pool.of(self._endpoint.origin)
        await pool.reserve(self._endpoint.timeout)
        self._pool = pool

    async def send(self, path: str, body: bytes) -> str:
        """Send the request, and give the reply's content type."""
        self._response = await self._endpoint.post(path, body)
        kind: str = self._response.headers.get("content-type", "")
        return kind.lower()

    async def json(self) -> Any:
        """The whole body."""
        assert self._response is not None
        content = bytearray()
        blocks = _blocks(self._response)
        async with aclosing(blocks):
            async for block in blocks:
                content += block
                if len(content) > MAX_REPLY_BYTES:
                    raise failures.too_large("The reply", MAX_REPLY_BYTES)
        try:
            return from_json(content)
        except ValueError as error:
            if content.lstrip().startswith((b"{", b"[")):
                raise failures.garbled(f"it is not JSON ({error})") from None
        raise failures.garbled(failures.describe(bytes(content)))

    async def pieces(self, decoder: Decoder, kind: str) -> AsyncGenerator[list[str], None]:
        """Feed a streamed body to `decoder`, giving the text of each read from the network."""
        assert self._response is not None
        if "amazon.eventstream" in kind:
            import anthropic

            framed = anthropic.AsyncStream(
                cast_to=object, response=self._response, client=self._endpoint.client
            )
            async for each in framed:
                if piece := decoder.feed(each):
                    yield [piece]
            return
        events, size, quiet_since = sse.Events(), 0, None
        feed, parse = decoder.feed, sse.parse
        blocks = _blocks(self._response)
        async with aclosing(blocks):
            while not decoder.closed:
                try:
                    block = await anext(blocks, None)
                except Exception:
                    if decoder.finished:  # Only the usage or the end marker was still to come.
                        return
                    raise
                if (size := size + len(block or b"")) > MAX_REPLY_BYTES:
                    raise failures.too_large("The reply", MAX_REPLY_BYTES)
                texts, alive = [], False
                try:
                    for event in events.end() if block is None else events.feed(block):
                        if (data := parse(event)) is not None:
                            alive = alive or data.get("type") != "ping"
                            if piece := feed(data):
                                texts.append(piece)
                            if decoder.closed:
                                break
                except Exception:
                    if texts:  # What a reader sees must not depend on where the network cut the bytes.
                        yield texts
                    raise
                if texts:
                    yield texts
                if block is None:
                    return
                # Keep-alives defeat the socket's own timeout.
                if alive:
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
        """The error to raise for `error`. One that is no failure of the provider's is raised again."""
        endpoint, response = self._endpoint, self._response
        if isinstance(error, ProviderError):
            failure = error
            failure.__context__ = None
        elif response is None and getattr(getattr(error, "response", None), "status_code", 0) >= 300:
            response = error.response  # type: ignore[attr-defined]
            failure = failures.rejected(response)
        elif response is not None and isinstance(error, failures.MALFORMED):
            failure = failures.garbled(f"it has an unexpected shape ({type(error).__name__}: {error})")
        elif decoder is not None and isinstance(body := getattr(error, "body", None), dict):
            failure = decoder.failure(body)  # An error event that the SDK has read out of Bedrock's frames.
        elif isinstance(error, OSError) or type(error).__module__.partition(".")[0] in _NETWORK_PACKAGES:
            failure = failures.broken(error, endpoint.origin, reading=response is not None)
            texts = " ".join(f"{each} {each!r}" for each in failures.causes(error))
            if endpoint.blank(texts) == texts:
                failure.__cause__ = error
        else:
            raise error
        if decoder is not None and failure.usage is None and decoder.finished:
            failure.usage = decoder.usage
        return endpoint.sign(failure, self._model, response)

    async def close(self) -> None:
        try:
            if self._response is not None and not self._response.is_closed:
                with anyio.CancelScope(shield=True):
                    await self._response.aclose()
        finally:
            if self._pool is not None:
                self._pool.release()


def _blocks(response: httpx2.Response) -> Any:
    """A generator of the body's bytes."""
    if BODY not in response.extensions:
        return response.aiter_bytes()
    # The wrappers around the body cost time for each chunk, and Anthropic's leaves a generator open.
    body = response.stream = response.extensions[BODY]
    return response.aiter_bytes() if "content-encoding" in response.headers else aiter(body)


def conclude(decoder: Decoder) -> Message:
    """The reply, if the decoder has seen its end."""
    if not decoder.finished:
        raise IncompleteReplyError("The stream ended before the reply was complete.", retryable=True)
    return decoder.message()
