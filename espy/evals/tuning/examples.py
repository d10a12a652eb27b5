"""Finding examples for each step: its own prompts and replies, in the runs that scored best."""

from __future__ import annotations

from typing import TypeAlias

from espy.evals.steps import StepName
from espy.evals.tuning.candidate import Candidate
from espy.evals.tuning.ranking import Ranking
from espy.evals.tuning.trials import Attempt

Examples: TypeAlias = dict[StepName | None, list[list[tuple[str, str]]]]
"""For each step, the pairs of each good run. Every step has the same runs, in the same order."""
_AT_ONCE = 4
_MOST_PAIRS = 2  # Of one step in one run.


class ExampleFinder:
    """Runs candidates on the teaching items. No item is run twice, so none is shown its own answer.

    Attributes:
        attempts: All its runs so far.
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._runner = ranking.runner
        self.attempts: list[Attempt] = []

    @property
    def good(self) -> list[Attempt]:
        """The runs that examples may have come from."""
        return self._good(self.attempts)

    async def find(self, teacher: Candidate, wanted: int, share: float) -> Examples:
        """Run `teacher` until `wanted` more runs are good, or this share of the budget is used.

        The newest runs come first, and the good runs of earlier teachers follow.
        """
        runner = self._runner
        runner.say(f"finding examples in the good runs of {teacher}")
        end = runner.used + share
        earlier = self.attempts
        new: list[Attempt] = []
        rest = self._ranking.task.teaching[len(earlier) :][: 10 * wanted]
        for start in range(0, len(rest), _AT_ONCE):
            good = self._good(new)
            is_hopeless = len(new) >= 10 * _AT_ONCE and not good
            if len(good) >= wanted or runner.used >= end or is_hopeless:
                break
            new += await runner.run(teacher, rest[start : start + _AT_ONCE])
            self.attempts = [*new, *earlier]
        runner.say(f"  {len(self._good(new))} of {len(new)} runs are good [{runner.spending.status()}]")
        good = self._good(self.attempts)
        steps = dict.fromkeys(call.step for attempt in good for call in attempt.calls)
        return {step: [_pairs_of(attempt, step) for attempt in good] for step in steps}

    def _good(self, attempts: list[Attempt]) -> list[Attempt]:
        """Those in the top fifth of the range of scores seen so far, the best first."""
        everything = (each for some in (*self._ranking.attempts.values(), self.attempts) for each in some)
        seen = [each.given for each in everything if each.given is not None] or [0]
        bar = max(seen) - (max(seen) - min(seen)) / 5
        good = [each for each in attempts if each.given is not None and each.score >= bar]
        return sorted(good, key=lambda each: -each.score) if any(seen) else []


def _pairs_of(attempt: Attempt, step: StepName | None) -> list[tuple[str, str]]:
    """Leave out samples that may have lost, and replies that would teach a model to skip its tools."""
    own = [call for call in attempt.calls if call.step == step]
    own = [call for call in own if call.is_kept] or own
    prompts = [call.prompt for call in own]
    calls = [call for call in own if prompts.count(call.prompt) == 1 and not call.tools]
    return [(call.prompt, call.reply) for call in calls if call.prompt.strip() and call.reply.strip()][
        -_MOST_PAIRS:
    ]
