"""The process that reads one PDF, from its stdin. It is run as a script, and imports nothing of espy.

PDFium aborts when it runs out of memory, and a small file can make it do so. So it gets a process of its own,
with limits. Its stdout has a line of JSON for the file, and then one for each page.
"""

from __future__ import annotations

import ctypes
import json
import re
import signal
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

MAX_MEMORY = 900 * 2**20
MAX_SECONDS = 60  # Of CPU time, for one page.

_PAGES_AT_ONCE = 100  # PDFium keeps all that it has parsed until the file is closed.
_SPLIT_WORD = dict.fromkeys([0x02, 0xFFFE])  # PDFium leaves these where it joins a word that was hyphenated.
_REAL_HYPHEN = re.compile("[\x02\ufffe](?=[A-Z0-9])")  # No syllable of a word begins like this.
_ALEF_LAM = re.compile("[\u0627\u0622\u0623\u0625]\u0644")
# The same function, with addresses as plain numbers, which can be compared.
_TEXT_OBJECT_AT: Any = ctypes.cast(
    raw.FPDFText_GetTextObject, ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
)
_LEAST_PICTURE = 0.05  # The share of a page below which a picture is taken for a logo or a bullet.
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD_FIELD = 1 << 13


Box: TypeAlias = tuple[float, float, float, float]
"""Left, bottom, right and top."""


class Span(NamedTuple):
    """Text in one font, on one line. `size` is its font's, as it is drawn."""

    text: str
    box: Box = (0, 0, 0, 0)
    baseline: float = 0
    size: float = 0


def main() -> None:
    _limit_memory()
    _restart_timer()
    try:
        with closing(_open()) as document:
            count = len(document)
            _report(pages=count, bookmarks=list(_bookmarks_of(document)))
        for start in range(0, count, _PAGES_AT_ONCE):
            with closing(_open()) as document:
                for place in range(start, min(start + _PAGES_AT_ONCE, count)):
                    _restart_timer()
                    with closing(document[place]) as page:
                        _report(runs=_runs_of(page, document), has_picture=_has_picture(page))
    except pypdfium2.PdfiumError as error:
        needs_password = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        _report(error=str(error), needs_password=needs_password)


def _limit_memory() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(ValueError):  # The parent's limit is lower.
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))


def _restart_timer() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)


def _report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def _open() -> Any:
    document = pypdfium2.PdfDocument(sys.stdin.buffer)
    document.init_forms()
    return document


def _bookmarks_of(document: Any) -> Iterator[tuple[int, str, int]]:
    """The page, title and level of each."""
    for bookmark in document.get_toc():
        target = bookmark.get_dest()
        place = target and target.get_index()
        title = bookmark.get_title()
        if place is not None and title.strip():
            yield place, title, bookmark.level + 1


def _runs_of(page: Any, document: Any) -> list[tuple[str, int]]:
    """The page's text in runs, each with 1 if it is raised, -1 if it is lowered, and otherwise 0."""
    entries = list(_entries_of(page, document))
    with closing(page.get_textpage()) as layer:  # An entry may stand in the middle of a span.
        spans = list(_spans_of(layer, page.get_bbox(), by_character=bool(entries)))
    texts = [each.text for each in spans]
    shifts = _shifts_of(spans, texts)
    after: dict[int, list[str]] = {}
    for value, name, box in entries:
        place = _label_before(box, spans)
        entry = f" {value} " if place is not None else f"\n{name}: {value}" if name else f"\n{value}"
        after.setdefault(len(texts) if place is None else place, []).append(entry)
    runs: list[tuple[list[str], int]] = []
    for place, piece in enumerate([("", 0), *zip(texts, shifts, strict=True), ("", 0)], -1):
        for text, shift in (piece, *((entry, 0) for entry in after.get(place, ()))):
            if not runs or runs[-1][1] != shift:
                runs.append(([], shift))
            runs[-1][0].append(text)
    # PDFium counts in UTF-16, so a rare character may have come in two halves.
    halves = [("".join(pieces).encode("utf-16", "surrogatepass"), shift) for pieces, shift in runs]
    return [(data.decode("utf-16", "replace"), shift) for data, shift in halves]


def _spans_of(layer: Any, page: Box, *, by_character: bool) -> Iterator[Span]:
    """The text that lies on the page, with the spaces and line breaks that PDFium has put between."""
    places = range(layer.count_chars())
    letters = "".join([chr(raw.FPDFText_GetUnicode(layer.raw, place) or 0xFFFD) for place in places])
    letters = _ALEF_LAM.sub(lambda pair: _in_reading_order(pair, layer), letters)
    letters = _REAL_HYPHEN.sub("-", letters)
    owner_of = partial(_TEXT_OBJECT_AT, ctypes.addressof(layer.raw.contents))
    end = 0
    for _, group in groupby(places, None if by_character else owner_of):
        start, end = end, end + len(list(group))
        text = letters[start:end]
        if not text.strip():
            yield Span(text)
            continue
        first = end - len(text.lstrip())
        last = start + len(text.rstrip()) - 1
        span = _measured(layer, first, last, letters[first : last + 1].translate(_SPLIT_WORD))
        left, bottom, right, top = span.box
        if right >= page[0] and left <= page[2] and top >= page[1] and bottom <= page[3]:
            spans = (Span(letters[start:first]), span, Span(letters[last + 1 : end]))
            yield from (each for each in spans if each.text)


def _in_reading_order(pair: re.Match[str], layer: Any) -> str:
    """Lam and alef are one glyph. PDFium turns a line round letter by letter, and so swaps the two."""
    is_one_glyph = _box_of(layer, pair.start()) == _box_of(layer, pair.start() + 1)
    return pair[0][::-1] if is_one_glyph else pair[0]


def _measured(layer: Any, first: int, last: int, text: str) -> Span:
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(layer.raw, first, matrix)
    is_level = abs(matrix.b) < abs(matrix.a) / 100
    size = abs(raw.FPDFText_GetFontSize(layer.raw, first) * matrix.d) if is_level else 0
    baseline = ctypes.c_double()
    raw.FPDFText_GetCharOrigin(layer.raw, first, ctypes.c_double(), baseline)
    lefts, bottoms, rights, tops = zip(_box_of(layer, first), _box_of(layer, last), strict=True)
    return Span(text, (min(lefts), min(bottoms), max(rights), max(tops)), baseline.value, size)


def _box_of(layer: Any, place: int) -> Box:
    box = raw.FS_RECTF()
    raw.FPDFText_GetLooseCharBox(layer.raw, place, box)
    return box.left, box.bottom, box.right, box.top


def _shifts_of(spans: list[Span], texts: list[str]) -> list[int]:
    """Find the small spans that stand just after another, above or below its line.

    A line break that PDFium has put before or after one is taken out of `texts`.
    """
    shifts = [0] * len(spans)
    base = None  # The latest span that is on its line.
    last = -1
    for place, span in enumerate(spans):
        if span.text.isspace():
            continue
        if base is not None and base.size and span.size:
            is_beside = abs(span.box[0] - spans[last].box[2]) < 0.2 * base.size
            is_small = span.size < 0.9 * base.size and not _is_accent(span)
            rise = (span.baseline - base.baseline) / base.size
            if is_small and is_beside and (0.15 < rise < 0.7 or -0.55 < rise < -0.08):
                shifts[place] = 1 if rise > 0 else -1
            is_back_on_line = shifts[last] and abs(rise) < 0.08
            if place > last + 1 and (shifts[place] or is_back_on_line):
                texts[last + 1 : place] = ["" if is_beside else " "] + [""] * (place - last - 2)
        if not shifts[place]:
            base = span
        last = place
    return shifts


def _is_accent(span: Span) -> bool:
    return all(unicodedata.category(each) in ("Mn", "Sk") for each in span.text)


def _entries_of(page: Any, document: Any) -> Iterator[tuple[str, str, Any]]:
    """What was filled into the page's form, or typed onto it: the value, the field's name and its box."""
    form = document.formenv.raw if document.formenv else None
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        note = raw.FPDFPage_GetAnnot(page, index)
        try:
            box = raw.FS_RECTF()
            raw.FPDFAnnot_GetRect(note, box)
            value = "" if raw.FPDFAnnot_GetFlags(note) & _NOT_SHOWN else _value_of(note, form)
            if value.strip():
                yield value, _string(raw.FPDFAnnot_GetFormFieldName, form, note) if form else "", box
        finally:
            raw.FPDFPage_CloseAnnot(note)


def _value_of(note: Any, form: Any) -> str:
    kind = raw.FPDFAnnot_GetSubtype(note)
    if kind == raw.FPDF_ANNOT_FREETEXT:
        return _string(raw.FPDFAnnot_GetStringValue, note, b"Contents")
    if kind in (raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_STAMP):
        return "[comment]" if kind == raw.FPDF_ANNOT_TEXT else "[stamp]"
    if kind != raw.FPDF_ANNOT_WIDGET:
        return ""
    if form is None:  # The field is in no form, as after pages were merged. A viewer shows it all the same.
        return _string(raw.FPDFAnnot_GetStringValue, note, b"V")
    field = raw.FPDFAnnot_GetFormFieldType(form, note)
    if field in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return "☒" if raw.FPDFAnnot_IsChecked(form, note) else "☐"
    if (
        field == raw.FPDF_FORMFIELD_TEXTFIELD
        and raw.FPDFAnnot_GetFormFieldFlags(form, note) & _PASSWORD_FIELD
    ):
        return ""
    options = range(raw.FPDFAnnot_GetOptionCount(form, note))
    chosen = [index for index in options if raw.FPDFAnnot_IsOptionSelected(form, note, index)]
    labels = [_string(raw.FPDFAnnot_GetOptionLabel, form, note, index) for index in chosen]
    return ", ".join(labels) or _string(raw.FPDFAnnot_GetFormFieldValue, form, note)


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _label_before(box: Any, spans: list[Span]) -> int | None:
    """The place of the span after which a field stands in its line, if any text is on that line."""
    bottom, top = sorted((box.bottom, box.top))
    beside = [place for place, each in enumerate(spans) if each.size and bottom - 2 <= each.baseline <= top]
    before = [place for place in beside if spans[place].box[2] <= box.left + 2]
    if before:
        return max(before, key=lambda place: spans[place].box[2])
    return beside[0] - 1 if beside else None


def _has_picture(page: Any) -> bool:
    """Whether the page has a large picture, or has no text and is not blank."""
    left, bottom, right, top = page.get_bbox()
    area = 0.0
    is_drawn_on = False
    has_text = False
    for each in page.get_objects():
        has_text |= each.type == raw.FPDF_PAGEOBJ_TEXT
        is_drawn_on = True
        if each.type == raw.FPDF_PAGEOBJ_IMAGE:
            box = each.get_bounds()
            # Inside a form, a picture's bounds are not in the page's units, so its size is not known.
            area += (box[2] - box[0]) * (box[3] - box[1]) if each.level == 0 else float("inf")
    return area > _LEAST_PICTURE * (right - left) * (top - bottom) or (is_drawn_on and not has_text)


if __name__ == "__main__":
    main()
