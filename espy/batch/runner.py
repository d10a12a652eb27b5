"""Running a job's items, a few at a time."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import anyio

from espy import ActionCancelledError, Agent, Budget, BudgetError, StorageError
from espy._warnings import UsersLine
from espy.batch.item import Action, Outcome, Runner, name_of
from espy.batch.items import Source
from espy.batch.job import FileJournal, Job, Summary
from espy.batch.progress import Counts, Progress, say
from espy.batch.recording import Recording
from espy.batch.setup import setup_of
from espy.errors import ungroup

# The job stops once this many items have had a 403 or 404 and none has succeeded.
MAX_DOUBTS = 8


async def run_batch(
    action: Action,
    items: Source,
    output: str | os.PathLike[str],
    *,
    agent: Agent | None = None,
    concurrency: int = 16,
    budget: Budget | None = None,
    retry_failed: bool = False,
    timeout: float | None = None,
    encoding: str | None = None,
    name: str | None = None,
    progress: bool = True,
) -> Summary:
    """Run `action(fork, item)` for every item, and write one row for each to `output`.

    A row is `{"index": N, "result": ..., "usage": ...}`, with `"error"` in place of `"result"` if the item
    failed. Called again after a kill or an error, it carries on, and repeats no finished model call.

    Args:
        action: An `async def action(agent, item)`.
        items: The path of a JSON Lines, JSON, CSV or .xlsx file; a data frame; or an iterable of JSON values.
        output: The JSON Lines file to write. The job keeps its state beside it, in `OUTPUT.espy`.
        agent: The agent to fork; by default one with the default model.
        concurrency: The most items to run at once.
        budget: Limits on the whole job, earlier runs included. The agent's own budget holds as well.
        retry_failed: Run the items whose rows are errors again.
        timeout: The seconds after which an item fails.
        encoding: The input file's encoding, if it is not UTF-8.
        name: What the job knows the action by; by default `"file.py:function"`.
        progress: Show the rate, the cost and the failures on stderr.

    Raises:
        ValueError: The input cannot be read. Nothing has run.
        StorageError: `output` is in use, or is not this job's. It is left unchanged.
        BudgetError: The budget ran out. Unfinished items have no row.
        ProviderError: No item can succeed: the key is wrong, or the server cannot be reached, say.
    """
    own_name = name_of(action)
    check_options(concurrency, budget, timeout, agent)
    name = name or own_name
    agent = agent or Agent()
    setup = setup_of(agent, action)
    with Job(name, items, output, agent=setup, retry_failed=retry_failed, encoding=encoding) as job:
        if not retry_failed and any(job.journal(index).ticket for index in job.begun):
            raise StorageError(
                "Some items are with Temporal, and may have run their tools. Collect them with --temporal or "
                "submit_batch. To run them again from the start, add --retry-failed.",
                path=output,
            )
        key = ["batch", name, retry_failed]
        if retry_failed and job.retries > 1:  # A journal round the job must not replay the last retry.
            key.append(job.retries)
        recording = Recording(key, lambda: job.items.select(lambda index: True))
        runner = Runner(action, agent, timeout, recording)
        job.charge(budget)
        job.charge(runner.agent.budget)

        async def run(index: int, item: Any, store: FileJournal) -> Outcome:
            try:
                return await runner.run(item, store, budget, index=index)
            except BaseException:
                job.leave(index, store, store.spent)
                raise

        return await drive(job, run, concurrency, progress)


def check_options(
    concurrency: int, budget: Budget | None = None, timeout: float | None = None, agent: Agent | None = None
) -> None:
    if not isinstance(agent, Agent | None):
        raise TypeError(f"The agent must be an Agent, not {type(agent).__name__}.")
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}.")
    if type(concurrency) is not int or concurrency < 1:
        raise ValueError(f"concurrency must be a whole number, at least 1, not {concurrency!r}.")
    if not isinstance(budget, Budget | None):
        raise TypeError(f"budget takes a Budget, such as Budget(usd=1), not {budget!r}.")


def _progress_of(job: Job, shown: bool) -> Progress:
    def count() -> Counts:
        return Counts(job.rows.succeeded + job.rows.failed, job.rows.failed, job.usage)

    if shown and not job.items.count:
        say("the input has no items")
    if shown and count().done:
        say(f"{job.output} already has {count().done:,} of {job.items.count:,} rows")
    return Progress(job.items.count, count, shown)


async def drive(
    job: Job,
    run: Callable[[int, Any, FileJournal], Awaitable[Outcome]],
    concurrency: int,
    shown: bool,
    *beside: Callable[[], Coroutine[Any, Any, None]],
) -> Summary:
    """Give each pending item to `run` and write its row, while the tasks `beside` run."""
    pending = job.pending()
    progress = _progress_of(job, shown)
    stops: list[Exception] = []
    # The items that had a 403 or 404. Their rows are written only once another item has succeeded.
    doubts: list[tuple[int, FileJournal, Outcome]] = []

    def finish(index: int, store: FileJournal, outcome: Outcome) -> None:
        job.finish(index, store, outcome)
        if outcome.error is not None:
            progress.failed(f"item {index} failed", outcome.error)

    def stop(error: Exception) -> None:
        stops.append(error)
        if not isinstance(error, BudgetError):  # If the budget ran out, let paid calls finish.
            lanes.cancel_scope.cancel()

    async def lane() -> None:
        while not stops and len(doubts) < MAX_DOUBTS and (taken := next(pending, None)):
            index, item = taken
            store = job.journal(index)
            outcome = await run(index, item, store)
            if outcome.stop is None or (outcome.error and job.rows.succeeded):
                finish(index, store, outcome)
                while doubts and job.rows.succeeded:
                    finish(*doubts.pop())
            else:
                job.leave(index, store, outcome.spent)
                if outcome.error:
                    doubts.append((index, store, outcome))
                else:
                    stop(outcome.stop)
            await anyio.lowlevel.checkpoint()

    try:
        async with anyio.create_task_group() as background:
            for task in (progress.show, *beside):
                background.start_soon(task)
            async with anyio.create_task_group() as lanes:
                with UsersLine():
                    for _ in range(min(concurrency, job.items.count)):
                        lanes.start_soon(lane)
            background.cancel_scope.cancel()
    except ExceptionGroup as group:
        stops.insert(0, ungroup(group))  # type: ignore[arg-type]
    job.rows.sort()
    stops += [outcome.stop for _, _, outcome in doubts if outcome.stop]
    left = job.items.count - job.rows.succeeded - job.rows.failed
    if not (stops or left):
        return Summary(job.rows.succeeded, job.rows.failed, job.usage)
    if not stops:
        raise ActionCancelledError(f"An action cancelled its own task, so {left:,} items have no row.")
    if isinstance(stops[0], BudgetError):
        raise BudgetError(
            f"{stops[0]} {left:,} of {job.items.count:,} items have no row yet. To go on, run the job again "
            "with a larger budget; what it has spent so far counts.",
            budget=stops[0].budget,
            limit=stops[0].limit,
        )
    raise stops[0]
