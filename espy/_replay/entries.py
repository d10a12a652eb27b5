"""What a journal's records hold.

After the header, each line has a `kind`, a `key` that is a digest of the call and its place, and the format's
version as `v`. Version 1 has no `v`. In a journal that began as version 1, a typed answer after tools always
takes a request of its own. A copy of a batch item's record also has a `section`. From version 3, any record
may list as `unsteered` the keys of the points that the run has passed with no steer.

Every kind but `start` has `usage`, and `charged` where budgets were charged something else. In a batch item's
own journal, those two are inside `prepaid`.

A `reply` has:
    message: The reply.
    pieces: The lengths of its streamed pieces.
    after: The keys of failed tries.

A `failure` has:
    error: The name of the error's class, or null if the call was stopped.
    text, status, code, retryable: The error's.
    reply: A reply that was cut off.
    said: The text that had streamed.
    seconds, budgets: As in `Entry`.

A tool's `start` has:
    tool: Its name.
    call, intent: Digests of the call, and of its tool, arguments and prompt.
    at: The seconds into the run.
    within: The key of the step around it.
    state: For a sub-agent beside other calls, its caller's state.
    approved: A digest of an approval's own arguments.
    despite: The keys of the failures that it follows from.

A tool's `result` has:
    content, citations: What it gave. `json` says that the content is JSON, and `error` that it failed.
    state: The `changed` values, the `removed` keys and, if a key is new, the keys' `order`.
    changed: Whether it changed its agent in another way.
    shown: What listeners rewrote it to. The record is written again with this field.

A `value` has:
    value: Embedding vectors, what `recorded` made, or the steers that were heard.
    within: The key of the step around it.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import attrs

from espy import errors
from espy._agent.saving import load_message
from espy._engine.action import ActionRun
from espy._engine.run import Run
from espy._engine.state import FrozenState, describe_changes, freeze
from espy._engine.tool_call import ToolRun
from espy._layers.finish import CutByBudgetError
from espy._tools.json_schema import as_content
from espy._values.messages import Citation, Content, Message
from espy._values.request import Request
from espy._values.usage import Tally
from espy.errors import BudgetError, ProviderError

_FAILURES = {
    cls.__name__: cls
    for cls in (*vars(errors).values(), CutByBudgetError)
    if isinstance(cls, type) and issubclass(cls, ProviderError | BudgetError)
}


@attrs.frozen
class Entry:
    """A record, decoded.

    Attributes:
        value: A reply, a tool's result, a JSON value or an error; `None` for a stopped call. For a start,
            a digest of the arguments that an approval put in, if any.
        pieces: The text that had streamed.
        seconds: How long a stopped call had run.
        budgets: The limits under which a call was refused.
        shown: What listeners made of a tool's result, where a replay cannot give them the same object.
        changed: Whether the tool changed its agent.
        state: The new text of each key that the tool changed in its agent's state, or `None` for one removed.
        state_order: All that state's keys after the call, in their order.
        starting_state: For the start of a sub-agent beside other calls, its caller's state.
        is_prepaid: Whether a batch has counted `spent` already, as part of its item's total.
    """

    spent: Tally
    value: Any = None
    pieces: tuple[str, ...] = ()
    failed: bool = False
    seconds: float = 0.0
    budgets: Any = None
    shown: Content | None = None
    changed: bool = False
    state: Mapping[str, str | None] = {}
    state_order: tuple[str, ...] = ()
    starting_state: FrozenState | None = None
    citations: tuple[Citation, ...] = ()
    is_prepaid: bool = False


def decode(record: Mapping[str, Any]) -> Entry:
    if "prepaid" in record:
        return attrs.evolve(_decode(record), spent=Tally.from_dict(record["prepaid"]), is_prepaid=True)
    return _decode(record)


def _decode(record: Mapping[str, Any]) -> Entry:
    kind = record["kind"]
    spent = Tally.from_dict(record)
    if kind == "reply":
        reply = load_message(record["message"])
        text = reply.text
        offsets = itertools.accumulate(record.get("pieces") or [len(text)], initial=0)
        pieces = tuple(text[start:end] for start, end in itertools.pairwise(offsets))
        if "".join(pieces) != text:
            raise ValueError("its pieces are not its text")
        return Entry(spent, reply, pieces)
    if kind == "result":
        content = _content(record["content"])
        shown = _content(record["shown"]) if "shown" in record else None
        value = json.loads(record["content"]) if record.get("json") else content
        state = record.get("state", {})
        return Entry(
            spent,
            value,
            failed=bool(record["error"]),
            shown=shown,
            changed="changed" in record,
            state={**freeze(state.get("changed", {})), **dict.fromkeys(state.get("removed", ()))},
            state_order=tuple(state.get("order", ())),
            citations=tuple(Citation(**each) for each in record.get("citations", ())),
        )
    if kind == "failure":
        error: Any = None
        if record["error"] is not None:
            error = _FAILURES.get(record["error"], ProviderError)(record["text"])
            vars(error).update({name: record.get(name) for name in ("status", "code", "retryable")})
            if "reply" in record:
                error.reply = load_message(record["reply"])
        pieces = tuple(map(str, record.get("said", ())))
        seconds = float(record["seconds"])
        budgets = record.get("budgets")
        return Entry(spent, error, pieces, seconds=seconds, budgets=budgets)
    if kind == "start":
        starting_state = freeze(record["state"]) if "state" in record else None
        return Entry(spent, record.get("approved"), starting_state=starting_state)
    if kind == "value":
        return Entry(spent, record["value"])
    raise ValueError(f"no record is of the kind {kind!r}")


def _content(stored: Any) -> Content:
    return load_message({"role": "tool", "content": stored}).content


def without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def describe_reply(
    reply: Message, spent: Tally, pieces: list[str], earlier_tries: list[str]
) -> dict[str, Any]:
    sizes = [len(piece) for piece in pieces] if "".join(pieces) == reply.text else []
    extras = without_empty({"pieces": sizes, "after": earlier_tries})
    return {"message": reply.to_dict(), **spent.to_dict(), **extras}


def describe_request(request: Request) -> str:
    last = request.messages[-1].text if request.messages else ""
    return f"the model call that ends with {last[:60]!r}"


def describe_result(run: ToolRun, spent: Tally, state_before: FrozenState) -> dict[str, Any]:
    result = run.result
    content = run.content
    # Listeners get a replayed value back as JSON, where that shows the model the very same text.
    try:
        is_json = not isinstance(result, str) and as_content(json.loads(content)) == content  # type: ignore[arg-type]
    except (ValueError, TypeError, RecursionError):
        is_json = False
    error = run.error is not None
    state = run.core.conversation.state
    changes = describe_changes(state.own_changes(state_before))
    if changes.get("changed", {}).keys() - state_before.keys():
        changes["order"] = list(state.freeze())  # Calls that run at once may end in another order.
    extras = without_empty({"state": changes, "citations": list(map(attrs.asdict, run.citations))})
    return {
        "content": describe_content(content),
        "json": is_json,
        "error": error,
        **spent.to_dict(),
        **extras,
    }


def describe_content(content: Content) -> Any:
    return Message("tool", content).to_dict()["content"]


def seconds_run(run: Run, began: float) -> float:
    """How long a replay must wait for a call to be stopped again.

    That is how long the call had run, or how long the action had run whose timeout stopped it.
    """
    timed = [
        each for each in run.lineage() if isinstance(each, ActionRun) and each.limits.deadline < math.inf
    ]
    expired = [each.began for each in timed if each.began is not None and each.limits.error()]
    return round(time.perf_counter() - min(expired, default=began), 3)


def limits_of(run: Run) -> list[list[float | None]]:
    return [[budget.requests, budget.tokens, budget.usd] for budget in run.context.budgets]


def describe_failure(error: BaseException, call: Run) -> dict[str, Any]:
    reply = getattr(error, "reply", None)
    return {
        **({"reply": reply.to_dict()} if reply else {}),
        "error": next(cls.__name__ for cls in type(error).__mro__ if cls in _FAILURES.values()),
        "text": re.sub(r"https?://\S*[\w/]", "[address]", str(error)),
        **{name: getattr(error, name, None) for name in ("status", "code", "retryable")},
        "budgets": limits_of(call) if isinstance(error, BudgetError) else None,
    }
