"""What reading a document gives, or raises."""

from __future__ import annotations

import attrs

from espy.errors import EspyError


@attrs.frozen
class Page:
    """A part of a document.

    Attributes:
        text: Markdown, with the document's headings and tables.
        number: Its page of a PDF or its slide, from 1. The other formats have no fixed pages.
    """

    text: str
    number: int | None = None


class DocumentError(EspyError, ValueError):
    """A file cannot be read as a document.

    Attributes:
        path: The file.
        reason: The cause, such as "it needs a password".
    """

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"Cannot read {self.path}: {self.reason}."


class UnreadableError(Exception):
    """A reader's reason for refusing a file, before the file's name is added."""
