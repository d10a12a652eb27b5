"""Sampling several times and keeping the result with the best score."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, Generic

import attrs
from typing_extensions import TypeVar

from espy import Agent, io_completion
from espy.flows._inputs import Action, RunsAction, with_args
from espy.flows._samples import Sample, budget_error, drop_cut_off, judge, survivors, take, usable
from espy.flows.checks import as_number, is_count, is_function, is_number

T = TypeVar("T", default=str)


@attrs.frozen
class BestOfN(RunsAction, Generic[T]):
    """An action, or an `around` listener, that samples on forks and adopts the one that scores highest.

    A tie goes to the earliest. Failures and budgets are handled as by `SelfConsistency`.

    Args:
        samples: The most samples to take.
        score: `score(fork, result)` gives a number; higher is better. It may ask the fork's model, and
            that exchange is not kept. Raising `InvalidOutputError` leaves the sample out.
        action: What each fork runs, with this action's `args`. If it takes none, they are the prompt.
            As a listener, the flow runs what it wraps.
        enough: Sample in waves of 1, 2, 4 and so on, and stop once a sample has this score or more.
    """

    samples: int = attrs.field(validator=is_count)
    score: Callable[[Agent, T], Awaitable[float] | float] = attrs.field(validator=is_function)
    action: Callable[..., Awaitable[T]] = attrs.field(default=io_completion, validator=is_function)
    enough: float | None = attrs.field(default=None, kw_only=True, validator=is_number)

    async def __call__(self, agent: Agent, args: Any = ()) -> T:
        """Sample, and return the best result."""
        return await with_args(self, self.around, agent, args)

    async def around(self, agent: Agent, action: Action) -> T:
        """Sample the wrapped action, for `agent.around(trigger, BestOfN(...))`."""
        samples: list[Sample] = []
        stopped = None
        # A wave is looked at only when all of it is in, so no outcome depends on which reply came first.
        while len(samples) < self.samples and not stopped:
            left = self.samples - len(samples)
            wave = await take(agent, action, left if self.enough is None else min(left, len(samples) + 1))
            samples += wave
            drop_cut_off(samples)
            await judge(wave, self._score, "score")
            if budget_error(wave):
                stopped = "budget"
            elif len(wave) < left and any(sample.verdict >= self.enough for sample in usable(wave)):
                stopped = "enough"

        best = max(survivors(samples, "BestOfN's samples"), key=lambda sample: sample.verdict)
        listing = [sample.to_note(score=_as_json(sample.verdict)) for sample in samples]
        await agent.note("best_of", samples=listing, adopted=samples.index(best), stopped=stopped)
        agent.adopt(best.fork)
        result: T = best.result
        return result

    async def _score(self, fork: Agent, result: T) -> float:
        return await as_number(self.score(fork, result), "score", result)


def _as_json(score: float | None) -> float | str | None:
    """JSON has no infinity, so such a score is given as the text "inf" or "-inf"."""
    return score if score is None or math.isfinite(score) else str(score)
