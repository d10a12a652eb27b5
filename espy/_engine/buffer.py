"""An agent's message buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, MutableSequence
from typing import TYPE_CHECKING, Any, overload

import attrs

from espy._engine.context import current, current_action
from espy._values.memo import memo_of
from espy._values.messages import Content, Message, Role

if TYPE_CHECKING:
    from espy._engine.action import ActionRun


def _checked(messages: Iterable[Message]) -> list[Message]:
    items = list(messages)
    for kind in set(map(type, items)):
        if not issubclass(kind, Message):
            raise TypeError(f"The buffer holds Messages, not {kind.__name__}. To add text, use push().")
    return items


class MessageStack(MutableSequence[Message]):
    """A mutable sequence of messages. A copy costs nothing until one side changes."""

    __slots__ = ("_items", "_shared", "_transient", "_watchers")

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self._items: list[Message]
        self._shared = False
        self._transient: tuple[tuple[Message, ActionRun | None], ...] = ()
        self._watchers: tuple[OutsideEdits, ...] = ()
        if type(messages) is MessageStack:
            self._become(messages)
        else:
            self._items = _checked(messages) if messages else []

    def push(self, message: Content | Message, role: Role = "user", transient: bool = False) -> Message:
        """Add a message, or make one from text and images, and return it.

        A transient message is dropped when the action that pushed it ends; pushed outside any
        action, it lasts through the next one.
        """
        is_context = self._takes_context()
        if not isinstance(message, Message):
            message = Message(role, message)
        elif transient or is_context:
            message = attrs.evolve(message)  # It is found again by identity, so it must stand only once.
        if is_context:
            memo_of(message)["context"] = True
        self._own().append(message)
        for watcher in self._watchers:
            watcher.note([message])
        if transient:
            self._mark_transient(message, current_action())
        return message

    def pop(self, index: int | Role = -1, *, role: Role | None = None) -> Message:
        """Remove and return the last message, the one at `index`, or the last one with `role`."""
        if isinstance(index, str):
            return self.pop(role=index)
        if role is None:
            return self._own().pop(index)
        places = [place for place, message in enumerate(self._items) if message.role == role]
        if not places:
            raise IndexError(f"The buffer holds no {role} message.")
        return self._own().pop(places[index])

    def filter(self, role: Role) -> MessageStack:
        """A new stack of the messages with this role."""
        return MessageStack(message for message in self._items if message.role == role)

    def copy(self) -> MessageStack:
        """An independent stack of the same messages."""
        return MessageStack(self)

    __copy__ = copy

    def is_transient(self, message: Message) -> bool:
        """Whether this very message was pushed as transient."""
        return any(message is each for each, _ in self._transient)

    def is_prompt(self, message: Message) -> bool:
        """Whether it is a user message, and neither transient nor a listener's addition to a prompt."""
        return message.role == "user" and "context" not in memo_of(message) and not self.is_transient(message)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        return self._items[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own()[index] = _checked(value) if isinstance(index, slice) else _checked([value])[0]

    def __delitem__(self, index: int | slice) -> None:
        del self._own()[index]

    def insert(self, index: int, value: Message) -> None:
        self[index:index] = [value]

    def append(self, value: Message) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Message]) -> None:
        items = _checked(values)
        self._own().extend(items)
        for watcher in self._watchers:
            watcher.note(items)

    def clear(self) -> None:
        self._items, self._shared = [], False
        for watcher in self._watchers:
            watcher.note(None)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Message]:
        return iter(self._items)

    def __reversed__(self) -> Iterator[Message]:
        return reversed(self._items)

    def __eq__(self, other: object) -> bool:
        return (
            self._items == list(other) if isinstance(other, MessageStack | list | tuple) else NotImplemented
        )

    def __repr__(self) -> str:
        return f"MessageStack({self._items!r})"

    def _takes_context(self) -> bool:
        """Whether a listener is pushing to its agent, whose prompt is still to be answered."""
        run = current()
        if run is None or run.listener is None or run.listener.around or run.agent.messages is not self:
            return False
        last = next(
            (m for m in reversed(self._items) if m.role != "system" and not self.is_transient(m)), None
        )
        return last is not None and (last.role != "assistant" or bool(last.tool_calls))

    def _replace(self, other: MessageStack) -> None:
        """To an open stream, losing the prompt that it answers counts as a clear."""
        cleared = self._watchers and self._items and all(each is not self._items[-1] for each in other)
        self._become(other)
        for watcher in self._watchers if cleared else ():
            watcher.note(None)
            watcher.note(self._items)

    def _own(self) -> list[Message]:
        if self._shared:
            self._items, self._shared = self._items.copy(), False
        return self._items

    def _become(self, other: MessageStack) -> None:
        """Take on another stack's contents: a fork, a rollback and an adoption are all this."""
        self._items = other._items
        self._shared = other._shared = True
        self._transient = other._transient
        if self._transient:
            self._sweep()

    def _mark_transient(self, message: Message, owner: ActionRun | None) -> None:
        self._transient += ((message, owner),)
        if owner is not None:
            owner.cleanups.append(self._sweep)

    def _claim(self, owner: ActionRun) -> None:
        """Hand the transient messages that were pushed outside any action to this one."""
        marks, self._transient = self._transient, ()
        for message, pusher in marks:
            self._mark_transient(message, pusher or owner)
        self._sweep()

    def _sweep(self) -> None:
        """Drop the transient messages whose action has ended."""
        gone = {id(message) for message, owner in self._transient if owner is not None and owner.settled}
        if gone:
            self._items, self._shared = [each for each in self._items if id(each) not in gone], False
            self._transient = tuple(mark for mark in self._transient if id(mark[0]) not in gone)


class OutsideEdits:
    """The pushes and clears that come from outside an action while its stream is open.

    They cannot wait for the turn, so at the stream's end they are made to count as having come after it.
    """

    def __init__(self, stack: MessageStack, action: ActionRun) -> None:
        self._stack, self._action = stack, action
        self._pushed: dict[int, Message] = {}
        self._cleared = False
        stack._watchers += (self,)
        action.cleanups.append(self._stop)

    def _stop(self) -> None:
        self._stack._watchers = tuple(each for each in self._stack._watchers if each is not self)

    def note(self, pushed: list[Message] | None) -> None:
        """`None` stands for a clear."""
        if (run := current()) is None or self._action not in run.lineage():
            self._cleared |= pushed is None
            self._pushed |= {id(each): each for each in pushed or ()}

    def apply(self, mark: MessageStack) -> MessageStack:
        """Move the edits behind the reply. Returns `mark`, with the edits made to it."""
        stack = self._stack
        if not (self._pushed or self._cleared):
            return mark
        late = [each for each in stack if id(each) in self._pushed]
        mark = mark.copy()
        mark._transient = stack._transient
        for messages in (stack, mark):
            early = [] if self._cleared else [each for each in messages if id(each) not in self._pushed]
            messages[:] = early + late
        return mark
