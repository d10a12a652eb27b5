"""Every error that espy raises, apart from `TypeError` and `ValueError` for a wrong call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from espy._values.messages import Message, ToolCall
    from espy._values.usage import Allowance, Usage

BudgetLimit: TypeAlias = Literal["requests", "tokens", "usd"]
ADJUSTED = "request_adjusted"  # The code of an error whose `hints` say how to send the request another way.


class EspyError(Exception):
    """The base of espy's errors."""


class ProviderError(EspyError):
    """A model call failed.

    Attributes:
        model: The name of the model that failed, such as `openai:gpt-6-luna`, or `None` if it is not known.
        status: The HTTP status, if a server refused the request.
        request_id: The provider's id for the request.
        code: The provider's name for the error, such as `insufficient_quota`.
        retryable: Whether the same request may succeed later.
        retry_after: The seconds that the server asked us to wait.
        usage: What the failed call cost. `None` if it may have run and no count came.
        hints: If the request can be sent another way, the `Request.hints` that have the model do so.
    """

    def __init__(
        self,
        message: str = "",
        *,
        model: str | None = None,
        status: int | None = None,
        request_id: str | None = None,
        code: str | None = None,
        retryable: bool | None = None,
        retry_after: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        if retryable is None:
            retryable = isinstance(self, RateLimitError) or status in (408, 409, 429) or (status or 0) >= 500
        self.model = model
        self.status = status
        self.request_id = request_id
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after
        self.hints: dict[str, Any] = {}
        self.usage = usage


class AuthError(ProviderError):
    """The key is missing or wrong, or may not do this."""


class RateLimitError(ProviderError):
    """The provider asks for fewer requests. An exhausted quota is a plain `ProviderError`."""


class ContextOverflowError(ProviderError):
    """The request is longer than the model's context."""


class IncompleteReplyError(ProviderError):
    """A reply broke off, or was cut off. Only plain text that your own `max_tokens` cut is returned instead.

    Attributes:
        reply: As much of it as came, if any did. No `ModelEnd` listener has changed it.
    """

    reply: Message | None = None

    @property
    def text(self) -> str:
        """The text that came."""
        return self.reply.text if self.reply else ""


class RefusalError(ProviderError):
    """The model or its content filter declined to answer."""


class InvalidOutputError(EspyError):
    """The model's reply is not the value that was asked for, even after being told why.

    Attributes:
        text: The last reply.
        reason: What is wrong with it.
    """

    def __init__(self, *args: object, text: str | None = None, reason: str | None = None) -> None:
        super().__init__(*args)
        self.text = text
        self.reason = reason


class ToolError(EspyError):
    """Raise this in a tool to give the model exactly this text as an error result."""


class BudgetError(EspyError):
    """A `Budget` has too little left for this call.

    Attributes:
        budget: The `Budget` that ran out. A call may be under several, so compare it with `is`.
        limit: Which of its limits was reached, where that is known.
    """

    def __init__(
        self, *args: object, budget: Allowance | None = None, limit: BudgetLimit | None = None
    ) -> None:
        super().__init__(*args)
        self.budget = budget
        self.limit = limit


class StepLimitError(EspyError):
    """A tool loop reached `max_steps` without a final answer.

    Attributes:
        max_steps: The limit that it reached.
    """

    def __init__(self, *args: object, max_steps: int | None = None) -> None:
        super().__init__(*args)
        self.max_steps = max_steps


class ActionTimeoutError(EspyError, TimeoutError):
    """An action outlasted its `timeout`.

    Attributes:
        timeout: The seconds that it was given.
    """

    def __init__(self, *args: object, timeout: float | None = None) -> None:
        super().__init__(*args)
        self.timeout = timeout


class ActionCancelledError(EspyError):
    """An action's `Signal` was cancelled, or its stream was closed early."""


class DeadlockError(EspyError):
    """An action would wait for a turn that cannot come until it has itself ended."""


class StorageError(EspyError, ValueError):
    """A stored file is damaged, in use, of another kind or of a newer version. It is left unchanged.

    Attributes:
        path: The file, or `None` if the data did not come from one.
    """

    def __init__(self, *args: object, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(*args)
        self.path: str | None = None if path is None else os.fspath(path)


class ReplayError(EspyError):
    """A run cannot follow its journal. A call has no record under `live=False`, or a tool might run twice.

    Attributes:
        tool: The name of the tool that was not run, if a tool is the cause.
    """

    def __init__(self, *args: object, tool: str | None = None) -> None:
        super().__init__(*args)
        self.tool = tool


class MissingExtraError(EspyError, ImportError):
    """A feature needs an extra that is not installed.

    Attributes:
        extra: The name of the extra, such as `"local"`.
    """

    extra: str | None = None


class Paused(EspyError):
    """Tool calls await approval.

    Attributes:
        agent: The agent on which to call `approve` or `deny`.
        calls: The calls that wait.
    """

    def __init__(self, agent: Any, calls: Sequence[ToolCall]) -> None:
        names = ", ".join(f"{call.name} ({call.id})" for call in calls)
        super().__init__(
            f"Waiting for approval of {names}. Call agent.approve(call_id) or agent.deny(call_id, reason), "
            "then agent.resume() or agent.do_action(react)."
        )
        self.agent = agent
        self.calls = list(calls)


class UnknownTriggerWarning(UserWarning):
    """A trigger matched no listener.

    Attributes:
        trigger: That trigger.
    """

    def __init__(self, *args: object, trigger: str | int | None = None) -> None:
        super().__init__(*args)
        self.trigger = trigger


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import inside the block into a `MissingExtraError` that gives the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = MissingExtraError(
            f"{feature} needs the '{extra}' extra ({error.name} is missing). In espy's folder, run: "
            f'pip install ".[{extra}]" (or add --extra {extra} to uv run).'
        )
        missing.extra = extra
        raise missing from error


def mark_unsent(error: BaseException) -> None:
    """Note that `error`, which may be a cancellation, ended a model call before its request was sent."""
    vars(error)["espy_unsent"] = True


def take_unsent_mark(error: BaseException) -> bool:
    """Whether `error` has that note. It is removed, because it says nothing of the calls further out."""
    return bool(vars(error).pop("espy_unsent", False))


def ungroup(error: BaseException) -> BaseException:
    """The one error to raise in place of an `ExceptionGroup`; its other errors become notes on that one."""
    if not isinstance(error, ExceptionGroup):
        return error
    errors = [ungroup(member) for member in error.exceptions]
    first = next((each for each in errors if isinstance(each, Paused)), errors[0])
    for other in dict.fromkeys(repr(each) for each in errors if repr(each) != repr(first)):
        first.add_note(f"Also raised: {other}")
    return first
