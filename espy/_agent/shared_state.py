"""How a sub-agent works on its caller's state."""

from __future__ import annotations

from typing import Any

from espy._engine import handoff
from espy._engine.approval import Snapshot
from espy._engine.conversation import Conversation
from espy._engine.state import FrozenState, State, thawed

_OWN_KEYS = (handoff.KEY, "espy.tools")  # A handoff and the tools that were found stay with their agent.
_MISSING: Any = object()


class SharedState:
    """Gives a sub-agent a copy of its caller's state, and later merges the sub-agent's changes back.

    With a copy, the sub-agent's rollbacks undo nothing that other tools have done meanwhile.

    Args:
        copy: The caller's state, as the sub-agent is to find it.
        resumed: The sub-agent's conversation as it was when it paused, if it goes on from there.
    """

    def __init__(
        self, callers: State, copy: FrozenState, conversation: Conversation, resumed: Snapshot | None
    ) -> None:
        self._callers = callers
        self._state = conversation.state
        start = {**self._state.freeze()}
        if resumed is not None:
            conversation.restore(resumed)
            start = {**_shared_part(start), **resumed.state}
        self._start = start | _shared_part(copy)
        self._state.restore(self._start)
        self._state.announced = self._start

    def own_part(self) -> FrozenState:
        return {key: text for key, text in self._state.freeze().items() if key in _OWN_KEYS}

    def hand_back(self) -> None:
        before = _shared_part(self._start)
        after = _shared_part(self._state.freeze())
        changed = {key for key in {**before, **after} if before.get(key) != after.get(key)}
        if changed:
            _merge(self._callers.values, _thawed(before, changed), _thawed(after, changed))


def _shared_part(state: FrozenState) -> dict[str, str]:
    return {key: text for key, text in state.items() if key not in _OWN_KEYS}


def _thawed(state: FrozenState, keys: set[str]) -> dict[str, Any]:
    return thawed({key: text for key, text in state.items() if key in keys})


def _merge(target: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> None:
    """Make in `target` the changes that turned `before` into `after`.

    Others may have changed `target` too. Their keys in a dict stay, and so do the items that they added to
    a list. Where both have set one value, these changes win.
    """
    for key in before.keys() - after.keys():
        target.pop(key, None)
    for key, new in after.items():
        old = before.get(key, _MISSING)
        if repr(old) == repr(new):  # Unlike ==, this tells 1 from True.
            continue
        now = target.get(key, _MISSING)
        if old is _MISSING and isinstance(new, dict | list):
            old = type(new)()
        if all(isinstance(each, dict) for each in (old, new, now)):
            _merge(now, old, new)
        elif all(isinstance(each, list) for each in (old, new, now)):
            now[:] = _merged_list(old, new, now)
        else:
            target[key] = new


def _merged_list(old: list[Any], new: list[Any], now: list[Any]) -> list[Any]:
    if new[: len(old)] == old and now != old:
        return now + new[len(old) :]
    return new + now[len(old) :] if now[: len(old)] == old else new
