"""How a feature, such as the journal, attaches to the model calls and tool calls of a block or an agent."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs

from espy._concurrency import in_loop, interrupts
from espy._engine.chain import ResponseStream, RoutedRequest, Send
from espy._engine.run import Run, current_context
from espy._values.usage import Tally

if TYPE_CHECKING:
    from espy._agent.agent import Agent
    from espy._engine.model_call import ModelCall
    from espy._engine.tool_call import ToolRun

W = TypeVar("W", bound="Wrapper")


@attrs.frozen
class OtherStep:
    """A request for embeddings, a value that `espy.recorded` makes, or a look at the steers that wait.

    Attributes:
        request: JSON values that say what the step asks for. For steers, the messages that they come among.
        server: Where the request goes.
        repeatable: Whether an evaluation may make the value again.
    """

    kind: Literal["embedding", "value", "steers"]
    request: Any
    server: str = ""
    repeatable: bool = False


@attrs.frozen
class StepResult:
    """The outcome of an `OtherStep`: JSON values, and what they cost."""

    value: Any
    spent: Tally


class Wrapper:
    """A feature that is attached for a while. A method does nothing until a subclass overrides it.

    Attributes:
        depth: A wrapper with a greater depth stands inside this one, nearer to the model or the tool.
    """

    depth = 0

    def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        """Its layer of each model call."""
        return send(request)

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        """`inner` runs the tool, and leaves the outcome on `run`. To give another, call `run.finish`."""
        await inner()

    async def other_step(self, step: OtherStep, inner: Callable[[], Awaitable[StepResult]]) -> StepResult:
        return await inner()

    def run_began(self, run: Run) -> None:
        """An action, a model call or a tool call is beginning."""

    def fork_made(self, parent: Agent, fork: Agent) -> None:
        """An agent has been forked. The innermost wrapper hears of it first."""

    def is_fatal(self, error: BaseException) -> bool:
        """Whether this error, raised inside a tool, must stop the run and not become the tool's result."""
        return False


class Block:
    """One `with` block of a wrapper. An agent made inside it stays under the wrapper until it ends."""

    def __init__(self, wrapper: Wrapper | None = None) -> None:
        self.wrapper = wrapper
        self._process = os.getpid()
        # A script's block, outside any event loop, is all that the program does until the block ends.
        self.is_in_script = threading.current_thread() is threading.main_thread() and not in_loop()
        self._older_threads = threading.enumerate() if self.is_in_script and wrapper else []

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
_blocks_in_script: list[Block] = []  # The innermost is first here too.


@contextmanager
def attached(wrapper: Wrapper) -> Iterator[None]:
    """Wrap the steps inside the block. It takes the place of an outer wrapper of the same class."""
    others = [each for each in WRAPPERS.get() if type(each) is not type(wrapper)]
    block = Block(wrapper)
    token = WRAPPERS.set(_outermost_first([*others, wrapper]))
    blocks_token = _BLOCKS.set((block, *_BLOCKS.get()))
    if block.is_in_script:
        _blocks_in_script.insert(0, block)
    try:
        yield
    finally:
        block.wrapper = None
        if block.is_in_script:
            _blocks_in_script.remove(block)
        _BLOCKS.reset(blocks_token)
        WRAPPERS.reset(token)


def blocks_for_new_agent(parents_blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    """The open blocks that an agent is in, if it is made here."""
    blocks = _BLOCKS.get() + current_context().blocks + parents_blocks
    if _blocks_in_script:
        blocks += tuple(filter(Block.has_started_this_thread, _blocks_in_script.copy()))
    return tuple(dict.fromkeys(each for each in blocks if each.wrapper)) if blocks else ()


def active(blocks: tuple[Block, ...]) -> tuple[Wrapper, ...]:
    """The wrappers that are attached here, and those of `blocks`, which the running agents were made in.

    The second kind reaches a thread that has none of the block's context, such as a thread pool's.
    """
    if not blocks:
        return WRAPPERS.get()
    by_class = {type(wrapper): wrapper for wrapper in WRAPPERS.get()}
    for wrapper in filter(None, map(Block.open_wrapper, blocks)):
        by_class.setdefault(type(wrapper), wrapper)
    return _outermost_first(by_class.values())


def _outermost_first(wrappers: Iterable[Wrapper]) -> tuple[Wrapper, ...]:
    return tuple(sorted(wrappers, key=lambda each: each.depth))


def find(kind: type[W]) -> W | None:
    """The wrapper of this class that is active here, if there is one."""
    return next((each for each in active(current_context().blocks) if isinstance(each, kind)), None)


def begin(run: Run) -> tuple[Wrapper, ...]:
    """Bring a new run under its agent and under the wrappers, and return those."""
    interrupts.tell_trio()
    run.join_agent()
    wrappers = run.context.agent_wrappers + active(run.context.blocks)
    for wrapper in wrappers:
        wrapper.run_began(run)
    return wrappers


async def other_step(step: OtherStep, perform: Callable[[], Awaitable[StepResult]]) -> StepResult:
    for wrapper in reversed(active(current_context().blocks)):
        perform = functools.partial(wrapper.other_step, step, perform)
    return await perform()
