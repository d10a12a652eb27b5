"""Validators for the flows' settings, so that a wrong one fails where it is written."""

from __future__ import annotations

from typing import Any


def is_count(flow: object, field: Any, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a whole number, not {value!r:.80}.")
    if value < 1:
        raise ValueError(f"{type(flow).__name__}'s {field.name} must be at least 1, not {value}.")


def is_function(flow: object, field: Any, value: Any) -> None:
    if not (callable(value) or (value is None and field.default is None)):
        raise TypeError(f"{type(flow).__name__}'s {field.name} is a function, not {value!r:.80}.")
