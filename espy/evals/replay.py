"""`Replay`: the wrapper under which a flow runs one item again, on the replies that it got before."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

import anyio
import attrs

from espy import Agent, BudgetError, IncompleteReplyError, Message, Price, ProviderError, StorageError, Usage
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
from espy.evals.clock import Clock
from espy.evals.effects import Effects
from espy.evals.items import Item, WatchedItem
from espy.evals.replies import Replies

Record = dict[str, Any]


def is_not_the_flows_fault(error: BaseException) -> bool:
    """An outage, or a refusal of the key or the model's name, which may be put right with no edit."""
    is_refusal = isinstance(error, ProviderError) and error.status in (403, 404)
    return is_outage(error) or is_refusal or stops_all(error)


class Scope(NamedTuple):
    """Which records a run may use. The first three are JSON values.

    Attributes:
        sample: It sets the run's replies apart from others to the same requests, as a repeat does.
        era: It does so for the work that items share, such as embeddings.
        owner: It sets the run's side effects apart from those of other flows and repeats.
        account: Where what is paid is added up.
        retries_tools: Whether a tool that was interrupted runs again.
    """

    sample: Any
    era: Any
    owner: Any
    account: str | None
    retries_tools: bool = False


class Replay(PlacingWrapper):
    """Answers each step that `replies` has a record of, and records the others, in a journal's form.

    Attributes:
        value: The run's own copy of the item, so that no change to it reaches another run or a scorer.
        outages: Why each step failed that did so through no fault of the flow's.
        replies_used: What each reply that it got has used, by its key.
        has_paid: Whether a request was made.
        effects_replayed: How many tool calls and recorded values were not run again.
    """

    depth = -1  # Outside a journal, so that an item which it resumes makes the same keys.

    def __init__(self, replies: Replies, item: Item, scope: Scope, clock: Clock) -> None:
        super().__init__()
        self.value = copy.deepcopy(item.value)
        watched = None
        if isinstance(self.value, dict):
            self.value = watched = WatchedItem(self.value)
        self._replies = replies
        self._item = item
        self._scope = scope
        self._clock = clock
        self._effects = Effects(replies, item, scope.owner, watched)
        self._number = next_number()
        self._counts: Counter[str] = Counter()
        self._stopped: dict[str, Record] = {}
        self._written: dict[tuple[int, str], float] = {}
        self._refusal: BudgetError | None = None
        self.outages: dict[str, str] = {}
        self.replies_used: dict[str, Usage] = {}
        self.has_paid = False
        self.effects_replayed = 0

    def _place_of_agent(self, agent: Agent) -> str:
        # With places like a journal's or a cache's, they would number their forks together.
        return f"replay {super()._place_of_agent(agent)}"

    def run_began(self, run: Run) -> None:
        self._clock.run_began(run)
        outer = self.place_of(run)
        super().run_began(run)
        if isinstance(run, ToolRun):  # A sub-agent's replies must outlast an edit to its caller's prompt.
            call = run.call
            self.move(
                run, keys.digest(outer, self._place_of_agent(run.agent), call.name, call.args, _rank(run))
            )

    def is_fatal(self, error: BaseException) -> bool:
        return isinstance(error, StorageError) and error.path == self._replies.file.path

    async def keep_stops(self) -> None:
        """Record the steps that the flow itself stopped, as by a timeout. Call this once it has ended."""
        for key, record in self._stopped.items():
            await self._put(key, record)

    def _decoded(self, record: Record) -> Entry:
        try:
            return entries.decode(record)
        except DAMAGE as error:
            raise self._replies.file.damaged(error) from error

    async def _put(self, key: str, record: Record | None) -> None:
        await self._replies.file.put(key, record, replace=True)

    async def _pay(self, spent: Tally) -> None:
        self.has_paid = True
        if self._scope.account is not None:
            await self._replies.add_spent(self._scope.account, spent.charged)

    def _own_budgets(self, run: Run | None) -> dict[Any, Ledger]:
        """The budgets that the flow has made for itself, which decide what it does, with their accounts."""
        pairs = zip(run.context.budgets, ledgers_of(run), strict=True) if run else ()
        return {budget: ledger for budget, ledger in pairs if ledger.number > self._number}

    async def _count(self, run: Run | None, meters: tuple[Meter, ...], spent: Tally, took: float) -> None:
        """Count a replayed step's usage and its time."""
        count(meters, spent.usage, charged=Usage())
        for ledger in self._own_budgets(run).values():
            ledger.charge_earlier_run(spent.charged)
        await self._clock.take(run, took)

    # Model calls

    async def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        limits = [[budget.requests, budget.tokens, budget.usd] for budget in self._own_budgets(call)]
        # Work that prepares a request, such as a summary, may be done by whichever item comes first.
        is_shared = call.context.preparing
        sample = self._scope.era if is_shared else self._scope.sample
        is_stream = call.drain is not None
        stem = keys.digest(sample, self.place_of(call), limits, is_stream, cache.describe(request))
        self._counts[stem] += 1
        number = self._counts[stem]
        key = f"{stem}-{number}"
        key = key if is_shared else await self._replies.key_of_reply(key, self._item)
        record = await self._find_call(key)
        if record is not None:
            entry = self._decoded(record)
            spent = _at_todays_price(entry.spent, record, request)
            self.replies_used[key] = spent.usage
            call.note_replay()
            await self._count(call, request.meters, spent, record.get("took", 0))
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
            if key in self.outages and number == self._counts[stem]:
                self._counts[stem] -= 1  # If the flow tries again, the next run must find that reply first.

    def _key_of_stop(self, key: str) -> str:
        """That one flow has stopped a call says nothing of another flow."""
        return keys.digest("stop", key, self._scope.owner)

    async def _find_call(self, key: str) -> Record | None:
        """A call that a deadline stopped is made again if there is now clearly more time for it."""
        stop: Record | None = await self._replies.file.get(self._key_of_stop(key))
        if stop is not None and not stop["at_deadline"]:
            return stop
        is_as_short = stop is not None and self._clock.seconds_left() < 1.1 * stop["seconds"] + 0.02
        return stop if is_as_short else await self._replies.file.get(key)

    async def _fail_again(
        self, call: ModelCall, key: str, record: Record, entry: Entry, *, has_begun: bool
    ) -> None:
        """Raise the call's error, or wait to be stopped as before. Returns if that does not happen."""
        if isinstance(entry.value, BudgetError):
            entry.value.budget = list(self._own_budgets(call))[record["budget"]]
            entry.value.limit = record["limit"]
        if entry.value is not None:
            raise entry.value
        await self._clock.wait_to_be_stopped(1.1 * entry.seconds + PATIENCE)
        await self._put(self._key_of_stop(key), None)
        if has_begun:
            self.outages[key] = "The flow read further into a stream than it had before."
            raise IncompleteReplyError(self.outages[key], retryable=True)

    async def _record_call(
        self, call: ModelCall, request: RoutedRequest, send: Send, key: str
    ) -> ResponseStream:
        began = anyio.current_time()
        deadline = anyio.current_effective_deadline()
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
                        await self._pay(meter.tally())
                        if delays and item.request.model is not request.model:
                            self.outages[key] = (
                                f"{request.model.name} had an outage, and its fallback answered."
                            )
                        else:
                            await self._keep_reply(
                                key, item, meter.tally(), pieces, anyio.current_time() - began
                            )
                    yield item
        except BaseException as error:
            if not answered:
                now = anyio.current_time()
                await self._pay(meter.tally())
                self.replies_used[key] = meter.total
                record = {
                    "kind": "failure",
                    "said": pieces,
                    "seconds": now - began,
                    **meter.tally().to_dict(),
                }
                if isinstance(error, Exception):
                    await self._note_failure(call, key, error, record)
                elif delays:
                    self.outages[key] = "A call was stopped while it waited for its provider to recover."
                else:
                    self._stopped[self._key_of_stop(key)] = {
                        **record,
                        "error": None,
                        "at_deadline": now >= deadline,
                    }
            raise

    async def _keep_reply(
        self, key: str, response: Response, spent: Tally, pieces: list[str], took: float
    ) -> None:
        if not spent.usage.requests:  # A journal has answered, and has counted it.
            spent = Tally(response.message.usage or Usage(requests=1))
        self.replies_used[key] = spent.usage
        fields = entries.describe_reply(response.message, spent, pieces, [])
        await self._put(key, {"kind": "reply", **fields, "took": took, "price": _price_of(response.request)})
        self.outages.pop(key, None)

    async def _note_failure(self, call: ModelCall, key: str, error: Exception, record: Record) -> None:
        if isinstance(error, BudgetError):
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
        if step.kind == "steers" or step.repeatable:
            return await inner()
        is_embedding = step.kind == "embedding"
        what = [step.kind, step.server, step.request]
        if is_embedding:
            key = keys.digest(self._scope.era, what)
        else:
            key = await self._effects.key_of(what, self.place_of(current()))
        record = await self._replies.file.get(key)
        if record is not None:
            self.effects_replayed += not is_embedding
            spent = self._decoded(record).spent
            await self._count(current(), current_context().meters, spent, record["took"])
            return StepResult(record["value"], Tally(spent.usage, charged=Usage()))
        began = anyio.current_time()
        try:
            result = await inner()
        except Exception as error:
            if is_not_the_flows_fault(error):
                self.outages[keys.digest(what)] = describe(error)
            raise
        self.outages.pop(keys.digest(what), None)
        await (self._pay(result.spent) if is_embedding else self._effects.note_columns(what))
        if is_embedding or not result.spent.usage.requests:  # Otherwise an edit to a prompt would go unseen.
            took = anyio.current_time() - began
            await self._put(
                key, {"kind": "value", "value": result.value, **result.spent.to_dict(), "took": took}
            )
        return result

    # Tool calls

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        what = ["tool", run.call.name, run.args]
        if run.tool is None or run.tool.repeatable or is_resumable(run.tool):
            await inner()
            self.outages.pop(keys.digest(what), None)
            if run.error is not None and is_not_the_flows_fault(run.error):
                self.outages[keys.digest(what)] = f"{run.call.name} met {describe(run.error)}"
            return
        key = await self._effects.key_of(what, self.place_of(run))
        record = await self._replies.file.get(key)
        if record is None or (self._scope.retries_tools and _was_interrupted(record)):
            record = await self._record_tool(run, key, what, inner)
        else:
            await self._replay_tool(run, record)
        if _was_interrupted(record):
            self.outages[key] = (
                f"{run.call.name} was interrupted by a stop or an outage, and may have had its effect. Only "
                "--retry-failed runs it again."
            )

    async def _replay_tool(self, run: ToolRun, record: Record) -> None:
        self.effects_replayed += 1
        entry = self._decoded(record)
        if record["kind"] == "result":
            await self._count(run, run.context.meters, entry.spent, record["took"])
            tool_replay.give_recorded(run, self._without_older_state(run, entry, record["ended"]))
            if entry.changed:
                warn(tool_replay.describe_lost_change(run))
            return
        if record["kind"] == "failure":
            await self._clock.wait_to_be_stopped(entry.seconds + PATIENCE)
        tool_replay.give(run, INTERRUPTED, failed=True)

    def _without_older_state(self, run: ToolRun, entry: Entry, ended: float) -> Entry:
        """A replay sets whole values. So of the calls in one reply, the one that ended last must win."""
        reply = id(_reply_of(run))
        state = {
            key: text for key, text in entry.state.items() if ended >= self._written.get((reply, key), 0)
        }
        self._written.update(dict.fromkeys(((reply, key) for key in state), ended))
        return attrs.evolve(entry, state=state)

    async def _record_tool(
        self, run: ToolRun, key: str, what: Any, inner: Callable[[], Awaitable[None]]
    ) -> Record:
        if self._refusal is not None:  # It might act on a vote that the budget has cut short.
            raise self._refusal
        await self._replies.file.put_durably(key, {"kind": "start"})
        began = anyio.current_time()
        meter = Meter()
        run.update(meters=(*run.context.meters, meter))
        setup = tool_replay.setup_of(run)
        state_before = run.core.conversation.state.freeze()
        outages_before = set(self.outages)
        try:
            await inner()
        except anyio.get_cancelled_exc_class():
            self._stopped[key] = {"kind": "failure", "error": None, "seconds": anyio.current_time() - began}
            raise
        finally:
            await self._effects.note_columns(what)
        failed_in_outage = run.error is not None and is_not_the_flows_fault(run.error)
        flags = {
            "changed": tool_replay.setup_of(run) != setup,
            "outage": failed_in_outage or set(self.outages) > outages_before,
        }
        fields = entries.describe_result(run, meter.tally(), state_before) | entries.without_empty(flags)
        record = {"kind": "result", **fields, "took": anyio.current_time() - began, "ended": time.time()}
        await self._put(key, record)
        return record


def _was_interrupted(record: Record) -> bool:
    return record["kind"] != "result" or "outage" in record


def _reply_of(run: ToolRun) -> Message | None:
    return next((message for message in reversed(run.agent.messages) if message.role != "tool"), None)


def _rank(run: ToolRun) -> int:
    """How many calls just like this one come before it in its reply."""
    call = run.call
    reply = _reply_of(run)
    equal = [
        each.id
        for each in (reply.tool_calls if reply else ())
        if (each.name, each.args) == (call.name, call.args)
    ]
    return equal.index(call.id) if call.id in equal else 0


def _price_of(request: RoutedRequest) -> str | None:
    """The price that the user has given the model, if any."""
    price = getattr(request.model, "price", None)
    return repr(price) if isinstance(price, Price) else None


def _at_todays_price(spent: Tally, record: Record, request: RoutedRequest) -> Tally:
    if _price_of(request) in (None, record.get("price")) or record["kind"] != "reply":
        return spent
    usage = attrs.evolve(spent.usage, cost=getattr(request.model, "price", None), cache_savings=None)
    return Tally(usage, spent.charged)
