"""The error of a flow that has only results which failed its check."""

from __future__ import annotations

from typing import Any

from espy import BudgetError, InvalidOutputError


class RejectedError(InvalidOutputError):
    """No result passed a flow's check. If a budget ended the flow, this is a `BudgetError` too.

    Attributes:
        result: The last try.
        feedback: What the check said of it, in a `Refine`.
    """

    result: Any = None
    feedback: str | None = None


class _RejectedAtBudgetError(RejectedError, BudgetError):
    pass


def rejected(text: str, result: Any, feedback: str | None, exhausted: BudgetError | None) -> RejectedError:
    error: RejectedError
    if exhausted is None:
        error = RejectedError(text, text=str(result), reason=feedback)
    else:
        error = _RejectedAtBudgetError(text, text=str(result), reason=feedback)
        error.budget = exhausted.budget
        error.limit = exhausted.limit
    error.result = result
    error.feedback = feedback
    return error
