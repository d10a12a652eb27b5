"""Gets a whole reply: it goes on with one that the server has paused, and refuses one that was cut off."""

from __future__ import annotations

from contextlib import aclosing

import attrs

from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._layers.output_limit import (
    ASK_FOR_LONGEST,
    DEFAULT_MAX_TOKENS,
    IMPOSED_LIMIT,
    ImposedLimit,
    given_limit,
)
from espy._values.messages import Message
from espy._values.request import PAUSED, PAUSED_REPLY, Request
from espy.errors import BudgetError, IncompleteReplyError

MOST_PAUSES = 10
_COUNTING_SLACK = 64  # Tokens. A reply that reached its limit may be counted as a little shorter.
_NO_LIMIT = ImposedLimit()


class CutByBudgetError(BudgetError, IncompleteReplyError):
    """The reply was cut off because a budget had lowered its `max_tokens`."""


async def finish_reply(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Send the request, and again for as long as its reply is paused or a longer one can be had."""
    pieces: list[str] = []
    pauses = 0
    while True:
        try:
            async with aclosing(send(request)) as items:
                async for item in items:
                    if isinstance(item, Response):
                        response = item
                    else:
                        pieces.append(item)
                        yield item
        except IncompleteReplyError as error:
            if error.reply is None and any(pieces):
                error.reply = Message("assistant", "".join(pieces))
            raise
        reply = _with_earlier_usage(response.message, request)
        if reply.finish_reason not in (PAUSED, "length"):
            break
        # If there is another request, it goes to the model that wrote this reply, which may be a fallback.
        sent = response.request
        request = attrs.evolve(request, models=sent.models, failures=sent.failures, has_begun=any(pieces))
        limit = sent.extensions.get(IMPOSED_LIMIT, _NO_LIMIT)
        if reply.finish_reason == PAUSED:
            pauses += 1
            request = _for_the_rest(request, reply, pauses)
        elif limit.can_be_raised and not request.has_begun:
            request = request.extended(ASK_FOR_LONGEST, True)
        else:
            _check_cut(reply, request, limit)
            break
    if request.streamed and not any(pieces):
        yield reply.text
    yield Response(reply, response.request)


# Paused replies, such as Anthropic's during a long search


def _for_the_rest(request: RoutedRequest, paused: Message, pauses: int) -> RoutedRequest:
    """The request for the rest of a reply that has now paused `pauses` times."""
    if pauses >= MOST_PAUSES:
        text = f"The server paused the reply {pauses} times. Ask for less, or limit its tools' max_uses."
        raise IncompleteReplyError(text, code="pause_turn", usage=paused.usage)
    return attrs.evolve(request, hints={**request.hints, PAUSED_REPLY: paused})


def _with_earlier_usage(reply: Message, request: Request) -> Message:
    """`reply`, with the usage of the paused part that it goes on from, if there is one."""
    paused: Message | None = request.hints.get(PAUSED_REPLY)
    if paused is None or paused.usage is None or reply.usage is None:
        return reply
    return attrs.evolve(reply, usage=paused.usage + reply.usage)


# Replies that were cut off


def _check_cut(reply: Message, request: RoutedRequest, limit: ImposedLimit) -> None:
    """Raise for a reply that was cut off, unless it is plain text that the user's own limit ended."""
    what = _what_was_cut(reply, request)
    given = given_limit(request, request.model)
    error: IncompleteReplyError
    if limit.lowered_by is not None:
        error = CutByBudgetError(
            f"The budget ran out in the middle of {what}. Raise it.", budget=limit.lowered_by
        )
    elif given and _stopped_short_of(given, reply):
        error = IncompleteReplyError(
            f"The model's context or its server cut off {what} before max_tokens. Shorten the conversation."
        )
    elif given and what == "the reply":
        return
    else:
        error = IncompleteReplyError(_advice_on_limit(what, given, limit))
    error.model = request.model.name
    error.usage = reply.usage
    error.reply = reply
    raise error


def _what_was_cut(reply: Message, request: Request) -> str:
    if reply.tool_calls:
        return "a tool call"
    if not reply.text.strip():
        return "the model's thinking"
    return "a typed value" if request.output else "the reply"


def _stopped_short_of(limit: int, reply: Message) -> bool:
    written = reply.usage.output_tokens if reply.usage else 0
    return 0 < written < limit * 0.9 - _COUNTING_SLACK


def _advice_on_limit(what: str, given: int | None, limit: ImposedLimit) -> str:
    if what == "the model's thinking":
        text = "The model used all of max_tokens for thinking. Raise it, or lower reasoning_effort."
    elif what == "the reply":
        text = (
            "The reply was cut off by the default limit on its length, or by the model's context. Set a "
            "larger max_tokens, or shorten the conversation. The error's `text` has the part that came."
        )
    else:
        text = f"max_tokens cut off {what}, so it was not kept. Raise it."
    if not given and limit.tokens == DEFAULT_MAX_TOKENS:
        text += f" Under a tight budget, max_tokens is {DEFAULT_MAX_TOKENS:,} unless you set it."
    return text
