"""Steps in a row, each given the result of the one before."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import attrs

from espy import Agent, Stream
from espy.flows._inputs import flow_of, takes_input
from espy.flows.checks import refuse_action
from espy.flows.search import Search

Step: TypeAlias = str | Callable[..., Awaitable[Any]]


@attrs.frozen(init=False)
class Chain:
    """An action that runs its steps in order, in one conversation, and returns the last one's result.

    Args:
        *steps: Prompts and actions. A prompt goes to `agent.ask`, with `{input}` replaced by the previous
            result; every other brace is text. An action gets that result if it has a second parameter.
            The first step's input is the chain's `args`.
    """

    steps: tuple[Step, ...]

    def __init__(self, *steps: Step) -> None:
        if not steps:
            raise ValueError('A Chain needs at least one step, as in Chain("Summarise: {input}").')
        for step in steps:
            if not (isinstance(step, str) or callable(step)):
                raise TypeError(f"Each argument of Chain is one prompt or one action, not {step!r:.80}.")
        self.__attrs_init__(steps)

    async def __call__(self, agent: Agent, args: Any = None) -> Any:
        """Run the steps."""
        refuse_action(self, args)
        if args is None and isinstance(self.steps[0], str) and "{input}" in self.steps[0]:
            raise ValueError("The chain's first prompt has an {input}. Give it: do_action(chain, input).")
        result = args
        for number, step in enumerate(self.steps):
            result = await _as_input(result)
            if isinstance(step, str):
                result = await agent.ask(step.replace("{input}", str(result)))
            else:
                # A later step finds its input in the buffer. The chain's own input is not there yet.
                is_prompt = number == 0 and isinstance(result, str) and flow_of(step) is not None
                result = await agent.do_action(step, result if is_prompt or takes_input(step) else ())
        return result


async def _as_input(result: Any) -> Any:
    if isinstance(result, Stream):
        return "".join([piece async for piece in result])
    return result.best.state if isinstance(result, Search) else result
