"""Tells which of a stored conversation's messages are for its user to see, and labels the others.

The user sees what the outermost action pushes itself, and what is added outside any action. Whatever else
turns up during an action is an aside, however it got there, unless it is a rewrite of a message.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

from espy._engine.action import ActionRun
from espy._engine.buffer import is_context, is_steer
from espy._engine.core import Core
from espy._engine.labels import inherit, is_aside, label, labels_of, make_separate
from espy._engine.origins import copy_of, has_origin, origin_of
from espy._engine.own_words import attachments_of, is_the_users, labels_for, words_of
from espy._engine.rewrites import Change, rewrites_among
from espy._engine.tool_results import is_engines
from espy._tools.json_schema import as_text
from espy._values.messages import Message


class Audience:
    """What is known of one conversation's messages."""

    def __init__(self, messages: Iterable[Message]) -> None:
        self._previous = list(messages)
        # The rest is kept only until the running action ends.
        self._elsewhere: dict[int, Message] = {}  # Those that have left the buffer, or were seen in a fork's.
        self._added: set[int] = set()  # The origins of the messages that the action has added.
        self._as_sent: dict[int, Message] = {}  # By origin, the user's messages before any rewrite.
        self._prompt: Message | None = None  # A listener may take it out for a while, to rewrite it.
        self._has_prompted = False

    def watch(self, action: ActionRun) -> None:
        """Label what an outermost action adds to its conversation, and the answer that it gives."""
        action.before_push = functools.partial(self._note_said, action.core)
        action.after_outside_push = self._note_outside
        action.cleanups.append(functools.partial(self._note_settled, action))
        action.on_end += (self._note_end,)

    def look_through(self, core: Core) -> None:
        """Label the messages that are new in the buffer since the last look."""
        messages = list(core.conversation.messages)
        self.label_new(messages, in_action=core.lock.holder is not None)
        self._previous = messages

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
                if id(message) in originals:
                    self._label_rewrite(message, originals[id(message)], in_action=in_action)
                elif in_action:
                    _label_addition(message)
                    self._added.add(origin_of(message))
        self._elsewhere.update((id(message), message) for message in tail)

    # The outermost action

    def _note_said(self, core: Core, message: Message) -> Message:
        """The action is about to push this itself. Returns the conversation's own copy of it."""
        self.look_through(core)
        if has_origin(message):  # It repeats an earlier message, and must not take that one's part.
            message = copy_of(message)
            make_separate(message, keep=["crashed"])
        [message] = core.conversation.messages._buffer.admit([message])
        if message.role == "user":
            self._prompt = self._prompt or message
            self._has_prompted = True
        elif message.role == "assistant" and not message.tool_calls:
            label(message, {"draft": True})
        self._previous.append(message)
        self._added.add(origin_of(message))
        return message

    def _note_outside(self, messages: list[Message]) -> None:
        """Other code has pushed these during the action's stream, so they count as coming after it."""
        self._elsewhere.update((id(message), message) for message in messages)

    def _note_settled(self, action: ActionRun) -> None:
        """A prompt that a rollback has taken away has no rewrite."""
        if action.lock is not None:
            self.look_through(action.core)
            self._prompt = None

    async def _note_end(self, action: ActionRun) -> None:
        self.look_through(action.core)
        if action.succeeded:
            self._label_answer(action)
            self._previous = list(action.core.conversation.messages)
        self._elsewhere.clear()
        self._added.clear()
        self._as_sent.clear()
        self._has_prompted = False

    def _label_answer(self, action: ActionRun) -> None:
        """Keep what the caller got, which a flow or a guardrail may have made other than the last reply."""
        conversation = action.core.conversation
        last = self._place_of_answer(action)
        if last is None:
            return
        action.is_answer_stored = True
        answer = None
        if isinstance(action.result, str) or action.may_be_replaced:
            answer = text_of(action.result)
        if last.role == "assistant" and not is_aside(last) and last.text == answer:
            answer = None
        if answer is not None or "draft" in labels_of(last):
            conversation.relabel(last, {"answer": answer, "draft": None})

    def _place_of_answer(self, action: ActionRun) -> Message | None:
        """The message that is to carry the action's answer."""
        messages = action.core.conversation.messages
        added = (each for each in reversed(messages) if origin_of(each) in self._added)
        lasting = (each for each in added if not messages.is_transient(each))
        newest = next(lasting, None)
        if newest is None and self._has_prompted:
            return None
        if newest is None:  # A listener may have answered in place of an action that was to finish a turn.
            last = action.core.conversation.last_lasting()
            is_open = last is not None and (last.role == "tool" or bool(last.tool_calls))
            return last if last and is_open and "answer" not in labels_of(last) else None
        said = next((each for each in itertools.chain([newest], lasting) if not is_aside(each)), newest)
        # A listener may have pushed a message behind the reply.
        return said if said.role == "assistant" and not action.arounds else newest

    # Rewrites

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
        before = self._previous
        if self._prompt and origin_of(self._prompt) not in present.union(map(origin_of, old)):
            missing = known.get(origin_of(self._prompt), self._prompt)  # It went before the last look.
            before = [*before, missing]
            old = [*old, missing]
        gone = [message for message in old if origin_of(message) not in present]
        if gone and unknown:
            start = self._start_of_turn(before) if in_action else None
            originals |= rewrites_among(Change(before, messages, gone, unknown), start)
        return originals

    def _start_of_turn(self, messages: list[Message]) -> Message | None:
        """The last prompt. An action that has no prompt of its own starts with its first tool result."""
        prompts = (each for each in reversed(messages) if each.role == "user" and not is_aside(each))
        prompt = next(prompts, None)
        if prompt is not None and origin_of(prompt) in self._added:
            return prompt
        results = (each for each in messages if each.role == "tool" and origin_of(each) in self._added)
        return next(results, prompt)

    def _label_rewrite(self, message: Message, original: Message, *, in_action: bool) -> None:
        inherit(message, original)
        if not is_the_users(original):
            if is_context(original):  # It may have been stored with no labels.
                label(message, {"aside": True})
            return
        is_changed = message.content != original.content or is_context(message)
        if "said" in labels_of(message) or (in_action and is_changed):
            # One listener may put back what another has masked.
            sent = self._as_sent.setdefault(origin_of(original), original) if in_action else original
            label(message, labels_for(message, words_of(sent), attachments_of(sent)))


def count_same(old: Sequence[Message], new: Sequence[Message]) -> int:
    """How many messages at the start of both lists are the very same objects."""
    differences = itertools.compress(itertools.count(), map(operator.is_not, old, new))
    return next(differences, min(len(old), len(new)))


def _label_addition(message: Message) -> None:
    """Label what has turned up during an action, and was not pushed by the action itself."""
    if labels_of(message).keys() & {"id", "said", "answer", "usage"} and not is_steer(message):
        make_separate(message)  # It comes from another conversation, where it was shown.
    if message.role != "tool":
        label(message, {"aside": True})
    elif message.is_error and not is_engines(message):
        label(message, {"crashed": True})  # It may be a rewrite of a crash that happened on a fork.


def text_of(result: object) -> str:
    """What to show of an action's result. That is nothing if it cannot be read without being used up."""
    if result is None or isinstance(result, bytes):
        return ""
    try:
        return as_text(copy.deepcopy(result))
    except Exception:
        return ""
