"""Labels: facts about a message that a store keeps with it, for showing the conversation to a person.

No model sees them, and `attrs.evolve` keeps them. These are the keys:

- `id`: what a client calls the message.
- `hidden`: the conversation started with it, so it is the agent's own, as the system prompt is.
- `aside`: a flow, a listener or a tool added it, so it was not said by the user or to the user.
- `said`: what is left of the user's own words in this prompt, which a listener may have rewritten.
- `attached`: the names of what is left of the user's own images and files in this prompt.
- `draft`: this reply came before its action's end, where a guardrail may check the answer.
- `receipt`: what shows that a client's steer has been heard.
- `crashed`: this tool result quotes an exception.
- `answer`: what the action that ended here gave its caller, unless that is this plain reply's own text.
- `usage` and `flows`: what the turn that ended here used, and the samples that its flows chose from.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from espy._engine.origins import copy_of, new_serial, origin_of, set_origin
from espy._values.messages import Message, marks_of, set_mark


def labels_of(message: Message) -> Mapping[str, Any]:
    labels: Mapping[str, Any] = marks_of(message).get("labels", {})
    return labels


def is_aside(message: Message) -> bool:
    return "aside" in labels_of(message)


def label(message: Message, labels: Mapping[str, Any]) -> Message:
    """Label a message that no store has seen yet, and return it. `None` takes a label away."""
    merged = {**labels_of(message), **labels}
    set_mark(message, "labels", {name: value for name, value in merged.items() if value is not None})
    return message


def labelled_copy(message: Message, labels: Mapping[str, Any]) -> Message:
    """A copy to put in a message's place, since others may share it and a store writes only new objects."""
    return label(copy_of(message), labels)


def inherit(rewrite: Message, original: Message) -> None:
    """Have a message that no store has seen yet take another's part in the conversation."""
    labels = {**labels_of(original), **labels_of(rewrite)}
    if labels.get("answer") == original.text:  # The answer is the message itself, and changes with it.
        labels["answer"] = rewrite.text
    set_origin(rewrite, origin_of(original))
    for name, value in {**marks_of(original), "labels": labels}.items():
        set_mark(rewrite, name, value)


def make_separate(copy: Message, keep: Collection[str] = ("hidden", "aside", "crashed")) -> None:
    """Part a copy from the message that it was made from. By default it keeps the labels that hide it."""
    set_origin(copy, new_serial())
    set_mark(copy, "labels", {name: value for name, value in labels_of(copy).items() if name in keep})
