"""The frozen values that a conversation is made of."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import attrs

from espy._values.memo import Memoized
from espy._values.parts import File, Image, Part, part_from_json, part_to_json
from espy._values.usage import Usage

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Content: TypeAlias = Part | Iterable[Part]
ROLES = ("system", "user", "assistant", "tool")
_is_text_or_none = attrs.validators.instance_of((str, type(None)))


@attrs.frozen
class ToolCall:
    """A model's request to run a tool.

    Attributes:
        malformed: What the model wrote, if that was not a JSON object; `args` is then empty.
        offered: The names of the tools that the model could choose from. The agent sets this on a reply's
            calls, and `run_tools` runs no other tool for them. It is not saved.
    """

    id: str = attrs.field(validator=attrs.validators.instance_of(str))
    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    args: dict[str, Any] = attrs.field(factory=dict, hash=False, validator=attrs.validators.instance_of(dict))
    malformed: str | None = attrs.field(default=None, kw_only=True, repr=False)
    offered: tuple[str, ...] | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    def to_dict(self) -> dict[str, Any]:
        """The call as JSON values; `ToolCall(**data)` is the inverse."""
        data = {"id": self.id, "name": self.name, "args": self.args}
        return data if self.malformed is None else {**data, "malformed": self.malformed}


@attrs.frozen
class Citation:
    """A source that a reply rests on.

    Attributes:
        source: A web page's URL, or a file's name.
        title: The source's title.
        text: The source's own words, where the provider quotes them. Otherwise it is the part of the reply
            that the source supports.
        page: The page of a PDF, counted from 1.
    """

    source: str = attrs.field(validator=attrs.validators.instance_of(str))
    title: str | None = attrs.field(default=None, validator=_is_text_or_none)
    text: str | None = attrs.field(default=None, validator=_is_text_or_none)
    page: int | None = attrs.field(default=None, validator=attrs.validators.instance_of((int, type(None))))


def _content(content: Content) -> str | tuple[Part, ...]:
    if isinstance(content, str):
        return content
    parts = tuple(content) if isinstance(content, list | tuple) else (content,)
    for part in parts:
        if not isinstance(part, Part):
            raise TypeError(f"A message holds text, Image and File parts, not {type(part).__name__}.")
    return parts


def _calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(calls)


def _citations(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    return tuple(citations)


def _logprobs(pairs: Iterable[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    return tuple((str(token), float(logprob)) for token, logprob in pairs) if pairs else ()


@attrs.frozen(repr=False)
class Message(Memoized):
    """One message. Change it with `attrs.evolve`.

    Attributes:
        role: `"system"`, `"user"`, `"assistant"` or `"tool"`.
        content: Text, or text, `Image` and `File` parts.
        name: A speaker's alias; on a tool result, the tool's name.
        tool_calls: The tools that a reply asks for.
        tool_call_id: On a tool result, the call that it answers.
        is_error: On a tool result, whether the call failed, was denied or was interrupted.
        usage: On a reply, what it used.
        finish_reason: On a reply, `"stop"`, `"length"` or `"tool_calls"`.
        reasoning: On a reply, the thinking that the provider showed.
        echo: JSON that a provider wants back, such as signatures. It goes to that provider only.
        citations: On a reply, the sources that it cites.
        logprobs: On a reply to a call with `logprobs=True`, a `(token, logprob)` pair for each token.
    """

    role: Role = attrs.field()
    content: str | tuple[Part, ...] = attrs.field(default="", converter=_content)
    name: str | None = attrs.field(default=None, kw_only=True)
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls, kw_only=True)
    tool_call_id: str | None = attrs.field(default=None, kw_only=True)
    is_error: bool = attrs.field(default=False, kw_only=True)
    usage: Usage | None = attrs.field(default=None, kw_only=True)
    finish_reason: str | None = attrs.field(default=None, kw_only=True)
    reasoning: str | None = attrs.field(default=None, kw_only=True)
    echo: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False)
    citations: tuple[Citation, ...] = attrs.field(default=(), converter=_citations, kw_only=True)
    logprobs: tuple[tuple[str, float], ...] = attrs.field(default=(), converter=_logprobs, kw_only=True)
    # `attrs.evolve` passes this on, so the engine still knows a message that a listener has changed.
    _marks: Mapping[str, Any] = attrs.field(default={}, alias="_marks", kw_only=True, eq=False, repr=False)

    @role.validator
    def _check_role(self, _: object, role: str) -> None:
        if role not in ROLES:
            raise ValueError(f"A message's role is one of {', '.join(ROLES)}; not {role!r:.60}.")

    @property
    def text(self) -> str:
        """The text, without images and files. Several text parts are joined by newlines."""
        content = self.content
        return content if isinstance(content, str) else "\n".join(p for p in content if isinstance(p, str))

    @property
    def images(self) -> tuple[Image, ...]:
        """The pictures in the content."""
        content = self.content
        return () if isinstance(content, str) else tuple(p for p in content if isinstance(p, Image))

    @property
    def files(self) -> tuple[File, ...]:
        """The files in the content."""
        content = self.content
        return () if isinstance(content, str) else tuple(p for p in content if isinstance(p, File))

    def __repr__(self) -> str:
        shown = ("name", "tool_calls", "tool_call_id", "is_error")
        extras = "".join(f", {name}={getattr(self, name)!r}" for name in shown if getattr(self, name))
        return f"Message({self.role!r}, {self.content!r}{extras})"

    def to_dict(self) -> dict[str, Any]:
        """The whole message as JSON values, leaving out the fields that are not set."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if not isinstance(self.content, str):
            data["content"] = list(map(part_to_json, self.content))
        for name in ("name", "tool_call_id", "finish_reason", "reasoning", "echo"):
            value = getattr(self, name)
            if value is not None:
                data[name] = value
        if self.is_error:
            data["is_error"] = True
        if self.tool_calls:
            data["tool_calls"] = [call.to_dict() for call in self.tool_calls]
        if self.usage is not None:
            data["usage"] = self.usage.to_dict()
        if self.citations:
            data["citations"] = list(map(attrs.asdict, self.citations))
        if self.logprobs:
            data["logprobs"] = list(map(list, self.logprobs))
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Message:
        """The inverse of `to_dict`. It reads no file, whatever `data` says."""
        fields = dict(data)
        parts = fields.get("content")
        if isinstance(parts, list):
            fields["content"] = list(map(part_from_json, parts))
        fields["tool_calls"] = [ToolCall(**call) for call in fields.get("tool_calls", ())]
        fields["citations"] = [Citation(**citation) for citation in fields.get("citations", ())]
        if "usage" in fields:
            fields["usage"] = Usage.from_dict(fields["usage"])
        return cls(**fields)


marks_of: Callable[[Message], Mapping[str, Any]] = attrgetter("_marks")
"""What the engine has noted of a message's part in its conversation."""


def set_mark(message: Message, name: str, value: Any) -> None:
    object.__setattr__(message, "_marks", {**message._marks, name: value})
