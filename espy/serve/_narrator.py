"""Listens to a thread's action, tells its client what happens, and records what the turn used."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from typing import Any

from espy import (
    ActionEnd,
    ActionStart,
    Agent,
    AgentListener,
    Message,
    ModelStart,
    Note,
    Reasoning,
    Token,
    ToolStart,
    Usage,
)
from espy._agent.agent import conversation_of, send_steer, unheard_steers
from espy._engine.action import ActionRun
from espy._engine.audience import text_of
from espy._engine.events import Event
from espy._engine.labels import label, labels_of
from espy._engine.origins import origin_of
from espy._engine.run import current, current_action
from espy.conversations._autosave import Autosave
from espy.serve._agui_events import RunEvents
from espy.serve._json import Json
from espy.serve._samples import flow_of
from espy.serve._service import has_guardrail
from espy.serve._thread import MOST_RECEIPTS, STATE_KEY, Thread, receipt_of, title_of
from espy.serve._transcript import ids_of, parts_of, reasoning_id, transcript

MOST_FLOWS = 5


class _Passive(AgentListener):
    passive = True

    def __init__(self, kind: type[Event], hear: Callable[[Any], None]) -> None:
        super().__init__(kind)
        self._hear = hear

    def sync_method(self, event: Event, /) -> None:
        self._hear(event)


class Narrator:
    """Only the replies of the thread's own action are streamed, and only if no guardrail could replace them.

    Those of its listeners, tools and forks are not. So under a flow, the client gets only what was kept.

    Args:
        about: What to keep in the thread's entry in the state.

    Attributes:
        usage: What the run's actions have used.
    """

    def __init__(self, chat: Agent[Any], autosave: Autosave, events: RunEvents, about: Json) -> None:
        self.usage = Usage()
        self._chat = chat
        self._events = events
        self._about = about
        self._older = set(map(origin_of, chat.messages))
        self._steers: list[Message] = []
        self._action: ActionRun | None = None
        self._ended: ActionRun | None = None
        self._flows: list[Json] = []
        self._streamed_call: str | None = None
        self._autosave = autosave
        self._reply_id = ""
        self._before_reply: set[int] | None = None  # The buffer's origins, while a streamed reply has no id.

    def listeners(self) -> list[AgentListener]:
        """The listeners for one call of `ask` or `resume`."""
        return [
            _Passive(ActionStart, self._action_started),
            _Passive(ModelStart, self._model_started),
            _Passive(Token, self._token_came),
            _Passive(Reasoning, self._reasoning_came),
            _Passive(ToolStart, self._tool_started),
            _Passive(Note, self._noted),
            _Passive(ActionEnd, self._action_ended),
        ]

    def add_receipt(self, receipt: str) -> None:
        """Have the next action keep this receipt of its prompt."""
        self._about["receipts"] = [*self._about["receipts"], receipt]

    def steer(self, text: str, id: str) -> None:
        """Send a client's message as a steer. Once that is heard, the thread keeps a receipt of it."""
        labels = {"id": id, "said": text, "receipt": receipt_of(id, text)}
        self._steers.append(label(send_steer(self._chat, text), labels))

    def keep_dropped_answer(self) -> None:
        """A listener may drop a whole turn, as to refuse its prompt. The user must still get its answer."""
        action = self._ended
        self._ended = None
        text = "" if action is None or action.is_answer_stored else text_of(action.result)
        if text:
            reply = {"id": secrets.token_hex(6), "role": "assistant", "content": text}
            self._chat.state[STATE_KEY] = Thread.held_by(self._chat).about_with_dropped(reply)
            self._events.add(reply)

    def catch_up(self) -> None:
        """Send what the conversation has gained, and the client has not been sent."""
        self._label_new_messages()
        messages = Thread.held_by(self._chat).messages
        ids = ids_of(messages)
        for place, message in enumerate(messages):
            if origin_of(message) not in self._older:
                for part in parts_of(messages, place, ids[place], guarded=self._about["guarded"]):
                    self._events.add(part)

    def _label_new_messages(self) -> None:
        """Label the asides, and give the latest reply the id that it was streamed under."""
        self._autosave.label_asides()
        if self._before_reply is None:
            return
        for reply in self._chat.messages:
            is_new = reply.role == "assistant" and origin_of(reply) not in self._before_reply
            if is_new and labels_of(reply).keys() <= {"draft"}:
                label(reply, {"id": self._reply_id})
                self._before_reply = None
                return

    def _is_own(self) -> bool:
        """Whether the running code is the thread's action itself."""
        return current() is self._action

    def _action_started(self, event: ActionStart) -> None:
        if self._action is None:
            self._action = current_action()
            self._note_thread()

    def _note_thread(self) -> None:
        """This happens inside the action, so that a first turn which fails starts no thread."""
        self._autosave.label_asides()
        self._about["guarded"] |= has_guardrail(self._chat)  # A trigger may have added one.
        unheard = set(map(id, unheard_steers(self._chat)))
        heard = [labels_of(each)["receipt"] for each in self._steers if id(each) not in unheard]
        receipts = [*self._about["receipts"], *heard][-MOST_RECEIPTS:]
        self._chat.state[STATE_KEY] = {**self._about, "receipts": receipts}

    def _note_title(self) -> None:
        """A listener may mask the first prompt, so the title is not fixed until a later run."""
        if STATE_KEY in self._chat.state and not self._about["title"]:
            thread = Thread.held_by(self._chat)
            title = title_of(transcript(thread.messages, guarded=True))
            self._chat.state[STATE_KEY] = {**thread.about, "title": title}

    def _model_started(self, event: ModelStart) -> None:
        if self._is_own():
            self._note_thread()
            self._note_title()
            self.catch_up()
            self._streamed_call = None if has_guardrail(self._chat) else event.run_id
            self._reply_id = secrets.token_hex(6)
            self._before_reply = set(map(origin_of, self._chat.messages))

    def _token_came(self, event: Token) -> None:
        if event.run_id == self._streamed_call:
            self._events.stream(self._reply_id, "assistant", event.text)

    def _reasoning_came(self, event: Reasoning) -> None:
        if event.run_id == self._streamed_call and event.text:
            self._events.stream(reasoning_id(self._reply_id), "reasoning", event.text)

    def _tool_started(self, event: ToolStart) -> None:
        if self._is_own():
            self.catch_up()

    def _noted(self, event: Note) -> None:
        flow = flow_of(event)
        if flow is not None and self._may_show(event):
            self._flows = [*self._flows, flow][-MOST_FLOWS:]

    def _may_show(self, note: Note) -> bool:
        """A flow's samples would get round a check on a tool's result, or in an outer `around` listener."""
        run = current()
        assert run is not None and self._action is not None
        is_wrapped = len(self._action.arounds) > 1 and note.run_id != self._action.id
        return not (is_wrapped or note.agent.speculative or any(each.is_tool_call for each in run.lineage()))

    def _action_ended(self, event: ActionEnd) -> None:
        if self._action is None or event.run_id != self._action.id:
            return
        self.usage += event.usage
        self._label_new_messages()
        if event.error is None:
            self._note_thread()
        self._note_title()
        conversation = conversation_of(self._chat)
        last = conversation.last_lasting()
        if last is not None and origin_of(last) not in self._older:
            flows = {"flows": self._flows} if self._flows and event.error is None else {}
            conversation.relabel(last, {"usage": event.usage.to_dict(), **flows})
        self._ended = self._action
        self._action = None
        self._flows = []
