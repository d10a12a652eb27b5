"""Fits a request to what a model accepts, and learns what that is from the requests that it rejects."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.request import Request
from espy.errors import ProviderError
from espy.providers.wires.caching import plan_of
from espy.providers.wires.wire import Wire

_UNSUPPORTED = re.compile(
    r"unsupported|unrecognized|unknown|not support|not (allowed|permitted|compatible)|incompatible"
    r"|may not be|extra_forbidden",
    re.IGNORECASE,
)
_MOST_STOPS = 4  # OpenAI's limit. Only hints are held to it.


def fit_request(
    wire: Wire, model_params: Mapping[str, Any], request: Request, warned: set[str]
) -> tuple[Request, dict[str, Any]]:
    """The request and the params to send.

    A param that the model does not accept is left out with a warning, unless it is already in `warned`.
    """
    params: dict[str, Any] = {}
    if model_params or request.params or request.hints:
        params = _merge(model_params, request.params)
        _drop_unaccepted(wire, params, warned)
        params = _with_hints(wire, params, request.hints)
    if _forces_a_call(request) and not (wire.can_force(params) and _names_a_function(request)):
        which = "one of the tools" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
        ask = Message("user", f"Reply by calling {which}.")
        request = attrs.evolve(request, tool_choice="auto", messages=(*request.messages, ask))
    return request, params


def _merge(model_params: Mapping[str, Any], call_params: Mapping[str, Any]) -> dict[str, Any]:
    """The call's params laid over the model's. `None` unsets a param, and so does `logprobs=False`."""
    merged = {**model_params, **call_params}
    if model_params.get("extra_body") and call_params.get("extra_body"):
        merged["extra_body"] = {**model_params["extra_body"], **call_params["extra_body"]}
    return {name: value for name, value in merged.items() if value is not None and value is not False}


def _accepts(wire: Wire, param: str) -> bool:
    return param in wire.params and param not in wire.refused


def _drop_unaccepted(wire: Wire, params: dict[str, Any], warned: set[str]) -> None:
    for name in list(params):
        if _accepts(wire, name):
            continue
        del params[name]
        if name not in warned:
            warned.add(name)
            warnings.warn(f"{wire.provider}:{wire.model} has no {name}, so it is left out.", stacklevel=3)


def _with_hints(wire: Wire, params: dict[str, Any], hints: Mapping[str, Any]) -> dict[str, Any]:
    """`params`, plus each hint that the model accepts and that `params` does not set."""
    accepted = {name: value for name, value in hints.items() if _accepts(wire, name)}
    stops = _as_list(params.pop("stop", ()))
    hinted_stops = [stop for stop in _as_list(accepted.pop("stop", ())) if stop not in stops]
    room = max(0, _MOST_STOPS - len(stops))
    stops += hinted_stops[:room]
    combined = {**accepted, **params}
    if stops:
        combined["stop"] = stops
    return combined


def _as_list(stop: Any) -> list[str]:
    """The stop sequences that are not empty."""
    if isinstance(stop, str):
        stop = [stop]
    return [each for each in stop or () if each]


def _forces_a_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def _names_a_function(request: Request) -> bool:
    """Whether a function can meet the `tool_choice`. Not every wire can force a provider's own tool."""
    return any(request.tool_choice in ("required", tool.name) for tool in request.functions)


def learn_from_rejection(
    wire: Wire,
    request: Request,
    params: Mapping[str, Any],
    already_refused: frozenset[str],
    error: ProviderError,
) -> None:
    """If `error` rejects a field that the request can do without, remember that and make `error` retryable.

    `already_refused` is what `wire.refused` held when this request was encoded. Another call may have
    added the same field since then, and this call must still be retried.
    """
    if error.status not in (400, 422) or type(error) is not ProviderError:
        return
    complaint = f"{error.code} {str(error).partition(': HTTP ')[2]}"
    if not _UNSUPPORTED.search(complaint):
        return
    for field in _optional_fields(request, params, complaint):
        if field in already_refused or field in params.get("extra_body", ()):
            continue
        if re.search(rf"\b{field}\b", complaint):
            wire.refused.add(field)
            error.retryable = True
            error.retry_after = 0.0
            error.code = "request_adjusted"
            error.add_note(f"The model rejects {field} as it was sent, so the next attempt does without it.")
            return


def _optional_fields(request: Request, params: Mapping[str, Any], complaint: str) -> list[str]:
    """The fields that the next attempt could leave out."""
    required = ["max_tokens", "extra_body"]
    # A wrong value for the effort is the user's mistake, so it stays an error. A rejected temperature
    # is still dropped, because some models allow only one value.
    if "value" in complaint:
        required.append("reasoning_effort")
    fields = ["tool_choice"] if _forces_a_call(request) else []
    fields += [name for name in params if name not in required]
    fields += ["stream_options", "cache_control"]
    plan = plan_of(request)
    if plan is not None:
        fields += ["prompt_cache_breakpoint", "prompt_cache_options"]
        fields += ["stream"] if plan.awaited else []
    if "max_tokens" in params:
        fields.append("max_completion_tokens")
    return fields
