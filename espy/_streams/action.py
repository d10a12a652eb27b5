"""An action that goes on only as its text is read, which is how `ask_stream` streams a whole tool loop.

The action has no task of its own. Whichever task reads the stream runs it as far as its next piece of text.
So a slow reader slows the request, and the rules of a `Stream` on turns, limits and rollback still hold.
"""

from __future__ import annotations

import contextvars
import functools
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing, suppress
from typing import Any, NamedTuple

import anyio

from espy._engine.action import ActionRun
from espy._engine.model_call import ModelCall
from espy._engine.turn_lock import Drain
from espy._streams.stream import Stream
from espy._values.messages import Message
from espy.errors import ungroup


class NextReply(str):
    """The piece that stands between the texts of two replies."""


class _Piece(NamedTuple):
    text: str


class _Closed(BaseException):
    """Unwinds an action whose stream was closed."""


class StreamedAction(ActionRun):
    """An action whose result is the `Stream` of what its own model calls say.

    The calls of its listeners, tools and forks are not part of that. So under an `around` listener, which
    may drop or change any reply, the stream has only the final result.

    Attributes:
        typed: Whether only replies that were asked for as JSON are given to the reader.
        as_text: Turns the action's result into the text that a model would have written.
        results: Gets the action's result, once the action has succeeded.
    """

    typed = False
    as_text: Callable[[Any], str] = str
    results: list[Any]
    _result: Any = None
    _drain: Drain | None = None
    _last_piece = ""
    _last_reply: Message | None = None

    async def _act(self) -> Stream:
        return Stream(functools.partial(self._read, super()._act, contextvars.copy_context()))

    async def succeed(self, text: Any) -> None:
        self.results.append(await super().succeed(self._result))

    async def relay(self, call: ModelCall) -> Message:
        """Make one of the action's model calls, and stop at each piece of its text until that is read."""
        is_shown = not self.typed or call.request.output is not None
        is_first = True
        async with aclosing(call.items(self._drain)) as items:
            async for item in items:
                if isinstance(item, Message):
                    reply = item
                elif is_shown and isinstance(item, str):
                    await self._say(item, begins_reply=is_first)
                    is_first = False
        self._last_reply = None if is_first else reply
        return reply

    async def _say(self, text: str, *, begins_reply: bool) -> None:
        if begins_reply and self._last_piece:
            if self.typed:
                await _hand_over(NextReply("\n\n"))
            elif not self._last_piece[-1].isspace():
                await _hand_over("\n\n")
        self._last_piece = text
        await _hand_over(text)

    async def _answer(self, act: Callable[[], Coroutine[Any, Any, Any]]) -> Message:
        """Run the action, and return its answer as a message. If no reply has said the answer, say it."""
        self._result = await act()
        if self._last_reply is not None and not self._last_reply.tool_calls:
            return self._last_reply
        text = self.as_text(self._result)
        if text:
            await self._say(text, begins_reply=True)
        last = self.agent.messages[-1] if self.agent.messages else None
        if last is not None and last.role == "assistant" and last.text == text:
            return last
        return Message("assistant", text)

    async def _read(
        self,
        act: Callable[[], Coroutine[Any, Any, Any]],
        context: contextvars.Context,
        drain: Drain,
    ) -> AsyncGenerator[str | Message, None]:
        self._drain = drain
        action = self._answer(act)
        try:
            while True:
                item = await _advance(action, context, None)
                if isinstance(item, Message):
                    break
                try:
                    yield item
                except BaseException:
                    with anyio.CancelScope(shield=True), suppress(_Closed):
                        await _advance(action, context, _Closed())
                    raise
        except ExceptionGroup as group:
            raise ungroup(group) from None
        finally:
            self._drain = None
        yield item


@types.coroutine
def _hand_over(text: str) -> Generator[_Piece, None, None]:
    """Suspend the action, with `text` for its reader. No cancel scope may be open in the action here."""
    yield _Piece(text)


@types.coroutine
def _advance(
    action: Coroutine[Any, Any, Message], context: contextvars.Context, error: BaseException | None
) -> Generator[Any, Any, str | Message]:
    """Await `action`, in its own context, until it hands over a piece or returns. `error` is raised in it."""
    sent = None
    while True:
        try:
            signal = context.run(action.send, sent) if error is None else context.run(action.throw, error)
        except StopIteration as end:
            answer: Message = end.value
            return answer
        if isinstance(signal, _Piece):
            return signal.text
        error = None
        try:
            sent = yield signal  # Anything else is meant for the event loop.
        except BaseException as raised:
            error = raised
