"""The journal: a wrapper that writes down model replies and tool results, and replays them."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any

import anyio
import attrs

from espy._concurrency import in_forked_child, next_number
from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.events import ToolEnd
from espy._engine.listeners import listeners_for
from espy._engine.model_call import ModelCall
from espy._engine.run import Meter, Run, count, current
from espy._engine.state import thawed
from espy._engine.tool_call import ToolRun
from espy._engine.tool_results import INTERRUPTED
from espy._engine.wrappers import WRAPPERS, OtherStep, StepResult
from espy._layers.budget.limits import ledgers_of
from espy._replay import entries, keys, steers, tool_replay
from espy._replay.drift import PATIENCE, DriftGuard
from espy._replay.entries import Entry
from espy._replay.order import ReplayOrder
from espy._replay.places import PlacingWrapper
from espy._replay.records import STEERS, JournalRecords
from espy._tools.tool import Tool, is_resumable
from espy._values.messages import Content, Message
from espy._warnings import warn
from espy.errors import BudgetError, ProviderError, ReplayError, StorageError

# The key of the tool call or recorded value that the running code is inside.
_WITHIN: ContextVar[str | None] = ContextVar("espy.within", default=None)


class Journal(PlacingWrapper):
    """Replays each step that `records` has a record of, and records the others.

    A step's key is made of its place, its request, and how many such steps that place has had.

    Args:
        allow_new: The tools whose new calls may run, even if the run has changed.
        on_refusal: Is told of each `BudgetError` before that is recorded.
        meter: Counts the steps in its block, but for the prepaid ones.
    """

    def __init__(
        self,
        records: JournalRecords,
        allow_new: Collection[str] = (),
        on_refusal: Callable[[BudgetError], None] | None = None,
        meter: Meter | None = None,
    ) -> None:
        super().__init__()
        self._number = next_number()
        self._meter = meter
        self.records = records
        self._on_refusal = on_refusal
        self._process = os.getpid()
        self._order = ReplayOrder()
        self._guard = DriftGuard(records, self._order, allow_new)
        self.allow_new = allow_new
        # For each request, the keys of the calls that failed in this run.
        self._unanswered: dict[str, list[str]] = {}
        # For each call that failed in this run: when that was, and the numbers of the runs around it.
        self._failed: dict[str, tuple[int, set[int]]] = {}

    def run_began(self, run: Run) -> None:
        if self._meter is not None and self._meter not in run.context.meters:
            run.update(meters=(*run.context.meters, self._meter))
        if self.records.live and not self.records.closed and os.getpid() != self._process:
            raise StorageError(
                f"{self.records.source} belongs to the process that this one was forked from, so it cannot "
                "record this call. Open a journal of its own in each child process.",
                path=self.records.path,
            )
        super().run_began(run)
        if isinstance(run, ModelCall) and self.records.version == 1:
            # When it was recorded, a tool loop's requests had no schema. With one, no key would match.
            run.optional_output = None
        if self.records.was_empty:
            return
        if isinstance(run, ModelCall):
            self._order.expect(run)
        elif isinstance(run, ToolRun):
            run.will_replay = self._will_replay(run)

    def is_fatal(self, error: BaseException) -> bool:
        return isinstance(error, StorageError) and self.records.broken

    async def _replay(self, run: Run | None, kind: str, key: str) -> None:
        """Wait for the step's turn, and count it as it was counted the first time."""
        entry = self.records.get(kind, key)
        assert entry is not None
        self.records.unmet.meet_inside(key)
        calls_around = self._order.arrived(run)
        with self._guard.busy():
            await self._order.take_turn(self.records.number_of(kind, key))
        for call in calls_around:  # Their listeners go on, perhaps with a search that takes real time.
            self._order.expect(call)
        if run is not None:
            self._count(run, entry)

    def _count(self, run: Run, entry: Entry) -> None:
        """A prepaid step is new only to the agents and budgets that were made inside this journal's block."""
        since = self._number if entry.is_prepaid else 0
        meters = [meter for meter in run.context.meters if meter.number > since]
        count(meters, entry.spent.usage, entry.spent.charged)
        for ledger in ledgers_of(run):
            if ledger.number > since:
                ledger.charge_earlier_run(entry.spent.charged)

    def _note_failure(self, key: str, run: Run) -> None:
        self._failed[key] = (next_number(), {each.number for each in run.lineage()})

    def _write_failure(self, key: str, run: Run, began: float, **fields: Any) -> None:
        self._note_failure(key, run)
        self.records.write_if_possible("failure", key, **fields, seconds=entries.seconds_run(run, began))

    # Model calls

    async def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        self._order.arrived(call)
        stem = keys.of_request(self.place_of(call), request.model, request)
        key, entry = self._find_call(call, stem)
        if entry is not None:
            call.note_replay()
            await self._replay(call, "reply" if isinstance(entry.value, Message) else "failure", key)
            for piece in entry.pieces if request.streamed else ():
                yield piece
            if isinstance(entry.value, Message):
                yield Response(entry.value, request)
                return
            self._note_failure(key, call)
            if entry.value is not None:
                self._unanswered.setdefault(stem, []).append(key)
                raise entry.value
            await anyio.sleep(entry.seconds + PATIENCE)  # The call was stopped, and should be again.
        if not self.records.live:
            raise self.records.no_record(f"a reply to {entries.describe_request(request)}")
        if entry is None:
            self._guard.note_new_request(request)
        # A new call must not overtake the forks that are replaying. It could spend what they have spent, or
        # get a shared agent before them.
        if self.records.unmet.any_left():
            await self._order.let_listeners_and_replays_finish()
        elif call.context.budgets and not self.records.was_empty:
            await self._order.let_replays_finish()
        with self._guard.busy(call, streamed=request.streamed):
            async with aclosing(self._record_call(call, request, send, stem, key)) as items:
                async for item in items:
                    yield item

    def _find_call(self, call: ModelCall, stem: str) -> tuple[str, Entry | None]:
        """The call's key, and the record to replay, if there is one.

        A call that failed is made again, since the cause may have passed. But its failure is replayed if:
        - the journal is not live, or the same budget would refuse the call again;
        - the code tried again by itself, and paid for an answer;
        - the code went on to a side effect. After another history, that would count as a new call.
        """
        records = self.records
        while True:
            key = records.next_key(stem)
            reply = records.get("reply", key)
            if reply is not None:
                return key, reply
            failure = records.get("failure", key)
            if failure is None or not records.live or failure.budgets == entries.limits_of(call):
                return key, failure
            if key not in records.retried:
                return key, failure if key in records.built_on else None
            if failure.value is not None:
                return key, failure

    async def _record_call(
        self, call: ModelCall, request: RoutedRequest, send: Send, stem: str, key: str
    ) -> ResponseStream:
        began = time.perf_counter()
        earlier_tries = self._unanswered.pop(stem, [])
        answered = False
        pieces: list[str] = []
        meter = Meter()  # Not the call's own, since the calls of its listeners have records of their own.
        try:
            async with aclosing(send(attrs.evolve(request, meters=(*request.meters, meter)))) as items:
                async for item in items:
                    if isinstance(item, str):
                        pieces += [item] if item else []  # Reasoning and arguments pass by as empty text.
                    else:
                        fields = entries.describe_reply(item.message, meter.tally(), pieces, earlier_tries)
                        answered = True
                        self.records.write("reply", key, **fields)
                    yield item
        except BaseException as error:
            if isinstance(error, BudgetError) and self._on_refusal is not None:
                self._on_refusal(error)
            failed = isinstance(error, ProviderError | BudgetError)
            stopped = not isinstance(error, Exception)
            if not answered and (failed or stopped):
                self._unanswered.setdefault(stem, []).extend([*earlier_tries, key])
                about = entries.describe_failure(error, call) if failed else {"error": None}
                self._write_failure(key, call, began, **about, said=pieces, **meter.tally().to_dict())
            raise

    # Other steps

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[StepResult]]) -> StepResult:
        run = current()
        if step.kind == "steers":
            point = keys.digest(self.place_of(run), keys.of_history(step.request))[:16]
            return await steers.replay_or_record(self.records, self.records.next_key(STEERS + point), inner)
        request = step.request if step.kind == "embedding" else {"value": step.request}
        key = self.records.next_key(keys.digest(self.place_of(run), request))
        entry = self.records.get("value", key)
        if entry is not None:
            await self._replay(run, "value", key)
            return StepResult(entry.value, entry.spent)
        if not self.records.live:
            if (
                step.kind == "value" and self.records.version == 1
            ):  # That version has only the calls inside it.
                return await inner()
            raise self.records.no_record(
                "this embedding request" if step.kind == "embedding" else "this value"
            )
        with _within(key):
            result = await inner()
        extras = entries.without_empty({"within": _WITHIN.get()})
        self.records.write("value", key, value=result.value, **result.spent.to_dict(), **extras)
        return result

    # Tool calls

    def _will_replay(self, run: ToolRun) -> bool:
        key = self.records.peek_key(keys.of_call(self.place_of(run), run.call))
        key = self._guard.expected_key(run, key)
        return self.records.get("result", key) is not None or self._is_lost(key, run.tool)

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        key = await self._guard.key_for(run, keys.of_call(self.place_of(run), run.call))
        self.move(run, key)
        if not await self._replay_tool(run, key):
            with _within(key):
                await self._record_tool(run, key, inner)

    def _is_lost(self, key: str, tool: Tool[..., Any] | None) -> bool:
        """Whether the tool started, never finished, and cannot safely be run again."""
        can_run_again = tool is not None and (is_resumable(tool) or (tool.repeatable and self.records.live))
        return self.records.is_unfinished(key) and not can_run_again

    async def _replay_tool(self, run: ToolRun, key: str) -> bool:
        """Give the call its recorded outcome, and return true. If it is to run, write its start instead."""
        records = self.records
        name = run.call.name
        start = records.get("start", key)
        if start is not None and start.value != _approved_args(run):
            raise ReplayError(
                f"{records.source} says that {name} has already run with other arguments than are now "
                "approved. Approve the same ones, or use a new journal.",
                tool=name,
            )
        result = records.get("result", key)
        stopped = records.get("failure", key) if result is None else None
        if stopped is not None and key in records.built_on:  # Whatever stopped it must do so again.
            self._note_failure(key, run)
            await anyio.sleep(stopped.seconds + PATIENCE)
        if self._is_lost(key, run.tool):
            records.unmet.meet_inside(key)
            tool_replay.give(run, INTERRUPTED, failed=True)
            return True
        if result is None:
            run.starting_state = start.starting_state if start else None
            if records.has_state:
                await _let_calls_beside_replay(run)
            if records.live:
                await self._write_start(run, key)
            elif start is None:  # With a start, it is a sub-agent that paused. Its own calls will replay.
                raise records.no_record(f"this call of {name}", tool=name)
            return False
        if result.changed:
            if run.tool is not None and run.tool.repeatable:
                return False
            problem = tool_replay.describe_lost_change(run)
            self._guard.missing_change = problem
            warn(problem)
        await self._replay(run, "result", key)
        tool_replay.give_recorded(run, result)
        if result.shown is not None:
            run.on_end += (functools.partial(_replay_shown, result.shown),)
        return True

    async def _write_start(self, run: ToolRun, key: str) -> None:
        records = self.records
        if records.closed:
            return
        has_effect = run.tool is not None and not run.tool.repeatable
        extras = {
            "approved": _approved_args(run),
            "despite": has_effect and self._failures_before(run),
            "within": _WITHIN.get(),
        }
        fields = self._guard.describe(run) | entries.without_empty(extras)
        state = run.core.conversation.state
        if run.tool is not None and is_resumable(run.tool) and state.authors is not None:
            # If it runs again, its records will fit only this state, which the calls beside it may change.
            run.starting_state = state.freeze() if run.starting_state is None else run.starting_state
            fields["state"] = thawed(run.starting_state)
        records.write("start", key, **fields)
        if has_effect:
            await records.flush()

    def _failures_before(self, run: Run) -> list[str]:
        """The keys of the failures that this call may follow from: all but those in branches beside it."""
        own = {each.number for each in run.lineage()}
        found = [
            key
            for key, (failed_at, around_failure) in self._failed.items()
            if all(number > failed_at for number in own - around_failure)
        ]
        for key in found:
            del self._failed[key]
        return found

    async def _record_tool(self, run: ToolRun, key: str, inner: Callable[[], Awaitable[None]]) -> None:
        meter = Meter()  # Not the run's own, which also counts the calls of its ToolStart listeners.
        run.update(meters=(*run.context.meters, meter))
        setup = tool_replay.setup_of(run)
        state_before = run.core.conversation.state.freeze()
        try:
            await inner()
        except anyio.get_cancelled_exc_class():
            if self.records.live:
                self._write_failure(key, run, run.began, error=None)
            raise
        if self.records.live:
            record = entries.describe_result(run, meter.tally(), state_before)
            if tool_replay.setup_of(run) != setup:
                record["changed"] = True
            self.records.write("result", key, **record)
            if run.error or not isinstance(run.result, str):
                run.on_end += (functools.partial(self._record_shown, key, record, run.content),)

    async def _record_shown(self, key: str, record: dict[str, Any], before: Content, run: ToolRun) -> None:
        """Record what the `ToolEnd` listeners made of a result, if they changed it.

        In a replay they get JSON in place of the tool's own object. They might make something else of
        that, and then every later request would be new.
        """
        if run.content != before:
            self.records.write("result", key, **record, shown=entries.describe_content(run.content))


async def _replay_shown(shown: Content, run: ToolRun) -> None:
    if listeners_for(run, ToolEnd):
        run.content = shown


async def _let_calls_beside_replay(run: ToolRun) -> None:
    """A replay sets whole values, so a later one would write over what this call is about to change."""
    run.will_replay = False
    authors = run.core.conversation.state.authors
    is_in_queue = run.tool is not None and run.tool.sequential
    for other in list(authors.calls) if authors else ():
        assert isinstance(other, ToolRun)
        if other.parent is run.parent and not (is_in_queue and other.is_queued):
            while other.will_replay and not other.ended:
                await anyio.sleep(0.001)


def _detach_inside_tool() -> None:
    """A tool's own record stands for all that its child processes do, so they record nothing."""
    if _WITHIN.get() is not None:
        WRAPPERS.set(tuple(w for w in WRAPPERS.get() if not (isinstance(w, Journal) and w.records.live)))


in_forked_child(_detach_inside_tool)


@contextmanager
def _within(key: str) -> Iterator[None]:
    token = _WITHIN.set(key)
    try:
        yield
    finally:
        _WITHIN.reset(token)


def _approved_args(run: ToolRun) -> str | None:
    """A digest of the arguments that an approval put in place of the model's, if it did."""
    if run.approval is None or run.approval.args is None:
        return None
    return keys.digest(run.approval.args)
