"""Scoring a run with any scorers. Their model calls are budgeted and recorded, as a flow's are."""

from __future__ import annotations

import copy
import inspect
import math
import numbers
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from espy import Agent, Budget, EspyError, InvalidOutputError, ProviderError, Usage
from espy._engine import wrappers
from espy._replay import cache
from espy.batch.item import Runner
from espy.batch.recording import Recording
from espy.batch.rows import describe
from espy.batch.runner import MAX_DOUBTS
from espy.evals.clock import Clock
from espy.evals.items import Item
from espy.evals.replay import Record, Replay, Scope, is_not_the_flows_fault
from espy.evals.replies import Replies
from espy.evals.running import UnsavedJournal
from espy.evals.scorers import CannotMatchError, ColumnScorer, Judge, Mark, Scorer, scorer_name
from espy.evals.transcript import Run

_ADVICE = 'Give exact("COLUMN"), number("COLUMN"), judge("RUBRIC") or a function of (item, result).'


class ScorerError(EspyError):
    """A scorer raised, or gave what is not a score. Every reply is still stored.

    Attributes:
        index: The item's place in the input, from 0.
    """

    def __init__(self, *args: object, index: int | None = None) -> None:
        super().__init__(*args)
        self.index = index


def named_scorers(given: Scorer | Mapping[str, Scorer]) -> dict[str, Scorer]:
    """Each scorer under its name. Raises `TypeError` if one is no scorer."""
    scorers = dict(given) if isinstance(given, Mapping) else {scorer_name(given): given}
    if not (scorers and all(isinstance(name, str) and name for name in scorers)):
        raise TypeError(
            f'Several scorers go under their names, as in {{"right": exact("answer")}}. {_ADVICE}'
        )
    for scorer in scorers.values():
        _caller_of(scorer)
    return scorers


def _caller_of(scorer: Scorer) -> Callable[[Any, Any, Run], Any]:
    """The scorer, as a function that always takes the run."""
    if isinstance(scorer, Judge):
        return lambda item, result, _: scorer.mark(item, result)
    if not callable(scorer):
        raise TypeError(f"{scorer!r:.60} is not a scorer. {_ADVICE}")
    signature = inspect.signature(scorer)

    def takes(*args: Any, **named: Any) -> bool:
        try:
            signature.bind(*args, **named)
        except TypeError:
            return False
        return True

    if "run" in signature.parameters and takes(None, None, run=None):
        return lambda item, result, run: scorer(item, result, run=run)
    if takes(None, None):  # A third parameter with a default and another name is the scorer's own setting.
        return lambda item, result, _: scorer(item, result)
    if takes(None, None, None):
        return scorer
    raise TypeError(f"The scorer does not take an item and a result. {_ADVICE}")


class Doubts:
    """Notices a fault that may be one item's, or every item's. It is raised once no item has escaped it."""

    def __init__(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._first: dict[Any, Exception] = {}
        self._cleared: set[Any] = set()

    def note(self, subject: Any, error: Exception | None) -> None:
        if error is None:
            self._cleared.add(subject)
        elif subject not in self._cleared:
            self._counts[subject] += 1
            self._first.setdefault(subject, error)
            if self._counts[subject] >= MAX_DOUBTS:
                raise self._first[subject]

    def settle(self) -> None:
        """Call this when there are no more items."""
        for subject, error in self._first.items():
            if subject not in self._cleared:
                raise error


class Grader:
    """Adds `scores`, `reasons` and `judge_usage` to the records of runs."""

    def __init__(self, scorers: Mapping[str, Scorer], agent: Agent, replies: Replies, doubts: Doubts) -> None:
        self._scorers = scorers
        self._callers = {name: _caller_of(scorer) for name, scorer in scorers.items()}
        self._agent = agent
        self._replies = replies
        self._doubts = doubts
        self._runners: dict[str, Runner] = {}

    async def grade(self, item: Item, record: Record, budget: Budget | None, account: str) -> None:
        """A run with no result gets no scores.

        Raises:
            ScorerError: A scorer has a bug, or can never match.
        """
        if "result" not in record:
            return
        marks = {name: await self._mark(name, item, record, budget, account) for name in self._scorers}
        record["scores"] = {name: mark.score for name, mark in marks.items()}
        reasons = {name: mark.reason for name, mark in marks.items() if mark.reason}
        if reasons:
            record["reasons"] = reasons

    async def _mark(self, name: str, item: Item, record: Record, budget: Budget | None, account: str) -> Mark:
        scorer = self._scorers[name]
        subject = (name, record["flow"])
        try:
            if isinstance(scorer, ColumnScorer):  # It calls no model, and changes nothing.
                given = scorer.mark(item.value, record["result"])
            else:
                given = await self._run(name, item, record, budget, account)
        except CannotMatchError as error:
            # A model may write nonsense for any number of items, so text is never doubted.
            if isinstance(record["result"], dict | list):
                self._doubts.note(subject, _failure(name, item, record, error))
            return Mark(0.0, str(error))
        self._doubts.note(subject, None)
        try:
            return _as_mark(given)
        except (TypeError, ValueError) as error:
            raise _failure(name, item, record, error) from None

    async def _run(self, name: str, item: Item, record: Record, budget: Budget | None, account: str) -> Any:
        """What the scorer gives, or no score if a model could not give it one."""
        reruns = await self._replies.times(record["flow"])
        era = [record["flow"], reruns] if reruns else None
        owner = ["scorer", name, era, record["result"]]
        retries = await self._replies.times(owner, item.id)
        replay = Replay(self._replies, item, Scope(["scorer", era, retries], era, owner, account), Clock())
        given: list[Any] = []

        async def score(_: Agent, value: Any) -> None:
            scoring = self._callers[name](value, copy.deepcopy(record["result"]), Run(record))
            given.append(await scoring if inspect.isawaitable(scoring) else scoring)

        with cache.section("scorer", afresh=bool(retries or reruns)), wrappers.attached(replay):
            outcome = await self._runner_for(name, score).run(
                replay.value, UnsavedJournal(), budget, index=item.place
            )
        if outcome.spent.usage.requests:
            earlier = Usage.from_dict(record.get("judge_usage", {}))
            record["judge_usage"] = (earlier + outcome.spent.usage).to_dict()
        if outcome.stop is not None and outcome.error is None:
            raise outcome.stop
        await replay.keep_stops()
        self._doubts.note(name, outcome.stop)
        error = outcome.cause
        if error is None:
            return Mark(None, next(iter(replay.outages.values()))) if replay.outages else given[0]
        if isinstance(error, CannotMatchError):
            raise error
        if not (replay.outages or is_not_the_flows_fault(error)):
            if not isinstance(error, ProviderError | InvalidOutputError):
                raise _failure(name, item, record, error) from error
            await self._replies.start_afresh(owner, item.id)
        return Mark(None, describe(error))

    def _runner_for(self, name: str, action: Callable[..., Awaitable[None]]) -> Runner:
        if name not in self._runners:
            scorer = self._scorers[name]
            model = (scorer.model if isinstance(scorer, Judge) else None) or self._agent.model
            agent = Agent(None, model, budget=self._agent.budget)
            self._runners[name] = Runner(action, agent, None, Recording(["scorer", name]))
        known = self._runners[name]
        return Runner(action, known.agent, None, known.recording)


def _as_mark(given: Any) -> Mark:
    score, reason = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    reason = None if reason is None else str(reason)
    if score is None:
        return Mark(None, reason or "The scorer gave no score.")
    is_number = isinstance(score, numbers.Number) or hasattr(score, "dtype")
    if not (is_number and math.isfinite(score)):
        raise TypeError(
            f"A score is a bool, a finite number or None, and may have a reason, not {given!r:.60}"
        )
    return Mark(float(score), reason)


def _failure(name: str, item: Item, record: Record, error: BaseException) -> ScorerError:
    problem = str(error) if isinstance(error, CannotMatchError) else describe(error)
    return ScorerError(
        f"The scorer {name:.80} failed on {item.where} of {record['flow']}, {item.value!r:.120}: "
        f"{problem.rstrip('.'):.400}. Every reply is stored, so evaluating again repeats none of the calls.",
        index=item.place,
    )
