"""Ranking candidates on more and more items, and dropping the weak ones early: successive halving."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

import attrs

from espy import Usage
from espy.evals import stats
from espy.evals.tuning.candidate import Candidate
from espy.evals.tuning.task import Task
from espy.evals.tuning.trials import Attempt, TrialRunner

FINAL_SHARE = 0.3  # What the final comparison is given of the budget, unless it needs less.
FINAL_LEAST = 10  # It gets more if that would pay for fewer items than this.
MARGIN = 1.25  # Held-out items may cost this much more than those seen so far.


@attrs.frozen
class Trial:
    """How a candidate did in the search: its mean `score` and its `usage` over so many `items`.

    The winner's score flatters it, as it was chosen for that score. The report has a fair one.
    """

    score: float
    items: int
    usage: Usage


class Ranking:
    """The candidates so far, each run on the first so many of the task's trial items.

    Attributes:
        sizes: The numbers of items after which candidates are dropped.
    """

    def __init__(self, task: Task, runner: TrialRunner, baseline: Candidate, first_size: int) -> None:
        self.task = task
        self.runner = runner
        self.baseline = self.best = baseline
        self.attempts: dict[Candidate, list[Attempt]] = {}
        total = len(task.trial)
        doubled = (first_size * 2**step for step in range(10))
        self.sizes = [*(size for size in doubled if 1.25 * size <= total), total]

    async def extend(self, candidate: Candidate, size: int) -> None:
        """Run the candidate on `size` items, by way of each smaller size."""
        for count in self.sizes:
            done = self.attempts.get(candidate, [])
            if len(done) < count <= size:
                new = await self.runner.run(candidate, self.task.trial[len(done) : count])
                self.attempts[candidate] = done + new
                failed = [each.error for each in new if each.error]
                note = f"; {len(failed)} failed, as with {failed[0]:.200}" if failed else ""
                score = statistics.fmean(self.scores(candidate))
                self.runner.say(
                    f"  {score:5.2f} on {count:3} items: {candidate} [{self.runner.spending.status()}]{note}"
                )

    async def compare(self, title: str, candidates: Iterable[Candidate], share: float) -> None:
        """Compare the candidates with the best so far, for about this share of the budget.

        They come with the likeliest first, since the last ones are left out if the share is small.
        """
        end = self.runner.used + share
        new = [each for each in dict.fromkeys(candidates) if each != self.best]
        if not new:
            return
        self.runner.say(f"trying {title}")
        incumbent = self.best
        proven = len(self.attempts[incumbent])
        running = [incumbent]
        for candidate in new:
            # One rival is always tried, unless it is so dear that it would starve the later stages.
            is_modest = self.share(candidate) <= 5 * self.share(incumbent)
            limit = math.inf if len(running) == 1 and is_modest else end
            if self._can_pay([candidate], self.sizes[0], limit):
                await self.extend(candidate, self.sizes[0])
                running += [candidate] if self._can_pay([candidate], 0, math.inf) else []
        for size, following in zip(self.sizes, [*self.sizes[1:], None], strict=True):
            running = self._survivors(running, size)
            self.best = running[0]
            # The incumbent has stood a longer trial, so a rival needs one as long, or more than a lucky lead.
            if size < proven and self._lead(running[0], incumbent, size) < 2:
                running = [incumbent, *(each for each in running if each != incumbent)]
                self.best = incumbent if self._lead(self.best, incumbent, size) <= 1 else self.best
            self.runner.keep = self.reserve(self.best)
            if following is None or len(running) == 1:
                break
            while len(running) > 2 and not self._can_pay(running, following, end):
                running.pop()
            if not self._can_pay(running, following, end):
                break
            for candidate in running:
                await self.extend(candidate, following)

    def _survivors(self, running: list[Candidate], size: int) -> list[Candidate]:
        """The better half on the first `size` items, the leader first, less those clearly beaten."""
        ranked = sorted(running, key=lambda each: (-sum(self.scores(each, size)), self.cost(each, size)))
        # A candidate that costs twice as much as another has to lead it by more than luck would.
        for rival in ranked[1:]:
            if self.cost(ranked[0]) >= 2 * self.cost(rival) and self._lead(ranked[0], rival, size) <= 1:
                ranked.remove(rival)
                ranked.insert(0, rival)
                break
        leader, *rest = ranked
        # A tie at the cut is not broken, since it says nothing about which is better.
        cut = sum(self.scores(ranked[min(max(len(ranked) // 2, 2), len(ranked)) - 1], size))
        alive = [each for each in rest if sum(self.scores(each, size)) >= cut]
        return [leader, *(each for each in alive if self._lead(leader, each, size) < 2)]

    def _lead(self, one: Candidate, other: Candidate, size: int) -> float:
        """How far `one` is ahead, in standard deviations of what equal candidates would give."""
        gaps = [a - b for a, b in zip(self.scores(one, size), self.scores(other, size), strict=True)]
        return sum(gaps) / (math.hypot(*gaps) or 1)

    def scores(self, candidate: Candidate, size: int | None = None) -> list[float]:
        return [attempt.score for attempt in self.attempts[candidate][:size]]

    def cost(self, candidate: Candidate, size: int | None = None) -> float:
        """What it costs an item: in dollars if every candidate has a price, and otherwise in tokens."""
        attempts = self.attempts[candidate][:size]
        costs = [each[0].usage.cost for each in self.attempts.values()]
        priced = None not in costs and any(costs)
        amounts = [(each.usage.cost or 0) if priced else each.usage.total_tokens for each in attempts]
        return statistics.fmean(amounts)

    def share(self, candidate: Candidate) -> float:
        """The share of the budget that it takes for an item. For a new candidate, this is a guess."""
        if candidate not in self.attempts:
            return self._guess_share(candidate)
        attempts = self.attempts[candidate]
        total = sum((each.usage + each.grading for each in attempts), Usage())
        return self.runner.spending.share(total) / len(attempts)

    def _guess_share(self, candidate: Candidate) -> float:
        if any(recipe.shortcut == "always" for _, recipe in candidate.pairs):
            return 0.0
        votes = [
            max((recipe.votes for _, recipe in each.pairs), default=1) for each in (candidate, self.best)
        ]
        return (
            self.share(self.best)
            * votes[0]
            / votes[1]
            * self._dearness(candidate)
            / self._dearness(self.best)
        )

    def _dearness(self, candidate: Candidate) -> float:
        """Under a budget in dollars, what its models charge for a typical call, on average."""
        if "usd" not in self.runner.spending.limits:
            return 1.0
        models = {model.name: model for model in self.runner.models}
        names = [recipe.model for _, recipe in candidate.pairs] or [None]
        prices = [getattr(models.get(name or "", self.runner.agent.model), "price", None) for name in names]
        typical = Usage(requests=1, input_tokens=1000, output_tokens=200)
        return statistics.fmean((price and price.cost(typical)) or 1e-9 for price in prices)

    def reserve(self, candidate: Candidate) -> float:
        """The share of the budget that the final comparison needs, if this candidate wins."""
        pair = MARGIN * (self.share(self.baseline) + self.share(candidate))
        held = len(self.task.held_out)
        embedding = self.runner.spending.share(Usage(requests=2)) if self.runner.embedder else 0
        return min(pair * held, max(FINAL_SHARE, pair * min(FINAL_LEAST, held))) + embedding

    @property
    def left(self) -> float:
        """The share of the budget that the search may still use."""
        return max(1 - self.runner.used - self.reserve(self.best), 0)

    def _can_pay(self, candidates: Sequence[Candidate], size: int, end: float) -> bool:
        missing = (max(size - len(self.attempts.get(each, ())), 0) * self.share(each) for each in candidates)
        after = self.runner.used + sum(missing)
        return after <= min(end, 1 - max(map(self.reserve, [self.best, *candidates])))

    def trial(self, candidate: Candidate) -> Trial:
        attempts = self.attempts[candidate]
        usage = sum((each.usage for each in attempts), Usage())
        return Trial(stats.mean_of(self.scores(candidate)).value, len(attempts), usage)

    def frontier(self) -> list[Candidate]:
        """Those that no other beats on both score and cost, on the same items; the cheapest first."""
        kept = [each for each in self.attempts if each == self.best or not self._is_beaten(each)]
        return sorted(kept, key=self.cost)

    def _is_beaten(self, candidate: Candidate) -> bool:
        size = len(self.attempts[candidate])
        own = (sum(self.scores(candidate)), -self.cost(candidate))
        for other, attempts in self.attempts.items():
            if len(attempts) >= size:
                theirs = (sum(self.scores(other, size)), -self.cost(other, size))
                if theirs != own and theirs[0] >= own[0] and theirs[1] >= own[1]:
                    return True
        return False
