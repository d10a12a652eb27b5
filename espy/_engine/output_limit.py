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
_COUNTING_SLACK = 64  # Tokens. A reply that reached its limit may be counted as a little shorter.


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


def deserves_more(request: Request, model: Model, attempt: Attempt, budgets: Iterable[Budget]) -> bool:
    """Whether only the default limit under a budget cut this reply off, so that a longer one is asked for."""
    longest = longest_reply(model) or 0
    if attempt.lowered_by is not None or attempt.output >= longest or given_limit(request, model):
        return False
    need = attrs.evolve(attempt.need, output=min(longest, 2 * DEFAULT_MAX_TOKENS))
    return all(ledger_of(budget).has_room_for(need, 1, after_waiting=True) for budget in budgets)


def check_cut(reply: Message, request: Request, model: Model, attempt: Attempt) -> None:
    """Raise for a reply that was cut off, unless it is plain text that the user's own limit ended."""
    what = _what_was_cut(reply, request)
    given = given_limit(request, model)
    error: IncompleteReplyError
    if attempt.lowered_by is not None:
        error = CutByBudgetError(
            f"The budget ran out in the middle of {what}. Raise it.", budget=attempt.lowered_by
        )
    elif given and _stopped_short_of(given, reply):
        error = IncompleteReplyError(
            f"The model's context or its server cut off {what} before max_tokens. Shorten the conversation."
        )
    elif given and what == "the reply":
        return
    else:
        error = IncompleteReplyError(_advice_on_limit(what, given, attempt))
    error.model = model.name
    error.usage = reply.usage
    error.reply = reply
    raise error


def _what_was_cut(reply: Message, request: Request) -> str:
    if reply.tool_calls:
        return "a tool call"
    if not reply.text.strip():
        return "the model's thinking"
    return "a typed value" if request.output else "the reply"


def _stopped_short_of(limit: int, reply: Message) -> bool:
    written = reply.usage.output_tokens if reply.usage else 0
    return 0 < written < limit * 0.9 - _COUNTING_SLACK


def _advice_on_limit(what: str, given: int | None, attempt: Attempt) -> str:
    if what == "the model's thinking":
        text = "The model used all of max_tokens for thinking. Raise it, or lower reasoning_effort."
    elif what == "the reply":
        text = (
            "The reply was cut off by the default limit on its length, or by the model's context. Set a "
            "larger max_tokens, or shorten the conversation. The error's `text` has the part that came."
        )
    else:
        text = f"max_tokens cut off {what}, so it was not kept. Raise it."
    if not given and attempt.output == DEFAULT_MAX_TOKENS:
        text += f" Under a tight budget, max_tokens is {DEFAULT_MAX_TOKENS:,} unless you set it."
    return text
