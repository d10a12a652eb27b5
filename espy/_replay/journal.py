"""The journal: a wrapper that writes down model replies and tool results, and replays them."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from espy._concurrency import LOCK, next_number
from espy._engine.approval import INTERRUPTED
from espy._engine.budget import charge_earlier_run, ledger_of
from espy._engine.context import Meter, Run, current
from espy._engine.steps import ModelStep, OtherStep, Paid, Reply, ToolStep
from espy._replay import keys, records
from espy._replay.book import Book
from espy._replay.drift import PATIENCE, DriftGuard
from espy._replay.order import ReplayOrder
from espy._replay.places import PlacingWrapper
from espy._replay.records import Entry
from espy._tools.tool import Tool, is_resumable, takes_context
from espy._values.messages import Content, Message
from espy._values.request import Request
from espy._warnings import warn
from espy.errors import BudgetError, ProviderError, ReplayError, StorageError, ToolError

_CHANGE_IT_ELSEWHERE = "Make the change in a ToolEnd listener, or in a repeatable tool."

# The key of the tool call or recorded value that the running code is inside.
_WITHIN: ContextVar[str | None] = ContextVar("espy.within", default=None)


class Journal(PlacingWrapper):
    """Replays each step that `book` has a record of, and records the others.

    A step's key is made of its place, its request, and how many such steps that place has had.

    Args:
        allow_new: The tools whose new calls may run, even if the run has changed.
        on_refusal: Is told of each `BudgetError` before that is recorded.
        meter: Counts the steps in its block, but for the prepaid ones.
    """

    def __init__(
        self,
        book: Book,
        allow_new: Collection[str] = (),
        on_refusal: Callable[[BudgetError], None] | None = None,
        meter: Meter | None = None,
    ) -> None:
        super().__init__()
        self._number = next_number()
        self._meter = meter
        self.book = book
        self.needs_version_1_requests = book.version == 1
        self._on_refusal = on_refusal
        self._process = os.getpid()
        self._order = ReplayOrder()
        self._guard = DriftGuard(book, self._order, allow_new)
        self.allow_new = allow_new
        # For each request, the keys of the calls that failed in this run.
        self._unanswered: dict[str, list[str]] = {}
        # For each call that failed in this run: when that was, and the numbers of the runs around it.
        self._failed: dict[str, tuple[int, set[int]]] = {}
        # The record of each tool that ran, in case its listeners change the result.
        self._results: WeakKeyDictionary[ToolStep, dict[str, Any]] = WeakKeyDictionary()

    def stays_after_fork(self) -> bool:
        # Inside a tool, the tool's own record stands for all that its child processes do.
        return _WITHIN.get() is None or not self.book.live

    def run_began(self, run: Run) -> None:
        if self._meter is not None and self._meter not in run.meters:
            run.meters += (self._meter,)
        if self.book.live and not self.book.closed and os.getpid() != self._process:
            raise StorageError(
                f"{self.book.source} belongs to the process that this one was forked from, so it cannot "
                "record this call. Open a journal of its own in each child process.",
                path=self.book.path,
            )
        super().run_began(run)
        if isinstance(run, ModelStep) and not self.book.was_empty:
            self._order.expect(run)

    def request_made(self, call: ModelStep, request: Request) -> None:
        self._order.arrived(call)

    def is_fatal(self, error: BaseException) -> bool:
        return isinstance(error, StorageError) and self.book.broken

    async def _replay(self, run: Run | None, kind: str, key: str) -> None:
        """Wait for the step's turn, and count it as it was counted the first time."""
        entry = self.book.get(kind, key)
        assert entry is not None
        self.book.unmet.meet_inside(key)
        calls_around = self._order.arrived(run)
        with self._guard.busy():
            await self._order.take_turn(self.book.number_of(kind, key))
        for call in calls_around:  # Their listeners go on, perhaps with a search that takes real time.
            self._order.expect(call)
        if run is not None:
            self._count(run, entry)

    def _count(self, run: Run, entry: Entry) -> None:
        """A prepaid step is new only to the agents and budgets that were made inside this journal's block."""
        since = self._number if entry.is_prepaid else 0
        with LOCK:
            for meter in run.meters:
                if meter.number > since:
                    meter.add(entry.spent.usage, entry.spent.charged)
        for budget in run.budgets:
            if ledger_of(budget).number > since:
                charge_earlier_run(budget, entry.spent.charged)

    def _note_failure(self, key: str, run: Run) -> None:
        self._failed[key] = (next_number(), {each.number for each in run.lineage()})

    def _write_failure(self, key: str, run: Run, began: float, **fields: Any) -> None:
        self._note_failure(key, run)
        self.book.write_if_possible("failure", key, **fields, seconds=records.seconds_run(run, began))

    # Model calls

    async def model_call(self, call: ModelStep, request: Request, inner: Callable[[], Reply]) -> Reply:
        stem = keys.of_request(self.place_of(call), call.model, request)
        key, entry = self._find_call(call, stem)
        if entry is not None:
            call.replayed = True
            await self._replay(call, "reply" if isinstance(entry.value, Message) else "failure", key)
            for piece in entry.pieces if call.streamed else ():
                yield piece
            if isinstance(entry.value, Message):
                yield entry.value
                return
            self._note_failure(key, call)
            if entry.value is not None:
                self._unanswered.setdefault(stem, []).append(key)
                raise entry.value
            await anyio.sleep(entry.seconds + PATIENCE)  # The call was stopped, and should be again.
        if not self.book.live:
            raise self.book.no_record(f"a reply to {records.describe_request(request)}")
        if entry is None:
            self._guard.note_new_request(call, request)
        # A new call must not overtake the forks that are replaying. It could spend what they have spent, or
        # get a shared agent before them.
        if self.book.unmet.any_left():
            await self._order.let_listeners_and_replays_finish()
        elif call.budgets and not self.book.was_empty:
            await self._order.let_replays_finish()
        with self._guard.busy(call):
            async with aclosing(self._record_call(call, stem, key, inner())) as items:
                async for item in items:
                    yield item

    def _find_call(self, call: ModelStep, stem: str) -> tuple[str, Entry | None]:
        """The call's key, and the record to replay, if there is one.

        A call that failed is made again, since the cause may have passed. But its failure is replayed if:
        - the journal is not live, or the same budget would refuse the call again;
        - the code tried again by itself, and paid for an answer;
        - the code went on to a side effect. After another history, that would count as a new call.
        """
        book = self.book
        while True:
            key = book.next_key(stem)
            reply = book.get("reply", key)
            if reply is not None:
                return key, reply
            failure = book.get("failure", key)
            if failure is None or not book.live or failure.budgets == records.limits_of(call):
                return key, failure
            if key not in book.retried:
                return key, failure if key in book.built_on else None
            if failure.value is not None:
                return key, failure

    async def _record_call(self, call: ModelStep, stem: str, key: str, reply: Reply) -> Reply:
        began = time.perf_counter()
        earlier_tries = self._unanswered.pop(stem, [])
        answered = False
        pieces: list[str] = []
        try:
            async with aclosing(reply):
                async for item in reply:
                    if isinstance(item, str):
                        pieces += [item] if item else []  # Reasoning and arguments pass by as empty text.
                    else:
                        fields = records.describe_reply(call, item, pieces, earlier_tries)
                        answered = True
                        self.book.write("reply", key, **fields)
                    yield item
        except BaseException as error:
            if isinstance(error, BudgetError) and self._on_refusal is not None:
                self._on_refusal(error)
            failed = isinstance(error, ProviderError | BudgetError)
            stopped = not isinstance(error, Exception)
            if not answered and (failed or stopped):
                self._unanswered.setdefault(stem, []).extend([*earlier_tries, key])
                about = records.describe_failure(error, call) if failed else {"error": None}
                self._write_failure(key, call, began, **about, said=pieces, **records.describe_usage(call))
            raise

    # Other steps

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[Paid]]) -> Paid:
        run = current()
        request = step.request if step.kind == "embedding" else {"value": step.request}
        key = self.book.next_key(keys.digest(self.place_of(run), request))
        entry = self.book.get("value", key)
        if entry is not None:
            await self._replay(run, "value", key)
            return Paid(entry.value, entry.spent)
        if not self.book.live:
            if step.kind == "value" and self.book.version == 1:  # That version has only the calls inside it.
                return await inner()
            raise self.book.no_record("this embedding request" if step.kind == "embedding" else "this value")
        with _within(key):
            paid = await inner()
        extras = records.without_empty({"within": _WITHIN.get()})
        self.book.write("value", key, value=paid.value, **paid.spent.to_dict(), **extras)
        return paid

    # Tool calls

    def will_replay(self, run: ToolStep) -> bool:
        key = self.book.peek_key(keys.of_call(self.place_of(run), run.call))
        key = self._guard.expected_key(run, key)
        return self.book.get("result", key) is not None or self._is_lost(key, run.tool)

    async def tool_call(self, run: ToolStep, inner: Callable[[], Awaitable[None]]) -> None:
        key = await self._guard.key_for(run, keys.of_call(self.place_of(run), run.call))
        self.move(run, key)
        if not await self._replay_tool(run, key):
            with _within(key):
                await self._record_tool(run, key, inner)

    def _is_lost(self, key: str, tool: Tool[..., Any] | None) -> bool:
        """Whether the tool started, never finished, and cannot safely be run again."""
        can_run_again = tool is not None and (is_resumable(tool) or (tool.repeatable and self.book.live))
        return self.book.is_unfinished(key) and not can_run_again

    async def _replay_tool(self, run: ToolStep, key: str) -> bool:
        """Give the call its recorded outcome, and return true. If it is to run, write its start instead."""
        book = self.book
        name = run.call.name
        start = book.get("start", key)
        if start is not None and start.value != _approved_args(run):
            raise ReplayError(
                f"{book.source} says that {name} has already run with other arguments than are now "
                "approved. Approve the same ones, or use a new journal.",
                tool=name,
            )
        result = book.get("result", key)
        stopped = book.get("failure", key) if result is None else None
        if stopped is not None and key in book.built_on:  # Whatever stopped it must do so again.
            self._note_failure(key, run)
            await anyio.sleep(stopped.seconds + PATIENCE)
        if self._is_lost(key, run.tool):
            book.unmet.meet_inside(key)
            _give(run, INTERRUPTED, failed=True)
            return True
        if result is None:
            if book.live:
                await self._write_start(run, key)
            elif start is None:  # With a start, it is a sub-agent that paused. Its own calls will replay.
                raise book.no_record(f"this call of {name}", tool=name)
            return False
        if result.changed:
            if run.tool is not None and run.tool.repeatable:
                return False
            problem = f"{name} changed its agent, which a replay cannot do again. {_CHANGE_IT_ELSEWHERE}"
            self._guard.missing_change = problem
            warn(problem)
        await self._replay(run, "result", key)
        _give(run, result.value, failed=result.failed)
        return True

    async def _write_start(self, run: ToolStep, key: str) -> None:
        book = self.book
        if book.closed:
            return
        has_effect = run.tool is not None and not run.tool.repeatable
        extras = {
            "approved": _approved_args(run),
            "despite": has_effect and self._failures_before(run),
            "within": _WITHIN.get(),
        }
        book.write("start", key, **self._guard.describe(run), **records.without_empty(extras))
        if has_effect:
            await book.flush()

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

    async def _record_tool(self, run: ToolStep, key: str, inner: Callable[[], Awaitable[None]]) -> None:
        meter = Meter()  # Not the run's own, which also counts the calls of its ToolStart listeners.
        run.meters += (meter,)
        setup = run.agent_setup() if run.tool and takes_context(run.tool) else None
        try:
            await inner()
        except anyio.get_cancelled_exc_class():
            if self.book.live:
                self._write_failure(key, run, run.began, error=None)
            raise
        if self.book.live:
            record = records.describe_result(run, meter.tally())
            if setup is not None and run.agent_setup() != setup:
                record["changed"] = True
            self._results[run] = record
            self.book.write("result", key, **record)

    def tool_shown(self, run: ToolStep, content: Content) -> Content:
        """Record or replay what listeners made of a result.

        In a replay they get JSON in place of the tool's own object. They might make something else of
        that, and then every later request would be new.
        """
        key = self.place_of(run)
        entry = self.book.get("result", key) if run.replayed else None
        if entry is not None and entry.shown is not None:
            return entry.shown
        record = self._results.get(run)
        if record and content != run.content and (run.error or not isinstance(run.result, str)):
            self.book.write("result", key, **record, shown=records.describe_content(content))
        return content


@contextmanager
def _within(key: str) -> Iterator[None]:
    token = _WITHIN.set(key)
    try:
        yield
    finally:
        _WITHIN.reset(token)


def _approved_args(run: ToolStep) -> str | None:
    """A digest of the arguments that an approval put in place of the model's, if it did."""
    if run.approval is None or run.approval.args is None:
        return None
    return keys.digest(run.approval.args)


def _give(run: ToolStep, result: Any, *, failed: bool) -> None:
    run.replayed = True
    run.finish(result, ToolError(result) if failed else None)
