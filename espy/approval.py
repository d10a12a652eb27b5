"""Tool calls that wait for a decision, and the state of an agent that they are part of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from espy.messages import Message, ToolCall
from espy.stack import MessageStack

OVERTAKEN = "Not run: the conversation moved on before this call was approved."


@attrs.define(eq=False)
class Approval:
    """Leave to run one call once. Forks share it, so only the first of them to go on runs the call."""

    args: dict[str, Any] | None = None
    used: bool = False


@attrs.frozen
class Waiting:
    """A paused call: undecided, approved, denied with a reason, or a sub-agent paused in state `inner`."""

    call: ToolCall
    decision: Approval | str | None = None
    inner: State | None = None

    @property
    def ready(self) -> bool:
        """Whether going on would get any further."""
        return self.decision is not None or bool(self.inner and any(w.ready for w in self.inner.waiting))


@attrs.frozen
class State:
    """All that a rollback restores. Nothing may change its stack."""

    messages: MessageStack
    waiting: tuple[Waiting, ...] = ()


def _leaves(
    waiting: Sequence[Waiting], path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], Waiting]]:
    for index, each in enumerate(waiting):
        if each.inner is None:
            yield (*path, index), each
        else:
            yield from _leaves(each.inner.waiting, (*path, index))


def _by_id(waiting: Sequence[Waiting]) -> dict[str, tuple[tuple[int, ...], Waiting]]:
    """Every call, those of sub-agents included. Two of them may have picked the same id."""
    found = {}
    for path, each in _leaves(waiting):
        key = each.call.id
        while key in found:
            key += f"_{path[0]}"
        found[key] = (path, each)
    return found


def undecided(waiting: Sequence[Waiting]) -> list[ToolCall]:
    return [attrs.evolve(w.call, id=key) for key, (_, w) in _by_id(waiting).items() if w.decision is None]


def decide(waiting: tuple[Waiting, ...], call_id: str, decision: Approval | str) -> tuple[Waiting, ...]:
    if (found := _by_id(waiting).get(call_id)) is None:
        ids = ", ".join(call.id for call in undecided(waiting)) or "none"
        raise ValueError(f"No pending call has the id {call_id!r:.80}. Pending: {ids}.")
    return _replace(waiting, found[0], decision)


def _replace(
    waiting: tuple[Waiting, ...], path: tuple[int, ...], decision: Approval | str
) -> tuple[Waiting, ...]:
    each = waiting[path[0]]
    if each.inner is None:
        each = Waiting(each.call, decision)
    else:
        each = Waiting(
            each.call, None, State(each.inner.messages, _replace(each.inner.waiting, path[1:], decision))
        )
    return (*waiting[: path[0]], each, *waiting[path[0] + 1 :])


def result_of(call: ToolCall, content: Any, *, is_error: bool = False) -> Message:
    return Message("tool", content, tool_call_id=call.id, name=call.name, is_error=is_error)


def denial(reason: str) -> str:
    return f"Denied: {reason}" if reason else "Denied: this call was not allowed."


def effects_in(messages: Sequence[Message]) -> str:
    """Tells a parent's model what its sub-agent has already done, so that it doesn't ask for it again."""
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
    return any(m.role != "system" and not messages.is_transient(m) for m in messages[step.stop :])


def file_results(messages: MessageStack, call: ToolCall, results: Sequence[Message], *, last: bool) -> None:
    """Put results behind the reply that made `call`, in the order of its calls.

    With `last`, that step moves to the end, past whatever its tools and listeners have said meanwhile.
    """
    if (step := step_of(messages, call)) is None:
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
        step = step_of(messages, each.call)
        if step is not None and all(message.tool_call_id != each.call.id for message in messages[step]):
            file_results(messages, each.call, [refusal_of(each)], last=False)
