"""Labels: facts about a message that a store keeps with it, for showing the conversation to a person.

No model sees them. These are the keys:

- `id`: what a client calls the message.
- `hidden`: the conversation started with it, so it is the agent's own, as the system prompt is.
- `aside`: a flow, a listener or a tool added it, so it was not said by the user or to the user.
- `crashed`: this tool result quotes an exception.
- `answer`: what the action that ended here gave its caller, unless that is this plain reply's own text.
- `usage` and `flows`: what the turn that ended here used, and the samples that its flows chose from.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message


def labels_of(message: Message) -> Mapping[str, Any]:
    labels: Mapping[str, Any] = memo_of(message).get("labels", {})
    return labels


def is_aside(message: Message) -> bool:
    return "aside" in labels_of(message)


def label(message: Message, labels: Mapping[str, Any]) -> Message:
    """Label a message that no store has seen yet, and return it."""
    memo_of(message)["labels"] = {**labels_of(message), **labels}
    return message


def labelled_copy(message: Message, labels: Mapping[str, Any]) -> Message:
    """A copy to put in a message's place, since others may share it and a store writes only new objects."""
    copy = attrs.evolve(message)
    memo_of(copy).update(memo_of(message))
    return label(copy, labels)
