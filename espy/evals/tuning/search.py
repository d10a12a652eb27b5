"""The stages of a search, and the candidates that each one tries."""

from __future__ import annotations

import statistics
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from attrs import evolve

from espy import BudgetError
from espy.evals.recipe import Recipe
from espy.evals.scorers import ColumnScorer, Exact, Number
from espy.evals.steps import StepName
from espy.evals.tuning import instructions
from espy.evals.tuning.candidate import PROMPT, WHOLE, Candidate
from espy.evals.tuning.examples import ExampleFinder, Examples
from espy.evals.tuning.prompts import NEAREST, PromptRecipes
from espy.evals.tuning.ranking import Ranking

MIN_RUNS = 40  # The baseline and two candidates on five items each, and a final comparison on ten.
WINS_FOR_A_VERDICT = 6
_FEW = 4  # How many runs give one set of examples.
_PROBES = 2
_HOPELESS = 30  # With fewer runs, it may be bad luck that none has scored.


class Search:
    """Changes one kind of setting at a time. Each stage starts from the best candidate so far.

    A single prompt is a flow of one step, whose items also give it examples and labels.
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._task = ranking.task
        self._runner = ranking.runner
        self._prompts = PromptRecipes(ranking.task, ranking.runner) if ranking.baseline.flow is None else None
        self._finder = ExampleFinder(ranking)
        self.was_cut_short = False
        self._taught: Examples = {}
        self._free: list[Candidate] = []  # The best shortcut, if there are labels.

    async def run(self) -> None:
        """Search until every stage has had its turn, or only the final comparison's share is left.

        Raises:
            ValueError: There is nothing to learn from, or too little budget to learn with.
        """
        ranking = self._ranking
        runner = self._runner
        await self._try_baseline()
        # Each stage has a weight. What one does not use goes to those after it.
        first = (self._shapes, 4) if self._prompts else (self._examples_for_all_steps, 6)
        stages: list[tuple[Callable[[float], Awaitable[None]], float]] = [first, (self._other_examples, 3)]
        stages += [(self._models, 2)] if runner.models else []
        stages += [(self._instructions, 2)] if instructions.is_available() else []
        stages += [(self._params, 0.5), *([(self._votes, 1)] if self._prompts else [])]
        if not instructions.is_available():
            runner.say("no new instructions are written; install the 'tune' extra for that")
        try:
            if self._prompts and self._prompts.pool:
                await runner.embed("embeddings", [*self._task.teaching, *self._task.trial])
            if await self._is_settled_by_shortcut():
                return
            for place, (stage, weight) in enumerate(stages):
                if stage == self._models or not await self._is_unbeatable():
                    await stage(ranking.left * weight / sum(weight for _, weight in stages[place:]))
                self._stop_if_nothing_scores(may_write=(self._instructions, 2) in stages[place + 1 :])
        except BudgetError:
            self.was_cut_short = True
            runner.say("the budget has ended the search early")
        if self._free:
            with suppress(BudgetError):
                await self._shortcuts(ranking.left)

    async def _try_baseline(self) -> None:
        ranking = self._ranking
        runner = self._runner
        runner.say(f"trying {ranking.baseline}")
        probes = await runner.run(ranking.baseline, self._task.trial[:_PROBES])
        each = sum(runner.spending.share(probe.usage + probe.grading) for probe in probes) / len(probes)
        if self._prompts is None and each * MIN_RUNS > 1 + 1e-9:
            raise ValueError(
                f"{runner.spending.budget!r} is too small to learn anything: it pays for about "
                f"{1 / each:.0f} runs of this flow, and the shortest search takes {MIN_RUNS}. Give it ten "
                "times that."
            )
        await ranking.extend(ranking.baseline, ranking.sizes[0])
        attempts = ranking.attempts[ranking.baseline]
        if all(each.error and not each.calls for each in attempts) or (
            self._is_all_one_error() and not runner.models
        ):
            raise ValueError(
                f"It failed on each of the first {len(attempts)} items, as with {attempts[0].error}"
            )
        runner.keep = ranking.reserve(ranking.baseline)

    def _is_all_one_error(self) -> bool:
        """A bug fails each item alike. Bad replies fail them in many ways, and examples may help."""
        errors = {each.error for each in self._ranking.attempts[self._ranking.baseline]}
        return len(errors) == 1 and None not in errors

    def _stop_if_nothing_scores(self, *, may_write: bool) -> None:
        """A scorer of the user's may give reasons from which instructions can be written all the same."""
        attempts = [
            *self._finder.attempts,
            *(each for some in self._ranking.attempts.values() for each in some),
        ]
        if len(attempts) < _HOPELESS or any(each.given for each in attempts) or self._runner.lowest < 0:
            return
        has_advice = not isinstance(self._task.scorer, ColumnScorer) and any(each.reason for each in attempts)
        if not (may_write and has_advice):
            last = attempts[-1]
            raise ValueError(
                f"None of {len(attempts)} runs has scored anything but 0, so there is nothing to learn "
                "from. Check the scorer, or add a stronger model to models=. "
                f"On {last.sample.item.where}, it gave "
                f"{last.error or repr(last.answer):.200}. {last.reason or ''}".rstrip()
            )

    async def _is_unbeatable(self) -> bool:
        """Whether the best candidate has so few trial items wrong that no other could show itself better."""
        ranking = self._ranking
        if not all(each.score in (0, 1) for attempts in ranking.attempts.values() for each in attempts):
            return False
        for size in ranking.sizes:
            scores = ranking.scores(ranking.best)
            missing = size - len(scores)
            if missing > 0 and (0 in scores or missing * ranking.share(ranking.best) > ranking.left):
                return False
            await ranking.extend(ranking.best, size)
        return self._has_few_wrong(ranking.best)

    def _has_few_wrong(self, candidate: Candidate) -> bool:
        scores = self._ranking.scores(candidate)
        return len(scores) - scores.count(1) <= min(WINS_FOR_A_VERDICT - 1, len(scores) // 10)

    # Steps

    @property
    def is_whole(self) -> bool:
        """Whether all the calls are one step."""
        return not self._runner.met or self._ranking.best.is_whole

    def steps_of(self, candidate: Candidate) -> dict[StepName, Recipe]:
        """Each step that has run, with the candidate's recipe for it, or else the user's."""
        if self._prompts:
            return candidate.steps
        return {**({WHOLE: Recipe()} if self.is_whole else self._runner.met), **candidate.steps}

    def changed(self, candidate: Candidate, only: StepName | None = None, /, **settings: Any) -> Candidate:
        """The candidate with these settings for every step, or for one."""
        steps = self.steps_of(candidate)
        return self.having(
            candidate, {name: evolve(steps[name], **settings) for name in steps if only in (None, name)}
        )

    def having(self, candidate: Candidate, recipes: dict[StepName, Recipe]) -> Candidate:
        if self._prompts:
            return candidate.changed(recipes)
        whole = evolve(candidate, is_whole=self.is_whole).changed({**self.steps_of(candidate), **recipes})
        is_untouched = whole.steps == self.steps_of(self._ranking.baseline)
        return self._ranking.baseline if is_untouched else whole

    def _with_examples(self, candidate: Candidate, runs: slice, nearest: int | None = None) -> Candidate:
        """Each step has the examples of the same runs. One that made no call in them stays as it is."""
        recipes = {}
        for name, recipe in self.steps_of(candidate).items():
            examples = [
                pair
                for pairs in self._taught.get(None if self.is_whole else name, [])[runs]
                for pair in pairs
            ]
            if examples:
                recipes[name] = evolve(
                    recipe, examples=examples, nearest=nearest, embedder=None, shortcut=None
                )
        return self.having(candidate, recipes)

    def _cold(self, candidate: Candidate) -> Candidate:
        steps = self.steps_of(candidate)
        cold = {name: evolve(each, params={"temperature": 0, **each.params}) for name, each in steps.items()}
        return self.having(candidate, cold)

    # Stages

    async def _is_settled_by_shortcut(self) -> bool:
        """Answering from the nearest examples costs nothing, so it is tried first."""
        ranking = self._ranking
        shortcuts = [self._only(each) for each in self._prompts.shortcuts()] if self._prompts else []
        if not shortcuts:
            return False
        self._runner.say("trying the nearest examples' answers, with no chat model")
        is_judged = any(each.grading.requests for each in ranking.attempts[ranking.baseline])
        for shortcut in shortcuts:
            await ranking.extend(shortcut, ranking.sizes[0 if is_judged else -1])
        self._free = [max(shortcuts, key=lambda each: sum(ranking.scores(each)))]
        if self._has_few_wrong(self._free[0]):
            await ranking.compare("the better of those against the baseline", self._free, ranking.left / 2)
        return ranking.best in self._free

    async def _shortcuts(self, share: float) -> None:
        """They join in last. As the best so far, one would keep the other stages from improving the chat."""
        assert self._prompts is not None
        ranking = self._ranking
        candidates = list(self._free)
        if statistics.fmean(ranking.scores(self._free[0])) > 0.5:  # Otherwise their agreement means little.
            candidates.append(self._only(self._prompts.where_agreed(ranking.best.steps[PROMPT])))
        await ranking.compare("the nearest examples' answers", candidates, share)

    async def _shapes(self, share: float) -> None:
        assert self._prompts is not None
        shapes = map(self._only, self._prompts.shapes())
        await self._ranking.compare("instructions, labels and examples", shapes, share)

    def _only(self, recipe: Recipe) -> Candidate:
        return self._ranking.baseline.changed({PROMPT: recipe})

    async def _examples_for_all_steps(self, share: float) -> None:
        """One step's examples may gain nothing while another step fails, so all get theirs together."""
        ranking = self._ranking
        end = self._runner.used + share
        cold = self._cold(ranking.baseline)
        teachers = [self.changed(cold, model=model.name) for model in self._runner.models]
        await ranking.compare("each model on every step", teachers, share / 4)
        teacher = ranking.best if teachers and ranking.best != ranking.baseline else cold
        self._taught = await self._finder.find(teacher, 3 * _FEW, share / 3)
        if not self._taught:
            return
        students = [cold] if teacher == cold else [cold, teacher]
        sets = [(slice(_FEW), None), (slice(None), _FEW), (slice(_FEW, 2 * _FEW), None)]
        candidates = [self._with_examples(student, *chosen) for chosen in sets for student in students]
        await ranking.compare("examples for all the steps", [*candidates, cold], end - self._runner.used)

    async def _other_examples(self, share: float) -> None:
        ranking = self._ranking
        best = ranking.best
        end = self._runner.used + share
        candidates = []
        if self._prompts is None:
            # With examples the flow gets more right, and those runs make better examples.
            self._taught = await self._finder.find(best, 3 * _FEW, share / 3) or self._taught
            candidates += [
                self._with_examples(best, slice(None), _FEW),
                self._with_examples(best, slice(2 * _FEW)),
            ]
            given = self.steps_of(ranking.baseline)
            for name in best.steps if len(given) > 1 else ():
                own = given[name]
                candidates.append(
                    self.changed(best, name, examples=own.examples, nearest=own.nearest, shortcut=None)
                )
        else:
            recipe = best.steps[PROMPT]
            if not (self._task.labels or isinstance(self._task.scorer, Exact)) or not self._prompts.pool:
                bare = self.changed(best, examples=(), nearest=None, embedder=None)
                self._taught = await self._finder.find(bare, NEAREST, share / 3)
                candidates += [self._with_examples(best, slice(NEAREST))]
            candidates += map(self._only, self._prompts.variants_of(recipe))
        await ranking.compare("other examples", candidates, end - self._runner.used)

    async def _models(self, share: float) -> None:
        """Each step in turn gets the cheapest model that keeps the score, if need be with examples."""
        ranking = self._ranking
        end = self._runner.used + share
        steps = list(self.steps_of(ranking.best))
        for place, step in enumerate(steps):
            best = ranking.best
            taught = self.having(best, {step: self.steps_of(self._with_examples(best, slice(_FEW)))[step]})
            starts = [best] if self.steps_of(best)[step].examples else [best, taught]
            names = [
                self.steps_of(ranking.baseline)[step].model,
                *(model.name for model in self._runner.models),
            ]
            candidates = [self.changed(start, step, model=name) for name in names for start in starts]
            title = "other models" if len(steps) == 1 else f"other models for {step}"
            await ranking.compare(title, candidates, (end - self._runner.used) / (len(steps) - place))

    async def _instructions(self, share: float) -> None:
        end = self._runner.used + share
        best = self._ranking.best

        def telling(texts: dict[StepName, str]) -> Candidate:
            steps = self.steps_of(best)
            return self.having(best, {name: evolve(steps[name], instructions=texts[name]) for name in texts})

        # An item whose run gave an example would be shown its own answer.
        taken = {each.sample.place for each in self._finder.good}
        items = [sample for sample in self._task.teaching if sample.place not in taken]
        writer = instructions.Writer(
            self._ranking, self.steps_of(best), telling, items, is_whole=self.is_whole
        )
        candidates = await writer.propose(0.6 * share)
        await self._ranking.compare("the new instructions", candidates, end - self._runner.used)

    async def _params(self, share: float) -> None:
        best = self._ranking.best
        given = self.steps_of(self._ranking.baseline)
        warm = {name: evolve(recipe, params=given[name].params) for name, recipe in best.pairs}
        await self._ranking.compare("other params", [self._cold(best), self.having(best, warm)], share)

    async def _votes(self, share: float) -> None:
        best = self._ranking.best
        by = "number" if isinstance(self._task.scorer, Number) else "text"
        # At temperature 0, all the samples would be the same.
        candidates = [self.changed(best, votes=votes, vote_by=by, params={}) for votes in (3, 5)]
        await self._ranking.compare("votes", candidates, share)

    def finished(self, candidate: Candidate) -> Candidate:
        """The candidate to hand out."""
        return candidate.mapped(self._prompts.with_trial_items) if self._prompts else candidate
