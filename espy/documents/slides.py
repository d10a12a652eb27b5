"""Reading a PowerPoint file, with python-pptx. A slide is a page, and its title is its heading."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import pptx
from pptx.shapes.autoshape import Shape
from pptx.shapes.base import BaseShape
from pptx.shapes.graphfrm import GraphicFrame
from pptx.shapes.group import GroupShape

from espy.documents import markdown
from espy.documents.page import Page


def read(file: BinaryIO) -> Iterator[Page]:
    for number, slide in enumerate(pptx.Presentation(file).slides, 1):
        title = slide.shapes.title
        texts = list(_texts_of(shape for shape in slide.shapes if shape != title))
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            texts.append(f"Notes: {_plain(notes.text)}")
        name = title.text.strip() if isinstance(title, Shape) else ""
        texts = [text for text in texts if text]
        if name or texts:
            texts.insert(0, markdown.heading(name or f"Slide {number}"))
        yield Page("\n\n".join(texts), number)


def _texts_of(shapes: Iterable[BaseShape]) -> Iterator[str]:
    for shape in shapes:
        if isinstance(shape, GroupShape):
            yield from _texts_of(shape.shapes)
        elif isinstance(shape, Shape):
            yield _plain(shape.text)
        elif isinstance(shape, GraphicFrame) and shape.has_table:
            yield markdown.table([[cell.text for cell in row.cells] for row in shape.table.rows])


def _plain(text: str) -> str:
    # A line break within a paragraph is a vertical tab, which splitlines knows.
    return markdown.literal("\n".join(text.strip().splitlines()))
