"""Writing down model replies and tool results, so that the same code can replay them."""

from __future__ import annotations

import json
import os
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio

from espy import keying
from espy.dispatch import INTERRUPTED, ToolRun
from espy.errors import BudgetError, ProviderError, ReplayError, StorageError
from espy.messages import Message, ToolCall
from espy.records import Entry, decode, describe_failure, limits_of
from espy.request import Request
from espy.runs import JOURNAL, Run, current
from espy.saving import DAMAGE
from espy.storage import RecordLog, read_records
from espy.usage import Usage
from espy.values import as_content

if TYPE_CHECKING:
    from espy.agent import Agent
    from espy.call import ModelCall
    from espy.tools import Tool

T = TypeVar("T")
VERSION = 1
_PATIENCE = 2.0  # Seconds, past the recorded ones, that a replay gives the code to stop a call again.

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


@contextmanager
def journal(path: str | os.PathLike[str] | JournalStore, *, live: bool = True) -> Iterator[None]:
    """Write down each model reply, tool start and tool result in the block, and replay those already there.

    The same code, run again, pays for nothing twice and goes on live from where it stopped. A tool that
    started and never finished replays as "interrupted, outcome unknown", unless it is `repeatable`.

    Args:
        path: The file, or a `JournalStore`.
        live: If false, nothing is written or called: a call with no record raises `ReplayError`.

    Raises:
        StorageError: The file is in use, damaged, of another kind or newer. It is left unchanged.
    """
    with ExitStack() as stack:
        if not isinstance(path, str | os.PathLike):
            book = Journal(path.read(), path if live else None, "The journal")
        elif live:
            log = stack.enter_context(RecordLog(path, "journal", VERSION))
            book = Journal(log.read(), _FileStore(log), log.path)
        else:
            book = Journal(read_records(path, "journal", VERSION), None, os.fspath(path))
        _FORKED.set(None)
        stack.callback(JOURNAL.reset, JOURNAL.set(book))
        yield


class _FileStore:
    def __init__(self, log: RecordLog) -> None:
        self.read, self.append, self._sync = log.read, log.append, log.sync

    async def flush(self) -> None:
        self._sync()  # Not in a thread: a cancellation here would leave a start with no tool behind it.


def _charge(run: Run | None, usage: Usage) -> None:
    if run is not None:
        run.charge(usage)
        for budget in run.budgets:
            budget.charge(usage)


class Journal:
    """The records of earlier runs, and the numbering that finds them again.

    A call's key is its place, its request, and how many such calls that place has made. A place is named
    by the forks and tool calls that lead to it, so it doesn't depend on which reply came first.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]], store: JournalStore | None, source: str) -> None:
        self._store, self._source = store, source
        self._counts: Counter[str] = Counter()
        self._known: dict[tuple[str, str], Entry] = {}
        self._unanswered: dict[str, list[str]] = {}  # By request, the keys of this run's calls that failed.
        self._retried: set[str] = set()  # The keys of failed calls that their run made again, with success.
        self._token = object()
        self.broken = False
        for number, record in enumerate(records, 1):
            try:
                self._known[record["kind"], record["key"]] = decode(record)
                self._retried.update(record.get("after", ()))
            except DAMAGE as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
                raise StorageError(
                    f"{source} is damaged at record {number}: {cause}. It was left unchanged."
                ) from error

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
        try:
            self._store.append({"kind": kind, "key": key, **fields})
        except (OSError, ValueError, TypeError) as error:
            self.broken = True
            raise StorageError(f"{self._source} could not be written: {error}.") from error

    def _recall(self, kind: str, key: str, run: Run | None, what: str) -> Entry | None:
        """The record, charged as it was the first time; or `None` if the call is to be made."""
        if (found := self._known.get((kind, key))) is not None:
            _charge(run, found.usage)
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
        budget would refuse it, nor if the code has itself tried again and paid for an answer.
        """
        while ("reply", key := self._next(stem)) not in self._known:
            failure = self._known.get(("failure", key))
            if failure is None or self._store is None or failure.budgets == limits_of(call):
                return key, failure
            if key not in self._retried:
                return key, None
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
            _charge(call, found.usage)
            await anyio.lowlevel.checkpoint()
            for piece in found.pieces if streamed else ():
                yield piece
            if isinstance(found.value, Message):
                yield found.value
                return
            if found.value is not None:
                self._unanswered.setdefault(stem, []).append(key)
                raise found.value
            await anyio.sleep(found.seconds + _PATIENCE)
        if self._store is None:
            last = request.messages[-1].text if request.messages else ""
            raise self._miss(f"a reply to the model call that ends with {last[:60]!r}")
        if self._known and call.budgets:
            await anyio.lowlevel.checkpoint()  # The replays beside this call are charged before it reserves.
        async with aclosing(self._record(call, stem, key, live)) as items:
            async for item in items:
                yield item

    async def _record(
        self, call: ModelCall, stem: str, key: str, live: AsyncGenerator[str | Message, None]
    ) -> AsyncGenerator[str | Message, None]:
        began, earlier, answered = time.monotonic(), self._unanswered.pop(stem, []), False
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
                        fields = {"message": item.to_dict(), "usage": call.meter.total.to_dict()}
                        answered = True
                        self._write("reply", key, **fields, **{k: v for k, v in extras.items() if v})
                    yield item
        except BaseException as error:
            is_failure = isinstance(error, ProviderError | BudgetError)
            if not answered and (is_failure or not isinstance(error, Exception)):
                self._unanswered.setdefault(stem, []).extend([*earlier, key])
                about = describe_failure(error, call) if is_failure else {"error": None}
                about |= {"said": said, "seconds": round(time.monotonic() - began, 3)}
                with suppress(StorageError):  # Nothing paid for is lost, and a cancellation must go on.
                    self._write("failure", key, **about, usage=call.meter.total.to_dict())
            raise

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

    async def start_tool(
        self, run: Run, call: ToolCall, tool: Tool[..., Any] | None
    ) -> tuple[Any, bool] | None:
        """Give the run its place. Returns the recorded result and whether it failed, or `None` to run it."""
        key = run.place = self._next(keying.of_call(run.place, call))
        if self._is_lost(key, tool):
            return INTERRUPTED, True
        if self._store is None and ("start", key) in self._known and ("result", key) not in self._known:
            return None  # A sub-agent that paused: its own calls replay up to the pause.
        if found := self._recall("result", key, run, f"this call of {call.name}"):
            return found.value, found.failed
        if self._store is not None:
            self._write("start", key, tool=call.name)
            if tool is not None and not tool.repeatable:
                await self._store.flush()
        return None

    def end_tool(self, run: Run, result: Any, failed: bool) -> None:
        if self._store is None:
            return
        content = as_content(result)
        # Listeners get a replayed value back as JSON, where that shows the model the very same text.
        try:
            is_json = not isinstance(result, str) and as_content(json.loads(content)) == content  # type: ignore[arg-type]
        except (ValueError, TypeError, RecursionError):
            is_json = False
        stored = Message("tool", content).to_dict()["content"]
        self._write(
            "result", run.place, content=stored, json=is_json, error=failed, usage=run.meter.total.to_dict()
        )
