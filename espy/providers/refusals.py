"""Reads a server's rejection for what the next attempt at that request should do without.

That goes into the set `wire.refused`, which a provider's row can fill beforehand with `Quirks(lacks=...)`.
It holds the names of params and fields, and those of `_REMEDIES`. `lessons` keeps what has worked.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from espy._values.deltas import SHOW_REASONING
from espy._values.request import Request
from espy.errors import ADJUSTED, ProviderError
from espy.providers.adapting import forces_a_call
from espy.providers.lessons import ECHOES, TRIAL
from espy.providers.wires.caching import plan_of
from espy.providers.wires.wire import Wire

# For each thing that a model may refuse other than a plain field, what the next attempt does.
_REMEDIES = {
    ECHOES: "sends earlier replies without their reasoning and the provider's own items",
    "repeated_roles": "makes the user's and the assistant's turns alternate",
    "system_role": "sends the system prompt as the user's text",
    "strict": "has no strict schema",
    "output_with_tools": "asks for the output's schema in words when there are tools",
    "json_schema": "asks for the output's schema in words, with JSON mode if the wire has it",
    "response_format": "asks for the output's schema in words only",
    "reasoning_with_tools": 'sends reasoning_effort="none" when there are tools',
    "output_limit_field": "sends max_tokens under its other name",
}
_UNSUPPORTED = re.compile(
    r"unsupported|unrecognized|unknown|not support|not (allowed|permitted|compatible|available|enabled)"
    r"|incompatible"
    r"|may not be|extra_forbidden|unavailable|deprecated|only (\S+ is (allowed|supported)|the default)"
)
_ROLES = re.compile(
    r"(must|should|need to) alternate|alternat\w+ (between )?user|(successive|consecutive) (user|assistant)"
    r"|expected last role|unexpected role '\w+' after|system message must be (at the beginning|the first)"
)
_SYSTEM = re.compile(
    r"system (role|messages?|prompts?) (is |are )?not supported|does not support 'system'"
    r"|developer instruction is not enabled"
)
_STRICT = re.compile(
    r"grammar is too large|schema is too (complex|large)|invalid (json )?schema|\bstrict\b"
    r"|does not match declared type"
)
_FORMAT = re.compile(
    r"response.format|json_schema|json_object|json mode|structured output|(text|output|output_config).format"
    r"|response.mime.type"
)
_ECHO = re.compile(
    r"signature|thinking.{0,20} block|encrypted|reasoning.(content|details|item)|type 'reasoning'|container"
    r"|item with id|server_tool_use|srvtoolu_|_tool_result"
)
_EFFORT = r"(reasoning.)?effort"
# The names that params have on the wires, where those differ.
_SPELLINGS = {
    "reasoning_effort": rf"{_EFFORT}|'reasoning'|support thinking",
    "presence_penalty": "presence_?penalty",
    "frequency_penalty": "frequency_?penalty",
    "top_p": "top_?p",
    "stop": "stop(_sequences)?",
    "seed": "(random_)?seed",
    "logprobs": "(response_?)?logprobs",
    SHOW_REASONING: r"summar(y|ies)|'reasoning'|include_?thoughts|display|adaptive|thinking is not",
}


def suggest_another_way(
    wire: Wire, request: Request, params: Mapping[str, Any], error: ProviderError
) -> None:
    """If the request can be sent in a way that `error` does not reject, put that way in the error's hints."""
    if type(error) is not ProviderError or error.code == "insufficient_quota":
        return
    complaint = f"{error.code} {str(error).partition(': HTTP ')[2]}".lower()
    suspects: list[str] = []
    if error.status in (400, 422, 500):  # llama.cpp reports a chat template's complaint as its own failure.
        suspects += _in_the_roles(complaint)
    if error.status in (400, 422) and not error.retryable:
        suspects += _in_the_schemas(request, params, complaint)
        suspects += _in_the_fields(request, params, complaint)
    if error.status == 404 and "tool_choice" in complaint and forces_a_call(request):  # So says OpenRouter.
        suspects.append("tool_choice")
    if error.status in (400, 404, 422) and _ECHO.search(complaint) and any(map(wire.echo, request.messages)):
        suspects.append(ECHOES)

    for name in suspects:
        if name not in wire.refused and name not in params.get("extra_body", ()):
            error.hints = {TRIAL: request.hints.get(TRIAL, frozenset()) | {name}}
            error.retryable = True
            error.retry_after = 0.0
            error.code = ADJUSTED
            error.add_note(f"An agent's next attempt {_REMEDIES.get(name, f'does without {name}')}.")
            return


def _in_the_roles(complaint: str) -> Iterator[str]:
    if _SYSTEM.search(complaint):
        yield "system_role"
    if _ROLES.search(complaint):
        yield "repeated_roles"


def _in_the_schemas(request: Request, params: Mapping[str, Any], complaint: str) -> Iterator[str]:
    """What may be wrong with the schemas, from the mildest remedy to the strongest."""
    if (request.tools or request.output) and _STRICT.search(complaint):
        yield "strict"
    if request.output and _FORMAT.search(complaint) and "response_format" not in params.get("extra_body", ()):
        if request.tools and re.search("tool|function", complaint):
            yield "output_with_tools"
        yield "json_schema"
        yield "response_format"


def _in_the_fields(request: Request, params: Mapping[str, Any], complaint: str) -> Iterator[str]:
    if request.tools and re.search(_EFFORT, complaint) and re.search(r"\btools?\b", complaint):
        yield "reasoning_with_tools"  # Leaving the effort out would not help, as it reasons by default.
    elif _UNSUPPORTED.search(complaint):
        if "logprobs" in params and re.search(_EFFORT, complaint) and "'none'" in complaint:
            yield "logprobs"  # The model has them only when it doesn't reason, and it always reasons.
        for field in _optional_fields(request, params, complaint):
            if re.search(rf"(?<!\w)({_SPELLINGS.get(field, field)})(?!\w)", complaint):
                yield field
        if "max_tokens" in params and "max_completion_tokens" in complaint:
            yield "output_limit_field"


def _optional_fields(request: Request, params: Mapping[str, Any], complaint: str) -> list[str]:
    """The fields that the next attempt could leave out."""
    required = ["max_tokens", "extra_body"]
    # A wrong value for the effort is the user's mistake, so it stays an error. A rejected temperature
    # is still dropped, because some models allow only one value.
    if re.search("value|level", complaint):
        required.append("reasoning_effort")
    fields = ["tool_choice"] if forces_a_call(request) else []
    fields += [name for name in params if name not in required]
    fields += ["stream_options", "cache_control"]
    plan = plan_of(request)
    if plan is not None:
        fields += ["prompt_cache_breakpoint", "prompt_cache_options"]
        fields += ["stream"] if plan.awaited else []
    return fields
