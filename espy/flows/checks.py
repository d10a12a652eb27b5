"""Checks on the flows' settings and inputs, and on what the user's functions return."""

from __future__ import annotations

import inspect
import math
from typing import Any


def is_count(flow: object, field: Any, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a whole number, not {value!r:.80}.")
    if value < 1:
        raise ValueError(f"{type(flow).__name__}'s {field.name} must be at least 1, not {value}.")


def is_number(flow: object, field: Any, value: Any) -> None:
    if value is not None and (isinstance(value, str) or not hasattr(value, "__float__")):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a number, not {value!r:.80}.")
    if value is not None and math.isnan(value):
        raise ValueError(f"{type(flow).__name__}'s {field.name} cannot be NaN.")


def is_function(flow: object, field: Any, value: Any) -> None:
    if not (callable(value) or (value is None and field.default is None)):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a function, not {value!r:.80}.")


def refuse_action(flow: object, args: Any) -> None:
    """Refuse an action as a flow's input.

    That happens when a flow is given to `around` by mistake, and the action would end up in a prompt.
    """
    if inspect.iscoroutinefunction(args):
        raise TypeError(
            f"{type(flow).__name__} got an action as its input. It is not an `around` listener: "
            "run it with do_action(flow, input)."
        )


async def result_of(value: Any) -> Any:
    """What a user's function gave, whether that function is sync or async."""
    return await value if inspect.isawaitable(value) else value


async def as_number(returned: Any, name: str, subject: Any) -> float:
    """What the user's sync or async function `name` returned for `subject`, which must be a number."""
    number = await result_of(returned)
    if isinstance(number, str) or not hasattr(number, "__float__"):
        raise TypeError(
            f"{name} must return a number, but for {subject!r:.80} it returned {number!r:.80}. "
            "To have the model give one, use fork.ask(prompt, output=float)."
        )
    if math.isnan(number):
        lowest = "0" if name == "weight" else "-inf"
        raise ValueError(f"{name} returned NaN for {subject!r:.80}. To rule that out, return {lowest}.")
    return float(number)
