"""Compares messages by their words, for a listener that rewrites one by making a new `Message`."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from espy._engine.origins import origin_of
from espy._values.messages import Message

_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese go by characters.
_ALIKE = 0.5  # The least likeness of a rewrite.
_MOST_COMPARISONS = 2000  # Past this, a message is compared only with those that are near its place.
_LEAST_REACH = 10


class Change(NamedTuple):
    """A buffer before and after a change, with the messages that went and those that came."""

    before: Sequence[Message]
    after: Sequence[Message]
    gone: Sequence[Message]
    new: Sequence[Message]


def rewrites_among(change: Change, first: Message | None) -> dict[int, Message]:
    """Which of the messages that have gone each new one stands for, by the new one's id.

    Args:
        first: The current turn's first message. Nothing moves past it, so a new reply is never taken for an
            old one.
    """
    usages = [None, *(each.usage for each in change.gone)]  # Any other usage shows a model's new reply.
    change = change._replace(new=[each for each in change.new if each.usage in usages])
    if first is None:
        return _pairs(change.new, change.gone, is_current=False)
    originals = _pairs(change.new, [each for each in change.gone if each is first], is_current=True)
    places = [
        place
        for place, each in enumerate(change.after)
        if id(each) in originals or origin_of(each) == origin_of(first)
    ]
    start = max(place for place, each in enumerate(change.before) if each is first)
    turn = set(map(id, [*change.before[start:], *change.after[min(places, default=0) :]]))
    for is_current in (False, True):
        new = [each for each in change.new if (id(each) in turn) == is_current and id(each) not in originals]
        gone = [each for each in change.gone if (id(each) in turn) == is_current and each is not first]
        originals |= _pairs(new, gone, is_current=is_current)
    return originals


def _pairs(new: Sequence[Message], gone: Sequence[Message], *, is_current: bool) -> dict[int, Message]:
    """In the current turn, any user message stands for one that has gone, however little is left of that."""
    originals = {}
    unchanged = defaultdict(list)
    for message in gone:
        unchanged[_kind(message), message.text].append(message)
    changed = []
    for message in reversed(new):
        equals = unchanged[_kind(message), message.text]
        if equals:
            originals[id(message)] = equals.pop()
        else:
            changed.append(message)

    matched = set(map(id, originals.values()))
    left = [each for each in reversed(gone) if id(each) not in matched]
    words = {id(each): _words(each.text) for each in [*left, *changed]}
    reach = max(_LEAST_REACH, _MOST_COMPARISONS // max(len(left), 1))
    for place, original in enumerate(left):  # Both lists start from the newest.
        near = changed[max(place - reach, 0) : place + reach]
        rivals = [each for each in near if id(each) not in originals and _kind(each) == _kind(original)]
        if rivals:
            scores = [_likeness(words[id(original)], words[id(each)]) for each in rivals]
            is_certain = original.role == "tool" or (original.role == "user" and is_current)
            if is_certain or max(scores) >= _ALIKE:
                originals[id(rivals[scores.index(max(scores))])] = original
    return originals


def _kind(message: Message) -> tuple[object, ...]:
    return message.role, message.tool_call_id, *(call.id for call in message.tool_calls)


def _words(text: str) -> Counter[str]:
    return Counter(map(str.casefold, _WORD.findall(text)))


def _likeness(first: Counter[str], second: Counter[str]) -> float:
    """The share of the longer text's words that the other has too."""
    return (first & second).total() / max(first.total(), second.total(), 1)
