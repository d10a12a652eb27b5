"""A Word file's styles and lists, which say which paragraphs are headings and what number each one shows."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache

from espy.documents.numerals import numeral, whole_number
from espy.documents.package import Element, Part, attribute, child, value_at

_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_LEVELS = 9
_LONGEST_CHAIN = 20  # Styles may be based on each other in a circle.
_LONGEST_LABEL = 100


def is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch, "val") not in ("0", "false", "off")


def _definitions(document: Part, kind: str, tag: str, key: str) -> dict[str | None, Element]:
    return {
        attribute(each, key): each for part in document.related(kind) for each in part.read().iterfind(tag)
    }


class Styles:
    def __init__(self, document: Part) -> None:
        self._styles = _definitions(document, "styles", "{*}style", "styleId")
        self._inherited = cache(self._find_inherited)

    def chain(self, id: str | None) -> Iterator[Element]:
        """A style, and those that it is based on."""
        for _ in range(_LONGEST_CHAIN):
            if id is None or id not in self._styles:
                return
            yield self._styles[id]
            id = value_at(self._styles[id], "basedOn")

    def look_up(self, own: Element | None, style: str | None, group: str, *path: str) -> Element | None:
        """A property from `own`, or else from the `group` of properties in the style."""
        found = child(own, *path)
        return self._inherited(style, group, *path) if found is None else found

    def _find_inherited(self, style: str | None, *path: str) -> Element | None:
        return next((found for each in self.chain(style) if (found := child(each, *path)) is not None), None)

    def heading_level(self, properties: Element | None) -> int | None:
        style = value_at(properties, "pStyle")
        outline = attribute(self.look_up(properties, style, "pPr", "outlineLvl"), "val")
        if outline is not None:
            level = whole_number(outline, _LEVELS)
            return level + 1 if 0 <= level < _LEVELS else None
        for name in (*(value_at(each, "name") for each in self.chain(style)), style):
            named = re.fullmatch(r"title|heading ?([1-9])", (name or "").lower())
            if named:
                return int(named[1] or 1)
        return None


class Lists:
    """Counts the numbered paragraphs, which must be given in the document's order."""

    def __init__(self, document: Part, styles: Styles) -> None:
        self._styles = styles
        self._lists = _definitions(document, "numbering", "{*}num", "numId")
        self._designs = _definitions(document, "numbering", "{*}abstractNum", "abstractNumId")
        # Lists with one design count on from each other, unless one says where it starts.
        self._counts: dict[str | None, dict[int, int]] = {}
        self._begun: set[tuple[str, int]] = set()
        self._definition = cache(self._find_definition)
        self._design_of = cache(self._find_design)
        self._start_override = cache(self._find_start_override)

    def label(self, properties: Element | None) -> tuple[int, str] | None:
        """The level of a paragraph in its list, and the number or bullet before it."""
        style = value_at(properties, "pStyle")
        id = attribute(self._styles.look_up(properties, style, "pPr", "numPr", "numId"), "val")
        if id is None or id not in self._lists:
            return None
        level = self._level_of(id, properties, style)
        definition = self._definition(id, level)
        if definition is None:
            return None
        counts = self._count(id, level)
        if value_at(definition, "numFmt") == "bullet":
            return level, "-"

        def shown(placeholder: re.Match[str]) -> str:
            outer = int(placeholder[1]) - 1
            number = counts.get(outer, self._start(id, outer))
            kind = value_at(self._definition(id, outer), "numFmt") or ""
            if kind in ("none", "decimalZero"):
                return "" if kind == "none" else f"{number:02}"
            return numeral(number, "" if is_on(child(definition, "isLgl")) else _NUMERALS.get(kind, ""))

        return level, re.sub(r"%([1-9])", shown, (value_at(definition, "lvlText") or "")[:_LONGEST_LABEL])

    def _level_of(self, id: str, properties: Element | None, style: str | None) -> int:
        stated = attribute(self._styles.look_up(properties, style, "pPr", "numPr", "ilvl"), "val")
        if stated is not None or style is None:
            return min(max(whole_number(stated, 0), 0), _LEVELS - 1)
        tied = (level for level in range(_LEVELS) if value_at(self._definition(id, level), "pStyle") == style)
        return next(tied, 0)

    def _count(self, id: str, level: int) -> dict[int, int]:
        counts = self._counts.setdefault(self._design_of(id), {})
        restarts = (id, level) not in self._begun and self._start_override(id, level) is not None
        self._begun.add((id, level))
        counts[level] = counts[level] + 1 if level in counts and not restarts else self._start(id, level)
        for outer in range(level):  # A level that was passed over counts as begun.
            counts.setdefault(outer, self._start(id, outer))
        for inner in [each for each in counts if each > level]:
            if level < whole_number(value_at(self._definition(id, inner), "lvlRestart"), _LEVELS):
                del counts[inner]
        return counts

    def _start(self, id: str, level: int) -> int:
        return whole_number(
            self._start_override(id, level) or value_at(self._definition(id, level), "start"), 0
        )

    def _find_start_override(self, id: str, level: int) -> str | None:
        return value_at(_at_level(self._lists[id], "lvlOverride", level), "startOverride")

    def _find_definition(self, id: str, level: int) -> Element | None:
        own = child(_at_level(self._lists[id], "lvlOverride", level), "lvl")
        return own if own is not None else _at_level(self._designs.get(self._design_of(id)), "lvl", level)

    def _find_design(self, id: str) -> str | None:
        """A design may only point to a style, whose list has the real one."""
        design = value_at(self._lists[id], "abstractNumId")
        style = value_at(self._designs.get(design), "numStyleLink")
        real = attribute(self._styles.look_up(None, style, "pPr", "numPr", "numId"), "val")
        return value_at(self._lists[real], "abstractNumId") if real and real in self._lists else design


def _at_level(parent: Element | None, tag: str, level: int) -> Element | None:
    found = () if parent is None else parent.iterfind(f"{{*}}{tag}")
    return next((each for each in found if attribute(each, "ilvl") == str(level)), None)
