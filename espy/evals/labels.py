"""For answers that are labels: each label's score, and which labels are taken for which."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

from espy.evals.answers import as_text, plain_text
from espy.evals.replay import Record
from espy.evals.scorers import CannotMatchError, Exact
from espy.evals.tables import Table

MAX_LABELS = 200
_CONFUSIONS = 15


class Labels:
    """Counts the items for one `exact` scorer, until its targets turn out to be too many to be labels."""

    def __init__(self, scorer: Exact, flows: list[str]) -> None:
        self._scorer = scorer
        self._flows = flows
        self._items: Counter[str] = Counter()
        self._spellings: dict[str, str] = {}
        self._scored: Counter[tuple[str, str]] = Counter()
        self._right: Counter[tuple[str, str]] = Counter()
        self._mistakes: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)

    def add(self, item: Any, runs: list[Record], scores: list[float | None]) -> None:
        if len(self._items) > MAX_LABELS:
            return
        target = self._scorer.target(item)
        label = plain_text(target)
        self._items[label] += 1
        self._spellings.setdefault(label, as_text(target).strip())
        for run, score in zip(runs, scores, strict=True):
            self._scored[label, run["flow"]] += score is not None
            self._right[label, run["flow"]] += score == 1
            if score == 0 and "result" in run:
                mistakes = self._mistakes[label, run["flow"]]
                with suppress(CannotMatchError):
                    answer = plain_text(self._scorer.answer(run["result"]))[:80]
                    if len(mistakes) < 2 * MAX_LABELS or answer in mistakes or answer in self._items:
                        mistakes[answer] += 1

    def tables(self) -> dict[str, Table]:
        """The tables under their titles, or none if the targets are not labels."""
        if not (len(self._items) >= 2 and 2 * len(self._items) <= self._items.total()):
            return {}
        if len(self._items) > MAX_LABELS:
            return {
                "Labels": [["label"], [f"There are over {MAX_LABELS}. Report.by gives each one's score."]]
            }
        scores = [["label", "items", *self._flows]]
        for label, count in self._items.most_common():
            scores.append(
                [self._spellings[label], f"{count:,}", *(self._share(label, f) for f in self._flows)]
            )
        pairs: Counter[tuple[str, str]] = Counter()
        for (label, _), mistakes in self._mistakes.items():
            pairs.update({(label, answer): times for answer, times in mistakes.items()})
        confusions = [["label", "answered", *self._flows]]
        for (label, answer), _ in pairs.most_common(_CONFUSIONS):
            times = [f"{self._mistakes[label, flow][answer]:,}" for flow in self._flows]
            confusions.append([self._spellings[label], self._spellings.get(answer, answer), *times])
        return {"Labels": scores, "The commonest confusions": confusions}

    def _share(self, label: str, flow: str) -> str:
        scored = self._scored[label, flow]
        return f"{self._right[label, flow] / scored:.1%}" if scored else "-"
