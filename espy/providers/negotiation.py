"""Fitting a request to what one model accepts, and learning that from what it rejects."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.request import Request
from espy.errors import ProviderError
from espy.providers.wires.wire import Wire

_UNSUPPORTED = re.compile(
    r"unsupported|unrecognized|unknown|not support|not (allowed|permitted|compatible)|incompatible"
    r"|may not be|extra_forbidden",
    re.IGNORECASE,
)
_MOST_STOPS = 4


def settle(
    wire: Wire, own: Mapping[str, Any], request: Request, warned: set[str]
) -> tuple[Request, dict[str, Any]]:
    """The request and the params to send. A param that the model lacks is left out, with one warning."""
    params = {}
    if own or request.params or request.hints:
        params = {name: value for name, value in {**own, **request.params}.items() if value is not None}
        if own.get("extra_body") and request.params.get("extra_body"):
            params["extra_body"] = {**own["extra_body"], **request.params["extra_body"]}
        for name in [name for name in params if name not in wire.params or name in wire.refused]:
            del params[name]
            if name not in warned:
                warned.add(name)
                warnings.warn(f"{wire.provider}:{wire.model} has no {name}, so it is left out.", stacklevel=2)
        stops = _as_list(params.pop("stop", ()))
        hints = {k: v for k, v in request.hints.items() if k in wire.params and k not in wire.refused}
        hinted = [stop for stop in _as_list(hints.pop("stop", ())) if stop not in stops]
        params = {**hints, **params}
        if stops := stops + hinted[: max(0, _MOST_STOPS - len(stops))]:
            params["stop"] = stops
    if _is_forced(request) and not wire.can_force(params):
        which = "one of the tools" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
        ask = Message("user", f"Reply by calling {which}.")
        request = attrs.evolve(request, tool_choice="auto", messages=(*request.messages, ask))
    return request, params


def _as_list(stop: Any) -> list[str]:
    return [each for each in ([stop] if isinstance(stop, str) else stop or ()) if each]


def _is_forced(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def learn(
    wire: Wire, request: Request, params: Mapping[str, Any], known: frozenset[str], error: ProviderError
) -> None:
    """If `error` rejects a field that a request can do without, remember that and make it retryable.

    `known` is what had been refused when the request was encoded.
    """
    said = f"{error.code} {str(error).partition(': HTTP ')[2]}"
    if error.status not in (400, 422) or type(error) is not ProviderError or not _UNSUPPORTED.search(said):
        return
    fields = ["tool_choice"] if _is_forced(request) else []
    # A wrong effort is the user's to correct, while a temperature may have only one allowed value.
    kept = ("max_tokens", "extra_body", *(["reasoning_effort"] if "value" in said else []))
    fields += [name for name in params if name not in kept]
    fields += [
        "stream_options",
        "cache_control",
        *(["max_completion_tokens"] if "max_tokens" in params else []),
    ]
    for field in fields:
        if (
            field not in known
            and field not in params.get("extra_body", ())
            and re.search(rf"\b{field}\b", said)
        ):
            wire.refused.add(field)
            error.retryable, error.retry_after, error.code = True, 0.0, "request_adjusted"
            error.add_note(f"The model rejects {field} as it was sent, so the next attempt does without it.")
            return
