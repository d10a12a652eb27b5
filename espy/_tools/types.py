"""Turns Python types into JSON Schema, and a model's JSON back into Python values, through pydantic."""

from __future__ import annotations

import dataclasses
import math
import operator
import threading
import types
import typing
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Annotated, Any, NotRequired, get_args, get_origin

import attrs
import pydantic
import pydantic_core
import typing_extensions
from pydantic_core import core_schema

from espy._tools.json_schema import Mismatch, drop_nulls, resolve

# The classes whose schemas this thread is building. It stops a recursive type from recursing forever.
_building = threading.local()

# The JSON Schema keywords that hold other schemas, by the form in which they hold them.
_ONE_SCHEMA = ("items", "additionalProperties", "not", "propertyNames", "contains")
_LIST_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAP_OF_SCHEMAS = ("properties", "$defs", "patternProperties")


class Shape:
    """A type's JSON Schema and validator."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_readable(annotation))
            schema = _without_titles(self._adapter.json_schema())
        except (pydantic.PydanticUserError, NameError) as error:
            reason = str(error).split(". ")[0].split("\n")[0]
            raise TypeError(f"A model cannot be asked for this type: {reason}.") from error
        if "$ref" in schema:  # A recursive type; providers want the object itself at the root.
            schema = {**resolve(schema, schema), "$defs": schema["$defs"]}
        self.schema: dict[str, Any] = schema

    def validate(self, value: Any) -> Any:
        """Convert decoded JSON to a value of this type, or raise `Mismatch`."""
        value = drop_nulls(value, self.schema)
        try:
            # Validate it as JSON, so that a strict type accepts a date or an enum written as text.
            return self._adapter.validate_json(pydantic_core.to_json(value))
        except pydantic_core.PydanticSerializationError:
            # A listener or an approver has replaced an argument with an object that is not JSON.
            return self._validate_python(value)
        except pydantic.ValidationError as error:
            raise _explain(error) from None

    def _validate_python(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            raise _explain(error) from None


def _explain(error: pydantic.ValidationError) -> Mismatch:
    problems = []
    for problem in error.errors()[:10]:
        place = ".".join(map(str, problem["loc"])) or "value"
        problems.append(f"{place}: {problem['msg']}")
    return Mismatch("; ".join(problems))


def record(name: str, fields: Mapping[str, Any], *, closed: bool = True) -> Any:
    """Make a `TypedDict` of these fields. If it is `closed`, other keys are refused.

    A pydantic model would not do, because it refuses field names such as `schema` and `_id`.
    """
    made = typing.cast(Any, typing_extensions.TypedDict)(
        name, {key: _readable(hint) for key, hint in fields.items()}
    )
    made.__pydantic_config__ = pydantic.ConfigDict(extra="forbid" if closed else "allow")
    return made


def field(annotation: Any, *, required: bool, description: str | None = None, default: Any = ...) -> Any:
    """Make the annotation of one field for `record`.

    The schema shows a default that is `None` or a number. It never shows text, which may be an API key.
    """
    metadata = getattr(annotation, "__metadata__", ())
    described = any(getattr(note, "description", None) for note in metadata)
    notes = [note for note in metadata if isinstance(note, str)]
    description = description or (notes[0] if notes else None)
    if description and not described:
        annotation = Annotated[annotation, pydantic.Field(description=description)]
    if isinstance(default, int | None) or (isinstance(default, float) and math.isfinite(default)):
        annotation = Annotated[annotation, pydantic.Field(json_schema_extra={"default": default})]
    return annotation if required else NotRequired[annotation]


@attrs.frozen
class _AsRecord:
    """Lets pydantic read a class that it would refuse: an attrs class, or `typing.TypedDict` on 3.11."""

    cls: type

    def core_schema(self, _: Any, handler: Any) -> Any:
        cls = self.cls
        ref = f"{cls.__module__}.{cls.__name__}:{id(cls)}"
        open_refs = _building.__dict__.setdefault("refs", set())
        if ref in open_refs:
            return core_schema.definition_reference_schema(ref)
        open_refs.add(ref)
        try:
            fields = {}
            for member in _members_of(cls):
                schema = handler.generate_schema(_readable(member.hint))
                fields[member.name] = core_schema.typed_dict_field(schema, required=member.required)
        finally:
            open_refs.discard(ref)
        build = core_schema.no_info_after_validator_function
        made = build(self._build, core_schema.typed_dict_schema(fields), ref=ref)
        return core_schema.definitions_schema(core_schema.definition_reference_schema(ref), [made])

    def _build(self, values: dict[str, Any]) -> Any:
        try:
            return self.cls(**values)
        except (TypeError, ValueError) as error:  # An attrs validator's message is its first argument.
            raise ValueError(error.args[0] if error.args else repr(error)) from error


def _with_null(hint: Any, default: Any) -> Any:
    """Show a default of `None` in the schema. Only then may a strict schema use null for "not given"."""
    return field(hint, required=True, default=None) if default is None else hint


@attrs.frozen
class _Member:
    """One field of an attrs class, a dataclass or a `TypedDict`."""

    name: str
    hint: Any
    required: bool


def _members_of(cls: Any) -> Iterator[_Member]:
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if attrs.has(cls):
        for attribute in attrs.fields(cls):
            if attribute.init and not attribute.alias.startswith("_"):
                hint = hints.get(attribute.name, attribute.type or Any)
                required = attribute.default is attrs.NOTHING
                yield _Member(attribute.alias, _with_null(hint, attribute.default), required)
    elif dataclasses.is_dataclass(cls):
        for each in dataclasses.fields(cls):
            if each.init:
                required = each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING
                yield _Member(each.name, _with_null(hints[each.name], each.default), required)
    else:
        for name, hint in hints.items():
            # With postponed annotations, `__required_keys__` misses these two markers.
            marker = get_origin(hint)
            if marker in (NotRequired, typing.Required):
                yield _Member(name, get_args(hint)[0], required=marker is typing.Required)
            else:
                yield _Member(name, hint, required=name in cls.__required_keys__)


def _pydantic_refuses(cls: Any, seen: frozenset[type] = frozenset()) -> bool:
    """Whether pydantic would refuse this annotation, or something inside it."""
    if not isinstance(cls, type):
        return any(_pydantic_refuses(arg, seen) for arg in get_args(cls))
    if attrs.has(cls) or typing.is_typeddict(cls):
        return True
    if cls in seen or not (dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls)):
        return False
    return any(_pydantic_refuses(member.hint, seen | {cls}) for member in _members_of(cls))


def _readable(annotation: Any) -> Any:
    """The annotation, with each class that pydantic would refuse replaced by one that it reads."""
    if not _pydantic_refuses(annotation):
        return annotation
    if isinstance(annotation, type):
        hook = _AsRecord(annotation).core_schema
        return type(annotation.__name__, (), {"__get_pydantic_core_schema__": staticmethod(hook)})
    origin = get_origin(annotation)
    args = get_args(annotation)
    if origin is Annotated:
        return Annotated[(_readable(args[0]), *args[1:])]
    inner = tuple(map(_readable, args))
    if origin in (types.UnionType, typing.Union):
        return reduce(operator.or_, inner)
    return origin[inner[0] if len(inner) == 1 else inner]


def _without_titles(schema: Any) -> Any:
    """Remove the titles, which only repeat names and cost tokens. A property named `title` stays."""
    if not isinstance(schema, dict):
        return schema
    out = {key: value for key, value in schema.items() if key != "title"}
    for key in out.keys() & _ONE_SCHEMA:
        out[key] = _without_titles(out[key])
    for key in out.keys() & _LIST_OF_SCHEMAS:
        out[key] = [_without_titles(each) for each in out[key]]
    for key in out.keys() & _MAP_OF_SCHEMAS:
        out[key] = {name: _without_titles(each) for name, each in out[key].items()}
    return out
