"""A copy of an agent's `data` for one request or one stored conversation."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import functools
import inspect
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, Literal
from uuid import UUID

import attrs

_VALUES = (str, int, float, bytes, Enum, Decimal, UUID, PurePath, datetime.date, datetime.timedelta, type)
# An object from one of these packages, or with one of these methods, stands for something outside itself.
_PACKAGES_OF_RESOURCES = ("anyio", "asyncio", "concurrent", "multiprocessing", "queue", "threading", "trio")
_METHODS_OF_RESOURCES = ("__enter__", "__aenter__", "__del__", "__array__")

_Kind = Literal["value", "resource", "record", "object"]


class Copier:
    """Copies the `data` of all the agents of one caller. What they had in common, their copies have too."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # Each original and its copy, by the original's id.
        self._without_resources: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Copier, ()

    def copy(self, data: Any) -> Any:
        """A deep copy, but for its resources, such as locks and clients, and the services built on them."""
        return self._copy(data, is_root=True)

    def _copy(self, value: Any, *, is_root: bool = False) -> Any:
        kind = _kind_of(value.__class__)
        if kind in ("value", "resource"):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._copy, value))
        if _is_frozen(type(value)) and all(_kind_of(each.__class__) == "value" for each in _parts_of(value)):
            return value
        is_service = kind == "object" and not is_root and self._holds_a_resource(value)
        twin = value if is_service else _shallow_copy(value)
        self._copies[id(value)] = (value, twin)
        if twin is not value:
            self._copies[id(twin)] = (twin, twin)
            self._fill(twin, value)
        return twin

    def _fill(self, twin: Any, value: Any) -> None:
        for base in (dict, list, deque):
            if isinstance(value, base):  # The base class sets each item, as a subclass may be read-only.
                for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                    base.__setitem__(twin, key, self._copy(item))
        for name, item in _attributes_of(value):
            object.__setattr__(twin, name, self._copy(item))  # The class may be frozen.

    def _holds_a_resource(self, value: Any) -> bool:
        seen = set()
        waiting = [value]
        while waiting:
            each = waiting.pop()
            kind = _kind_of(each.__class__)
            if kind == "resource":
                return True
            if kind != "value" and id(each) not in seen and id(each) not in self._without_resources:
                seen.add(id(each))
                waiting += _parts_of(each)
        self._without_resources |= seen
        return False


def _shallow_copy(value: Any) -> Any:
    """An object that refuses to be copied is shared, as is one whose `__copy__` returns itself."""
    try:
        return copy.copy(value)
    except TypeError:
        return value


def _parts_of(value: Any) -> Iterable[Any]:
    items: Iterable[Any] = ()
    if isinstance(value, dict):
        items = value.values()
    elif isinstance(value, list | tuple | deque):
        items = value
    return [*items, *(item for _, item in _attributes_of(value))]


def _attributes_of(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(getattr(value, "__dict__", {}).items())
    yield from ((name, getattr(value, name)) for name in _slots_of(value.__class__) if hasattr(value, name))


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        name for base in bases for name, member in vars(base).items() if inspect.ismemberdescriptor(member)
    ]


def _is_frozen(cls: type) -> bool:
    return bool(getattr(getattr(cls, "__dataclass_params__", None), "frozen", False))


@functools.lru_cache(maxsize=1024)
def _kind_of(cls: Any) -> _Kind:
    """A value is never copied, since it cannot change or is made to be shared. A record is always copied."""
    package = cls.__module__.partition(".")[0]
    methods = {name for name, _ in inspect.getmembers_static(cls, inspect.isroutine)}
    is_declared = dataclasses.is_dataclass(cls) or attrs.has(cls) or hasattr(cls, "__pydantic_fields__")
    if issubclass(cls, _VALUES) or cls is type(None) or package in ("espy", "logging"):
        return "value"
    if package in _PACKAGES_OF_RESOURCES:
        return "resource"
    if is_declared or issubclass(cls, dict | list | set | tuple | deque | UserDict | UserList | ChainMap):
        return "record"
    if "__call__" in methods or cls.__name__ == "module":
        return "value"
    if methods.intersection(_METHODS_OF_RESOURCES):
        return "resource"
    return "record" if all(name.startswith("_") for name in methods) else "object"
