"""Labels: facts about a message that a store keeps with it, for showing the conversation to a person.

No model sees them. These are the keys:

- `id`: what a client calls a user's message.
- `hidden`: the conversation started with this message, which its user did not write or get.
- `crashed`: this tool result quotes an exception.
- `answer`: what the action that ended here gave its caller, if that was not the message's own text.
- `usage` and `flows`: what the turn that ended here used, and the samples that its flows chose from.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from espy._engine.buffer import is_context, is_steer, mark_as_context, mark_as_steer
from espy._engine.conversation import Conversation
from espy._values.memo import memo_of
from espy._values.messages import Message


def labels_of(message: Message) -> Mapping[str, Any]:
    labels: Mapping[str, Any] = memo_of(message).get("labels", {})
    return labels


def label(message: Message, labels: Mapping[str, Any]) -> Message:
    """Label a message that no store has seen yet, and return it."""
    memo_of(message)["labels"] = {**labels_of(message), **labels}
    return message


def label_last(conversation: Conversation, labels: Mapping[str, Any]) -> None:
    """Put a labelled copy in the place of the last message, since a store writes only new objects."""
    messages = conversation.messages
    place = max(at for at, message in enumerate(messages) if not messages.is_transient(message))
    last = messages[place]
    copy = label(attrs.evolve(last), {**labels_of(last), **labels})
    if is_steer(last):
        mark_as_steer(copy)
    elif is_context(last):
        mark_as_context(copy)
    unfinished = conversation.unfinished()  # It is tied to the object that is about to go.
    messages[place] = copy
    conversation.note_failure(unfinished)
