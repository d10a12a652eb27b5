"""How much output a call reserves in its budgets, and the errors for a reply that reached its limit."""

from __future__ import annotations

from collections.abc import Iterable

import attrs

from espy._engine.attempts import Attempt
from espy._engine.budget import Budget, ledger_of
from espy._engine.ledger import DEFAULT_MAX_TOKENS, Need
from espy._values.messages import Message
from espy._values.request import OUTPUT_LIMIT_FIELDS, Model, Request
from espy.errors import BudgetError, IncompleteReplyError

# A call that is cancelled loses its whole reservation, and other calls wait for it. So a call reserves
# the model's longest reply at once only if each budget has room for this many such calls.
_ROOMY = 20


class CutByBudgetError(BudgetError, IncompleteReplyError):
    """The reply was cut off because a budget had lowered its `max_tokens`."""


def given_limit(request: Request, model: Model) -> int | None:
    """The limit on output tokens that the user set, on the call or on the model."""
    for params in (request.params, getattr(model, "params", None) or {}):
        if params.get("max_tokens"):
            return int(params["max_tokens"])
        for field, value in (params.get("extra_body") or {}).items():
            if field in OUTPUT_LIMIT_FIELDS and isinstance(value, int) and value > 0:
                return value
    return None


def longest_reply(model: Model) -> int | None:
    """The most tokens that the model writes when it is sent no limit, if it says."""
    return getattr(model, "longest_reply", None)


def with_default_output(need: Need, model: Model, budgets: Iterable[Budget], *, was_cut: bool) -> Need:
    """`need`, with the output of a call for which the user set no limit.

    That is the model's longest reply, as without a budget, if there is room to spare or less was not enough.
    """
    longest = longest_reply(model)
    if longest is not None:
        whole = attrs.evolve(need, output=longest)
        if was_cut or longest <= DEFAULT_MAX_TOKENS:
            return whole
        if all(ledger_of(budget).has_room_for(whole, _ROOMY) for budget in budgets):
            return whole
    return attrs.evolve(need, output=DEFAULT_MAX_TOKENS)


def deserves_more(
    reply: Message, request: Request, model: Model, attempt: Attempt, budgets: Iterable[Budget]
) -> bool:
    """Whether only the default limit under a budget cut this reply off, so that a longer one is asked for."""
    longest = longest_reply(model) or 0
    if attempt.lowered_by is not None or attempt.output >= longest or given_limit(request, model):
        return False
    # A limit between the default and the longest reply may be more than the model accepts. That risk is
    # worth taking only if the reply is of no use as it is.
    least = min(longest, 2 * DEFAULT_MAX_TOKENS) if is_useless(reply, request) else longest
    need = attrs.evolve(attempt.need, output=least)
    return all(ledger_of(budget).has_room_for(need, 1, after_waiting=True) for budget in budgets)


def is_useless(reply: Message, request: Request) -> bool:
    """Whether a reply that was cut off is of no use. Only plain text is worth having in part."""
    return bool(reply.tool_calls or request.output or not reply.text.strip())


def cut_off(reply: Message, attempt: Attempt) -> IncompleteReplyError:
    """The error for a useless reply that was cut off."""
    what = "a tool call" if reply.tool_calls else "a typed value"
    text = f"max_tokens cut off {what}, so it was not kept. Raise it."
    if not (reply.tool_calls or reply.text.strip()):
        what = "the model's thinking"
        text = "The model used all of max_tokens for thinking. Raise it, or lower reasoning_effort."
    if attempt.lowered_by is None:
        if attempt.output == DEFAULT_MAX_TOKENS:
            text += f" Under a tight budget, it is {DEFAULT_MAX_TOKENS:,} unless you set it."
        return IncompleteReplyError(text, usage=reply.usage)
    error = CutByBudgetError(
        f"The budget ran out in the middle of {what}. Raise it.", budget=attempt.lowered_by
    )
    error.usage = reply.usage
    return error
