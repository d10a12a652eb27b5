"""A report as one HTML page, which has no script and needs no network."""

from __future__ import annotations

import base64
import hashlib
import heapq
import html
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from espy.evals.answers import as_text
from espy.evals.report import Comparison, Report, Tables, dollars
from espy.storage import write_atomically

ITEM_BYTES = 6_000_000  # What the lists of items may take of the page, all together.
ITEMS_A_LIST = 100
ITEMS_IN_ALL = 2000
LONGEST_TEXT = 1500
COLOURS = 6


class _List(NamedTuple):
    """Items to show with the answers of some flows. `total` is how many such items there are in all."""

    title: str
    flows: tuple[str, ...]
    indexes: list[int]
    total: int


def write_page(report: Report, path: Path, note: str | None = None) -> None:
    """Write the page, with `note` at its top."""
    style = (Path(__file__).parent / "assets" / "report.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'"
    page = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>espy report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
{"".join(_body(report, note))}
</body>
</html>
"""
    write_atomically(path, page.encode(errors="replace"))


def _body(report: Report, note: str | None) -> Iterator[str]:
    tables = Tables(report)
    count = next(iter(report.values())).items
    repeats = f", {report.repeats} times each" if report.repeats > 1 else ""
    yield "<h1>espy report</h1>"
    yield f'<p class="quiet">{count:,} items{repeats}, scored by {_text(report.scorer)}</p>'
    if note:
        yield f'<p id="note">{_text(note)}</p>'
    yield f"<h2>Score against cost</h2>{_key(report)}{_plot(report, tables)}"
    yield _table("flows", tables.flows)
    if report.comparisons:
        yield f"<h2>Comparisons</h2>{_table('comparisons', tables.comparisons)}"
        yield (
            '<p class="quiet">Each is paired by item. A verdict needs p under 0.05, after a correction for '
            "the number of comparisons. Undecided does not mean equal: the interval says how large a "
            "difference there may be.</p>"
        )
    yield "<h2>Items</h2>"
    yield from _lists(report)


def _text(value: Any) -> str:
    """Any value as HTML text. A long one loses its middle, since an answer is often at its end."""
    text = as_text(value)
    if len(text) > LONGEST_TEXT:
        half = LONGEST_TEXT // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return html.escape(text)


def _table(name: str, table: list[list[str]]) -> str:
    header, *rows = table
    lines = ["".join(f"<th>{_text(cell)}</th>" for cell in header)]
    for row in rows:
        kinds = [cell if column == "verdict" else "" for column, cell in zip(header, row, strict=True)]
        cells = zip(kinds, row, strict=True)
        lines.append("".join(f'<td class="{kind}">{_text(cell)}</td>' for kind, cell in cells))
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f'<div class="scroll" tabindex="0"><table id="{name}">{body}</table></div>'


# The plot


def _colour(report: Report, flow: str) -> str:
    return f"flow-{list(report).index(flow) % COLOURS}"


def _key(report: Report) -> str:
    entries = (
        f'<li class="{_colour(report, name)}"><b>{n}</b> {_text(name)}' for n, name in enumerate(report, 1)
    )
    return f'<ol id="key">{"".join(entries)}</ol>'


def _plot(report: Report, tables: Tables) -> str:
    flows = list(report.values())
    costs = _ticks([0, *map(tables.cost_of, flows)], 3)
    scores = _ticks([end for flow in flows for end in (flow.low, flow.score, flow.high)], 5)

    def x(cost: float) -> str:
        return f"{100 * cost / costs[-1]:.2f}%"

    def y(score: float) -> str:
        return f"{100 * min(max((scores[-1] - score) / (scores[-1] - scores[0]), 0), 1):.2f}%"

    shapes = []
    for score in scores:
        label = f"{100 * score:.4g}%" if tables.in_percent else f"{score:.4g}"
        shapes.append(f'<line x1="0" x2="100%" y1="{y(score)}" y2="{y(score)}"/>')
        shapes.append(f'<text x="-14" y="{y(score)}" dy="4" text-anchor="end">{label}</text>')
    for cost in costs:
        label = dollars(1000 * cost) if tables.in_dollars else f"{cost:,g}"
        shapes.append(f'<line x1="{x(cost)}" x2="{x(cost)}" y1="0" y2="100%"/>')
        shapes.append(f'<text x="{x(cost)}" y="100%" dy="22" text-anchor="middle">{label}</text>')
    unit = "dollars for 1,000 items" if tables.in_dollars else "tokens for an item"
    shapes.append(f'<text x="50%" y="100%" dy="40" text-anchor="middle">{unit}</text>')
    for number, flow in enumerate(flows, 1):
        across = x(tables.cost_of(flow))
        shapes.append(
            f'<g class="point {_colour(report, flow.name)}">'
            f"<title>{_text(flow.name)}: {tables.score(flow.score)}</title>"
            f'<line x1="{across}" x2="{across}" y1="{y(flow.low)}" y2="{y(flow.high)}"/>'
            f'<circle cx="{across}" cy="{y(flow.score)}" r="10"/>'
            f'<text x="{across}" y="{y(flow.score)}" dy="4" text-anchor="middle">{number}</text></g>'
        )
    about = "The score of each flow, with its 95% interval, against its cost"
    return f'<figure><svg role="img" aria-label="{about}">{"".join(shapes)}</svg></figure>'


def _ticks(values: Iterable[float], count: int) -> list[float]:
    """About `count` steps between round numbers, which span the values."""
    finite = list(filter(math.isfinite, values))
    low = min(finite)
    high = max(finite) if max(finite) > low else low + max(abs(low), 1)
    unit = 10 ** math.floor(math.log10((high - low) / count))
    step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times * count >= high - low)
    return [step * place for place in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


# The items


def _lists(report: Report) -> Iterator[str]:
    failing = [flow for flow in report.values() if flow.failed]
    most = max(min(ITEMS_A_LIST, ITEMS_IN_ALL // (len(report.comparisons) + len(report))), 2)
    lists = [_differences(report, each, most) for each in report.comparisons]
    if len(report) == 1:
        [flow] = report.values()
        lowest = heapq.nsmallest(most, range(flow.items), key=report.scores(flow.name).__getitem__)
        lists.append(_List(f"The lowest scores of {_text(flow.name)}", (flow.name,), lowest, flow.items))
    wanted = {(flow, index) for each in lists for flow in each.flows for index in each.indexes}
    shown = _Shown(report, wanted, failures=min(most, 10))
    for flow in failing:
        title = f'{_text(flow.name)} <span class="error">failed {flow.failed:,} times</span>'
        lists.append(_List(title, (flow.name,), shown.failures[flow.name], flow.failed))
    first = next((each for each in lists if each.indexes), None)
    for each in lists:
        articles = list(_fitting((shown.article(index, each.flows) for index in each.indexes), len(lists)))
        if len(articles) < each.total:
            rest = f"{len(articles):,} of {each.total:,} are shown. The report's rows() has them all."
            articles.append(f'<p class="quiet">{rest}</p>')
        opening = "<details open>" if each is first else "<details>"
        yield f"{opening}<summary>{each.title}</summary>{''.join(articles)}</details>\n"


def _differences(report: Report, pair: Comparison, most: int) -> _List:
    """The items on which two flows differ most, with wins and losses in turn."""
    first = report.scores(pair.flow)
    second = report.scores(pair.against)

    def gap(index: int) -> float:
        return first[index] - second[index]

    wins = [index for index in heapq.nlargest(most, range(len(first)), key=gap) if gap(index) > 0]
    losses = [index for index in heapq.nsmallest(most, range(len(first)), key=gap) if gap(index) < 0]
    mixed = [index for both in itertools.zip_longest(wins, losses) for index in both if index is not None]
    count = pair.wins + pair.losses
    title = f'{_text(pair.flow)} vs {_text(pair.against)} <span class="quiet">differ on {count:,}</span>'
    return _List(title, (pair.flow, pair.against), mixed[:most], count)


def _fitting(articles: Iterable[str], lists: int) -> Iterator[str]:
    """The first articles, up to one list's part of `ITEM_BYTES`."""
    room = ITEM_BYTES // lists
    for article in articles:
        room -= len(article.encode(errors="replace"))
        if room < 0:
            return
        yield article


class _Shown:
    """The HTML of the wanted items and answers, and of each flow's first failures, from one pass."""

    def __init__(self, report: Report, wanted: set[tuple[str, int]], failures: int) -> None:
        self.failures: dict[str, list[int]] = {name: [] for name in report}
        self._report = report
        self._items: dict[int, str] = {}
        self._answers: dict[tuple[str, int], list[str]] = {}
        for row in report.rows():
            index = row["index"]
            key = (row["flow"], index)
            failed = self.failures[row["flow"]]
            is_new_failure = row["error"] is not None and len(failed) < failures and index not in failed
            if is_new_failure:
                failed.append(index)
            if is_new_failure or (key in wanted and len(self._answers.get(key, ())) < 3):
                self._items.setdefault(index, _item(row["item"]))
                self._answers.setdefault(key, []).append(self._answer(row))

    def _answer(self, row: Mapping[str, Any]) -> str:
        repeat = f"repeat {row['repeat'] + 1}: " if self._report.repeats > 1 else ""
        parts = [
            f'<h3>{_text(row["flow"])} <span class="quiet">{repeat}scores {row["score"]:.4g}</span></h3>'
        ]
        if row["error"] is None:
            parts.append(f"<p>{_text(row['result'])}</p>")
        else:
            parts.append(f'<p class="error">{_text(row["error"])}</p>')
        if row["reason"]:
            parts.append(f'<p class="quiet">The judge: {_text(row["reason"])}</p>')
        return "".join(parts)

    def article(self, index: int, flows: Sequence[str]) -> str:
        sides = "".join(
            f'<div class="answer {_colour(self._report, flow)}">{"".join(self._answers[flow, index])}</div>'
            for flow in flows
        )
        heading = f'<h3 class="quiet">item {index}</h3>'
        return f'<article>{heading}{self._items[index]}<div class="sides">{sides}</div></article>\n'


def _item(item: Any) -> str:
    columns = itertools.islice(item.items(), 12) if isinstance(item, dict) else [("value", item)]
    return f"<dl>{''.join(f'<dt>{_text(name)}<dd>{_text(value)}' for name, value in columns)}</dl>"
