"""Making any buffer into a history that a provider accepts. The buffer itself is never changed."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.parts import Image

GO_ON = Message("user", "Continue.")
"""Stands where a wire needs a user's turn and the buffer has none."""

NO_RESULT = "No result was recorded for this call: interrupted, outcome unknown."
NO_OUTPUT = "(no output)"


def legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


def parts(message: Message, *, speaker: bool = False) -> list[str | Image]:
    """The content without its empty text. With `speaker`, a user's alias is written in front."""
    content = message.content
    found = [part for part in ([content] if isinstance(content, str) else content) if part]
    if message.role in ("assistant", "system"):  # No wire takes their pictures.
        return [part if isinstance(part, str) else "[image]" for part in found]
    if speaker and found and message.name and message.role == "user":
        if isinstance(found[0], str):
            return [f"{message.name}: {found[0]}", *found[1:]]
        return [f"{message.name}:", *found]
    return found


def text_of(content: Sequence[str | Image]) -> str:
    return "\n".join(part for part in content if isinstance(part, str))


def pair_calls(
    messages: Sequence[Message], legal_id: re.Pattern[str], *, images_in_results: bool = True
) -> Sequence[Message]:
    """`messages`, with each call followed at once by exactly one result, under a legal and unique id.

    A message that needs no change is returned itself, with the bytes that it has cached. A change
    depends only on earlier messages, so a growing history keeps its prefix and the provider's cache.
    """
    if _is_paired(messages, legal_id, images_in_results):
        return messages
    marks = [i for i, message in enumerate(messages) if message.tool_calls or message.role == "tool"]
    # A result answers the latest unanswered call with its id, however far back that is.
    waiting: dict[str | None, list[tuple[list[Message | None], int]]] = {}
    results: dict[int, list[Message | None]] = {}
    orphans = set()
    for index in marks:
        message = messages[index]
        if message.role == "assistant":
            calls = message.tool_calls
            slots = results[index] = [None] * len(calls)
            for place in range(len(calls) - 1, -1, -1):
                waiting.setdefault(calls[place].id, []).append((slots, place))
        elif message.role == "tool" and (open_calls := waiting.get(message.tool_call_id)):
            slots, place = open_calls.pop()
            slots[place] = message
        else:
            orphans.add(index)

    mended: list[Message] = []
    uses: dict[str, int] = {}
    start = 0
    for index in marks:
        if start < index:
            mended += messages[start:index]
        start = index + 1
        if index in results:
            mended += _step(messages[index], results[index], legal_id, uses, images_in_results)
        elif index in orphans:
            mended.append(_as_text(messages[index]))
    mended += messages[start:]
    return mended


def _is_paired(messages: Sequence[Message], legal_id: re.Pattern[str], images_in_results: bool) -> bool:
    """Whether there is nothing to mend, as is usual. It is one quick pass, since every request makes it."""
    ids: list[str] = []
    due = 0
    for message in messages:
        if due:
            if message.role != "tool" or message.tool_call_id != ids[-due]:
                return False
            if not images_in_results and type(message.content) is not str:
                return False
            due -= 1
        elif message.role == "assistant":
            for call in message.tool_calls:
                ids.append(call.id)
                due += 1
        elif message.role == "tool" or message.tool_calls:
            return False
    return not due and len(set(ids)) == len(ids) and all(map(legal_id.fullmatch, ids))


def _step(
    message: Message,
    results: list[Message | None],
    legal_id: re.Pattern[str],
    uses: dict[str, int],
    images_in_results: bool,
) -> list[Message]:
    step, pictures, renamed = [message], [], False
    for call, result in zip(message.tool_calls, results, strict=True):
        id = call.id
        if id in uses or not legal_id.fullmatch(id):
            id, renamed = _fresh_id(id, uses), True
        uses[id] = 1
        if result is None:
            result = Message("tool", NO_RESULT, tool_call_id=id, is_error=True)
        elif id != call.id:
            result = _renamed(result, (id,))
        if not images_in_results and not isinstance(result.content, str) and result.images:
            result, shown = _without_images(result, call)
            pictures.append(shown)
        step.append(result)
    if renamed:
        step[0] = _renamed(message, tuple(result.tool_call_id or "" for result in step[1:]))
    return step + pictures if pictures else step


def _fresh_id(id: str, uses: dict[str, int]) -> str:
    stem = f"{legal_name(id)[:20]}_{zlib.crc32(id.encode(errors='replace')):08x}"
    while True:
        uses[stem] = number = uses.get(stem, 0) + 1
        if (fresh := f"{stem}_{number}") not in uses:
            return fresh


def _renamed(message: Message, ids: tuple[str, ...]) -> Message:
    cached: tuple[tuple[str, ...], Message] | None = memo_of(message).get("renamed")
    if cached is None or cached[0] != ids:
        if message.role == "tool":
            changed = attrs.evolve(message, tool_call_id=ids[0])
        else:
            calls = [attrs.evolve(call, id=id) for call, id in zip(message.tool_calls, ids, strict=True)]
            changed = attrs.evolve(message, tool_calls=calls)
        cached = memo_of(message)["renamed"] = (ids, changed)
    return cached[1]


def _without_images(result: Message, call: ToolCall) -> tuple[Message, Message]:
    key = f"without images {call.name}"
    if key not in memo_of(result):
        memo_of(result)[key] = (
            attrs.evolve(result, content=result.text or "The result is the image below."),
            Message("user", [f"[Image from the tool {call.name}]", *result.images]),
        )
    pair: tuple[Message, Message] = memo_of(result)[key]
    return pair


def _as_text(message: Message) -> Message:
    """A result that answers no call is still shown, labelled. Calls not by the model are dropped."""
    if "as text" not in memo_of(message):
        if message.role == "tool":
            label = (
                f"[Output of {f'the tool {message.name}' if message.name else 'a tool'}, not from the user]"
            )
            memo_of(message)["as text"] = Message("user", [label, *parts(message)])
        else:
            memo_of(message)["as text"] = attrs.evolve(message, tool_calls=())
    plain: Message = memo_of(message)["as text"]
    return plain
