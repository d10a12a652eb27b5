"""Tells which of a stored conversation's messages are for its user to see, and labels the others.

The user sees what the outermost action pushes itself, and what is added outside any action. Whatever else
turns up during an action is an aside, however it got there, unless it is a rewrite of a message.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from espy._engine.action import ActionRun
from espy._engine.core import Core
from espy._engine.labels import inherit, is_aside, label, labels_of, make_separate
from espy._engine.rewrites import Change, remaining_words, rewrites_among
from espy._engine.tool_results import is_engines
from espy._tools.json_schema import as_text
from espy._values.messages import Message, origin_of


class Audience:
    """What is known of one conversation's messages."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self._previous = list(messages)
        self._elsewhere: dict[int, Message] = {}  # Those that have left the buffer, or were seen in a fork's.

    def note_said(self, core: Core, message: Message) -> None:
        """The outermost action is about to push this."""
        self.look_through(core)
        self._previous.append(message)

    def look_through(self, core: Core) -> None:
        """Label the messages that are new in the buffer since the last look."""
        messages = list(core.conversation.messages)
        self.label_new(messages, in_action=core.lock.holder is not None)
        self._previous = messages

    def forget_dropped(self) -> None:
        """Call this when no rollback can bring a message back."""
        self._elsewhere.clear()

    def label_new(self, messages: Sequence[Message], *, in_action: bool) -> None:
        """Label the new ones among messages that stand for the buffer, as a fork's may."""
        same = count_same(self._previous, messages)
        old = self._previous[same:]
        tail = messages[same:]
        self._elsewhere.update((id(message), message) for message in old)
        new = {id(message): message for message in tail if id(message) not in self._elsewhere}
        if new:  # A listener may repeat an earlier message, which must keep its labels.
            for repeated in new.keys() & map(id, self._previous):
                del new[repeated]
        if new:
            originals = self._originals(messages, new, old, in_action=in_action)
            for message in new.values():
                _label(message, originals.get(id(message)), in_action=in_action)
        self._elsewhere.update((id(message), message) for message in tail)

    def _originals(
        self, messages: Sequence[Message], new: dict[int, Message], old: list[Message], *, in_action: bool
    ) -> dict[int, Message]:
        """What each new message is a rewrite of, by its id. A copy beside its original is no rewrite."""
        present = {origin_of(message) for message in messages if id(message) not in new}
        known = {origin_of(message): message for message in self._elsewhere.values()}
        originals = {}
        unknown = []
        for message in new.values():
            origin = origin_of(message)
            if origin in present:
                make_separate(message)
            elif origin in known:
                originals[id(message)] = known[origin]
            elif not is_aside(message):  # Otherwise it was labelled on a fork.
                unknown.append(message)
            present.add(origin)
        gone = [message for message in old if origin_of(message) not in present]
        if gone and unknown:
            prompt = _last_prompt(self._previous) if in_action else None
            originals |= rewrites_among(Change(self._previous, messages, gone, unknown), prompt)
        return originals


def watch(action: ActionRun, audience: Audience) -> None:
    """Label what an outermost action adds to its conversation, and the answer that it gives."""
    action.before_push = functools.partial(audience.note_said, action.core)
    action.on_end += (functools.partial(_label_answer, audience, action.core.conversation.last_lasting()),)


async def _label_answer(audience: Audience, last_before: Message | None, action: ActionRun) -> None:
    """Keep what the caller got, which a flow or a guardrail may have made other than the last reply."""
    audience.look_through(action.core)
    audience.forget_dropped()
    conversation = action.core.conversation
    last = conversation.last_lasting()
    older = last_before and origin_of(last_before)
    has_answer = isinstance(action.result, str) or action.may_be_replaced
    if last is None or origin_of(last) is older or not has_answer:
        return
    answer = "" if action.result is None else as_text(action.result)
    said = next((each for each in reversed(conversation.messages) if not is_aside(each)), last)
    if said.role == "assistant" and origin_of(said) is not older and not action.arounds:
        last = said  # A listener may have pushed a message behind the reply.
    if is_aside(last) or last.role != "assistant" or last.text != answer:
        conversation.relabel(last, {"answer": answer})


def count_same(old: Sequence[Message], new: Sequence[Message]) -> int:
    """How many messages at the start of both lists are the very same objects."""
    differences = itertools.compress(itertools.count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))


def _last_prompt(messages: list[Message]) -> Message | None:
    return next((each for each in reversed(messages) if each.role == "user" and not is_aside(each)), None)


def _label(message: Message, original: Message | None, *, in_action: bool) -> None:
    if original is not None:
        inherit(message, original)
    elif in_action and message.role != "tool":
        label(message, {"aside": True})
    elif in_action and message.is_error and not is_engines(message):
        label(message, {"crashed": True})  # It may be a rewrite of a crash that happened on a fork.
    # What a listener writes into a prompt is for the model, and what it takes out must not be stored.
    said = labels_of(message).get("said")
    if said is None and in_action and original is not None and original.text != message.text:
        said = original.text
    if said is not None and message.role == "user":
        label(message, {"said": remaining_words(said, message.text)})
