"""Reading HTML, in one pass over its tags. Nothing that a page links to is fetched."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import attrs
from bs4.dammit import EncodingDetector
from lxml import etree  # type: ignore[import-untyped]

from espy._charsets import browser_encoding
from espy.documents import markdown
from espy.documents.numerals import numeral, whole_number
from espy.documents.package import count_elements
from espy.documents.page import Page, UnreadableError

MAX_DEPTH = 1000
MAX_ELEMENTS = 2_000_000
_MAX_COPIED = 16 * markdown.MAX_CHARS  # Text is copied once for each list, quote or table that it is in.

_UNSEEN = {"script", "style", "template", "annotation", "annotation-xml", "desc", "datalist", "rp"}
_LEFT_OUT = {"nav": "navigation", "iframe": "frame", "frame": "frame", "embed": "embedded object"}
_LEFT_OUT |= {"video": "video", "audio": "audio", "canvas": "picture"}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_BLOCKS = {"p", "div", "section", "article", "aside", "header", "footer", "main", "address", "center", "hr"}
_BLOCKS |= {"figure", "figcaption", "form", "fieldset", "legend", "details", "summary", "dl", "dt", "dd"}
_SET_APART = {"button", "text", "label", "mtd"}  # A browser puts a gap round these, with no space written.
_FORMULAS = {
    "msup": "{0}^{{{1}}}",
    "msub": "{0}_{{{1}}}",
    "msubsup": "{0}_{{{1}}}^{{{2}}}",
    "mover": "{0}^{{{1}}}",
    "munder": "{0}_{{{1}}}",
    "munderover": "{0}_{{{1}}}^{{{2}}}",
    "mfrac": "({0})/({1})",
    "mroot": "root({1})({0})",
}
_LOOKS = {
    "sup": re.compile(r"vertical-align\s*:\s*sup|relative.{0,80}\btop\s*:\s*-0?\.\d+em"),
    "sub": re.compile(r"vertical-align\s*:\s*sub"),
    "del": re.compile(r"text-decoration[\w-]*\s*:[^;]{0,80}line-through"),
}
_HIDDEN = re.compile(r"display\s*:\s*none")
_CLASS_SELECTOR = re.compile(r"\w*\.([\w-]+)")
# lxml's parser waits for these to be closed, though they never are.
_VOID = re.compile(r"<(embed|source|track|wbr)\b[^<>]*>", re.IGNORECASE)
_BREAK = "\0"  # It stands between blocks. A page that holds one itself is refused.
_BREAKS = re.compile(r"\0[\0 \n]*")
_FINISHED = "\x02"  # It starts each line that is Markdown already, which must not be trimmed or escaped.


def read(file: BinaryIO, encoding: str | None) -> Iterator[Page]:
    markup = b"<html>" + _VOID.sub(r"\g<0></\1>", _decoded(file.read(), encoding)).encode()
    if count_elements(markup) > MAX_ELEMENTS:
        raise UnreadableError(f"it has over {MAX_ELEMENTS:,} elements. Split it")
    parser = etree.HTMLParser(target=_Reader(), huge_tree=True, encoding="utf-8")
    yield Page(etree.fromstring(markup, parser))


def _decoded(data: bytes, encoding: str | None) -> str:
    data, marked = EncodingDetector.strip_byte_order_mark(data)
    declared = EncodingDetector.find_declared_encoding(data, is_html=True)
    if not (encoding or marked) and declared:
        # A label that could be read as ASCII is not in UTF-16, whatever it says.
        encoding = "utf-8" if declared.startswith("utf") else browser_encoding(declared)
    try:
        # A browser passes over the five bytes that Windows-1252 has no character for.
        text = data.decode(encoding or marked or "utf-8", "ignore" if encoding == "cp1252" else "strict")
    except UnicodeDecodeError as error:
        raise UnreadableError(
            f"byte {error.start:,} is not {error.encoding}. Save it as UTF-8, or name its encoding, as in "
            'encoding="cp1252"'
        ) from None
    if "\0" in text:
        raise UnreadableError("it is not text: it has a NUL character")
    return text.replace("\r\n", "\n")


@attrs.define
class _Table:
    """A table that is being read. One that holds a table or a heading only lays out the page."""

    rows: list[dict[int, str]] = attrs.field(factory=list)
    cells: list[str] = attrs.field(factory=list)
    is_layout: bool = False
    _spans: dict[int, tuple[int, str]] = attrs.field(factory=dict)  # By column: its last row, and its text.
    widths: list[dict[int, int]] = attrs.field(factory=list)  # For each row, those of its wide cells.
    _column: int = 0
    _size: int = 0

    def begin_row(self) -> None:
        """A cell that spans rows is repeated in each, so that every row is whole and no column shifts."""
        self._spans = {column: span for column, span in self._spans.items() if span[0] >= len(self.rows)}
        self._count(len(self._spans))
        self.rows.append({column: text for column, (_, text) in self._spans.items() if text})
        self.widths.append({})
        self._column = 0

    def add_cell(self, text: str, width: int, height: int) -> None:
        if not self.rows:
            self.begin_row()
        while self._column in self._spans:
            self._column += 1
        self._count(width)
        self.cells.append(text)
        text = text.replace(_FINISHED, "").replace(_BREAK, " ").strip()
        if text:
            self.rows[-1][self._column] = text
        if width > 1:
            self.widths[-1][self._column] = width
        if height > 1:
            last = len(self.rows) + height - 2
            self._spans |= dict.fromkeys(range(self._column, self._column + width), (last, ""))
            self._spans[self._column] = (last, text)
        self._column += width

    def _count(self, cells: int) -> None:
        self._size += cells
        markdown.check_cells(self._size)


@attrs.define
class _Element:
    """An element that is open.

    Attributes:
        texts: What has been read inside it. An element that changes nothing shares its parent's list.
        number: For a list, the number of its next item.
    """

    tag: str
    attributes: Mapping[str, str]
    texts: list[str]
    is_unseen: bool = False
    is_hidden: bool = False
    is_preformatted: bool = False
    table: _Table | None = None
    items: _Element | None = None
    number: int = 0


class _Reader:
    """A target for lxml's parser, which builds no tree."""

    def __init__(self) -> None:
        self._open = [_Element("", {}, [])]
        self._title = ""
        self._has_h1 = False
        self._copied = 0
        self._class_looks: dict[str, str] = {}  # The tag that each class makes its text look like.
        self._allowance = markdown.Allowance()

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        if len(self._open) > MAX_DEPTH:
            raise UnreadableError("its parts are nested too deeply")
        parent = self._open[-1]
        look = self._look_of(attributes) if tag in ("span", "font", "a", "small") else None
        element = attrs.evolve(parent, tag=look or tag, attributes=attributes)
        if hasattr(self, f"_end_{element.tag}") or tag in _HEADINGS or {tag, parent.tag} & _FORMULAS.keys():
            element.texts = []
        elif tag in _BLOCKS or tag in _SET_APART:
            parent.texts.append(_BREAK if tag in _BLOCKS else " ")
        if tag in _LEFT_OUT and not parent.is_unseen:
            parent.texts.append(f" {markdown.mark(_LEFT_OUT[tag], attributes.get('title', ''))} ")
        element.is_unseen |= tag in _UNSEEN or tag in _LEFT_OUT
        element.is_unseen |= attributes.get("class") == "katex-html"  # It draws the equation before it again.
        element.is_hidden = "hidden" in attributes or bool(_HIDDEN.search(attributes.get("style", "")))
        if element.is_hidden and element.texts is parent.texts and tag not in ("tr", "tbody"):
            element.texts = []
        element.is_preformatted |= tag in ("pre", "textarea")
        if parent.table is not None and (tag == "table" or (tag in _HEADINGS and parent.tag != "th")):
            parent.table.is_layout = True
        if tag == "table":
            element.table = _Table()
        elif tag == "tr" and parent.table is not None:
            parent.table.begin_row()
        elif tag in ("ol", "ul"):
            element.items = element
            element.number = whole_number(attributes.get("start"), 1)
        self._open.append(element)

    def _look_of(self, attributes: Mapping[str, str]) -> str | None:
        by_class = map(self._class_looks.get, attributes.get("class", "").split())
        return _look_in(attributes.get("style", "")) or next(filter(None, by_class), None)

    def _read_styles(self, sheet: str) -> None:
        """Only the rules for a plain class are followed, which is how editors export raised text."""
        for rule in sheet.split("}"):
            selectors, _, style = rule.partition("{")
            look = _look_in(style)
            for selector in selectors.split(",") if look else ():
                named = _CLASS_SELECTOR.fullmatch(selector.strip()[:200])
                if named and look:
                    self._class_looks[named[1]] = look

    def data(self, text: str) -> None:
        element = self._open[-1]
        if element.tag == "style":
            self._read_styles(text)
        if element.is_unseen or element.tag in _FORMULAS:
            return
        text = text.replace(_FINISHED, "")
        if not element.is_preformatted:
            text = re.sub(r"[ \t\n\r\f]+", " ", text)
        if text:
            element.texts.append(self._allowance.take(text))

    def end(self, tag: str) -> None:
        element = self._open.pop()
        parent = self._open[-1]
        if element.is_unseen:
            return
        if element.texts is not parent.texts:
            text = self._text_of(element)
            if element.is_hidden and text.strip(f"{_BREAK} \n"):  # A click may show it, so it is kept.
                text = f" {markdown.mark('hidden')} {text} {markdown.mark('end of hidden')} "
            parent.texts.append(text)
            self._copied += len(parent.texts[-1])
            if self._copied > _MAX_COPIED:
                raise UnreadableError("its parts are nested too deeply")
        elif tag in _BLOCKS or tag in _SET_APART:
            parent.texts.append(_BREAK if tag in _BLOCKS else " ")

    def close(self) -> str:
        if len(self._open) > 1:  # The parser was stopped by an error, which it raises next.
            return ""
        text = _blocks("".join(self._open[0].texts))
        return f"{markdown.heading(self._title)}\n\n{text}" if self._title and not self._has_h1 else text

    def _text_of(self, element: _Element) -> str:
        if element.tag in _FORMULAS:
            return _FORMULAS[element.tag].format(*(text.strip() for text in element.texts), "", "", "")
        text = "".join(element.texts)
        if element.tag in _HEADINGS:
            self._has_h1 |= element.tag == "h1"
            title = text.replace(_BREAK, " ").strip()
            if self._open[-1].tag == "th":
                return f" {title} "
            return _as_block(markdown.heading(title, int(element.tag[1]))) if title else _BREAK
        finish = getattr(self, f"_end_{element.tag}", None)
        return text if finish is None else str(finish(element, text))

    def _indented(self, text: str, prefix: str) -> str:
        self._allowance.use(len(prefix) * text.count("\n"))
        return text.replace("\n", f"\n{prefix}")

    # Each of these gives what an element of that tag adds to its parent.

    def _end_title(self, element: _Element, text: str) -> str:
        if self._open[-1].tag == "head":
            self._title = text.strip()
        return ""

    def _end_br(self, element: _Element, text: str) -> str:
        return "\n"

    def _end_sup(self, element: _Element, text: str) -> str:
        return markdown.raised(text)

    def _end_sub(self, element: _Element, text: str) -> str:
        return markdown.lowered(text)

    def _end_del(self, element: _Element, text: str) -> str:
        return _BREAK.join(map(markdown.struck, text.split(_BREAK)))

    _end_s = _end_strike = _end_del

    def _end_q(self, element: _Element, text: str) -> str:
        return f"“{text}”"

    def _end_rt(self, element: _Element, text: str) -> str:
        return f"({text})"

    def _end_msqrt(self, element: _Element, text: str) -> str:
        return f"√({text.strip()})"

    def _end_img(self, element: _Element, text: str) -> str:
        """A picture's `alt` is the text to read in its place. An empty one says that it is decoration."""
        alt = element.attributes.get("alt", markdown.mark("picture"))
        return f" {' '.join(alt.split())} " if alt.strip() else ""

    def _end_input(self, element: _Element, text: str) -> str:
        attributes = element.attributes
        kind = attributes.get("type", "").lower()
        if kind in ("checkbox", "radio"):
            return f" {markdown.checkbox('checked' in attributes)} "
        if kind in ("hidden", "password"):
            return ""
        placeholder = attributes.get("placeholder")
        return f" {attributes.get('value') or (markdown.mark('empty', placeholder) if placeholder else '')} "

    def _end_option(self, element: _Element, text: str) -> str:
        return f" {markdown.checkbox('selected' in element.attributes)} {text.strip()} "

    def _end_pre(self, element: _Element, text: str) -> str:
        code = text.replace(_BREAK, "\n").strip("\n")
        return _as_block(f"```\n{code}\n```") if code else _BREAK

    def _end_blockquote(self, element: _Element, text: str) -> str:
        return _as_block(f"> {self._indented(_blocks(text), '> ')}")

    def _end_li(self, element: _Element, text: str) -> str:
        items = element.items
        label = "- "
        if items is not None and items.tag == "ol":
            number = whole_number(element.attributes.get("value"), items.number)
            counts_down = "reversed" in items.attributes
            items.number = number - 1 if counts_down else number + 1
            kind = element.attributes.get("type") or items.attributes.get("type", "")
            if "start" in items.attributes or not counts_down:  # Or its first number is not known yet.
                label = f"{numeral(number, kind, doubles_letters=False)}. "
        body = self._indented(_blocks(text, "\n"), " " * len(label))
        return _protected(f"{label}{body}") + "\n"

    def _end_ol(self, element: _Element, text: str) -> str:
        return f"{_BREAK}{text}{_BREAK}"

    _end_ul = _end_ol

    def _end_td(self, element: _Element, text: str) -> str:
        if element.table is None:
            return f" {text} "
        width = max(whole_number(element.attributes.get("colspan"), 1), 1)
        height = whole_number(element.attributes.get("rowspan"), 1) or MAX_ELEMENTS  # 0 means all the rest.
        element.table.add_cell(text, min(width, 10_000), height)
        return ""

    _end_th = _end_td

    def _end_table(self, element: _Element, text: str) -> str:
        """`text` is what stands outside the cells, such as the caption."""
        table = element.table
        assert table is not None
        if table.is_layout:
            return _BREAK.join(["", text, *table.cells, ""])
        for row, widths in zip(table.rows, table.widths, strict=True):
            markdown.spread(row, widths, self._allowance)
        laid_out = markdown.table(table.rows)
        self._allowance.use(max(len(laid_out) - sum(map(len, table.cells)), 0))
        return f"{_BREAK}{text}{_as_block(laid_out)}"


def _look_in(style: str) -> str | None:
    return next((tag for tag, pattern in _LOOKS.items() if pattern.search(style)), None) if style else None


def _protected(text: str) -> str:
    return _FINISHED + text.replace(_FINISHED, "").replace("\n", f"\n{_FINISHED}")


def _as_block(text: str) -> str:
    return f"{_BREAK}{_protected(text)}{_BREAK}"


def _blocks(text: str, gap: str = "\n\n") -> str:
    """The blocks of `text`, trimmed, with `gap` between them."""
    blocks = []
    for block in _BREAKS.split(text):
        lines = [_tidy(line) for line in block.strip(" \n").split("\n")]
        if any(map(str.strip, lines)):
            blocks.append("\n".join(lines))
    return gap.join(blocks)


def _tidy(line: str) -> str:
    line = line.lstrip(" ")
    if line.startswith(_FINISHED):
        return line.replace(_FINISHED, "")
    return markdown.literal(re.sub(" +", " ", line.replace(_FINISHED, "")).strip(" "))
