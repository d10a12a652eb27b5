"""An agent's message buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, overload

import attrs

from espy._engine.origins import owned_by
from espy._engine.run import current, current_action
from espy._values.memo import memo_of
from espy._values.messages import Content, Message, Role, marks_of, set_mark

if TYPE_CHECKING:
    from espy._engine.action import ActionRun


class MessageStack(MutableSequence[Message]):
    """A mutable sequence of messages. A copy costs nothing until one side changes."""

    __slots__ = ("_buffer",)

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        if type(messages) is MessageStack:
            self._buffer = Buffer([])
            self._buffer.become(messages._buffer)
        else:
            self._buffer = Buffer(_checked(messages) if messages else [])

    def push(self, message: Content | Message, role: Role = "user", transient: bool = False) -> Message:
        """Add a message, or make one from text and images, and return it.

        A transient message is dropped when the action that pushed it ends. If it is pushed outside any
        action, it lasts through the next one.
        """
        adds_to_prompt = self._listener_adds_to_prompt()
        if not isinstance(message, Message):
            message = Message(role, message)
        elif transient or adds_to_prompt:
            message = attrs.evolve(message)  # The mark goes on this very object, so it must be a new one.
        if adds_to_prompt:
            mark_as_context(message)
        run = current()
        if run is not None and run.before_push is not None and run.agent.messages is self:
            message = run.before_push(message)
        [message] = self._buffer.extend([message])
        if transient:
            self._buffer.mark_transient(message, current_action())
        return message

    def pop(self, index: int | Role = -1, *, role: Role | None = None) -> Message:
        """Remove and return the last message, the one at `index`, or the last one with `role`."""
        if isinstance(index, str):
            return self.pop(role=index)
        if role is None:
            return self._buffer.writable().pop(index)
        indexes = [at for at, message in enumerate(self) if message.role == role]
        if not indexes:
            raise IndexError(f"The buffer holds no {role} message.")
        return self._buffer.writable().pop(indexes[index])

    def filter(self, role: Role) -> MessageStack:
        """A new stack of the messages with this role."""
        return MessageStack(message for message in self if message.role == role)

    def copy(self) -> MessageStack:
        """An independent stack of the same messages."""
        return MessageStack(self)

    __copy__ = copy

    def is_transient(self, message: Message) -> bool:
        """Whether this very message was pushed as transient."""
        return any(message is mark.message for mark in self._buffer.transient)

    def is_prompt(self, message: Message) -> bool:
        """Whether it is a user message that is not transient, a steer or a listener's addition."""
        return message.role == "user" and not is_context(message) and not self.is_transient(message)

    def is_steer(self, message: Message) -> bool:
        """Whether it came through `agent.steer`. A steer adds to a prompt, and is none itself."""
        return is_steer(message)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        return self._buffer.items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        is_slice = isinstance(index, slice)
        admitted = self._buffer.admit(_checked(value if is_slice else [value]))
        self._buffer.writable()[index] = admitted if is_slice else admitted[0]

    def __delitem__(self, index: int | slice) -> None:
        del self._buffer.writable()[index]

    def insert(self, index: int, value: Message) -> None:
        self[index:index] = [value]

    def append(self, value: Message) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Message]) -> None:
        self._buffer.extend(_checked(values))

    def clear(self) -> None:
        self._buffer.clear()

    def __len__(self) -> int:
        return len(self._buffer.items)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._buffer.items)

    def __reversed__(self) -> Iterator[Message]:
        return reversed(self._buffer.items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MessageStack | list | tuple):
            return NotImplemented
        return self._buffer.items == list(other)

    def __repr__(self) -> str:
        return f"MessageStack({self._buffer.items!r})"

    def _listener_adds_to_prompt(self) -> bool:
        """Whether a listener is pushing to its own agent, whose prompt has no answer yet."""
        run = current()
        if run is None or run.listener is None or run.listener.around or run.agent.messages is not self:
            return False
        for message in reversed(self):
            if message.role != "system" and not self.is_transient(message):
                return message.role != "assistant" or bool(message.tool_calls)
        return False


def is_context(message: Message) -> bool:
    """Whether a listener added this message to a prompt, as retrieval adds passages."""
    return "context" in memo_of(message) or is_steer(message)


def mark_as_context(message: Message) -> None:
    memo_of(message)["context"] = True


def is_steer(message: Message) -> bool:
    return "steer" in marks_of(message)


def mark_as_steer(message: Message) -> None:
    set_mark(message, "steer", True)


def _checked(messages: Iterable[Message]) -> list[Message]:
    items = list(messages)
    for kind in set(map(type, items)):
        if not issubclass(kind, Message):
            raise TypeError(f"The buffer holds Messages, not {kind.__name__}. To add text, use push().")
    return items


class Transient(NamedTuple):
    """A message that goes when `owner` ends. With no owner, the next action takes it on."""

    message: Message
    owner: ActionRun | None


class Watcher(Protocol):
    """Is told of the pushes to a buffer, and of each time that it is cleared."""

    def note_pushed(self, messages: list[Message]) -> None: ...
    def note_cleared(self) -> None: ...


class Buffer:
    """A list of messages that is copied on the first write after it has been shared.

    Attributes:
        owner: The number of the stored conversation that it holds, or is a fork of.
    """

    __slots__ = ("items", "owner", "shared", "transient", "watchers")

    def __init__(self, items: list[Message]) -> None:
        self.items = items
        self.owner: int | None = None
        self.shared = False
        self.transient: tuple[Transient, ...] = ()
        self.watchers: tuple[Watcher, ...] = ()

    def writable(self) -> list[Message]:
        if self.shared:
            self.items = self.items.copy()
            self.shared = False
        return self.items

    def admit(self, messages: list[Message]) -> list[Message]:
        """The messages as this buffer may hold them. A transient one is marked by identity, so it stays."""
        if self.owner is None:
            return messages
        transient = {id(mark.message) for mark in self.transient}
        return [each if id(each) in transient else owned_by(self.owner, each) for each in messages]

    def extend(self, messages: list[Message]) -> list[Message]:
        """Add the messages, and return them as they were admitted."""
        messages = self.admit(messages)
        self.writable().extend(messages)
        for watcher in self.watchers:
            watcher.note_pushed(messages)
        return messages

    def clear(self) -> None:
        self.items = []
        self.shared = False
        for watcher in self.watchers:
            watcher.note_cleared()

    def become(self, other: Buffer) -> None:
        """Share another buffer's contents. A fork, a rollback and an adoption all do this."""
        self.transient = other.transient
        self.items = other.items if self.owner == other.owner else self.admit(other.items)
        self.shared = True
        other.shared = True
        if self.transient:
            self._drop_expired()

    def replace(self, other: Buffer) -> None:
        """`become`, at the user's request. If an open stream loses its prompt, that counts as a clear."""
        last = self.items[-1] if self.watchers and self.items else None
        lost_prompt = last is not None and all(message is not last for message in other.items)
        self.become(other)
        if lost_prompt:
            for watcher in self.watchers:
                watcher.note_cleared()
                watcher.note_pushed(self.items)

    def mark_transient(self, message: Message, owner: ActionRun | None) -> None:
        self.transient += (Transient(message, owner),)
        if owner is not None:
            owner.cleanups.append(self._drop_expired)

    def claim_transient(self, action: ActionRun) -> None:
        """Give `action` the transient messages that were pushed outside any action."""
        if not self.transient:
            return
        marks = self.transient
        self.transient = ()
        for mark in marks:
            self.mark_transient(mark.message, mark.owner or action)
        self._drop_expired()

    def _drop_expired(self) -> None:
        """Drop the transient messages whose action has ended."""
        expired = {id(mark.message) for mark in self.transient if mark.owner and mark.owner.settled}
        if expired:
            self.items = [message for message in self.items if id(message) not in expired]
            self.shared = False
            self.transient = tuple(mark for mark in self.transient if id(mark.message) not in expired)
