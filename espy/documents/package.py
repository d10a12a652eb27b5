"""The parts of an Office file, which is a zip of XML files that refer to each other."""

from __future__ import annotations

import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias
from urllib.parse import unquote

import attrs
from lxml import etree  # type: ignore[import-untyped]

from espy.documents.markdown import Allowance
from espy.documents.page import UnreadableError

MAX_NODES = 3_000_000  # Each takes up to 250 bytes once it is parsed.

Element: TypeAlias = Any


def name_of(element: Element) -> str:
    """Its tag without the namespace, which differs between the dialects of Office's formats."""
    return str(element.tag.rpartition("}")[2])


def attribute(element: Element | None, name: str) -> str | None:
    """An attribute in any namespace."""
    if element is None:
        return None
    return next((value for key, value in element.items() if key.rpartition("}")[2] == name), None)


def child(element: Element | None, *names: str) -> Element | None:
    """The first element at this path of tags."""
    for name in names:
        element = None if element is None else next(element.iterchildren(f"{{*}}{name}"), None)
    return element


def value_at(element: Element | None, *names: str) -> str | None:
    return attribute(child(element, *names), "val")


def children(element: Element | None) -> Iterator[Element]:
    """Its children. Where the file gives one thing in several forms, only the first form is there."""
    for each in () if element is None else element:
        if name_of(each) == "AlternateContent":
            yield from children(next(iter(each), None))
        else:
            yield each


def count_elements(markup: bytes) -> int:
    return markup.count(b"<") - markup.count(b"</")


class Package:
    """An open Office file.

    Attributes:
        allowance: The count of all the text that has been read from it.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.zip = zipfile.ZipFile(file)
        self.allowance = Allowance()
        self._nodes = 0
        self._names = {name.lower(): name for name in self.zip.namelist()}

    def main_part(self) -> Part:
        return next(Part(self, "").related("officeDocument"))

    def stored_name(self, name: str) -> str | None:
        return self._names.get(name.lower())

    def parse(self, name: str) -> Element:
        """A part's XML. A part counts each time it is read, so a file cannot have one read without end."""
        data = self.zip.read(name)
        self._nodes += count_elements(data) + data.count(b"=") + len(data) // 100
        if self._nodes > MAX_NODES:
            raise UnreadableError(f"its XML has over {MAX_NODES:,} elements and attributes. Split it")
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        return etree.fromstring(data, parser)


@attrs.define
class Part:
    """One file in a package."""

    package: Package
    name: str
    _links: dict[str, tuple[str, str]] | None = None

    def read(self) -> Element:
        return self.package.parse(self.name)

    def linked(self, element: Element | None, name: str = "id") -> Part | None:
        """The part that an element names in its attribute `r:NAME`."""
        ids = [] if element is None else [id for key, id in element.items() if key.endswith(f"}}{name}")]
        return next(
            (Part(self.package, self._all_links()[id][1]) for id in ids if id in self._all_links()), None
        )

    def related(self, kind: str) -> Iterator[Part]:
        """The parts of this kind that it refers to, such as `"styles"`."""
        return (Part(self.package, name) for each, name in self._all_links().values() if each == kind)

    def _all_links(self) -> dict[str, tuple[str, str]]:
        """The kind and the name of each part that it refers to, by id. Links out of the file are left out."""
        if self._links is None:
            folder, file = posixpath.split(self.name)
            listing = self.package.stored_name(posixpath.join(folder, "_rels", f"{file}.rels"))
            self._links = {}
            for link in self.package.parse(listing) if listing else ():
                path = posixpath.normpath(posixpath.join("/", folder, unquote(link.get("Target", ""))))
                target = self.package.stored_name(path.lstrip("/"))
                if target is not None:
                    self._links[link.get("Id")] = (link.get("Type", "").rpartition("/")[2], target)
        return self._links
