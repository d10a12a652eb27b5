"""Prints docs/api.md from the docstrings: `uv run --all-extras docs/build_api.py > docs/api.md`."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import attrs
import docstring_parser

BATTERIES = [
    "conversations",
    "flows",
    "workspace",
    "memory",
    "rag",
    "toolkits",
    "observe",
    "testing",
    "batch",
    "evals",
    "serve",
    "temporal",
    "documents",
    "storage",
]
GIVEN = {
    "EventStream",
    "Function",
    "Handle",
    "PartialStream",
    "Report",
    "Stream",
}  # Only espy calls their constructors.
HEAD = """# API reference

The names on this page are public, and programs written against them keep working. Any other may change.
[build_api.py](build_api.py) makes it from the docstrings; the types are in the source."""


def signature(name: str, value: Any) -> str:
    if not (inspect.isfunction(value) or inspect.isfunction(getattr(value, "__init__", None))):
        return name
    if (
        name in GIVEN
        or getattr(value, "_is_protocol", False)
        or not (inspect.isroutine(value) or inspect.isclass(value))
    ):
        return name
    params = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(params)))
    text = re.sub(rf"{attrs.NOTHING!r}|(?<==)'[^']{{40,}}'", "...", text)
    return f"{'await ' * inspect.iscoroutinefunction(value)}{name}{text}"


def prose(value: Any) -> list[str]:
    """The docstring's paragraphs, then its arguments, attributes and errors as one list."""
    doc = docstring_parser.parse(value.__doc__ or "", docstring_parser.DocstringStyle.GOOGLE)
    items = [f"- `{each.arg_name}`: {each.description}" for each in doc.params]
    items += [f"- Raises `{each.type_name}`: {each.description}" for each in doc.raises]
    listed = "\n".join(" ".join(item.split()) for item in items)
    return [text.strip() for text in (doc.description, listed) if text]


def members(owner: type) -> Iterator[str]:
    for name, member in vars(owner).items():
        value = getattr(member, "__func__", member)
        is_method = inspect.isfunction(value) or isinstance(value, property)
        if is_method and not name.startswith("_") and value.__doc__:
            text = re.sub(r"(?m)^(?=.)", "  ", "\n\n".join(prose(value))).lstrip()
            yield f"- **`{signature(name, value)}`** {text}"


def section(module: str, names: list[str]) -> Iterator[str]:
    yield f"## {module}"
    for name in names:
        value = getattr(import_module(module), name)
        yield f"### {name}"
        if inspect.isclass(value) and issubclass(value, BaseException):
            yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
        elif (call := signature(name, value)) != name:
            yield f"`{call}`"
        yield from prose(value)
        if inspect.isclass(value) and (listed := "\n".join(members(value))):
            yield listed


def page() -> str:
    parts = [HEAD]
    for module in ("espy", *(f"espy.{name}" for name in BATTERIES)):
        parts += section(module, import_module(module).__all__)
    parts += section("espy.errors", ["needs_extra", "ungroup"])
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
