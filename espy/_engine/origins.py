"""Which stored conversation a message belongs to, and which messages are versions of one another.

A stored conversation labels its messages in place. So it takes a copy of each that it is given, since that
may be a constant which other conversations share.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message, marks_of, set_mark

new_serial = itertools.count(secrets.randbits(52)).__next__
"""A number that nothing else has, not even a message that another process has pickled."""


def has_origin(message: Message) -> bool:
    """Whether it, or what it was evolved from, has been in a stored conversation."""
    return "origin" in marks_of(message)


def origin_of(message: Message) -> int:
    """A number that a stored conversation's message shares with those that are evolved from it."""
    if not has_origin(message):
        set_origin(message, new_serial())
    origin: int = marks_of(message)["origin"]
    return origin


def set_origin(message: Message, origin: int) -> None:
    set_mark(message, "origin", origin)


def copy_of(message: Message) -> Message:
    """An equal message, which keeps what has been worked out from this one."""
    copy = attrs.evolve(message)
    memo_of(copy).update(memo_of(message))
    return copy


def owner_for(messages: Iterable[Message]) -> int:
    """The number of a conversation that is being opened. It keeps the one that its earlier forks have."""
    owners = (memo_of(each)["owner"] for each in messages if "owner" in memo_of(each))
    return next(owners, new_serial())


def claim(message: Message, owner: int) -> Message:
    """Make a message that no other conversation has the owner's, and return it."""
    memo = memo_of(message)
    if memo.get("owner") != owner:
        memo["owner"] = owner
        origin_of(message)
    return message


def owned_by(owner: int, message: Message) -> Message:
    """The message, if it is the owner's already, or else a copy that is."""
    return message if memo_of(message).get("owner") == owner else claim(copy_of(message), owner)
