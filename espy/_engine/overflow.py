"""Shortens the tool results that made a request too long for its model. The buffer keeps them whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Model, Request
from espy._values.tokens import estimate_tokens

# Few servers say how much would fit. So a result is cut to a tenth of the request that did not, and to a
# quarter of the longest result in it, within these bounds.
_MOST_TOKENS = 2000
_LEAST_TOKENS = 100

_models_that_overflowed: set[str] = set()  # For any other model, no request needs to be looked through.


class Shortened(NamedTuple):
    whole: Message
    short: Message


def shorten_results(messages: Sequence[Message], model: Model) -> list[Shortened]:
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


def remember(shortened: Sequence[Shortened], model: Model) -> None:
    """The shorter request was answered, so later ones to this model start with the same cuts."""
    for each in shortened:
        memo_of(each.whole)[_key(model)] = each.short
        _models_that_overflowed.add(model.name)


def with_short_results(request: Request, model: Model, on_trial: Sequence[Shortened]) -> Request:
    if not (on_trial or model.name in _models_that_overflowed):
        return request
    key = _key(model)
    trial = {id(each.whole): each.short for each in on_trial}
    messages = tuple(trial.get(id(each)) or memo_of(each).get(key, each) for each in request.messages)
    return attrs.evolve(request, messages=messages)


def _key(model: Model) -> str:
    return f"shortened for {model.name}"
