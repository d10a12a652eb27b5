"""Trying again with a checker's feedback, until a result passes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic

import attrs
from typing_extensions import TypeVar

from espy import Agent, Message, io_completion
from espy.flows._inputs import Action, RunsAction, as_user_message, with_args
from espy.flows._rejected import rejected
from espy.flows._samples import Sample, budget_error, drop_cut_off, judge, survivors, take
from espy.flows.checks import is_count, is_function, result_of

T = TypeVar("T", default=str)


@attrs.frozen
class Refine(RunsAction, Generic[T]):
    """An action, or an `around` listener, that tries again with feedback until a result passes a check.

    Each try sees the earlier ones and their feedback, and starts from the last one's state. Only the last
    stays in the buffer. If none passes before the rounds or the budget run out, it raises `RejectedError`.
    A try that raises `ProviderError` or `InvalidOutputError` uses up its round.

    Args:
        check: `check(fork, result)` gives `None` to accept the result, or else the feedback, which the
            next try gets as a user message. It may ask the fork's model, and that exchange is not kept.
        rounds: The most tries, the first included.
        action: What each try runs, with this action's `args`. If it takes none, they are the prompt.
            As a listener, the flow runs what it wraps.
        keep_last: If no try passes, return the last one that was checked.
    """

    check: Callable[[Agent, T], object] = attrs.field(validator=is_function)
    rounds: int = attrs.field(default=3, validator=is_count)
    action: Callable[..., Awaitable[T]] = attrs.field(default=io_completion, validator=is_function)
    keep_last: bool = attrs.field(default=False, kw_only=True)

    async def __call__(self, agent: Agent, args: Any = ()) -> T:
        """Refine, and return the result that passes."""
        return await with_args(self, self.around, agent, args)

    async def around(self, agent: Agent, action: Action) -> T:
        """Refine the wrapped action, for `agent.around(trigger, Refine(...))`."""
        tries: list[Sample] = []
        history: list[Message] = []  # The tries that failed the check, each followed by its feedback.
        state = None
        while len(tries) < self.rounds and not budget_error(tries):
            [latest] = await take(agent, partial(_after, history, state, action))
            await judge([latest], self._feedback, "check")
            tries.append(latest)
            if latest.error is None:
                if latest.verdict is None:
                    break
                history += [*_added(agent, latest.fork), latest.verdict]
                state = latest.fork.state

        if not any(each.error is None and each.verdict is None for each in tries):
            drop_cut_off(tries)
        last = survivors(tries, "Refine's tries")[-1]
        is_kept = last.verdict is None or self.keep_last
        await agent.note(
            "refine",
            tries=[each.to_note(feedback=each.verdict.text if each.verdict else None) for each in tries],
            adopted=tries.index(last) if is_kept else None,
            passed=last.verdict is None,
            stopped="budget" if budget_error(tries) else None,
        )
        if not is_kept:
            limit = "the budget ran out" if budget_error(tries) else f"rounds={self.rounds} was reached"
            text = (
                f"No try passed Refine's check before {limit}. The last feedback: "
                f"{last.verdict.text!r:.200}. To take the last try all the same, pass keep_last=True."
            )
            raise rejected(text, last.result, last.verdict.text, budget_error(tries))
        agent.adopt(last.fork)
        result: T = last.result
        return result

    async def _feedback(self, fork: Agent, result: T) -> Message | None:
        feedback = await result_of(self.check(fork, result))
        if feedback is None:
            return None
        message = as_user_message(feedback)
        if message is None or not message.content:
            raise TypeError(
                "check must return None to accept a result, or feedback that says what is wrong with it. "
                f"For {result!r:.80} it returned {feedback!r:.80}."
            )
        return message


async def _after(history: list[Message], state: dict[str, Any] | None, action: Action, fork: Agent) -> Any:
    """Run the action with `history` in the buffer. It is transient, so it goes when this try ends."""

    async def attempt(fork: Agent) -> Any:
        if state is not None:
            fork.state = state
        for message in history:
            fork.messages.push(message, transient=True)
        return await action(fork)

    return await fork.do_action(attempt)


def _added(agent: Agent, fork: Agent) -> list[Message]:
    """The messages that the fork has and the agent has not, but for steers, which each try hears anew."""
    shared = {id(message) for message in agent.messages}
    return [each for each in fork.messages if id(each) not in shared and not fork.messages.is_steer(each)]
