"""From a callable's signature and docstring to a schema, and from a model's arguments to a call."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Annotated, Any

import docstring_parser
from pydantic.fields import FieldInfo

from espy._tools.types import Shape, field, record


class Signature:
    """The parameters of a callable as a model sees them.

    It keeps no reference to the callable, so that it can be cached for as long as that lives.
    """

    def __init__(self, fn: Callable[..., Any], hidden: type, names: Mapping[str, Any]) -> None:
        source, self._fixed = _source(fn)
        doc = docstring_parser.parse(inspect.getdoc(source) or inspect.getdoc(_code_of(source)) or "")
        notes = {param.arg_name.lstrip("*"): param.description for param in doc.params}
        self.description = "\n\n".join(filter(None, (doc.short_description, doc.long_description)))
        try:
            self._params = [p for p in inspect.signature(fn).parameters.values() if p.name not in self._fixed]
        except ValueError as error:
            raise TypeError("it has no signature. Wrap it in a function.") from error
        self.hidden: set[str] = set()
        fields = {}
        for param in self._params:
            hint = _hint(param, _code_of(source), names)
            if hint is hidden or hidden in typing.get_args(hint):
                self.hidden.add(param.name)
            elif param.kind is not Parameter.VAR_KEYWORD:
                fields[param.name] = _field(param, hint, notes.get(param.name))
        closed = all(param.kind is not Parameter.VAR_KEYWORD for param in self._params)
        self.shape = Shape(record("Arguments", fields, closed=closed))

    def bind(self, values: dict[str, Any], context: object) -> tuple[list[Any], dict[str, Any]]:
        """Validated values as a call's positional and keyword arguments."""
        keywords = {name: value for name, value in values.items() if name not in self._fixed}
        keywords |= dict.fromkeys(self.hidden, context)
        starred = any(param.kind is Parameter.VAR_POSITIONAL for param in self._params)
        positional = []
        for param in self._params:
            if param.kind is Parameter.VAR_POSITIONAL:
                positional += keywords.pop(param.name, [])
            elif param.kind is Parameter.POSITIONAL_ONLY or (
                starred and param.kind is param.POSITIONAL_OR_KEYWORD
            ):
                positional.append(keywords.pop(param.name, param.default))
        return positional, keywords


def _source(fn: Any) -> tuple[Any, set[str]]:
    """The callable under any partials, and the keywords that they fix, which the model may not change."""
    bound: set[str] = set()
    while isinstance(fn, functools.partial):
        bound |= fn.keywords.keys()
        fn = fn.func
    return fn, bound


def _code_of(source: Any) -> Any:
    if inspect.isroutine(source):
        return inspect.unwrap(source)
    return inspect.unwrap(source.__init__ if inspect.isclass(source) else type(source).__call__)


def _hint(param: Parameter, code: Any, names: Mapping[str, Any]) -> Any:
    """Resolved one at a time, since the return type may be imported only for type checkers."""
    if param.annotation is Parameter.empty:
        return Any
    module = sys.modules.get(getattr(code, "__module__", ""))
    scope = {**getattr(module, "__dict__", {}), **getattr(code, "__globals__", {})}
    holder = types.SimpleNamespace(__annotations__={"hint": param.annotation})
    try:
        return typing.get_type_hints(holder, scope, dict(names), include_extras=True)["hint"]
    except NameError as error:
        raise TypeError(f"the type of {param.name} is unknown at run time ({error}). Import it.") from error


def _field(param: Parameter, hint: Any, description: str | None) -> Any:
    if param.kind is Parameter.VAR_POSITIONAL:
        return field(list[hint], required=False, description=description)
    if isinstance(param.default, FieldInfo):
        return field(
            Annotated[hint, param.default], required=param.default.is_required(), description=description
        )
    return field(hint, required=param.default is param.empty, description=description, default=param.default)
