"""Shortens a request that was too long for its model, and sends it again. The buffer stays whole."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import aclosing
from typing import NamedTuple

import attrs

from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send, is_text
from espy._engine.model_call import ModelCall
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Model
from espy._values.tokens import estimate_tokens
from espy.errors import ContextOverflowError

_ON_TRIAL = "results_on_trial"  # The extension that holds the cuts that no model has accepted yet.
# Few servers say how much would fit. So a result is cut to a tenth of the request that did not, and to a
# quarter of the longest result in it, within these bounds.
_MOST_TOKENS = 2000
_LEAST_TOKENS = 100

_models_that_overflowed: set[str] = set()  # For any other model, no request needs to be looked through.


class Shortened(NamedTuple):
    whole: Message
    short: Message


async def shorten_and_resend(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """After an overflow, cut the long tool results, let listeners drop messages, and try once more."""
    has_begun = False
    try:
        async with aclosing(send(request)) as items:
            async for item in items:
                has_begun = has_begun or is_text(item)
                yield item
        return
    except ContextOverflowError:
        if has_begun:
            raise
        shortened = _shorten_results(request.messages, request.model)
        shorter = await call.after_overflow()
        if not shortened and shorter.messages == request.messages:
            raise
    async with aclosing(send(shorter.extended(_ON_TRIAL, shortened))) as items:
        async for item in items:
            if isinstance(item, Response):
                _remember(shortened, item.request.model)
            yield item


def use_short_results(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Make the cuts that are on trial, and those that this model has needed before."""
    on_trial = request.extensions.get(_ON_TRIAL, ())
    if not (on_trial or request.model.name in _models_that_overflowed):
        return send(request)
    key = _key(request.model)
    trial = {id(each.whole): each.short for each in on_trial}
    messages = tuple(trial.get(id(each)) or memo_of(each).get(key, each) for each in request.messages)
    return send(attrs.evolve(request, messages=messages))


def _shorten_results(messages: Sequence[Message], model: Model) -> list[Shortened]:
    """Each oversized result among the messages of a request that overflowed, with what to send instead.

    If the same results overflow again, as at the next prompt, they are cut further than the last time.
    """
    key = f"tokens tried on {model.name}"
    results = list(filter(_is_result, messages))
    longest = max((memo_of(each).get(key) or estimate_tokens(each) for each in results), default=0)
    limit = max(_LEAST_TOKENS, min(_MOST_TOKENS, estimate_tokens(messages) // 10, longest // 4))
    oversized = [each for each in results if estimate_tokens(each) > 1.5 * limit]
    for each in oversized:
        memo_of(each)[key] = limit
    return [Shortened(each, _cut(each, limit)) for each in oversized]


def _is_result(message: Message) -> bool:
    return message.role == "tool" or "observation" in memo_of(message)  # `react_text` sends those.


def _cut(result: Message, tokens: int) -> Message:
    text = result.text
    kept = min(len(text), len(text) * tokens // max(estimate_tokens(text), 1))
    left_out = [f"{len(text) - kept:,} characters"] if kept < len(text) else []
    if result.images or result.files:
        left_out.append("its images and files")
    note = f"[This result was too long for you to read. Left out here: {' and '.join(left_out)}.]"
    start = text[: kept - kept // 2]
    end = text[len(text) - kept // 2 :]
    return attrs.evolve(result, content=f"{start}\n{note}\n{end}")


def _remember(shortened: Sequence[Shortened], model: Model) -> None:
    """The shorter request was answered, so later ones to this model start with the same cuts."""
    for each in shortened:
        memo_of(each.whole)[_key(model)] = each.short
        _models_that_overflowed.add(model.name)


def _key(model: Model) -> str:
    return f"shortened for {model.name}"
