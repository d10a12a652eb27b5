"""What a journal's records hold."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from espy import errors
from espy.call import CutByBudgetError
from espy.errors import BudgetError, ProviderError
from espy.runs import Run
from espy.saving import load_message
from espy.usage import Usage

_FAILURES = {
    cls.__name__: cls
    for cls in (*vars(errors).values(), CutByBudgetError)
    if isinstance(cls, type) and issubclass(cls, ProviderError | BudgetError)
}


@attrs.frozen
class Entry:
    """A record, decoded.

    Attributes:
        value: A reply, a tool's result, a JSON value or an error; `None` for a start or a stopped call.
        pieces: The text that had streamed.
        seconds: How long a stopped call had run.
        budgets: The limits under which a call was refused.
    """

    usage: Usage
    value: Any = None
    pieces: tuple[str, ...] = ()
    failed: bool = False
    seconds: float = 0.0
    budgets: Any = None


def decode(record: Mapping[str, Any]) -> Entry:
    kind, usage = record["kind"], Usage.from_dict(record.get("usage", {}))
    if kind == "reply":
        reply, end = load_message(record["message"]), 0
        text = reply.text
        pieces = tuple(text[end : (end := end + size)] for size in record.get("pieces") or [len(text)])
        if "".join(pieces) != text:
            raise ValueError("its pieces are not its text")
        return Entry(usage, reply, pieces)
    if kind == "result":
        content = load_message({"role": "tool", "content": record["content"]}).content
        value = json.loads(record["content"]) if record.get("json") else content
        return Entry(usage, value, failed=bool(record["error"]))
    if kind == "failure":
        error: Any = None
        if record["error"] is not None:
            error = _FAILURES.get(record["error"], ProviderError)(record["text"])
            vars(error).update({name: record.get(name) for name in ("status", "code", "retryable")})
        pieces = tuple(map(str, record.get("said", ())))
        return Entry(usage, error, pieces, seconds=float(record["seconds"]), budgets=record.get("budgets"))
    if kind in ("start", "value"):
        return Entry(usage, record["value"] if kind == "value" else None)
    raise ValueError(f"no record is of the kind {kind!r}")


def limits_of(run: Run) -> list[list[float | None]]:
    return [[budget.requests, budget.tokens, budget.usd] for budget in run.budgets]


def describe_failure(error: BaseException, call: Run) -> dict[str, Any]:
    return {
        "error": next(cls.__name__ for cls in type(error).__mro__ if cls in _FAILURES.values()),
        "text": re.sub(r"https?://\S*[\w/]", "[address]", str(error)),
        **{name: getattr(error, name, None) for name in ("status", "code", "retryable")},
        "budgets": limits_of(call) if isinstance(error, BudgetError) else None,
    }
