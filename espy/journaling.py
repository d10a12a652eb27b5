"""Writing down model replies and tool results, so that the same code can replay them."""

from __future__ import annotations

import hashlib
import json
import os
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import anyio

from espy import errors
from espy.call import CutByBudgetError
from espy.dispatch import INTERRUPTED
from espy.errors import BudgetError, ProviderError, ReplayError, StorageError
from espy.messages import Message, ToolCall
from espy.request import Request
from espy.runs import JOURNAL, Run, current
from espy.storage import RecordLog, read_records
from espy.usage import Usage
from espy.values import as_content

if TYPE_CHECKING:
    from espy.agent import Agent
    from espy.call import ModelCall
    from espy.tools import Tool

T = TypeVar("T")
VERSION = 1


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
        stack.callback(JOURNAL.reset, JOURNAL.set(book))
        yield


class _FileStore:
    def __init__(self, log: RecordLog) -> None:
        self.read, self.append, self._sync = log.read, log.append, log.sync

    async def flush(self) -> None:
        self._sync()  # Not in a thread: a cancellation here would leave a start with no tool behind it.


def _digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _said(message: Message) -> str:
    """A digest of what a message says, whatever it cost."""
    if (digest := message._memo.get("journal")) is None:
        data = message.to_dict()
        said = ("role", "content", "name", "tool_calls", "tool_call_id", "is_error")
        digest = message._memo["journal"] = _digest([data.get(key) for key in said])
    return str(digest)


def _decode(record: Mapping[str, Any]) -> tuple[Any, Usage]:
    """A record's value as Python objects, and its usage."""
    kind, usage = record["kind"], Usage.from_dict(record.get("usage", {}))
    if kind == "reply":
        return (Message.from_dict(record["message"]), [int(size) for size in record.get("pieces", ())]), usage
    if kind == "result":
        content = Message.from_dict({"role": "tool", "content": record["content"]}).content
        return (
            json.loads(record["content"]) if record.get("json") else content,
            bool(record["error"]),
        ), usage
    if kind == "failure":
        cls = (
            CutByBudgetError
            if record["error"] == "CutByBudgetError"
            else getattr(errors, record["error"], None)
        )
        if not (isinstance(cls, type) and issubclass(cls, ProviderError | BudgetError)):
            cls = ProviderError
        error: Any = cls(record["text"])
        error.status = record.get("status")
        return error, usage
    return {"start": None, "value": record.get("value")}[kind], usage


class Journal:
    """The records of earlier runs, and the numbering that finds them again.

    A call's key is its place, its request, and how many such calls that place has made. A place is named
    by the forks and tool calls that lead to it, so it doesn't depend on which reply came first.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]], store: JournalStore | None, source: str) -> None:
        self._store, self._source = store, source
        self._counts: Counter[str] = Counter()
        self._known: dict[tuple[str, str], tuple[Any, Usage]] = {}
        self._token = object()
        self.broken = False
        for number, record in enumerate(records, 1):
            try:
                self._known[record["kind"], record["key"]] = _decode(record)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
                raise StorageError(f"{source} is damaged at record {number}: {error!r:.200}.") from error

    def _next(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}.{self._counts[stem]}"

    def _own_place(self, agent: Agent) -> str:
        return agent._place[1] if agent._place and agent._place[0] is self._token else agent.name or ""

    def place_fork(self, parent: Agent) -> tuple[object, str]:
        run = current()
        return self._token, self._next(_digest(run.place if run else "", self._own_place(parent)))

    def place_of(self, run: Run) -> str:
        if run.parent is not None and run.parent.agent is run.agent and run.place:
            return run.place
        return _digest(run.place, self._own_place(run.agent))

    def _write(self, kind: str, key: str, **fields: Any) -> None:
        assert self._store is not None
        try:
            self._store.append({"kind": kind, "key": key, **fields})
        except (OSError, ValueError) as error:
            self.broken = True
            raise StorageError(f"{self._source} could not be written: {error}.") from error

    def _recall(self, kind: str, key: str, run: Run | None, what: str) -> Any:
        """The recorded value, charged as it was the first time. Failures replay only when nothing is live."""
        found = self._known.get((kind, key))
        if found is None and self._store is None:
            found = self._known.get(("failure", key))
            if found is None:
                raise ReplayError(
                    f"{self._source} has no record of {what}. The code, a prompt, a tool or the model has "
                    "changed since it was recorded; record it again with live=True."
                )
        if found is None:
            return None
        if run is not None:
            run.charge(found[1])
            for budget in run.budgets:
                budget.charge(found[1])
        if isinstance(found[0], Exception):
            raise found[0]
        return found[0]

    async def model_call(
        self, call: ModelCall, request: Request, live: AsyncGenerator[str | Message, None], streamed: bool
    ) -> AsyncGenerator[str | Message, None]:
        schemas = [
            [s.name, s.description, s.parameters] if s else None for s in (*request.tools, request.output)
        ]
        params = {**getattr(call.model, "params", {}), **request.params}
        history = "".join(map(_said, request.messages))
        stem = _digest(
            call.place, call.model.name, request.system, history, schemas, request.tool_choice, params
        )
        key, last = self._next(stem), request.messages[-1].text if request.messages else ""
        if found := self._recall("reply", key, call, f"the model call that ends with {last[:60]!r}"):
            call.replayed, (reply, sizes), start = True, found, 0
            await anyio.lowlevel.checkpoint()
            for size in (sizes or [len(reply.text)]) if streamed else ():
                yield reply.text[start : (start := start + size)]
            yield reply
            return
        sizes = []
        try:
            async with aclosing(live):
                async for item in live:
                    if isinstance(item, str):
                        sizes.append(len(item))
                    else:
                        pieces = {"pieces": sizes} if sum(sizes) == len(item.text) and sizes else {}
                        self._write(
                            "reply", key, message=item.to_dict(), usage=call.meter.total.to_dict(), **pieces
                        )
                    yield item
        except (ProviderError, BudgetError) as error:
            about = {
                "error": type(error).__name__,
                "text": str(error),
                "status": getattr(error, "status", None),
            }
            self._write("failure", key, usage=call.meter.total.to_dict(), **about)
            raise

    async def value(self, request: Any, live: Callable[[], Awaitable[tuple[T, Usage]]]) -> T:
        """The JSON result of some other paid request, such as an embedding."""
        run = current()
        key = self._next(_digest(run.place if run else "", request))
        result: T | None = self._recall("value", key, run, "this embedding request")
        if result is None:
            result, usage = await live()
            self._write("value", key, value=result, usage=usage.to_dict())
        return result

    def _is_lost(self, key: str, tool: Tool[..., Any] | None) -> bool:
        """Whether the tool started, never finished, and cannot safely be run again."""
        again = tool is not None and (tool._resumable or (tool.repeatable and self._store is not None))
        return ("start", key) in self._known and ("result", key) not in self._known and not again

    def knows_tool(self, place: str, call: ToolCall, tool: Tool[..., Any] | None) -> bool:
        stem = _digest(place, call.to_dict())
        key = f"{stem}.{self._counts[stem] + 1}"
        return ("result", key) in self._known or self._is_lost(key, tool)

    async def start_tool(
        self, run: Run, call: ToolCall, tool: Tool[..., Any] | None
    ) -> tuple[Any, bool] | None:
        """Give the run its place. Returns the recorded result and whether it failed, or `None` to run it."""
        key = run.place = self._next(_digest(run.place, call.to_dict()))
        if self._is_lost(key, tool):
            return INTERRUPTED, True
        if self._store is None and ("start", key) in self._known and ("result", key) not in self._known:
            return None  # A sub-agent that paused: its own calls replay up to the pause.
        found: tuple[Any, bool] | None = self._recall("result", key, run, f"this call of {call.name}")
        if found is None and self._store is not None:
            self._write("start", key, tool=call.name)
            if tool is not None and not tool.repeatable:
                await self._store.flush()
        return found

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
