"""A copy of an agent's `data` for one request or one stored conversation."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections import ChainMap, UserDict, UserList, deque
from enum import Enum
from types import SimpleNamespace
from typing import Any

import attrs

# An object with one of these is a function or holds a resource, and a copy of it would be another thing.
_MARKS_OF_A_SERVICE = ("__call__", "__enter__", "__aenter__", "__del__")


def private_copy(data: Any) -> Any:
    """`data`, with a copy of each collection and record in it. Other objects in it, such as clients, stay."""
    return _Copier().copy(data, is_root=True)


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # By the id of the original, which may refer to itself.

    def copy(self, value: Any, *, is_root: bool = False) -> Any:
        if value is None or isinstance(value, str | int | float | bytes | Enum):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, set | bytearray):
            return self._start(value)
        if isinstance(value, dict | UserDict | ChainMap):
            return self._copy_items(value, list(value.items()))
        if isinstance(value, list | deque | UserList):
            return self._copy_items(value, list(enumerate(value)))
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return type(value)(*map(self.copy, value))
        if _is_service(type(value)) or not (is_root or _is_record(type(value))):
            return value
        return self._copy_attributes(value)

    def _start(self, value: Any) -> Any:
        self._copies[id(value)] = copy.copy(value)
        return self._copies[id(value)]

    def _copy_items(self, value: Any, items: list[tuple[Any, Any]]) -> Any:
        twin = self._start(value)
        for key, item in items:
            copied = self.copy(item)
            if copied is not item:
                twin[key] = copied
        return twin

    def _copy_attributes(self, value: Any) -> Any:
        twin = self._start(value)
        slots = [name for name, _ in inspect.getmembers_static(type(value), inspect.ismemberdescriptor)]
        for name in [*getattr(value, "__dict__", ()), *slots]:
            if not name.startswith("__") and hasattr(value, name):
                object.__setattr__(twin, name, self.copy(getattr(value, name)))  # The class may be frozen.
        return twin


def _is_service(kind: type) -> bool:
    if kind is SimpleNamespace:
        return False
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("espy", "anyio", "trio"):  # Such as a queue.
        return not dataclasses.is_dataclass(kind)
    return any(name in vars(base) for base in kind.__mro__ for name in _MARKS_OF_A_SERVICE)


def _is_record(kind: type) -> bool:
    """Whether the class declares its fields, or has no methods to offer."""
    if dataclasses.is_dataclass(kind) or attrs.has(kind) or hasattr(kind, "__pydantic_fields__"):
        return True
    methods = inspect.getmembers_static(kind, inspect.isroutine)
    return all(name.startswith("_") for name, _ in methods)
