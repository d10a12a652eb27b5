"""Reading a PowerPoint file. A slide is a page, and its title is its heading."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

from espy.documents import markdown
from espy.documents.drawings import body_text, texts_of
from espy.documents.package import Element, Package, Part, child, children, name_of
from espy.documents.page import Page


def read(file: BinaryIO) -> Iterator[Page]:
    presentation = Package(file).main_part()
    root = presentation.read()
    if name_of(root) != "presentation":
        raise ValueError("it holds no presentation")
    backgrounds: set[str] = set()
    for number, entry in enumerate(children(child(root, "sldIdLst")), 1):
        slide = presentation.linked(entry)
        if slide is None:
            raise ValueError(f"slide {number} is missing")
        yield Page(_text_of(slide, number, backgrounds), number)


def _text_of(slide: Part, number: int, backgrounds: set[str]) -> str:
    shapes = _shapes_of(slide)
    title = next((shape for shape in shapes if _role_of(shape) in ("title", "ctrTitle")), None)
    texts = [text for shape in shapes if shape is not title for text in texts_of(shape, slide)]
    texts += _background_of(slide, backgrounds)
    if any(slide.related("comments")):
        texts.append(markdown.mark("comment"))
    for notes in slide.related("notesSlide"):
        spoken = [body_text(child(each, "txBody")) for each in _shapes_of(notes) if _role_of(each) == "body"]
        texts += [f"Notes: {markdown.literal(text)}" for text in spoken if text]
    name = body_text(child(title, "txBody"))
    texts = list(filter(None, texts))
    if name or texts:
        texts.insert(0, markdown.heading(name or f"Slide {number}"))
    return "\n\n".join(texts)


def _background_of(part: Part, seen: set[str]) -> Iterator[str]:
    """The text boxes of a slide's layout and master. They show on many slides, and are read on the first."""
    for background in [*part.related("slideLayout"), *part.related("slideMaster")][:1]:
        if background.name not in seen:
            seen.add(background.name)
            for shape in _shapes_of(background):
                if _role_of(shape) is None:
                    yield from (markdown.literal(body_text(each)) for each in shape.iter("{*}txBody"))
            if "master" not in background.name.lower():
                yield from _background_of(background, seen)


def _shapes_of(part: Part) -> list[Element]:
    return list(children(child(part.read(), "cSld", "spTree")))


def _role_of(shape: Element) -> str | None:
    """The kind of placeholder that a shape is, if it is one."""
    placeholder = shape.find("*/{*}nvPr/{*}ph")
    return None if placeholder is None else str(placeholder.get("type", "object"))
