"""Running one item on a fresh fork, under a journal of its own. A Temporal worker does the same."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import attrs

from espy import (
    Agent,
    AuthError,
    Budget,
    BudgetError,
    MissingExtraError,
    PartialStream,
    Paused,
    ProviderError,
    RateLimitError,
    ReplayError,
    StorageError,
    Stream,
    Usage,
)
from espy._engine.run import Meter
from espy._values.usage import Tally
from espy.batch.recording import Recording
from espy.batch.rows import describe, encode

Action: TypeAlias = Callable[[Agent, Any], Awaitable[Any]]
Entry: TypeAlias = dict[str, Any]

EVALUATION = contextvars.ContextVar[Callable[[int], Entry] | None]("espy.evaluation", default=None)
"""While an evaluation submits a batch, this gives what a worker needs to know of the item at an index."""


def name_of(action: Action) -> str:
    """`file.py:name`, as the command line would give it. Raises `TypeError` if it is no action."""
    shape = "Write it as `async def solve(agent, item)`."
    if not callable(action) or isinstance(action, type):
        raise TypeError(f"The action is not an async function, but {type(action).__name__}. {shape}")
    inner: Any = inspect.unwrap(getattr(action, "func", action))
    file = os.path.basename(getattr(inner, "__globals__", {}).get("__file__") or "")
    name = f"{file}:{getattr(inner, '__qualname__', type(inner).__name__)}".removeprefix(":")
    try:
        inspect.signature(action).bind(None, None)
    except TypeError:
        raise TypeError(f"{name} does not take an agent and an item. {shape}") from None
    return name


def spent_in(entries: Sequence[Entry]) -> Tally:
    """What an item had spent when these entries were written."""
    return Tally.from_dict(next((entry for entry in reversed(entries) if "usage" in entry), {}))


class ItemJournal:
    """One item's `JournalStore`. Subclasses say where its entries go.

    An entry holds one of the engine's records, or what the item has spent so far. Or it marks a side effect,
    or that the item is a retry.
    The job charges the whole sum when it starts, so a record's own usage is kept as `prepaid`. If each
    were charged as it replayed, other items could spend the same part of the budget first.

    Attributes:
        budgets: The job's budgets, whose end it watches for.
        meter: What the item has spent in this run.
        exhausted: The budget that has refused the item a call or cut a reply short, if any.
    """

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self.exhausted: Budget | None = None
        self._earlier = spent_in(self.entries)
        self.budgets: Sequence[Budget] = ()
        self.meter = Meter()

    def save(self, entry: Entry) -> None:
        """Keep one more entry."""
        self.entries.append(entry)

    async def sync(self) -> None:
        """Return once the entries would survive the loss of this machine."""
        raise NotImplementedError

    @property
    def spent(self) -> Tally:
        """What the item has spent, in this run and earlier ones."""
        now = self.meter.tally()
        return self._earlier + now if self._earlier.usage.requests else now

    @property
    def is_retry(self) -> bool:
        return any("retry" in entry for entry in self.entries)

    @property
    def ticket(self) -> Entry | None:
        """The workflow that has the item, and its share of the budget, if it is with Temporal."""
        return self.entries[-1].get("ticket") if self.entries else None

    @property
    def has_effects(self) -> bool:
        return any("effect" in entry for entry in self.entries)

    def read(self) -> Iterator[Mapping[str, Any]]:
        return (entry["record"] for entry in self.entries if "record" in entry)

    def append(self, record: Mapping[str, Any]) -> None:
        kind = record["kind"]
        error = record.get("error")
        # The job may be resumed with a larger budget. So start no tool once the budget has run out: it
        # might act on an incomplete vote.
        if self.exhausted and kind == "start":
            raise self.refusal()
        entry = self.spent.to_dict()
        if not (self.exhausted and error):
            kept = dict(record)
            prepaid = {name: kept.pop(name) for name in ("usage", "charged") if name in kept}
            entry["record"] = {**kept, "prepaid": prepaid} if prepaid else kept
        self.save(entry)

    async def flush(self) -> None:
        self.save({"effect": True})
        await self.sync()

    def notice(self, error: BudgetError) -> None:
        """Set `exhausted` if the error comes from one of the job's budgets, and not from the action's own."""
        self.exhausted = next((each for each in self.budgets if each is error.budget), self.exhausted)

    def refusal(self) -> BudgetError:
        return BudgetError(f"{self.exhausted!r} has run out.", budget=self.exhausted)

    def for_retry(self, *, whole: bool) -> list[Entry]:
        """The entries that a retry replays.

        Unless `whole` is set, they end at the last side effect, as a later reply may be why the item failed.
        """
        last = max((n for n, entry in enumerate(self.entries) if "effect" in entry), default=-1)
        kept = []
        for n, entry in enumerate(self.entries):
            ends_tool = last >= 0 and entry.get("record", {}).get("kind") == "result"
            if ("record" in entry or "effect" in entry) and (whole or n <= last or ends_tool):
                kept.append(
                    {name: value for name, value in entry.items() if name not in ("usage", "charged")}
                )
        return kept


@attrs.frozen
class Outcome:
    """How an item ended: with a `result` in JSON, with an `error`, or unfinished and with a `stop`.

    Attributes:
        kept: What a retry of a failed item is to replay.
        stop: Why no item can go on: a wrong key, say, or the end of the budget. With an `error` too, the
            fault may be the job's or this item's alone.
        fork: The agent that the item ran on, and `cause` the exception behind `error`, if they are here.
    """

    spent: Tally
    result: bytes | None = None
    error: str | None = None
    kept: Sequence[Entry] = ()
    stop: Exception | None = None
    fork: Agent | None = None
    cause: BaseException | None = None


@attrs.frozen
class Runner:
    """An action, and the agent whose forks run it."""

    action: Action
    agent: Agent
    timeout: float | None
    recording: Recording = attrs.field(factory=Recording)

    async def run(
        self, item: Any, store: ItemJournal, budget: Budget | None, *, index: int = 0, listeners: Any = ()
    ) -> Outcome:
        """Run one item."""
        budgets = [each for each in dict.fromkeys((budget, self.agent.budget)) if each is not None]
        unpriced = self._unpriced(budgets)
        if unpriced:
            return Outcome(store.spent, stop=unpriced)
        fork = None
        try:
            with self.recording.item(index, item, store, store.notice, store.meter, afresh=store.is_retry):
                # In a copy of the context it counts as a first fork, so earlier items don't change its seed.
                fork = contextvars.copy_context().run(self.agent.fork)
                store.budgets = budgets
                if len(budgets) < 2:
                    fork.budget = budget or fork.budget
                    result = await self._act(fork, item, listeners)
                else:  # An agent has one budget, but is also held to those of the actions around it.
                    payer = Agent(None, fork.model, budget=budget)
                    result = await payer.do_action(lambda _: self._act(fork, item, listeners))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # An item also gets this error by awaiting a task that was cancelled. That is its own failure.
            if isinstance(error, asyncio.CancelledError) and _is_being_cancelled():
                raise
            if isinstance(error, BudgetError):
                store.notice(error)
            if store.exhausted:
                return Outcome(store.spent, stop=store.refusal())
            # A 403 or 404 usually means a wrong key or model, which would stop every item. But some
            # gateways refuse a single prompt with it, so the runner waits to see if other items succeed.
            doubt = error if isinstance(error, ProviderError) and error.status in (403, 404) else None
            if doubt is not None and doubt.code == "insufficient_quota":
                doubt = None
            if isinstance(error, ReplayError) and self.recording.offline:
                return Outcome(store.spent, stop=error)
            if doubt is None and stops_all(error):
                return Outcome(store.spent, stop=error)
            kept = store.for_retry(whole=False)
            return Outcome(store.spent, error=_explain(error), kept=kept, stop=doubt, fork=fork, cause=error)
        if store.exhausted:  # A vote or a search has returned a result without all of its calls.
            return Outcome(store.spent, stop=store.refusal())
        try:
            return Outcome(store.spent, result=encode(result), fork=fork)
        except (TypeError, ValueError) as error:
            why = (
                f"TypeError: The result is not JSON ({error}). Return text, numbers, lists, dicts, or attrs, "
                "dataclass or pydantic values; --retry-failed then reuses this item's model replies."
            )
            return Outcome(store.spent, error=why, kept=store.for_retry(whole=True), fork=fork)

    async def _act(self, fork: Agent, item: Any, listeners: Any) -> Any:
        result = await fork.do_action(self.action, item, timeout=self.timeout, listeners=listeners)
        if not isinstance(result, Stream | PartialStream):
            return result
        async with result:
            async for _ in result:
                pass
        return result.text if isinstance(result, Stream) else result.value

    def _unpriced(self, budgets: Sequence[Budget]) -> ValueError | None:
        if all(budget.usd is None for budget in budgets):
            return None
        price = getattr(self.agent.model, "price", None)
        if price is not None and price.cost(Usage(requests=1)) is not None:
            return None
        return ValueError(
            f"A budget in dollars needs the price of {self.agent.model.name}, which is not known. Limit "
            "tokens instead, or give the agent a CompletionModel(..., price=Price(input=1, output=4))."
        )


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def stops_all(error: BaseException) -> TypeGuard[Exception]:
    """Whether the fault lies with the job, so that every other item would meet it too."""
    if isinstance(error, MissingExtraError):
        return True
    if isinstance(error, StorageError):
        return str(error).startswith(("The journal", "The cache"))
    if not isinstance(error, ProviderError):
        return isinstance(error, TypeError) and str(error).startswith("An action must be async")
    is_about_quota = error.status in (402, 429) or error.code == "insufficient_quota"
    out_of_credit = is_about_quota and not (error.retryable or isinstance(error, RateLimitError))
    unreachable = error.code == "connection_error" and error.usage is not None
    return isinstance(error, AuthError) or out_of_credit or unreachable


def _explain(error: BaseException) -> str:
    if isinstance(error, ReplayError) and error.tool:
        problem = describe(error).rpartition(" To go on, ")[0] or describe(error)
        return f"{problem} To run the item's tools afresh, delete its journal, OUTPUT.espy/INDEX.jsonl."
    if not isinstance(error, Paused):
        return describe(error)
    return (
        f"Paused: {', '.join(call.name for call in error.calls)} awaits approval, and a batch has nobody to "
        "ask. Allow or deny the call in the ToolStart listener, or catch Paused in the action."
    )
