"""The stages of a search, and the candidates that each one tries."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from attrs import evolve

from espy import BudgetError
from espy.evals.recipe import Recipe
from espy.evals.scorers import Exact, Number
from espy.evals.tuning import instructions
from espy.evals.tuning.race import Race
from espy.evals.tuning.task import Sample

WINS_FOR_A_VERDICT = 6
NEAREST = 4
OWN_EXAMPLES = 4
DIRECT = "Reply with only the answer, and no other words."
STEPS = 'Work it out step by step, briefly. End with "Answer:" and the answer.'
CLASSIFY = "Reply with only the label that fits the user's message. The labels are: {}"


class Search:
    """Changes one kind of setting at a time. Each stage starts from the best recipe so far."""

    def __init__(self, race: Race) -> None:
        self._race = race
        self._task = race.task
        self._lab = race.lab
        self._pool = _pairs(race.task.teaching)
        # A recipe holds no code, so its instructions would lose a system prompt that is a function.
        self._may_instruct = not callable(race.lab.agent.system)

    async def run(self) -> None:
        """Search until every stage has had its turn, or only the final comparison's share is left."""
        race = self._race
        lab = self._lab
        lab.say("trying the plain agent")
        await race.extend(race.baseline, race.rungs[0])
        lab.keep = race.reserve(race.baseline)
        # Each stage has a weight. What one does not use goes to those after it.
        stages = [
            (self._shapes, 4),
            (self._examples, 3),
            *([(self._models, 2)] if lab.models else []),
            *([(self._instructions, 2)] if self._may_instruct and instructions.is_available() else []),
            (self._params, 0.5),
            (self._votes, 1),
        ]
        if not instructions.is_available():
            lab.say(
                "only ready-made instructions are tried; install the 'tune' extra to have new ones written"
            )
        with suppress(BudgetError):
            if self._pool:
                await lab.embed("embeddings", [*self._task.teaching, *self._task.trial])
            for place, (stage, weight) in enumerate(stages):
                if stage == self._models or not await self._is_unbeatable():
                    await stage(race.left * weight / sum(weight for _, weight in stages[place:]))

    async def _is_unbeatable(self) -> bool:
        """Whether the best recipe has so few trial items wrong that no other could show itself better."""
        race = self._race
        if not all(each.score in (0, 1) for attempts in race.attempts.values() for each in attempts):
            return False
        few = min(WINS_FOR_A_VERDICT - 1, len(self._task.trial) // 10)
        for rung in race.rungs:
            scores = race.scores(race.best)
            missing = rung - len(scores)
            if missing > 0 and (0 in scores or missing * race.share(race.best) > race.left):
                return False
            await race.extend(race.best, rung)
        return race.scores(race.best).count(0) <= few

    async def _shapes(self, share: float) -> None:
        plain = evolve(self._race.baseline, params={"temperature": 0})
        typed = evolve(plain, labels=self._task.labels)
        told = [self._telling(plain, text) for text in self._ready_made()]
        if self._pool:
            shapes = [self._nearest(typed, NEAREST), typed, self._fixed(typed), *told]
            shapes.append(self._nearest(plain, NEAREST))
        else:
            shapes = [*told, plain]
        if not self._task.labels:  # Bare answers teach a model not to reason, so instructions go first.
            shapes = [*told, *shapes]
        others = [evolve(shapes[0], model=model.name) for model in self._lab.models]
        await self._race.run("instructions, labels and examples", [shapes[0], *others, *shapes[1:]], share)

    async def _examples(self, share: float) -> None:
        race = self._race
        best = race.best
        end = self._lab.used + share
        candidates = []
        if not (self._task.labels or isinstance(self._task.scorer, Exact)) or not self._pool:
            own = await self._own_answers(share / 3)
            candidates += [evolve(best, examples=own, nearest=None, embedder=None)] if own else []
        if best.nearest:
            candidates += [evolve(best, nearest=2 * best.nearest), evolve(best, nearest=best.nearest // 2)]
            candidates += [evolve(best, embedder=None)]
        elif self._pool:
            candidates += [self._nearest(best, NEAREST), self._fixed(best)]
        candidates += [self._telling(best, text) for text in self._ready_made()[:1] if not best.instructions]
        await race.run("other examples", candidates, end - self._lab.used)

    async def _own_answers(self, share: float) -> list[tuple[str, str]]:
        """Teaching items that the best recipe answers rightly without examples, with its own answers."""
        recipe = evolve(self._race.best, examples=(), nearest=None, embedder=None)
        end = self._lab.used + share
        top = max(each.score for attempts in self._race.attempts.values() for each in attempts)
        found: list[tuple[str, str]] = []
        for start in range(0, min(len(self._task.teaching), 10 * OWN_EXAMPLES), OWN_EXAMPLES):
            if len(found) >= OWN_EXAMPLES or self._lab.used >= end:
                break
            for each in await self._lab.run(recipe, self._task.teaching[start : start + OWN_EXAMPLES]):
                if each.score >= top and each.score != 0 and each.answer and each.answer.strip():
                    found.append((each.sample.prompt, each.answer))
        return found[:OWN_EXAMPLES]

    async def _models(self, share: float) -> None:
        candidates = [evolve(self._race.best, model=model.name) for model in self._lab.models]
        await self._race.run("other models", candidates, share)

    async def _instructions(self, share: float) -> None:
        end = self._lab.used + share
        candidates = await instructions.propose(self._race, 0.6 * share)
        await self._race.run("the new instructions", candidates, end - self._lab.used)

    async def _params(self, share: float) -> None:
        best = self._race.best
        candidates = [evolve(best, params=params) for params in ({"temperature": 0}, {})]
        await self._race.run("other params", candidates, share)

    async def _votes(self, share: float) -> None:
        by: Any = "number" if isinstance(self._task.scorer, Number) else "text"
        # At temperature 0, all the samples would be the same.
        candidates = [evolve(self._race.best, votes=votes, vote_by=by, params={}) for votes in (3, 5)]
        await self._race.run("votes", candidates, share)

    def _ready_made(self) -> list[str]:
        if not self._may_instruct:
            return []
        if self._task.labels:
            return [CLASSIFY.format(", ".join(self._task.labels))]
        return [DIRECT] if isinstance(self._task.scorer, Exact) else [STEPS, DIRECT]

    def _telling(self, recipe: Recipe, text: str) -> Recipe:
        """The recipe with `text` after the agent's own system prompt."""
        system = self._lab.agent.system
        return evolve(recipe, instructions=f"{system}\n\n{text}" if system else text)

    def _nearest(self, recipe: Recipe, count: int) -> Recipe:
        embedder = self._lab.embedder
        return evolve(
            recipe, examples=self._pool, nearest=count, embedder=embedder.name if embedder else None
        )

    def _fixed(self, recipe: Recipe) -> Recipe:
        """The recipe with a few examples for every prompt: if there are labels, one of each, up to 16."""
        count = min(max(len(self._task.labels), 2 * NEAREST), 16) if self._task.labels else NEAREST
        return evolve(recipe, examples=list(_varied(self._pool))[:count], nearest=None, embedder=None)

    def finished(self, recipe: Recipe) -> Recipe:
        """The recipe to hand out. If it picks the nearest examples, the trial items now join them."""
        if not recipe.nearest:
            return recipe
        return evolve(recipe, examples=[*self._pool, *_pairs(self._task.trial)])


def _pairs(samples: Iterable[Sample]) -> list[tuple[str, str]]:
    return [(sample.prompt, sample.answer) for sample in samples if sample.answer is not None]


def _varied(examples: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """The examples, with each answer once before any comes twice."""
    seen: Counter[str] = Counter()
    ranked = []
    for example in examples:
        seen[example[1]] += 1
        ranked.append((seen[example[1]], example))
    return (example for _, example in sorted(ranked, key=lambda pair: pair[0]))
