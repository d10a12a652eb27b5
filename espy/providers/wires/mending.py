"""Turns any list of messages into one that a provider accepts. The agent's buffer is never changed."""

from __future__ import annotations

import html
import re
import zlib
from collections.abc import Sequence

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.parts import File, Image, Part

GO_ON = Message("user", "Continue.")
"""The message that is sent where a wire needs a user's turn and the buffer has none."""

NO_RESULT = "No result was recorded for this call: interrupted, outcome unknown."
NO_OUTPUT = "(no output)"
_ILLEGAL_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


def legal_name(name: str) -> str:
    """`name` with only the characters and the length that every API allows."""
    return _ILLEGAL_IN_NAME.sub("_", name)[:64] or "_"


def parts(message: Message, *, speaker: bool = False, text_files: bool = False) -> list[Part]:
    """The message's parts, without empty text.

    With `speaker`, a user's name is written before them. A text file becomes words, unless `text_files`
    says that the wire has a place for one.
    """
    content = message.content
    found = [part for part in ([content] if isinstance(content, str) else content) if part]
    if message.role in ("assistant", "system"):  # No API accepts images or files from these roles.
        return list(map(in_words, found))
    if not text_files:
        found = [part if _is_binary(part) else in_words(part) for part in found]
    if speaker and found and message.name and message.role == "user":
        if isinstance(found[0], str):
            return [f"{message.name}: {found[0]}", *found[1:]]
        return [f"{message.name}:", *found]
    return found


def _is_binary(part: Part) -> bool:
    return not (isinstance(part, str) or (isinstance(part, File) and part.is_text))


def in_words(part: Part) -> str:
    """A part as text: all of a text file, and a mention of any other file or of an image."""
    if isinstance(part, str):
        return part
    if isinstance(part, Image):
        return "[image]"
    if part.text is None:
        return f"[file: {part.name}]"
    # Neither the name nor the text can end the tag early, and so pass for the user's own words.
    text = part.text.replace("</file>", "<\\/file>")
    return f'<file name="{html.escape(part.name)}">\n{text}\n</file>'


def text_of(content: Sequence[Part]) -> str:
    return "\n".join(part for part in content if isinstance(part, str))


def pair_calls(
    messages: Sequence[Message], legal_id: re.Pattern[str], *, images_in_results: bool = True
) -> Sequence[Message]:
    """`messages`, with each call followed at once by exactly one result, under a legal and unique id.

    A message that needs no change is returned as it is, and so keeps its cached bytes. Each change depends
    only on earlier messages. So a growing history keeps the same start, which the provider can cache.
    """
    if _is_paired(messages, legal_id, images_in_results):
        return messages
    places = [i for i, message in enumerate(messages) if message.tool_calls or message.role == "tool"]
    matches = _match_results(messages, places)
    mended: list[Message] = []
    uses: dict[str, int] = {}
    start = 0
    for index in places:
        mended += messages[start:index]
        start = index + 1
        if index in matches.results:
            mended += _step(messages[index], matches.results[index], legal_id, uses, images_in_results)
        elif index in matches.orphans:
            mended.append(_as_text(messages[index]))
    mended += messages[start:]
    return mended


@attrs.frozen
class _Matches:
    """Which result answers which call.

    Attributes:
        results: By the index of an assistant's message, the result of each of its calls, or `None`.
        orphans: The indexes of results that answer no call, and of calls that the assistant did not make.
    """

    results: dict[int, list[Message | None]] = attrs.field(factory=dict)
    orphans: set[int] = attrs.field(factory=set)


def _match_results(messages: Sequence[Message], places: list[int]) -> _Matches:
    """Give each result to the latest unanswered call with its id, however far back that call is."""
    matches = _Matches()
    # For each id, its unanswered calls: the index of the message, and the call's position in it.
    unanswered: dict[str | None, list[tuple[int, int]]] = {}
    for index in places:
        message = messages[index]
        if message.role == "assistant":
            calls = message.tool_calls
            matches.results[index] = [None] * len(calls)
            # In reverse, so that calls of one message that share an id are answered in order.
            for position in reversed(range(len(calls))):
                unanswered.setdefault(calls[position].id, []).append((index, position))
        elif message.role == "tool" and unanswered.get(message.tool_call_id):
            caller, position = unanswered[message.tool_call_id].pop()
            matches.results[caller][position] = message
        else:
            matches.orphans.add(index)
    return matches


def _is_paired(messages: Sequence[Message], legal_id: re.Pattern[str], images_in_results: bool) -> bool:
    """Whether there is nothing to mend, which is the usual case. Every request runs this, so it is quick."""
    ids: list[str] = []
    due = 0  # How many results must come next.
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
    """An assistant's message, one result for each of its calls, and any images moved out of the results.

    `uses` holds the ids that the request has used so far, and gains this message's.
    """
    step = [message]
    pictures = []
    renamed = False
    for call, result in zip(message.tool_calls, results, strict=True):
        id = call.id
        if id in uses or not legal_id.fullmatch(id):
            id = _fresh_id(id, legal_id, uses)
            renamed = True
        uses[id] = 1
        if result is None:
            result = Message("tool", NO_RESULT, tool_call_id=id, is_error=True)
        elif id != call.id:
            result = _renamed(result, (id,))
        if (
            not images_in_results
            and not isinstance(result.content, str)
            and any(map(_is_binary, result.content))
        ):
            result, shown = _without_images(result, call)
            pictures.append(shown)
        step.append(result)
    if renamed:
        step[0] = _renamed(message, tuple(result.tool_call_id or "" for result in step[1:]))
    return step + pictures


def _fresh_id(id: str, legal_id: re.Pattern[str], uses: dict[str, int]) -> str:
    """A legal id that is not in `uses`. The same history always gives the same one."""
    stem = f"{legal_name(id)[:20]}_{zlib.crc32(id.encode(errors='replace')):08x}"
    while True:
        uses[stem] = uses.get(stem, 0) + 1
        fresh = f"{stem}_{uses[stem]}"
        if not legal_id.fullmatch(fresh):  # Mistral takes exactly nine letters or digits.
            fresh = f"{zlib.crc32(fresh.encode()):09x}"
        if fresh not in uses:
            return fresh


def _renamed(message: Message, ids: tuple[str, ...]) -> Message:
    """`message` with these call ids. The copy is cached, so that it is encoded only once."""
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
    """The result with only its text, and a user message with its images and PDFs."""
    key = f"without images {call.name}"
    if key not in memo_of(result):
        content = parts(result)
        kind = "Image" if result.images else "File"
        memo_of(result)[key] = (
            attrs.evolve(result, content=text_of(content) or f"The result is the {kind.lower()} below."),
            Message("user", [f"[{kind} from the tool {call.name}]", *filter(_is_binary, content)]),
        )
    pair: tuple[Message, Message] = memo_of(result)[key]
    return pair


def _as_text(message: Message) -> Message:
    """A result that answers no call, as labelled user text. Any other message just loses its calls."""
    if "as text" not in memo_of(message):
        if message.role == "tool":
            source = f"the tool {message.name}" if message.name else "a tool"
            label = f"[Output of {source}, not from the user]"
            memo_of(message)["as text"] = Message("user", [label, *parts(message)])
        else:
            memo_of(message)["as text"] = attrs.evolve(message, tool_calls=())
    plain: Message = memo_of(message)["as text"]
    return plain
