"""Scoring results with any scorer. A judge's grades are stored, so that none is paid for twice."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import math
import numbers
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from espy import Agent, Budget, BudgetError, EspyError, Model, Usage, run_together
from espy._agent.agent import tally_of
from espy._values.usage import Tally
from espy.batch.rows import describe
from espy.evals.scorers import Judge, Scorer
from espy.storage import RecordLog

T = TypeVar("T")
VERSION = 1
_NOTHING = Usage()


class ScorerError(EspyError):
    """A scorer raised, or gave what is not a score. Every result is still stored.

    Attributes:
        index: The item's place in the input, from 0.
    """

    def __init__(self, *args: object, index: int | None = None) -> None:
        super().__init__(*args)
        self.index = index


class Case(NamedTuple):
    """One item, and the row of a batch that holds its result or error."""

    place: int
    item: Any
    row: dict[str, Any]


class Mark(NamedTuple):
    """A score. `reason` and `usage` are a judge's."""

    score: float
    reason: str | None = None
    usage: Usage = _NOTHING


def check_scorer(scorer: Scorer) -> None:
    advice = 'Give exact("COLUMN"), number("COLUMN"), judge("RUBRIC") or a function of (item, result).'
    if not callable(scorer):
        raise TypeError(f"{scorer!r:.60} is not a scorer. {advice}")
    try:
        inspect.signature(scorer).bind(None, None)
    except TypeError:
        raise TypeError(f"The scorer does not take an item and a result. {advice}") from None


def in_groups(cases: Iterable[Case], size: int) -> Iterator[list[Case]]:
    """The cases, `size` at a time."""
    rest = iter(cases)
    return iter(lambda: list(itertools.islice(rest, size)), [])


class Grader:
    """Scores cases. For a judge it holds `grades.jsonl` in `folder` open.

    Attributes:
        charged: What budgets were charged for all the stored grades.
    """

    def __init__(self, scorer: Scorer, agent: Agent, folder: Path) -> None:
        self.charged = Usage()
        self._scorer = scorer
        self._marks: dict[str, Mark] = {}
        self._log: RecordLog | None = None
        self._model: Model = getattr(scorer, "model", None) or agent.model
        if isinstance(scorer, Judge):
            self._log = RecordLog(folder / "grades.jsonl", "grades", VERSION)
            for record in self._log.read():
                self._remember(record)

    async def mark(self, flow: str, cases: Sequence[Case], budget: Budget | None) -> list[Mark]:
        """Score the cases, all at once if the scorer is async. A failed item scores 0."""
        if isinstance(self._scorer, Judge):
            return await self._judge_all(self._scorer, flow, cases, budget)
        if any(map(inspect.iscoroutinefunction, (self._scorer, type(self._scorer).__call__))):
            return await _gather([partial(self._score, flow, case) for case in cases])
        return [await self._score(flow, case) for case in cases]

    def reason(self, item: Any, result: Any) -> str | None:
        """What the judge said of this result."""
        if not isinstance(self._scorer, Judge):
            return None
        mark = self._marks.get(self._key(self._scorer, item, result))
        return mark.reason if mark else None

    async def _score(self, flow: str, case: Case) -> Mark:
        if "error" in case.row:
            return Mark(0.0)
        try:
            score: Any = self._scorer(case.item, case.row["result"])
            score = await score if inspect.isawaitable(score) else score
            is_number = isinstance(score, numbers.Number) or hasattr(score, "dtype")
            if not (is_number and math.isfinite(score)):
                raise TypeError(f"A score is a bool or a finite number, not {score!r:.60}")
            return Mark(float(score))
        except Exception as error:
            raise _failure(flow, case, error) from error

    async def _judge_all(
        self, judge: Judge, flow: str, cases: Sequence[Case], budget: Budget | None
    ) -> list[Mark]:
        keys = ["error" not in case.row and self._key(judge, case.item, case.row["result"]) for case in cases]
        new = {key: case for key, case in zip(keys, cases, strict=True) if key and key not in self._marks}
        asking = [partial(self._judge, judge, flow, case, key, budget) for key, case in new.items()]
        for error in await _gather(asking):
            if error is not None:
                raise error
        return [self._marks[key] if key else Mark(0.0) for key in keys]

    async def _judge(
        self, judge: Judge, flow: str, case: Case, key: str, budget: Budget | None
    ) -> Exception | None:
        """Store one grade. An error is returned, so that the other grades that are paid for can finish."""
        agent = Agent(judge.system, self._model, budget=budget, name="judge")
        record: dict[str, Any] = {}
        try:
            grade = await judge.grade(agent, case.item, case.row["result"])
            record = {"key": key, "passed": grade.passed, "reason": grade.reason}
        except BudgetError as error:
            return error
        except Exception as error:
            failure = _failure(flow, case, error)
            failure.__cause__ = error
            return failure
        finally:
            if self._log and (record or agent.usage.requests):
                record |= tally_of(agent).to_dict()
                self._log.append(record)
                self._remember(record)
        return None

    def _key(self, judge: Judge, item: Any, result: Any) -> str:
        model = [self._model.name, dict(getattr(self._model, "params", None) or {})]
        text = json.dumps([judge.rubric, model, item, result], sort_keys=True, default=repr)
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def _remember(self, record: dict[str, Any]) -> None:
        usage = Usage.from_dict(record["usage"])
        self.charged += Tally.from_dict(record).charged
        if "key" in record:
            self._marks[record["key"]] = Mark(float(record["passed"]), record["reason"], usage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.close()


async def _gather(jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    results: dict[int, T] = {}

    async def run(place: int) -> None:
        results[place] = await jobs[place]()

    await run_together(partial(run, place) for place in range(len(jobs)))
    return [results[place] for place in range(len(jobs))]


def _failure(flow: str, case: Case, error: Exception) -> ScorerError:
    return ScorerError(
        f"The scorer failed on item {case.place} of {flow}, {case.item!r:.120}: {describe(error):.400}. "
        "Every result is stored, so scoring again repeats none of the flow's calls.",
        index=case.place,
    )
