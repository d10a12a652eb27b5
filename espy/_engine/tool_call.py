"""One tool call, which runs at most once, and only if the listeners allow it."""

from __future__ import annotations

import copy
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic

import anyio
import attrs
from typing_extensions import TypeVar

from espy._concurrency import LOCK, run_together
from espy._concurrency.interrupts import interruptible
from espy._engine import approval, handoff, tool_results, wrappers
from espy._engine.approval import Approval, PausedCall, Snapshot
from espy._engine.events import ToolEnd, ToolStart
from espy._engine.labels import label
from espy._engine.listeners import emit, listeners_for, note_state, reporting
from espy._engine.run import CURRENT, Run, current
from espy._engine.state import FrozenState
from espy._engine.tool_results import INTERRUPTED, WITHHELD
from espy._engine.toolbox import Toolbox, offer
from espy._tools.gate import needs_approval
from espy._tools.json_schema import as_content
from espy._tools.tool import HiddenArgument, is_enabled, is_resumable
from espy._values.messages import Citation, Content, Message, ToolCall
from espy.errors import Paused, ReplayError, ToolError, ungroup

if TYPE_CHECKING:
    from espy._agent.agent import Agent

D = TypeVar("D", default=Any)

_log = logging.getLogger("espy")


@attrs.frozen
class ToolContext(HiddenArgument, Generic[D]):
    """A tool's parameter of this type is hidden from the model, and gets the calling agent and call id."""

    agent: Agent[D]
    call_id: str

    @property
    def data(self) -> D:
        """The calling agent's `data`. `ToolContext[User]` gives it a type."""
        return self.agent.data


class Suspended(Exception):
    """A sub-agent has paused, or has failed with `error` as it resumed. It can go on from `snapshot`."""

    def __init__(self, snapshot: Snapshot, error: Exception | None = None) -> None:
        self.snapshot = snapshot
        self.error = error


class ToolRun(Run):
    """One tool call.

    Attributes:
        holder: The agent that the conversation had been handed to when the call was made.
        tool: It is `None` if the model named a tool that it was not offered.
        resumed: The paused call that this one goes on with.
        approval: The user's approval, if this call was paused.
        waiting: This is set if the call is to stay paused.
        allowed: Whether the listeners have let it run.
        failure: An error that `run_tools` must raise, once the other calls have finished.
        began: When it started, by `time.perf_counter`.
        content: What the model is shown of `result`. It is fixed at once, since the tool may change `result`.
        citations: The sources that `result` rests on.
        starting_state: A wrapper may set this, to have a sub-agent start from the state that it had before.
        is_queued: Whether it waits for the sequential calls before it.
        is_withheld: Whether the `ToolEnd` listeners have yet to pass `content`, or have failed.
        will_replay: A wrapper sets this, as the call begins, if it expects to give the result itself.
        replayed: A wrapper sets this when it does so.
    """

    is_tool_call = True
    will_replay = False
    replayed = False
    citations: tuple[Citation, ...] = ()
    starting_state: FrozenState | None = None
    is_queued = False

    def __init__(
        self, agent: Agent, call: ToolCall, tools: Toolbox | None, paused: Sequence[PausedCall]
    ) -> None:
        super().__init__(agent, current())
        self.call = call
        self.args = call.args
        self.resumed = next((each for each in paused if each.call == call and not each.deferred), None)
        self.holder = self.resumed.holder if self.resumed else handoff.holder_of(agent)
        decision = self.resumed.decision if self.resumed else None
        if isinstance(decision, str):  # A denial needs no tool, and that agent may be gone.
            self.holder = None
        if self.context.no_tools:
            tools = Toolbox()
        self.tools: Toolbox = handoff.setting_of(agent, "_tools", self.holder) if tools is None else tools
        self.tool = self.tools.get(call.name) if self._was_offered(call.name) else None
        self.approval = decision if isinstance(decision, Approval) else None
        self.waiting: PausedCall | None = None
        self.failure: Exception | None = None
        self.allowed = False
        self._announced = False
        self.is_withheld = False
        self._message: Message | None = None
        self.began = time.perf_counter()
        self.finish(INTERRUPTED, ToolError(INTERRUPTED))  # This stands unless the call gets to its end.
        self._wrappers = wrappers.begin(self)
        handoff.join_holder(self, self.holder)
        if self.tool is not None:
            offer([self.tool], self)
        elif self.resumed and self.resumed.ready and not isinstance(decision, str):
            raise ValueError(f"The approved call needs the tool {call.name}, which the agent lacks. Add it.")

    def finish(self, result: Any, error: BaseException | None = None) -> None:
        self.result = result
        self.content: Content = as_content(result)
        self.error = error

    def _was_offered(self, name: str) -> bool:
        return self.call.offered is None or name in self.call.offered

    async def ask_listeners(self) -> None:
        """Decide whether the call runs, is denied or is paused."""
        resumed = self.resumed
        if resumed is not None and not resumed.ready:
            self.waiting = resumed
            return
        if resumed is not None and isinstance(resumed.decision, str):
            self._fail(ToolError(tool_results.denial(resumed.decision)))
            return
        if self.approval is not None and self.approval.args is not None:
            self.args = self.approval.args
        self._announced = True
        listeners = listeners_for(self, ToolStart)
        if not listeners:
            await self._ask_tool()
            return
        # Listeners get a copy to change, since the buffer and every fork share the call's own arguments.
        args = self.args if all(each.passive for each in listeners) else copy.deepcopy(self.args)
        event = ToolStart(
            **self.ids(), call=self.call, args=args, approved=bool(resumed), replayed=self.will_replay
        )
        await emit(self, listeners, event)
        self.args = event.args
        if event.denied is not None:
            self._fail(ToolError(tool_results.denial(event.denied)))
        elif event.paused:
            self._pause()
        else:
            await self._ask_tool()

    async def _ask_tool(self) -> None:
        """Let the call run, unless its tool wants approval for these arguments."""
        tool = self.tool
        if tool is None or not tool.approval or self.resumed is not None:
            self.allowed = True
        elif self._is_enabled() and self._is_readable():
            try:
                must_wait = await needs_approval(tool, self.args, ToolContext(self.agent, self.call.id))
            except ToolError as error:  # Nobody should be asked to approve arguments that are not valid.
                self._fail(error)
                return
            if must_wait:
                self._pause()
            self.allowed = not must_wait

    def _pause(self, inner: Snapshot | None = None) -> None:
        self.waiting = PausedCall(self.call, inner=inner, holder=self.holder)

    def refuse(self, reason: str) -> None:
        """Take back the listeners' permission, before the call has begun."""
        self.allowed = False
        self._fail(ToolError(reason))

    async def perform(self) -> None:
        self.is_queued = False
        if self.allowed and self.tool is not None and self.tool.shield:
            # asyncio's own cancellation passes through a shield, but not into a task of a task group.
            await run_together([self._perform_shielded])
        else:
            await self._perform()

    async def _perform_shielded(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._perform()

    async def _perform(self) -> None:
        self.began = time.perf_counter()
        token = CURRENT.set(self)
        try:
            if self.allowed and self.waiting is None and self._use_approval():
                await self._wrapped_invoke()
        except Suspended as pause:
            self._pause(pause.snapshot)
            self.failure = pause.error
        except Exception as error:
            self.failure = error
            self.error = error
        except BaseException as error:
            await self.announce_end(error)
            raise
        finally:
            CURRENT.reset(token)
        try:
            await self.announce_end(None)
            for callback in reversed(self.on_end):  # The innermost wrapper's comes first.
                await callback(self)
        except Exception as error:
            self.failure = self.failure or error

    def _use_approval(self) -> bool:
        """Whether the call may go on. Forks share an approval, and only the first of them may use it."""
        if self.approval is None or (self.tool and self.tool.repeatable):
            return True
        with LOCK:
            already_used = self.approval.used
            self.approval.used = True
        if already_used:
            self._fail(ToolError("Not run again: another fork of this agent has run this call."))
        return not already_used

    async def _wrapped_invoke(self) -> None:
        invoke: Callable[[], Awaitable[None]] = self._invoke
        for wrapper in reversed(self._wrappers):
            invoke = functools.partial(wrapper.tool_call, self, invoke)
        if self.tool is not None and not (self.tool.repeatable or is_resumable(self.tool)):
            for run in self.lineage():
                run.core.has_side_effect = True
        await invoke()
        await note_state(self)

    @interruptible
    async def _invoke(self) -> None:
        call = self.call
        if self.tool is None:
            offered = [each for each in self.tools if self._was_offered(each.name)]
            names = ", ".join(each.name for each in offered if is_enabled(each, self.agent)) or "none"
            self._fail(ToolError(f"Unknown tool {call.name!r:.80}. The tools are: {names}."))
            return
        if not (self._is_enabled() and self._is_readable()):
            return
        try:
            self.finish(await self.tool.run(self.args, ToolContext(self.agent, call.id)))
        except Exception as raised:
            error = ungroup(raised)
            if self._stops_the_run(error):
                raise error from error.__cause__
            if not isinstance(error, ToolError):
                _log.error("The tool %s crashed. The model is told, and goes on.", call.name, exc_info=error)
            self._fail(error)
        try:
            self.core.conversation.state.check()
        except ValueError as error:
            _log.error("The tool %s fails. %s", call.name, error)
            self._fail(ToolError(f"The tool ran, but {error}"))

    def _is_enabled(self) -> bool:
        """Whether its tool may run now. If not, the call fails."""
        if self.tool is None or is_enabled(self.tool, self.agent):
            return True
        self._fail(ToolError(tool_results.DISABLED))
        return False

    def _is_readable(self) -> bool:
        """Whether the call has arguments. If the model wrote something else, the call fails."""
        malformed = self.call.malformed
        if malformed is None or self.args:
            return True
        self._fail(ToolError(f"The arguments are not a valid JSON object: {malformed:.500}"))
        return False

    def _stops_the_run(self, error: BaseException) -> bool:
        """Most errors go to the model as the tool's result. These are not the tool's own, so they don't."""
        if error is self.listener_error or isinstance(error, Paused | Suspended | ReplayError):
            return True
        return any(wrapper.is_fatal(error) for wrapper in self._wrappers)

    def _fail(self, error: BaseException) -> None:
        text = str(error) if isinstance(error, ToolError) else f"{type(error).__name__}: {error}"
        self.finish("\n".join([text, *getattr(error, "__notes__", ())]), error)

    async def announce_end(self, interruption: BaseException | None) -> None:
        try:
            listeners = listeners_for(self, ToolEnd) if self._announced else []
            if not listeners:
                return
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
            # Until every listener has had its say, the result may hold what one of them would redact.
            self.is_withheld = self.allowed and self.result is not INTERRUPTED
            with reporting(interruption):
                await emit(self, listeners, event)
                content = as_content(event.result)
                self.citations = self.citations if content == self.content else ()  # They may quote it.
                self.content = content
                self.is_withheld = False
        finally:
            authors = self.core.conversation.state.authors
            if authors is not None:
                authors.note_end(self)
            self.ended = True

    def message(self) -> Message:
        """Its result. That stays unknown until the `ToolEnd` listeners, which may redact it, have run."""
        if not self.ended:
            unknown = tool_results.NOT_STARTED if self.is_queued else INTERRUPTED
            known = unknown if self.allowed else self.content
            return self._labelled(tool_results.result_of(self.call, known, is_error=True))
        if self._message is None:
            content = WITHHELD if self.is_withheld else self.content
            edited = self.approval.args if self.approval and self.allowed else None
            if edited is not None and edited != self.call.args:
                content = tool_results.with_note_of_edit(content, edited)
            failed = self.is_withheld or self.error is not None
            citations = () if failed else self.citations
            result = tool_results.result_of(self.call, content, is_error=failed, citations=citations)
            self._message = self._labelled(result)
            # A record does not say whether a failure was a crash.
            if self.error is not None and (self.replayed or not isinstance(self.error, ToolError)):
                label(self._message, {"crashed": True})
        return self._message

    def _labelled(self, result: Message) -> Message:
        """What its agent's own tool or listener has called is an aside."""
        outer = [each for each in self.lineage() if each is not self and each.is_aside]
        is_aside = any(self.core is each.core or self.core.is_fork_of(each.core) for each in outer)
        return label(result, {"aside": True}) if is_aside else result
