"""The list of listeners that an agent has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import attrs


class Lifetime(Protocol):
    """Something that ends, such as an action."""

    ended: bool


@attrs.define(eq=False)
class Registration:
    """One listener under one key. An agent and its forks share the same registration.

    Attributes:
        key: A trigger, an event class, or `None` for every outermost action.
        around: Whether it is called in place of the action, and not before it.
        follow, passive: As on `AgentListener`.
        owner: If this is set, the listener lasts only until its owner ends.
    """

    key: str | int | type | None
    fn: Callable[..., Any]
    around: bool = False
    follow: bool = False
    passive: bool = False
    owner: Lifetime | None = None

    @property
    def expired(self) -> bool:
        return self.owner is not None and self.owner.ended


class Registry:
    """An agent's listeners, in the order in which they were added.

    The tuple is replaced and never changed, so a fork can start with the same one.
    """

    __slots__ = ("entries",)

    def __init__(self, entries: tuple[Registration, ...] = ()) -> None:
        self.entries = entries

    def add(self, registration: Registration) -> None:
        current = [entry for entry in self.entries if not entry.expired]
        self.entries = (*current, registration)

    def remove(self, registration: Registration) -> None:
        self.entries = tuple(entry for entry in self.entries if entry is not registration)
