"""The process that reads one PDF, from its stdin. It is run as a script, and imports nothing of espy.

PDFium aborts when it runs out of memory, and a small file can make it do so. So it gets a process of its own,
with limits. Its stdout has a line of JSON for the file, and then one for each page.
"""

from __future__ import annotations

import ctypes
import json
import signal
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import pypdfium2  # type: ignore[import-untyped]
from pypdfium2 import raw

MAX_MEMORY = 900 * 2**20
MAX_SECONDS = 60  # Of CPU time, for one page.

_PAGES_AT_ONCE = 100  # PDFium keeps all that it has parsed until the file is closed.
_SPLIT_WORD = ("\x02", "\ufffe")  # PDFium joins a word that was split at a line's end, and leaves this mark.
_ALEFS = "\u0627\u0622\u0623\u0625"
_LAM = "\u0644"
_LEAST_PICTURE = 0.05  # The share of a page below which a picture is taken for a logo or a bullet.
_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD_FIELD = 1 << 13


class Character(NamedTuple):
    """`box` is its left, bottom, right and top. `size` is its font's, as it is drawn."""

    text: str
    box: tuple[float, float, float, float]
    baseline: float
    size: float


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
    with closing(page.get_textpage()) as layer:
        characters = list(_characters_of(layer, page.get_bbox()))
    _mend_lam_alef(characters)
    texts = [each.text for each in characters]
    shifts = _shifts_of(characters, texts)
    after: dict[int, list[str]] = {}
    for value, name, box in _entries_of(page, document):
        place = _label_before(box, characters)
        entry = f" {value} " if place is not None else f"\n{name}: {value}" if name else f"\n{value}"
        after.setdefault(len(texts) if place is None else place, []).append(entry)
    runs: list[tuple[list[str], int]] = []
    for place, piece in enumerate([*zip(texts, shifts, strict=True), ("", 0)]):
        for text, shift in (piece, *((entry, 0) for entry in after.get(place, ()))):
            if not runs or runs[-1][1] != shift:
                runs.append(([], shift))
            runs[-1][0].append(text)
    # PDFium counts in UTF-16, so a rare character may have come in two halves.
    halves = [("".join(pieces).encode("utf-16", "surrogatepass"), shift) for pieces, shift in runs]
    return [(data.decode("utf-16", "replace"), shift) for data, shift in halves]


def _characters_of(layer: Any, page: tuple[float, float, float, float]) -> Iterator[Character]:
    """The characters that lie on the page, with the spaces and line breaks that PDFium has put between."""
    rectangle = raw.FS_RECTF()
    matrix = raw.FS_MATRIX()
    x = ctypes.c_double()
    y = ctypes.c_double()
    handle = layer.raw
    for index in range(layer.count_chars()):
        text = chr(raw.FPDFText_GetUnicode(handle, index) or 0xFFFD)
        if text.isspace():
            yield Character(text, (0, 0, 0, 0), 0, 0)
        elif text not in _SPLIT_WORD:
            raw.FPDFText_GetLooseCharBox(handle, index, rectangle)
            raw.FPDFText_GetCharOrigin(handle, index, x, y)
            raw.FPDFText_GetMatrix(handle, index, matrix)
            box = (rectangle.left, rectangle.bottom, rectangle.right, rectangle.top)
            is_level = abs(matrix.b) < abs(matrix.a) / 100
            size = abs(raw.FPDFText_GetFontSize(handle, index) * matrix.d) if is_level else 0
            if box[2] >= page[0] and box[0] <= page[2] and box[3] >= page[1] and box[1] <= page[3]:
                yield Character(text, box, y.value, size)


def _mend_lam_alef(characters: list[Character]) -> None:
    """Lam and alef are one glyph. PDFium turns a line round letter by letter, and so swaps the two."""
    for place in range(len(characters) - 1):
        first, second = characters[place : place + 2]
        if first.text in _ALEFS and second.text == _LAM and first.box == second.box:
            characters[place : place + 2] = [second, first]


def _shifts_of(characters: list[Character], texts: list[str]) -> list[int]:
    """Find the small characters that stand just after another, above or below its line.

    A line break that PDFium has put before or after one is taken out of `texts`.
    """
    shifts = [0] * len(characters)
    base = None  # The latest character that is on its line.
    last = -1
    for place, character in enumerate(characters):
        if character.text.isspace():
            continue
        if base is not None and base.size and character.size:
            is_beside = abs(character.box[0] - characters[last].box[2]) < 0.2 * base.size
            is_small = character.size < 0.9 * base.size and not _is_accent(character)
            rise = (character.baseline - base.baseline) / base.size
            if is_small and is_beside and (0.15 < rise < 0.7 or -0.4 < rise < -0.08):
                shifts[place] = 1 if rise > 0 else -1
            is_back_on_line = shifts[last] and abs(rise) < 0.08
            if place > last + 1 and (shifts[place] or is_back_on_line):
                texts[last + 1 : place] = ["" if is_beside else " "] + [""] * (place - last - 2)
        if not shifts[place]:
            base = character
        last = place
    return shifts


def _is_accent(character: Character) -> bool:
    return unicodedata.category(character.text) in ("Mn", "Sk")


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
    return _string(raw.FPDFAnnot_GetFormFieldValue, form, note)


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(size)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _label_before(box: Any, characters: list[Character]) -> int | None:
    """The place of the character after which a field stands in its line, if any text is on that line."""
    bottom, top = sorted((box.bottom, box.top))
    beside = [
        place for place, each in enumerate(characters) if each.size and bottom - 2 <= each.baseline <= top
    ]
    before = [place for place in beside if characters[place].box[2] <= box.left + 2]
    if before:
        return max(before, key=lambda place: characters[place].box[2])
    return beside[0] - 1 if beside and beside[0] else None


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
