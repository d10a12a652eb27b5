"""Makes a conversation alternate between the user and the assistant, as many chat templates demand."""

from __future__ import annotations

from collections.abc import Sequence

from espy._values.messages import Message
from espy.providers.wires.mending import GO_ON, parts

_NO_REPLY = Message("assistant", "(no reply)")


def alternate(messages: Sequence[Message]) -> list[Message]:
    """`messages`, whose calls must be paired with their results, as turns that begin with the user's.

    System messages become the user's. Those that follow each other are joined, and any other missing
    turn is filled in.
    """
    turns: list[Message] = []
    for message in messages:
        last = turns[-1].role if turns else None
        if message.role == "tool":
            turns.append(message)
        elif not (message.tool_calls or parts(message)):
            continue
        elif message.role == "assistant":
            turns += [message] if last in ("user", "tool") else [GO_ON, message]
        elif last == "user":
            turns[-1] = _as_users(turns[-1], message)
        else:
            turn = message if message.role == "user" else _as_users(message)
            turns += [_NO_REPLY, turn] if last == "tool" else [turn]
    if turns and turns[-1].role == "assistant":
        turns.append(GO_ON)
    return turns


def _as_users(*messages: Message) -> Message:
    """One message of the user's, with a blank line between the texts of these."""
    content = parts(messages[0], speaker=True)
    for message in messages[1:]:
        first, *rest = parts(message, speaker=True)
        if isinstance(content[-1], str) and isinstance(first, str):
            first = f"{content.pop()}\n\n{first}"
        content += [first, *rest]
    return Message("user", content)
