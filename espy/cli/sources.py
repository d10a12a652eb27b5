"""Listing the passages that an answer rests on."""

from __future__ import annotations

import sys
from typing import Any

from espy import Message, Note
from espy.cli.terminal import inert, say


class Sources:
    """Hears what was retrieved for a prompt, and lists it after the answer."""

    def __init__(self) -> None:
        self._found: list[dict[str, Any]] | None = None

    def hear(self, note: Note) -> None:
        if note.name == "retrieved":
            self._found = note.data["passages"]

    def show(self, answer: Message) -> None:
        """List the passages that the answer cites. A small model may cite none, so then list all it read."""
        found = self._found
        self._found = None
        if found is None:
            return
        if not found:
            say("no passage of the documents matched, so the answer has no source")
            return
        cited = [(each.source, each.page, each.title) for each in answer.citations]
        read = [(each["source"], each.get("page"), " > ".join(each.get("heading", ()))) for each in found]
        say("sources:" if cited else "sources (the answer cites none, so these are all that it was shown):")
        for source, page, heading in dict.fromkeys(cited or read):
            line = f"{source}{f', page {page}' if page else ''}{f': {heading}' if heading else ''}"
            print(f"  {inert(' '.join(line.split()))}", file=sys.stderr, flush=True)
