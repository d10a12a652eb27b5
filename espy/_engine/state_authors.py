"""Which tool call has changed which key of a state, while the calls of a step run at once.

A change in place cannot be seen as it happens. So it is put down to the call that fetched the key last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from espy._concurrency import LOCK
from espy._engine.run import Run, current

Calls = frozenset[Run]  # A tool call, with the calls that it is inside.


class Authors:
    """The running tool calls of one conversation, and their changes.

    Args:
        look: Gives a text that differs whenever a key's value does.
    """

    def __init__(self, look: Callable[[str], str]) -> None:
        self.calls: list[Run] = []
        self._look = look
        self._seen: dict[str, str] = {}
        self._users: dict[str, list[Calls]] = {}  # For each key, the latest comes last.
        self._authors: dict[str, list[Calls]] = {}

    def note_use(self, keys: Iterable[str]) -> None:
        """The running code is about to read or set these keys."""
        here = self._here()
        with LOCK:
            for key in keys if here else ():
                users = self._users.setdefault(key, [])
                if users[-1:] != [here]:
                    self._settle(key)
                    users.append(here)

    def note_end(self, call: Run) -> None:
        with LOCK:
            for key, users in self._users.items():
                if users and call in users[-1]:
                    self._settle(key)
                users[:] = filter(None, (each - {call} for each in users))

    def own(self, keys: Iterable[str], *, latest: bool = False) -> list[str]:
        """These changed keys, without those that only the calls beside the running code have changed.

        With `latest`, only each key's latest change counts.
        """
        here = self._here()
        own = []
        with LOCK:
            for key in keys:
                self._settle(key)
                authors = self._authors.get(key, [])
                if not authors or any(here & each for each in (authors[-1:] if latest else authors)):
                    own.append(key)
        return own

    def _settle(self, key: str) -> None:
        now = self._look(key)
        if self._seen.get(key, now) != now and self._users.get(key):
            self._authors.setdefault(key, []).append(self._users[key][-1])
        self._seen[key] = now

    def _here(self) -> Calls:
        run = current()
        return frozenset(each for each in run.lineage() if each in self.calls) if run else frozenset()
