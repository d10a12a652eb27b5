"""Turning what a server or the network reports into espy's errors."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from pydantic_core import from_json

from espy._values.usage import REFUSED
from espy.errors import (
    AuthError,
    ContextOverflowError,
    IncompleteReplyError,
    ProviderError,
    RateLimitError,
    RefusalError,
)

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)
"""What a decoder raises on JSON that is not of its wire's shape."""

_QUOTA = re.compile(r"insufficient_quota|exceeded_current_quota|billing_|spend_limit")
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long|input is too long"
    r"|maximum context length|exceeds? (the |model )?(available )?(context|token limit)",
    re.IGNORECASE,
)
_REFUSAL = re.compile(r"content_filter|policy_violation|bio_policy|invalid_prompt")
# Inside a stream, an error has a name where a response would have a status.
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
    """The error for a server's JSON account of a failure, from an error response or from a stream."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    fields = body if isinstance(body, dict) else {"message": body}
    said = str(fields.get("message") or fields.get("detail") or body or "no reason given")
    names = [name for key in ("code", "type") if isinstance(name := fields.get(key), str) and name]
    if isinstance(param := fields.get("param"), str) and param not in said:
        said += f" (param: {param})"
    like = status or next((_STATUS_OF[name] for name in names if name in _STATUS_OF), None)
    if like is None:
        like = code if type(code := fields.get("code")) is int and 400 <= code < 600 else 500
        like = 400 if any("image" in name or "mismatch" in name for name in names) else like

    labels, retryable = " ".join(names), False
    kind: type[ProviderError] = ProviderError
    if _QUOTA.search(labels) or like == 402:
        advice = "The account is out of credit or quota, so waiting will not help."
    elif like in (401, 403):
        kind, advice = AuthError, "Check the API key and what it may use."
    elif like == 429:
        kind, advice, retryable = RateLimitError, "Send fewer at once, with Budget(concurrency=).", True
    elif like == 413 or _OVERFLOW.search(f"{labels} {said[:2000]}"):
        kind, advice = (
            ContextOverflowError,
            "Shorten the conversation, with espy.memory's Window or Summarize.",
        )
    elif _REFUSAL.search(labels):
        kind, advice = RefusalError, ""
    else:
        advice = "Check the model's name and base_url." if like in (404, 405) or like < 400 else ""
        retryable = like in (408, 409) or like >= 500
    error = kind(
        f"{f'HTTP {status}' if status else 'The server reported an error'}: {said}",
        status=status,
        code=names[0] if names else None,
        retryable=retryable,
    )
    error.args += (advice,)
    return error


def describe(content: bytes) -> str:
    """A body that is not JSON, in a line."""
    text = content[:65536].decode(errors="replace").strip()
    if not text.startswith("<"):
        return text or "an empty body"
    title = re.search(r"<title>([^<]*)</title>", text, re.IGNORECASE)
    return f"an HTML page{f' titled {title[1].strip()!r}' if title else ''} in place of the API's JSON"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) / scale):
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
    error.usage, error.retry_after = REFUSED, _retry_after(response.headers)
    if (verdict := response.headers.get("x-should-retry")) in ("true", "false"):
        error.retryable = verdict == "true" and not _QUOTA.search(error.code or "")
    return error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and all that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def broken(error: Exception, server: str, *, reading: bool) -> ProviderError:
    """The error for a request that failed on the network. `reading` says that the reply had begun."""
    # By name, because a user's own client may be on httpx in place of httpx2.
    kinds = {type(each).__name__: each for each in reversed(list(causes(error)))}
    reason = next((text for each in kinds.values() if (text := str(each))), type(error).__name__)
    if "PoolTimeout" in kinds:
        return ProviderError(f"No connection to {server} came free: {kinds['PoolTimeout']}", usage=REFUSED)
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
    message = f"The request timed out: {server} went silent. To wait longer, raise the model's timeout."
    return ProviderError(message, code="timeout", retryable=True)


def garbled(what: object) -> ProviderError:
    error = ProviderError(f"The reply was not understood: {what}", code="malformed_reply", retryable=True)
    error.args += ("Check that base_url and the provider match the server.",)
    return error


def too_large(what: str, limit: int) -> ProviderError:
    return ProviderError(f"{what} is over the limit of {limit >> 20} MiB.", code="reply_too_large")
