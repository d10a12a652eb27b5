"""Turns what a server or the network reports into a `ProviderError`.

An error made here may have advice for the user as its second argument. `Exchange.explain` shortens
the first argument, and then joins the two.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import attrs
import httpx2
from pydantic_core import from_json

from espy._values.usage import REFUSED, Usage
from espy.errors import (
    AuthError,
    ContextOverflowError,
    IncompleteReplyError,
    ProviderError,
    RateLimitError,
    RefusalError,
)

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)
"""The exceptions that a decoder raises when the JSON does not have the shape that it expects."""

SHORTEN_THE_CONVERSATION = "Shorten the conversation, with espy.memory's Window or Summarize."

_LONGEST_ERROR_TEXT = 600
_NETWORK_PACKAGES = {"httpx2", "httpx", "httpcore2", "h11", "openai", "anthropic", "ssl", "anyio"}
_QUOTA = re.compile(r"insufficient_quota|exceeded_current_quota|billing_|spend_limit")
# "You exceeded your current quota" is not here, because Google says that of a limit for each minute too.
_NO_CREDIT = re.compile(
    r"credit balance is too low|reached your specified.{0,40} usage limits?"
    r"|insufficient (account )?(balance|credits?|funds)|(out of|used all available) credits"
    r"|(reached|exceeded) (its|your) monthly spend(ing)? (limit|cap)|credits are depleted",
    re.IGNORECASE,
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long|input is too long"
    r"|maximum context length|exceeds? (the |model )?(available )?(context|token limit)"
    r"|longer than the (model's )?(maximum )?(context|model length)|exceeded (the )?model token limit"
    r"|input token count|maximum (input|prompt) length|reduce the length|too many (input )?tokens"
    r"|exceed the configured limit|context (window|length|size) (is |has been |was )?exceeded"
    r"|exceeds? the (model's )?maximum (context|number of tokens)|too large for model"
    # OpenAI also says "is too long" of one field, which it then names after a dash.
    r"|(?<!name )(?<!description )(?<!\bid )is too long(?! - ')",
    re.IGNORECASE,
)
_REFUSAL = re.compile(r"content_filter|policy_violation|bio_policy|invalid_prompt")
# The model wrote something that the server could not parse. The next sample may well be fine.
_BAD_SAMPLE = re.compile(
    r"tool_use_failed|output_parse_failed|json_validate_failed|failed to (parse|call a) (tool call|function)",
    re.IGNORECASE,
)
# An error inside a stream has no HTTP status, so its name stands for one.
_STATUS_OF = {
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_request_error": 400,
    "not_found_error": 404,
}


def reported(body: Any, status: int | None = None) -> ProviderError:
    """The error for a failure that a server describes in JSON, in an error response or in a stream."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    fields = body if isinstance(body, dict) else {"message": body}
    reason = str(fields.get("message") or fields.get("detail") or body or "no reason given")
    param = fields.get("param")
    if isinstance(param, str) and param not in reason:
        reason += f" (param: {param})"
    upstream = _inner(fields, "metadata", "raw")
    if upstream:
        reason += f": {_upstream_reason(upstream)}"
    google = _google_details(fields)
    given = (_inner(fields, "details", "error_code"), fields.get("code"), fields.get("type"), *google.names)
    names = [name for name in given if isinstance(name, str) and name]
    kind = _classify(status or _implied_status(names, fields.get("code")), " ".join(names), reason)
    heading = f"HTTP {status}" if status else "The server reported an error"
    code = names[0] if names else None
    if kind is _OUT_OF_CREDIT and (status not in (402, 429) or _NO_CREDIT.search(reason[:2000])):
        code = "insufficient_quota"  # Nothing else would tell a program that this is no ordinary error.
    error = kind.error_class(f"{heading}: {reason}", status=status, code=code, retryable=kind.retryable)
    error.retry_after = google.retry_after
    error.args += (kind.advice,)
    return error


@attrs.define
class _Details:
    names: list[Any] = attrs.field(factory=list)
    retry_after: float | None = None


def _google_details(fields: dict[str, Any]) -> _Details:
    """What Google's APIs say in an error's `details` and `status`, where others use a code or a header."""
    found = _Details()
    details = fields.get("details")
    for detail in details if isinstance(details, list) else ():
        with suppress(*MALFORMED):
            found.names.append(detail.get("reason"))
            if any("PerDay" in each.get("quotaId", "") for each in detail.get("violations", ())):
                found.names.insert(0, "insufficient_quota")
            if re.fullmatch(r"\d{1,9}(\.\d+)?s", detail.get("retryDelay", "")):
                found.retry_after = float(detail["retryDelay"].removesuffix("s"))
    found.names.append(fields.get("status"))
    return found


def _inner(fields: dict[str, Any], outer: str, name: str) -> Any:
    value = fields.get(outer)
    return value.get(name) if isinstance(value, dict) else None


def _upstream_reason(raw: Any) -> str:
    """The words of the server behind a gateway, which passes its body on as text or as JSON."""
    with suppress(ValueError, TypeError):
        raw = from_json(raw)
    with suppress(*MALFORMED):
        return str(raw.get("error", raw)["message"])
    return str(raw)


def _implied_status(names: list[str], code: object) -> int:
    """The HTTP status that fits an error which came without one."""
    for name in names:
        if name in _STATUS_OF:
            return _STATUS_OF[name]
    if any("image" in name or "mismatch" in name for name in names):
        return 400
    return code if type(code) is int and 400 <= code < 600 else 500


@attrs.frozen
class _Kind:
    """One kind of failure, and what to do about it."""

    error_class: type[ProviderError]
    advice: str = ""
    retryable: bool = False


_OUT_OF_CREDIT = _Kind(ProviderError, "The account is out of credit or quota, so waiting will not help.")


def _classify(status: int, names: str, reason: str) -> _Kind:
    words = f"{names} {reason[:2000]}"
    if _QUOTA.search(names) or _NO_CREDIT.search(words) or status == 402:
        return _OUT_OF_CREDIT
    # Google and xAI answer a wrong key with a 400.
    if status in (401, 403) or "API_KEY_" in names or reason.startswith("Incorrect API key"):
        return _Kind(AuthError, "Check the API key and its permissions.")
    if status == 429:
        return _Kind(
            RateLimitError, "Send fewer requests at once, with Budget(concurrency=).", retryable=True
        )
    if _BAD_SAMPLE.search(words):
        return _Kind(ProviderError, retryable=True)
    if status == 413 or _OVERFLOW.search(words):
        return _Kind(ContextOverflowError, SHORTEN_THE_CONVERSATION)
    if _REFUSAL.search(names):
        return _Kind(RefusalError)
    if status in (404, 405) or status < 400:
        return _Kind(ProviderError, "Check the model's name and base_url.")
    return _Kind(ProviderError, retryable=status in (408, 409) or status >= 500)


def describe(content: bytes) -> str:
    """Describe a body that is not JSON, for an error message."""
    text = content[:65536].decode(errors="replace").strip()
    if not text.startswith("<"):
        return text or "an empty body"
    title = re.search(r"<title>([^<]*)</title>", text, re.IGNORECASE)
    titled = f" titled {title[1].strip()!r}" if title else ""
    return f"an HTML page{titled} in place of the API's JSON"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait. It may give milliseconds, seconds or a date."""
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) / per_second
            if math.isfinite(seconds):
                return max(0.0, seconds)
    with suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    return None


def rejected(response: httpx2.Response) -> ProviderError:
    """The error for a response with an error status."""
    body: Any = None
    with suppress(httpx2.ResponseNotRead):
        try:
            body = from_json(response.content)
        except ValueError:
            body = describe(response.content)
    if response.has_redirect_location:
        body = f"moved to {response.headers['location'].partition('?')[0]}"
    error = reported(body, response.status_code)
    error.usage = REFUSED
    asked = _retry_after(response.headers)
    if asked is not None:
        error.retry_after = asked
    should_retry = response.headers.get("x-should-retry")
    if should_retry in ("true", "false"):
        error.retryable = should_retry == "true" and not _QUOTA.search(error.code or "")
    return error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then its cause, then the cause of that, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_network_error(error: Exception) -> bool:
    package = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or package in _NETWORK_PACKAGES


def broken(error: Exception, server: str, *, reading: bool) -> ProviderError:
    """The error for a request that failed on the network. `reading` says that the reply had begun."""
    # Classes are compared by name, because a user's own client may use httpx in place of httpx2.
    kinds = {type(each).__name__: each for each in reversed(list(causes(error)))}
    messages = filter(None, map(str, kinds.values()))
    reason = next(messages, type(error).__name__)  # The deepest cause says the most.
    if "PoolTimeout" in kinds:
        return ProviderError(f"No connection to {server} came free: {kinds['PoolTimeout']}", usage=Usage())
    if kinds.keys() & {"ConnectError", "ConnectTimeout", "ProxyError"}:
        return ProviderError(
            f"Could not connect to {server} ({reason}). Check base_url, and that the server is running.",
            code="connection_error",
            retryable="SSLCertVerificationError" not in kinds,
            usage=REFUSED,
        )
    if any("Timeout" in kind for kind in kinds):
        return stalled(server)
    kind = IncompleteReplyError if reading else ProviderError
    when = "in the middle of the reply" if reading else "before a reply came"
    return kind(
        f"The connection to {server} broke {when} ({reason}).", code="connection_error", retryable=True
    )


def stalled(server: str) -> ProviderError:
    """The error for a server that sent nothing for longer than the timeout."""
    message = f"The request timed out: {server} went silent. To wait longer, raise the model's timeout."
    return ProviderError(message, code="timeout", retryable=True)


def garbled(what: object) -> ProviderError:
    """The error for a reply that cannot be decoded. `what` says what is wrong with it."""
    error = ProviderError(f"The reply was not understood: {what}", code="malformed_reply", retryable=True)
    error.args += ("Check that base_url and the provider match the server.",)
    return error


def too_large(what: str, limit: int) -> ProviderError:
    """The error for a reply, or a part of one, that has more than `limit` bytes."""
    return ProviderError(f"{what} is over the limit of {limit >> 20} MiB.", code="reply_too_large")


def as_short_sentence(text: str) -> str:
    """`text` on one line, without control characters, cut if it is long, and with closing punctuation."""
    text = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()
    if len(text) > _LONGEST_ERROR_TEXT:
        return f"{text[:_LONGEST_ERROR_TEXT]}..."
    if text and not text.endswith((".", "!", "?")):
        return f"{text}."
    return text
