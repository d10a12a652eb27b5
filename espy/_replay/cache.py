"""`with cache(path):`, a wrapper that reuses model replies and embeddings between experiments."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, closing, contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio

from espy._agent.saving import DAMAGE, load_message
from espy._engine import steps
from espy._engine.context import current
from espy._engine.output_limit import given_limit
from espy._engine.steps import ModelStep, OtherStep, Paid, Reply, ToolStep
from espy._replay import keys
from espy._replay.block import Block
from espy._replay.cache_file import CacheFile
from espy._replay.places import PlacingWrapper
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Model, Request, Schema
from espy._values.usage import Tally, Usage
from espy.providers.model import destination_of

T = TypeVar("T")


def cache(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Keep each model reply and embedding of the block in a file, and reuse those that are already there.

    Any number of processes may share the file. Identical requests are told apart by their fork's place, so
    the samples of a vote stay distinct. A hit counts in `agent.usage`, and in no budget. Tools always run.

    Raises:
        StorageError: The file is not an espy cache, or is damaged or newer. It is left unchanged.
    """
    return Block("cache", _opened(os.path.expanduser(path)))


@contextmanager
def _opened(path: str) -> Iterator[None]:
    with closing(CacheFile(path)) as file, steps.attached(Cache(file)):
        yield


@contextmanager
def section(name: Any, *, afresh: bool = False) -> Iterator[None]:
    """Give the block replies of its own, such as a batch's item or an evaluation's repeat needs.

    `name` is JSON values. What the block gets depends on the names of its sections, and not on what ran
    before it. With `afresh`, it asks the model again, and its replies take the place of the stored ones.
    With no cache open, this does nothing.
    """
    outer = steps.find(Cache)
    if outer is None:
        yield
        return
    with steps.attached(Cache(outer.file, keys.digest(outer.section, name), afresh or outer.afresh)):
        yield


class Cache(PlacingWrapper):
    """Answers each request that the file has a reply to, and stores the other replies."""

    depth = 10  # Inside the journal, which then records a hit as it does any reply.

    def __init__(self, file: CacheFile, section: str = "", afresh: bool = False) -> None:
        super().__init__()
        self.file = file
        self.section = section
        self.afresh = afresh
        self._counts: Counter[str] = Counter()
        self._keys: WeakKeyDictionary[ModelStep, str] = WeakKeyDictionary()

    def stays_after_fork(self) -> bool:
        return True  # The file opens a new connection there.

    def request_made(self, call: ModelStep, request: Request) -> None:
        # Work that prepares a request, such as a summary, is shared by items, whichever of them comes first.
        section = "" if call.preparing else self.section
        stem = keys.digest(section, self.place_of(call), _describe_model(call.model), _describe(request))
        self._counts[stem] += 1
        self._keys[call] = f"{stem}.{self._counts[stem]}"

    async def tool_call(self, run: ToolStep, inner: Callable[[], Awaitable[None]]) -> None:
        self.move(run, keys.of_call(self.place_of(run), run.call))  # Two calls may each ask a sub-agent.
        await inner()

    async def model_call(self, call: ModelStep, request: Request, inner: Callable[[], Reply]) -> Reply:
        key = self._keys.pop(call)
        # Other items may have been built on shared work, such as a summary, so a retry leaves that alone.
        afresh = self.afresh and not call.preparing
        stored = self._decoded(await self.file.get(key), load_message)
        reply = None if afresh else stored
        if reply is not None and _is_worth_keeping(reply, request, call.model):
            call.replayed = True
            call.reused = reply.usage or Usage(requests=1)
            call.count(call.reused, Usage())
            await anyio.lowlevel.checkpoint()
            if call.streamed:
                yield reply.text
            yield reply
            return
        async with aclosing(inner()) as items:
            async for item in items:
                if isinstance(item, Message) and _is_worth_keeping(item, request, call.model):
                    await self.file.put(key, item.to_dict(), replace=stored is not None)
                yield item

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[Paid]]) -> Paid:
        if step.kind != "embedding":
            return await inner()
        key = keys.digest(step.kind, step.server, step.request)
        paid = self._decoded(await self.file.get(key), _load_paid)
        if paid is None:
            paid = await inner()
            await self.file.put(key, {"value": paid.value, "usage": paid.spent.usage.to_dict()})
            return paid
        run = current()
        if run is not None:
            run.count(paid.spent.usage, paid.spent.charged)
        return paid

    def _decoded(self, stored: Any, decode: Callable[[Any], T]) -> T | None:
        try:
            return None if stored is None else decode(stored)
        except DAMAGE as error:
            raise self.file.damaged(error) from error


def _load_paid(stored: Any) -> Paid:
    return Paid(stored["value"], Tally(Usage.from_dict(stored["usage"]), charged=Usage()))


def _is_worth_keeping(reply: Message, request: Request, model: Model) -> bool:
    """An empty reply is not, but for Claude's after a tool. Nor is one that a default limit has cut."""
    if reply.finish_reason == "length" and not given_limit(request, model):
        return False
    follows_tool = bool(request.messages) and request.messages[-1].role == "tool"
    return bool(reply.text.strip() or reply.tool_calls or (follows_tool and "claude" in model.name))


def _describe_model(model: Model) -> list[Any]:
    fallbacks = [_describe_model(each) for each in getattr(model, "fallback", None) or ()]
    return [
        model.name,
        destination_of(model),
        keys.params_of(getattr(model, "params", None) or {}),
        fallbacks,
    ]


def _describe(request: Request) -> list[Any]:
    """All of a request that can change its reply. A journal's key is looser, to outlast upgrades."""
    return [
        request.system,
        keys.of_history(request.messages),
        [_digest_of(schema) for schema in request.tools],
        request.tool_choice,
        request.output and _digest_of(request.output),
        keys.params_of(request.params),
        request.hints.get("stop"),
    ]


def _digest_of(schema: Schema) -> str:
    memo = memo_of(schema)
    if "cache" not in memo:
        # The order of the fields is the order in which the model writes them, so it is not sorted away.
        memo["cache"] = keys.digest(schema.name, schema.description, repr(schema.parameters))
    digest: str = memo["cache"]
    return digest
