"""Labels: facts about a message that a store keeps with it, for showing the conversation to a person.

No model sees them, and `attrs.evolve` keeps them. These are the keys:

- `id`: what a client calls the message.
- `hidden`: the conversation started with it, so it is the agent's own, as the system prompt is.
- `aside`: a flow, a listener or a tool added it, so it was not said by the user or to the user.
- `said`: what is left of the user's own words in this prompt, which a listener may have rewritten.
- `receipt`: what shows that a client's steer has been heard.
- `crashed`: this tool result quotes an exception.
- `answer`: what the action that ended here gave its caller, unless that is this plain reply's own text.
- `usage` and `flows`: what the turn that ended here used, and the samples that its flows chose from.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message, marks_of, origin_of, set_marks, set_origin


def labels_of(message: Message) -> Mapping[str, Any]:
    labels: Mapping[str, Any] = marks_of(message).get("labels", {})
    return labels


def is_aside(message: Message) -> bool:
    return "aside" in labels_of(message)


def label(message: Message, labels: Mapping[str, Any]) -> Message:
    """Label a message that no store has seen yet, and return it."""
    set_marks(message, {**marks_of(message), "labels": {**labels_of(message), **labels}})
    return message


def labelled_copy(message: Message, labels: Mapping[str, Any]) -> Message:
    """A copy to put in a message's place, since others may share it and a store writes only new objects."""
    copy = attrs.evolve(message)
    memo_of(copy).update(memo_of(message))
    return label(copy, labels)


def inherit(rewrite: Message, original: Message) -> None:
    """Have a message that no store has seen yet take another's part in the conversation."""
    labels = {**labels_of(original), **labels_of(rewrite)}
    if labels.get("answer") == original.text:  # The answer is the message itself, and changes with it.
        labels["answer"] = rewrite.text
    set_origin(rewrite, origin_of(original))
    set_marks(rewrite, {**marks_of(rewrite), **marks_of(original), "labels": labels})


def make_separate(copy: Message) -> None:
    """Part a copy from the message that it was evolved from. It keeps only the labels that hide it."""
    labels = {name: True for name in ("hidden", "aside", "crashed") if name in labels_of(copy)}
    set_origin(copy, object())
    set_marks(copy, {**marks_of(copy), "labels": labels})
