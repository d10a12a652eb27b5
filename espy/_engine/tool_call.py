"""Running the tool calls of one reply: at once, at most once, and only with leave."""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import anyio

from espy._engine import approval
from espy._engine.approval import Approval, State, Waiting, result_of
from espy._engine.context import CURRENT, JOURNAL, LOCK, Meter, Run, current
from espy._engine.events import ToolEnd, ToolStart
from espy._engine.listeners import emit, grace, hearing
from espy._engine.toolbox import Toolbox, offer
from espy._tools.json_schema import as_content
from espy._tools.tool import ToolContext
from espy._values.messages import Content, Message, ToolCall
from espy.errors import Paused, ReplayError, StorageError, ToolError, as_task, first_of, ungroup

if TYPE_CHECKING:
    from espy._agent.agent import Agent

INTERRUPTED = "interrupted, outcome unknown"


class Suspended(Exception):
    """A sub-agent has paused, or failed with `error` as it resumed, and can go on from `state`."""

    def __init__(self, state: State, error: Exception | None = None) -> None:
        self.state, self.error = state, error


async def run_tools(agent: Agent, calls: Sequence[ToolCall] | None, tools: Toolbox) -> list[Message]:
    """Ask the listeners about each call in turn, run the allowed ones at once, and keep what happened."""
    paused, agent._waiting = agent._waiting, ()  # Out of reach of the actions that tools and listeners start.
    if calls is None:
        if paused and approval.moved_on(agent.messages, paused[0].call):
            approval.refuse(agent.messages, paused)
            return []
        calls = [each.call for each in paused]
    runs: list[ToolRun] = []
    try:
        runs = [
            ToolRun(agent, call, tools, next((w for w in paused if w.call == call), None)) for call in calls
        ]
        for run in runs:
            await run.ask_listeners()
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException as error:
        agent._waiting = paused
        await _end_all(runs, error)
        raise
    untouched = [each for each in paused if all(run.resumed is not each for run in runs)]
    if held := [*untouched, *(run.waiting for run in runs if run.waiting)]:
        agent._aside = {**agent._aside, id(runs): approval.told_apart(held, paused)}
    try:
        if len(runs) == 1:
            await runs[0].go()
        else:
            async with anyio.create_task_group() as group:
                for run in runs:
                    group.start_soon(as_task, run.go)
    except BaseExceptionGroup as exits:  # Only the likes of SystemExit get here.
        raise first_of(exits) from None
    finally:
        results = _keep(agent, runs, paused)
    for run in runs:
        if run.failure is not None:
            raise run.failure
    if agent._waiting:
        raise Paused(agent, agent.pending)
    return results


async def _end_all(runs: list[ToolRun], error: BaseException) -> None:
    for run in runs:
        try:
            await run.end(error)
        except Exception as later:
            error.add_note(f"A listener then raised {later!r}")


def _keep(agent: Agent, runs: list[ToolRun], paused: tuple[Waiting, ...]) -> list[Message]:
    """File the results, and put them beyond the reach of a rollback."""
    aside = agent._aside.get(id(runs), ())  # With the decisions that were made meanwhile.
    agent._aside = {step: waiting for step, waiting in agent._aside.items() if step != id(runs)}
    places = {run.call.id: place for place, run in enumerate(runs)}
    waiting = [*aside, *(run.waiting for run in runs if run.allowed and run.waiting)]
    waiting.sort(key=lambda each: places.get(each.call.id, -1))
    agent._waiting = approval.told_apart(waiting, [*paused, *aside]) if waiting else ()
    results = [run.message() for run in runs if run.waiting is None]
    if runs:
        last = bool(agent._waiting or (agent.messages and agent.messages[-1].role == "assistant"))
        approval.file_results(agent.messages, runs[0].call, results, last=last)
        if agent._waiting or any(run.allowed or run.resumed for run in runs):
            agent._commit(agent._state())
    return results


def _setup_of(agent: Agent) -> tuple[object, ...]:
    """What a tool can change that decides the agent's next request."""
    return agent.system, agent.model, list(agent.tools), list(agent.messages)


class ToolRun(Run):
    """One tool call.

    Attributes:
        content: What the model is shown of `result`, fixed at once since the tool may go on changing that.
        record: What a journal has written down of its result.
        resumed: The paused call that this one goes on with.
        waiting: Set if it is to stay paused.
        failure: An error that must leave `run_tools`, once the other calls have finished.
    """

    def __init__(self, agent: Agent, call: ToolCall, tools: Toolbox, resumed: Waiting | None) -> None:
        super().__init__(agent, current())
        self.join_agent()
        self.call, self.resumed, self.args = call, resumed, call.args
        self.tools = Toolbox() if self.toolless else tools
        self.tool = self.tools.get(call.name)
        self.result: Any = INTERRUPTED
        self.content: Content = INTERRUPTED
        self.error: BaseException | None = ToolError(INTERRUPTED)
        self.record: dict[str, Any] | None = None
        self.waiting: Waiting | None = None
        self.failure: Exception | None = None
        self.allowed = self.announced = self.replayed = False
        self.began = time.perf_counter()
        self.approval = resumed.decision if resumed and isinstance(resumed.decision, Approval) else None
        offer([self.tool] if self.tool else [], toolless=False, speculative=self.speculative)
        if self.tool is None and resumed and resumed.ready and not isinstance(resumed.decision, str):
            raise ValueError(f"The approved call needs the tool {call.name}, which the agent lacks. Add it.")

    async def ask_listeners(self) -> None:
        resumed, journal = self.resumed, JOURNAL.get()
        if resumed is not None and not resumed.ready:
            self.waiting = resumed
            return
        if resumed is not None and isinstance(resumed.decision, str):
            return self._fail(ToolError(approval.denial(resumed.decision)))
        if self.approval is not None and self.approval.args is not None:
            self.args = self.approval.args
        self.announced = True
        if listeners := hearing(self, ToolStart):
            # A copy, since the call itself is shared with the buffer and every fork.
            args = self.args if all(each.passive for each in listeners) else copy.deepcopy(self.args)
            event = ToolStart(**self.ids(), call=self.call, args=args, approved=bool(resumed))
            event.replayed = journal is not None and journal.knows_tool(self.place, self.call, self.tool)
            await emit(self, listeners, event)
            self.args = event.args
            if event.denied is not None:
                return self._fail(ToolError(approval.denial(event.denied)))
            if event.paused:
                self.waiting = Waiting(self.call)
                return
        self.allowed = True

    async def go(self) -> None:
        self.began = time.perf_counter()
        token = CURRENT.set(self)
        try:
            if self.allowed:
                await self._run_once()
        except Suspended as pause:
            self.waiting, self.failure = Waiting(self.call, inner=pause.state), pause.error
        except Exception as error:
            self.failure = self.error = error
        except BaseException as error:
            await self.end(error)
            raise
        finally:
            CURRENT.reset(token)
        try:
            await self.end(None)
        except Exception as error:
            self.failure = self.failure or error

    async def _run_once(self) -> None:
        if self.approval is not None and not (self.tool and self.tool.repeatable):
            with LOCK:
                used, self.approval.used = self.approval.used, True
            if used:
                return self._fail(ToolError("Not run again: another fork of this agent has run this call."))
        if (journal := JOURNAL.get()) is None:
            return await self._run()
        if (outcome := await journal.start_tool(self)) is not None:
            self.replayed = True
            result, failed = outcome
            return self._finish(result, ToolError(result) if failed else None)
        self.meters += (own := Meter(),)  # The calls of its ToolStart listeners have records of their own.
        before = _setup_of(self.agent) if self.tool and self.tool._takes_context else None
        try:
            await self._run()
        except anyio.get_cancelled_exc_class():
            journal.stop_tool(self)
            raise
        journal.end_tool(self, own.total, changed=before is not None and _setup_of(self.agent) != before)

    async def _run(self) -> None:
        call = self.call
        if self.tool is None:
            names = ", ".join(each.name for each in self.tools) or "none"
            return self._fail(ToolError(f"Unknown tool {call.name!r:.80}. The tools are: {names}."))
        if call.malformed is not None and not self.args:
            return self._fail(ToolError(f"The arguments are not a valid JSON object: {call.malformed:.500}"))
        try:
            self._finish(await self.tool.run(self.args, ToolContext(self.agent, call.id)))
        except Exception as raised:
            error = ungroup(raised)
            broken = isinstance(error, StorageError) and (journal := JOURNAL.get()) and journal.broken
            if broken or error is self.listener_error or isinstance(error, Paused | Suspended | ReplayError):
                raise error from error.__cause__
            self._fail(error)

    def _finish(self, result: Any, error: BaseException | None = None) -> None:
        self.result, self.content, self.error = result, as_content(result), error

    def _fail(self, error: BaseException) -> None:
        text = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        self._finish("\n".join([text, *getattr(error, "__notes__", ())]), error)

    async def end(self, interruption: BaseException | None) -> None:
        try:
            if self.announced and (listeners := hearing(self, ToolEnd)):
                paused = self.waiting and Paused(self.agent, approval.undecided([self.waiting]))
                event = ToolEnd(
                    **self.ids(),
                    call=self.call,
                    args=self.args,
                    result=None if paused else self.result,
                    error=interruption or paused or self.error,
                    duration=time.perf_counter() - self.began,
                    usage=self.meter.total,
                    replayed=self.replayed,
                )
                try:
                    with grace(interruption):
                        await emit(self, listeners, event)
                finally:
                    content = as_content(event.result)
                    self.content = journal.as_shown(self, content) if (journal := JOURNAL.get()) else content
        finally:
            self.ended = True

    def message(self) -> Message:
        return result_of(self.call, self.content, is_error=self.error is not None)
