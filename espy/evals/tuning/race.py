"""Racing candidates on more and more items, and dropping the weak ones early."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

import attrs

from espy import Usage
from espy.evals import stats
from espy.evals.recipe import Recipe
from espy.evals.tuning.lab import Attempt, Lab
from espy.evals.tuning.task import Task

FINAL_SHARE = 0.3  # What the final comparison is given of the budget, unless it needs less.
FINAL_LEAST = 10  # It gets more if that would pay for fewer items than this.
MARGIN = 1.25  # Held-out items may cost this much more than those seen so far.


@attrs.frozen
class Trial:
    """How a recipe did in the search: its mean `score` and its `usage` over so many `items`.

    The winner's score flatters it, as it was chosen for that score. The report has a fair one.
    """

    score: float
    items: int
    usage: Usage


class Race:
    """The candidates so far, each run on the first so many of the task's trial items.

    Attributes:
        rungs: The numbers of items after which candidates are dropped.
    """

    def __init__(self, task: Task, lab: Lab, first_rung: int) -> None:
        self.task = task
        self.lab = lab
        self.baseline = self.best = Recipe(prompt=task.prompt)
        self.attempts: dict[Recipe, list[Attempt]] = {}
        total = len(task.trial)
        doubled = (first_rung * 2**step for step in range(10))
        self.rungs = [*(size for size in doubled if 1.25 * size <= total), total]

    async def extend(self, recipe: Recipe, size: int) -> None:
        """Run the recipe up to the rung `size`, a rung at a time."""
        for rung in self.rungs:
            done = self.attempts.get(recipe, [])
            if len(done) < rung <= size:
                new = await self.lab.run(recipe, self.task.trial[len(done) : rung])
                self.attempts[recipe] = done + new
                failed = [each.error for each in new if each.error]
                note = f"; {len(failed)} failed, as with {failed[0]:.200}" if failed else ""
                score = statistics.fmean(self.scores(recipe))
                self.lab.say(f"  {score:5.2f} on {rung:3} items: {recipe} [{self.lab.purse.status()}]{note}")

    async def run(self, title: str, candidates: Iterable[Recipe], share: float) -> None:
        """Race the candidates against the best so far, for about this share of the budget.

        They come with the likeliest first, since the last ones are left out if the share is small.
        """
        end = self.lab.used + share
        new = [each for each in dict.fromkeys(candidates) if each != self.best]
        if not new:
            return
        self.lab.say(f"trying {title}")
        holder = self.best
        proven = len(self.attempts[holder])
        racing = [holder]
        for recipe in new:
            limit = math.inf if len(racing) == 1 else end
            if self._can_pay([recipe], self.rungs[0], limit):
                await self.extend(recipe, self.rungs[0])
                racing += [recipe] if self._can_pay([recipe], 0, math.inf) else []
        for size, following in zip(self.rungs, [*self.rungs[1:], None], strict=True):
            racing = self._survivors(racing, size)
            self.best = racing[0]
            # The holder has stood a longer trial, so a rival needs one as long, or more than a lucky lead.
            if size < proven and self._lead(racing[0], holder, size) < 2:
                racing = [holder, *(each for each in racing if each != holder)]
                self.best = holder if self._lead(self.best, holder, size) <= 1 else self.best
            self.lab.keep = self.reserve(self.best)
            if following is None or len(racing) == 1:
                break
            while len(racing) > 2 and not self._can_pay(racing, following, end):
                racing.pop()
            if not self._can_pay(racing, following, end):
                break
            for recipe in racing:
                await self.extend(recipe, following)

    def _survivors(self, racing: list[Recipe], size: int) -> list[Recipe]:
        """The better half on the first `size` items, the leader first, less those clearly beaten."""
        ranked = sorted(racing, key=lambda each: (-sum(self.scores(each, size)), self.cost(each, size)))
        # A recipe that costs twice as much as another has to lead it by more than luck would.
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

    def _lead(self, one: Recipe, other: Recipe, size: int) -> float:
        """How far `one` is ahead, in standard deviations of what equal recipes would give."""
        gaps = [a - b for a, b in zip(self.scores(one, size), self.scores(other, size), strict=True)]
        return sum(gaps) / (math.hypot(*gaps) or 1)

    def scores(self, recipe: Recipe, size: int | None = None) -> list[float]:
        return [attempt.score for attempt in self.attempts[recipe][:size]]

    def cost(self, recipe: Recipe, size: int | None = None) -> float:
        """What it costs an item: in dollars if every candidate has a price, and otherwise in tokens."""
        attempts = self.attempts[recipe][:size]
        costs = [each[0].usage.cost for each in self.attempts.values()]
        priced = None not in costs and any(costs)
        amounts = [(each.usage.cost or 0) if priced else each.usage.total_tokens for each in attempts]
        return statistics.fmean(amounts)

    def share(self, recipe: Recipe) -> float:
        """The share of the budget that it takes for an item. For a new recipe, this is a guess."""
        if recipe not in self.attempts:
            return self.share(self.best) * recipe.votes / self.best.votes
        attempts = self.attempts[recipe]
        total = sum((each.usage + each.grading for each in attempts), Usage())
        return self.lab.purse.share(total) / len(attempts)

    def reserve(self, recipe: Recipe) -> float:
        """The share of the budget that the final comparison needs, if this recipe wins."""
        pair = MARGIN * (self.share(self.baseline) + self.share(recipe))
        held = len(self.task.held_out)
        embedding = self.lab.purse.share(Usage(requests=2)) if self.lab.embedder else 0
        return min(pair * held, max(FINAL_SHARE, pair * min(FINAL_LEAST, held))) + embedding

    @property
    def left(self) -> float:
        """The share of the budget that the search may still use."""
        return max(1 - self.lab.used - self.reserve(self.best), 0)

    def _can_pay(self, recipes: Sequence[Recipe], size: int, end: float) -> bool:
        missing = (max(size - len(self.attempts.get(each, ())), 0) * self.share(each) for each in recipes)
        after = self.lab.used + sum(missing)
        return after <= min(end, 1 - max(map(self.reserve, [self.best, *recipes])))

    def trial(self, recipe: Recipe) -> Trial:
        attempts = self.attempts[recipe]
        usage = sum((each.usage for each in attempts), Usage())
        return Trial(stats.mean_of(self.scores(recipe)).value, len(attempts), usage)

    def frontier(self) -> list[Recipe]:
        """The recipes that no other beats on both score and cost, on the same items; the cheapest first."""
        kept = [each for each in self.attempts if each == self.best or not self._is_beaten(each)]
        return sorted(kept, key=self.cost)

    def _is_beaten(self, recipe: Recipe) -> bool:
        size = len(self.attempts[recipe])
        own = (sum(self.scores(recipe)), -self.cost(recipe))
        for other, attempts in self.attempts.items():
            if len(attempts) >= size:
                theirs = (sum(self.scores(other, size)), -self.cost(other, size))
                if theirs != own and theirs[0] >= own[0] and theirs[1] >= own[1]:
                    return True
        return False
