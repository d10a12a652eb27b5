"""Tells which of a stored conversation's messages are for its user to see, and labels the others.

The user sees what the outermost action pushes itself, and what is added outside any action. Whatever else
turns up during an action is an aside, however it got there, unless it is a rewrite of a message.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence

from espy._engine.buffer import is_context, mark_as_context
from espy._engine.labels import label, labels_of
from espy._values.messages import Message


class Audience:
    """What is known of one conversation's messages."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self._previous = list(messages)
        self._elsewhere: dict[int, Message] = {}  # Those that have left the buffer, or were seen in a fork's.

    def note_said(self, message: Message) -> None:
        """The outermost action is about to push this, and the buffer has just been looked through."""
        self._previous.append(message)

    def look_through(self, messages: Sequence[Message], *, in_action: bool) -> None:
        """Label the messages that are new in the buffer since the last look."""
        self.label_new(messages, in_action=in_action)
        self._previous = list(messages)

    def forget_dropped(self) -> None:
        """Call this when no rollback can bring a message back."""
        self._elsewhere.clear()

    def label_new(self, messages: Sequence[Message], *, in_action: bool) -> None:
        """Label the new ones among messages that stand for the buffer, as a fork's may."""
        same = count_same(self._previous, messages)
        old = self._previous[same:]
        tail = messages[same:]
        gone = _by_neighbour(old, set(map(id, tail)))
        for neighbour, added in _by_neighbour(tail, set(map(id, old))).items():
            new = [message for message in added if id(message) not in self._elsewhere]
            if new:  # A listener may repeat an earlier message, which must keep its labels.
                earlier = set(map(id, self._previous))
                new = [message for message in new if id(message) not in earlier]
            originals = _originals(gone.get(neighbour, []), new)
            for place, message in enumerate(new):
                if place in originals:
                    _inherit(message, originals[place])
                elif in_action and message.role != "tool":
                    label(message, {"aside": True})
        self._elsewhere.update((id(message), message) for message in (*old, *tail))


def count_same(old: Sequence[Message], new: Sequence[Message]) -> int:
    """How many messages at the start of both lists are the very same objects."""
    differences = itertools.compress(itertools.count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))


def _by_neighbour(messages: Sequence[Message], shared: set[int]) -> dict[int | None, list[Message]]:
    """The runs of messages that are not shared, each under the id of the shared one that it follows."""
    runs: dict[int | None, list[Message]] = {}
    neighbour = None
    for message in messages:
        if id(message) in shared:
            neighbour = id(message)
        else:
            runs.setdefault(neighbour, []).append(message)
    return runs


def _originals(gone: list[Message], new: list[Message]) -> dict[int, Message]:
    """What each new message is a rewrite of, by its place. The roles must match, and in only one way."""
    roles = [message.role for message in gone]
    starts = [
        start
        for start in range(len(new) - len(gone) + 1)
        if roles == [message.role for message in new[start : start + len(gone)]]
    ]
    return dict(enumerate(gone, starts[0])) if len(starts) == 1 else {}


def _inherit(rewrite: Message, original: Message) -> None:
    labels = dict(labels_of(original))
    if labels.get("answer") == original.text:  # The answer is the message itself, and changes with it.
        labels["answer"] = rewrite.text
    if labels:
        label(rewrite, {**labels, **labels_of(rewrite)})
    if is_context(original):
        mark_as_context(rewrite)
