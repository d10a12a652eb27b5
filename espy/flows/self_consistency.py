"""Asking several times and keeping the commonest answer."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Generic, Literal, NamedTuple

import attrs
from typing_extensions import TypeVar

from espy import Agent, BudgetError, InvalidOutputError, PartialStream, Paused, Stream, io_completion
from espy.flows.branches import is_survivable, run_all, warn_of
from espy.flows.checks import is_count, is_function, takes_input
from espy.flows.keys import Counts, Key, plain

T = TypeVar("T", default=str)


@attrs.frozen
class Vote(Generic[T]):
    """How a vote went.

    Attributes:
        answer: The first result that had the commonest key.
        counts: The votes for each key, commonest first, and the earlier of two that tie.
        samples: The results that were counted, in the order of their forks.
        errors: What the samples that failed raised.
        stopped: Why it ended before all its samples were in, if it did.
    """

    answer: T
    counts: Mapping[Any, int]
    samples: tuple[T, ...]
    errors: tuple[Exception, ...]
    stopped: Literal["confidence", "budget"] | None


class _Ballot(NamedTuple):
    fork: Agent
    result: Any
    key: Key


def _is_chance(flow: object, field: object, value: Any) -> None:
    if value is not None and not isinstance(value, int | float):
        raise TypeError(f"confidence is a number such as 0.95, not {value!r:.80}.")
    if value is not None and not 0 < value < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, not {value}.")


@attrs.frozen
class SelfConsistency(Generic[T]):
    """An action, or an `around` listener, that samples on forks and adopts the commonest answer.

    A sample that fails with a `ProviderError` or `InvalidOutputError` is left out, with a warning. If the
    budget runs out, what there is gets counted. With nothing to count, the error is raised.

    Args:
        samples: The most samples to take.
        action: What each fork runs, with this action's `args`. As a listener it runs what it wraps.
        key: Makes equal what should count as one answer. By default, text is compared without its case or
            the space and punctuation around it. Raising `InvalidOutputError` leaves the sample out.
        confidence: Sample in waves, and stop once the leader is this likely to stay ahead.
    """

    samples: int = attrs.field(validator=is_count)
    action: Callable[..., Awaitable[T]] = attrs.field(default=io_completion, validator=is_function)  # type: ignore[assignment]
    key: Callable[[T], Any] | None = attrs.field(default=None, kw_only=True, validator=is_function)
    confidence: float | None = attrs.field(default=None, kw_only=True, validator=_is_chance)

    async def __call__(self, agent: Agent, args: Any = ()) -> T:
        """Vote, and return the answer."""
        return (await self.vote(agent, args)).answer

    async def around(self, agent: Agent, action: Callable[[Agent], Awaitable[Any]]) -> Any:
        """Vote on the wrapped action, for `agent.around(trigger, SelfConsistency(...))`."""
        return (await self._vote(agent, action)).answer

    async def vote(self, agent: Agent, args: Any = ()) -> Vote[T]:
        """Vote, adopt the winner's buffer and return the whole count. This is an action too."""
        if not takes_input(self.action) and args not in ((), None):
            raise TypeError(
                f"The vote's action takes no args, but got {args!r:.80}. "
                "Give a question as do_action(vote, prompt=...)."
            )
        return await self._vote(agent, lambda fork: fork.do_action(self.action, args))

    async def _vote(self, agent: Agent, action: Callable[[Agent], Awaitable[Any]]) -> Vote[T]:
        ballots: list[_Ballot] = []
        errors: list[Exception] = []
        tally: Counter[Key] = Counter()
        budget_error: Exception | None = None
        left = self.samples
        # A wave is counted only when all of it is in, so no outcome depends on which reply came first.
        while not budget_error and (size := self._next_wave(tally, left)):
            left -= size
            wave, failed, budget_error = await self._sample(agent, action, size)
            ballots += wave
            errors += failed
            tally.update(ballot.key for ballot in wave)
        if not ballots:
            raise budget_error or errors[0]

        ranked = tally.most_common()
        winner = next(ballot for ballot in ballots if ballot.key == ranked[0][0])
        results = tuple(ballot.result for ballot in ballots)
        stopped: Any = "budget" if budget_error else "confidence" if left else None
        await agent.note(
            "vote",
            answer=str(winner.result),
            counts=[[str(key.value), count] for key, count in ranked],
            samples=len(ballots),
            errors=len(errors),
            stopped=stopped,
        )
        warn_of(errors, "the vote's samples")
        agent.adopt(winner.fork)
        return Vote(winner.result, Counts(ranked), results, tuple(errors), stopped)

    async def _sample(
        self, agent: Agent, action: Callable[[Agent], Awaitable[Any]], size: int
    ) -> tuple[list[_Ballot], list[Exception], BudgetError | None]:
        """Run one wave of samples. Return its ballots, its failures and the `BudgetError`, if any."""
        forks = [agent.fork(speculative=True) for _ in range(size)]
        try:
            outcomes = await run_all([partial(action, fork) for fork in forks], keep=is_survivable)
        except Paused as pause:
            if pause.agent in forks:  # Whoever approves calls looks for them in `agent.pending`.
                agent.adopt(pause.agent)
                pause.agent = agent
            raise
        budget_error = next((error for _, error in outcomes if isinstance(error, BudgetError)), None)
        ballots = []
        errors = []
        for fork, (result, error) in zip(forks, outcomes, strict=True):
            if isinstance(result, Stream | PartialStream):
                raise TypeError("A vote cannot compare streams. Use io_completion or function_completion.")
            if isinstance(error, BudgetError) or (budget_error and error is None and _is_cut_off(fork)):
                continue
            if error is not None:
                errors.append(error)
                continue
            try:
                ballots.append(_Ballot(fork, result, Key((self.key or plain)(result))))
            except InvalidOutputError as rejection:
                errors.append(rejection)
        return ballots, errors, budget_error

    def _next_wave(self, tally: Counter[Key], left: int) -> int:
        """The fewest further samples that could end the vote: none, if it is decided."""
        if self.confidence is None:
            return left
        first, second, *_ = (*(count for _, count in tally.most_common(2)), 0, 0)
        sizes = range(0 if tally else 1, left)
        return next((n for n in sizes if _chance_of_lead(first + n, second) >= self.confidence), left)


def _chance_of_lead(first: int, second: int) -> float:
    """The Beta rule of Adaptive-Consistency (Aggarwal et al. 2023): P(Beta(first + 1, second + 1) > 1/2).

    For whole numbers that is a binomial tail, so it needs no integration.
    """
    n = first + second + 1
    return 1 - sum(math.comb(n, k) for k in range(second + 1)) / (1 << n)


def _is_cut_off(fork: Agent) -> bool:
    """Whether the reply was cut off, as happens when a budget has few tokens left for its last call."""
    return bool(fork.messages) and fork.messages[-1].finish_reason == "length"
