"""Keeps what other code does to a buffer while a stream is open."""

from __future__ import annotations

from espy._engine.action import ActionRun
from espy._engine.buffer import MessageStack
from espy._engine.run import current
from espy._values.messages import Message


class OutsideEdits:
    """The pushes and clears that come from outside an action while its stream is open.

    A push cannot wait for the agent's turn. So when the stream ends, the buffer is arranged as if these
    edits had come after the reply.
    """

    def __init__(self, stack: MessageStack, action: ActionRun) -> None:
        self._stack = stack
        self._action = action
        self._pushed: dict[int, Message] = {}  # By id, since two messages may be equal.
        self._cleared = False
        stack._buffer.watchers += (self,)
        action.cleanups.append(self._stop_watching)

    def _stop_watching(self) -> None:
        buffer = self._stack._buffer
        buffer.watchers = tuple(watcher for watcher in buffer.watchers if watcher is not self)

    def _is_outside(self) -> bool:
        run = current()
        return run is None or self._action not in run.lineage()

    def note_pushed(self, messages: list[Message]) -> None:
        if self._is_outside():
            self._pushed |= {id(message): message for message in messages}
            if self._action.after_outside_push is not None:
                self._action.after_outside_push(messages)

    def note_cleared(self) -> None:
        if self._is_outside():
            self._cleared = True

    def apply(self, mark: MessageStack) -> MessageStack:
        """Move the edits behind the reply. Returns `mark`, with the same edits made to it."""
        if not (self._pushed or self._cleared):
            return mark
        late = [message for message in self._stack if id(message) in self._pushed]
        mark = mark.copy()
        mark._buffer.transient = self._stack._buffer.transient
        for stack in (self._stack, mark):
            early = [] if self._cleared else [message for message in stack if id(message) not in self._pushed]
            stack[:] = early + late
        return mark
