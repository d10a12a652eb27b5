"""What a client is told when its request fails. An exception's own text goes only to the server's log."""

from __future__ import annotations

import json
import logging
import math
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from espy.errors import (
    BudgetError,
    ContextOverflowError,
    EspyError,
    IncompleteReplyError,
    InvalidOutputError,
    Paused,
    ProviderError,
    RateLimitError,
    RefusalError,
    StepLimitError,
    StorageError,
    ungroup,
)

log = logging.getLogger("espy.serve")

# The first row whose class fits an error gives its status, code and message.
_FAILURES: list[tuple[type[BaseException], int, str, str]] = [
    (BudgetError, 429, "insufficient_quota", "The budget for this agent is used up."),
    (Paused, 422, "approval_required", "The agent called a tool that needs approval, so it was not run."),
    (ContextOverflowError, 400, "context_length_exceeded", "The messages are too long for the model."),
    (RefusalError, 400, "content_filter", "The model declined to answer."),
    (RateLimitError, 429, "rate_limit_exceeded", "The model's provider asks for fewer requests."),
    (IncompleteReplyError, 502, "incomplete_reply", "The model's reply broke off, or ran out of tokens."),
    (ProviderError, 502, "provider_error", "The call to the model failed."),
    (InvalidOutputError, 502, "invalid_output", "The model gave no reply in the format asked for."),
    (StepLimitError, 500, "step_limit", "The agent took too many steps without an answer."),
    (StorageError, 503, "storage_error", "The conversation could not be read or stored."),
    (TimeoutError, 504, "timeout", "The agent took too long."),
    (BaseException, 500, "server_error", "The agent failed."),
]
_INVALID_REQUEST = -32600  # JSON-RPC's codes.
_INTERNAL_ERROR = -32603


class Refusal(Exception):
    """An error whose message is written for the client.

    Attributes:
        code: OpenAI's name for the error, where it has one.
        param: The field of the request that is wrong.
    """

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers = dict(headers or {})

    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_openai(self) -> Response:
        return self._response(self.openai_body())

    def for_mcp(self) -> Response:
        code = _INTERNAL_ERROR if self.status >= 500 else _INVALID_REQUEST
        return self._response(
            {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": self.message}}
        )

    def _response(self, body: dict[str, Any]) -> Response:
        # espy has already retried whatever is worth retrying, and a second run could repeat a tool's effect.
        headers = {"x-should-retry": "false", **self.headers}
        return Response(json.dumps(body), self.status, headers, "application/json")


def refusal_for(error: BaseException) -> Refusal:
    """What to tell the client. A failed run is logged, under a reference that the client is given too."""
    error = ungroup(error)
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, str(error.detail), headers=error.headers)
    status, code, message = next(row[1:] for row in _FAILURES if isinstance(error, row[0]))
    if type(error) is ProviderError and error.status in (400, 422):
        status = 400
        message = "The model's provider rejected the request. Check its parameters, images and schemas."
    headers = {}
    if isinstance(error, ProviderError) and error.retry_after is not None:
        headers["retry-after"] = str(math.ceil(error.retry_after))
    reference = secrets.token_hex(4)
    if isinstance(error, EspyError):
        log.warning("Request %s failed: %s", reference, error)
    else:
        log.error("Request %s failed.", reference, exc_info=error)
    return Refusal(
        status, f"{message} The server's log has more, under {reference}.", code=code, headers=headers
    )
