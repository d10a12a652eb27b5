"""What a model has learned from its server's refusals, and for which requests each lesson holds.

One model serves many callers. So a lesson is kept only once the changed request has succeeded, and only for
requests like the one that was refused.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping
from typing import Any

import attrs

from espy._concurrency import LOCK
from espy._values.deltas import SHOW_REASONING
from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Request, Schema
from espy.providers.adapting import forces_a_call

TRIAL = "refused"
"""The hint that holds what the server has refused in earlier attempts at this request."""
ECHOES = "echoes"

_ABOUT_THE_SERVER = frozenset(
    {
        "system_role",
        "repeated_roles",
        "stream",
        "stream_options",
        "output_limit_field",
        "cache_control",
        "prompt_cache_breakpoint",
        "prompt_cache_options",
    }
)
_ABOUT_SCHEMAS = frozenset({"strict", "json_schema", "response_format", "output_with_tools"})
_MOST_LESSONS = 1024


class Lessons:
    """The lessons of one model. `author` is its wire's."""

    def __init__(self, author: str) -> None:
        self._learned: dict[Hashable, frozenset[str]] = {}
        self._echo_key = f"without the echo of {author}"
        self._has_dropped_echoes = False

    def recall(self, request: Request, params: Mapping[str, Any]) -> frozenset[str]:
        """What this request must do without."""
        trial: frozenset[str] = request.hints.get(TRIAL, frozenset())
        if not self._learned:
            return trial
        return trial.union(*(self._learned.get(kind, ()) for kind in _kinds_of(request, params)))

    def note_success(self, request: Request, params: Mapping[str, Any]) -> None:
        """Keep the changes by which this request has succeeded."""
        trial: frozenset[str] = request.hints.get(TRIAL, frozenset())
        if ECHOES in trial:
            self._has_dropped_echoes = True
            for message in request.messages:
                if message.echo:
                    memo_of(message)[self._echo_key] = attrs.evolve(message, echo=None)
        changes = trial - {ECHOES}
        if not changes:
            return
        by_roles, by_params, by_schemas = _kinds_of(request, params)
        kind = by_roles if changes <= _ABOUT_THE_SERVER else by_params
        kind = by_schemas if changes & _ABOUT_SCHEMAS else kind
        with LOCK:
            self._learned[kind] = self._learned.pop(kind, frozenset()) | changes
            if len(self._learned) > _MOST_LESSONS:
                del self._learned[next(iter(self._learned))]

    def without_refused_echoes(self, request: Request) -> Request:
        """Later replies keep their echoes, since the server has not refused those."""
        drops_all = ECHOES in request.hints.get(TRIAL, ())
        if not (drops_all or self._has_dropped_echoes):
            return request

        def as_sent(message: Message) -> Message:
            if message.echo and drops_all:
                return attrs.evolve(message, echo=None)
            sent: Message = memo_of(message).get(self._echo_key, message)
            return sent

        return attrs.evolve(request, messages=tuple(map(as_sent, request.messages)))


def _kinds_of(request: Request, params: Mapping[str, Any]) -> tuple[Hashable, Hashable, Hashable]:
    """Three ever narrower descriptions of a request: by its roles, then its params, then its schemas."""
    by_roles = any(message.role == "system" for message in request.messages)
    settings = {name: value for name, value in params.items() if value is not None}
    settings.pop("max_tokens", None)  # A budget changes it from call to call.
    if "seed" in settings:  # Each fork has its own.
        settings["seed"] = 0 <= settings["seed"] < 2**31
    hinted = [request.hints.get(name) for name in ("stop", SHOW_REASONING)]
    shape = [bool(request.tools), forces_a_call(request), bool(request.output)]
    by_params = (by_roles, json.dumps([settings, hinted, shape], sort_keys=True, default=repr))
    schemas = (*request.tools, request.output) if request.output else request.tools
    return by_roles, by_params, (by_params, *map(_digest, schemas))


def _digest(schema: Schema) -> int:
    memo = memo_of(schema)
    if "lesson" not in memo:
        memo["lesson"] = hash((schema.name, repr(schema.parameters)))
    digest: int = memo["lesson"]
    return digest
