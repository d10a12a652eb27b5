"""What the model is told of a tool call, and where that result goes in the buffer."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import attrs

from espy._engine.approval import PausedCall
from espy._engine.buffer import MessageStack
from espy._values.messages import Citation, Content, Message, ToolCall, marks_of, set_mark

INTERRUPTED = "interrupted, outcome unknown"
OVERTAKEN = "Not run: the conversation moved on before this call was approved."
AWAITING = "Not run yet: this call awaits approval. Do not make it again. You will be told its result later."
NOT_STARTED = "Not run: the work stopped before this call's turn came."
OUT_OF_TURN = "Not run: an earlier call had to wait for approval. Make this one again if it is still needed."
DISABLED = "Not run: this tool is not available now."
WITHHELD = "The tool ran, but its result was withheld because it could not be checked."
_EDITED = "[The person who approved this call changed its arguments. It ran with: "


def result_of(
    call: ToolCall, content: Any, *, is_error: bool = False, citations: Sequence[Citation] = ()
) -> Message:
    result = Message(
        "tool", content, tool_call_id=call.id, name=call.name, is_error=is_error, citations=citations
    )
    set_mark(result, "engine", True)
    return result


def is_engines(result: Message) -> bool:
    """Whether `result_of` made it, or what it was evolved from."""
    return "engine" in marks_of(result)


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


def refusal_of(waiting: PausedCall) -> Message:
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


def refuse(messages: MessageStack, waiting: Sequence[PausedCall]) -> None:
    """Answer each paused call that is still open with a refusal."""
    for each in waiting:
        if each.deferred:
            _replace_last(messages, _stand_in_result(each), refusal_of(each))
        elif _is_open(messages, each.call):
            file_results(messages, each.call, [refusal_of(each)], last=False)


def defer(messages: MessageStack, waiting: Sequence[PausedCall]) -> tuple[PausedCall, ...]:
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


def recall(messages: MessageStack, waiting: Sequence[PausedCall]) -> tuple[PausedCall, ...]:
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


def _stand_in_result(waiting: PausedCall) -> Message:
    return result_of(waiting.call, AWAITING, is_error=True)


def _replace_last(messages: MessageStack, old: Message, new: Message) -> None:
    for index in reversed(range(len(messages))):
        if messages[index] == old:
            messages[index] = new
            return
