"""The frozen values that a conversation is made of."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from espy._values.memo import Memoized
from espy._values.parts import Image
from espy._values.usage import Usage

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Content: TypeAlias = str | Image | Iterable[str | Image]
ROLES = ("system", "user", "assistant", "tool")


@attrs.frozen
class ToolCall:
    """A model's request to run a tool.

    Attributes:
        malformed: What the model wrote, if that was not a JSON object; `args` is then empty.
    """

    id: str = attrs.field(validator=attrs.validators.instance_of(str))
    name: str = attrs.field(validator=attrs.validators.instance_of(str))
    args: dict[str, Any] = attrs.field(factory=dict, hash=False, validator=attrs.validators.instance_of(dict))
    malformed: str | None = attrs.field(default=None, kw_only=True, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The call as JSON values; `ToolCall(**data)` is the inverse."""
        data = {"id": self.id, "name": self.name, "args": self.args}
        return data if self.malformed is None else {**data, "malformed": self.malformed}


def _content(content: Content) -> str | tuple[str | Image, ...]:
    if isinstance(content, str):
        return content
    parts = tuple(content) if isinstance(content, list | tuple) else (content,)
    for part in parts:
        if not isinstance(part, str | Image):
            raise TypeError(f"A message holds text and Image parts, not {type(part).__name__}.")
    return parts


def _calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(calls)


@attrs.frozen(repr=False, getstate_setstate=True)
class Message(Memoized):
    """One message. Change it with `attrs.evolve`.

    Attributes:
        role: `"system"`, `"user"`, `"assistant"` or `"tool"`.
        content: Text, or text and `Image` parts.
        name: A speaker's alias; on a tool result, the tool's name.
        tool_calls: The tools that a reply asks for.
        tool_call_id: On a tool result, the call that it answers.
        is_error: On a tool result, whether the call failed, was denied or was interrupted.
        usage: On a reply, what it used.
        finish_reason: On a reply, `"stop"`, `"length"` or `"tool_calls"`.
        reasoning: On a reply, the thinking that the provider showed.
        echo: JSON that a provider wants back, such as signatures. It goes to that provider only.
    """

    role: Role = attrs.field()
    content: str | tuple[str | Image, ...] = attrs.field(default="", converter=_content)
    name: str | None = attrs.field(default=None, kw_only=True)
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=_calls, kw_only=True)
    tool_call_id: str | None = attrs.field(default=None, kw_only=True)
    is_error: bool = attrs.field(default=False, kw_only=True)
    usage: Usage | None = attrs.field(default=None, kw_only=True)
    finish_reason: str | None = attrs.field(default=None, kw_only=True)
    reasoning: str | None = attrs.field(default=None, kw_only=True)
    echo: Mapping[str, Any] | None = attrs.field(default=None, kw_only=True, hash=False)

    @role.validator
    def _check_role(self, _: object, role: str) -> None:
        if role not in ROLES:
            raise ValueError(f"A message's role is one of {', '.join(ROLES)}; not {role!r:.60}.")

    @property
    def text(self) -> str:
        """The text, without images. Several text parts are joined by newlines."""
        content = self.content
        return content if isinstance(content, str) else "\n".join(p for p in content if isinstance(p, str))

    @property
    def images(self) -> tuple[Image, ...]:
        """The pictures in the content."""
        content = self.content
        return () if isinstance(content, str) else tuple(p for p in content if isinstance(p, Image))

    def __repr__(self) -> str:
        shown = ("name", "tool_calls", "tool_call_id", "is_error")
        extras = "".join(f", {name}={getattr(self, name)!r}" for name in shown if getattr(self, name))
        return f"Message({self.role!r}, {self.content!r}{extras})"

    def to_dict(self) -> dict[str, Any]:
        """The whole message as JSON values, leaving out the fields that are not set."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if not isinstance(self.content, str):
            data["content"] = [p if isinstance(p, str) else {"image": p.to_url()} for p in self.content]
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
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Message:
        """The inverse of `to_dict`. It reads no file, whatever `data` says."""
        fields = dict(data)
        parts = fields.get("content")
        if isinstance(parts, list):
            fields["content"] = [p if isinstance(p, str) else Image.from_url(p["image"]) for p in parts]
        fields["tool_calls"] = [ToolCall(**call) for call in fields.get("tool_calls", ())]
        if "usage" in fields:
            fields["usage"] = Usage.from_dict(fields["usage"])
        return cls(**fields)
