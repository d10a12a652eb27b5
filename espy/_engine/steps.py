"""The one point at which a feature wraps model calls, tool calls and other recorded steps.

The journal is a `Wrapper`. The engine runs each step through the wrappers that are attached, and knows none
of them by name.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar

import attrs

from espy._concurrency import in_forked_child, in_loop
from espy._engine import interrupts
from espy._engine.approval import Approval
from espy._engine.context import ActionScope, AgentView, Host, Run, current
from espy._engine.core import Core
from espy._tools.json_schema import as_content
from espy._tools.tool import Tool
from espy._values.messages import Content, Message, ToolCall
from espy._values.request import Model, Request
from espy._values.usage import Tally, Usage

W = TypeVar("W", bound="Wrapper")

Reply: TypeAlias = AsyncGenerator[str | Message, None]
"""The pieces of a reply's text, if it streams, and then the whole message."""


class ModelStep(Run):
    """A model call, as a wrapper sees it.

    Attributes:
        streamed: Whether the caller wants the text in pieces.
        replayed: A wrapper sets this if it gives the reply itself.
        reused: The usage of such a reply, if it counts toward the agent's usage and toward no budget.
    """

    model: Model
    streamed = False
    reused = Usage()
    replayed = False

    def used(self) -> Usage:
        """What its attempts have used so far. The calls of its listeners are steps of their own."""
        raise NotImplementedError

    def charged(self) -> Usage:
        """What its attempts cost a budget. That is more than they used if one of them reported no usage."""
        raise NotImplementedError


class ToolStep(Run):
    """A tool call, as a wrapper sees it.

    Attributes:
        tool: It is `None` if the model named a tool that the agent lacks.
        approval: The user's approval, if this call was paused.
        began: When it started, by `time.perf_counter`.
        content: What the model is shown of `result`. It is fixed at once, since the tool may change `result`.
        replayed: A wrapper sets this if it gives the result itself.
    """

    core: Core
    call: ToolCall
    tool: Tool[..., Any] | None
    approval: Approval | None
    began: float
    result: Any
    content: Content
    error: BaseException | None
    replayed = False

    def finish(self, result: Any, error: BaseException | None = None) -> None:
        self.result = result
        self.content = as_content(result)
        self.error = error

    def agent_setup(self) -> object:
        """A value that compares equal for as long as the agent would send the same request."""
        raise NotImplementedError


@attrs.frozen
class OtherStep:
    """A request for embeddings, or a value that `espy.recorded` makes.

    Attributes:
        request: JSON values that say what the step asks for.
        server: Where the request goes.
    """

    kind: Literal["embedding", "value"]
    request: Any
    server: str = ""


@attrs.frozen
class Paid:
    """The outcome of an `OtherStep`: JSON values, and what they cost."""

    value: Any
    spent: Tally


class Wrapper:
    """A feature that stands round steps. Each method does nothing of its own until a subclass overrides it.

    Three methods get `inner`, which carries out the step. A wrapper may record what `inner` gives, or give
    an outcome of its own and never call it.

    Attributes:
        depth: A wrapper with a greater depth stands inside this one, nearer to the step itself.
        needs_version_1_requests: Whether it holds records in the first format; see `version_1_requests`.
    """

    depth = 0
    needs_version_1_requests = False

    def model_call(self, call: ModelStep, request: Request, inner: Callable[[], Reply]) -> Reply:
        return inner()

    async def tool_call(self, run: ToolStep, inner: Callable[[], Awaitable[None]]) -> None:
        """`inner` leaves the outcome on `run`. To give another, call `run.finish`."""
        await inner()

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[Paid]]) -> Paid:
        return await inner()

    def fork_made(self, agent: AgentView, parent: Host, fork: Host) -> None:
        """`agent` has been forked. The wrapper may put a label of its own on the fork."""

    def run_began(self, run: Run) -> None:
        """An action, a model call or a tool call is beginning. The wrapper may give it a place."""

    def request_made(self, call: ModelStep, request: Request) -> None:
        """A model call has its final request. This is called even if an outer wrapper will answer it."""

    async def tool_ended(self, run: ToolStep) -> None:
        """A call that was let run has its final result, which its `ToolEnd` listeners have seen."""

    async def action_ending(self, action: ActionScope) -> None:
        """An action has succeeded or has rolled back, and still has its turn. An error here fails it."""

    def will_replay(self, run: ToolStep) -> bool:
        """Whether `tool_call` will give this call's outcome without running the tool."""
        return False

    def tool_shown(self, run: ToolStep, content: Content) -> Content:
        """What to show the model of a result that `ToolEnd` listeners have made into `content`."""
        return content

    def stays_after_fork(self) -> bool:
        """Whether to stay attached in a process that `fork` has just made."""
        return False

    def is_fatal(self, error: BaseException) -> bool:
        """Whether this error, raised inside a tool, must stop the run and not become the tool's result."""
        return False


class Block:
    """One `with` block of a wrapper. An agent made inside it stays under the wrapper until it ends."""

    def __init__(self, wrapper: Wrapper | None = None) -> None:
        self.wrapper = wrapper
        self._process = os.getpid()
        # A script's block, outside any event loop, is all that the program does until the block ends.
        self.is_a_scripts = threading.current_thread() is threading.main_thread() and not in_loop()
        self._older_threads = threading.enumerate() if self.is_a_scripts and wrapper else []

    def has_started_this_thread(self) -> bool:
        return threading.current_thread() not in self._older_threads

    def open_wrapper(self) -> Wrapper | None:
        return self.wrapper if self._process == os.getpid() else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of an agent is in no block."""
        return Block, ()


WRAPPERS: ContextVar[tuple[Wrapper, ...]] = ContextVar("espy.wrappers", default=())
"""The wrappers that are attached here, outermost first."""
_BLOCKS: ContextVar[tuple[Block, ...]] = ContextVar("espy.blocks", default=())  # The innermost is first.
_scripts_blocks: list[Block] = []  # Likewise.

in_forked_child(lambda: WRAPPERS.set(tuple(each for each in WRAPPERS.get() if each.stays_after_fork())))


@contextmanager
def attached(wrapper: Wrapper) -> Iterator[None]:
    """Wrap the steps inside the block. It takes the place of an outer wrapper of the same class."""
    others = [each for each in WRAPPERS.get() if type(each) is not type(wrapper)]
    block = Block(wrapper)
    token = WRAPPERS.set(_outermost_first([*others, wrapper]))
    blocks_token = _BLOCKS.set((block, *_BLOCKS.get()))
    if block.is_a_scripts:
        _scripts_blocks.insert(0, block)
    try:
        yield
    finally:
        block.wrapper = None
        if block.is_a_scripts:
            _scripts_blocks.remove(block)
        _BLOCKS.reset(blocks_token)
        WRAPPERS.reset(token)


def blocks_for_new_agent(parent: Host | None = None) -> tuple[Block, ...]:
    """The open blocks that an agent is in, if it is made here, as a fork of `parent` or of none."""
    run = current()
    blocks = _BLOCKS.get() + (run.blocks if run else ()) + (parent.blocks if parent else ())
    if _scripts_blocks:
        blocks += tuple(filter(Block.has_started_this_thread, _scripts_blocks.copy()))
    return tuple(dict.fromkeys(each for each in blocks if each.wrapper)) if blocks else ()


def active(around: Run | Host | None) -> tuple[Wrapper, ...]:
    """The wrappers that are attached here, and those of the blocks that the running agents were made in.

    The second kind reaches a thread that has none of the block's context, such as a thread pool's.
    """
    if around is None or not around.blocks:
        return WRAPPERS.get()
    by_class = {type(wrapper): wrapper for wrapper in WRAPPERS.get()}
    for wrapper in filter(None, map(Block.open_wrapper, around.blocks)):
        by_class.setdefault(type(wrapper), wrapper)
    return _outermost_first(by_class.values())


def _outermost_first(wrappers: Iterable[Wrapper]) -> tuple[Wrapper, ...]:
    return tuple(sorted(wrappers, key=lambda each: each.depth))


def find(kind: type[W]) -> W | None:
    """The wrapper of this class that is active here, if there is one."""
    return next((wrapper for wrapper in active(current()) if isinstance(wrapper, kind)), None)


def version_1_requests() -> bool:
    """Whether to send the requests that espy 0.1 sent, so that what was recorded then is found again.

    Every change to a request that espy builds by itself must look at this one switch.
    """
    return any(wrapper.needs_version_1_requests for wrapper in active(current()))


def begin(run: Run) -> tuple[Wrapper, ...]:
    """Bring a new run under its agent and under the wrappers, and return those."""
    interrupts.tell_trio()
    run.join_agent()
    wrappers: tuple[Wrapper, ...] = run.wrappers + active(run)
    for wrapper in wrappers:
        wrapper.run_began(run)
    return wrappers


def model_call(
    wrappers: tuple[Wrapper, ...], call: ModelStep, request: Request, send: Callable[[], Reply]
) -> Reply:
    for wrapper in reversed(wrappers):
        wrapper.request_made(call, request)
        send = functools.partial(wrapper.model_call, call, request, send)
    return send()


async def tool_call(
    wrappers: tuple[Wrapper, ...], run: ToolStep, invoke: Callable[[], Awaitable[None]]
) -> None:
    for wrapper in reversed(wrappers):
        invoke = functools.partial(wrapper.tool_call, run, invoke)
    await invoke()


async def other_step(step: OtherStep, perform: Callable[[], Awaitable[Paid]]) -> Paid:
    for wrapper in reversed(active(current())):
        perform = functools.partial(wrapper.other_step, step, perform)
    return await perform()
