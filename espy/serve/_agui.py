"""The route that runs a turn of a thread, in the AG-UI protocol."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
import attrs
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from espy import Agent, Message, Paused, Signal, Usage
from espy._agent.agent import unheard_steers
from espy._concurrency import on_cancel
from espy._engine import handoff
from espy._engine.events import Trigger
from espy._engine.labels import label, labels_of
from espy.conversations._autosave import Autosave
from espy.serve._agui_events import RunEvents
from espy.serve._agui_request import RunRequest, read_run
from espy.serve._json import Json
from espy.serve._narrator import Narrator
from espy.serve._refusals import Refusal, refusal_for
from espy.serve._service import reads_prompts
from espy.serve._sse import Outbox
from espy.serve._thread import Thread, title_of
from espy.serve._threads import Threads
from espy.serve._transcript import prompt as shown_prompt

MOST_WAITING = 20  # The messages of one thread that may wait behind the one that is being answered.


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
    _triggers: list[Trigger] = attrs.field(init=False)
    _prepared_state: Json = attrs.field(init=False)  # The fork's state, as `prepare` has left it.
    _narrator: Narrator | None = None
    _key: str = attrs.field(factory=lambda: secrets.token_hex(8))  # It names this run in the progress.
    _steered_by: set[str] = attrs.field(factory=set)  # The keys of the requests whose prompts it has taken.

    @property
    def usage(self) -> Usage:
        return Usage() if self._narrator is None else self._narrator.usage

    async def prepare(self) -> None:
        """Make its fork."""
        self._triggers = self._threads.service.resolve(self.name, self.words)
        self._chat = await self._threads.service.fork(self.name, self._request)
        self._prepared_state = copy.deepcopy(self._chat.state)

    async def perform(self) -> None:
        """Wait for the thread, and run. If the run before has heard it as a steer, nothing is left to do."""
        access = self._threads.access
        thread = await self._threads.read(self.id)
        await self._check(thread)  # A wrong request should not first wait for its turn.
        if len(await access.runs.progress(self.id)) > MOST_WAITING:
            raise Refusal(
                429, f"{MOST_WAITING} messages already wait in this thread.", code="rate_limit_exceeded"
            )
        shown = self._threads.show(thread)
        prompt = self._asked.new_prompt(thread, shown)
        if prompt is not None:
            self._add_to_progress(prompt, self._asked.id_among(shown))

        stop = Signal()
        async with access.runs.running(self.id, self._progress, stop):
            if not self._asked.decisions:  # A decision may yet be refused, and that needs its own status.
                self.events.start()
                await self._steer()
            with _cancelled_by(stop) as scope:
                async with access.opening(self.id, self._chat, None) as autosave:
                    await access.runs.notice_stops(self.id)  # It may have its turn because of a stop.
                    await anyio.lowlevel.checkpoint()
                    await self._take_turn(autosave)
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
        service = self._threads.service
        owner = thread.about.get("agent")
        if thread.paused and owner != self.name and owner in service.agents:
            raise Refusal(
                409, f"A call of {owner} is waiting in this thread, so only {owner} can go on with it."
            )
        if owner is None and any(service.has_namesakes(each.call.name) for each in thread.paused):
            raise Refusal(
                409, "Several agents have the tool that is waiting, and this thread does not say whose it is."
            )

    async def _steer(self) -> None:
        """Hand the prompt to the run that is under way in this process, if that can take it."""
        prompt = self._asked.prompt
        if self.id not in self._steerable or prompt is None or prompt.images or prompt.files:
            return
        queue = [each.get("key") for each in await self._threads.access.runs.progress(self.id)]
        run = self._steerable.get(self.id)
        if run is None or self._key not in queue:
            return
        is_next = run.answers_all(queue[: queue.index(self._key)])
        is_alike = run.name == self.name and set(run.words) == set(self.words)
        # Only a new message with an id of its own is in the progress under that id.
        is_new = self._asked.prompt_id in self.events.messages.keys() - run.events.messages.keys()
        if is_next and is_alike and is_new and not reads_prompts(self._chat, self._triggers):
            run.hear(prompt, self._asked.prompt_id, self._key)

    def answers_all(self, keys: list[str]) -> bool:
        """Whether each of these requests is this one or a steer of it. A steer may overtake no other."""
        return {self._key, *self._steered_by}.issuperset(keys)

    def hear(self, prompt: Message, id: str, key: str) -> None:
        assert self._narrator is not None
        self._narrator.steer(prompt.text, id)
        self._steered_by.add(key)
        self._add_to_progress(prompt, id)

    def _add_to_progress(self, prompt: Message, id: str) -> None:
        self.events.messages[id] = shown_prompt(prompt, id)

    def _progress(self) -> Json:
        messages = self.events.progress()
        return {"key": self._key, "agent": self.name, "triggers": self.words, "messages": messages}

    async def _take_turn(self, autosave: Autosave) -> None:
        """Run the request on its thread, which others may have changed while it waited."""
        thread = Thread.held_by(self._chat)
        await self._check(thread)
        shown = self._threads.show(thread)
        prompt = self._asked.new_prompt(thread, shown)
        self.events.start()
        self.events.messages.clear()
        if prompt is None and not (self._asked.decisions or thread.is_unfinished()):
            return
        if prompt is not None:
            prompt_id = self._asked.id_among(shown)
            self._add_to_progress(label(prompt, {"id": prompt_id}), prompt_id)
        title = thread.about.get("title") or title_of(shown)
        shown += self.events.messages.values()
        self.events.catch_up(shown)

        interrupts = thread.interrupts()
        for id, decision in self._asked.decisions.items():
            if decision.approved:
                self._chat.approve(interrupts[id].id)
            else:
                self._chat.deny(interrupts[id].id, decision.reason)
        about = {
            "title": title,
            "agent": self.name,
            "triggers": self.words,
            "guarded": thread.about.get("guarded", False),
            "prepared": self._set_state(thread),
            "receipts": thread.about.get("receipts", []),
        }
        self._narrator = Narrator(self._chat, autosave, self.events, about)
        if prompt is not None and self._asked.decisions:  # No steer may come before that prompt.
            await self._act(None, self._narrator)
        self._steerable[self.id] = self
        try:
            await self._answer(prompt, self._narrator)
        finally:
            del self._steerable[self.id]

    def _set_state(self, thread: Thread) -> list[str]:
        """Give the keys that `prepare` has ever changed their values for this run, and return those keys."""
        state = self._chat.state
        prepared = self._prepared_state
        starting = self._threads.service.agents[self.name].state
        changed = [
            key for key in {**starting, **prepared} if starting.get(key, ...) != prepared.get(key, ...)
        ]
        keys = sorted({*thread.about.get("prepared", ()), *changed})
        for key in keys:
            state.pop(key, None)
        state.update({key: prepared[key] for key in keys if key in prepared})
        if thread.about.get("agent", self.name) != self.name:  # The caller has chosen another agent.
            state.pop(handoff.KEY, None)
        return keys

    async def _answer(self, prompt: Message | None, narrator: Narrator) -> None:
        if prompt is not None:
            narrator.add_receipt(self._asked.receipt())
        await self._act(prompt, narrator)
        # A client's steer may have come as the action paused, or as it was being stored.
        while any("id" in labels_of(steer) for steer in unheard_steers(self._chat)):
            await self._act(None, narrator)

    async def _act(self, prompt: Message | None, narrator: Narrator) -> None:
        """Answer the prompt, or go on without one. Calls that await approval stay pending."""
        triggers = self._triggers or None
        listeners = narrator.listeners()
        try:
            with suppress(Paused):
                if prompt is None:
                    await self._chat.resume(triggers, listeners=listeners, keep_pending=True)
                else:
                    await self._chat.ask(prompt, triggers, listeners=listeners, keep_pending=True)
        finally:
            narrator.catch_up()  # Even after a failure, the client learns what its tools have done.
        narrator.keep_dropped_answer()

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
