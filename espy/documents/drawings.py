"""The shapes of Office files: text boxes, tables, charts, diagrams and pictures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from espy.documents import markdown
from espy.documents.equations import equation
from espy.documents.numerals import numeral, whole_number
from espy.documents.package import Element, Part, attribute, child, children, name_of
from espy.documents.runs import Run, in_font, joined

_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_PUNCTUATION = {"ParenBoth": "({})", "ParenR": "{})", "Plain": "{}"}


def texts_of(shape: Element, part: Part) -> Iterator[str]:
    """The blocks of text in a shape, or in all the shapes under an element."""
    name = name_of(shape)
    if attribute(shape.find("*/{*}cNvPr"), "hidden") in ("1", "true") and name in ("sp", "grpSp"):
        yield markdown.mark("hidden shape")
    elif name == "txBody":
        yield markdown.literal(part.package.allowance.take(body_text(shape)))
    elif name == "tbl":
        yield part.package.allowance.take(_table(shape, part.package.allowance))
    elif name == "pic":
        yield markdown.mark("picture", description_of(shape))
    elif name == "chart":
        yield part.package.allowance.take(_chart(part.linked(shape)))
    elif name == "relIds":
        yield part.package.allowance.take(_diagram(part.linked(shape, "dm")))
    elif name in ("oleObj", "contentPart", "control"):
        yield markdown.mark("embedded object", shape.get("name", ""))
    else:
        for each in children(shape):
            yield from texts_of(each, part)


def description_of(drawing: Element) -> str:
    return next((str(each.get("descr", "")) for each in drawing.iter("{*}docPr", "{*}cNvPr")), "")


def body_text(body: Element | None) -> str:
    """The paragraphs of a shape, with the numbers of those that are in a numbered list."""
    lines = []
    counts: dict[int, int] = {}  # By level.
    for paragraph in () if body is None else body.iterfind("{*}p"):
        text = joined(map(_run, children(paragraph)))
        level = whole_number(attribute(child(paragraph, "pPr"), "lvl"), 0)
        numbering = child(paragraph, "pPr", "buAutoNum")
        if text.strip():
            deepest = level - 1 if numbering is None else level
            counts = {each: count for each, count in counts.items() if each <= deepest}
        if text.strip() and numbering is not None:
            counts[level] = counts.get(level, whole_number(numbering.get("startAt"), 1) - 1) + 1
            text = f"{_label(counts[level], numbering.get('type', ''))} {text}"
        lines.append(text)
    return "\n".join(lines).strip()


def _label(number: int, kind: str) -> str:
    form = next((form for end, form in _PUNCTUATION.items() if kind.endswith(end)), "{}.")
    return form.format(numeral(number, _NUMERALS.get(kind[:7], "")))


def _run(element: Element) -> Run:
    name = name_of(element)
    if name == "br":
        return Run("\n")
    if name == "m":
        return Run("".join(map(equation, element)))
    look = child(element, "rPr")
    text = in_font(element.findtext("{*}t") or "", attribute(child(look, "latin"), "typeface"))
    symbol_font = attribute(child(look, "sym"), "typeface")
    if symbol_font:
        text = "".join(in_font(each, symbol_font) if "\uf000" <= each <= "\uf0ff" else each for each in text)
    baseline = whole_number((attribute(look, "baseline") or "").removesuffix("%"), 0)
    return Run(text, (baseline > 0) - (baseline < 0), attribute(look, "strike") not in (None, "noStrike"))


def _table(table: Element, allowance: markdown.Allowance) -> str:
    rows: list[dict[int, str]] = []
    for line in table.iterfind("{*}tr"):
        above = rows[-1] if rows else {}
        cells = [
            above.get(column, "") if cell.get("vMerge") in ("1", "true") else body_text(child(cell, "txBody"))
            for column, cell in enumerate(line.iterfind("{*}tc"))
        ]
        rows.append(markdown.row_of(cells))
        spans = (whole_number(cell.get("gridSpan"), 1) for cell in line.iterfind("{*}tc"))
        widths = {column: min(span, len(cells) - column) for column, span in enumerate(spans)}
        markdown.spread(rows[-1], widths, allowance)
    return markdown.table(rows)


def _chart(part: Part | None) -> str:
    """Its titles, and a table of the values that were saved with it."""
    if part is None:
        return markdown.mark("chart")
    chart = part.read()
    titles = [
        " ".join(each.text or "" for each in title.iter("{*}t", "{*}v")) for title in chart.iter("{*}title")
    ]
    header = {}
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for column, series in enumerate(chart.iter("{*}ser"), 1):
        header[column] = (
            " ".join(each.text or "" for each in series.iterfind("{*}tx//{*}v")) or f"Series {column}"
        )
        categories = _points(series, "cat", "xVal")
        sizes = _points(series, "bubbleSize")
        for index, value in _points(series, "val", "yVal").items():
            value += f" (size {sizes[index]})" if index in sizes else ""
            category = categories.get(index, "")
            rows.setdefault((index, category), markdown.row_of([category]))[column] = value
    table = markdown.table([header, *rows.values()]) if rows else ""
    return f"{markdown.mark('chart', ', '.join(filter(None, titles)))}\n\n{table}".strip()


def _points(series: Element, *tags: str) -> dict[int, str]:
    """The values by their index. Categories may have several levels, which are joined."""
    points: dict[int, list[str]] = {}
    for tag in tags:
        code = series.findtext(f"{{*}}{tag}//{{*}}formatCode") or ""
        for point in series.iterfind(f"{{*}}{tag}//{{*}}pt"):
            text = _in_format(point.findtext("{*}v") or "", code[:200])
            points.setdefault(whole_number(point.get("idx"), 0), []).append(text)
    return {index: " ".join(reversed(texts)) for index, texts in points.items()}


def _in_format(value: str, code: str) -> str:
    """A chart stores a date as Excel's count of days, and a percentage as a fraction."""
    # openpyxl is slow to load, and a Word or PowerPoint file needs it only for a chart.
    from openpyxl.styles.numbers import is_date_format  # type: ignore[import-untyped]
    from openpyxl.utils.datetime import from_excel  # type: ignore[import-untyped]

    from espy.documents.cells import number_as_typed

    with suppress(ValueError, OverflowError):
        if is_date_format(code):
            return str(from_excel(float(value))).removesuffix(" 00:00:00")
        return number_as_typed(float(value), code)
    return value


def _diagram(part: Part | None) -> str:
    """The texts of a SmartArt diagram. How they are connected is left out."""
    points = () if part is None else part.read().iter("{*}pt")
    texts = [" ".join(body_text(child(point, "t")).split()) for point in points]
    return "\n".join([markdown.mark("diagram"), *(f"- {text}" for text in texts if text)])
