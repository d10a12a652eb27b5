"""Has a prefix that several requests share paid for once: it picks the marks, and the call that goes first.

Each model has a table of the prefixes that were sent to it lately. They are told apart by their content, so
forks, a batch's items and separate agents all find what they share. The table only guesses what the
provider has cached. A wrong guess costs money or a short wait, and never changes a reply.
"""

from __future__ import annotations

import time
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import aclosing
from itertools import pairwise
from typing import Any

import anyio
import attrs

from espy._concurrency import LOCK, Waiter, in_forked_child
from espy._engine.chain import ResponseStream, RoutedRequest, Send
from espy._engine.conversation import forks_part_after
from espy._engine.model_call import ModelCall
from espy._engine.run import Meter, Run
from espy._engine.turn_lock import BLOCKED_THREADS
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Request
from espy._values.tokens import estimate_tokens, size_of
from espy.errors import mark_unsent
from espy.providers.model import CompletionModel, cache_rules
from espy.providers.wires.caching import HINT, CachePlan, CacheRules

PATIENCE = 3.0  # Seconds that followers wait for a leader's reply to begin, besides the time to read.
_TOKENS_READ_A_SECOND = 10_000
_MOST_LEADERS = 3  # A call follows no more than this, or a wrong key would fail the calls one by one.
_LIFE = 290.0  # Seconds. The shortest-lived caches keep a prefix for five minutes after its last use.
_LAST_MESSAGES = 64  # How far from a request's end a shared part is looked for.
_MOST_PREFIXES = 8192
_SHARED_START = "shared_start"  # The extension that holds a request's `SharedStart`.


@attrs.define(eq=False)
class _Prefix:
    """The tools, the system prompt and the first `length` messages of some requests.

    Attributes:
        calls: How many calls began with it.
        cached_until: When the provider drops it, by `time.monotonic`.
        writer: The call in flight that is putting it in the cache.
        branch_of: For a branch's question that was left out of the cache, the prefix that it branched from.
        branches_go_on: Whether such a question was followed up, so that its siblings are worth caching.
    """

    length: int
    tokens: int
    calls: int = 0
    cached_until: float = 0.0
    writer: SharedStart | None = None
    branch_of: _Prefix | None = None
    branches_go_on: bool = False

    @property
    def is_cached(self) -> bool:
        return self.cached_until > time.monotonic()


_Table = OrderedDict[int, _Prefix]
_tables: weakref.WeakKeyDictionary[CompletionModel, _Table] = weakref.WeakKeyDictionary()
# By an agent's meter, which lasts as long as the agent: its latest long history, and that one's digests.
_History = tuple[tuple[Message, ...], tuple[int, ...]]
_histories: weakref.WeakKeyDictionary[Meter, _History] = weakref.WeakKeyDictionary()
in_forked_child(_histories.clear)
in_forked_child(_tables.clear)


def register(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Enter the request in its model's table, where the calls that share its start will find it."""
    start = _enter_in_table(call, request.model, request)
    return send(request if start is None else request.extended(_SHARED_START, start))


def wait_and_mark(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Wait for any call that is caching the request's start, and then mark what this one is to cache."""
    start = request.extensions.get(_SHARED_START)
    return send(request) if start is None else _send_marked(start, request, send)


async def _send_marked(start: SharedStart, request: RoutedRequest, send: Send) -> ResponseStream:
    try:
        await start.wait()
    except BaseException as error:
        mark_unsent(error)
        raise
    try:
        async with aclosing(send(start.planned(request))) as items:
            async for item in items:
                yield item
    finally:
        start.leave()


def _enter_in_table(call: Run, model: object, request: Request) -> SharedStart | None:
    """It returns `None` for a request that cannot be cached."""
    if not isinstance(model, CompletionModel):
        return None
    rules = cache_rules(model.name)
    if rules is None:
        return None
    # A long history takes longer to measure than to look up.
    if len(request.messages) <= _LAST_MESSAGES and size_of(request).estimate < rules.least_tokens:
        return None
    params = {**model.params, **request.params}
    extra_body = {**(model.params.get("extra_body") or {}), **(params.get("extra_body") or {})}
    if rules.mark and extra_body.get("cache_control", True) is None:  # The user has turned the marks off.
        return None
    *_, outermost = call.lineage()  # The forks inside one action share its agent's history.
    with LOCK:
        digests = _digests(outermost.core.meter, request.messages)
        path = _path(_tables.setdefault(model, _Table()), request, params, digests)
    # The leader may be waiting for a call that holds up a stream or a thread, so such a call follows none.
    may_wait = model.stagger and not call.context.held and not BLOCKED_THREADS.get()
    # A listener's own question, such as for a summary, is not part of any later request.
    is_aside = call.context.preparing and any(map(call.agent.messages.is_transient, request.messages[-1:]))
    on_fork = bool(call.core.ancestors)
    return SharedStart(request, rules, path, may_wait=may_wait, on_fork=on_fork, is_aside=is_aside)


def _path(
    table: _Table, request: Request, params: Mapping[str, Any], digests: tuple[int, ...]
) -> list[_Prefix]:
    """The request's prefixes, shortest first: the one with no message, the longest cached, and all longer."""
    schemas = (*request.tools, request.output) if request.output else request.tools
    root_key = hash((request.system, schemas))
    if root_key not in table:
        table[root_key] = _Prefix(0, size_of(attrs.evolve(request, messages=())).estimate)
    messages = request.messages
    # A change to either setting loses the cached messages, but not the tools and the system prompt.
    start = hash((root_key, request.tool_choice, params.get("reasoning_effort")))
    keys = {}
    for length in range(len(messages), max(len(messages) - _LAST_MESSAGES, 0), -1):
        key = keys[length] = hash((start, digests[:length]))
        if key in table and table[key].is_cached:
            break
    keys[0] = root_key
    path: list[_Prefix] = []
    for length, key in reversed(keys.items()):
        if key not in table:
            added = estimate_tokens(messages[path[-1].length : length])
            table[key] = _Prefix(length, path[-1].tokens + added)
        table.move_to_end(key)
        table[key].calls += 1
        path.append(table[key])
    while len(table) > _MOST_PREFIXES:
        table.popitem(last=False)
    return path


def _digests(agent: Meter, messages: tuple[Message, ...]) -> tuple[int, ...]:
    """A number for each message. Of a long history that has only grown, just the new part is looked at."""
    earlier, digests = _histories.get(agent, ((), ()))
    if messages[: len(earlier)] != earlier:
        digests = ()
    digests += tuple([memo_of(each).get("digest") or _digest(each) for each in messages[len(digests) :]])
    if len(messages) > _LAST_MESSAGES:
        _histories[agent] = (messages, digests)
    return digests


def _digest(message: Message) -> int:
    said = (message.role, message.name, message.content, message.tool_calls, message.tool_call_id)
    digest = memo_of(message)["digest"] = hash(said)
    return digest


class SharedStart:
    """The start of one request, which others may share. The first to send it leads, and the rest follow."""

    def __init__(
        self,
        request: Request,
        rules: CacheRules,
        path: list[_Prefix],
        *,
        may_wait: bool,
        on_fork: bool,
        is_aside: bool,
    ) -> None:
        self._messages = request.messages
        self._has_tools = bool(request.tools)
        self._rules = rules
        self._path = path
        self._may_wait = may_wait
        self._on_fork = on_fork
        self._is_aside = is_aside
        self._kept: list[_Prefix] = []  # What the provider will have cached, once the reply begins.
        self._followers: list[Waiter] = []
        self._patience = 0.0  # How long others may wait for it, in seconds.
        self._sent = 0.0

    async def wait(self) -> None:
        """Wait for any call that is caching a long part of this one, and then choose what to cache."""
        if not self._path[-1].is_cached and (self._rules.mark or self._is_worth_a_wait(self._path[-1])):
            # The calls that started together with this one enter the table meanwhile.
            await anyio.lowlevel.checkpoint()
            await anyio.lowlevel.checkpoint()
        leaders_left = _MOST_LEADERS if self._may_wait else 0
        while True:
            with LOCK:
                leader = self._leader() if leaders_left else None
                if leader is None:
                    self._choose()
                    return
                waiter = Waiter()
                patience = leader.add_follower(waiter)
            with anyio.move_on_after(patience) as waiting:
                await waiter.wait()
            if not waiting.cancelled_caught:
                leaders_left -= 1
            elif not leader.can_be_followed:  # The server is slow, and would be as slow for another leader.
                leaders_left = 0

    def add_follower(self, waiter: Waiter) -> float:
        """Wake `waiter` when this call's reply begins or fails. Return the most seconds to wait for that."""
        self._followers.append(waiter)
        return self._sent + self._patience - time.monotonic()

    @property
    def can_be_followed(self) -> bool:
        return self._sent + self._patience > time.monotonic()

    def _cached(self) -> _Prefix | None:
        """The longest prefix that is cached."""
        return next((prefix for prefix in reversed(self._path) if prefix.is_cached), None)

    def _uncached_tokens(self, prefix: _Prefix) -> int:
        cached = self._cached()
        return prefix.tokens - (cached.tokens if cached else 0)

    def _is_worth_a_wait(self, prefix: _Prefix) -> bool:
        return self._uncached_tokens(prefix) >= self._rules.least_tokens

    def _leader(self) -> SharedStart | None:
        for prefix in reversed(self._path):
            if prefix.writer and prefix.writer.can_be_followed and self._is_worth_a_wait(prefix):
                return prefix.writer
        return None

    def _choose(self) -> None:
        """Choose the prefixes to cache, and become the writer of those that are not cached yet."""
        wanted = self._worth_marking() if self._rules.mark else self._path
        self._kept = [prefix for prefix in wanted if prefix.tokens >= self._rules.least_tokens]
        for prefix in self._kept:
            if prefix.is_cached or (prefix.writer and prefix.writer.can_be_followed):
                continue
            prefix.writer = self
            if self._may_wait and self._is_worth_a_wait(prefix) and (self._on_fork or prefix.calls > 1):
                self._patience = PATIENCE + self._uncached_tokens(prefix) / _TOKENS_READ_A_SECOND
        self._sending()

    def _worth_marking(self) -> list[_Prefix]:
        """The first prefix, up to two shared ones, and the whole request if it may be read again."""
        root = self._path[0]
        whole = self._path[-1]
        cached = self._cached()
        if self._is_aside:
            return [prefix for prefix in self._path if prefix is root or prefix is cached]
        shared = [
            prefix
            for prefix, longer in pairwise(self._path[1:])
            if prefix.calls > longer.calls or self._forks_part_at(prefix)
        ]
        marked = {root, *shared[-2:]} if cached is None else {root, cached, *shared[-1:]}
        for prefix in self._path[:-1]:
            if prefix.branch_of is not None:
                prefix.branch_of.branches_go_on = True
        parting = shared[-1] if shared else root
        if self._is_own_ending(parting):
            whole.branch_of = parting
        else:
            marked.add(whole)
        return [prefix for prefix in self._path if prefix in marked and not self._is_left_to_writer(prefix)]

    def _forks_part_at(self, prefix: _Prefix) -> bool:
        return prefix.length > 0 and forks_part_after(self._messages[prefix.length - 1])

    def _is_own_ending(self, parting: _Prefix) -> bool:
        """Whether what follows `parting` is one branch's question, which no later call is likely to read."""
        whole = self._path[-1]
        has_gone_on = any(message.role == "assistant" for message in self._messages[parting.length :])
        has_siblings = self._on_fork and parting.calls > whole.calls
        is_shared = whole.calls > 1 or self._forks_part_at(whole)
        may_go_on = self._has_tools or has_gone_on or parting.branches_go_on
        return has_siblings and not is_shared and not may_go_on

    def _is_left_to_writer(self, prefix: _Prefix) -> bool:
        """Whether another call is paying to cache this, and it adds too little to wait for."""
        return prefix.writer is not None and not prefix.is_cached and not self._is_worth_a_wait(prefix)

    def planned(self, request: RoutedRequest) -> RoutedRequest:
        """`request`, with the hint that tells the wire what was chosen."""
        whole = self._path[-1]
        # The first prefix always has a mark of its own, since a wire may add to a request with no message.
        marks = tuple(prefix.length for prefix in self._kept if prefix is not whole or not prefix.length)
        plan = CachePlan(
            marks=marks if self._rules.mark else (),
            # Its tokens are only an estimate, so a request that seems just too short may yet be cached.
            whole=whole in self._kept or whole.tokens < self._rules.least_tokens,
            awaited=self.can_be_followed,
            sending=self._sending,
            began=self._began,
        )
        return attrs.evolve(request, hints={**request.hints, HINT: plan})

    def _sending(self) -> None:
        self._sent = time.monotonic()

    def _began(self) -> None:
        with LOCK:
            for prefix in self._kept:
                prefix.cached_until = time.monotonic() + _LIFE
            self.leave()

    def leave(self) -> None:
        """Stop leading. If the reply never began, one of the followers takes over."""
        with LOCK:
            for prefix in self._kept:
                if prefix.writer is self:
                    prefix.writer = None
            self._kept = []
            for waiter in self._followers:
                waiter.wake()
            self._followers.clear()
