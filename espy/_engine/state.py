"""A conversation's state: JSON values that fork, roll back and are stored as its messages are."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

from espy._concurrency import LOCK
from espy._engine.run import Run
from espy._engine.state_authors import Authors

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 50
_SCALARS = (str, int, float, bool, type(None))
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

FrozenState: TypeAlias = Mapping[str, str]
"""The JSON text of each value. Nothing changes it, so forks and marks share it."""
NO_STATE: FrozenState = {}


def _noting_key(method: Any) -> Callable[..., Any]:
    def noted(values: StateDict, key: str, /, *args: Any) -> Any:
        if values.authors is not None:
            values.authors.note_use([key])
        return method(values, key, *args)

    return noted


def _noting_all(method: Any) -> Callable[..., Any]:
    def noted(values: StateDict) -> Any:
        if values.authors is not None:
            values.authors.note_use(list(values))
        return method(values)

    return noted


class StateDict(dict[str, Any]):
    """`agent.state`. It notes which tool call uses which key, since the calls of one step run at once."""

    authors: Authors | None = None
    values = _noting_all(dict.values)
    items = _noting_all(dict.items)
    clear = _noting_all(dict.clear)
    __getitem__ = _noting_key(dict.__getitem__)
    __setitem__ = _noting_key(dict.__setitem__)
    __delitem__ = _noting_key(dict.__delitem__)
    get = _noting_key(dict.get)
    pop = _noting_key(dict.pop)
    setdefault = _noting_key(dict.setdefault)

    def update(self, *args: Any, **values: Any) -> None:
        for key, value in dict(*args, **values).items():
            self[key] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return StateDict, (dict(self),)


class State:
    """One conversation's state. It stays frozen, and costs nothing, until somebody asks for its `values`.

    Attributes:
        authors: Who has changed what, while tool calls run beside each other.
        announced: The state as listeners last heard of it.
    """

    __slots__ = ("_frozen", "_values", "announced", "authors")

    def __init__(self, frozen: FrozenState = NO_STATE) -> None:
        self._frozen = frozen
        self._values: StateDict | None = None
        self.announced = NO_STATE
        self.authors: Authors | None = None

    @property
    def values(self) -> StateDict:
        """The dict that user code changes in place."""
        if self._values is None:
            values = StateDict(thawed(self._frozen))
            with LOCK:  # Two sync tools may ask for it at once.
                if self._values is None:
                    values.authors = self.authors
                    self._values = values
        return self._values

    @contextmanager
    def shared_by(self, calls: Sequence[Run]) -> Iterator[None]:
        """Inside the block, these tool calls run at once."""
        if self.authors is None:
            self._set_authors(Authors(self._look))
        assert self.authors is not None
        running = self.authors.calls
        running += calls
        try:
            yield
        finally:
            running[:] = [each for each in running if each not in calls]
            if not running:
                self._set_authors(None)

    def _set_authors(self, authors: Authors | None) -> None:
        with LOCK:
            self.authors = authors
            if self._values is not None:
                self._values.authors = authors

    def _look(self, key: str) -> str:
        if self._values is None:
            return self._frozen.get(key, "")
        try:
            return _encode(dict.__getitem__(self._values, key))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            return "" if isinstance(error, KeyError) else "not JSON"

    def replace(self, frozen: FrozenState) -> None:
        """`restore`, as a change that the running code makes."""
        if self.authors is not None:
            self.authors.note_use({**self.freeze(), **frozen})
        self.restore(frozen)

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
        if not problems:
            return self._frozen
        own = self.authors.own(problems, latest=True) if self.authors else list(problems)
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
                dict.clear(self._values)
                dict.update(self._values, values)
        self._frozen = frozen

    def own_changes(self, before: FrozenState) -> dict[str, str | None]:
        """The new text of each key that has changed here, or `None` if the key is gone."""
        now = self.freeze()
        if now is before:
            return {}
        keys = [key for key in {**now, **before} if now.get(key) != before.get(key)]
        return {key: now.get(key) for key in (self.authors.own(keys) if self.authors else keys)}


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

    # This copy notes no use, and a sync tool cannot change its size from another thread.
    for key, value in dict(values).items():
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
        inner = list(dict.values(value))
    elif kind is list:
        inner = value
    else:
        raise TypeError(f"a {kind.__name__} is not a plain dict, list, str, number, bool or None")
    if depth < 0:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    for each in inner:
        if type(each) not in _SCALARS:
            _check_types(each, depth - 1)
