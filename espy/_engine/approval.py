"""Tool calls that wait for the user's decision, and where their results go in the buffer."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from espy._engine.buffer import MessageStack
from espy._engine.unfinished import NOTHING_UNFINISHED, Unfinished
from espy._values.messages import Content, Message, ToolCall

INTERRUPTED = "interrupted, outcome unknown"
OVERTAKEN = "Not run: the conversation moved on before this call was approved."
AWAITING = "Not run yet: this call awaits approval. Do not make it again. You will be told its result later."
WITHHELD = "The tool ran, but its result was withheld because it could not be checked."
_EDITED = "[The person who approved this call changed its arguments. It ran with: "


@attrs.define(eq=False)
class Approval:
    """Permission to run one call once. Forks share it, so only the first of them to go on runs the call."""

    args: dict[str, Any] | None = None
    used: bool = False


@attrs.frozen
class Waiting:
    """A paused call.

    Attributes:
        decision: An approval, the reason for a denial, or `None` while it is undecided.
        inner: If the call is to a sub-agent that has paused, that sub-agent's conversation.
        alias: Another id for the user, if two pending calls have the same one.
        deferred: Whether the conversation has gone on without it. Its result in the buffer is `AWAITING`.
        unfinished: What its pause has cut short.
    """

    call: ToolCall
    decision: Approval | str | None = None
    inner: Snapshot | None = None
    alias: str | None = None
    deferred: bool = False
    unfinished: Unfinished = NOTHING_UNFINISHED

    @property
    def id(self) -> str:
        """What `approve` and `deny` know it by."""
        return self.alias or self.call.id

    @property
    def ready(self) -> bool:
        """Whether it, or a call of its sub-agent, has been decided."""
        return self.decision is not None or bool(self.inner and any(w.ready for w in self.inner.waiting))


@attrs.frozen
class Snapshot:
    """A conversation at one moment: all that a rollback restores. Nothing may change its messages."""

    messages: MessageStack
    waiting: tuple[Waiting, ...] = ()


def _leaves(waiting: Sequence[Waiting]) -> Iterator[Waiting]:
    """Every call that needs a decision, those of sub-agents included."""
    for each in waiting:
        if each.inner is None:
            yield each
        else:
            yield from _leaves(each.inner.waiting)


def _mapped(waiting: Sequence[Waiting], change: Callable[[Waiting], Waiting]) -> tuple[Waiting, ...]:
    """The calls, with `change` applied to each one that needs a decision."""
    changed = []
    for each in waiting:
        if each.inner is None:
            changed.append(change(each))
        else:
            inner = Snapshot(each.inner.messages, _mapped(each.inner.waiting, change))
            changed.append(attrs.evolve(each, inner=inner))
    return tuple(changed)


def told_apart(waiting: Sequence[Waiting], earlier: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """The calls, each with an id of its own, since two sub-agents may pick the same one.

    An id that the user was shown `earlier` goes on meaning the same call.
    """
    shown = {id(each) for each in _leaves(earlier)}
    taken = {each.id for each in _leaves(earlier) if each.decision is None}
    taken |= {each.id for each in _leaves(waiting) if id(each) in shown}

    def named(each: Waiting) -> Waiting:
        if id(each) in shown:
            return each
        numbered = (f"{each.id}_{number}" for number in itertools.count(1))
        alias = next(name for name in itertools.chain([each.id], numbered) if name not in taken)
        taken.add(alias)
        return each if alias == each.id else attrs.evolve(each, alias=alias)

    return _mapped(waiting, named)


def undecided(waiting: Sequence[Waiting]) -> list[ToolCall]:
    return [attrs.evolve(each.call, id=each.id) for each in _leaves(waiting) if each.decision is None]


def check_id(waiting: Sequence[Waiting], call_id: str) -> None:
    if all(each.id != call_id for each in _leaves(waiting)):
        ids = ", ".join(call.id for call in undecided(waiting)) or "none"
        raise ValueError(f"No pending call has the id {call_id!r:.80}. Pending: {ids}.")


def decide(waiting: Sequence[Waiting], call_id: str, decision: Approval | str) -> tuple[Waiting, ...]:
    return _mapped(
        waiting, lambda each: attrs.evolve(each, decision=decision) if each.id == call_id else each
    )


def withdraw(waiting: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """The same calls, with the approved ones undecided again."""
    return _mapped(
        waiting,
        lambda each: attrs.evolve(each, decision=None) if isinstance(each.decision, Approval) else each,
    )


def result_of(call: ToolCall, content: Any, *, is_error: bool = False) -> Message:
    return Message("tool", content, tool_call_id=call.id, name=call.name, is_error=is_error)


def with_note_of_edit(content: Content, args: dict[str, Any]) -> Content:
    """A result, after a line that says which arguments were approved in place of the model's."""
    note = f"{_EDITED}{json.dumps(args, ensure_ascii=False, default=str)}]"
    if isinstance(content, str):
        return f"{note}\n{content}"
    return (note, *Message("tool", content).content)


def without_note_of_edit(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_EDITED) else text


def denial(reason: str) -> str:
    return f"Denied: {reason}" if reason else "Denied: this call was not allowed."


def effects_in(messages: Sequence[Message]) -> str:
    """Text that tells a model what its sub-agent has already done, so that it doesn't ask for that again."""
    start = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    done = [f"{m.name} -> {m.text:.200}" for m in messages[start:] if m.role == "tool"]
    return f" Its tool calls so far: {'; '.join(done)}" if done else ""


def refusal_of(waiting: Waiting) -> Message:
    text = denial(waiting.decision) if isinstance(waiting.decision, str) else OVERTAKEN
    if waiting.inner is not None:
        text = f"Stopped: a call that it made was not approved.{effects_in(waiting.inner.messages)}"
    return result_of(waiting.call, text, is_error=True)


def step_of(messages: MessageStack, call: ToolCall) -> slice | None:
    """Where the reply that made `call` stands, with the results that follow it."""
    for start in range(len(messages) - 1, -1, -1):
        if any(call.id == each.id for each in messages[start].tool_calls):
            stop = start + 1
            while stop < len(messages) and messages[stop].role == "tool":
                stop += 1
            return slice(start, stop)
    return None


def moved_on(messages: MessageStack, call: ToolCall) -> bool:
    """Whether a paused call's reply is gone, or is no longer the conversation's last."""
    step = step_of(messages, call)
    if step is None or any(message.tool_call_id == call.id for message in messages[step]):
        return True
    return any(
        messages.is_prompt(m) or (m.role == "assistant" and not messages.is_transient(m))
        for m in messages[step.stop :]
    )


def file_results(messages: MessageStack, call: ToolCall, results: Sequence[Message], *, last: bool) -> None:
    """Put results behind the reply that made `call`, in the order of its calls.

    With `last`, the reply and its results move to the end, past what tools and listeners pushed meanwhile.
    """
    step = step_of(messages, call)
    if step is None:
        messages.extend(results)
        return
    reply, *earlier = messages[step]
    order = {each.id: index for index, each in enumerate(reply.tool_calls)}
    ordered = sorted(
        [*earlier, *results], key=lambda result: order.get(result.tool_call_id or "", len(order))
    )
    later = messages[step.stop :]
    messages[step.start :] = [*later, reply, *ordered] if last else [reply, *ordered, *later]


def refuse(messages: MessageStack, waiting: Sequence[Waiting]) -> None:
    """Answer each paused call that is still open with a refusal."""
    for each in waiting:
        if each.deferred:
            _replace_last(messages, _stand_in_result(each), refusal_of(each))
        elif _is_open(messages, each.call):
            file_results(messages, each.call, [refusal_of(each)], last=False)


def defer(messages: MessageStack, waiting: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """Tell the model that these calls await approval. One whose reply has left the buffer is dropped."""
    kept = []
    for each in waiting:
        if each.deferred:
            kept.append(each)
        elif _is_open(messages, each.call):
            file_results(messages, each.call, [_stand_in_result(each)], last=False)
            listeners = attrs.evolve(each.unfinished, flow=None)  # The chat has gone on without the flow.
            kept.append(attrs.evolve(each, deferred=True, unfinished=listeners))
    return tuple(kept)


def recall(messages: MessageStack, waiting: Sequence[Waiting]) -> tuple[Waiting, ...]:
    """Make the deferred calls that are decided again, at the end, since a result must follow its call."""
    calls: dict[str, ToolCall] = {}
    recalled = []
    for each in waiting:
        if each.ready:
            call = each.call
            while call.id in calls:  # Calls from different replies may have one id, but not those of one.
                call = attrs.evolve(call, id=f"{call.id}_1")
            calls[call.id] = call
            each = attrs.evolve(each, call=call, alias=each.id, deferred=False)
        recalled.append(each)
    if calls:
        messages.append(Message("assistant", tool_calls=calls.values()))
    return tuple(recalled)


def _is_open(messages: MessageStack, call: ToolCall) -> bool:
    step = step_of(messages, call)
    return step is not None and all(message.tool_call_id != call.id for message in messages[step])


def _stand_in_result(waiting: Waiting) -> Message:
    return result_of(waiting.call, AWAITING, is_error=True)


def _replace_last(messages: MessageStack, old: Message, new: Message) -> None:
    for index in reversed(range(len(messages))):
        if messages[index] == old:
            messages[index] = new
            return
