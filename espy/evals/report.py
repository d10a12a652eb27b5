"""What an evaluation found: each flow's score and cost, and which flows differ."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

import attrs

from espy import Usage
from espy.evals import stats
from espy.evals.results import FlowResults


@attrs.frozen
class Score:
    """How one flow did.

    Attributes:
        score: The mean over the items, each of which counts once however often it was repeated.
        low, high: The 95% interval of `score`.
        items: How many items there are.
        failed: How many runs of an item raised an error, and so scored 0.
        usage: What its stored results used, over all repeats.
        judge_usage: What a judge used to grade them.
        seconds, slow_seconds: The median and the 95th percentile of an item's time; `None` on Temporal.
    """

    name: str
    score: float
    low: float
    high: float
    items: int
    failed: int
    usage: Usage
    judge_usage: Usage
    seconds: float | None
    slow_seconds: float | None


@attrs.frozen
class Comparison:
    """How one flow did against another, item by item.

    Attributes:
        difference: The score of `flow` less that of `against`.
        low, high: The 95% interval of `difference`, taken alone.
        p: The chance of so large a difference between equal flows, corrected for all the report's pairs.
        verdict: `"better"` or `"worse"` if `p` is under 0.05, and otherwise `"undecided"`.
        wins, losses: The items on which `flow` scored more, and less.
    """

    flow: str
    against: str
    difference: float
    low: float
    high: float
    p: float
    verdict: Literal["better", "worse", "undecided"]
    wins: int
    losses: int


@attrs.frozen(eq=False)
class Scored:
    """A flow's results, with a score for each item of each repeat."""

    results: FlowResults
    runs: Sequence[array[float]]
    failed: int
    usage: Usage
    judge_usage: Usage

    @cached_property
    def by_item(self) -> array[float]:
        if len(self.runs) == 1:
            return self.runs[0]
        return array("d", (math.fsum(scores) / len(scores) for scores in zip(*self.runs, strict=True)))


class Report(Mapping[str, Score]):
    """Each flow's `Score`, by name. Printing it gives a table.

    Attributes:
        scorer: The scorer's name.
        repeats: How often each flow ran each item.
    """

    def __init__(
        self, scored: Mapping[str, Scored], reason: Callable[[Any, Any], str | None], scorer: str
    ) -> None:
        self._scored = dict(scored)
        self._reason = reason
        self.scorer = scorer
        self.repeats = len(next(iter(scored.values())).runs)
        self._scores = {name: self._summarise(name, each) for name, each in scored.items()}
        pairs = list(itertools.combinations(scored, 2))
        ps = [stats.paired_p(scored[one].by_item, scored[other].by_item) for one, other in pairs]
        self._ps = dict(zip(map(frozenset, pairs), stats.holm(ps), strict=True))

    def _summarise(self, name: str, scored: Scored) -> Score:
        mean = stats.mean_of(scored.by_item)
        latency = scored.results.latency(self.repeats)
        return Score(
            name, *mean, len(scored.by_item), scored.failed, scored.usage, scored.judge_usage, *latency
        )

    def __getitem__(self, name: str) -> Score:
        if name not in self._scores:
            raise KeyError(f"There is no flow {name!r}. The flows are {', '.join(map(repr, self))}.")
        return self._scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._scores)

    def __len__(self) -> int:
        return len(self._scores)

    def compare(self, flow: str, against: str) -> Comparison:
        """Whether `flow` is better than `against`, on the same items."""
        first = self.scores(flow)
        second = self.scores(against)
        gap = stats.difference_of(first, second)
        p = self._ps.get(frozenset((flow, against)), 1.0)
        verdict: Any = "undecided" if p >= stats.ALPHA else "better" if gap.value > 0 else "worse"
        wins = sum(one > other for one, other in zip(first, second, strict=True))
        losses = sum(one < other for one, other in zip(first, second, strict=True))
        return Comparison(flow, against, *gap, p, verdict, wins, losses)

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        """Each flow against each one that was named before it."""
        return tuple(self.compare(later, earlier) for earlier, later in itertools.combinations(self, 2))

    def scores(self, flow: str) -> Sequence[float]:
        """The flow's score on each item, averaged over the repeats."""
        return memoryview(self._scored[self[flow].name].by_item).toreadonly()

    def rows(self, flow: str | None = None) -> Iterator[dict[str, Any]]:
        """A plain dict for each run of an item, read from the stored results, as a data frame takes them.

        The keys are `flow`, `repeat`, `index`, `item`, `result`, `error`, `score`, a judge's `reason`, and
        those of `Usage.to_dict`.
        """
        for name in self if flow is None else [self[flow].name]:
            scored = self._scored[name]
            for repeat, scores in enumerate(scored.runs):
                for case in scored.results.cases(repeat):
                    result = case.row.get("result")
                    error = case.row.get("error")
                    yield {
                        "flow": name,
                        "repeat": repeat,
                        "index": case.place,
                        "item": case.item,
                        "result": result,
                        "error": error,
                        "score": scores[case.place],
                        "reason": None if error else self._reason(case.item, result),
                        **case.row["usage"],
                    }

    def __str__(self) -> str:
        """The flows and the comparisons, as two tables of text."""
        tables = Tables(self)
        return "\n\n".join(_aligned(table) for table in (tables.flows, tables.comparisons) if len(table) > 1)

    def __repr__(self) -> str:
        return f"<Report: {', '.join(f'{name} {each.score:.3g}' for name, each in self.items())}>"


class Tables:
    """A report in words, for the terminal and the page. Each table's first row is its header."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self.in_percent = all(0 <= score <= 1 for name in report for score in report.scores(name))
        costs = [each.usage.cost for each in report.values()]
        self.in_dollars = None not in costs and any(costs)

    def score(self, value: float) -> str:
        return f"{value:.1%}" if self.in_percent else f"{value:.4g}"

    def gap(self, value: float) -> str:
        return f"{100 * value:+.1f}" if self.in_percent else f"{value:+.4g}"

    def cost_of(self, flow: Score) -> float:
        """What one item costs: in dollars if every flow has a price, and otherwise in tokens."""
        total = flow.usage.cost if self.in_dollars else flow.usage.total_tokens
        return (total or 0) / (flow.items * self._report.repeats)

    @property
    def flows(self) -> list[list[str]]:
        judged = any(each.judge_usage.requests for each in self._report.values())
        header = ["flow", "score", "95% interval", "failed", "requests", "tokens", "cost", "s/item"]
        table = [header + ["judge"] * judged]
        for flow in self._report.values():
            row = [
                flow.name,
                self.score(flow.score),
                f"{self.score(flow.low)} to {self.score(flow.high)}",
                f"{flow.failed:,}",
                f"{flow.usage.requests:,}",
                f"{flow.usage.total_tokens:,}",
                dollars(flow.usage.cost),
                "-" if flow.seconds is None else f"{flow.seconds:.2f}",
            ]
            judge = flow.judge_usage
            table.append(
                row + [dollars(judge.cost) if judge.cost else f"{judge.total_tokens:,} tokens"] * judged
            )
        return table

    @property
    def comparisons(self) -> list[list[str]]:
        table = [["comparison", "verdict", "difference", "95% interval", "wins", "losses", "p"]]
        for each in self._report.comparisons:
            interval = f"{self.gap(each.low)} to {self.gap(each.high)}"
            p = "<0.001" if each.p < 0.001 else f"{each.p:.3f}"
            counts = [f"{each.wins:,}", f"{each.losses:,}"]
            table.append(
                [
                    f"{each.flow} vs {each.against}",
                    each.verdict,
                    self.gap(each.difference),
                    interval,
                    *counts,
                    p,
                ]
            )
        return table


def dollars(cost: float | None) -> str:
    """A cost with at least two digits that are not zero, or a dash if it is unknown."""
    if not cost:
        return "-" if cost is None else "$0"
    return f"${cost:,.{max(2, 1 - math.floor(math.log10(cost)))}f}"


def _aligned(table: list[list[str]]) -> str:
    table = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for name, *cells in table:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *padded]))
    return "\n".join(lines)


def twice(report: Report, name: str) -> Report:
    """A report of one flow, with the same results under `name` as well."""
    [scored] = _scored_in(report).values()
    return Report({**_scored_in(report), name: scored}, _reason_in(report), report.scorer)


_scored_in: Callable[[Report], dict[str, Scored]] = attrgetter("_scored")
_reason_in: Callable[[Report], Callable[[Any, Any], str | None]] = attrgetter("_reason")
