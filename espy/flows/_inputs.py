"""Where the `args` of a flow go: to the action that it runs, or into the conversation as a prompt."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from espy import Agent, Message

R = TypeVar("R")
Action: TypeAlias = Callable[[Agent], Awaitable[Any]]


class RunsAction:
    """The base of the flows that run another action on forks, and hand their `args` on to it."""

    __slots__ = ()
    action: Callable[..., Awaitable[Any]]


def flow_of(action: object) -> RunsAction | None:
    """The flow that `action` is, or is a method of."""
    owner = getattr(action, "__self__", action)
    return owner if isinstance(owner, RunsAction) else None


def takes_input(action: Callable[..., Any]) -> bool:
    """Whether the action has a second parameter. For a flow, it is the innermost action that counts."""
    flow = flow_of(action)
    if flow is not None:
        return takes_input(flow.action)
    try:
        inspect.signature(action).bind_partial("agent", "input")
    except TypeError:
        return False
    return True


async def with_args(
    flow: RunsAction, body: Callable[[Agent, Action], Awaitable[R]], agent: Agent, args: Any
) -> R:
    """Run `body(agent, action)`, where `action(fork)` runs the flow's action with these `args`."""
    no_args = args is None or (isinstance(args, tuple) and not args)
    if no_args or takes_input(flow.action):
        return await body(agent, lambda fork: fork.do_action(flow.action, args))

    name = type(flow).__name__
    prompt = as_user_message(args)
    if prompt is None:
        raise TypeError(
            f"{name}'s action takes no args, so they must be a prompt, not {args!r:.80}. Give text, or an "
            "action with a second parameter, or the question as do_action(flow, prompt=...)."
        )

    async def answer(agent: Agent) -> R:
        return await with_args(flow, body, agent, ())

    answer.__name__ = name
    return await agent.do_action(answer, prompt=prompt)


def as_user_message(content: Any) -> Message | None:
    """The message for what `ask` would take as a prompt, or `None` if it would not."""
    try:
        return content if isinstance(content, Message) else Message("user", content)
    except TypeError:
        return None
