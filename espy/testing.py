"""A model for tests, which needs no network."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from typing import TypeAlias

import anyio
import attrs

from espy import Message, Price, Request, ToolCall, Usage, estimate_tokens

__all__ = ["ScriptedModel"]

Reply: TypeAlias = str | ToolCall | Sequence[ToolCall | str] | Message | BaseException | type[BaseException]


class ScriptedModel:
    """A model that says what it is told to.

    Args:
        replies: The replies in order, or a sync or async function from the request's messages to one.
            A reply is text, a `ToolCall`, a list of them, a `Message`, or an exception to raise.
            Usage is estimated from the text, unless a `Message` has its own.
        name: Its name in events.
        price: What its tokens cost; by default unknown.

    Attributes:
        requests: Every `Request` that it has had.
    """

    def __init__(
        self,
        replies: Iterable[Reply] | Callable[[list[Message]], Reply | Awaitable[Reply]],
        *,
        name: str = "scripted",
        price: Price | None = None,
    ) -> None:
        if isinstance(replies, str):
            raise TypeError(f"ScriptedModel takes a list of replies: ScriptedModel([{replies!r:.40}]).")
        self.name = name
        self.price = price
        self.requests: list[Request] = []
        self._script = replies if callable(replies) else deque(replies)

    async def complete(self, request: Request) -> Message:
        """The next reply."""
        self.requests.append(request)
        if not isinstance(self._script, deque):
            reply = self._script(list(request.messages))
        elif self._script:
            reply = self._script.popleft()
        else:
            raise AssertionError(f"ScriptedModel has no reply left for request {len(self.requests)}.")
        reply = await reply if inspect.isawaitable(reply) else reply
        await anyio.lowlevel.checkpoint()
        if isinstance(reply, BaseException | type):
            raise reply
        return self._counted(_as_message(reply), request)

    async def stream(self, request: Request) -> AsyncGenerator[str | Message, None]:
        """The next reply, a word at a time."""
        reply = await self.complete(request)
        for word in re.findall(r"\S+\s*|\s+", reply.text):
            yield word
            await anyio.lowlevel.checkpoint()
        yield reply

    def _counted(self, reply: Message, request: Request) -> Message:
        finish = reply.finish_reason or ("tool_calls" if reply.tool_calls else "stop")
        if reply.usage is not None:
            return attrs.evolve(reply, finish_reason=finish)
        sent = estimate_tokens(request.system or "") + estimate_tokens(request.messages)
        said = estimate_tokens(reply if reply.tool_calls else reply.text)
        limit = request.params.get("max_tokens") or said
        if said > limit:
            reply = attrs.evolve(reply, content=reply.text[: len(reply.text) * limit // said])
            said = limit
            finish = "length"
        usage = Usage(requests=1, input_tokens=sent, output_tokens=said, cost=self.price)
        return attrs.evolve(reply, usage=usage, finish_reason=finish)


def _as_message(reply: object) -> Message:
    if isinstance(reply, Message):
        return reply
    parts = list(reply) if isinstance(reply, list | tuple) else [reply]
    if not all(isinstance(part, str | ToolCall) for part in parts):
        raise TypeError(f"A scripted reply is text, ToolCalls, a Message or an exception, not {reply!r:.80}.")
    text = "".join(part for part in parts if isinstance(part, str))
    return Message("assistant", text, tool_calls=[part for part in parts if isinstance(part, ToolCall)])
