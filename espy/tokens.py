"""How large a request is, without a tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable

from espy.messages import Message
from espy.request import Request, Schema

# Each size is (bound, estimate). No tokenizer makes more than one token of a byte.
_IMAGE = (50_000, 1_500)  # The dearest listed tiling, and a usual picture.
_MESSAGE = (16, 4)
_REQUEST = (64, 3)  # A chat template may add a system prompt of its own.
_TOOLS = (800, 0)  # Providers add instructions on how to call tools.


def _of_text(text: str, overhead: tuple[int, int]) -> tuple[int, int]:
    size = len(text.encode(errors="replace"))
    # About four ASCII characters make a token, and about one character of any other script.
    return size + overhead[0], (len(text) + 3) // 4 + (size - len(text)) * 3 // 8 + overhead[1]


def _size(item: Message | Schema) -> tuple[int, int]:
    size: tuple[int, int] | None = item._memo.get("tokens")
    if size is None:
        if isinstance(item, Schema):
            bound, estimate = _of_text(item.name + item.description + json.dumps(item.parameters), _MESSAGE)
            bound *= 2  # A provider may lay a schema out at more length.
        else:
            calls = "".join(json.dumps(call.to_dict(), default=str) for call in item.tool_calls)
            bound, estimate = _of_text(f"{item.name or ''}{item.text}{calls}", _MESSAGE)
            images = len(item.images)
            thought = max(len((item.reasoning or "").encode(errors="replace")), _reasoning_tokens(item))
            bound += images * _IMAGE[0] + thought + len(item.tool_call_id or "") + len(item.tool_calls) * 16
            estimate += images * _IMAGE[1]
        size = item._memo["tokens"] = (bound, estimate)
    return size


def _reasoning_tokens(message: Message) -> int:
    """Hidden reasoning that is echoed back counts as input again."""
    return message.usage.output_tokens if message.echo and message.usage else 0


def estimate_tokens(messages: str | Message | Iterable[Message]) -> int:
    """About how many tokens some text or messages take, on any model."""
    if isinstance(messages, str):
        return _of_text(messages, (0, 0))[1]
    return sum(_size(message)[1] for message in ([messages] if isinstance(messages, Message) else messages))


def size_of(request: Request) -> tuple[int, int]:
    """Input tokens that the request cannot exceed, and that it probably has."""
    schemas = (*request.tools, request.output) if request.output else request.tools
    sizes = [_of_text(request.system or "", _REQUEST), *map(_size, request.messages), *map(_size, schemas)]
    bounds, estimates = zip(*sizes, _TOOLS if schemas else (0, 0), strict=True)
    return sum(bounds), sum(estimates)
