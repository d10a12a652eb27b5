"""Checks on the flows' settings and inputs, so that a wrong one fails before any call is paid for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


def is_count(flow: object, field: Any, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a whole number, not {value!r:.80}.")
    if value < 1:
        raise ValueError(f"{type(flow).__name__}'s {field.name} must be at least 1, not {value}.")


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


def takes_input(action: Callable[..., Any]) -> bool:
    try:
        inspect.signature(action).bind_partial("agent", "input")
    except TypeError:
        return False
    return True
