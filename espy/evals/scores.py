"""One flow's figures, and those of a pair of flows."""

from __future__ import annotations

import math
import statistics
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import attrs

from espy import Usage
from espy.evals import stats

MOST_UNSCORED = 0.1  # With a larger share of its items unscored, a pair gets no verdict.
_NOTHING = stats.Estimate(math.nan, math.nan, math.nan)


@attrs.frozen
class Score:
    """How one flow did.

    Attributes:
        score: The mean over the items that have a score, each counted once. It is NaN if none has.
        low, high: The 95% interval of `score`.
        items: How many items it ran.
        failed: How many runs of an item raised an error of the flow's own, and so took the lowest score.
        usage: What its runs used, over all repeats, with the replies that were reused.
        judge_usage: What the scorers and a simulated user used.
        seconds, slow_seconds: The median and the 95th percentile of an item's time.
        unscored: How many runs have no score, as after an outage.
        always: The share of items that were right in every repeat; `None` without repeats of such a score.
        replayed: How many tool calls and recorded values were replayed, and not run again.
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
    unscored: int
    always: float | None
    replayed: int


@attrs.frozen
class Comparison:
    """How one flow did against another, item by item.

    Attributes:
        difference: The score of `flow` less that of `against`, on the items that both have a score for.
        low, high: The 95% interval of `difference`, taken alone.
        p: The chance of so large a difference between equal flows, corrected for all the report's pairs.
        verdict: `"better"` or `"worse"` if `p` is under 0.05, unless over a tenth of `items` are `unscored`.
            Otherwise it is `"undecided"`.
        wins, losses: The items on which `flow` scored more, and less.
        items: How many items both ran.
        unscored: How many of those were left out, as one of the two has no score for them.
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
    items: int
    unscored: int


def has_too_few_scores(unscored: int, count: int) -> bool:
    return unscored > MOST_UNSCORED * count


class FlowScores:
    """What one flow's runs add up to, in a few bytes for each item.

    Attributes:
        by_item: Each item's mean score, or NaN.
        ran: For each item, whether the flow ran it. A baseline may lack some.
        cut_short: What the runs used that an outage ended early. `runs` does not count them.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.by_item = array("d")
        self.ran = bytearray()
        self.runs = 0
        self._failed = self._unscored = self._replayed = 0
        self._usage = self._judge_usage = self.cut_short = Usage()
        self._seconds = array("f")
        self._is_right_or_wrong = True
        self._repeated = self._always_right = 0

    def add(self, runs: Sequence[dict[str, Any]], scores: Sequence[float | None]) -> None:
        """Count the runs of one more item."""
        given = [score for score in scores if score is not None]
        self.by_item.append(math.fsum(given) / len(given) if given else math.nan)
        self.ran.append(bool(runs))
        self._unscored += len(scores) - len(given)
        self._is_right_or_wrong &= all(score in (0, 1) for score in given)
        if len(given) == len(runs) > 1:
            self._repeated += 1
            self._always_right += all(given)
        for run in runs:
            self._failed += "error" in run
            self._replayed += run.get("replayed", 0)
            self._usage += Usage.from_dict(run["usage"])
            if "outage" in run:
                self.cut_short += Usage.from_dict(run["usage"])
            else:
                self.runs += 1
            if "judge_usage" in run:
                self._judge_usage += Usage.from_dict(run["judge_usage"])
            if "result" in run and "seconds" in run:
                self._seconds.append(run["seconds"])

    @cached_property
    def score(self) -> Score:
        scores = array("d", (score for score in self.by_item if not math.isnan(score)))
        sample = sorted(self._seconds[:: 1 + len(self._seconds) // 20_000])
        return Score(
            self.name,
            *(stats.mean_of(scores) if scores else _NOTHING),
            items=sum(self.ran),
            failed=self._failed,
            usage=self._usage,
            judge_usage=self._judge_usage,
            seconds=round(statistics.median(sample), 4) if sample else None,
            slow_seconds=round(sample[int(0.95 * len(sample))], 4) if sample else None,
            unscored=self._unscored,
            always=self._always_right / self._repeated
            if self._repeated and self._is_right_or_wrong
            else None,
            replayed=self._replayed,
        )


class Pair(NamedTuple):
    """Two flows' scores on the items that both have one for, out of the `items` that both ran."""

    names: tuple[str, str]
    first: array[float]
    second: array[float]
    items: int

    @property
    def p(self) -> float:
        return stats.paired_p(self.first, self.second)

    def comparison(self, corrected_p: float) -> Comparison:
        gap = stats.difference_of(self.first, self.second) if self.first else _NOTHING
        unscored = self.items - len(self.first)
        is_decided = corrected_p < stats.ALPHA and not has_too_few_scores(unscored, self.items)
        verdict: Any = "undecided" if not is_decided else "better" if gap.value > 0 else "worse"
        wins = sum(one > other for one, other in zip(self.first, self.second, strict=True))
        losses = sum(one < other for one, other in zip(self.first, self.second, strict=True))
        return Comparison(*self.names, *gap, corrected_p, verdict, wins, losses, self.items, unscored)


def paired(one: FlowScores, other: FlowScores) -> Pair:
    first = array("d")
    second = array("d")
    for mine, theirs in zip(one.by_item, other.by_item, strict=True):
        if not (math.isnan(mine) or math.isnan(theirs)):
            first.append(mine)
            second.append(theirs)
    count = sum(mine & theirs for mine, theirs in zip(one.ran, other.ran, strict=True))
    return Pair((one.name, other.name), first, second, count)
