"""Running an action on speculative forks and judging the results, for the flows that adopt one of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from espy import (
    ActionStart,
    Agent,
    AgentListener,
    BudgetError,
    Handle,
    PartialStream,
    Paused,
    Stream,
    action_ids,
)
from espy.flows._inputs import Action
from espy.flows.branches import cut_error, describe, is_survivable, run_all, warn_of, was_cut
from espy.flows.checks import result_of


@attrs.define(eq=False)
class Sample:
    """One run of an action.

    Attributes:
        verdict: What the user's function said of the result.
        error: Why the flow must go on without it.
        is_cut: Whether the user's `max_tokens` cut off one of its replies.
        step, judged_in: The ids of the actions that ran it and that gave its verdict.
    """

    fork: Agent
    result: Any = None
    error: Exception | None = None
    verdict: Any = None
    is_cut: bool = False
    step: str | None = None
    judged_in: str | None = None

    def to_note(self, **facts: Any) -> dict[str, Any]:
        """The sample as JSON values. One that failed before it had a result has no `answer`."""
        answer = None if self.error and self.result is None else str(self.result)
        error = describe(self.error) if self.error else None
        return {"answer": answer, **facts, "error": error, "step": self.step, "judged_in": self.judged_in}


class _FirstAction(AgentListener):
    """Notes the id of the first action on a fork, and then takes itself off that fork."""

    trigger = ActionStart
    passive = True

    def __init__(self, fork: Agent) -> None:
        self.id: str | None = None
        self._handle: Handle | None = fork.insert_listener(self)

    def sync_method(self, event: ActionStart, /) -> None:
        if self._handle is not None:
            self.id = event.run_id
            self._handle.remove()
            self._handle = None


async def take(agent: Agent, action: Action, count: int = 1) -> list[Sample]:
    """Run the action on `count` speculative forks at once. The samples are in the order of the forks."""
    forks = [agent.fork(speculative=True) for _ in range(count)]
    firsts = [_FirstAction(fork) for fork in forks]
    try:
        outcomes = await run_all([partial(action, fork) for fork in forks], keep=is_survivable)
    except Paused as pause:
        if pause.agent in forks:  # Whoever approves calls looks for them in `agent.pending`.
            agent.adopt(pause.agent)
            pause.agent = agent
        raise
    if any(isinstance(result, Stream | PartialStream) for result, _ in outcomes):
        raise TypeError("This flow cannot judge streams. Use io_completion or function_completion.")
    return [
        Sample(fork, result, error, is_cut=was_cut(agent, fork), step=first.id)
        for fork, first, (result, error) in zip(forks, firsts, outcomes, strict=True)
    ]


async def judge(samples: Sequence[Sample], function: Callable[[Agent, Any], Any], name: str) -> None:
    """Set the `verdict` of each usable sample to `function(fork, result)`, for all at once.

    Each call is an action called `name`. What it adds to the fork's messages or state is not kept.
    """

    async def verdict_on(fork: Agent, sample: Sample) -> Any:
        sample.judged_in = action_ids()[-1]
        conversation = fork.messages.copy()
        state = copy.deepcopy(fork.state)
        try:
            verdict = await result_of(function(fork, sample.result))
        except Exception as error:
            error.add_note(f"The flow's `{name}` raised this, for the result {sample.result!r:.80}")
            raise
        fork.messages = conversation
        fork.state = state
        return verdict

    verdict_on.__name__ = name
    waiting = usable(samples)
    jobs = [partial(each.fork.do_action, partial(verdict_on, sample=each)) for each in waiting]
    for sample, (verdict, error) in zip(waiting, await run_all(jobs, keep=is_survivable), strict=True):
        sample.verdict = verdict
        sample.error = error


def usable(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.error is None]


def budget_error(samples: Sequence[Sample]) -> BudgetError | None:
    """The error of the first sample that a budget stopped, if one did."""
    return next((sample.error for sample in samples if isinstance(sample.error, BudgetError)), None)


def failures(samples: Sequence[Sample]) -> list[Exception]:
    """The samples' errors. A budget that runs out is no failure."""
    return [each.error for each in samples if each.error and not isinstance(each.error, BudgetError)]


def drop_cut_off(samples: Sequence[Sample]) -> None:
    """If any sample is whole, leave out those that are not."""
    left = usable(samples)
    if not all(sample.is_cut for sample in left):
        for sample in left:
            if sample.is_cut:
                sample.error = cut_error(sample.fork)


def survivors(samples: Sequence[Sample], what: str) -> list[Sample]:
    """The usable samples, with one warning for those that failed. If there are none, raise the reason."""
    left = usable(samples)
    if not left:
        raise budget_error(samples) or failures(samples)[0]
    warn_of(failures(samples), what)
    return left
