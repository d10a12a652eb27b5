"""`Replay`: the wrapper under which a flow runs one item again, on the replies that it got before."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

import anyio
import attrs

from espy import Agent, BudgetError, IncompleteReplyError, Message, ProviderError, StorageError, Usage
from espy._agent.saving import DAMAGE
from espy._concurrency import next_number
from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._engine.run import Meter, Run, count, current, current_context
from espy._engine.tool_call import ToolRun
from espy._engine.tool_results import INTERRUPTED
from espy._engine.wrappers import OtherStep, StepResult
from espy._layers.budget.ledger import Ledger
from espy._layers.budget.limits import ledgers_of
from espy._layers.retry import ON_DELAY, is_outage
from espy._replay import cache, entries, keys, tool_replay
from espy._replay.drift import PATIENCE
from espy._replay.entries import Entry
from espy._replay.places import PlacingWrapper
from espy._tools.tool import is_resumable
from espy._values.usage import Tally
from espy._warnings import warn
from espy.batch.item import stops_all
from espy.batch.rows import describe
from espy.evals.items import Item
from espy.evals.replies import Replies

Record = dict[str, Any]


def is_not_the_flows_fault(error: BaseException) -> bool:
    """An outage, or a refusal of the key or the model's name, which may be put right with no edit."""
    is_refusal = isinstance(error, ProviderError) and error.status in (403, 404)
    return is_outage(error) or is_refusal or stops_all(error)


class Replay(PlacingWrapper):
    """Answers each step that `replies` has a record of, and records the others, in a journal's form.

    Args:
        sample: JSON values that set its replies apart from others to the same requests, as a repeat does.
        owner: JSON values that set its side effects apart from those of other flows and repeats.
        account: Where `replies` adds up what is paid.

    Attributes:
        outages: Why each step failed that did so through no fault of the flow's.
        has_paid: Whether a request was made.
        effects_replayed: How many tool calls and recorded values were not run again.
        seconds_saved: How much longer the run would have taken without the records.
    """

    depth = -1  # Outside a journal, so that an item which it resumes makes the same keys.

    def __init__(self, replies: Replies, item: Item, sample: Any, owner: Any, account: str | None) -> None:
        super().__init__()
        self._replies = replies
        self._item = item
        self._sample = sample
        self._owner = owner
        self._account = account
        self._number = next_number()
        self._counts: Counter[str] = Counter()
        self._stopped: dict[str, Record] = {}
        self._refusal: BudgetError | None = None
        self.outages: dict[str, str] = {}
        self.has_paid = False
        self.effects_replayed = 0
        self.seconds_saved = 0.0

    def _place_of_agent(self, agent: Agent) -> str:
        # With places like a journal's or a cache's, they would number their forks together.
        return f"replay {super()._place_of_agent(agent)}"

    def run_began(self, run: Run) -> None:
        outer = self.place_of(run)
        super().run_began(run)
        if isinstance(run, ToolRun):  # A sub-agent's replies must outlast an edit to its caller's prompt.
            self.move(run, keys.digest(outer, self._place_of_agent(run.agent), run.call.name, run.call.args))

    def is_fatal(self, error: BaseException) -> bool:
        return isinstance(error, StorageError) and error.path == self._replies.file.path

    async def keep_stops(self) -> None:
        """Record the steps that the flow itself stopped, as by a timeout. Call this once it has ended."""
        for key, record in self._stopped.items():
            await self._put(key, record)

    def _numbered(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}-{self._counts[stem]}"

    def _decoded(self, record: Record) -> Entry:
        try:
            return entries.decode(record)
        except DAMAGE as error:
            raise self._replies.file.damaged(error) from error

    async def _put(self, key: str, record: Record | None) -> None:
        await self._replies.file.put(key, record, replace=True)

    async def _pay(self, spent: Tally) -> None:
        self.has_paid = True
        if self._account is not None:
            await self._replies.add_spent(self._account, spent.charged)

    def _own_ledgers(self, run: Run | None) -> list[Ledger]:
        """The accounts of the budgets that the flow has made for itself, which decide what it does."""
        return [ledger for ledger in ledgers_of(run) if ledger.number > self._number] if run else []

    def _own_budgets(self, run: Run) -> list[Any]:
        own = self._own_ledgers(run)
        return [
            budget
            for budget, ledger in zip(run.context.budgets, ledgers_of(run), strict=True)
            if ledger in own
        ]

    async def _count(self, run: Run | None, meters: tuple[Meter, ...], record: Record) -> None:
        """Count a replayed step's usage and its time. Steps that overlapped then overlap now."""
        spent = Tally.from_dict(record)
        count(meters, spent.usage, charged=Usage())
        for ledger in self._own_ledgers(run):
            ledger.charge_earlier_run(spent.charged)
        began = self.seconds_saved
        await anyio.lowlevel.checkpoint()
        self.seconds_saved = max(self.seconds_saved, began + record.get("took", 0))

    # Model calls

    async def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        limits = [[budget.requests, budget.tokens, budget.usd] for budget in self._own_budgets(call)]
        # Work that prepares a request, such as a summary, may be done by whichever item comes first.
        is_shared = call.context.preparing
        sample = None if is_shared else self._sample
        stem = keys.digest(sample, self.place_of(call), limits, cache.describe(request))
        numbered = self._numbered(stem)
        key = numbered if is_shared else await self._replies.key_of_reply(numbered, self._item)
        record = await self._replies.file.get(key)
        if record is not None:
            entry = self._decoded(record)
            call.note_replay()
            await self._count(call, request.meters, record)
            for piece in entry.pieces if request.streamed else ():
                yield piece
            if isinstance(entry.value, Message):
                yield Response(entry.value, request)
                return
            await self._fail_again(
                call, key, record, entry, has_begun=request.streamed and bool(entry.pieces)
            )
        try:
            async with aclosing(self._record_call(call, request, send, key)) as items:
                async for item in items:
                    yield item
        finally:
            if key in self.outages and numbered == f"{stem}-{self._counts[stem]}":
                self._counts[stem] -= 1  # If the flow tries again, the next run must find that reply first.

    async def _fail_again(
        self, call: ModelCall, key: str, record: Record, entry: Entry, *, has_begun: bool
    ) -> None:
        """Raise the call's error, or wait to be stopped as before. Returns if that does not happen."""
        if isinstance(entry.value, BudgetError):
            entry.value.budget = self._own_budgets(call)[record["budget"]]
            entry.value.limit = record["limit"]
        if entry.value is not None:
            raise entry.value
        await anyio.sleep(entry.seconds + PATIENCE)
        if has_begun:
            await self._put(key, None)
            self.outages[key] = "The flow read further into a stream than it had before."
            raise IncompleteReplyError(self.outages[key], retryable=True)

    async def _record_call(
        self, call: ModelCall, request: RoutedRequest, send: Send, key: str
    ) -> ResponseStream:
        began = time.perf_counter()
        meter = Meter()
        pieces: list[str] = []
        delays: list[None] = []
        answered = False
        request = attrs.evolve(request, meters=(*request.meters, meter))
        try:
            async with aclosing(send(request.extended(ON_DELAY, lambda: delays.append(None)))) as items:
                async for item in items:
                    if isinstance(item, str):
                        pieces += [item] if item else []
                    else:
                        answered = True
                        spent = meter.tally()
                        await self._pay(spent)
                        if not spent.usage.requests:  # A journal has answered, and has counted it.
                            spent = Tally(item.message.usage or Usage(requests=1))
                        fields = entries.describe_reply(item.message, spent, pieces, [])
                        await self._put(key, {"kind": "reply", **fields, "took": time.perf_counter() - began})
                        self.outages.pop(key, None)
                    yield item
        except BaseException as error:
            if not answered:
                await self._pay(meter.tally())
                seconds = entries.seconds_run(call, began)
                record = {"kind": "failure", "said": pieces, "seconds": seconds, **meter.tally().to_dict()}
                await self._note_failure(call, key, error, record, was_delayed=bool(delays))
            raise

    async def _note_failure(
        self, call: ModelCall, key: str, error: BaseException, record: Record, *, was_delayed: bool
    ) -> None:
        if not isinstance(error, Exception):
            if was_delayed:
                self.outages[key] = "A call was stopped while it waited for its provider to recover."
            else:
                self._stopped[key] = {**record, "error": None}
        elif isinstance(error, BudgetError):
            places = [n for n, budget in enumerate(self._own_budgets(call)) if budget is error.budget]
            if places:
                about = {"budget": places[0], "limit": error.limit}
                await self._put(key, {**record, **entries.describe_failure(error, call), **about})
            else:
                self._refusal = error
                self.outages[key] = describe(error)
        elif is_not_the_flows_fault(error):
            self.outages[key] = describe(error)
        elif isinstance(error, ProviderError):
            await self._put(key, {**record, **entries.describe_failure(error, call)})

    # Other steps

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[StepResult]]) -> StepResult:
        is_embedding = step.kind == "embedding"
        if step.kind == "steers" or step.repeatable:
            return await inner()
        if is_embedding:
            key = keys.digest(step.kind, step.server, step.request)
            record = await self._replies.file.get(key)
        else:
            key, record = await self._find_effect(["value", step.request], "")
        if record is not None:
            self.effects_replayed += not is_embedding
            await self._count(current(), current_context().meters, record)
            return StepResult(record["value"], Tally(Tally.from_dict(record).usage, charged=Usage()))
        began = time.perf_counter()
        try:
            result = await inner()
        except Exception as error:
            if is_not_the_flows_fault(error):
                self.outages[key] = describe(error)
            raise
        self.outages.pop(key, None)
        if is_embedding:
            await self._pay(result.spent)
        if is_embedding or not result.spent.usage.requests:  # Otherwise an edit to a prompt would go unseen.
            took = time.perf_counter() - began
            await self._put(
                key, {"kind": "value", "value": result.value, **result.spent.to_dict(), "took": took}
            )
        return result

    async def _find_effect(self, what: Any, history: str) -> tuple[str, Record | None]:
        """The key of a step that may have a side effect, and its record, if this item has run it before."""
        stem = self._numbered(keys.digest(self._owner, what))
        key = f"{stem}@{self._item.id}"
        record = await self._replies.file.get(key)
        former = await self._replies.id_before_edit(keys.digest(stem, history), self._item)
        if record is None and former is not None:
            record = await self._replies.file.get(f"{stem}@{former}")
            await self._put(key, record)
        return key, record

    # Tool calls

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        if run.tool is None or run.tool.repeatable or is_resumable(run.tool):
            await inner()
            return
        history = keys.of_history(list(run.agent.messages))
        key, record = await self._find_effect(["tool", run.call.name, run.args], history)
        if record is None:
            await self._record_tool(run, key, inner)
            return
        self.effects_replayed += 1
        entry = self._decoded(record)
        if record["kind"] == "result":
            await self._count(run, run.context.meters, record)
            tool_replay.give_recorded(run, entry)
            if entry.changed:
                warn(tool_replay.describe_lost_change(run))
        else:
            if record["kind"] == "failure":
                await anyio.sleep(entry.seconds + PATIENCE)  # The flow stopped it, and should do so again.
            tool_replay.give(run, INTERRUPTED, failed=True)
        if record["kind"] != "result" or record.get("outage"):
            self.outages[key] = (
                f"{run.call.name} was interrupted, and may have had its effect. Only --rerun runs it again."
            )

    async def _record_tool(self, run: ToolRun, key: str, inner: Callable[[], Awaitable[None]]) -> None:
        if self._refusal is not None:  # It might act on a vote that the budget has cut short.
            raise self._refusal
        await self._replies.file.put_durably(key, {"kind": "start"})
        began = time.perf_counter()
        meter = Meter()
        run.update(meters=(*run.context.meters, meter))
        setup = tool_replay.setup_of(run)
        state_before = run.core.conversation.state.freeze()
        outages_before = set(self.outages)
        try:
            await inner()
        except anyio.get_cancelled_exc_class():
            self._stopped[key] = {
                "kind": "failure",
                "error": None,
                "seconds": entries.seconds_run(run, began),
            }
            raise
        flags = {"changed": tool_replay.setup_of(run) != setup, "outage": set(self.outages) > outages_before}
        fields = entries.describe_result(run, meter.tally(), state_before) | entries.without_empty(flags)
        await self._put(key, {"kind": "result", **fields, "took": time.perf_counter() - began})
