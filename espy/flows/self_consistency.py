"""Asking several times and keeping the commonest answer."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic, Literal

import attrs
from typing_extensions import TypeVar

from espy import Agent, io_completion
from espy.flows._inputs import Action, RunsAction, with_args
from espy.flows._samples import Sample, budget_error, drop_cut_off, failures, judge, survivors, take, usable
from espy.flows.branches import is_survivable
from espy.flows.checks import as_number, is_count, is_function, result_of
from espy.flows.keys import Counts, Key, default_key, plain

T = TypeVar("T", default=str)


@attrs.frozen
class Vote(Generic[T]):
    """How a vote went.

    Attributes:
        answer: The first result that had the winning key; with `weight`, the heaviest such result.
        counts: The votes for each key, commonest first, and the earlier of two that tie. With `weight`,
            each is a sum of weights.
        samples: The results that were counted, in the order of their forks.
        errors: What the samples that failed raised.
        stopped: Why it ended before all its samples were in, if it did.
        abstained: The results that were not counted, because `key` gave `None` for them.
    """

    answer: T
    counts: Mapping[Any, float]
    samples: tuple[T, ...]
    errors: tuple[Exception, ...]
    stopped: Literal["confidence", "budget"] | None
    abstained: tuple[T, ...] = ()


def _is_chance(flow: object, field: object, value: Any) -> None:
    if value is not None and not isinstance(value, int | float):
        raise TypeError(f"confidence is a number such as 0.95, not {value!r:.80}.")
    if value is not None and not 0 < value < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, not {value}.")


@attrs.frozen
class SelfConsistency(RunsAction, Generic[T]):
    """An action, or an `around` listener, that samples on forks and adopts the commonest answer.

    A sample that fails with a `ProviderError` or `InvalidOutputError` is left out, with a warning. If the
    budget runs out, what there is gets counted. With nothing to count, the error is raised.

    Args:
        samples: The most samples to take.
        action: What each fork runs, with this action's `args`. If it takes none, they are the prompt.
            As a listener, the flow runs what it wraps.
        key: Makes equal what should count as one answer. By default, text is compared without its case or
            the space and punctuation around it, and a number by its value. If `key` gives `None`, the
            sample abstains, unless all do. Raising `InvalidOutputError` leaves the sample out.
        confidence: Sample in waves, and stop once the leader is this likely to stay ahead.
        weight: `weight(fork, result)` gives how many votes a sample counts for, from 0 up. It may ask the
            fork's model, and that exchange is not kept.
    """

    samples: int = attrs.field(validator=is_count)
    action: Callable[..., Awaitable[T]] = attrs.field(default=io_completion, validator=is_function)
    key: Callable[[T], Any] | None = attrs.field(default=None, kw_only=True, validator=is_function)
    confidence: float | None = attrs.field(default=None, kw_only=True, validator=_is_chance)
    weight: Callable[[Agent, T], Awaitable[float] | float] | None = attrs.field(
        default=None, kw_only=True, validator=is_function
    )

    async def __call__(self, agent: Agent, args: Any = ()) -> T:
        """Vote, and return the answer."""
        return (await self.vote(agent, args)).answer

    async def around(self, agent: Agent, action: Callable[[Agent], Awaitable[Any]]) -> Any:
        """Vote on the wrapped action, for `agent.around(trigger, SelfConsistency(...))`."""
        return (await self._vote(agent, action)).answer

    async def vote(self, agent: Agent, args: Any = ()) -> Vote[T]:
        """Vote, adopt the winner's buffer and return the whole count. This is an action too."""
        return await with_args(self, self._vote, agent, args)

    async def _vote(self, agent: Agent, action: Action) -> Vote[T]:
        samples: list[Sample] = []
        keys: dict[Sample, Key] = {}  # A sample that abstains has none.
        # A wave is counted only when all of it is in, so no outcome depends on which reply came first.
        while not budget_error(samples):
            size = self._next_wave(_sides(keys), self.samples - len(samples))
            if not size:
                break
            wave = await take(agent, action, size)
            samples += wave
            drop_cut_off(samples)
            keys |= await self._keys(wave)
            if self.weight is not None:
                await judge([sample for sample in wave if sample in keys], self._weight, "weight")

        answered = survivors(samples, "the vote's samples")
        sides = _sides(keys) or {Key(None): answered}
        winner = max(next(iter(sides.values())), key=_votes_of)
        counted = {sample: key for key, side in sides.items() for sample in side}
        vote = Vote(
            answer=winner.result,
            counts=Counts((key, _total(side)) for key, side in sides.items()),
            samples=tuple(sample.result for sample in answered if sample in counted),
            errors=tuple(failures(samples)),
            stopped="budget"
            if budget_error(samples)
            else "confidence"
            if len(samples) < self.samples
            else None,
            abstained=tuple(sample.result for sample in answered if sample not in counted),
        )
        await agent.note(
            "vote",
            answer=str(vote.answer),
            counts=[[str(key.value), _total(side)] for key, side in sides.items()],
            samples=len(vote.samples),
            errors=len(vote.errors),
            stopped=vote.stopped,
            ballots=[_ballot(sample, counted.get(sample)) for sample in samples],
            adopted=samples.index(winner),
        )
        agent.adopt(winner.fork)
        return vote

    async def _keys(self, samples: Sequence[Sample]) -> dict[Sample, Key]:
        if self.key is None:
            return {sample: default_key(plain(sample.result)) for sample in usable(samples)}
        keys = {}
        for sample in usable(samples):
            try:
                key = await result_of(self.key(sample.result))
            except Exception as error:
                if not is_survivable(error):
                    raise
                sample.error = error
            else:
                if key is not None:
                    keys[sample] = Key(key)
        return keys

    async def _weight(self, fork: Agent, result: T) -> float:
        assert self.weight is not None
        weight = await as_number(self.weight(fork, result), "weight", result)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight must be finite and at least 0, but for {result!r:.80} it is {weight}.")
        return weight

    def _next_wave(self, sides: Mapping[Key, list[Sample]], left: int) -> int:
        """The fewest further samples that could end the vote: none, if it is decided.

        Weights choose the leader, but the rule counts samples: one heavy sample is little evidence.
        """
        if self.confidence is None:
            return left
        first, *others = [len(side) for side in sides.values()] or [0]
        second = max(others, default=0)
        sizes = range(0 if sides else 1, left)
        return next((n for n in sizes if _chance_of_lead(first + n, second) >= self.confidence), left)


def _sides(keys: Mapping[Sample, Key]) -> dict[Key, list[Sample]]:
    """The samples for each key, most votes first. A tie goes to more samples, and then to the earliest."""
    sides: dict[Key, list[Sample]] = {}
    for sample, key in keys.items():
        if sample.error is None:
            sides.setdefault(key, []).append(sample)
    return dict(sorted(sides.items(), key=lambda pair: (-_total(pair[1]), -len(pair[1]))))


def _total(side: Sequence[Sample]) -> float:
    return sum(map(_votes_of, side))


def _votes_of(sample: Sample) -> float:
    return 1 if sample.verdict is None else float(sample.verdict)


def _ballot(sample: Sample, key: Key | None) -> dict[str, Any]:
    """How a sample voted, for the note."""
    if key is None:
        return sample.to_note(key=None, weight=None, abstained=sample.error is None)
    return sample.to_note(key=str(key.value), weight=_votes_of(sample), abstained=False)


def _chance_of_lead(first: int, second: int) -> float:
    """The Beta rule of Adaptive-Consistency (Aggarwal et al. 2023): P(Beta(first + 1, second + 1) > 1/2).

    For whole numbers that is a binomial tail, so it needs no integration.
    """
    n = first + second + 1
    return 1 - sum(math.comb(n, k) for k in range(second + 1)) / (1 << n)
