"""The limits on a reply's length: the user's, the model's, and the one that a budget sets."""

from __future__ import annotations

from typing import NamedTuple

from espy._values.request import OUTPUT_LIMIT_FIELDS, Model, Request
from espy._values.usage import Allowance

DEFAULT_MAX_TOKENS = 4096
"""The limit under a tight budget, if the user has set none."""
ASK_FOR_LONGEST = "ask_for_longest"
"""The extension of a request whose first reply was cut off by that default."""
IMPOSED_LIMIT = "imposed_limit"
"""The extension that holds the `ImposedLimit` of a reply that was cut off under a budget."""


class ImposedLimit(NamedTuple):
    """The output limit that a budget gave to a request.

    Attributes:
        lowered_by: The budget that made it less than the call asked for, if one did.
        can_be_raised: Whether it is only the default, and every budget has room for a longer reply.
    """

    tokens: int = 0
    lowered_by: Allowance | None = None
    can_be_raised: bool = False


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
