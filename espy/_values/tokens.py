"""How large a request is, without a tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.pages import count_pages
from espy._values.parts import PDF, File
from espy._values.request import Request, Schema


class Size(NamedTuple):
    """A number of tokens.

    Attributes:
        bound: The most that it can be. No tokenizer makes more than one token of a byte.
        estimate: What it probably is.
    """

    bound: int
    estimate: int


NO_TOKENS = Size(0, 0)
_IMAGE = Size(50_000, 1_500)  # The dearest tiling that any provider lists, and a usual picture.
_PAGE = Size(_IMAGE.bound + 10_000, 2_000)  # A model gets both the picture and the text of a PDF's page.
_UNSEEN = Size(1_100_000, 20_000)  # A file that can't be measured may fill the largest context window.
_MESSAGE = Size(16, 4)
_REQUEST = Size(64, 3)  # A chat template may add a system prompt of its own.
_TOOLS = Size(800, 0)  # Providers add instructions on how to call tools.
_CALL_BOUND = 16
_as_json = json.JSONEncoder(default=str).encode


def estimate_tokens(messages: str | Message | Iterable[Message]) -> int:
    """About how many tokens some text or messages take, on any model."""
    if isinstance(messages, str):
        return _of_text(messages, NO_TOKENS).estimate
    if isinstance(messages, Message):
        return _size(messages).estimate
    return sum(_size(message).estimate for message in messages)


def size_of(request: Request) -> Size:
    """The size of a request's input."""
    schemas = (*request.tools, request.output) if request.output else request.tools
    items: tuple[Message | Schema, ...] = (*request.messages, *schemas)
    sizes = [memo_of(each).get("size") or _size(each) for each in items]
    sizes.append(_of_text(request.system or "", _REQUEST))
    if schemas:
        sizes.append(_TOOLS)
    bounds, estimates = zip(*sizes, strict=True)
    return Size(sum(bounds), sum(estimates))


def _size(item: Message | Schema) -> Size:
    memo = memo_of(item)
    size: Size | None = memo.get("size")
    if size is None:
        size = _of_schema(item) if isinstance(item, Schema) else _of_message(item)
        memo["size"] = size
    return size


def _of_text(text: str, overhead: Size) -> Size:
    length = len(text.encode(errors="replace"))
    # About four ASCII characters make a token, and about one character of any other script.
    estimate = (len(text) + 3) // 4 + (length - len(text)) * 3 // 8
    return Size(length + overhead.bound, estimate + overhead.estimate)


def _of_schema(schema: Schema) -> Size:
    size = _of_text(schema.name + schema.description + json.dumps(schema.parameters), _MESSAGE)
    return Size(2 * size.bound, size.estimate)  # A provider may lay a schema out at more length.


def _of_message(message: Message) -> Size:
    calls = "".join([_as_json(call.to_dict()) for call in message.tool_calls])
    bound, estimate = _of_text(f"{message.name or ''}{message.text}{calls}", _MESSAGE)
    bound += len(message.tool_call_id or "") + len(message.tool_calls) * _CALL_BOUND
    bound += _reasoning_bound(message)
    if not isinstance(message.content, str):
        for size in [_IMAGE] * len(message.images) + list(map(_of_file, message.files)):
            bound += size.bound
            estimate += size.estimate
    return Size(bound, estimate)


def _of_file(file: File) -> Size:
    text = file.text
    if text is not None:
        size = _of_text(file.name + text, _MESSAGE)
        return Size(2 * size.bound, size.estimate)  # A provider may number the sentences, to cite them.
    pages = count_pages(file.data) if file.data and file.media_type == PDF else 0
    if not pages:
        return _UNSEEN
    return Size(max(min(pages * _PAGE.bound, _UNSEEN.bound), pages * _PAGE.estimate), pages * _PAGE.estimate)


def _reasoning_bound(message: Message) -> int:
    """Reasoning that is sent back to the provider counts as input again, even if it was never shown."""
    shown = len((message.reasoning or "").encode(errors="replace"))
    hidden = message.usage.output_tokens if message.echo and message.usage else 0
    return max(shown, hidden)
