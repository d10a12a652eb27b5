"""A report as one HTML page, which needs no network."""

from __future__ import annotations

import heapq
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from espy.evals.answers import as_text
from espy.evals.labels import Labels
from espy.evals.plot import plot_of
from espy.evals.replay import Record
from espy.evals.report import Report, results_of, tables_of
from espy.evals.results import Results
from espy.evals.scorers import Exact, Scorer
from espy.observe import page as trace_page
from espy.storage import write_atomically

ASSETS = Path(__file__).parent / "assets"
MOST_ITEMS = 5000
ITEM_BYTES = 8_000_000  # What the items and their answers may take of the page.
STEP_BYTES = 8_000_000  # What the prompts, replies and tool calls behind those may take.
LONGEST_TEXT = 20_000
_SHOWN = ("flow", "repeat", "result", "error", "outage", "reasons", "seconds")


def write_page(
    report: Report,
    path: Path,
    scorers: Mapping[str, Scorer],
    *,
    by: Sequence[str] = (),
    note: str | None = None,
    search: dict[str, Any] | None = None,
) -> None:
    """Write the page, with `note` at its top, the scores by each of the columns `by`, and what `tune` did."""
    results = results_of(report)
    survey = _Survey(results, scorers)
    data = {
        "note": note,
        "search": search,
        "flows": list(report),
        "count": results.count,
        "total": results.total,
        "repeats": results.repeats,
        "source": results.source,
        "file": results.path.name,
        "scorers": [_figures(report.metric(name), survey, by) for name in report.scorers],
    }
    # As text, the items take a fraction of the memory.
    items = ",".join(text for _, text in sorted(_items(results, survey.worth_showing())))
    text = f'{json.dumps(data)[:-1]}, "items": [{items}]}}'
    styles = [trace_page.ASSETS / "messages.css", ASSETS / "report.css"]
    scripts = [trace_page.ASSETS / "dom.js", trace_page.ASSETS / "messages.js"]
    scripts += [ASSETS / "items.js", ASSETS / "figures.js"]
    write_atomically(path, trace_page.assemble(ASSETS / "report.html", styles, scripts, text))


def _figures(report: Report, survey: _Survey, by: Sequence[str]) -> dict[str, Any]:
    tables = tables_of(report)
    name = report.scorer
    more = survey.labels[name].tables() if name in survey.labels else {}
    more |= {f"By {column}": tables.slices(column, report.by(column)) for column in by}
    return {
        "name": name,
        "about": results_of(report).scorers[name],
        "headline": tables.headline(report.compare),
        "remarks": tables.remarks,
        "plot": plot_of(tables),
        "flows": tables.flows,
        "comparisons": tables.comparisons,
        "more": list(more.items()),
        "counts": [survey.counts[name, flow] for flow in report],
    }


def _outcome_of(results: Results, run: Record, scorer: str) -> str:
    """A score is "right" at 1, or if scores have no such top, at the highest that any run got."""
    score = results.score_of(run, scorer)
    if "error" in run or score is None:
        return "failed" if "error" in run else "unscored"
    return "right" if score >= (1 if results.is_fraction(scorer) else results.highest[scorer]) else "wrong"


class _Survey:
    """One pass over the results, which counts each outcome and finds the items to show.

    Attributes:
        counts: For each scorer and flow, how many items have a run with each outcome.
    """

    def __init__(self, results: Results, scorers: Mapping[str, Scorer]) -> None:
        flows = [*results.flows, *results.baselines]
        self._count = results.count
        self.counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.labels = {name: Labels(each, flows) for name, each in scorers.items() if isinstance(each, Exact)}
        # For each scorer, flow and outcome, a heap of the items with the lowest scores.
        self._worst: defaultdict[tuple[str, ...], list[tuple[float, int]]] = defaultdict(list)
        self._most = max(MOST_ITEMS // len(flows), 100)
        for record in results.read_all():
            for name in results.scorers:
                self._add(results, record, name)

    def _add(self, results: Results, record: Record, scorer: str) -> None:
        runs = record["runs"]
        scores = [results.score_of(run, scorer) for run in runs]
        if scorer in self.labels:
            self.labels[scorer].add(record["item"], runs, scores)
        found = {(run["flow"], _outcome_of(results, run, scorer)): n for n, run in enumerate(runs)}
        for (flow, outcome), n in found.items():
            self.counts[scorer, flow][outcome] += 1
            if outcome != "right":
                heap = self._worst[scorer, flow, outcome]
                add = heapq.heappush if len(heap) < self._most else heapq.heappushpop
                add(heap, (-(scores[n] or 0), -record["index"]))

    def worth_showing(self) -> list[int]:
        """Each flow's wrong, failed and unscored items in turn, and then the others."""
        lists = [[-place for _, place in sorted(heap, reverse=True)] for heap in self._worst.values()]
        in_turn = (place for places in itertools.zip_longest(*lists) for place in places if place is not None)
        return list(dict.fromkeys([*in_turn, *range(min(self._count, MOST_ITEMS))]))[:MOST_ITEMS]


def _items(results: Results, places: list[int]) -> Iterator[tuple[int, str]]:
    """The index and the JSON of each item that there is room for."""
    item_bytes = ITEM_BYTES
    step_bytes = STEP_BYTES
    for record in results.read_all(places):
        runs = [_run(results, run) for run in record["runs"]]
        item = {**record, "item": _shortened(record["item"]), "runs": runs}
        size = len(json.dumps(item))
        if size > item_bytes:
            continue
        item_bytes -= size
        for shown, run in zip(runs, record["runs"], strict=True):
            steps = _shortened({name: run.get(name, []) for name in ("steps", "messages")})
            size = len(json.dumps(steps))
            if size <= min(step_bytes, STEP_BYTES // 10):
                step_bytes -= size
                shown.update(steps)
        yield record["index"], json.dumps(item, separators=(",", ":"))


def _run(results: Results, run: Record) -> Record:
    shown = {name: _shortened(run[name]) for name in _SHOWN if name in run}
    if "result" in shown and not isinstance(shown["result"], str | dict | list):
        shown["result"] = as_text(shown["result"])
    marks = [[_outcome_of(results, run, name), results.score_of(run, name)] for name in results.scorers]
    return {**shown, "marks": marks}


def _shortened(value: Any) -> Any:
    """A long text loses its middle, since an answer is often at its end."""
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    if isinstance(value, int) and abs(value) > 2**53:  # JavaScript would round it.
        return str(value)
    if not isinstance(value, str) or len(value) <= LONGEST_TEXT or value.startswith("data:image/"):
        return value
    half = LONGEST_TEXT // 2
    return (
        f"{value[:half]}\n[{len(value) - 2 * half:,} characters are only in results.jsonl]\n{value[-half:]}"
    )
