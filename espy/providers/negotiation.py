"""Fits a request to what a model accepts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.request import Request
from espy._warnings import warn
from espy.providers import adapting
from espy.providers.wires.wire import Wire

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
    if "logprobs" in params and _reasons_without_logprobs(wire):
        params.setdefault("reasoning_effort", "none")
    request = _adapted(wire, request)
    if request.tools and "reasoning_with_tools" in wire.refused:
        _turn_reasoning_off(wire, params, warned)
    if adapting.forces_a_call(request) and not (wire.can_force(params) and _names_a_function(request)):
        which = "one of the tools" if request.tool_choice == "required" else f"the tool {request.tool_choice}"
        ask = Message("user", f"Reply by calling {which}.")
        request = attrs.evolve(request, tool_choice="auto", messages=(*request.messages, ask))
    return request, params


def _adapted(wire: Wire, request: Request) -> Request:
    """The request without what the server is known to ignore or refuse."""
    quirks = wire.quirks
    refused = wire.refused
    if request.tools and quirks.ignores_tool_choice:
        request = adapting.with_choice_in_words(request)
    if request.tools and quirks.drops_references:
        request = adapting.without_references(request)
    if request.output:
        enforced = wire.takes_a_format and not (request.tools and "output_with_tools" in refused)
        if not enforced or "json_schema" in refused or quirks.hides_output_schema:
            request = adapting.with_schema_in_words(request, enforced=enforced)
    if "system_role" in refused:
        request = adapting.with_system_as_message(request)
    return request


def _reasons_without_logprobs(wire: Wire) -> bool:
    models = wire.quirks.no_logprobs_with_reasoning
    return bool(models and re.search(models, wire.model)) and _accepts(wire, "reasoning_effort")


def _turn_reasoning_off(wire: Wire, params: dict[str, Any], warned: set[str]) -> None:
    if params.get("reasoning_effort", "none") != "none" and "reasoning_with_tools" not in warned:
        warned.add("reasoning_with_tools")
        warn(
            f'{wire.provider}:{wire.model} takes tools only with reasoning_effort="none", so that is sent '
            "with them. To have both, use its Responses API."
        )
    params["reasoning_effort"] = "none"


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
            warn(f"{wire.provider}:{wire.model} has no {name}, so it is left out.")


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


def _names_a_function(request: Request) -> bool:
    """Whether a function can meet the `tool_choice`. Not every wire can force a provider's own tool."""
    return any(request.tool_choice in ("required", tool.name) for tool in request.functions)
