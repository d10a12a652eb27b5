"""Writes a `CachePlan` into a request that a wire has already encoded.

Only the marked messages are parsed and encoded again, so the others keep their cached bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from pydantic_core import from_json

from espy._values.messages import Message
from espy._values.request import Request
from espy.providers.wires.caching import CachePlan, plan_of, rules_for
from espy.providers.wires.wire import Wire, dump

_FIELDS = ("cache_control", "prompt_cache_breakpoint", "prompt_cache_options")


@attrs.frozen
class Marker:
    """The marks of one request. Each is `field: value`, on the last part of what it covers."""

    plan: CachePlan
    field: str
    value: Mapping[str, Any]

    @property
    def marks_system(self) -> bool:
        return 0 in self.plan.marks

    def ends(
        self,
        request: Request,
        mended: Sequence[Message],
        mend: Callable[[Sequence[Message]], Sequence[Message]],
    ) -> list[int]:
        """Where the marks are in `mended`, which is `mend(request.messages)`, as numbers of messages."""
        ends = [end for end in self.plan.marks if end]
        if mended is request.messages:
            return ends
        return [len(mend(request.messages[:end])) for end in ends]

    def on(self, part: Mapping[str, Any]) -> dict[str, Any]:
        return {**part, self.field: self.value}

    def on_content(self, content: str | list[Any], text_type: str = "text") -> list[Any]:
        """`content` as a list of parts, of which the last is marked."""
        if isinstance(content, str):
            content = [{"type": text_type, "text": content}]
        return [*content[:-1], self.on(content[-1])]

    def mark_input(self, history: list[bytes], end: int, text_type: str) -> None:
        """Mark the last message of `history[:end]` that the model did not write, on one of OpenAI's wires."""
        for index in reversed(range(min(end, len(history)))):
            items = from_json(b"[%b]" % history[index])
            if not items:
                continue
            item = items[-1]
            key = "output" if item.get("type") == "function_call_output" else "content"
            if key == "output" or item.get("role") in ("system", "developer", "user", "tool"):
                item[key] = self.on_content(item[key], text_type)
                history[index] = dump(items)[1:-1]
                return

    def with_ending(self, params: Mapping[str, Any]) -> Mapping[str, Any]:
        """`params`, with the top-level field that says whether the whole request is cached."""
        extra_body = dict(params.get("extra_body", {}))
        if self.field == "cache_control":
            extra_body["cache_control"] = self.value if self.plan.whole else None
        elif not self.plan.whole:
            options = extra_body.get("prompt_cache_options") or {}
            extra_body["prompt_cache_options"] = {"mode": "explicit", **options}
        return {**params, "extra_body": extra_body}


def marker_for(wire: Wire, request: Request, params: Mapping[str, Any]) -> Marker | None:
    """The request's marker, or `None` if it is to have no marks of espy's."""
    plan = plan_of(request)
    if plan is None or wire.refused.intersection(_FIELDS):
        return None
    rules = rules_for(wire.model, wire.quirks.caching)
    if rules is None or rules.mark is None:
        return None
    extra_body = dict(params.get("extra_body", {}))
    control = extra_body.pop("cache_control", None) or {}
    if rules.mark.encode() in dump(extra_body):  # The user has marks, and a request may have only four.
        return None
    value = {"type": "ephemeral", **control} if rules.mark == "cache_control" else {"mode": "explicit"}
    return Marker(plan, rules.mark, value)
