"""When a listener shortens the buffer, and by how much."""

from __future__ import annotations

from collections import deque

from espy import Agent, AgentListener, ModelStart, estimate_tokens
from espy.memory._history import History


class Limit(AgentListener):
    """Calls `_shorten` before each model call at which the buffer is over `tokens`, and after an overflow."""

    def __init__(self, tokens: int, trigger: str | int | None) -> None:
        super().__init__(ModelStart if trigger is None else checked_trigger(trigger))
        self.tokens = checked_count("tokens", tokens, least=1)
        self._overflowed: deque[int] = deque(maxlen=1000)  # The hashes of the latest histories that did.

    async def async_method(self, subject: Agent | ModelStart, /) -> None:
        if not isinstance(subject, ModelStart):
            subject.on(ModelStart, self.async_method, transient=True)
            return
        excess = estimate_tokens(subject.agent.messages) - self.tokens
        if excess > 0:
            await self._shorten(History(subject.agent), subject, excess, self.tokens)
        if self._shrink not in subject.on_overflow:
            subject.on_overflow.append(self._shrink)

    async def _shrink(self, event: ModelStart) -> None:
        """`tokens` has proved too generous, and few servers say by how much. So half of the history goes.

        If that is not enough, a rollback brings the history back. Each time, a quarter as much then stays.
        """
        history = History(event.agent)
        steps = history.spare(before=len(history.messages))
        spare = [history.messages[place] for step in steps for place in step]
        size = estimate_tokens(spare)
        identity = hash(tuple(message.text for message in spare))
        kept = size // (2 * 4 ** self._overflowed.count(identity))
        self._overflowed.append(identity)
        if size:
            await self._shorten(history, event, size - kept, min(kept, self.tokens))

    async def _shorten(self, history: History, event: ModelStart, excess: int, room: int) -> None:
        """Take `excess` tokens or more out of the buffer. `room` is how many a request is taken to hold."""
        raise NotImplementedError


def checked_count(name: str, value: int, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; not {value!r:.60}.")
    return value


def checked_trigger(trigger: str | int | None) -> str | int | None:
    if isinstance(trigger, bool) or not isinstance(trigger, str | int | None):
        raise TypeError(f"trigger is a str or an int, or None for always on; not {trigger!r:.60}.")
    return trigger
