"""Gives an answer the citations of the sub-agents whose results it follows."""

from __future__ import annotations

from contextlib import aclosing

import attrs

from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._values.memo import memo_of
from espy._values.messages import Citation


def keep_citations(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    cited: list[Citation] = []
    for message in reversed(request.messages):
        if call.agent.messages.is_prompt(message):
            break
        if message.role == "tool":
            cited[:0] = message.citations
    return _with_citations(cited, send(request)) if cited else send(request)


async def _with_citations(cited: list[Citation], stream: ResponseStream) -> ResponseStream:
    async with aclosing(stream) as items:
        async for item in items:
            if isinstance(item, Response) and not item.message.tool_calls:
                reply = attrs.evolve(item.message, citations=dict.fromkeys([*item.message.citations, *cited]))
                memo_of(reply).update(response=memo_of(item.message).get("response", {}))
                item = item._replace(message=reply)
            yield item
