"""Tool calls that wait for the user's decision."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from espy._engine.buffer import MessageStack
from espy._engine.state import NO_STATE, FrozenState
from espy._values.messages import Message, ToolCall
from espy._values.unfinished import NOTHING_UNFINISHED, Unfinished


@attrs.define(eq=False)
class Approval:
    """Permission to run one call once. Forks share it, so only the first of them to go on runs the call."""

    args: dict[str, Any] | None = None
    used: bool = False


@attrs.frozen
class PausedCall:
    """A paused call.

    Attributes:
        decision: An approval, the reason for a denial, or `None` while it is undecided.
        inner: If the call is to a sub-agent that has paused, that sub-agent's conversation.
        alias: Another id for the user, if two pending calls have the same one.
        deferred: Whether the conversation has gone on without it. Its result in the buffer is `AWAITING`.
        unfinished: What its pause has cut short.
        holder: The agent that the conversation had been handed to, whose tool this is.
        nonce: Random text that tells this pause from any other, since some models reuse a call's id.
    """

    call: ToolCall
    decision: Approval | str | None = None
    inner: Snapshot | None = None
    alias: str | None = None
    deferred: bool = False
    unfinished: Unfinished = NOTHING_UNFINISHED
    holder: str | None = None
    nonce: str = attrs.field(factory=lambda: os.urandom(6).hex(), eq=False)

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
    """A conversation at one moment: all that a rollback restores. Nothing may change its messages.

    Attributes:
        heard: The steers that are among its messages, and still in an inbox.
    """

    messages: MessageStack
    waiting: tuple[PausedCall, ...] = ()
    state: FrozenState = NO_STATE
    heard: tuple[Message, ...] = ()


def leaves(waiting: Sequence[PausedCall]) -> Iterator[PausedCall]:
    """Every call that needs a decision, those of sub-agents included."""
    for each in waiting:
        if each.inner is None:
            yield each
        else:
            yield from leaves(each.inner.waiting)


def _mapped(
    waiting: Sequence[PausedCall], change: Callable[[PausedCall], PausedCall]
) -> tuple[PausedCall, ...]:
    """The calls, with `change` applied to each one that needs a decision."""
    changed = []
    for each in waiting:
        if each.inner is None:
            changed.append(change(each))
        else:
            inner = attrs.evolve(each.inner, waiting=_mapped(each.inner.waiting, change))
            changed.append(attrs.evolve(each, inner=inner))
    return tuple(changed)


def told_apart(waiting: Sequence[PausedCall], earlier: Sequence[PausedCall]) -> tuple[PausedCall, ...]:
    """The calls, each with an id of its own, since two sub-agents may pick the same one.

    An id that the user was shown `earlier` goes on meaning the same call.
    """
    shown = {id(each) for each in leaves(earlier)}
    taken = {each.id for each in leaves(earlier) if each.decision is None}
    taken |= {each.id for each in leaves(waiting) if id(each) in shown}

    def named(each: PausedCall) -> PausedCall:
        if id(each) in shown:
            return each
        numbered = (f"{each.id}_{number}" for number in itertools.count(1))
        alias = next(name for name in itertools.chain([each.id], numbered) if name not in taken)
        taken.add(alias)
        return each if alias == each.id else attrs.evolve(each, alias=alias)

    return _mapped(waiting, named)


def undecided(waiting: Sequence[PausedCall]) -> list[ToolCall]:
    return [attrs.evolve(each.call, id=each.id) for each in leaves(waiting) if each.decision is None]


def check_id(waiting: Sequence[PausedCall], call_id: str) -> None:
    if all(each.id != call_id for each in leaves(waiting)):
        ids = ", ".join(call.id for call in undecided(waiting)) or "none"
        raise ValueError(f"No pending call has the id {call_id!r:.80}. Pending: {ids}.")


def decide(waiting: Sequence[PausedCall], call_id: str, decision: Approval | str) -> tuple[PausedCall, ...]:
    return _mapped(
        waiting, lambda each: attrs.evolve(each, decision=decision) if each.id == call_id else each
    )


def withdraw(waiting: Sequence[PausedCall]) -> tuple[PausedCall, ...]:
    """The same calls, with the approved ones undecided again."""
    return _mapped(
        waiting,
        lambda each: attrs.evolve(each, decision=None) if isinstance(each.decision, Approval) else each,
    )
