"""Writing down model replies and tool results, so that the same code can replay them."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio

from espy._agent.saving import DAMAGE
from espy._engine.context import Run, current, next_number
from espy._engine.tool_call import INTERRUPTED, ToolRun
from espy._replay import keys as keying
from espy._replay.records import (
    Entry,
    decode,
    describe_content,
    describe_failure,
    describe_result,
    describe_usage,
    limits_of,
    seconds_run,
)
from espy._values.messages import Content, Message, ToolCall
from espy._values.request import Request
from espy._values.usage import Usage
from espy.errors import BudgetError, ProviderError, ReplayError, StorageError

if TYPE_CHECKING:
    from espy._agent.agent import Agent
    from espy._engine.model_call import ModelCall
    from espy._tools.tool import Tool

T = TypeVar("T")
VERSION = 1
_QUIET_ROUNDS = 20  # Of the event loop. A replayed step takes two or three.
_PATIENCE = 2.0  # Seconds, past the recorded ones, that a replay gives the code to stop a call again.
_CHANGE_IT_ELSEWHERE = "Make the change in a ToolEnd listener, or in a repeatable tool."

# How many forks of each agent this task has made since it last began an action or a call.
_FORKED: ContextVar[Mapping[str, int] | None] = ContextVar("espy.forked", default=None)


class JournalStore(Protocol):
    """Somewhere other than a file to keep a journal's records, which are JSON objects."""

    def read(self) -> Iterable[Mapping[str, Any]]:
        """The records of earlier runs, in order."""

    def append(self, record: Mapping[str, Any]) -> None:
        """Keep one more."""

    async def flush(self) -> None:
        """Return once all records would survive a crash. Awaited before a tool that isn't repeatable."""


class Journal:
    """The records of earlier runs, and the numbering that finds them again.

    A call's key is its place, its request, and how many such calls that place has made. A place is named
    by the forks and tool calls that lead to it, so it doesn't depend on which reply came first.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]], store: JournalStore | None, source: str) -> None:
        _FORKED.set(None)
        self._store, self._source = store, source
        self._counts: Counter[str] = Counter()
        self._known: dict[tuple[str, str], Entry] = {}
        self._unanswered: dict[str, list[str]] = {}  # By request, the keys of this run's calls that failed.
        self._retried: set[str] = set()  # The keys of failed calls that their run made again, with success.
        self._standing: set[str] = set()  # Those of failed calls that a side effect may have depended on.
        self._failed: dict[str, tuple[int, set[int]]] = {}  # This run's: when, and inside which runs.
        self._unmet: dict[str, str] = {}  # By key, the earlier runs' tools that this one has yet to meet.
        self._unchanged = ""  # A replayed tool whose change to its agent is missing from this run.
        self._replays = 0
        self._token = object()
        self.broken = self._closed = False
        for number, record in enumerate(records, 1):
            try:
                self._known[record["kind"], record["key"]] = decode(record)
                self._retried.update(record.get("after", ()))
                self._standing.update(record.get("despite", ()))
                if record["kind"] == "start":
                    self._unmet[record["key"]] = record.get("tool", "")
            except DAMAGE as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
                raise StorageError(
                    f"{source} is damaged at record {number}: {cause}. It was left unchanged."
                ) from error
        self._caught_up = -1 if self._known else 0  # The count of replays when they last stood still.

    def close(self) -> None:
        """A stream or a task that outlives the block goes on, unrecorded."""
        self._closed = True

    def _charge(self, run: Run | None, entry: Entry) -> None:
        self._replays += 1
        if run is not None:
            run.charge(entry.usage)
            for budget in run.budgets:
                budget.charge(entry.charged or entry.usage)

    async def _catch_up(self) -> None:
        """Let the forks that are replaying go first, or a live call could spend what they have spent."""
        while (count := self._replays) != self._caught_up:
            for _ in range(_QUIET_ROUNDS):
                await anyio.lowlevel.checkpoint()
            if count == self._replays:
                self._caught_up = count

    def _note_failure(self, key: str, run: Run) -> None:
        self._failed[key] = next_number(), {each.number for each in run.lineage()}

    def _built_on(self, run: Run) -> list[str]:
        """The failures that this tool call may follow from: all but those of the branches beside it."""
        own = {each.number for each in run.lineage()}
        keys = [key for key, (when, around) in self._failed.items() if all(n > when for n in own - around)]
        for key in keys:
            del self._failed[key]
        return keys

    def _next(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}.{self._counts[stem]}"

    def _own_place(self, agent: Agent) -> str:
        return agent._place[1] if agent._place and agent._place[0] is self._token else agent.name or ""

    def place_fork(self, parent: Agent) -> tuple[object, str]:
        """Number the forks that one task makes in a row.

        Which task forks first, or takes which job, differs from run to run. So other forks share a place,
        where their requests tell them apart.
        """
        run, forked = current(), _FORKED.get() or {}
        stem = keying.digest(run.place if run else "", self._own_place(parent))
        number = forked.get(stem, 0) + 1
        _FORKED.set({**forked, stem: number})
        return self._token, f"{stem}.{number}"

    def place_of(self, run: Run) -> str:
        _FORKED.set(None)
        place = run.place
        if run.parent is None or run.parent.agent is not run.agent or not place:
            place = keying.digest(place, self._own_place(run.agent))
        if isinstance(run, ToolRun):  # Two conversations may have a call with the same id and arguments.
            messages = list(run.agent.messages)
            while messages and messages[-1].role == "tool":
                messages.pop()
            place = keying.digest(place, keying.of_history(messages))
        return place

    def _write(self, kind: str, key: str, **fields: Any) -> None:
        assert self._store is not None
        if self._closed:
            return
        try:
            self._store.append({"kind": kind, "key": key, **fields})
        except (OSError, ValueError, TypeError) as error:
            self.broken = True
            raise StorageError(f"{self._source} could not be written: {error}.") from error

    def _recall(self, kind: str, key: str, run: Run | None, what: str) -> Entry | None:
        """The record, charged as it was the first time; or `None` if the call is to be made."""
        if (found := self._known.get((kind, key))) is not None:
            self._charge(run, found)
        elif self._store is None:
            raise self._miss(what)
        return found

    def _miss(self, what: str) -> ReplayError:
        return ReplayError(
            f"{self._source} has no record of {what}. The code, a prompt, a tool or the model has "
            "changed since it was recorded; record it again with live=True."
        )

    def _find_call(self, call: ModelCall, stem: str) -> tuple[str, Entry | None]:
        """The call's key, and the record to replay, if any.

        A failed call is made again, since its cause may have passed; but not offline, nor if the same
        budget would refuse it, nor if the code has itself tried again and paid for an answer. Nor if the code
        went on to a side effect: with another history, that would be a new call and would happen again.
        """
        while ("reply", key := self._next(stem)) not in self._known:
            failure = self._known.get(("failure", key))
            if failure is None or self._store is None or failure.budgets == limits_of(call):
                return key, failure
            if key not in self._retried:
                return key, failure if key in self._standing else None
            if failure.value is not None:
                return key, failure
        return key, self._known["reply", key]

    async def model_call(
        self, call: ModelCall, request: Request, live: AsyncGenerator[str | Message, None], streamed: bool
    ) -> AsyncGenerator[str | Message, None]:
        stem = keying.of_request(call.place, call.model, request)
        key, found = self._find_call(call, stem)
        if found is not None:
            call.replayed = True
            self._charge(call, found)
            await anyio.lowlevel.checkpoint()
            for piece in found.pieces if streamed else ():
                yield piece
            if isinstance(found.value, Message):
                yield found.value
                return
            self._note_failure(key, call)
            if found.value is not None:
                self._unanswered.setdefault(stem, []).append(key)
                raise found.value
            await anyio.sleep(found.seconds + _PATIENCE)
        if self._store is None:
            last = request.messages[-1].text if request.messages else ""
            raise self._miss(f"a reply to the model call that ends with {last[:60]!r}")
        if self._known and call.budgets:
            await self._catch_up()
        async with aclosing(self._record(call, stem, key, live)) as items:
            async for item in items:
                yield item

    async def _record(
        self, call: ModelCall, stem: str, key: str, live: AsyncGenerator[str | Message, None]
    ) -> AsyncGenerator[str | Message, None]:
        began, earlier, answered = time.perf_counter(), self._unanswered.pop(stem, []), False
        said: list[str] = []
        try:
            async with aclosing(live):
                async for item in live:
                    if isinstance(item, str):
                        said.append(item)
                    else:
                        extras = {
                            "pieces": [*map(len, said)] * ("".join(said) == item.text),
                            "after": earlier,
                        }
                        fields = {"message": item.to_dict(), **describe_usage(call)}
                        answered = True
                        self._write("reply", key, **fields, **{k: v for k, v in extras.items() if v})
                    yield item
        except BaseException as error:
            is_failure = isinstance(error, ProviderError | BudgetError)
            if not answered and (is_failure or not isinstance(error, Exception)):
                self._unanswered.setdefault(stem, []).extend([*earlier, key])
                about = describe_failure(error, call) if is_failure else {"error": None}
                self._write_failure(key, call, began, **about, said=said, **describe_usage(call))
            raise

    def _write_failure(self, key: str, run: Run, began: float, **fields: Any) -> None:
        self._note_failure(key, run)
        with suppress(StorageError):  # Nothing paid for is lost, and a cancellation must go on.
            self._write("failure", key, **fields, seconds=seconds_run(run, began))

    async def value(self, request: Any, live: Callable[[], Awaitable[tuple[T, Usage]]]) -> T:
        """The JSON result of some other paid request, such as an embedding."""
        run = current()
        key = self._next(keying.digest(run.place if run else "", request))
        if found := self._recall("value", key, run, "this embedding request"):
            result: T = found.value
        else:
            result, usage = await live()
            self._write("value", key, value=result, usage=usage.to_dict())
        return result

    def _is_lost(self, key: str, tool: Tool[..., Any] | None) -> bool:
        """Whether the tool started, never finished, and cannot safely be run again."""
        again = tool is not None and (tool._resumable or (tool.repeatable and self._store is not None))
        return ("start", key) in self._known and ("result", key) not in self._known and not again

    def knows_tool(self, place: str, call: ToolCall, tool: Tool[..., Any] | None) -> bool:
        stem = keying.of_call(place, call)
        key = f"{stem}.{self._counts[stem] + 1}"
        return ("result", key) in self._known or self._is_lost(key, tool)

    async def start_tool(self, run: ToolRun) -> tuple[Any, bool] | None:
        """Give the run its place. Returns the recorded result and whether it failed, or `None` to run it."""
        call, tool = run.call, run.tool
        key = run.place = self._next(keying.of_call(run.place, call))
        self._unmet.pop(key, None)
        approved = (
            keying.digest(run.approval.args) if run.approval and run.approval.args is not None else None
        )
        if (start := self._known.get(("start", key))) and start.value != approved:
            raise ReplayError(
                f"{self._source} says that {call.name} has already run with other arguments than are now "
                "approved. Approve the same ones, or use a new journal."
            )
        stopped = None if ("result", key) in self._known else self._known.get(("failure", key))
        if stopped and key in self._standing:  # Whatever stopped it must do so again.
            self._note_failure(key, run)
            await anyio.sleep(stopped.seconds + _PATIENCE)
        if self._is_lost(key, tool):
            return INTERRUPTED, True
        if self._store is None and ("start", key) in self._known and ("result", key) not in self._known:
            return None  # A sub-agent that paused: its own calls replay up to the pause.
        if (found := self._known.get(("result", key))) and found.changed:
            if tool is not None and tool.repeatable:
                return None
            self._unchanged = f"{call.name} changed its agent, which a replay cannot do again"
            warnings.warn(f"{self._unchanged}. {_CHANGE_IT_ELSEWHERE}", stacklevel=1)
        if found := self._recall("result", key, run, f"this call of {call.name}"):
            return found.value, found.failed
        if self._store is not None and not self._closed:
            has_effect = tool is not None and not tool.repeatable
            if has_effect and self._unchanged and call.name in self._unmet.values():
                raise ReplayError(
                    f"{call.name} was not run, since {self._source} says that it may have run already. "
                    f"This run went another way because {self._unchanged}. {_CHANGE_IT_ELSEWHERE}"
                )
            extras = {"approved": approved, "despite": has_effect and self._built_on(run)}
            self._write("start", key, tool=call.name, **{k: v for k, v in extras.items() if v})
            if has_effect:
                await self._store.flush()
        return None

    def stop_tool(self, run: ToolRun) -> None:
        if self._store is not None:
            self._write_failure(run.place, run, run.began, error=None)

    def end_tool(self, run: ToolRun, usage: Usage, *, changed: bool) -> None:
        if self._store is not None:
            run.record = describe_result(run, usage) | ({"changed": True} if changed else {})
            self._write("result", run.place, **run.record)

    def as_shown(self, run: ToolRun, content: Content) -> Content:
        """What the model is shown of a result that listeners may have rewritten to `content`.

        Given JSON in place of the object, they might write something else, and all that follows would be new.
        """
        if run.replayed and (found := self._known.get(("result", run.place))) and found.shown is not None:
            return found.shown
        if run.record and content != run.content and (run.error or not isinstance(run.result, str)):
            self._write("result", run.place, **run.record, shown=describe_content(content))
        return content
