"""The listener that puts a summary in place of older messages."""

from __future__ import annotations

import threading
import weakref
from collections import deque

import anyio
import attrs

from espy import Agent, Message, Model, ModelStart, recorded
from espy.memory._history import HEADING, History, is_summary
from espy.memory._limit import Limit, checked_count
from espy.memory._writing import INSTRUCTIONS, Writer, in_words


@attrs.define(eq=False)
class _Summary:
    """One summary, for all the forks that need it."""

    newest: Message  # The summary's key holds this message's id, which must not be reused.
    lock: anyio.Lock = attrs.field(factory=anyio.Lock)
    message: Message | None = None


class Summarize(Limit):
    """Replaces the older messages with a summary, before any model call at which the buffer is too long.

    The current prompt and the latest step always stay, and a tool call stays with its results. If the
    summary fails, is empty or is cut off, the error is raised and the buffer keeps every message.

    Args:
        tokens: The size of buffer, by `estimate_tokens`, above which it summarises.
        keep: How many of the newest messages stay word for word.
        model: The model that summarises; by default the agent's. The agent's usage and budget cover it.
            The agent's own model reads the history from the prompt cache.
        instructions: What that model is told to write, and how long. They replace espy's own limit on words.
        trigger: The trigger that switches it on; without one it is always on.
    """

    def __init__(
        self,
        tokens: int,
        keep: int = 4,
        *,
        model: Model | str | None = None,
        instructions: str = INSTRUCTIONS,
        trigger: str | int | None = None,
    ) -> None:
        super().__init__(tokens, trigger)
        self.keep = checked_count("keep", keep, least=0)
        self.instructions = instructions
        self.model = None if model is None else Agent(instructions, model).model
        self._shared: weakref.WeakValueDictionary[object, _Summary] = weakref.WeakValueDictionary()
        self._recent: deque[_Summary] = deque(maxlen=8)  # Kept for a vote's later waves, and for a retry.

    async def _shorten(self, history: History, event: ModelStart, excess: int, room: int) -> None:
        gone = history.spare(before=len(history.messages) - self.keep)
        # What an earlier listener has masked in the request must not reach the model this way either.
        origins = history.origins(event.messages)
        sent = dict(zip(origins, event.messages, strict=True))
        places = sorted(i for step in gone for i in step)
        old = [sent.get(i, history.messages[i]) for i in places]
        if all(is_summary(history.messages[i]) for i in places):
            return
        # The steps of a long tool loop make sense only beside the prompt that they work on.
        if 0 <= history.prompt < places[-1]:
            prompt = sent.get(history.prompt, history.messages[history.prompt])
            old.insert(sum(i < history.prompt for i in places), prompt)
        transcript = "\n\n".join(map(in_words, old))
        newest = history.messages[places[-1]]
        # This is the start of the request, unless an earlier listener has left out some of the old messages.
        start = tuple(event.messages[: origins.index(places[-1]) + 1]) if sent.keys() >= {*places} else ()
        # A summary may quote the system prompt, or what a listener added. Others must not get those from it.
        key = (threading.get_ident(), id(newest), transcript, event.system, start)
        summary = self._shared.setdefault(key, _Summary(newest))
        model = self.model or event.agent.model

        async def write() -> str:
            writer = Writer(model, self.instructions, room)
            text = await writer.from_conversation(event, start) if start and self.model is None else None
            return text or await writer.from_transcript(transcript)

        async def shared_text() -> str:
            if summary.message is None:
                async with summary.lock:
                    if summary.message is None:
                        self._keep(summary, await write())
            assert summary.message is not None
            return summary.message.text.removeprefix(HEADING)

        # Each of a batch's items has a journal of its own. It must hold the summary that the item was given,
        # even if another item paid for it, or after a crash the item would go on from a different one.
        asked = ["summary", self.instructions, model.name, transcript]
        text = await recorded(asked, shared_text, repeatable=True)
        if summary.message is None:
            self._keep(summary, text)
        message = Message("user", HEADING + text)
        if summary.message is not None and summary.message == message:
            message = summary.message  # Forks that share the object encode it only once.
        history.drop(gone, event, instead=[message])

    def _keep(self, summary: _Summary, text: str) -> None:
        summary.message = Message("user", HEADING + text)
        self._recent.append(summary)
