"""What a flow's results depend on: its source, its settings, what those name, and its agent."""

from __future__ import annotations

import ast
import dataclasses
import dis
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_origin

import attrs

from espy import Agent, Budget, Message, Tool
from espy._agent.agent import listeners_of
from espy._tools.tool import handoff_target

_SPELLED_OUT = (str, bytes, int, float, Decimal, Enum, PurePath, date, time, timedelta, re.Pattern, range)
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_MAX_DEPTH = 40
SOURCE = "the source of"


def fingerprint(agent: Agent, flow: object = None) -> dict[str, str]:
    """A digest of each part that the results depend on, under the name that an error gives it."""
    walk = _Walk()
    walk.add("flow", flow)
    walk.add("agent", agent)
    return {label: digest(texts) for label, texts in walk.parts.items()}


def digest(value: object) -> str:
    """A short digest of a value whose `repr` says all about it."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def changes(earlier: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The parts that differ, came or went."""
    return [label for label in {**now, **earlier} if earlier.get(label) != now.get(label)]


class _Walk:
    """Follows the user's own functions and objects. A library's function counts by its name alone."""

    def __init__(self) -> None:
        self.parts: dict[str, list[Any]] = {}
        self._seen: dict[int, object] = {}  # It keeps each object alive, so that no id is used twice.
        self._depth = 0

    def add(self, label: str, value: Any) -> None:
        summary = self._summary(label, value)
        self.parts.setdefault(label, []).append(summary)

    def _summary(self, label: str, value: Any) -> Any:
        if value is None or isinstance(value, _SPELLED_OUT) or get_origin(value):
            return repr(value)
        if self._depth > _MAX_DEPTH:
            return None
        self._depth += 1
        try:
            if isinstance(value, tuple | frozenset):  # Whether two equal ones are one object is an accident.
                return self._container(label, value)
            if id(value) in self._seen:
                return _name_of(value)
            self._seen[id(value)] = value
            if isinstance(value, dict | list | set | deque) or type(value).__name__ == "mappingproxy":
                return self._container(label, value)
            self._follow(label, value)
            return _name_of(value)
        finally:
            self._depth -= 1

    def _container(self, label: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [self._summary(label, pair) for pair in list(value.items())]
        if isinstance(value, set | frozenset):
            return sorted(repr(self._summary(label, each)) for each in value)
        return [self._summary(label, each) for each in list(value)]

    def _follow(self, label: str, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif not isinstance(value, ModuleType | Budget):
            for name, setting in _settings_of(value).items():
                self.add(f"{label}.{name}", setting)
            if not _is_model(value):
                self._summary(label, type(value))

    def _function(self, function: FunctionType) -> None:
        name = function.__name__
        if hasattr(function, "__wrapped__"):
            self._summary(name, function.__wrapped__)
        own = _is_users(function.__globals__.get("__name__"))
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                contents = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
            if own or isinstance(contents, FunctionType):
                self.add(variable, contents)
        if not own:
            return
        self.add(f"{SOURCE} {name}", _source_of(function.__code__))
        self.add(f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__))
        steps = list(_instructions(function.__code__))
        for variable in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            if variable in function.__globals__:
                self._global(variable, function.__globals__[variable], steps)

    def _global(self, name: str, value: Any, steps: list[dis.Instruction]) -> None:
        self.add(name, value)
        if isinstance(value, ModuleType) and _is_users(value.__name__) and name.count(".") < 3:
            read = (step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD"))
            for attribute in dict.fromkeys(each for each in read if each in vars(value)):
                self._global(f"{name}.{attribute}", vars(value)[attribute], steps)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not _is_users(base.__module__):
                continue
            self.add(f"{SOURCE} {base.__name__}", _source_of(base))
            for name, member in vars(base).items():
                if not name.startswith(("__", "_abc")) or name == "__call__":
                    self.add(f"{base.__name__}.{name}", member)


def _settings_of(value: Any) -> dict[str, Any]:
    """The attributes that say how an object behaves."""
    kind = type(value)
    if isinstance(value, Agent):
        names = ("system", "model", "data")
        held = {
            "messages": tuple(value.messages),
            "tools": tuple(value.tools),
            "listeners": _listeners(value),
            **({"state": dict(value.state)} if value.state else {}),
        }
        return {**{name: getattr(value, name) for name in names}, **held}
    if isinstance(value, Message):
        return {"content": (value.role, value.content, value.tool_calls)}
    if isinstance(value, Tool):
        optional = {"enabled": value.enabled, "handoff": handoff_target(value)}
        return {"schema": value.schema, "function": value.__wrapped__} | {
            k: v for k, v in optional.items() if v
        }
    if _is_model(value):
        params = dict(sorted((getattr(value, "params", None) or {}).items()))
        return {"name": value.name, "params": params, "fallback": getattr(value, "fallback", None) or None}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"method": value.__func__, "self": value.__self__}
    if isinstance(value, property):
        return {"function": value.fget}
    if inspect.getattr_static(value, "__wrapped__", None):
        return {"function": value.__wrapped__}
    own = _is_users(kind.__module__)
    if not (own or _is_espys(kind.__module__) or kind.__module__ in ("types", "string", "argparse")):
        return {}
    if isinstance(value, Mapping):
        return {"items": dict(value)}
    if attrs.has(kind):
        # espy's defaults are left out, so that a setting which a later release adds changes nothing.
        values = {field: getattr(value, field.name, None) for field in attrs.fields(kind) if field.eq}
        return {field.name: each for field, each in values.items() if own or not _is_default(field, each)}
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if own or name[0] != "_"}


def _is_default(field: attrs.Attribute[Any], value: object) -> bool:
    if isinstance(value, Mapping | tuple):
        return not value
    return value is field.default or (isinstance(value, str | int | float) and value == field.default)


def _listeners(agent: Agent) -> tuple[Any, ...]:
    """The listeners that may change a result, which leaves out traces and the console."""
    heard = (each for each in listeners_of(agent) if not each.passive)
    return tuple((each.key, each.around, each.fn) for each in heard if not _is_observer(each.fn))


def _is_observer(listener: object) -> bool:
    return type(getattr(listener, "__self__", None)).__module__.startswith("espy.observe")


def _is_model(value: Any) -> bool:
    return all(inspect.getattr_static(value, name, None) for name in ("complete", "stream", "name"))


def _is_espys(module: str) -> bool:
    return module.partition(".")[0] == "espy"


def _is_users(module: str | None) -> bool:
    if module is None or _is_espys(module) or module.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not file.startswith(_LIBRARIES)


def _name_of(value: Any) -> str:
    return str(
        value.__name__ if inspect.isroutine(value) or isinstance(value, type) else type(value).__name__
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _source_of(code: CodeType | type) -> str:
    """The source without its comments and layout; or for code that has no file, its instructions."""
    try:
        if isinstance(code, type) or code.co_name != "<lambda>":  # A lambda's source is its whole line.
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, TypeError, SyntaxError):
        pass
    if isinstance(code, type):
        return repr([code.__doc__, inspect.get_annotations(code)])
    steps = [step for step in _instructions(code) if not isinstance(step.argval, CodeType)]
    return repr([(step.opname, _in_order(step.argval)) for step in steps])


def _in_order(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value
