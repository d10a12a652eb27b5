"""The pieces of a streamed reply that are not its text."""

from __future__ import annotations

from typing import Self

WANTS_DELTAS = "deltas"
"""The hint that has a `CompletionModel` stream each `Delta`."""

SHOW_REASONING = "show_reasoning"
"""The hint that asks for the reasoning of a model that hides it by default."""


class Delta(str):
    """A piece of a reply's reasoning or, if it has a `call_id`, of a tool call's arguments.

    It travels among the pieces of the reply's text. As a string it is empty, so any code that passes
    pieces on, or joins them, is right without knowing of it.
    """

    text: str
    call_id: str
    name: str

    def __new__(cls, text: str, call_id: str = "", name: str = "") -> Self:
        delta = super().__new__(cls)
        delta.text = text
        delta.call_id = call_id
        delta.name = name
        return delta
