"""Having the gepa package write new instructions, from the model's own mistakes.

gepa is synchronous, checks its limit only between rounds, and resumes from a pickle. So it is given no way
to call a model. Whenever it asks for something new, it is stopped; espy gets the answer, within the budget,
and gepa starts again with all the answers so far. Its seed makes it ask the same things in the same order.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, cast

from attrs import evolve

from espy.evals.recipe import Recipe
from espy.evals.tuning.lab import Attempt
from espy.evals.tuning.race import Race
from espy.evals.tuning.task import Sample

MAX_ROUNDS = 30
MINIBATCH = 5


def is_available() -> bool:
    return find_spec("gepa") is not None


class _Needed(BaseException):
    """Stops gepa, which would swallow an `Exception`. It asks for a model's answer, or for a trial."""

    def __init__(self, text: str, samples: Sequence[Sample] | None = None) -> None:
        self.text = text
        self.samples = samples


class _Adapter:
    """What gepa calls, answered from what is known so far."""

    propose_new_texts = None  # gepa then uses its own way of proposing.

    def __init__(self) -> None:
        self.trials: dict[tuple[str, tuple[int, ...]], list[Attempt]] = {}
        self.replies: list[str] = []
        self.asked = 0

    def evaluate(self, batch: list[Sample], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        from gepa.core.adapter import EvaluationBatch

        text = candidate["instructions"]
        attempts = self.trials.get((text, tuple(sample.place for sample in batch)))
        if attempts is None:
            raise _Needed(text, batch)
        answers = [each.answer for each in attempts]
        return EvaluationBatch(answers, [each.score for each in attempts], attempts)

    def make_reflective_dataset(self, candidate: object, batch: Any, names: list[str]) -> Mapping[str, Any]:
        return {"instructions": [_lesson(attempt) for attempt in batch.trajectories]}

    def reflect(self, prompt: Any) -> str:
        if self.asked == len(self.replies):
            raise _Needed(prompt)
        self.asked += 1
        return self.replies[self.asked - 1]

    def log(self, message: str) -> None:
        """Drop gepa's log, as the search shows its own progress."""


def _lesson(attempt: Attempt) -> dict[str, str]:
    feedback = [f"Score: {attempt.score:g}.", attempt.reason or "", attempt.error or ""]
    if attempt.sample.answer is not None:
        feedback.append(f"The right answer: {attempt.sample.answer}")
    return {
        "Input": attempt.sample.prompt,
        "Output": attempt.answer or "",
        "Feedback": " ".join(filter(None, feedback)),
    }


async def propose(race: Race, share: float) -> list[Recipe]:
    """The best recipe with each new instruction that did better on gepa's own items; the best first."""
    from gepa.api import optimize

    lab = race.lab
    start = race.best
    first = start.instructions or str(lab.agent.system or "")
    checking = list(race.task.trial[: race.rungs[min(1, len(race.rungs) - 1)]])
    if share < (2 * MINIBATCH + 1 + len(checking)) * race.share(start):
        return []
    lab.say("having gepa write instructions")
    end = lab.used + share
    bounded = all(0 <= each.score <= 1 for attempts in race.attempts.values() for each in attempts)
    adapter = _Adapter()
    found: list[Recipe] = []
    while lab.used < end:
        adapter.asked = 0
        try:
            optimize(
                {"instructions": first},
                list(race.task.teaching),
                checking,
                adapter=cast(Any, adapter),
                reflection_lm=adapter.reflect,
                reflection_minibatch_size=MINIBATCH,
                skip_perfect_score=bounded,
                stop_callbacks=lambda state: state.i >= MAX_ROUNDS,
                logger=adapter,
            )
            break
        except _Needed as need:
            text = need.text
            samples = need.samples
        recipe = start if text == first else evolve(start, instructions=text)
        if samples is None:
            adapter.replies.append(await lab.ask(text, len(adapter.replies)))
            continue
        if samples == checking:
            await race.extend(recipe, len(checking))
            attempts = race.attempts[recipe][: len(checking)]
            found.append(recipe)
        else:
            # An item that is among the examples would be given its own answer.
            prompts = {sample.prompt for sample in samples}
            others = [example for example in recipe.examples if example[0] not in prompts]
            attempts = await lab.run(evolve(recipe, examples=others), samples)
        adapter.trials[text, tuple(sample.place for sample in samples)] = attempts
    return sorted(found, key=lambda recipe: -statistics.fmean(race.scores(recipe, len(checking))))
