"""`recorded`: a step of your own that a journal replays."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from espy._engine import wrappers
from espy._engine.run import CURRENT, Meter, Run, current
from espy._engine.wrappers import OtherStep, StepResult

T = TypeVar("T")


async def recorded(key: Any, make: Callable[[], Awaitable[T]], *, repeatable: bool = False) -> T:
    """Return `await make()`. A journal keeps the value, and a replay gives it back without calling `make`.

    Use it for whatever goes into a prompt and could differ in another run, such as the time.

    Args:
        key: JSON values that say what is asked for. Steps with the same key are told apart by their order.
        make: An async function that returns JSON values. A replay counts the usage of its model calls too.
        repeatable: Whether each evaluation calls `make` again, to see what has changed. Otherwise an
            evaluation replays the value too, unless a model helped to make it.
    """

    async def make_and_measure() -> StepResult:
        meter = Meter()
        outer = current()
        if outer is None:
            return StepResult(await make(), meter.tally())
        inner = Run(outer.agent, outer)
        inner.id = outer.id  # Its calls are shown as part of the run around it.
        inner.update(meters=(*outer.context.meters, meter))
        token = CURRENT.set(inner)
        try:
            return StepResult(await make(), meter.tally())
        finally:
            inner.ended = True
            CURRENT.reset(token)

    result = await wrappers.other_step(OtherStep("value", key, repeatable=repeatable), make_and_measure)
    value: T = result.value
    return value
