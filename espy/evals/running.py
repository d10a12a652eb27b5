"""Running one flow on one item, on recorded replies, and describing that run as a record."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from espy import Budget, Note
from espy._engine import wrappers
from espy._replay import cache
from espy.batch.item import ItemJournal, Outcome, Runner
from espy.batch.rows import describe
from espy.evals.clock import Clock
from espy.evals.items import Item
from espy.evals.replay import Record, Replay, Scope, is_not_the_flows_fault
from espy.evals.replies import Replies
from espy.evals.transcript import Transcript


class Turn(NamedTuple):
    """Which run of an item this is.

    Attributes:
        reruns: How often the flow has been told to start afresh.
        retry_failed: Whether a run that fails on its recorded replies gets new ones.
        folder: On a worker, whose file serves many evaluations, the id of this one's folder.
    """

    flow: str
    repeat: int = 0
    reruns: int = 0
    retry_failed: bool = False
    folder: str = ""


class Ran(NamedTuple):
    """A run's record, which is empty if the evaluation must stop. `outcome` then says why."""

    record: Record
    outcome: Outcome
    replay: Replay


class UnsavedJournal(ItemJournal):
    """The folder's replies resume a killed run, so an item's journal need not outlast it."""

    def __init__(self) -> None:
        super().__init__(())

    async def sync(self) -> None:
        pass


class FlowRun(NamedTuple):
    """What it takes to run one item. On a worker, `journal` is the one in its heartbeats."""

    runner: Runner
    replies: Replies
    item: Item
    turn: Turn
    budget: Budget | None
    account: str | None = None
    journal: ItemJournal | None = None
    listeners: Sequence[Any] = ()

    async def run(self) -> Ran:
        ran = await self._attempt()
        if self.turn.retry_failed and "error" in ran.record and not ran.replay.has_paid:
            await self.replies.start_afresh(self._owner, self.item.id)
            ran = await self._attempt()
        return ran

    @property
    def _owner(self) -> list[Any]:
        return [self.turn.folder, self.turn.flow, self.turn.reruns, self.turn.repeat]

    async def _attempt(self) -> Ran:
        clock = Clock()
        ran = await self._run_once(clock, retries_tools=self.turn.retry_failed)
        if ran.record and clock.may_have_missed_deadline:
            has_paid = ran.replay.has_paid
            ran = await self._run_once(Clock(skips=False), retries_tools=False)
            ran.replay.has_paid |= has_paid
        return ran

    async def _run_once(self, clock: Clock, *, retries_tools: bool) -> Ran:
        retries = await self.replies.times(self._owner, self.item.id)
        # Flows share their replies. One that starts afresh takes new ones, and leaves the others theirs.
        is_afresh = bool(retries or self.turn.reruns)
        sample = [self._owner, retries] if is_afresh else [self.turn.repeat]
        era = self._owner[:3] if self.turn.reruns else None
        replay = Replay(
            self.replies, self.item, Scope(sample, era, self._owner, self.account, retries_tools), clock
        )
        transcript = Transcript()
        with (
            cache.section(["repeat", self.turn.repeat], afresh=is_afresh),
            wrappers.attached(transcript),
            wrappers.attached(replay),
        ):
            outcome = await self.runner.run(
                replay.value,
                self.journal or UnsavedJournal(),
                self.budget,
                index=self.item.place,
                listeners=[*self.listeners, (Note, transcript.hear)],
            )
        seconds = clock.seconds
        if outcome.stop is not None and outcome.error is None:
            return Ran({}, outcome, replay)
        await replay.keep_stops()
        has_apart = transcript.apart.total.requests
        record = {
            "flow": self.turn.flow,
            "repeat": self.turn.repeat,
            **self._ending(outcome, replay),
            "usage": transcript.own.total.to_dict(),
            **({"judge_usage": transcript.apart.total.to_dict()} if has_apart else {}),
            "seconds": round(seconds, 4),
            **({"replayed": replay.effects_replayed} if replay.effects_replayed else {}),
            **transcript.to_dict(outcome.fork),
        }
        return Ran(record, outcome, replay)

    def _ending(self, outcome: Outcome, replay: Replay) -> Record:
        """Its `result` or its `error`; or its `outage`, even if the flow went on without those replies."""
        if outcome.cause is not None and is_not_the_flows_fault(outcome.cause):
            return {"outage": describe(outcome.cause)}
        if replay.outages:
            return {"outage": next(iter(replay.outages.values()))}
        if outcome.result is None:
            return {"error": outcome.error}
        return {"result": json.loads(outcome.result)}
