"""Having the gepa package write new instructions for each step, from the model's own mistakes.

gepa is synchronous, checks its limit only between rounds, and resumes from a pickle. So it is given no way
to call a model. Whenever it asks for something new, it is stopped; espy gets the answer, within the budget,
and gepa starts again with all the answers so far. Its seed makes it ask the same things in the same order.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, cast

from attrs import evolve

from espy.evals.recipe import Recipe
from espy.evals.steps import StepName
from espy.evals.tuning.candidate import Candidate
from espy.evals.tuning.ranking import Ranking
from espy.evals.tuning.task import Sample
from espy.evals.tuning.trials import Attempt

MAX_ROUNDS = 30
MINIBATCH = 5
Texts = dict[str, str]
"""Each step's instructions, under the `repr` of its name."""


def is_available() -> bool:
    return find_spec("gepa") is not None


class _QuestionNeeded(BaseException):
    """Stops gepa, which would swallow an `Exception`, to get a model's answer."""

    def __init__(self, prompt: str) -> None:
        self.prompt = prompt


class _TrialNeeded(BaseException):
    def __init__(self, texts: Texts, samples: Sequence[Sample]) -> None:
        self.texts = texts
        self.samples = samples


def _key_of(texts: Texts, samples: Sequence[Sample]) -> tuple[Any, ...]:
    return *sorted(texts.items()), *(sample.place for sample in samples)


class _Adapter:
    """What gepa calls, answered from what is known so far.

    Args:
        steps: For each name that gepa knows, the step whose calls are its own.
    """

    propose_new_texts = None  # gepa then uses its own way of proposing.

    def __init__(self, steps: Mapping[str, StepName | None]) -> None:
        self._steps = steps
        self.trials: dict[tuple[Any, ...], list[Attempt]] = {}
        self.replies: list[str] = []
        self.asked = 0

    def evaluate(self, batch: list[Sample], candidate: Texts, capture_traces: bool = False) -> Any:
        from gepa.core.adapter import EvaluationBatch

        attempts = self.trials.get(_key_of(candidate, batch))
        if attempts is None:
            raise _TrialNeeded(dict(candidate), batch)
        answers = [each.answer for each in attempts]
        return EvaluationBatch(answers, [each.score for each in attempts], attempts)

    def make_reflective_dataset(self, candidate: object, batch: Any, names: list[str]) -> Mapping[str, Any]:
        return {
            name: [
                lesson for attempt in batch.trajectories for lesson in _lessons(attempt, self._steps[name])
            ]
            for name in names
        }

    def reflect(self, prompt: Any) -> str:
        if self.asked == len(self.replies):
            raise _QuestionNeeded(prompt)
        self.asked += 1
        return self.replies[self.asked - 1]

    def log(self, message: str) -> None:
        """Drop gepa's log, as the search shows its own progress."""


def _lessons(attempt: Attempt, step: StepName | None) -> list[dict[str, str]]:
    """The step's own calls, each with how the whole run did."""
    feedback = [f"Score: {attempt.score:g}.", attempt.reason or "", attempt.error or ""]
    if attempt.sample.answer is not None:
        feedback.append(f"The right answer: {attempt.sample.answer}")
    if step is not None:
        feedback.insert(
            0, f"This is one step of a longer task, whose final answer was {attempt.answer!r:.300}."
        )
    calls = [call for call in attempt.calls if call.step == step]
    return [
        {"Input": call.prompt, "Output": call.reply, "Feedback": " ".join(filter(None, feedback))}
        for call in calls
    ]


class Writer:
    """New instructions for the best candidate so far.

    Args:
        steps: Its recipe for each step.
        telling: Gives that candidate with other instructions for some steps.
        items: Those from whose mistakes it is to learn.
        is_whole: Whether all its calls are one step.
    """

    def __init__(
        self,
        ranking: Ranking,
        steps: Mapping[StepName, Recipe],
        telling: Callable[[dict[StepName, str]], Candidate],
        items: Sequence[Sample],
        *,
        is_whole: bool,
    ) -> None:
        self._ranking = ranking
        self._runner = ranking.runner
        self._telling = telling
        self._items = list(items)
        system = self._runner.agent.system
        # A recipe holds no code, so its instructions would lose a system prompt that is a function.
        open_steps = {
            name: recipe.instructions or str(system or "")
            for name, recipe in steps.items()
            if recipe.shortcut != "always" and (recipe.instructions or not callable(system))
        }
        self._names = {repr(name): name for name in open_steps}
        self._first = {repr(name): text for name, text in open_steps.items()}
        self._adapter = _Adapter({known: None if is_whole else name for known, name in self._names.items()})
        self._checking = list(ranking.task.trial[: ranking.sizes[min(1, len(ranking.sizes) - 1)]])

    async def propose(self, share: float) -> list[Candidate]:
        """The candidates that did better on gepa's own items; the best first."""
        ranking = self._ranking
        runner = self._runner
        if not (self._first and self._items) or share < (
            2 * MINIBATCH + 1 + len(self._checking)
        ) * ranking.share(ranking.best):
            return []
        runner.say("having gepa write instructions")
        end = runner.used + share
        found = []
        while runner.used < end:
            try:
                self._run_gepa()
                break
            except _QuestionNeeded as need:
                replies = self._adapter.replies
                runner.say(f"  writing draft {len(replies) + 1} [{runner.spending.status()}]")
                replies.append(await runner.ask(need.prompt, len(replies)))
            except _TrialNeeded as need:
                candidate = await self._try(need.texts, need.samples)
                found += [candidate] if need.samples == self._checking else []
        return sorted(found, key=lambda each: -statistics.fmean(ranking.scores(each, len(self._checking))))

    def _run_gepa(self) -> None:
        from gepa.api import optimize

        attempts = (each for some in self._ranking.attempts.values() for each in some)
        self._adapter.asked = 0
        optimize(
            self._first,
            self._items,
            self._checking,
            adapter=cast(Any, self._adapter),
            reflection_lm=self._adapter.reflect,
            reflection_minibatch_size=MINIBATCH,
            skip_perfect_score=all(0 <= each.score <= 1 for each in attempts),
            stop_callbacks=lambda state: state.i >= MAX_ROUNDS,
            logger=self._adapter,
        )

    async def _try(self, texts: Texts, samples: Sequence[Sample]) -> Candidate:
        new = {self._names[known]: text for known, text in texts.items() if text != self._first[known]}
        candidate = self._telling(new)
        if samples == self._checking:
            await self._ranking.extend(candidate, len(samples))
            attempts = self._ranking.attempts[candidate][: len(samples)]
        else:
            attempts = await self._runner.run(candidate.mapped(lambda each: _without(each, samples)), samples)
            score = statistics.fmean(each.score for each in attempts)
            self._runner.say(f"  {score:5.2f} on {len(samples):3} of gepa's items: {candidate}")
        self._adapter.trials[_key_of(texts, samples)] = attempts
        return candidate


def _without(recipe: Recipe, samples: Sequence[Sample]) -> Recipe:
    """An item that is among the examples would be given its own answer."""
    prompts = {sample.prompt for sample in samples}
    others = [example for example in recipe.examples if example[0] not in prompts]
    return evolve(recipe, examples=others, shortcut=recipe.shortcut if others else None)
