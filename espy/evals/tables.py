"""A report in words, for the terminal, a notebook and the page."""

from __future__ import annotations

import html
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from typing import Any, TypeAlias

import attrs

from espy import Usage
from espy.batch.progress import printable
from espy.evals.answers import as_text
from espy.evals.scores import Comparison, Score, has_too_few_scores

Table: TypeAlias = list[list[str]]
"""Its first row is its header."""
MOST_SLICES = 50


@attrs.frozen
class Tables:
    """The figures of one scorer.

    Attributes:
        runs: How many whole runs each flow has, and `cut_short` what its others used.
        title: The scorer's name, if there are several.
    """

    scores: Mapping[str, Score]
    pairs: Sequence[Comparison]
    runs: Mapping[str, int]
    in_percent: bool
    title: str | None
    cut_short: Mapping[str, Usage] = {}

    @property
    def in_dollars(self) -> bool:
        costs = [each.usage.cost for each in self.scores.values()]
        return None not in costs and any(costs)

    def score(self, value: float | None) -> str:
        if value is None or math.isnan(value):
            return "-"
        return f"{value:.1%}" if self.in_percent else f"{value:.4g}"

    def gap(self, value: float) -> str:
        if math.isnan(value):
            return "-"
        return f"{100 * value:+.1f}" if self.in_percent else f"{value:+.4g}"

    def cost_of(self, flow: Score) -> float:
        """What one item costs: in dollars if every flow has a price, and otherwise in tokens."""
        used = (flow.usage, self.cut_short.get(flow.name, Usage()))
        total, lost = ((each.cost or 0) if self.in_dollars else each.total_tokens for each in used)
        return max(total - lost, 0) / (self.runs[flow.name] or 1)

    @property
    def flows(self) -> Table:
        flows = self.scores.values()
        columns: dict[str, Callable[[Score], str]] = {
            "flow": lambda flow: flow.name,
            "score": lambda flow: self.score(flow.score),
            "95% interval": lambda flow: f"{self.score(flow.low)} to {self.score(flow.high)}",
            "always": lambda flow: self.score(flow.always),
            "failed": lambda flow: f"{flow.failed:,}",
            "unscored": lambda flow: f"{flow.unscored:,}",
            "requests": lambda flow: f"{flow.usage.requests:,}",
            "tokens": lambda flow: f"{flow.usage.total_tokens:,}",
            "cost": lambda flow: dollars(flow.usage.cost),
            "s/item": lambda flow: "-" if flow.seconds is None else f"{flow.seconds:.2f}",
            "judge": lambda flow: amount(flow.judge_usage),
        }
        shown = {
            "always": any(flow.always is not None for flow in flows),
            "unscored": any(flow.unscored for flow in flows),
            "judge": any(flow.judge_usage.requests for flow in flows),
        }
        kept = {name: cell for name, cell in columns.items() if shown.get(name, True)}
        header = [(self.title or name) if name == "score" else name for name in kept]
        return [header, *([cell(flow) for cell in kept.values()] for flow in flows)]

    @property
    def comparisons(self) -> Table:
        table = [["comparison", "verdict", "difference", "95% interval", "wins", "losses", "p"]]
        for each in self.pairs:
            interval = f"{self.gap(each.low)} to {self.gap(each.high)}"
            p = "<0.001" if each.p < 0.001 else f"{each.p:.3f}"
            counts = [f"{each.wins:,}", f"{each.losses:,}"]
            name = f"{each.flow} vs {each.against}"
            table.append([name, each.verdict, self.gap(each.difference), interval, *counts, p])
        return table

    @property
    def remarks(self) -> list[str]:
        """What a reader must know that no table says."""
        remarks = []
        for pair in self.pairs:
            if has_too_few_scores(pair.unscored, pair.items):
                remarks.append(
                    f"{pair.flow} vs {pair.against} has no verdict, as {pair.unscored:,} of {pair.items:,} "
                    "items are unscored. The page says why."
                )
        most = max(flow.items for flow in self.scores.values())
        for flow in self.scores.values():
            if flow.items < most:
                remarks.append(
                    f"{flow.name} has {flow.items:,} of the {most:,} items, and is compared on those."
                )
            if flow.replayed:
                remarks.append(
                    f"{flow.name} replayed {flow.replayed:,} of its tool calls and commands. --rerun runs "
                    "them again, and a tool that is marked repeatable always runs."
                )
        return remarks

    def headline(self, compare: Callable[[str, str], Comparison]) -> str:
        """One sentence that says which flow won, by how much and at what cost."""
        scored = [flow for flow in self.scores.values() if not math.isnan(flow.score)]
        if not scored:
            return "No item has a score, so no flow won."
        # Flows may have scores for different items, so they are ranked by their pairs first.
        pairs = {
            (one.name, other.name): compare(one.name, other.name) for one, other in permutations(scored, 2)
        }
        losses = Counter(one for (one, _), pair in pairs.items() if pair.difference < 0)
        best, *others = sorted(scored, key=lambda flow: (losses[flow.name], -flow.score, self.cost_of(flow)))
        unit = "for 1,000 items" if self.in_dollars else "tokens an item"
        if not others:
            return f"{best.name} scored {self.score(best.score)}, at {self._price(best)} {unit}."
        unbeaten = [flow for flow in others if pairs[best.name, flow.name].verdict != "better"]
        rival = (unbeaten or others)[0]
        pair = pairs[best.name, rival.name]
        lead = f"{self.gap(pair.difference).removeprefix('+')}{' points' * self.in_percent}"
        scores = f"{self.score(best.score)} against {self.score(rival.score)}"
        if pair.unscored or pair.items < max(best.items, rival.items):
            scores = f"on the {pair.items - pair.unscored:,} items that both have scores for"
        costs = f"{self._price(best)} against {self._price(rival)} {unit}"
        if not unbeaten:
            return f"{best.name} won, by {lead} over {rival.name} ({scores}), at {costs}."
        if has_too_few_scores(pair.unscored, pair.items):
            return f"No flow won: too many items are unscored to tell {best.name} from {rival.name}."
        if not pair.difference:
            return f"No flow won: {best.name} and {rival.name} tie ({scores}), at {costs}."
        leads = f"{best.name} leads {rival.name} by {lead} ({scores})"
        return f"No flow won: {leads}, at {costs}, but that could be luck."

    def _price(self, flow: Score) -> str:
        return dollars(1000 * self.cost_of(flow)) if self.in_dollars else f"{self.cost_of(flow):,.0f}"

    def slices(self, column: str, reports: Mapping[Any, Mapping[str, Score]]) -> Table:
        """Each flow's score for each value of a column. Its last row says so if some are left out."""
        table = [[column, "items", *self.scores]]
        for value, report in list(reports.items())[:MOST_SLICES]:
            count = max(flow.items for flow in report.values())
            table.append(
                [as_text(value), f"{count:,}", *(self.score(flow.score) for flow in report.values())]
            )
        if len(reports) > MOST_SLICES:
            table.append(
                [f"and {len(reports) - MOST_SLICES:,} more in Report.by", *[""] * (len(self.scores) + 1)]
            )
        return table

    def as_text(self) -> str:
        tables = [aligned(table) for table in (self.flows, self.comparisons) if len(table) > 1]
        remarks = ["\n".join(map(printable, self.remarks))] if self.remarks else []
        return "\n\n".join(tables + remarks)

    def as_html(self) -> str:
        tables = [as_html(table) for table in (self.flows, self.comparisons) if len(table) > 1]
        return "".join(tables + [f"<p>{html.escape(remark)}</p>" for remark in self.remarks])


def dollars(cost: float | None) -> str:
    """A cost with at least two digits that are not zero, or a dash if it is unknown."""
    if not cost:
        return "-" if cost is None else "$0"
    return f"${cost:,.{max(2, 1 - math.floor(math.log10(cost)))}f}"


def amount(usage: Usage, times: float = 1) -> str:
    """So many times the usage, in dollars if it has a cost, and otherwise in tokens."""
    return dollars(times * usage.cost) if usage.cost else f"{times * usage.total_tokens:,.0f} tokens"


def aligned(table: Table) -> str:
    table = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for name, *cells in table:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *padded]))
    return "\n".join(lines)


def as_html(table: Table) -> str:
    header, *rows = table
    lines = ["".join(f"<th>{html.escape(cell)}</th>" for cell in header)]
    lines += ["".join(f"<td>{html.escape(cell)}</td>" for cell in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    # The class keeps a notebook from reading what stands between two dollar signs as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'
