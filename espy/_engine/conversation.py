"""A conversation: its messages, its state, its paused calls, and how far it can roll back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from espy._engine import approval, tool_results
from espy._engine.approval import Approval, PausedCall, Snapshot
from espy._engine.buffer import MessageStack
from espy._engine.labels import labelled_copy
from espy._engine.state import NO_STATE, FrozenState, State
from espy._values.memo import memo_of
from espy._values.messages import Content, Message, ToolCall
from espy._values.unfinished import NOTHING_UNFINISHED, Unfinished

if TYPE_CHECKING:
    from espy._engine.action import ActionRun

PausedCalls = tuple[PausedCall, ...]


def forks_part_after(message: Message) -> bool:
    """Whether a conversation was forked while this was its last message."""
    return "forked" in memo_of(message)


class Conversation:
    """A conversation. Only the methods here, and the user through `messages` and `state`, change it.

    Attributes:
        messages: The buffer. It also knows which messages are prompts, and which are transient.
        waiting: The tool calls that are paused.
        heard: The steers that it has heard, of those that are still in an inbox.
        adoptions: How many forks it has adopted.
        committed: The conversation as it was after its latest side effect, if it has had one.
        system_text: What the system prompt last said, if it is a function.
    """

    __slots__ = (
        "_aside",
        "_marks",
        "_stand_ins",
        "_steps",
        "_unfinished",
        "adoptions",
        "committed",
        "heard",
        "messages",
        "state",
        "system_text",
        "waiting",
    )

    def __init__(
        self, messages: Iterable[Message] = (), waiting: PausedCalls = (), state: FrozenState = NO_STATE
    ) -> None:
        self.messages = MessageStack(messages)
        self.waiting = waiting
        self.state = State(state)
        self.heard: tuple[Message, ...] = ()
        self.adoptions = 0
        self.committed: Snapshot | None = None
        self.system_text: str | None = None
        # For each step of tool calls that is running, a function that ends it in a copy of this one.
        self._steps: dict[object, Callable[[Conversation], None]] = {}
        # The forks on which `around` listeners run its actions, each with its `committed` from before.
        self._stand_ins: tuple[tuple[ActionRun, Conversation, Snapshot | None], ...] = ()
        # For each step of tool calls that is running, those of its calls that are paused.
        self._aside: dict[object, PausedCalls] = {}
        # For each action that is running, what a failure rolls back to.
        self._marks: dict[ActionRun, Snapshot] = {}
        # What a failure has cut short. It holds for as long as this message is the last.
        self._unfinished: tuple[Message, Unfinished] | None = None

    # Copies

    def fork(self) -> Conversation:
        """An independent copy, in which no action is running. It copies no message."""
        if self.messages:
            memo_of(self.messages[-1])["forked"] = True
        fork = Conversation(self.messages, self.waiting, self.state.check())
        fork.messages._buffer.owner = self.messages._buffer.owner
        fork.state.announced = self.state.announced
        fork.heard = self.heard
        fork.system_text = self.system_text
        fork._unfinished = self._unfinished
        return fork

    def snapshot(self) -> Snapshot:
        return Snapshot(self.messages.copy(), self.waiting, self.state.freeze(), self.heard)

    def to_save(self) -> Snapshot:
        """A snapshot that also has the paused calls of the steps that are running."""
        return Snapshot(self.messages.copy(), self._all_waiting(), self.state.check(), self.heard)

    def if_interrupted(self, ending: ActionRun | None = None) -> Snapshot:
        """The conversation as it would be if every running action but `ending` were cancelled now."""
        if self._steps:
            copy = self._copy_with(self._aside)
            for end_step in reversed(self._steps.values()):
                end_step(copy)
            return copy.snapshot()
        for action, fork, before in self._stand_ins:
            if action is not ending and fork.has_acted_since(before):
                return fork.if_interrupted()
        marks = [mark for action, mark in self._marks.items() if action is not ending]
        return marks[0] if marks else self.snapshot()

    def _copy_with(self, aside: dict[object, PausedCalls]) -> Conversation:
        copy = Conversation(self.messages, self.waiting, self.state.freeze())
        copy.heard = self.heard
        for step, waiting in aside.items():
            copy.set_aside(step, waiting, waiting)
        return copy

    def has_acted_since(self, committed: Snapshot | None) -> bool:
        return bool(self._steps) or self.committed is not committed

    def restore(self, snapshot: Snapshot) -> None:
        self.messages._buffer.become(snapshot.messages._buffer)
        self.waiting = snapshot.waiting
        self.state.restore(snapshot.state)
        self.heard = snapshot.heard

    def adopt(self, fork: Conversation) -> None:
        fork.state.check()
        self.adoptions += 1
        self.restore(fork.snapshot())
        self.system_text = fork.system_text
        self._unfinished = fork._unfinished
        if fork.committed is not None:
            self._commit(fork.committed)

    def replace_messages(self, messages: Iterable[Message]) -> None:
        self.messages._buffer.replace(MessageStack(messages)._buffer)

    def relabel(self, message: Message, labels: Mapping[str, Any]) -> None:
        """Give more labels to one of its messages, which a store may already have."""
        place = max(at for at, each in enumerate(self.messages) if each is message)
        unfinished = self.unfinished()  # It may be tied to the object that is about to go.
        self.messages[place] = labelled_copy(message, labels)
        self.note_failure(unfinished)

    # Actions

    def begin(self, action: ActionRun) -> None:
        """Mark the point that `action` rolls back to if it fails."""
        self.state.check()
        self._marks[action] = self.snapshot()
        self.messages._buffer.claim_transient(action)

    def mark_of(self, action: ActionRun) -> Snapshot | None:
        return self._marks.get(action)

    def add_stand_in(self, action: ActionRun, fork: Conversation) -> None:
        """Note that `action` runs on `fork`, whose side effects this one will adopt if it fails."""
        self._stand_ins += ((action, fork, fork.committed),)

    def push_prompt(self, prompt: Content | Message, *, keep_pending: bool = False) -> Message:
        """Add a prompt. The conversation has then moved on, so the paused calls are refused, or deferred."""
        if keep_pending:
            self.waiting = tool_results.defer(self.messages, self.waiting)
        elif self.waiting:
            tool_results.refuse(self.messages, self.waiting)
            self.waiting = ()
            self._amend_marks(approval.withdraw)
        return self.messages.push(prompt)

    def hear(self, steer: Message) -> None:
        self.messages.append(steer)
        self.heard += (steer,)

    def edit_mark(self, action: ActionRun, edit: Callable[[MessageStack], MessageStack]) -> None:
        """Change the messages that `action` rolls back to."""
        mark = self._marks[action]
        self._marks[action] = attrs.evolve(mark, messages=edit(mark.messages))

    def roll_back(self, action: ActionRun) -> None:
        mark = self._marks.get(action)
        if mark is not None:
            self.restore(mark)

    def end(self, action: ActionRun) -> None:
        self._marks.pop(action, None)
        if self._stand_ins:
            self._stand_ins = tuple(each for each in self._stand_ins if each[0] is not action)

    def _commit(self, snapshot: Snapshot) -> None:
        """Make `snapshot` the furthest that any running action can roll back to."""
        self.committed = snapshot
        self._stand_ins = ()
        self._marks = dict.fromkeys(self._marks, snapshot)

    def _amend_marks(self, change: Callable[[PausedCalls], PausedCalls]) -> None:
        """Change the paused calls in each mark too, or a rollback would undo the user's decision."""
        for action, mark in list(self._marks.items()):
            self._marks[action] = attrs.evolve(mark, waiting=change(mark.waiting))

    # Approval

    def pending(self) -> list[ToolCall]:
        return approval.undecided(self._all_waiting())

    def decide(self, call_id: str, decision: Approval | str) -> None:
        """Approve a paused call, or deny it with a reason."""

        def decided(waiting: PausedCalls) -> PausedCalls:
            return approval.decide(waiting, call_id, decision)

        approval.check_id(self._all_waiting(), call_id)
        self.waiting = decided(self.waiting)
        self._aside = {step: decided(waiting) for step, waiting in self._aside.items()}
        self._amend_marks(decided)

    def note_pause(self, ended: Unfinished) -> None:
        """Record on the paused calls what their pause has cut short."""

        def noted(waiting: PausedCalls) -> PausedCalls:
            return tuple(
                each if each.deferred else attrs.evolve(each, unfinished=each.unfinished + ended)
                for each in waiting
            )

        self.waiting = noted(self.waiting)
        self._amend_marks(noted)

    def note_failure(self, ended: Unfinished) -> None:
        """Record what a failure has cut short, after a step that no rollback takes away."""
        last = self.last_lasting()
        if last is not None and ended != NOTHING_UNFINISHED:
            self._unfinished = (last, self.unfinished() + ended)

    def unfinished(self) -> Unfinished:
        """What a failure has cut short, unless the conversation has gone on since."""
        if self._unfinished is None:
            return NOTHING_UNFINISHED
        last, ended = self._unfinished
        return ended if last is self.last_lasting() else NOTHING_UNFINISHED

    def unfinished_if_interrupted(self, snapshot: Snapshot, ending: ActionRun | None) -> Unfinished:
        """What would be cut short, if `snapshot` were all that a crash had left."""
        has_acted = bool(snapshot.messages) and snapshot.messages[-1].role == "tool"
        if not has_acted:
            return self.unfinished()
        return sum((action.unfinished() for action in self._marks if action is not ending), self.unfinished())

    def last_lasting(self) -> Message | None:
        return next((each for each in reversed(self.messages) if not self.messages.is_transient(each)), None)

    def messages_to_send(self) -> tuple[Message, ...]:
        """The buffer, with each paused call refused. A call with no result would be sent as perhaps run."""
        if not self.waiting:
            return tuple(self.messages)
        messages = self.messages.copy()
        tool_results.refuse(messages, self.blocking())
        return tuple(messages)

    def blocking(self) -> PausedCalls:
        """The paused calls that the conversation has not gone on without."""
        return tuple(each for each in self.waiting if not each.deferred)

    def _all_waiting(self) -> PausedCalls:
        return sum(self._aside.values(), self.waiting)

    # A step of tool calls

    def calls_to_resume(self, *, keep_pending: bool) -> list[ToolCall]:
        """The paused calls to go on with. Those that the conversation has overtaken are refused first."""
        blocking = self.blocking()
        is_overtaken = bool(blocking) and tool_results.moved_on(self.messages, blocking[0].call)
        if is_overtaken and not keep_pending:
            tool_results.refuse(self.messages, blocking)
            self.waiting = tuple(each for each in self.waiting if each.deferred)
        must_defer = keep_pending and (is_overtaken or not all(each.ready for each in blocking))
        if must_defer or any(each.deferred and each.ready for each in self.waiting):
            self.waiting = tool_results.recall(self.messages, tool_results.defer(self.messages, self.waiting))
        return [each.call for each in self.blocking()]

    def take_paused(self) -> PausedCalls:
        """Take the paused calls out, so that actions started by tools and listeners cannot run them."""
        paused = self.waiting
        self.waiting = ()
        return paused

    def put_back(self, paused: PausedCalls) -> None:
        self.waiting = paused

    def set_aside(self, step: object, waiting: Sequence[PausedCall], earlier: PausedCalls) -> None:
        """Keep calls where the user can decide on them, while the other calls of their step run."""
        if waiting:
            self._aside = {**self._aside, step: approval.told_apart(waiting, earlier)}

    def begin_step(self, step: object, end: Callable[[Conversation], None]) -> None:
        self._steps[step] = end

    def end_step(
        self,
        step: object,
        calls: Sequence[ToolCall],
        results: Sequence[Message],
        *,
        newly_paused: Sequence[PausedCall],
        earlier: PausedCalls,
        had_effect: bool,
    ) -> None:
        """File the results of a step. If it ran or paused a call, no rollback can take them away."""
        self._steps.pop(step, None)
        aside = self._aside.get(step, ())  # These carry the decisions that were made meanwhile.
        self._aside = {other: waiting for other, waiting in self._aside.items() if other is not step}
        order = {call.id: index for index, call in enumerate(calls)}
        waiting = sorted([*aside, *newly_paused], key=lambda each: order.get(each.call.id, -1))
        self.waiting = approval.told_apart(waiting, [*earlier, *aside]) if waiting else ()
        if not calls:
            return
        ends_with_reply = bool(self.messages) and self.messages[-1].role == "assistant"
        is_paused = bool(self.waiting and self.blocking())
        tool_results.file_results(self.messages, calls[0], results, last=is_paused or ends_with_reply)
        if is_paused or had_effect:
            self._commit(self.snapshot())
