"""Separates the thinking that some servers leave at the start of a reply's text from the answer."""

from __future__ import annotations

import attrs

from espy._values.deltas import Delta

# `<thinking>` and `<thought>` are not here, because prompts ask for them and programs then parse them.
_CLOSING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
}


class ThinkTags:
    """Takes a reply's text piece by piece, and lets only the answer through.

    Attributes:
        thinking: The pieces of thinking so far.
        has_thought: Whether the text began with a think block.
    """

    def __init__(self) -> None:
        self.thinking: list[str] = []
        self.has_thought = False
        self._held = ""  # Text that may yet turn out to be part of a tag.
        self._closing_tag = ""
        self._closed = False
        self._answering = False

    @property
    def is_thinking(self) -> bool:
        """Whether a think block has begun and not ended."""
        return bool(self._closing_tag) and not self._closed

    def filter(self, pieces: list[str], *, with_deltas: bool) -> list[str]:
        """The answer in these pieces of a stream. With `with_deltas`, the thinking comes as `Delta`s."""
        if self._answering:
            return pieces
        kept: list[str] = []
        for piece in pieces:
            known = len(self.thinking)
            answer = self.feed(piece) if piece else ""
            if with_deltas:
                kept += map(Delta, filter(None, self.thinking[known:]))
            if answer or isinstance(piece, Delta):
                kept.append(answer or piece)
        return kept

    def feed(self, piece: str) -> str:
        """The part of the answer that `piece` brings."""
        if self._answering:
            return piece
        self._held += piece
        if not self._closing_tag:
            self._look_for_opening()
        if self.is_thinking:
            self._look_for_closing()
        if self._closed:
            self._held = self._held.lstrip()
            self._answering = bool(self._held)
        return self._held if self._answering else ""

    def _look_for_opening(self) -> None:
        start = self._held.lstrip()
        for opening, closing in _CLOSING_TAGS.items():
            if start.startswith(opening):
                self._closing_tag = closing
                self._held = start.removeprefix(opening)
                return
        self._answering = not any(opening.startswith(start) for opening in _CLOSING_TAGS)

    def _look_for_closing(self) -> None:
        thought, tag, rest = self._held.partition(self._closing_tag)
        self._closed = bool(tag)
        if not self._closed:
            rest = thought[-len(self._closing_tag) :]
            thought = thought[: -len(self._closing_tag)]
        self.thinking.append(thought)
        self.has_thought = True
        self._held = rest

    def all_thinking(self) -> str:
        return "".join([*self.thinking, self._held if self.is_thinking else ""]).strip()


@attrs.frozen
class Split:
    thinking: str
    answer: str


def split_thinking(text: str, *, may_be_unclosed: bool) -> Split | None:
    """A whole reply's thinking and answer, or `None` if it has no think block."""
    if not text:  # Most replies that call a tool have none.
        return None
    tags = ThinkTags()
    answer = tags.feed(text)
    if tags.has_thought:
        return None if tags.is_thinking and not may_be_unclosed else Split(tags.all_thinking(), answer)
    # Some chat templates write the opening tag themselves, so the reply has only the closing one.
    thinking, tag, answer = text.partition("\n</think>\n")
    return Split(thinking.strip(), answer.lstrip()) if tag and "<think>" not in thinking else None
