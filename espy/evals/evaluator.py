"""Running and scoring the flows. They take turns on each item, so that a bad hour hits them all alike."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TypeVar

import anyio

from espy import Agent, Budget, BudgetError, EspyError, Usage, run_together
from espy.batch.item import Action, Runner
from espy.batch.progress import Counts, Progress, say
from espy.batch.recording import Recording
from espy.evals import results
from espy.evals.answers import as_text
from espy.evals.baseline import Baseline
from espy.evals.grading import Doubts, Grader
from espy.evals.items import CheckedItems, Item
from espy.evals.replay import Record
from espy.evals.replies import Replies
from espy.evals.running import FlowRun, Turn
from espy.evals.scorers import Scorer, scorer_name
from espy.evals.submitted import Submissions, Submit

T = TypeVar("T")


class Flow(NamedTuple):
    action: Action
    agent: Agent


class Options(NamedTuple):
    repeats: int
    concurrency: int
    timeout: float | None
    retry_failed: bool = False
    progress: bool = False
    submit: Submit | None = None


async def for_each(values: Iterable[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Work on the values, so many at once. After an error, the work that is paid for may finish."""
    rest = iter(values)
    errors: list[EspyError] = []

    async def lane() -> None:
        for value in rest:
            try:
                await work(value)
            except EspyError as error:
                errors.append(error)
            if errors:
                return

    await (lane() if at_once == 1 else run_together([lane] * at_once))
    if errors:
        raise errors[0]


class Evaluator:
    """One evaluation.

    Args:
        agent: The one whose model a judge has by default.
        account: Where `replies` adds up what is paid. What is there already counts against the budgets.
    """

    def __init__(
        self,
        flows: Mapping[str, Flow],
        scorers: Mapping[str, Scorer],
        agent: Agent,
        replies: Replies,
        options: Options,
        budget: Budget | None,
        account: str,
    ) -> None:
        self._flows = flows
        self._scorers = scorers
        self._agent = agent
        self._replies = replies
        self._options = options
        self._budget = budget
        self._account = account
        self._doubts = Doubts()
        self._grader = Grader(scorers, agent, replies, self._doubts)
        self._width = min(options.repeats, options.concurrency)
        self._turns: list[list[Turn]] = []  # For each repeat, a turn for each flow.
        self._runners: dict[Turn, Runner] = {}
        self._counts = Counts(0, 0, Usage())
        self._names_replies = False

    async def run(self, items: CheckedItems, folder: Path, baseline: Baseline | None = None) -> None:
        """Write the folder's results."""
        header = {
            "flows": list(self._flows),
            "baselines": baseline.flows if baseline else [],
            "scorers": {name: scorer_name(scorer) for name, scorer in self._scorers.items()},
            "repeats": self._options.repeats,
            "source": items.name and Path(items.name).name,
            "items": items.count,
            "total": items.total,
        }
        await self._plan(items)
        progress = Progress(items.count, lambda: self._counts, self._options.progress)
        with ExitStack() as stack:
            submissions = await self._submit(items, folder, stack)
            await self._replies.charge(self._account, self._budget, self._agent.budget)
            file = stack.enter_context(results.writing(folder, header))

            async def finish(item: Item) -> None:
                runs = submissions.next_runs() if submissions else await self._run_item(item)
                await self._count(item, runs, progress)
                runs += baseline.runs_of(item) if baseline else []
                await self._grade(item, runs)
                results.write_item(file, item, runs)
                await anyio.lowlevel.checkpoint()

            await self._with_progress(progress, items, finish)
            self._doubts.settle()
        if submissions:
            submissions.remove()

    async def attempt(self, items: list[Item], on_item: Callable[[int], None]) -> list[Record]:
        """The scored runs of a few items, in their order. `on_item` is told how many have ended.

        Nothing is written but the replies. Each run also has the `replies_used`, as `Replay` gives them.
        """
        self._names_replies = True
        await self._plan(items)
        await self._replies.charge(self._account, self._budget, self._agent.budget)
        found: dict[int, list[Record]] = {}

        async def finish(item: Item) -> None:
            found[item.place] = await self._run_item(item)
            await self._grade(item, found[item.place])
            on_item(len(found))

        await for_each(items, finish, min(self._options.concurrency, len(items)))
        self._doubts.settle()
        return [run for item in items for run in found[item.place]]

    async def _plan(self, items: Iterable[Item]) -> None:
        options = self._options
        reruns = {name: await self._replies.times(name) for name in self._flows}
        folder = await self._replies.id() if options.submit else ""
        self._turns = [
            [Turn(name, repeat, reruns[name], options.retry_failed, folder) for name in self._flows]
            for repeat in range(options.repeats)
        ]
        for turn in (turn for turns in self._turns for turn in turns if not options.submit):
            recording = Recording(["eval", *turn], lambda: ((item.place, item.value) for item in items))
            self._runners[turn] = Runner(*self._flows[turn.flow], options.timeout, recording)

    async def _submit(self, items: CheckedItems, folder: Path, stack: ExitStack) -> Submissions | None:
        options = self._options
        if options.submit is None:
            return None
        submissions = Submissions(folder, items, stack)
        await submissions.forget_rows(self._replies, self._account)
        await self._replies.charge(self._account, self._budget)
        given = {name: getattr(options, name) for name in ("concurrency", "timeout", "progress")}
        for turn in (turn for turns in self._turns for turn in turns):
            action = self._flows[turn.flow].action
            await submissions.run(options.submit, action, turn, {**given, "budget": self._budget})
        return submissions

    async def _with_progress(
        self, progress: Progress, items: CheckedItems, finish: Callable[[Item], Awaitable[None]]
    ) -> None:
        showing = anyio.CancelScope()

        async def show() -> None:
            with showing:
                await progress.show()

        async def work() -> None:
            await for_each(items, finish, min(self._options.concurrency // self._width, items.count))
            showing.cancel()

        before = await self._replies.spent(self._account)
        try:
            await run_together([show, work])
        except BudgetError as error:
            raise BudgetError(
                f"{error} {self._counts.done:,} of {items.count:,} items have run. To go on, evaluate again "
                "with a larger budget; what has been spent so far counts.",
                budget=error.budget,
                limit=error.limit,
            ) from None
        if self._options.progress and not self._options.submit:
            paid = (await self._replies.spent(self._account)).requests - before.requests
            say(f"made {paid:,} new request{'s' * (paid != 1)}")

    async def _run_item(self, item: Item) -> list[Record]:
        """A repeat's flows run one after another, so that a request which they share is made once."""
        runs: dict[Turn, Record] = {}

        async def run_repeat(turns: list[Turn]) -> None:
            first = item.place % len(turns)  # A later flow may find its prompt in the provider's cache.
            for turn in turns[first:] + turns[:first]:
                ran = await FlowRun(
                    self._runners[turn], self._replies, item, turn, self._budget, self._account
                ).run()
                if not ran.record:
                    assert ran.outcome.stop is not None
                    raise ran.outcome.stop
                if ran.outcome.stop or "result" in ran.record:
                    self._doubts.note(turn.flow, ran.outcome.stop)
                runs[turn] = ran.record
                if self._names_replies:
                    ran.record["replies_used"] = ran.replay.replies_used

        await for_each(self._turns, run_repeat, self._width)
        return [runs[turn] for turns in self._turns for turn in turns]

    async def _grade(self, item: Item, runs: list[Record]) -> None:
        """Equal results are graded one after another, so that a judge is asked about them once."""
        by_result: dict[str, list[Record]] = {}
        for run in runs:
            by_result.setdefault(as_text([run.get("result")]), []).append(run)

        async def grade(equal: list[Record]) -> None:
            for run in equal:
                await self._grader.grade(item, run, self._budget, self._account)

        await for_each(by_result.values(), grade, min(self._width, len(by_result)))

    async def _count(self, item: Item, runs: list[Record], progress: Progress) -> None:
        failures = [run for run in runs if "error" in run]
        for run in runs:
            if "result" not in run:
                ending = "failed" if "error" in run else "is unscored"
                progress.failed(f"{run['flow']} on {item.where} {ending}", run.get("error") or run["outage"])
        spent = await self._replies.spent(self._account)
        self._counts = Counts(self._counts.done + 1, self._counts.failed + len(failures), spent)
