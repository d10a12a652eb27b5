"""A worker: it runs items as activities, and sends each one's journal to the server as it grows."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any

import anyio
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from espy import Agent, Budget, ModelStart
from espy.batch.item import Action, Entry, ItemJournal, Outcome, Runner, name_of
from espy.batch.progress import say
from espy.batch.runner import check_options
from espy.evals.submitted import run_submitted
from espy.temporal import protocol
from espy.temporal.connection import connect

KEEP_ALIVE = protocol.HEARTBEAT_TIMEOUT.total_seconds() / 4
GRACE = timedelta(seconds=10)


async def run_worker(
    action: Action,
    client: Client | str,
    *,
    agent: Agent | None = None,
    concurrency: int = 16,
    task_queue: str | None = None,
    name: str | None = None,
) -> None:
    """Run the items that `submit_batch` sends for `action`, until cancelled.

    When it is cancelled, running items get 10 seconds to end, and are then left to other workers.

    Args:
        action: An `async def action(agent, item)`.
        client: A Temporal client, or the `"HOST:PORT"` to `connect` to.
        agent: The agent to fork; by default one with the default model. Its key stays here.
        concurrency: The most items to run at once on this worker.
        task_queue: By default `"espy-NAME"`.
        name: What jobs know the action by; by default `"file.py:function"`.
    """
    own_name = name_of(action)
    check_options(concurrency, agent=agent)
    client = await connect(client) if isinstance(client, str) else client
    name = name or own_name
    worker = Worker(
        client,
        task_queue=task_queue or protocol.queue_for(name),
        workflows=[protocol.ItemWorkflow],
        activities=[_Activities(action, agent or Agent(), name).run],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=concurrency,
        max_cached_workflows=0,  # A cached workflow would wait for this worker after it was killed.
        max_heartbeat_throttle_interval=timedelta(seconds=KEEP_ALIVE / 2),
        graceful_shutdown_timeout=GRACE,
    )

    async def serve() -> None:
        with anyio.CancelScope(shield=True):
            try:
                await worker.run()
            except Exception as error:
                failures.append(error)
        group.cancel_scope.cancel()

    failures: list[Exception] = []
    async with anyio.create_task_group() as group:
        group.start_soon(serve)
        say(f"serving {name} on the task queue {worker.task_queue}, {concurrency} items at once")
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                if not failures:
                    await worker.shutdown()
    [failure] = failures
    raise ConnectionError(f"The worker lost Temporal: {failure.__cause__ or failure}") from failure


class _HeartbeatJournal(ItemJournal):
    """A journal in the activity's heartbeats, which Temporal hands to the next attempt."""

    def __init__(self, packed: str, lost: anyio.CancelScope) -> None:
        super().__init__(protocol.unpack(packed))
        self._handle = activity.client().get_async_activity_handle(task_token=activity.info().task_token)
        self._lost = lost
        self._sending = anyio.Lock()
        self._changed = anyio.Event()
        self._packed = packed
        self._count = len(self.entries)
        self._full = False
        self._sent = self._count

    def save(self, entry: Entry) -> None:
        super().save(entry)
        self._changed.set()

    def packed(self) -> str:
        """The journal, packed to send.

        Once it is too long, this is the last version that fitted, marked if it misses a side effect.
        """
        if not self._full and self._count < len(self.entries):
            packed = protocol.pack([*self.entries, self.spent.to_dict()])
            if packed is not None:
                self._packed = packed
                self._count = len(self.entries)
            self._full = packed is None
        if not self._full:
            return self._packed
        usage = self.spent.to_dict()
        if any("effect" in entry for entry in self.entries[self._count :]):
            return protocol.pack([{**usage, "overflowed": True}]) or ""
        return protocol.pack([*self.entries[: self._count], usage]) or self._packed

    async def sync(self, _: object = None, *, keep_alive: bool = False) -> None:
        # The SDK's heartbeats are throttled and unconfirmed, so this asks the server directly.
        async with self._sending:
            while keep_alive or self._sent < len(self.entries):
                count = len(self.entries)
                packed = self.packed()
                # The SDK gives up on an activity unless it also gets a heartbeat now and then.
                if keep_alive:
                    activity.heartbeat(packed)
                try:
                    await self._handle.heartbeat(packed)
                except (RPCError, AsyncActivityCancelledError) as error:
                    if not isinstance(error, RPCError) or error.status == RPCStatusCode.NOT_FOUND:
                        self._lost.cancel()  # Another worker has the item, so this one must not go on.
                    await anyio.sleep(1)
                else:
                    self._sent = count
                    keep_alive = False

    async def keep_sending(self) -> None:
        """Send each new entry at once, and show that the worker is alive."""
        due = anyio.current_time() + KEEP_ALIVE
        while True:
            with anyio.CancelScope(deadline=due):
                await self._changed.wait()
            self._changed = anyio.Event()
            overdue = anyio.current_time() >= due
            if overdue:
                due = anyio.current_time() + KEEP_ALIVE
            await self.sync(keep_alive=overdue)


class _Activities:
    def __init__(self, action: Action, agent: Agent, name: str) -> None:
        self._action = action
        self._agent = agent
        self._name = name
        # The latest run that met an error which stops the whole job, and that error.
        self._stopped: tuple[str, Exception] | None = None

    @activity.defn(name=protocol.ACTIVITY)
    async def run(self, message: bytes) -> bytes:
        task, item = protocol.from_message(message)
        if task.get("version") != protocol.VERSION:
            why = "A worker and the submitter have different versions of espy. Upgrade the older one."
            return protocol.to_message({"stop": ["ValueError", why]})
        packed = next(iter(activity.info().heartbeat_details), task["journal"])
        async with anyio.create_task_group() as group:
            store = _HeartbeatJournal(packed, group.cancel_scope)
            group.start_soon(store.keep_sending)
            try:
                report = await self._report(task, json.loads(item), store)
            except anyio.get_cancelled_exc_class():
                with anyio.move_on_after(2, shield=True):
                    await store.sync()
                raise
            group.cancel_scope.cancel()
            return report
        raise RuntimeError("Temporal has taken this item away from the worker.")

    async def _report(self, task: Entry, item: Any, store: _HeartbeatJournal) -> bytes:
        share = Budget(**task["limits"]) if task["limits"] else None
        if share is not None:
            share.charge(store.spent.charged)
        outcome = await self._outcome(task, item, store, share)
        report = outcome.spent.to_dict()
        if outcome.stop is not None:
            starved = share is not None and store.exhausted is share
            if not (starved or outcome.error) and (self._stopped is None or self._stopped[0] != task["run"]):
                self._stopped = task["run"], outcome.stop
                say(f"stopping a job: {outcome.stop}")
            stop = [type(outcome.stop).__name__, str(outcome.stop)[:4000]]
            return protocol.to_message(
                {
                    **report,
                    "stop": stop,
                    "starved": starved,
                    "doubt": outcome.error,
                    "journal": store.packed(),
                }
            )
        error = outcome.error
        kept = outcome.kept
        if outcome.result is not None:
            if len(outcome.result) <= protocol.MAX_VALUE_BYTES:
                return protocol.to_message(report, outcome.result)
            error = (
                "ValueError: The result is over Temporal's limit of 1 MiB. Have the action store it, and "
                "return its path or URL."
            )
            kept = store.for_retry(whole=True)
        return protocol.to_message({**report, "error": error, "journal": protocol.pack(kept) or ""})

    async def _outcome(
        self, task: Entry, item: Any, store: _HeartbeatJournal, share: Budget | None
    ) -> Outcome:
        spent = store.spent
        if task["action"] != self._name:
            why = f"A worker on this task queue serves {self._name}, not {task['action']}. Give each its own."
            return Outcome(spent, stop=ValueError(why))
        if self._stopped is not None and self._stopped[0] == task["run"]:
            return Outcome(spent, stop=self._stopped[1])
        if any("overflowed" in entry for entry in store.entries):
            why = (
                "StorageError: The item was interrupted after its journal had outgrown Temporal's limit, and "
                "going on could repeat a tool. Check what it did; --retry-failed starts it over."
            )
            return Outcome(spent, error=why)
        runner = Runner(self._action, self._agent, task["timeout"])
        listeners = [(ModelStart, store.sync)]  # Each reply is safe before the next request.
        if task.get("evaluation"):
            return await run_submitted(
                runner, item, store, share, task["evaluation"], listeners, protocol.MAX_VALUE_BYTES
            )
        return await runner.run(item, store, share, listeners=listeners)
