"""Turns a function's signature and docstring into a tool's schema, and a model's arguments into a call."""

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

    It keeps no reference to the callable, so that a cache of signatures does not keep callables alive.

    Args:
        hidden: The base class of the parameters that espy fills in, and the model never sees.
        names: Local names that the callable's annotations may refer to.
    """

    def __init__(self, fn: Callable[..., Any], hidden: type, names: Mapping[str, Any]) -> None:
        source = _without_partials(fn)
        function = _function_of(source)
        self._fixed = _fixed_keywords(fn)
        doc = docstring_parser.parse(inspect.getdoc(source) or inspect.getdoc(function) or "")
        descriptions = {param.arg_name.lstrip("*"): param.description for param in doc.params}
        self.description = "\n\n".join(filter(None, (doc.short_description, doc.long_description)))
        try:
            self._params = [p for p in inspect.signature(fn).parameters.values() if p.name not in self._fixed]
        except ValueError as error:
            raise TypeError("it has no signature. Wrap it in a function.") from error
        self.hidden: set[str] = set()
        fields = {}
        for param in self._params:
            hint = _hint(param, function, names)
            if any(_is_kind_of(each, hidden) for each in (hint, *typing.get_args(hint))):
                self.hidden.add(param.name)
            elif param.kind is not Parameter.VAR_KEYWORD:
                fields[param.name] = _field(param, hint, descriptions.get(param.name))
        closed = all(param.kind is not Parameter.VAR_KEYWORD for param in self._params)
        self.shape = Shape(record("Arguments", fields, closed=closed))

    def bind(self, values: dict[str, Any], context: object) -> tuple[list[Any], dict[str, Any]]:
        """Split validated values into positional and keyword arguments. Hidden parameters get `context`."""
        keywords = {name: value for name, value in values.items() if name not in self._fixed}
        keywords |= dict.fromkeys(self.hidden, context)
        # In a function with *args, the parameters before it must be passed by position too.
        has_star_args = any(param.kind is Parameter.VAR_POSITIONAL for param in self._params)
        positional = []
        for param in self._params:
            if param.kind is Parameter.VAR_POSITIONAL:
                positional += keywords.pop(param.name, [])
            elif param.kind is Parameter.POSITIONAL_ONLY or (
                has_star_args and param.kind is Parameter.POSITIONAL_OR_KEYWORD
            ):
                positional.append(keywords.pop(param.name, param.default))
        return positional, keywords


def _is_kind_of(hint: Any, base: type) -> bool:
    kind = typing.get_origin(hint) or hint
    return isinstance(kind, type) and base in kind.__mro__


def _without_partials(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _fixed_keywords(fn: Any) -> set[str]:
    """The keywords that `functools.partial` has set. The model may not change them."""
    if not isinstance(fn, functools.partial):
        return set()
    return set(fn.keywords) | _fixed_keywords(fn.func)


def _function_of(source: Any) -> Any:
    """The function that runs when `source` is called, without its decorators."""
    if inspect.isroutine(source):
        return inspect.unwrap(source)
    return inspect.unwrap(source.__init__ if inspect.isclass(source) else type(source).__call__)


def _hint(param: Parameter, function: Any, names: Mapping[str, Any]) -> Any:
    """Resolve one parameter's annotation.

    Resolving all of a function's at once would fail if its return type is imported only for type checkers.
    """
    if param.annotation is Parameter.empty:
        return Any
    module = sys.modules.get(getattr(function, "__module__", ""))
    scope = {**getattr(module, "__dict__", {}), **getattr(function, "__globals__", {})}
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
