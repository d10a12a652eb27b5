"""The submitter: it hands items to Temporal, a window at a time, and writes the rows that come back."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from temporalio import exceptions
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from espy import AuthError, Budget, BudgetError, EspyError, ProviderError, ReplayError
from espy._replay.block import is_offline
from espy._values.usage import Tally
from espy.batch import Summary
from espy.batch.item import EVALUATION, Action, Entry, ItemJournal, Outcome, name_of, spent_in
from espy.batch.items import Source
from espy.batch.job import FileJournal, Job
from espy.batch.progress import say
from espy.batch.rows import encode
from espy.batch.runner import check_options, drive
from espy.temporal import protocol
from espy.temporal.connection import connect
from espy.temporal.shares import Shares, amounts

T = TypeVar("T")
_STOPS = {
    kind.__name__: kind
    for kind in (AuthError, BudgetError, ReplayError, ProviderError, TypeError, ValueError)
}
_PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
)
LONGEST_POLL = 75  # Seconds. A live worker asks for work at least this often.


async def submit_batch(
    action: Action | str,
    items: Source,
    output: str | os.PathLike[str],
    client: Client | str,
    *,
    concurrency: int = 256,
    budget: Budget | None = None,
    retry_failed: bool = False,
    timeout: float | None = None,
    encoding: str | None = None,
    task_queue: str | None = None,
    progress: bool = True,
) -> Summary:
    """`run_batch`, with the items run by the workers that `run_worker` starts. It waits if there are none.

    The output, the errors and the arguments not listed here are `run_batch`'s. Called again after a kill,
    it collects the items that it had handed over.

    Args:
        action: The workers' action, or just its name, such as `"flow.py:solve"`.
        client: A Temporal client, or the `"HOST:PORT"` to `connect` to.
        concurrency: The most items with Temporal at once. Keep it above the sum of the workers'.
        budget: Limits on requests, tokens and dollars, for the whole job on all workers.
        task_queue: By default `"espy-NAME"`.
    """
    name = action if isinstance(action, str) else name_of(action)
    check_options(concurrency, budget, timeout)
    if budget is not None and budget.concurrency is not None:
        raise ValueError("Budget(concurrency=) cannot hold across workers. Give it to each worker's agent.")
    if is_offline():
        raise ReplayError("submit_batch has workers make live calls, so it cannot run under live=False.")
    client = await connect(client) if isinstance(client, str) else client
    size = protocol.MAX_VALUE_BYTES
    with Job(name, items, output, retry_failed=retry_failed, encoding=encoding, max_item_bytes=size) as job:
        job.charge(budget)
        tickets = {index: job.journal(index).ticket for index in job.begun}
        shares = Shares(budget, concurrency, {index: t["share"] for index, t in tickets.items() if t})
        common = {"action": name, "run": os.urandom(8).hex(), "timeout": timeout}
        submitter = _Submitter(client, task_queue or protocol.queue_for(name), job, shares, common, budget)
        return await drive(job, submitter.run, concurrency, progress, submitter.watch_workers)


class _Submitter:
    def __init__(
        self, client: Client, queue: str, job: Job, shares: Shares, common: Entry, budget: Budget | None
    ) -> None:
        self._client = client
        self._queue = queue
        self._job = job
        self._shares = shares
        self._common = common
        self._budget = budget
        self._exhausted = self._offline = False

    async def run(self, index: int, item: Any, store: FileJournal) -> Outcome:
        """Have a worker run the item; again, from its journal, if its share of the budget was too small."""
        at_least = None
        while True:
            before = spent_in(store.entries)
            last = False
            inherited = store.ticket is not None
            if inherited:
                self._shares.expect(index)
            else:
                share, last = await self._shares.lend(index, at_least=at_least)
                if last and self._exhausted:
                    self._shares.settle(index, before.charged, before.charged, finished=False)
                    return Outcome(
                        before, stop=BudgetError(f"{self._budget!r} has run out.", budget=self._budget)
                    )
                # Written first, so that a rerun finds this workflow and doesn't start another.
                store.save(
                    {"ticket": {"id": f"espy-{self._job.id}-{index}-{os.urandom(4).hex()}", "share": share}}
                )
            ticket = store.entries[-1]["ticket"]
            earlier = [entry for entry in store.entries if "ticket" not in entry]
            report = await self._exchange(store, ticket, index, item, earlier)
            spent = Tally.from_dict(report) if "usage" in report else before
            self._shares.settle(index, before.charged, spent.charged, finished="result" in report)
            if "result" in report:
                return Outcome(spent, result=report["result"])
            entries = protocol.unpack(report["journal"]) if "journal" in report else earlier
            if "error" in report:
                return Outcome(spent, error=report["error"], kept=entries)
            store.replace([*entries, spent.to_dict()])
            self._job.leave(index, store, spent)
            if report.get("starved"):
                self._exhausted |= last
                at_least = {name: 2 * amount for name, amount in ticket["share"].items()}
            elif not inherited:
                # An error from an earlier run does not stop this one, as its cause may have been fixed.
                kind, why = report["stop"]
                stop = _STOPS.get(kind, EspyError)(f"On a worker: {why}")
                return Outcome(spent, error=report.get("doubt"), kept=store.for_retry(whole=False), stop=stop)

    async def _exchange(
        self, store: FileJournal, ticket: Entry, index: int, item: Any, entries: list[Entry]
    ) -> Entry:
        journal = protocol.pack(entries)
        if journal is None:  # Only a run on one machine leaves so long a journal.
            why = "This item's journal is too long for Temporal. Finish the job without --temporal."
            return {"stop": ["ValueError", why]}
        if "started" not in ticket:
            await self._start(ticket, index, item, journal, spent_in(entries))
            store.save({"ticket": {**ticket, "started": True}})
        try:
            message = await self._patiently(self._client.get_workflow_handle(ticket["id"]).result)
        except WorkflowFailureError as failure:
            return _abandoned(failure, entries)
        except ConnectionError as error:
            if getattr(error.__cause__, "status", None) != RPCStatusCode.NOT_FOUND:
                raise
            return {
                "error": "Temporal no longer has this item. Check what it did; --retry-failed starts it over."
            }
        report, result = protocol.from_message(message)
        return {**report, "result": result} if result else report

    async def _start(self, ticket: Entry, index: int, item: Any, journal: str, spent: Tally) -> None:
        describe_for_evaluation = EVALUATION.get()
        used = amounts(spent.charged)
        task = {
            **self._common,
            "journal": journal,
            "evaluation": describe_for_evaluation and describe_for_evaluation(index),
            "limits": {name: used[name] + amount for name, amount in ticket["share"].items()},
        }
        with suppress(exceptions.WorkflowAlreadyStartedError):
            await self._patiently(
                lambda: self._client.start_workflow(
                    protocol.ItemWorkflow.run,
                    protocol.to_message(task, encode(item)),
                    id=ticket["id"],
                    task_queue=self._queue,
                    id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                )
            )

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Retry while the server is restarting or overloaded."""
        while True:
            try:
                result = await call()
            except RPCError as error:
                if error.status not in _PASSING:
                    raise ConnectionError(f"Temporal refused a request: {error}") from error
                if not self._offline:
                    say(f"Temporal is not answering ({str(error)[:200]}); still trying")
                self._offline = True
                await anyio.sleep(2)
            else:
                self._offline = False
                return result

    async def watch_workers(self) -> None:
        """Say when there is no worker, and when one has come."""
        request = DescribeTaskQueueRequest(
            namespace=self._client.namespace,
            task_queue=TaskQueue(name=self._queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,  # A busy worker still polls this kind.
        )
        had_worker = True
        while True:
            await anyio.sleep(2)
            with suppress(RPCError):
                pollers = (await self._client.workflow_service.describe_task_queue(request)).pollers
                has_worker = any(time.time() - p.last_access_time.seconds < LONGEST_POLL for p in pollers)
                if had_worker and not has_worker:
                    say(
                        f"no worker is serving the task queue {self._queue}; waiting. Start one with: "
                        f"espy worker {self._common['action']} {self._worker_flags()}"
                    )
                elif has_worker and not had_worker:
                    say("a worker has come")
                had_worker = has_worker

    def _worker_flags(self) -> str:
        flags = f"--temporal {self._client.service_client.config.target_host}"
        if self._client.namespace != "default":
            flags += f" --namespace {self._client.namespace}"
        own_queue = self._queue != protocol.queue_for(self._common["action"])
        return f"{flags} --task-queue {self._queue}" if own_queue else flags


def _abandoned(failure: WorkflowFailureError, entries: list[Entry]) -> Entry:
    """The report of an item that no worker finished, with what its last heartbeat says."""
    cause: BaseException = failure
    while cause.__cause__ is not None:
        cause = cause.__cause__
        if isinstance(cause, exceptions.TimeoutError) and cause.last_heartbeat_details:
            entries = protocol.unpack(cause.last_heartbeat_details[0])
    return {
        "error": f"No worker finished this item ({cause}). It may crash its worker or block the event loop, "
        "or its workflow was ended by hand. See the workers' logs.",
        **spent_in(entries).to_dict(),
        "journal": protocol.pack(ItemJournal(entries).for_retry(whole=True)) or "",
    }
