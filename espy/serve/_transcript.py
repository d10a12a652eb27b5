"""A conversation as its user may see it, in AG-UI's messages.

A prompt keeps the id that its client gave it, and a reply the id that it was streamed under. Any other
message is named by its distance from the last that has an id.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from espy import Message, ToolCall, Usage
from espy._engine.buffer import is_context
from espy._engine.labels import is_aside, labels_of
from espy._engine.own_words import attachments_of, is_the_users, words_of
from espy._engine.tool_results import AWAITING, INTERRUPTED, NOT_STARTED
from espy.memory._history import is_summary
from espy.serve._json import Json

CRASHED = "The tool failed."


def ids_of(messages: Sequence[Message]) -> list[str]:
    ids = []
    last_id = "start"
    distance = 0
    taken = {None}  # A program may have pushed a message twice.
    for message in messages:
        own = labels_of(message).get("id")
        if own not in taken:
            taken.add(own)
            last_id = str(own)
            distance = 0
            ids.append(last_id)
        else:
            ids.append(f"{last_id}.{distance}")
        distance += 1
    return ids


def reasoning_id(reply_id: str) -> str:
    return f"{reply_id}.reasoning"


def transcript(messages: Sequence[Message], *, guarded: bool) -> list[Json]:
    """The messages to show. The last of each turn has that turn's `usage` and `flows` as metadata.

    Args:
        guarded: Whether a guardrail checks the agent's answers. What it has not checked is then left out.
    """
    shown: list[Json] = []
    spent = Usage()  # By the replies of a turn that was not run by the server, and so has no label.

    def end_turn(facts: Json) -> None:
        nonlocal spent
        spent = Usage()
        if shown and facts:
            shown[-1].setdefault("metadata", {}).update(facts)

    for place, id in enumerate(ids_of(messages)):
        message = messages[place]
        labels = labels_of(message)
        if "hidden" in labels:
            continue
        if message.role == "user" and not (is_context(message) or is_aside(message)):
            end_turn({"usage": spent.to_dict()} if spent.requests else {})
        shown += parts_of(messages, place, id, guarded=guarded)
        if "usage" in labels:
            # Whatever checks or replaces the answer may not have seen the samples that it was chosen from.
            flows = [] if guarded or _is_replaced(message) else labels.get("flows")
            end_turn({"usage": labels["usage"], **({"flows": flows} if flows else {})})
        elif message.usage is not None:
            spent += message.usage
    end_turn({"usage": spent.to_dict()} if spent.requests else {})
    return shown


def parts_of(messages: Sequence[Message], place: int, id: str, *, guarded: bool) -> Iterator[Json]:
    """What to show for one message of a conversation."""
    message = messages[place]
    answer = labels_of(message).get("answer")
    if message.role == "assistant" and not message.tool_calls and answer is not None:
        sources = {} if _is_replaced(message) else _sources(message)
        if answer:
            yield {"id": id, "role": "assistant", "content": answer, **sources}
        return
    if message.role == "assistant":
        yield from _reply(messages, place, id, guarded)
    elif message.role == "tool" and not _is_left_out(message):
        yield _result(message, id)
    elif is_summary(message):  # It may quote the system prompt, or a reply as it was before a guardrail.
        yield {"id": id, "role": "system", "content": "Earlier messages were replaced by a summary."}
    elif is_the_users(message):
        yield prompt(message, id)
    if answer:
        yield {"id": f"{id}.answer", "role": "assistant", "content": answer}


def without_stand_ins(shown: list[Json]) -> list[Json]:
    """The messages of a running thread, without the results that are stored only in case of a crash."""
    last_step = len(shown)
    while last_step and shown[last_step - 1]["role"] == "tool":
        last_step -= 1
    results = [each for each in shown[last_step:] if each.get("error") not in (INTERRUPTED, NOT_STARTED)]
    return shown[:last_step] + results


def prompt(message: Message, id: str) -> Json:
    shown: Json = {"id": id, "role": "user", "content": words_of(message)}
    attachments = attachments_of(message)
    if attachments:
        shown["metadata"] = {"attachments": attachments}
    return shown


def _reply(messages: Sequence[Message], place: int, id: str, guarded: bool) -> Iterator[Json]:
    reply = messages[place]
    if reply.reasoning and not (guarded or is_aside(reply)):
        yield {"id": reasoning_id(id), "role": "reasoning", "content": reply.reasoning}
    shown: Json = {"id": id, "role": "assistant"}
    is_unchecked = guarded and (reply.tool_calls or "draft" in labels_of(reply))
    if reply.text and not (is_unchecked or is_aside(reply)):
        shown |= {"content": reply.text, **_sources(reply)}
    results = messages[place + 1 : place + 1 + len(reply.tool_calls)]
    left_out = {result.tool_call_id for result in results if _is_left_out(result)}
    calls = [_call(call) for call in reply.tool_calls if call.id not in left_out]
    if calls:
        shown["toolCalls"] = calls
    if "content" in shown or calls:
        yield shown


def _is_replaced(message: Message) -> bool:
    return bool(labels_of(message).get("answer", message.text) != message.text)


def _sources(reply: Message) -> Json:
    """The field that lists what a reply cites, if it cites anything."""
    sources = dict.fromkeys((each.source, each.title, each.page) for each in reply.citations)
    listed = [{"source": source, "title": title, "page": page} for source, title, page in sources]
    return {"metadata": {"sources": listed}} if listed else {}


def _call(call: ToolCall) -> Json:
    arguments = call.malformed or json.dumps(call.args, ensure_ascii=False, default=str)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _result(result: Message, id: str) -> Json:
    text = CRASHED if labels_of(result).get("crashed") else result.text  # An exception's text may hold a key.
    shown = {"id": id, "role": "tool", "toolCallId": result.tool_call_id or "", "content": text}
    return {**shown, "error": text} if result.is_error else shown


def _is_left_out(result: Message) -> bool:
    """A call that the conversation went on without is shown later, where it is decided."""
    return is_aside(result) or (result.is_error and result.content == AWAITING)
