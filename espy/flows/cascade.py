"""Trying a cheap model first, and a dearer one only if its result is not good enough."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Generic

import attrs
from typing_extensions import TypeVar

from espy import Agent, CompletionModel, Model, io_completion
from espy.flows._inputs import Action, RunsAction, with_args
from espy.flows._rejected import rejected
from espy.flows._samples import Sample, budget_error, judge, survivors, take
from espy.flows.checks import is_function, result_of

T = TypeVar("T", default=str)


def _as_models(given: Iterable[Model | str]) -> tuple[Model, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"Cascade's models is a list, cheapest first, not {given!r:.80}.")
    models = tuple(CompletionModel(each) if isinstance(each, str) else each for each in given)
    if not models:
        raise ValueError("Cascade's list of models is empty. Give at least one model, cheapest first.")
    for model in models:
        if not isinstance(model, Model):
            raise TypeError(f"Each of Cascade's models is a Model or its spec, not {model!r:.80}.")
    return models


@attrs.frozen
class Cascade(RunsAction, Generic[T]):
    """An action, or an `around` listener, that tries models in turn and adopts the first accepted result.

    A `ProviderError` or `InvalidOutputError` moves on to the next model, with a warning. The last model's
    result stands unchecked, and its error is raised. If the budget runs out first, a `RejectedError`
    carries the latest rejected result. The agent keeps its own model.

    Args:
        models: `Model`s or their specs, cheapest first.
        accept: `accept(fork, result)` is true for a result that is good enough. It may ask the fork's
            model, which is the one that gave the result, and that exchange is not kept.
        action: What each model runs, with this action's `args`. If it takes none, they are the prompt.
            As a listener, the flow runs what it wraps.
    """

    models: tuple[Model, ...] = attrs.field(converter=_as_models)
    accept: Callable[[Agent, T], object] = attrs.field(validator=is_function)
    action: Callable[..., Awaitable[T]] = attrs.field(default=io_completion, validator=is_function)

    async def __call__(self, agent: Agent, args: Any = ()) -> T:
        """Go through the models, and return the result that stands."""
        return await with_args(self, self.around, agent, args)

    async def around(self, agent: Agent, action: Action) -> T:
        """Run the wrapped action on each model, for `agent.around(trigger, Cascade(...))`."""
        steps: list[Sample] = []
        for model in self.models:
            [step] = await take(agent, partial(_on_model, model, action))
            steps.append(step)
            if len(steps) < len(self.models):
                if step.is_cut and step.error is None:  # A later model may give a whole reply.
                    step.verdict = False
                    continue
                await judge([step], self._accepts, "accept")
            elif step.error and not budget_error(steps):
                await self._note(agent, steps, adopted=None, stopped=None)
                raise step.error
            if step.verdict or budget_error(steps):
                break

        last = survivors(steps, "Cascade's models")[-1]
        stopped = "budget" if budget_error(steps) else None
        adopted = None if stopped else steps.index(last)
        await self._note(agent, steps, adopted=adopted, stopped=stopped)
        if stopped:
            text = "The budget ran out before Cascade had a result that it accepts."
            raise rejected(text, last.result, None, budget_error(steps))
        agent.adopt(last.fork)
        result: T = last.result
        return result

    async def _note(self, agent: Agent, steps: list[Sample], **outcome: Any) -> None:
        names = [model.name for model in self.models]
        listing = [each.to_note(model=names[n], accepted=each.verdict) for n, each in enumerate(steps)]
        await agent.note("cascade", steps=listing, **outcome)

    async def _accepts(self, fork: Agent, result: T) -> bool:
        return bool(await result_of(self.accept(fork, result)))


async def _on_model(model: Model, action: Action, fork: Agent) -> Any:
    fork.model = model
    return await action(fork)
