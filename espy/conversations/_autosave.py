"""A wrapper that hands one agent's conversation to a store, at each point where a crash must find it."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
import attrs

from espy._agent.agent import Agent, fork_for_caller
from espy._agent.saving import (
    DAMAGE,
    describe_damage,
    dump_waiting,
    load_message,
    load_steers,
    load_supplied,
    load_waiting,
)
from espy._concurrency import Waiter
from espy._engine import approval
from espy._engine.action import ActionRun
from espy._engine.approval import PausedCall, Snapshot
from espy._engine.audience import Audience, count_same
from espy._engine.buffer import MessageStack, is_context, is_steer, mark_as_context, mark_as_steer
from espy._engine.core import Core
from espy._engine.labels import label, labelled_copy, labels_of
from espy._engine.origins import claim, origin_of, owner_for
from espy._engine.run import Run
from espy._engine.state import NO_STATE, FrozenState, freeze, thawed
from espy._engine.tool_call import ToolRun
from espy._engine.wrappers import Wrapper
from espy._values.messages import Message, ToolCall
from espy._values.unfinished import NOTHING_UNFINISHED, Unfinished
from espy._values.usage import Usage
from espy.errors import StorageError

__all__ = [
    "DAMAGE",
    "Autosave",
    "Contents",
    "count_same",
    "describe_damage",
    "dump_message",
    "fork_for_caller",
    "labelled_copy",
    "restore_message",
    "thawed",
]


@attrs.frozen
class Contents:
    """All of a conversation that outlasts its process.

    Attributes:
        messages: The buffer, without its transient messages. Nothing may change this list.
        waiting: The paused calls and the decisions on them, as JSON values.
        supplied: The keys that agents' starting states have given its `state`.
        inbox: The steers that it has not heard.
    """

    messages: Sequence[Message]
    waiting: list[dict[str, Any]]
    usage: Usage
    unfinished: Unfinished = NOTHING_UNFINISHED
    state: FrozenState = NO_STATE
    supplied: frozenset[str] = frozenset()
    inbox: tuple[str, ...] = ()

    def header(self) -> dict[str, Any]:
        """All but the messages, as JSON values."""
        fields = {"waiting": self.waiting, "usage": self.usage.to_dict(), **self.unfinished.to_dict()}
        return {**fields, "state": thawed(self.state), "supplied": sorted(self.supplied), "inbox": self.inbox}

    @classmethod
    def of(cls, messages: Sequence[Message], header: dict[str, Any]) -> Contents:
        """The inverse of `header`."""
        usage = Usage.from_dict(header["usage"])
        state = freeze(header.get("state", {}))
        supplied = frozenset(load_supplied(header))
        inbox = tuple(load_steers(header))
        return cls(messages, header["waiting"], usage, Unfinished.from_dict(header), state, supplied, inbox)

    def paused(self) -> list[PausedCall]:
        return [load_waiting(each) for each in self.waiting]

    def pending(self) -> list[ToolCall]:
        return approval.undecided(self.paused())

    def without_approvals(self) -> Contents:
        """A copy for another conversation, in which an approval from this one cannot run its call again."""
        waiting = approval.withdraw(self.paused())
        return attrs.evolve(self, waiting=[dump_waiting(each) for each in waiting])


def dump_message(message: Message) -> dict[str, Any]:
    saved = message.to_dict()
    if "usage" in saved:
        saved["usage"] = {name: value for name, value in saved["usage"].items() if value or name == "cost"}
    if is_context(message):
        saved["context"] = "steer" if is_steer(message) else True
    if labels_of(message):
        saved["labels"] = labels_of(message)
    return saved


def _hide(messages: MessageStack) -> None:
    for place, message in enumerate(messages.copy()):
        if not messages.is_transient(message):
            messages[place] = labelled_copy(message, {"hidden": True})


def _is_same(contents: Contents, other: Contents) -> bool:
    """Equal messages may differ in their labels, so they must be the very same objects."""
    return contents == other and count_same(contents.messages, other.messages) == len(other.messages)


def restore_message(saved: dict[str, Any]) -> Message:
    was_context = saved.pop("context", False)
    labels = saved.pop("labels", None)
    message = load_message(saved)
    origin_of(message)  # Even if it is only read, a conversation that is given it must know it for a repeat.
    if labels:
        label(message, labels)
    if was_context == "steer":
        mark_as_steer(message)
    elif was_context:
        mark_as_context(message)
    return message


class Autosave(Wrapper):
    """Keeps one agent's conversation stored, for as long as an `async with` block lasts.

    What it stores is always the conversation as the agent would have it, were its actions cancelled now.

    Args:
        contents: The conversation to put into the agent, unless it is a new one.
        store: Writes the conversation. Of two calls that overlap, the later one's must stay.
    """

    def __init__(
        self, agent: Agent[Any], contents: Contents | None, store: Callable[[Contents], Awaitable[None]]
    ) -> None:
        # The agent refers to this wrapper. A cycle would hold the history until the garbage collector came.
        self._weak_core = weakref.ref(agent._core)
        self._store = store
        self._closed = False
        self._failure: Exception | None = None
        self._is_new = contents is None
        owner = owner_for(() if contents is None else contents.messages)
        agent.messages._buffer.owner = owner
        if contents is None:
            self._core.supplied_keys = frozenset(self._core.conversation.state.freeze())
            _hide(agent.messages)
        else:
            messages = MessageStack(claim(each, owner) for each in contents.messages)
            messages._buffer.owner = owner  # Or the agent would go through them all again, to admit them.
            stored = Snapshot(messages, tuple(contents.paused()), contents.state)
            self._core.go_on_from(stored, contents.supplied)
            for text in contents.inbox:
                agent.steer(text)
            self._core.conversation.note_failure(contents.unfinished)
            self._core.meter.total = contents.usage
        self._audience = Audience(agent.messages)
        self._written: Contents | None = self._now()  # It is `None` while a write is unfinished.
        self._latest = self._written
        self._core.wrappers += (self,)

    @property
    def _core(self) -> Core:
        core = self._weak_core()
        assert core is not None  # The block, or a running action, holds the agent.
        return core

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                await self._wait_for_actions()
        finally:
            self._closed = True
        try:
            await self._write(self._now())
            self._core.conversation.state.check()
        except Exception as later:
            if error is None or (isinstance(error, Exception) and not isinstance(error, StorageError)):
                raise
            error.add_note(f"The conversation was not stored: {later}")

    async def _wait_for_actions(self) -> None:
        """Let a stream that was left half read, or an action in another task, reach its end."""
        lock = self._core.lock
        while lock.holder is not None:
            waiter = Waiter()
            lock.holder.watchers.append(waiter)
            if lock.drain is not None:
                lock.drain()
            await waiter.wait()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the agent does not hold the conversation."""
        return Wrapper, ()

    # Hooks

    def run_began(self, run: Run) -> None:
        if run.core is not self._weak_core():
            self._watch_fork(run)
            return
        self._check_open()
        self.label_asides()
        if not isinstance(run, ActionRun):
            return
        if all(each is run or each.core is not run.core for each in run.lineage()):
            self._audience.watch(run)
        run.on_end += (self._store_after_action,)

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        if self._must_store(run):
            run.on_end += (self._store_after_tool,)
            try:
                self._check_open()
                self._written = None  # Even a write that changes nothing shows who holds it.
                await self._write(self._now())
            except Exception as error:
                run.finish("Not run: the conversation could not be stored first.", error)
                raise
            await anyio.lowlevel.checkpoint_if_cancelled()
        await inner()

    def is_fatal(self, error: BaseException) -> bool:
        return error is self._failure

    # What its user sees

    def label_asides(self) -> None:
        """Label what is new in the buffer."""
        self._audience.look_through(self._core)

    def _watch_fork(self, run: Run) -> None:
        """A fork that is used apart from the agent's actions may be adopted, with all that it then holds."""
        if not (isinstance(run, ActionRun) and self in run.core.wrappers):
            return
        if all(each is run or self not in each.core.wrappers for each in run.lineage()):
            Audience(run.agent.messages).watch(run)

    # Writing

    async def _store_after_tool(self, run: ToolRun) -> None:
        if not self._closed:
            await self._write(self._now())

    async def _store_after_action(self, action: ActionRun) -> None:
        self._check_open()
        await self._write(self._now(action))

    def _must_store(self, run: ToolRun) -> bool:
        """A fork that is used apart from the agent's actions matters only if it spends an approval."""
        if run.tool is None or run.tool.repeatable:
            return False
        return run.approval is not None or any(each.core is self._weak_core() for each in run.lineage())

    def _check_open(self) -> None:
        if self._closed:
            self._failure = StorageError("This conversation's `async with` block has ended. Open it again.")
            raise self._failure

    def _now(self, ending: ActionRun | None = None) -> Contents:
        snapshot = self._core.conversation.if_interrupted(ending)
        stack = snapshot.messages
        messages = stack._buffer.items
        self.label_asides()
        self._audience.label_new(messages, in_action=True)
        if stack._buffer.transient:
            messages = [message for message in messages if not stack.is_transient(message)]
        waiting = [dump_waiting(each) for each in snapshot.waiting]
        unfinished = self._core.conversation.unfinished_if_interrupted(snapshot, ending)
        # A steer that has an id is a client's, whose request waits to take its own turn if it goes unheard.
        inbox = tuple(each.text for each in self._core.unheard(snapshot.heard) if "id" not in labels_of(each))
        core = self._core
        return Contents(
            messages, waiting, core.meter.total, unfinished, snapshot.state, core.supplied_keys, inbox
        )

    async def _write(self, contents: Contents) -> None:
        written = self._written
        if written is not None and self._is_new:  # A failed first turn must not start a conversation.
            written = attrs.evolve(written, usage=contents.usage)
        if written is not None and _is_same(contents, written):
            return
        self._is_new = False
        self._written = None
        self._latest = contents
        try:
            await self._store(contents)
        except Exception as error:
            self._failure = error
            raise
        if self._latest is contents:
            self._written = contents
