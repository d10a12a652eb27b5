"""From Python types to JSON Schema, and from a model's JSON back to Python values."""

from __future__ import annotations

import dataclasses
import math
import operator
import threading
import types
import typing
from collections.abc import Mapping
from functools import reduce
from typing import Annotated, Any, NotRequired, get_args, get_origin

import attrs
import pydantic
import pydantic_core
import typing_extensions
from pydantic_core import core_schema

from espy._tools.json_schema import Mismatch, drop_nulls, resolve

_building = threading.local()  # The classes whose schemas are under way, so that recursion ends.
_ONE_SCHEMA = ("items", "additionalProperties", "not", "propertyNames", "contains")
_LIST_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAP_OF_SCHEMAS = ("properties", "$defs", "patternProperties")


class Shape:
    """A type's JSON Schema and validator."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_readable(annotation))
            schema = _untitled(self._adapter.json_schema())
        except (pydantic.PydanticUserError, NameError) as error:
            reason = str(error).split(". ")[0].split("\n")[0]
            raise TypeError(f"A model cannot be asked for this type: {reason}.") from error
        if "$ref" in schema:  # A recursive type; providers want the object itself at the root.
            schema = {**resolve(schema, schema), "$defs": schema["$defs"]}
        self.schema: dict[str, Any] = schema

    def validate(self, value: Any) -> Any:
        """The Python value for decoded JSON, or a `Mismatch`."""
        value = drop_nulls(value, self.schema)
        try:
            # As JSON, so that a strict type accepts a date or an enum in the only form a model can send.
            return self._adapter.validate_json(pydantic_core.to_json(value))
        except pydantic_core.PydanticSerializationError:  # A listener or an approver put an object in.
            return self._check(value)
        except pydantic.ValidationError as error:
            raise _explain(error) from None

    def _check(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except pydantic.ValidationError as error:
            raise _explain(error) from None


def _explain(error: pydantic.ValidationError) -> Mismatch:
    problems = [f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in error.errors()[:10]]
    return Mismatch("; ".join(problems))


def record(name: str, fields: Mapping[str, Any], *, closed: bool = True) -> Any:
    """A `TypedDict`: unlike a pydantic model it takes any field name, `schema` and `_id` included."""
    made = typing.cast(Any, typing_extensions.TypedDict)(
        name, {key: _readable(hint) for key, hint in fields.items()}
    )
    made.__pydantic_config__ = pydantic.ConfigDict(extra="forbid" if closed else "allow")
    return made


def field(annotation: Any, *, required: bool, description: str | None = None, default: Any = ...) -> Any:
    """One entry for `record`. A default of None or a number is shown; a text's is not, as it may be a key."""
    described = any(getattr(note, "description", None) for note in getattr(annotation, "__metadata__", ()))
    notes = [note for note in getattr(annotation, "__metadata__", ()) if isinstance(note, str)]
    description = description or (notes[0] if notes else None)
    if description and not described:
        annotation = Annotated[annotation, pydantic.Field(description=description)]
    if isinstance(default, int | None) or (isinstance(default, float) and math.isfinite(default)):
        annotation = Annotated[annotation, pydantic.Field(json_schema_extra={"default": default})]
    return annotation if required else NotRequired[annotation]


@attrs.frozen
class _AsRecord:
    """Has pydantic read a class that it would refuse: an attrs class, or `typing.TypedDict` on 3.11."""

    cls: type

    def core_schema(self, _: Any, handler: Any) -> Any:
        cls, ref = self.cls, f"{self.cls.__module__}.{self.cls.__name__}:{id(self.cls)}"
        open_refs = _building.__dict__.setdefault("refs", set())
        if ref in open_refs:
            return core_schema.definition_reference_schema(ref)
        open_refs.add(ref)
        try:
            fields = {
                name: core_schema.typed_dict_field(
                    handler.generate_schema(_readable(hint)), required=required
                )
                for name, hint, required in _fields_of(cls)
            }
        finally:
            open_refs.discard(ref)
        build = core_schema.no_info_after_validator_function
        made = build(self._build, core_schema.typed_dict_schema(fields), ref=ref)
        return core_schema.definitions_schema(core_schema.definition_reference_schema(ref), [made])

    def _build(self, values: dict[str, Any]) -> Any:
        try:
            return self.cls(**values)
        except (TypeError, ValueError) as error:  # attrs' validators put their text first.
            raise ValueError(error.args[0] if error.args else repr(error)) from error


def _with_null(hint: Any, default: Any) -> Any:
    """Only where null is the default can a strict schema have it stand for "not given"."""
    return field(hint, required=True, default=None) if default is None else hint


def _fields_of(cls: Any) -> list[tuple[str, Any, bool]]:
    hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if attrs.has(cls):
        fields = [(f.alias, hints.get(f.name, f.type or Any), f.default) for f in attrs.fields(cls) if f.init]
        return [(name, _with_null(hint, default), default is attrs.NOTHING) for name, hint, default in fields]
    if dataclasses.is_dataclass(cls):
        unset = dataclasses.MISSING
        members = [f for f in dataclasses.fields(cls) if f.init]
        return [
            (f.name, _with_null(hints[f.name], f.default), f.default is unset and f.default_factory is unset)
            for f in members
        ]
    found = []
    for name, hint in hints.items():  # Postponed annotations hide NotRequired from __required_keys__.
        marked = get_origin(hint) in (NotRequired, typing.Required)
        required = get_origin(hint) is typing.Required if marked else name in cls.__required_keys__
        found.append((name, get_args(hint)[0] if marked else hint, required))
    return found


def _needs_help(cls: Any, seen: frozenset[type] = frozenset()) -> bool:
    """Whether pydantic would refuse this annotation, or something inside it."""
    if not isinstance(cls, type):
        return any(_needs_help(arg, seen) for arg in get_args(cls))
    if attrs.has(cls) or typing.is_typeddict(cls):
        return True
    if cls in seen or not (dataclasses.is_dataclass(cls) or typing_extensions.is_typeddict(cls)):
        return False
    return any(_needs_help(hint, seen | {cls}) for _, hint, _ in _fields_of(cls))


def _readable(annotation: Any) -> Any:
    """The annotation, with each class that pydantic would refuse replaced by one that it reads."""
    if not _needs_help(annotation):
        return annotation
    if isinstance(annotation, type):
        hook = _AsRecord(annotation).core_schema
        return type(annotation.__name__, (), {"__get_pydantic_core_schema__": staticmethod(hook)})
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return Annotated[(_readable(args[0]), *args[1:])]
    inner = tuple(map(_readable, args))
    if origin in (types.UnionType, typing.Union):
        return reduce(operator.or_, inner)
    return origin[inner[0] if len(inner) == 1 else inner]


def _untitled(schema: Any) -> Any:
    """Titles only repeat names and cost tokens. A property that is called `title` stays."""
    if not isinstance(schema, dict):
        return schema
    out = {key: value for key, value in schema.items() if key != "title"}
    for key in out.keys() & _ONE_SCHEMA:
        out[key] = _untitled(out[key])
    for key in out.keys() & _LIST_OF_SCHEMAS:
        out[key] = [_untitled(each) for each in out[key]]
    for key in out.keys() & _MAP_OF_SCHEMAS:
        out[key] = {name: _untitled(each) for name, each in out[key].items()}
    return out
