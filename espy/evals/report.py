"""What an evaluation found: each flow's score and cost, and which flows differ."""

from __future__ import annotations

import itertools
import math
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

from espy.evals import stats
from espy.evals.answers import as_text, plain_text
from espy.evals.baseline import SUFFIX, open_results
from espy.evals.results import Results
from espy.evals.scores import Comparison, FlowScores, Score, paired
from espy.evals.tables import Tables
from espy.evals.transcript import for_fine_tuning


def check_column(item: Any, column: str) -> None:
    """Raises `ValueError`, with the end of a sentence, if the item lacks it. An empty cell is a value."""
    if not (isinstance(item, Mapping) and column in item):
        others = f" Its columns are {', '.join(map(repr, item)):.200}." if isinstance(item, Mapping) else ""
        raise ValueError(f"has no column {column!r}.{others}")


class Report(Mapping[str, Score]):
    """Each flow's `Score`, by name. Printing it gives a table, and so does a notebook.

    Attributes:
        scorer: The name of the scorer that its figures are by.
        scorers: The names of all the scorers.
        repeats: How often each flow ran each item.
    """

    def __init__(
        self, results: Results, scorer: str | None = None, places: Sequence[int] | None = None
    ) -> None:
        self._results = results
        self._places = places
        self.scorers = tuple(results.scorers)
        self.scorer = scorer or self.scorers[0]
        self.repeats = results.repeats

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """The report of the last evaluation in `folder`. It runs no flow, and none of your scorers.

        Raises:
            StorageError: The folder holds no finished evaluation, or a damaged or newer one.
        """
        return cls(open_results(folder))

    @cached_property
    def _flows(self) -> dict[str, FlowScores]:
        results = self._results
        flows = {name: FlowScores(name) for name in [*results.flows, *results.baselines]}
        for record in results.read_all(self._places):
            for name, flow in flows.items():
                runs = [run for run in record["runs"] if run["flow"] == name]
                flow.add(runs, [results.score_of(run, self.scorer) for run in runs])
        return flows

    def __getitem__(self, name: str) -> Score:
        return self._flow(name).score

    def _flow(self, name: str) -> FlowScores:
        if name not in self._flows:
            raise KeyError(f"There is no flow {name!r}. The flows are {', '.join(map(repr, self))}.")
        return self._flows[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._results.flows, *self._results.baselines])

    def __len__(self) -> int:
        return len(self._results.flows) + len(self._results.baselines)

    def metric(self, scorer: str) -> Report:
        """The report by another of the scorers."""
        if scorer not in self.scorers:
            raise KeyError(f"There is no scorer {scorer!r}. They are {', '.join(map(repr, self.scorers))}.")
        return self if scorer == self.scorer else Report(self._results, scorer, self._places)

    def by(self, column: str) -> dict[Any, Report]:
        """A report for each value of one of the items' columns, under its commonest spelling.

        Values are one if `exact` would say so. A list or an object is given as its JSON.
        """
        groups: dict[str, array[int]] = {}
        spellings: dict[str, Counter[Any]] = {}
        for record in self._results.read_all(self._places):
            try:
                check_column(record["item"], column)
            except ValueError as error:
                raise KeyError(f"The item at {record['where']} {error}") from None
            value = record["item"][column]
            value = as_text(value).strip() if isinstance(value, str | list | dict) else value
            groups.setdefault(plain_text(value), array("q")).append(record["index"])
            spellings.setdefault(plain_text(value), Counter())[value] += 1
        return {
            spellings[name].most_common(1)[0][0]: Report(self._results, self.scorer, places)
            for name, places in groups.items()
        }

    @cached_property
    def _pairs(self) -> list[tuple[str, str]]:
        flows = self._results.flows
        baselines = self._results.baselines
        pairs = [(later, earlier) for earlier, later in itertools.combinations(flows, 2)]
        for flow in flows:
            pairs += [(flow, each) for each in ([flow + SUFFIX] if flow + SUFFIX in baselines else baselines)]
        return pairs

    @cached_property
    def _ps(self) -> dict[frozenset[str], float]:
        ps = [paired(self._flow(one), self._flow(other)).p for one, other in self._pairs]
        return dict(zip(map(frozenset, self._pairs), stats.holm(ps), strict=True))

    def compare(self, flow: str, against: str) -> Comparison:
        """Whether `flow` is better than `against`, on the items that both have a score for."""
        pair = paired(self._flow(flow), self._flow(against))
        corrected = self._ps.get(frozenset((flow, against)))
        if corrected is None:  # It is one more pair than those that the report corrects for.
            corrected = min(pair.p * (len(self._pairs) + 1), 1.0)
        return pair.comparison(corrected)

    @cached_property
    def comparisons(self) -> tuple[Comparison, ...]:
        """Each flow against each one that was named before it, and against its own baseline, or else all."""
        return tuple(self.compare(*pair) for pair in self._pairs)

    def scores(self, flow: str) -> Sequence[float]:
        """The flow's score on each item, averaged over the repeats. It is NaN for an item with none."""
        return memoryview(self._flow(flow).by_item).toreadonly()

    def rows(self, flow: str | None = None, *, messages: bool = False) -> Iterator[dict[str, Any]]:
        """A plain dict for each run of an item, read from the stored results, as a data frame takes them.

        The keys are `flow`, `repeat`, `index`, `where`, `item`, `result`, `error`, `score`, the scorer's
        `reason`, and those of `Usage.to_dict`. An unscored run has the score `None`.

        Args:
            messages: Add the run's conversation, as the `messages` and any `tools` that fine-tuning takes.
        """
        for name in self if flow is None else [self._flow(flow).name]:
            for record in self._results.read_all(self._places):
                for run in (run for run in record["runs"] if run["flow"] == name):
                    yield {
                        "flow": name,
                        "repeat": run["repeat"],
                        "index": record["index"],
                        "where": record["where"],
                        "item": record["item"],
                        "result": run.get("result"),
                        "error": run.get("error") or run.get("outage"),
                        "score": self._results.score_of(run, self.scorer),
                        "reason": run.get("reasons", {}).get(self.scorer),
                        **run["usage"],
                        **(for_fine_tuning(run) if messages else {}),
                    }

    def __str__(self) -> str:
        """For each scorer, the flows and the comparisons, as tables of text."""
        return "\n\n".join(tables_of(self.metric(name)).as_text() for name in self._shown())

    def _repr_html_(self) -> str:
        return "".join(tables_of(self.metric(name)).as_html() for name in self._shown())

    def _shown(self) -> Sequence[str]:
        return self.scorers if self.scorer == self.scorers[0] else [self.scorer]

    def __repr__(self) -> str:
        shown = (
            f"{name} {'-' if math.isnan(each.score) else f'{each.score:.3g}'}" for name, each in self.items()
        )
        return f"<Report: {', '.join(shown)}>"


results_of: Callable[[Report], Results] = attrgetter("_results")
_flows_of: Callable[[Report], dict[str, FlowScores]] = attrgetter("_flows")


def tables_of(report: Report) -> Tables:
    results = results_of(report)
    title = report.scorer if len(report.scorers) > 1 else None
    runs = {name: flow.runs for name, flow in _flows_of(report).items()}
    cut_short = {name: flow.cut_short for name, flow in _flows_of(report).items()}
    return Tables(
        dict(report), report.comparisons, runs, results.is_fraction(report.scorer), title, cut_short
    )
