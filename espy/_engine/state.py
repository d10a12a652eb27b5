"""A conversation's state: JSON values that fork, roll back and are stored as its messages are."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from espy._concurrency import LOCK
from espy._engine.run import Run, current

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50
_SCALARS = (str, int, float, bool, type(None))
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

FrozenState: TypeAlias = Mapping[str, str]
"""The JSON text of each value. Nothing changes it, so forks and marks share it."""
NO_STATE: FrozenState = {}


def _noting_key(method: Any) -> Callable[..., Any]:
    def noted(values: StateDict, key: str, /, *args: Any) -> Any:
        for run in _runs_around():
            if run.state_keys is not None and run.core.conversation.state.owns(values):
                run.state_keys.add(key)
        return method(values, key, *args)

    return noted


class StateDict(dict[str, Any]):
    """`agent.state`. It notes which tool call uses which key, since the calls of one step run at once."""

    __slots__ = ()
    __getitem__ = _noting_key(dict.__getitem__)
    __setitem__ = _noting_key(dict.__setitem__)
    __delitem__ = _noting_key(dict.__delitem__)
    get = _noting_key(dict.get)
    pop = _noting_key(dict.pop)
    setdefault = _noting_key(dict.setdefault)

    def update(self, *args: Any, **values: Any) -> None:
        for key, value in dict(*args, **values).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return StateDict, (dict(self),)


class State:
    """One conversation's state. It stays frozen, and costs nothing, until somebody asks for its `values`.

    Attributes:
        calls: The tool calls of the steps that are running.
        announced: The state as listeners last heard of it.
    """

    __slots__ = ("_frozen", "_values", "announced", "calls")

    def __init__(self, frozen: FrozenState = NO_STATE) -> None:
        self._frozen = frozen
        self._values: StateDict | None = None
        self.announced = NO_STATE
        self.calls: tuple[Run, ...] = ()

    @property
    def values(self) -> StateDict:
        """The dict that user code changes in place."""
        if self._values is None:
            values = StateDict(thawed(self._frozen))
            with LOCK:  # Two sync tools may ask for it at once.
                if self._values is None:
                    self._values = values
        return self._values

    def owns(self, values: StateDict) -> bool:
        return values is self._values

    def may_have_news(self) -> bool:
        return self._values is not None or self._frozen is not self.announced

    def peek(self, key: str) -> Any:
        """One value, or `None`. It thaws no other."""
        if self._values is not None:
            return dict.get(self._values, key)
        return json.loads(self._frozen[key]) if key in self._frozen else None

    def freeze(self) -> FrozenState:
        """The state as it is now. A key whose value is not valid has its last valid one."""
        if self._values is not None:
            self._frozen, _ = _frozen(self._values, self._frozen)
        return self._frozen

    def check(self) -> FrozenState:
        """`freeze`, but a change that is not valid is undone, and is a `ValueError` that names its key.

        What another tool call has changed is left for that call to answer for.
        """
        if self._values is None:
            return self._frozen
        self._frozen, problems = _frozen(self._values, self._frozen)
        own = self._own(problems)
        for key in own:
            if key in self._frozen:
                self._values[key] = json.loads(self._frozen[key])
            else:
                self._values.pop(key, None)
        if own:
            raise ValueError(f"{problems[own[0]]} That change was undone.")
        return self._frozen

    def restore(self, frozen: FrozenState) -> None:
        """Become `frozen`. The dict stays the same object, and so does each value that is unchanged."""
        if self._values is not None:
            now, problems = _frozen(self._values, self._frozen)
            if problems or list(now.items()) != list(frozen.items()):
                kept = {
                    key: value
                    for key, value in self._values.copy().items()
                    if key not in problems and now.get(key) == frozen.get(key)
                }
                values = {key: kept[key] if key in kept else json.loads(frozen[key]) for key in frozen}
                self._values.clear()
                dict.update(self._values, values)
        self._frozen = frozen

    def own_changes(self, before: FrozenState) -> dict[str, str | None]:
        """The new text of each key that has changed here, or `None` if the key is gone."""
        now = self.freeze()
        if now is before:
            return {}
        keys = [key for key in {**now, **before} if now.get(key) != before.get(key)]
        return {key: now.get(key) for key in self._own(keys)}

    def _own(self, keys: Iterable[str]) -> list[str]:
        """These keys, without those that only the tool calls beside the running code have used."""
        keys = list(keys)
        if not (keys and self.calls):
            return keys
        around = _runs_around()
        users = {key: [call for call in self.calls if key in (call.state_keys or ())] for key in keys}
        return [key for key in keys if not users[key] or any(call in around for call in users[key])]


def _runs_around() -> list[Run]:
    run = current()
    return list(run.lineage()) if run else []


def freeze(values: Mapping[str, Any]) -> FrozenState:
    """Raises `ValueError`, which names the key, if a value is not JSON or the whole is too large."""
    if not isinstance(values, Mapping):
        raise TypeError(f"state is a dict of JSON values, not {type(values).__name__}.")
    frozen, problems = _frozen(values, NO_STATE)
    if problems:
        raise ValueError(next(iter(problems.values())))
    return frozen


def thawed(frozen: FrozenState) -> dict[str, Any]:
    return {key: json.loads(text) for key, text in frozen.items()}


def with_changes(frozen: FrozenState, changes: Mapping[str, str | None]) -> FrozenState:
    return {key: text for key, text in {**frozen, **changes}.items() if text is not None}


def describe_changes(changes: Mapping[str, str | None]) -> dict[str, Any]:
    """The changes as JSON values, for a trace or a journal."""
    changed = thawed(with_changes(NO_STATE, changes))
    removed = [key for key in changes if key not in changed]
    return {name: part for name, part in (("changed", changed), ("removed", removed)) if part}


def _frozen(values: Mapping[str, Any], earlier: FrozenState) -> tuple[FrozenState, dict[str, str]]:
    """The frozen values, and what is wrong with each key that has to keep its `earlier` text."""
    texts: dict[str, str] = {}
    problems: dict[str, str] = {}

    def refuse(key: str, problem: str) -> None:
        problems[key] = f"state[{key!r:.80}] {problem}."
        if key in earlier:
            texts[key] = earlier[key]
        else:
            texts.pop(key, None)

    for key, value in list(values.items()):  # A sync tool may be changing them, in its thread.
        try:
            texts[key] = _encode(value)
            if texts[key] != earlier.get(key):
                _check_types({key: value}, MAX_DEPTH)
        except (TypeError, ValueError, RecursionError) as error:
            refuse(key, f"is not JSON: {error!s:.200}")
    while sum(map(len, texts)) + sum(map(len, texts.values())) > MAX_CHARACTERS:
        growth = {key: len(text) - len(earlier.get(key, "")) for key, text in texts.items()}
        grown_most = max(growth, key=growth.__getitem__)
        if growth[grown_most] <= 0:
            break
        refuse(grown_most, f"takes the state past its limit of {MAX_CHARACTERS:,} characters of JSON")
    is_same = list(texts.items()) == list(earlier.items())
    return earlier if is_same else texts, problems


def _check_types(value: Any, depth: int) -> None:
    """Refuse what JSON would silently turn into something else, since a fork would then differ."""
    kind = type(value)
    if kind is dict or kind is StateDict:
        for key in list(value):
            if type(key) is not str:
                raise TypeError(f"the key {key!r:.40} is not a str")
        inner = list(value.values())
    elif kind is list:
        inner = value
    else:
        raise TypeError(f"a {kind.__name__} is not a plain dict, list, str, number, bool or None")
    if depth < 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    for each in inner:
        if type(each) not in _SCALARS:
            _check_types(each, depth - 1)
