"""One turn of `ask` or `chat`: the answer on stdout, and all else on stderr."""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any, TextIO

from espy import (
    ActionCancelledError,
    ActionStart,
    Agent,
    Event,
    File,
    Image,
    ModelEnd,
    Note,
    Paused,
    Signal,
    Token,
    ToolEnd,
    ToolStart,
    io_completion,
    react,
)
from espy._actions.react import MAX_STEPS
from espy.cli.approving import REFUSED, objection_to, on_interrupt
from espy.cli.sources import Sources
from espy.cli.terminal import exact, inert, say


class Answerer:
    """Runs turns and shows them. The agent is to be made with its `listeners`.

    Args:
        votes: How many samples to take, if more than a plain answer.
        confirm: Whether to ask before a tool that isn't repeatable.
        flow: The action that answers, in place of a plain reply or the tool loop.
        max_steps: The most model calls in the tool loop.
        out: Where the answer goes, if not to stdout.

    Attributes:
        label_of: Gives what starts each line about an agent's tool calls.
    """

    def __init__(
        self,
        *,
        votes: int | None,
        confirm: bool,
        verbose: bool,
        flow: object = None,
        max_steps: int = MAX_STEPS,
        out: TextIO | None = None,
    ) -> None:
        self.label_of: Callable[[Agent], str] = lambda agent: ""
        self._react = functools.partial(react, max_steps=max_steps)
        self._flow = flow
        self._votes = votes
        self._confirm = confirm
        self._verbose = verbose
        self._out = out or sys.stdout
        self._on_screen = self._out.isatty()
        self._stop = Signal()
        self._sources = Sources()
        # The id of this turn's action. It tells the turn's own calls from those of a tool or a fork.
        self._action: str | None = None
        self._streamed: str | None = None  # The latest reply, if it was written as it came.
        self._mid_line = False

    @property
    def listeners(self) -> list[tuple[type[Event], Callable[[Any], None]]]:
        """The agent's own come first, so a line is ended before `--verbose` writes."""
        return [(ModelEnd, self._end_reply), (Note, self._sources.hear)]

    @property
    def can_be_steered(self) -> bool:
        """Whether the turn's action hears steers. A vote's samples have no one conversation to steer."""
        return not (self._votes or self._flow)

    async def answer(self, agent: Agent, text: str | None, attached: Sequence[Image | File] = ()) -> None:
        """Answer a prompt; or, with no `text`, go on with the agent's pending calls.

        Raises:
            ActionCancelledError: The user pressed Ctrl-C. The agent has rolled back.
        """
        prompt = [*filter(None, [text]), *attached] if attached else text
        loop = asyncio.get_running_loop()
        pressed = False
        stop = self._stop = Signal()

        def interrupt(*_: object) -> None:
            nonlocal pressed
            if pressed:  # This is the second Ctrl-C, so something is blocking the loop.
                raise KeyboardInterrupt
            pressed = True
            loop.call_soon_threadsafe(stop.cancel)

        try:
            with on_interrupt(interrupt), redirect_stdout(sys.stderr):
                while (answer := await self._attempt(agent, prompt)) is None:
                    prompt = None
            if answer != self._streamed:
                self._write(answer)
        except ActionCancelledError:
            self._mid_line |= self._on_screen  # The terminal has echoed ^C.
            raise
        finally:
            with suppress(OSError):
                self._end_line()
        if agent.messages[-1].finish_reason == "length":
            say("the answer was cut off by the model's output limit or the budget")
        self._sources.show(agent.messages[-1])

    async def _attempt(self, agent: Agent, prompt: Any) -> str | None:
        """The answer, or `None` if a listener of the user's own has paused a call."""
        for call in agent.pending if prompt is None else ():
            objection = self._ask(call.name, call.args)
            if objection is not None:
                if self._stop.cancelled:
                    raise ActionCancelledError("Stopped.")
                agent.deny(call.id, objection)
            else:
                agent.approve(call.id)
        self._action = self._streamed = None
        action: Any = self._flow or (self._react if agent.tools or prompt is None else io_completion)
        listeners: list[Any] = [(ActionStart, self._begin), (ToolStart, self._vet), (ToolEnd, self._report)]
        voting = self._votes and prompt is not None
        if voting:
            from espy.flows import SelfConsistency

            action = SelfConsistency(self._votes or 1, action).vote
        else:
            listeners.append((Token, self._show))
        try:
            result = await agent.do_action(action, prompt=prompt, cancel=self._stop, listeners=listeners)
        except Paused:
            # The paused calls belong to an agent inside a tool, which cannot be resumed.
            if not agent.pending:
                raise
            return None
        if not voting:
            return str(result)
        counts = ", ".join(f"{count} for {str(key)[:40]!r}" for key, count in result.counts.items())
        say(f"votes: {counts}{' (the budget ran out)' if result.stopped else ''}")
        return str(result.answer)

    def _begin(self, event: ActionStart) -> None:
        self._action = self._action or event.run_id

    def _streams(self, event: Event) -> bool:
        """Whether to write replies as they arrive.

        A reply may turn out to be a remark before a tool call, and that must not go down a pipe.
        """
        return event.parent_id == self._action and (self._on_screen or not event.agent.tools)

    def _show(self, event: Token) -> None:
        if self._streams(event):
            self._write(event.text)

    def _end_reply(self, event: ModelEnd) -> None:
        reply = event.message
        if reply is None:
            if event.parent_id == self._action and self._on_screen and self._verbose:
                self._end_line()
        elif self._streams(event):
            self._streamed = reply.text
            self._end_line()
        elif event.parent_id == self._action and reply.tool_calls and reply.text.strip():
            print(inert(reply.text), file=sys.stderr)

    def _write(self, text: str) -> None:
        if text:
            self._mid_line = not text.endswith("\n")
            print(inert(text) if self._on_screen else text, end="", file=self._out, flush=True)

    def _end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _vet(self, event: ToolStart) -> None:
        if event.denied is not None or event.paused or event.approved:
            return
        tool = event.agent.tools.get(event.call.name)
        # Another action may run tools that its agent doesn't list; this one only reports an unknown name.
        harmless = tool.repeatable if tool else event.parent_id == self._action
        if self._confirm and not harmless and tool and tool.approval:
            event.pause()  # Paused calls are asked about anyway, and one question is enough.
        elif self._confirm and not harmless:
            event.deny(REFUSED)  # Deny first, so that the call stays denied if asking fails in any way.
            event.denied = self._ask(event.call.name, event.args)
        elif not self._verbose:
            say(_shortened(f"{self.label_of(event.agent)}{event.call.name} {exact(event.args)}"))

    def _ask(self, name: str, args: Mapping[str, Any]) -> str | None:
        try:
            return REFUSED if self._stop.cancelled else objection_to(name, args)
        except KeyboardInterrupt:
            self._stop.cancel()
            return REFUSED

    def _report(self, event: ToolEnd) -> None:
        failed = isinstance(event.error, Exception) and not isinstance(event.error, Paused)
        if failed and not self._verbose and not self._stop.cancelled:
            say(_shortened(f"{self.label_of(event.agent)}{event.call.name}: {event.result}"))


def _shortened(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]}..."
