"""A thread: a stored conversation, with what the server works out from it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import attrs

from espy import Agent, Message, ToolCall
from espy._agent.agent import conversation_of
from espy._engine import approval
from espy._engine.approval import PausedCall
from espy._engine.labels import is_aside, labels_of
from espy._engine.state import thawed
from espy.conversations._autosave import Contents
from espy.serve._json import Json

STATE_KEY = "espy.thread"
LONGEST_TITLE = 80
MOST_RECEIPTS = 100


@attrs.frozen
class Thread:
    """A conversation at one moment.

    Attributes:
        about: Its entry in the state. That has its `title`, its latest `agent` and `triggers`, whether a
            guardrail has `guarded` it, the keys of the state that were `prepared` for it, and the `receipts`
            of its latest prompts. If a listener has `dropped` the latest turn, it has that turn's answer.
    """

    messages: Sequence[Message] = ()
    paused: Sequence[PausedCall] = ()
    about: Json = attrs.field(factory=dict)

    @classmethod
    def stored(cls, contents: Contents | None) -> Thread:
        if contents is None:
            return cls()
        about = thawed({key: text for key, text in contents.state.items() if key == STATE_KEY})
        return cls(contents.messages, contents.paused(), about.get(STATE_KEY, {}))

    @classmethod
    def held_by(cls, chat: Agent[Any]) -> Thread:
        messages = [message for message in chat.messages if not chat.messages.is_transient(message)]
        return cls(messages, conversation_of(chat).waiting, chat.state.get(STATE_KEY, {}))

    def interrupts(self) -> dict[str, ToolCall]:
        """The calls that await a decision, each under an id that no later call will have."""
        undecided = [each for each in approval.leaves(self.paused) if each.decision is None]
        return {f"{each.id}.{each.nonce}": attrs.evolve(each.call, id=each.id) for each in undecided}

    def dropped_answer(self) -> list[Json]:
        """The answer of a turn that a listener has dropped, for as long as nothing has followed it."""
        dropped = self.about.get("dropped")
        return [dropped["reply"]] if dropped and dropped["after"] == self._digest_of_end() else []

    def about_with_dropped(self, reply: Json) -> Json:
        return {**self.about, "dropped": {"reply": reply, "after": self._digest_of_end()}}

    def _digest_of_end(self) -> str:
        return _digest([len(self.messages), *(each.text for each in self.messages[-2:])])

    def has_receipt(self, receipt: str) -> bool:
        """A steer that was heard on a fork may have left its receipt only as a label."""
        is_labelled = any(labels_of(each).get("receipt") == receipt for each in self.messages)
        return is_labelled or receipt in self.about.get("receipts", ())

    def is_unfinished(self) -> bool:
        """Whether a failure has left a decision that is not carried out, or a result with no answer."""
        if any(each.ready for each in self.paused):
            return True
        if not all(each.deferred for each in self.paused):
            return False
        for message in reversed(self.messages):  # A listener may have added notes behind the result.
            if "answer" in labels_of(message):
                return False
            if not is_aside(message) or (message is self.messages[-1] and message.role == "tool"):
                return message.role == "tool"
        return False


def receipt_of(id: str, text: str) -> str:
    """What a thread keeps of a prompt. It shows a retry, even if a listener has changed or dropped it."""
    return _digest([id, text])


def _digest(values: list[object]) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=8).hexdigest()


def title_of(shown: Sequence[Json]) -> str:
    """The start of the first thing that the user said."""
    first = next((each["content"] for each in shown if each["role"] == "user"), "")
    return " ".join(first[: 10 * LONGEST_TITLE].split())[:LONGEST_TITLE]
