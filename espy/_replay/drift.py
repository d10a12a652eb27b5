"""Keeping a recorded side effect from running again when the requests round it have changed.

A call of a tool that is not `repeatable`, with no record under its own key:
1. replays an unmet record that has the same tool, arguments and prompt;
2. otherwise stops the run, if any record of that tool is still unmet;
3. otherwise runs.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from espy._engine.chain import RoutedRequest
from espy._engine.run import Run
from espy._engine.tool_call import ToolRun
from espy._replay import entries, keys
from espy._replay.effects import Effect
from espy._replay.order import ReplayOrder
from espy._replay.records import JournalRecords
from espy.errors import ReplayError

PATIENCE = 2.0  # The seconds, beyond the recorded ones, that a replay waits for something to happen again.
_LONGEST_IDLE_WAIT = 60.0
_POLL = 0.02


class DriftGuard:
    """Finds the key of each tool call.

    Attributes:
        missing_change: Describes a replayed tool whose change to its agent is missing from this run.
    """

    def __init__(self, records: JournalRecords, order: ReplayOrder, allow_new: Collection[str]) -> None:
        self.missing_change = ""
        self._records = records
        self._order = order
        self._allow_new = allow_new
        self._began = time.monotonic()
        self._last_step_ended = self._began
        self._busy: dict[object, Run | None] = {}
        self._first_new_request = ""

    @contextmanager
    def busy(self, call: Run | None = None, *, streamed: bool = False) -> Iterator[None]:
        """A step is under way, after which its branch may meet a recorded call."""
        step = object()
        if not streamed:  # A stream that nobody reads may never end, so it is not waited for.
            self._busy[step] = call
        try:
            yield
        finally:
            self._busy.pop(step, None)
            self._last_step_ended = time.monotonic()

    def note_new_request(self, request: RoutedRequest) -> None:
        if not (self._first_new_request or self._records.was_empty):
            self._first_new_request = f"{entries.describe_request(request)}, to {request.model.name}"

    def describe(self, run: ToolRun) -> dict[str, Any]:
        """The fields of a start record, by which a changed run can recognise the call."""
        return {
            "tool": run.call.name,
            "call": keys.of_call("", run.call),
            "intent": _intent_of(run),
            "at": round(time.monotonic() - self._began, 1),
        }

    def expected_key(self, run: ToolRun, own_key: str) -> str:
        """The key that `key_for` would give now, if it did not have to wait."""
        if self._has_own_record(own_key) or not self._is_guarded(run):
            return own_key
        same = self._same_call(run, self._unmet(run))
        return own_key if same is None else same.key

    async def key_for(self, run: ToolRun, stem: str) -> str:
        """The key of the record that this call replays, or else a new one.

        Raises:
            ReplayError: The call may be a recorded side effect over again.
        """
        records = self._records
        key = records.next_key(stem)
        same = None
        if not self._has_own_record(key) and self._is_guarded(run):
            same = await self._find_or_refuse(run)
        if same is not None:
            key = same.key
        while records.unmet.is_taken(key):  # Another call with the same intent has replayed this record.
            key = records.next_key(stem)
        records.unmet.meet(key)
        if not records.was_empty:
            records.unmet.note_call(keys.of_call("", run.call))
        return key

    def _has_own_record(self, key: str) -> bool:
        return self._records.get("start", key) is not None and not self._records.unmet.is_taken(key)

    def _is_guarded(self, run: ToolRun) -> bool:
        has_effect = run.tool is not None and not run.tool.repeatable
        return has_effect and not self._records.closed and bool(self._records.unmet.of_tool(run.call.name))

    def _unmet(self, run: ToolRun) -> list[Effect]:
        """The recorded calls of this tool that neither the run nor its conversations account for."""
        unmet = self._records.unmet
        finished: set[str] = set()
        for agent in {id(each.agent): each.agent for each in run.lineage()}.values():
            finished |= unmet.finished_in(agent.messages)
        return [effect for effect in unmet.of_tool(run.call.name) if effect.key not in finished]

    def _same_call(self, run: ToolRun, unmet: list[Effect]) -> Effect | None:
        if self.missing_change:  # The agent is not as it was, so the run must not go on as if it were.
            return None
        intent = _intent_of(run)
        return next((effect for effect in unmet if effect.intent == intent), None)

    async def _find_or_refuse(self, run: ToolRun) -> Effect | None:
        """Other branches may still be on their way to the unmet records, so give them time first."""
        await self._order.let_replays_finish()
        waiting_since = time.monotonic()
        while True:
            unmet = self._unmet(run)
            same = self._same_call(run, unmet)
            if same is not None or not unmet or run.call.name in self._allow_new:
                return same
            if self._has_waited_enough(run, unmet, waiting_since):
                raise self._refusal(run, unmet)
            await anyio.sleep(_POLL)

    def _has_waited_enough(self, run: Run, unmet: list[Effect], since: float) -> bool:
        # A model call that this run is inside waits for its own listeners, so it cannot end first.
        around = set(run.lineage())
        if any(call not in around for call in list(self._busy.values())):
            return False
        idle_since = max(since, self._last_step_ended)
        # The user's own code may take as long to reach those calls as it took the first time.
        due = self._began + min(effect.seconds for effect in unmet)
        return time.monotonic() > min(max(due, idle_since), idle_since + _LONGEST_IDLE_WAIT) + PATIENCE

    def _refusal(self, run: ToolRun, unmet: list[Effect]) -> ReplayError:
        name = run.call.name
        calls = "1 call" if len(unmet) == 1 else f"{len(unmet)} calls"
        if self.missing_change:
            cause = f"This run went another way because {self.missing_change}"
        elif self._first_new_request:
            cause = (
                f"The first request with no record was {self._first_new_request}, so the code, a prompt, a "
                "tool or the model has changed, or the steps came in another order."
            )
        else:
            cause = "This run has left out a step of the recorded one."
        return ReplayError(
            f"{name} was not run, since it may have run already. {self._records.source} has {calls} of it "
            f"that this run has not made again, and cannot match one with {run.call.args!r:.120}. {cause} "
            f'To go on, undo the change. If this call is a new one, pass allow_new=["{name}"] to journal.',
            tool=name,
        )


def _intent_of(run: ToolRun) -> str:
    messages = run.core.conversation.messages
    prompt = next((message for message in reversed(messages) if messages.is_prompt(message)), None)
    return keys.digest(run.call.name, run.call.args, keys.of_history([prompt] if prompt else []))
