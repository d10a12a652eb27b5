"""Parses espionox's notation for a `Function`: a set of arguments for a model to fill in, with no code."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import attrs

from espy._tools.tool import NAME
from espy._values.request import Schema

if TYPE_CHECKING:
    from espy._tools.types import Shape

_TYPES = {"string": str, "integer": int, "int": int, "number": float, "bool": bool, "boolean": bool}
# A token is a word, a quoted text or any other single character.
_TOKEN = re.compile(
    r"""\s*(?:(?P<word>[\w-]+)|(?P<quoted>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\S|$)""", re.DOTALL
)
MAX_LENGTH = 100_000


@attrs.frozen
class Parameter:
    """One parameter of a `Function`. `kind` is its Python type."""

    name: str
    kind: Any
    required: bool
    description: str | None = None


@attrs.frozen
class Function:
    """A name, a description and parameters, for `function_completion`. `Function.parse` makes one."""

    name: str
    description: str
    _params: tuple[Parameter, ...]

    @classmethod
    def parse(cls, text: str) -> Function:
        """Read espionox's notation, where `!` means required.

        `weather(city!: string, unit: enum('C' | 'F'), days: integer, wind: bool)
        where i am 'Get a forecast' city is 'A city name'`

        Raises:
            ValueError: It doesn't parse. The message gives the position.
        """
        if len(text) > MAX_LENGTH:
            raise ValueError(f"A Function's text is limited to {MAX_LENGTH:,} characters.")
        return _Parser(text).function()

    @functools.cached_property
    def _shape(self) -> Shape:
        from espy._tools.types import Shape, field, record

        fields = {p.name: field(p.kind, required=p.required, description=p.description) for p in self._params}
        return Shape(record("Arguments", fields))

    @functools.cached_property
    def schema(self) -> Schema:
        """What the model is shown."""
        return Schema(self.name, self.description, self._shape.schema)

    @property
    def args(self) -> dict[str, Any]:
        """The JSON Schema of each parameter, by name."""
        return dict(self.schema.parameters["properties"])

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Check a model's arguments and return them, or raise `ValueError`."""
        return dict(self._shape.validate(dict(arguments)))


class _Parser:
    """Reads the notation from left to right. `token` is the next token, and is empty at the end."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.end = 0
        self.advance()

    def advance(self) -> None:
        match = _TOKEN.match(self.text, self.end)
        assert match is not None
        self.word = match["word"]
        self.quoted = match["quoted"]
        self.token = match.group().lstrip()
        self.end = match.end()
        self.start = self.end - len(self.token)

    def fail(self, expected: str) -> NoReturn:
        line = self.text.count("\n", 0, self.start) + 1
        column = self.start - self.text.rfind("\n", 0, self.start)
        found = f"{self.token!r:.40}" if self.token else "the end"
        raise ValueError(
            f"Cannot parse the Function at position {self.start} (line {line}, column {column}): "
            f"expected {expected}, but found {found}."
        )

    def accept(self, token: str) -> bool:
        """Move past the next token if it is this one, and say whether it was."""
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(repr(token))

    def name(self, expected: str, valid: object) -> str:
        """Read a word. If there is none, or `valid` is false, fail and say what was `expected`."""
        word = self.word
        if not (word and valid):
            self.fail(expected)
        self.advance()
        return word

    def string(self) -> str:
        quoted = self.quoted
        if not quoted or re.search("[\ud800-\udfff]", quoted):
            self.fail("a quoted text")
        self.advance()
        return re.sub(r"""\\(['"\\])""", r"\1", quoted[1:-1])

    def function(self) -> Function:
        name = self.name("a name of 1 to 64 letters, digits, '_' or '-'", NAME.fullmatch(self.token))
        params = self.parameters()
        description = self.descriptions(params)
        return Function(name, description, tuple(params.values()))

    def parameters(self) -> dict[str, Parameter]:
        self.expect("(")
        params: dict[str, Parameter] = {}
        while not self.accept(")"):
            key = self.name("a new parameter's name", self.token not in params)
            required = self.accept("!")
            self.expect(":")
            params[key] = Parameter(key, self.kind(), required)
            if not self.accept(",") and self.token != ")":
                self.fail("',' or ')'")
        return params

    def descriptions(self, params: dict[str, Parameter]) -> str:
        """Read the `where` clause. Describe the `params` in place, and return the function's description."""
        description = ""
        if self.token:
            self.expect("where")
        while self.token:
            subject = self.name(
                "'i am' or a parameter's name", self.token in params or self.token in ("i", "I")
            )
            if subject in ("i", "I") and (subject not in params or self.token == "am"):
                self.expect("am")
                description = self.string()
            else:
                self.expect("is")
                params[subject] = attrs.evolve(params[subject], description=self.string())
            self.accept(",")
        return description

    def kind(self) -> Any:
        if not self.accept("enum"):
            return _TYPES[self.name("string, integer, number, bool or enum", self.token in _TYPES)]
        self.expect("(")
        choices = [self.string()]
        while self.accept("|"):
            choices.append(self.string())
        self.expect(")")
        return Literal[tuple(choices)]
