"""Running many forks at once, which every flow but `Chain` is built on."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeVar, overload

import anyio

from espy import (
    ActionCancelledError,
    Agent,
    AuthError,
    BudgetError,
    IncompleteReplyError,
    InvalidOutputError,
    Message,
    Paused,
    ProviderError,
    run_together,
)
from espy._warnings import warn
from espy.errors import ungroup

T = TypeVar("T")
Item = TypeVar("Item")
_MANY_JOBS = 100
_AT_A_TIME = 8


class Outcome(NamedTuple):
    """How one branch ended."""

    value: Any = None
    error: Exception | None = None


@overload
async def fan_out(
    agent: Agent,
    action: Callable[[Agent, Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...
@overload
async def fan_out(
    agent: Agent,
    action: Callable[[Agent, Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    return_exceptions: bool,
) -> list[T | Exception]: ...
async def fan_out(
    agent: Agent,
    action: Callable[[Agent, Any], Awaitable[Any]],
    items: Iterable[Any],
    *,
    return_exceptions: bool = False,
) -> list[Any]:
    """Run `action(fork, item)` for every item at once, and return the results in the items' order.

    The agent's buffer is left alone. The first error cancels the other forks and is raised as itself;
    after a `BudgetError` or `Paused` they finish first.

    Args:
        agent: The agent to fork. `Budget(concurrency=)` limits how many requests are in flight.
        action: Any action. `Agent.ask` asks each item as a prompt.
        items: One for each fork.
        return_exceptions: Put each error in its item's place. `Paused` is raised all the same.
    """
    if isinstance(items, str | bytes):
        raise TypeError(f"fan_out takes a list of items, not one text. Write [{items!r:.40}].")
    jobs = (partial(agent.fork().do_action, action, item) for item in items)
    outcomes = await run_all(jobs, keep=lambda error: return_exceptions)
    return [value if error is None else error for value, error in outcomes]


async def run_all(
    jobs: Iterable[Callable[[], Awaitable[Any]]],
    *,
    keep: Callable[[Exception], bool],
    gradually: bool = False,
) -> list[Outcome]:
    """Run the jobs at once. An error that `keep` accepts is its job's outcome; any other is raised.

    With `gradually`, very many jobs start a few at a time, though none waits for another to end.
    """
    outcomes: dict[int, Outcome] = {}
    failures: dict[int, Exception] = {}
    waiting = deque(enumerate(jobs))  # A job leaves it as it starts, so its fork can be freed as it ends.
    count = len(waiting)

    async def run_next() -> None:
        # Trio starts tasks in any order. Choosing the job here lets the earliest reach the budget first.
        index, job = waiting.popleft()
        try:
            outcomes[index] = Outcome(await job())
        except Exception as error:
            if keep(error) and not isinstance(error, Paused):
                outcomes[index] = Outcome(error=error)
                return
            failures[index] = error
            # After these two, the other jobs finish. Their calls are already paid for, and a tool that
            # was cut short would have an unknown outcome.
            if not isinstance(error, BudgetError | Paused):
                scope.cancel()

    with anyio.CancelScope() as scope:
        if gradually and count > _MANY_JOBS:
            await _start_gradually(run_next, count)
        else:
            await run_together(run_next for _ in range(count))
    if failures:
        order = sorted(failures, key=lambda index: (isinstance(failures[index], BudgetError), index))
        raise ungroup(ExceptionGroup("branches", [failures[index] for index in order]))
    if len(outcomes) < count:
        raise ActionCancelledError("A fork's task was cancelled from outside its flow, so the flow stopped.")
    return [outcomes[index] for index in range(count)]


async def _start_gradually(run_next: Callable[[], Awaitable[None]], count: int) -> None:
    """Run `run_next` this many times at once, but start only a few in each turn of the event loop.

    The first can then end before the last begin, which saves memory and garbage collection.
    """
    gate = anyio.Lock()

    async def start_some(size: int) -> None:
        async with gate:  # Each holder keeps it for a turn of the loop, so the groups pass one by one.
            await anyio.lowlevel.checkpoint()
        await run_together([run_next] * size)

    sizes = [min(_AT_A_TIME, count - started) for started in range(0, count, _AT_A_TIME)]
    await run_together(partial(start_some, size) for size in sizes)


def is_survivable(error: Exception) -> bool:
    """Whether a vote or a search can go on without the branch that raised this."""
    lost = isinstance(error, BudgetError | ProviderError | InvalidOutputError)
    return lost and not isinstance(error, AuthError)


def was_cut(agent: Agent, fork: Agent) -> bool:
    """Whether `max_tokens` cut off a reply that the fork has got since it was made from `agent`."""
    inherited = _last_reply(agent)
    own = takewhile(lambda message: message is not inherited, reversed(fork.messages))
    return any(message.finish_reason == "length" for message in own)


def cut_error(fork: Agent) -> IncompleteReplyError:
    error = IncompleteReplyError("max_tokens cut off its reply, while another was whole.")
    error.reply = _last_reply(fork)
    return error


def _last_reply(agent: Agent) -> Message | None:
    return next((message for message in reversed(agent.messages) if message.role == "assistant"), None)


def warn_of(errors: Sequence[Exception], what: str) -> None:
    """One warning for all the branches that a flow went on without."""
    if errors:
        warn(f"{len(errors)} of {what} failed. The first: {describe(errors[0])}")


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
