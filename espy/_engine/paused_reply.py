"""Has a model go on with a reply that its server paused, as Anthropic's does during a long search."""

from __future__ import annotations

import attrs

from espy._values.messages import Message
from espy._values.request import PAUSED_REPLY, Request
from espy.errors import IncompleteReplyError

MOST_PAUSES = 10


def going_on(request: Request, paused: Message, pauses: int) -> Request:
    """The request for the rest of a reply that has now paused `pauses` times."""
    if pauses >= MOST_PAUSES:
        text = f"The server paused the reply {pauses} times. Ask for less, or limit its tools' max_uses."
        raise IncompleteReplyError(text, code="pause_turn", usage=paused.usage)
    return attrs.evolve(request, hints={**request.hints, PAUSED_REPLY: paused})


def with_earlier_usage(reply: Message, request: Request) -> Message:
    """`reply`, with the usage of the paused part that it goes on from, if there is one."""
    paused: Message | None = request.hints.get(PAUSED_REPLY)
    if paused is None or paused.usage is None or reply.usage is None:
        return reply
    return attrs.evolve(reply, usage=paused.usage + reply.usage)
