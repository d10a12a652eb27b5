"""The route that runs a turn of a thread, in the AG-UI protocol."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import attrs
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from espy import Agent, Message, Paused, Signal, Usage
from espy._agent.agent import send_steer, unheard_steers
from espy._concurrency import on_cancel
from espy._engine.labels import label
from espy.conversations._autosave import Autosave
from espy.serve._agui_events import RunEvents
from espy.serve._agui_request import RunRequest, read_run
from espy.serve._json import Json
from espy.serve._narrator import Narrator
from espy.serve._refusals import Refusal, refusal_for
from espy.serve._sse import Outbox
from espy.serve._thread import Thread, title_of
from espy.serve._threads import Threads
from espy.serve._transcript import prompt as shown_prompt

MOST_WAITING = 20  # The messages of one thread that may wait, for their turn or to be heard.


class RunRoute:
    """`/agui/NAME+TRIGGER`. A run goes on if its client hangs up."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._steerable: dict[str, _Run] = {}  # This process's runs that are under way, by stored id.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        outbox = Outbox()
        try:
            asked = read_run(await request.body())
            id = await self._threads.stored_id(request, asked.thread_id)
            name, *words = request.path_params["model"].split("+")
            run = _Run(
                self._threads, self._steerable, request, asked, id, name, words, RunEvents(asked, outbox)
            )
            await run.prepare()
        except (Exception, SystemExit) as error:
            await refusal_for(error).for_openai()(scope, receive, send)
            return
        refusal = None
        async with anyio.create_task_group() as group:
            group.start_soon(outbox.deliver, receive, send)
            try:
                await run.perform()
            except (Exception, SystemExit) as error:  # A tool that calls sys.exit must not end the server.
                refusal = refusal_for(error)
                if outbox.has_begun:
                    run.events.fail(run.usage, refusal)
            outbox.close()
        if refusal is not None and not outbox.has_begun:
            await refusal.for_openai()(scope, receive, send)


@attrs.define(eq=False)
class _Run:
    """One request for a run.

    Attributes:
        id: The stored id of its thread.
        name, words: The agent and the triggers, as the path gives them.
    """

    _threads: Threads
    _steerable: dict[str, _Run]
    _request: Request
    _asked: RunRequest
    id: str
    name: str
    words: list[str]
    events: RunEvents
    _chat: Agent[Any] = attrs.field(init=False)
    _prepared_state: Json = attrs.field(init=False)
    _autosave: Autosave = attrs.field(init=False)
    _narrator: Narrator | None = None

    @property
    def usage(self) -> Usage:
        return Usage() if self._narrator is None else self._narrator.usage

    async def prepare(self) -> None:
        """Make its fork."""
        service = self._threads.service
        service.resolve(self.name, self.words)
        self._chat = await service.fork(self.name, self._request)
        starting = service.agents[self.name].state
        changed = {key: value for key, value in self._chat.state.items() if starting.get(key, ...) != value}
        self._prepared_state = copy.deepcopy(changed)
        messages = self._chat.messages
        for place, message in enumerate(messages.copy()):
            if not messages.is_transient(message):  # They are the agent's own, as its system prompt is.
                messages[place] = label(attrs.evolve(message), {"hidden": True})

    async def perform(self) -> None:
        """Steer the run that is under way, or wait for the thread and run."""
        access = self._threads.access
        thread = await self._threads.read(self.id)
        await self._check(thread)  # A wrong request should not first wait for its turn.
        shown = self._threads.show(thread)
        prompt = self._asked.new_prompt(shown)
        if prompt is not None and await self._steer(prompt, shown):
            self.events.finish(self.usage, {"type": "success"}, {"steered": True})
            return
        if len(await access.runs.progress(self.id)) > MOST_WAITING:
            raise _too_many()
        if prompt is not None:
            self._add_to_progress(prompt, self._asked.id_among(shown))

        stop = Signal()
        async with access.runs.running(self.id, self._progress, stop):
            if not self._asked.decisions:  # A decision may yet be refused, and that needs its own status.
                self.events.start()
            with _cancelled_by(stop) as scope:
                async with access.opening(self.id, self._chat, None) as self._autosave:
                    await access.runs.notice_stops(self.id)  # It may have its turn because of a stop.
                    await anyio.lowlevel.checkpoint()
                    await self._take_turn()
        await self._finish(was_stopped=scope.cancelled_caught)

    async def _check(self, thread: Thread) -> None:
        """Raise a `Refusal` unless this request may go on with the thread as it is."""
        interrupts = thread.interrupts()
        for id in self._asked.decisions:
            if id not in interrupts:
                text = f"No call awaits a decision under the id {id!r:.80}. It may have been decided already."
                raise Refusal(409, text, code="interrupt_not_found", param="resume")
            if not await self._threads.may_approve(self._request, interrupts[id]):
                raise Refusal(403, "You may not decide this call.", code="approval_forbidden", param="resume")
        # Another agent may have a tool of the same name, which does something else.
        owner = thread.about.get("agent")
        if thread.paused and owner != self.name and owner in self._threads.service.agents:
            raise Refusal(
                409, f"A call of {owner} is waiting in this thread, so only {owner} can go on with it."
            )

    async def _steer(self, prompt: Message, shown: list[Json]) -> bool:
        """Hand the prompt to the run that is under way in this process, if there is one that can take it."""
        run = self._steerable.get(self.id)
        if run is None or run.name != self.name or self._asked.decisions or prompt.images or prompt.files:
            return False
        shown = [*shown, *run.events.messages.values()]
        if self._asked.new_prompt(shown) is None:  # It was sent twice, and now waits for its one answer.
            return False
        await run.hear(prompt, self._asked.id_among(shown))
        return True

    async def hear(self, prompt: Message, id: str) -> None:
        """Take a steer. It is stored before its sender is told so."""
        if len(unheard_steers(self._chat)) >= MOST_WAITING:
            raise _too_many()
        label(send_steer(self._chat, prompt.text), {"id": id})
        self._add_to_progress(prompt, id)
        await self._autosave.store_now()

    def _add_to_progress(self, prompt: Message, id: str) -> None:
        self.events.messages[id] = shown_prompt(prompt, id)

    def _progress(self) -> Json:
        return {"agent": self.name, "triggers": self.words, "messages": self.events.progress()}

    async def _take_turn(self) -> None:
        """Run the request on its thread, which others may have changed while it waited."""
        chat = self._chat
        thread = Thread.held_by(chat)
        await self._check(thread)
        shown = self._threads.show(thread)
        prompt = self._asked.new_prompt(shown)
        self.events.start()
        self.events.messages.clear()
        if prompt is not None and any(prompt == steer for steer in unheard_steers(chat)):
            prompt = None  # It was first sent as a steer, to a run that failed.
        elif prompt is None and not (self._asked.decisions or thread.is_unfinished()):
            return
        if prompt is not None:
            id = self._asked.id_among(shown)
            label(prompt, {"id": id})
            self._add_to_progress(prompt, id)
        shown += self.events.messages.values()
        self.events.catch_up(shown)

        interrupts = thread.interrupts()
        for id, decision in self._asked.decisions.items():
            if decision.approved:
                chat.approve(interrupts[id].id)
            else:
                chat.deny(interrupts[id].id, decision.reason)
        chat.state.update(self._prepared_state)  # The stored state has taken the place of the fork's.
        about = {
            "title": thread.about.get("title") or title_of(shown),
            "agent": self.name,
            "triggers": self.words,
            "guarded": thread.about.get("guarded", False),
        }
        self._narrator = Narrator(chat, self.events, about)
        self._steerable[self.id] = self
        try:
            await self._answer(prompt, self._narrator)
        finally:
            del self._steerable[self.id]

    async def _answer(self, prompt: Message | None, narrator: Narrator) -> None:
        if prompt is None or self._asked.decisions:
            await self._act(None, narrator)
        if prompt is not None:
            await self._act(prompt, narrator)
        while unheard_steers(self._chat):  # One came as the action paused, or as it was being stored.
            await self._act(None, narrator)

    async def _act(self, prompt: Message | None, narrator: Narrator) -> None:
        """Answer the prompt, or go on without one. Calls that await approval stay pending."""
        triggers = self._threads.service.resolve(self.name, self.words) or None
        listeners = narrator.listeners()
        try:
            with suppress(Paused):
                if prompt is None:
                    await self._chat.resume(triggers, listeners=listeners, keep_pending=True)
                else:
                    await self._chat.ask(prompt, triggers, listeners=listeners, keep_pending=True)
        finally:
            narrator.catch_up()  # Even after a failure, the client learns what its tools have done.

    async def _finish(self, *, was_stopped: bool) -> None:
        thread = await self._threads.read(self.id)
        interrupts = await self._threads.pending(self._request, thread)
        outcome: Json = {"type": "interrupt", "interrupts": interrupts} if interrupts else {"type": "success"}
        self.events.start()
        self.events.snapshot(self._threads.show(thread))
        self.events.finish(self.usage, {"type": "cancelled"} if was_stopped else outcome)


@contextmanager
def _cancelled_by(signal: Signal) -> Iterator[anyio.CancelScope]:
    with anyio.CancelScope() as scope:
        unsubscribe = on_cancel(signal, scope.cancel)
        try:
            yield scope
        finally:
            unsubscribe()


def _too_many() -> Refusal:
    return Refusal(429, f"{MOST_WAITING} messages already wait in this thread.", code="rate_limit_exceeded")
