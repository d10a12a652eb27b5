"""Reading a Word file as it is shown, with its tracked changes accepted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from espy.documents import drawings, markdown
from espy.documents.equations import equation
from espy.documents.numerals import whole_number
from espy.documents.package import Element, Package, Part, attribute, child, children, name_of, value_at
from espy.documents.page import Page
from espy.documents.runs import SHIFTS, Run, in_font, joined
from espy.documents.word_styles import Lists, Styles, is_on

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_DELETED = ("del", "moveFrom")
_MAX_COLUMNS = 63  # Word's own limit.


class _Block(NamedTuple):
    text: str
    is_item: bool = False  # Whether it is an item of a list.
    is_structure: bool = False  # Whether it is a heading or a table.


def read(file: BinaryIO) -> Iterator[Page]:
    yield Page(_Document(Package(file).main_part()).text())


class _Document:
    def __init__(self, document: Part) -> None:
        self._document = document
        self._part = document  # The part that is being read, whose links its drawings use.
        self._allowance = document.package.allowance
        self._styles = Styles(document)
        self._lists = Lists(document, self._styles)
        self._notes: dict[tuple[str, str | None], int] = {}  # The number of each note, by kind and id.
        self._shown = [True]  # Whether text is shown: outside all fields, and then in each that is open.

    def text(self) -> str:
        root = self._document.read()
        body = child(root, "body")
        if body is None:
            raise ValueError("it holds no document")
        blocks = list(self._blocks(body))
        notes = list(self._note_texts())
        return _joined([*self._margins(root, "header"), *blocks, *notes, *self._margins(root, "footer")])

    def _margins(self, root: Element, kind: str) -> list[_Block]:
        """The page headers or footers. Each text is given once."""
        linked = filter(None, map(self._document.linked, root.iter(f"{{*}}{kind}Reference")))
        texts = []
        for part in {each.name: each for each in linked}.values():
            self._part = part
            texts.append(" ".join(block.text.lstrip("# ") for block in self._blocks(part.read())))
        return [_Block(markdown.mark(f"page {kind}", text)) for text in dict.fromkeys(texts) if text.strip()]

    def _note_texts(self) -> Iterator[_Block]:
        for kind in ("footnote", "endnote"):
            for part in self._document.related(f"{kind}s"):
                self._part = part
                for note in part.read():
                    number = self._notes.get((kind, attribute(note, "id")))
                    if number is not None:
                        yield _Block(f"[^{number}]: {_joined(list(self._blocks(note)))}")

    # Blocks

    def _blocks(self, parent: Element) -> Iterator[_Block]:
        for element in children(parent):
            name = name_of(element)
            if name == "p":
                yield from self._paragraph(element)
            elif name == "tbl":
                yield from self._table(element)
            elif name == "altChunk":
                yield _Block(markdown.mark("embedded document"))
            elif name in ("oMath", "oMathPara"):
                yield _Block(self._allowance.take(equation(element)))
            elif name not in _DELETED and not name.endswith("Pr"):
                yield from self._blocks(element)

    def _paragraph(self, paragraph: Element) -> Iterator[_Block]:
        properties = child(paragraph, "pPr")
        is_deleted = any(child(properties, "rPr", name) is not None for name in _DELETED)
        item = None if is_deleted else self._lists.label(properties)
        floating: list[_Block] = []  # The text boxes and charts that are tied to it.
        text = joined(self._runs(paragraph, value_at(properties, "pStyle"), floating)).strip()
        depth, label = item or (0, "")
        level = self._styles.heading_level(properties)
        self._allowance.use(len(text) + len(label) + 2 * depth)
        if text and level is not None:
            title = text if label == "-" else f"{label} {text}"
            yield _Block(markdown.heading(title, level), is_structure=True)
        elif text and label:
            yield _Block(f"{'  ' * depth}{label} {markdown.literal(text).lstrip()}", is_item=True)
        elif text:
            yield _Block(markdown.literal(text))
        yield from floating

    def _table(self, table: Element) -> Iterator[_Block]:
        rows: list[dict[int, str]] = []
        contents: list[_Block] = []
        for line in _inside(table, "tr"):
            if child(line, "trPr", "del") is not None:
                continue
            row = {}
            widths = {}
            column = whole_number(value_at(line, "trPr", "gridBefore"), 0)
            for cell in _inside(line, "tc"):
                blocks = list(self._blocks(cell))
                if not rows and len(blocks) == 1 and blocks[0].text.startswith("#"):  # It heads a column.
                    contents.append(blocks[0]._replace(is_structure=False))
                else:
                    contents += blocks
                text = " ".join(
                    block.text.lstrip("# ") if block.is_structure else block.text for block in blocks
                )
                merge = child(cell, "tcPr", "vMerge")
                if rows and not text and merge is not None and attribute(merge, "val") != "restart":
                    text = self._allowance.take(rows[-1].get(column, ""))
                if text:
                    row[column] = text
                widths[column] = min(
                    max(whole_number(value_at(cell, "tcPr", "gridSpan"), 1), 1), _MAX_COLUMNS
                )
                column += widths[column]
            markdown.spread(row, widths, self._allowance)
            rows.append(row)
        is_banner = len(rows) == 1 and any(block.text.startswith("#") for block in contents)
        if is_banner or any(block.is_structure for block in contents):  # It lays out the page.
            yield from contents
        elif contents:
            text = markdown.table(rows)
            self._allowance.use(max(len(text) - sum(len(cell) for row in rows for cell in row.values()), 0))
            yield _Block(text, is_structure=True)

    # Runs

    def _runs(self, parent: Element, style: str | None, floating: list[_Block]) -> Iterator[Run]:
        for element in children(parent):
            name = name_of(element)
            if name == "r":
                yield from self._run(element, style, floating)
            elif name in ("oMath", "oMathPara"):
                yield Run(equation(element))
            elif name not in _DELETED and not name.endswith("Pr"):
                yield from self._runs(element, style, floating)

    def _run(self, run: Element, paragraph_style: str | None, floating: list[_Block]) -> Iterator[Run]:
        own = child(run, "rPr")
        style = value_at(own, "rStyle")

        def look(name: str) -> Element | None:
            found = self._styles.look_up(own, style, "rPr", name)
            return self._styles.look_up(None, paragraph_style, "rPr", name) if found is None else found

        shift = SHIFTS.get(attribute(look("vertAlign"), "val") or "", 0)
        if not shift and len(run.findtext("{*}t") or "") <= 3:  # A longer text is moved only to line it up.
            half_points = whole_number(attribute(look("position"), "val"), 0)
            shift = (half_points >= 4) - (half_points <= -4)
        is_struck = is_on(look("strike")) or is_on(look("dstrike"))
        is_hidden = is_on(look("vanish"))
        for element in children(run):
            name = name_of(element)
            if name == "fldChar":
                yield Run(self._field_mark(element))
            elif is_hidden or not self._shown[-1]:
                continue
            elif name == "t":
                yield Run(in_font(element.text or "", attribute(look("rFonts"), "ascii")), shift, is_struck)
            elif name == "sym":
                code = chr(int(attribute(element, "char") or "3f", 16))
                yield Run(in_font(code, attribute(element, "font")), shift, is_struck)
            else:
                yield Run(self._other_content(element, floating))

    def _field_mark(self, mark: Element) -> str:
        """Follow a field, whose code is not shown. A form's checkbox or menu has its value in this mark."""
        kind = attribute(mark, "fldCharType")
        if kind == "begin":
            self._shown.append(False)
        elif len(self._shown) > 1:
            self._shown.pop()
            if kind == "separate":  # Its result begins.
                self._shown.append(self._shown[-1])
        box = child(mark, "ffData", "checkBox")
        if box is not None:
            ticked = child(box, "checked")
            return markdown.checkbox(is_on(child(box, "default") if ticked is None else ticked))
        menu = child(mark, "ffData", "ddList")
        entries = [] if menu is None else [attribute(each, "val") for each in menu.iterfind("{*}listEntry")]
        chosen = whole_number(value_at(menu, "result"), 0)
        return (entries[chosen] or "") if 0 <= chosen < len(entries) else ""

    def _other_content(self, element: Element, floating: list[_Block]) -> str:
        name = name_of(element)
        if name in ("footnoteReference", "endnoteReference"):
            note = (name.removesuffix("Reference"), attribute(element, "id"))
            return f"[^{self._notes.setdefault(note, len(self._notes) + 1)}]"
        if name == "commentReference":
            return f" {markdown.mark('comment')}"
        if name == "ruby":
            base, reading = (
                joined(self._runs(child(element, each), None, floating)) for each in ("rubyBase", "rt")
            )
            return f"{base}({reading})"
        if name == "object":
            return markdown.mark("embedded object", attribute(child(element, "OLEObject"), "ProgID") or "")
        if name in ("drawing", "pict"):
            return " ".join(self._drawing(element, drawings.description_of(element), floating))
        return _CHARACTERS.get(name, "")

    def _drawing(self, parent: Element, description: str, floating: list[_Block]) -> Iterator[str]:
        """The marks that stand in the line. What the drawing has of text goes after the paragraph."""
        for element in children(parent):
            name = name_of(element)
            if name == "txbxContent":
                floating += self._blocks(element)
            elif name in ("pic", "imagedata"):
                yield markdown.mark("picture", self._allowance.take(description))
            elif name == "textpath":  # WordArt, such as a watermark.
                yield element.get("string", "")
            elif name in ("chart", "relIds", "txBody", "contentPart"):
                floating += map(_Block, filter(None, drawings.texts_of(element, self._part)))
            else:
                yield from self._drawing(element, description, floating)


def _inside(parent: Element, name: str) -> Iterator[Element]:
    """A table's rows or a row's cells, which may be wrapped in content controls."""
    for element in children(parent):
        if name_of(element) == name:
            yield element
        elif name_of(element) in ("sdt", "sdtContent", "customXml", "ins", "moveTo"):
            yield from _inside(element, name)


def _joined(blocks: list[_Block]) -> str:
    texts = []
    for before, block in zip([None, *blocks], blocks, strict=False):
        if before is not None:
            texts.append("\n" if before.is_item and block.is_item else "\n\n")
        texts.append(block.text)
    return "".join(texts)
