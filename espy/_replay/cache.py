"""`with cache(path):`, a wrapper that reuses model replies and embeddings between experiments."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import anyio

from espy._agent.saving import DAMAGE, load_message
from espy._engine import wrappers
from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._engine.run import count, current_context
from espy._engine.tool_call import ToolRun
from espy._engine.wrappers import OtherStep, StepResult, Wrapper
from espy._layers.output_limit import given_limit
from espy._replay import keys
from espy._replay.block import NoDecorator
from espy._replay.cache_file import CacheFile
from espy._replay.places import PlacingWrapper
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Model, Request, Schema
from espy._values.usage import Tally, Usage
from espy.providers.model import destination_of

T = TypeVar("T")
_LOOKUP = "cache_lookup"  # The extension that holds a request's `_Lookup`.


def cache(path: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Keep each model reply and embedding of the block in a file, and reuse those that are already there.

    Any number of processes may share the file. Identical requests are told apart by their fork's place, so
    the samples of a vote stay distinct. A hit counts in `agent.usage`, and in no budget. Tools always run.

    Raises:
        StorageError: The file is not an espy cache, or is damaged or newer. It is left unchanged.
    """
    return NoDecorator("cache", _opened(os.path.expanduser(path)))


@contextmanager
def _opened(path: str) -> Iterator[None]:
    with closing(CacheFile(path)) as file, wrappers.attached(Cache(file)), wrappers.attached(CacheKeys()):
        yield


@contextmanager
def section(name: Any, *, afresh: bool = False) -> Iterator[None]:
    """Give the block replies of its own, such as a batch's item or an evaluation's repeat needs.

    `name` is JSON values. What the block gets depends on the names of its sections, and not on what ran
    before it. With `afresh`, it asks the model again, and its replies take the place of the stored ones.
    With no cache open, this does nothing.
    """
    outer = wrappers.find(CacheKeys)
    if outer is None:
        yield
        return
    with wrappers.attached(CacheKeys(keys.digest(outer.section, name), afresh or outer.afresh)):
        yield


class _Lookup(NamedTuple):
    key: str
    afresh: bool


class CacheKeys(PlacingWrapper):
    """Gives each request its key in the cache. Identical requests at one place are numbered."""

    depth = -2  # Outside a journal and an evaluation, since the requests that they answer must count too.

    def __init__(self, section: str = "", afresh: bool = False) -> None:
        super().__init__()
        self.section = section
        self.afresh = afresh
        self._counts: Counter[str] = Counter()

    def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        # Work that prepares a request, such as a summary, is shared by items, whichever of them comes first.
        # Other items may have been built on it, so a retry leaves it alone.
        is_shared = call.context.preparing
        section = "" if is_shared else self.section
        stem = keys.digest(section, self.place_of(call), *describe(request))
        self._counts[stem] += 1
        lookup = _Lookup(f"{stem}.{self._counts[stem]}", afresh=self.afresh and not is_shared)
        return send(request.extended(_LOOKUP, lookup))

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        self.move(run, keys.of_call(self.place_of(run), run.call))  # Two calls may each ask a sub-agent.
        await inner()


class Cache(Wrapper):
    """Answers each request that the file has a reply to, and stores the other replies."""

    depth = 1  # Inside the journal, which then records a hit as it does any reply.

    def __init__(self, file: CacheFile) -> None:
        self.file = file

    def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        lookup: _Lookup | None = request.extensions.get(_LOOKUP)
        # It has none if the call began in another thread just as the block ended.
        return send(request) if lookup is None else self._answer(call, request, send, lookup)

    async def _answer(
        self, call: ModelCall, request: RoutedRequest, send: Send, lookup: _Lookup
    ) -> ResponseStream:
        stored = self._decoded(await self.file.get(lookup.key), load_message)
        if stored is not None and not lookup.afresh and _is_worth_keeping(stored, request, request.model):
            call.note_replay()
            count(request.meters, stored.usage or Usage(requests=1), charged=Usage())
            await anyio.lowlevel.checkpoint()
            if request.streamed:
                yield stored.text
            yield Response(stored, request)
            return
        async with aclosing(send(request)) as items:
            async for item in items:
                if isinstance(item, Response) and _is_worth_keeping(
                    item.message, request, item.request.model
                ):
                    await self.file.put(lookup.key, item.message.to_dict(), replace=stored is not None)
                yield item

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[StepResult]]) -> StepResult:
        if step.kind != "embedding":
            return await inner()
        key = keys.digest(step.kind, step.server, step.request)
        result = self._decoded(await self.file.get(key), _load_result)
        if result is None:
            result = await inner()
            await self.file.put(key, {"value": result.value, "usage": result.spent.usage.to_dict()})
            return result
        count(current_context().meters, result.spent.usage, result.spent.charged)
        return result

    def _decoded(self, stored: Any, decode: Callable[[Any], T]) -> T | None:
        try:
            return None if stored is None else decode(stored)
        except DAMAGE as error:
            raise self.file.damaged(error) from error


def _load_result(stored: Any) -> StepResult:
    return StepResult(stored["value"], Tally(Usage.from_dict(stored["usage"]), charged=Usage()))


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


def describe(request: RoutedRequest) -> list[Any]:
    """All of a request that can change its reply. A journal's key is looser, to outlast upgrades."""
    return [_describe_model(request.model), _describe_content(request)]


def _describe_content(request: Request) -> list[Any]:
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
