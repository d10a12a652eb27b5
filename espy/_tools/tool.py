"""Functions that a model may call."""

from __future__ import annotations

import copy
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack, cast, overload

import anyio
import attrs
from typing_extensions import ParamSpec, TypeVar

from espy._tools.json_schema import Mismatch, drop_nulls
from espy._tools.threads import run_in_thread
from espy._values.request import Schema
from espy.errors import ToolError

if TYPE_CHECKING:
    from espy._tools.signatures import Signature

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

_signatures: weakref.WeakKeyDictionary[Any, dict[bool, Signature]] = weakref.WeakKeyDictionary()


class HiddenArgument:
    """The base of `ToolContext`. A parameter of such a type is filled in by espy, and not by the model."""

    __slots__ = ()


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    return_direct: bool
    timeout: float | None
    repeatable: bool
    approval: bool | Callable[..., Any] | None
    shield: bool
    sequential: bool
    enabled: Callable[[Any], object] | None
    parameters: dict[str, Any] | Callable[[], dict[str, Any]] | None


def legal_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name.strip("<>"))[:64] or "tool"


@attrs.define
class _Definition:
    """What a tool was given, apart from its public attributes.

    Attributes:
        names: The local classes where it was defined, which its annotations may name.
        handoff: The agent that it hands the conversation to, if it does.
    """

    description: str | None
    parameters: dict[str, Any] | Callable[[], dict[str, Any]] | None
    names: Mapping[str, Any] = attrs.field(factory=dict)
    resumable: bool = False
    handoff: Any = None


class Tool(Generic[P, R]):
    """A function that a model may call, and that can still be called directly. `tool` makes one.

    Args:
        fn: Any sync or async callable. Its schema is built at first use.
        name: What the model calls it; by default the function's name.
        description: By default from the docstring, as the parameters' descriptions are.
        return_direct: Whether its result ends the tool loop, as the answer.
        timeout: Seconds after which the model is told that it timed out.
        repeatable: Whether running it twice is harmless.
        approval: Whether each call pauses until it is approved, on any agent. A sync or async function
            decides for each call, and gets the validated arguments that it names, as keywords.
        shield: Whether a call that has started finishes, even if its action is cancelled or times out.
        sequential: Whether its calls wait for the sequential calls before them in the reply.
        enabled: A sync function of the agent. The tool is offered, and can run, only while that is true.
        parameters: A ready JSON Schema, or a function that makes one, in place of the signature's.
            `fn` then gets the model's JSON as keywords, checked only for the required ones.
    """

    def __init__(
        self,
        fn: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        return_direct: bool = False,
        timeout: float | None = None,
        repeatable: bool = False,
        approval: bool | Callable[..., Any] | None = None,
        shield: bool = False,
        sequential: bool = False,
        enabled: Callable[[Any], object] | None = None,
        parameters: dict[str, Any] | Callable[[], dict[str, Any]] | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"A tool is a function or a toolkit, not {fn!r:.80}.")
        if name is None:
            source = getattr(fn, "func", fn) if isinstance(fn, functools.partial) else fn
            name = legal_name(getattr(source, "__name__", type(source).__name__))
        elif not NAME.fullmatch(name):
            raise ValueError(f"A tool's name is 1 to 64 letters, digits, '_' or '-'; not {name!r:.80}.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"A tool's timeout is a number of seconds above 0, not {timeout!r}.")
        if not (enabled is None or callable(enabled)) or inspect.iscoroutinefunction(enabled):
            raise TypeError(f"enabled is a sync function of the agent, not {enabled!r:.80}.")
        # A tool that is wrapped in a partial, a decorator or another tool keeps its guards.
        inner = _tool_inside(fn)
        if approval is None:
            approval = inner.approval if inner else False
        elif not (isinstance(approval, bool) or callable(approval)):
            raise TypeError(f"approval is True, False or a function of the arguments, not {approval!r:.80}.")
        self.name = name
        self.return_direct = return_direct
        self.timeout = timeout
        self.repeatable = repeatable
        self.approval: bool | Callable[..., Any] = approval
        self.shield = shield
        self.sequential: bool = sequential or bool(inner and inner.sequential)
        self.enabled: Callable[[Any], object] | None = enabled or (inner.enabled if inner else None)
        self.__wrapped__ = fn
        self.__name__ = name
        self.__doc__ = fn.__doc__
        self._definition = _Definition(description, parameters)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """As a method, each instance gets a tool of its own, without `self` in its schema."""
        if instance is None or not hasattr(self.__wrapped__, "__get__"):
            return self
        bound = copy.copy(self)
        bound.__wrapped__ = self.__wrapped__.__get__(instance, owner)
        for cached in ("schema", "_signature"):
            vars(bound).pop(cached, None)
        return bound

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    @functools.cached_property
    def schema(self) -> Schema:
        """What the model is shown."""
        given = self._definition.parameters
        description = self._definition.description
        if given is None:
            given = self._signature.shape.schema
            description = self._signature.description if description is None else description
        parameters = {"type": "object", "properties": {}, **(given() if callable(given) else given)}
        if description is None:
            description = inspect.getdoc(self) or ""
        return Schema(self.name, description, parameters)

    @property
    def description(self) -> str:
        """What the model is told that it does."""
        given = self._definition.description
        return self.schema.description if given is None else given

    @property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of its arguments."""
        return self.schema.parameters

    @property
    def args(self) -> dict[str, Any]:
        """The JSON Schema of each argument, by name."""
        return dict(self.parameters["properties"])

    def validate(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A model's arguments as the Python values that the function takes, or a `ValueError`."""
        if self._definition.parameters is None:
            return dict(self._signature.shape.validate(dict(arguments)))
        missing = [name for name in self.parameters.get("required") or () if name not in arguments]
        if missing:
            raise Mismatch("; ".join(f"{name}: Field required" for name in missing))
        return dict(drop_nulls(dict(arguments), self.parameters))

    async def run(self, arguments: Mapping[str, Any], context: Any = None) -> Any:
        """Validate a model's arguments and call the function, in a thread if it is sync.

        A `ToolContext` parameter gets `context`.

        Raises:
            ToolError: The arguments are wrong, or the tool timed out.
        """
        try:
            values = self.validate(arguments)
        except Mismatch as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        has_signature = self._definition.parameters is None
        args, kwargs = self._signature.bind(values, context) if has_signature else ([], values)
        if self.timeout is None:
            return await _invoke(self.__wrapped__, args, kwargs)
        with anyio.move_on_after(self.timeout):
            return await _invoke(self.__wrapped__, args, kwargs)
        raise ToolError(f"{self.name} timed out after {self.timeout:g} s: interrupted, outcome unknown")

    @functools.cached_property
    def _signature(self) -> Signature:
        from espy._tools.signatures import Signature  # It loads pydantic.

        fn = self.__wrapped__
        bound = inspect.ismethod(fn)
        cache = {}
        with suppress(TypeError):  # Not every callable can be hashed or weakly referenced.
            cache = _signatures.setdefault(getattr(fn, "__func__", fn), {})
        if bound not in cache:
            try:
                cache[bound] = Signature(fn, HiddenArgument, self._definition.names)
            except TypeError as error:
                raise TypeError(f"{self.name} cannot be a tool: {error}") from error
        return cache[bound]


def _tool_inside(fn: Any) -> Tool[..., Any] | None:
    while fn is not None and not isinstance(fn, Tool):
        fn = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__dict__", {}).get("__wrapped__")
    return cast("Tool[..., Any] | None", fn)


def is_enabled(tool: Tool[..., Any], agent: object) -> bool:
    if tool.enabled is None:
        return True
    answer = tool.enabled(agent)
    if inspect.iscoroutine(answer):  # It would always count as true.
        answer.close()
        raise TypeError(f"The `enabled` of {tool.name} must be a sync function.")
    return bool(answer)


def handoff_target(tool: Tool[..., Any]) -> Any:
    return tool._definition.handoff


def takes_context(tool: Tool[..., Any]) -> bool:
    """Whether it has a `ToolContext` parameter, through which it can change its agent."""
    return tool._definition.parameters is None and bool(tool._signature.hidden)


def context_parameters(tool: Tool[..., Any]) -> set[str]:
    return tool._signature.hidden if takes_context(tool) else set()


def is_resumable(tool: Tool[..., Any]) -> bool:
    """Whether each of its side effects is a recorded step, so that it can run again after a crash."""
    return tool._definition.resumable


async def _invoke(fn: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    if inspect.iscoroutinefunction(fn):
        return _listed(await fn(*args, **kwargs))
    result = await run_in_thread(lambda: _listed(fn(*args, **kwargs)))
    if inspect.isasyncgen(result):
        return [item async for item in result]
    return _listed(await result) if inspect.isawaitable(result) else result


def _listed(result: Any) -> Any:
    """An iterator's items as a list. A result is read several times, and an iterator only once."""
    return list(result) if isinstance(result, Iterator) and not inspect.isawaitable(result) else result


@overload
def tool(fn: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a `Tool`, as `@tool`, `@tool(repeatable=True)` or `tool(fn, name="other")`; see `Tool`."""
    names = _types_local_to_caller(inspect.currentframe())

    def make(fn: Callable[..., Any]) -> Tool[..., Any]:
        if not isinstance(fn, Tool):
            made = Tool(fn, **options)
            made._definition.names = names
            return made
        old = fn._definition
        if type(fn) is Tool:  # Change its options, and don't wrap it twice.
            attributes = ToolOptions.__annotations__.keys() - {"description", "parameters"}
            kept: Any = {key: getattr(fn, key) for key in attributes}
            kept |= {"description": old.description, "parameters": old.parameters, **options}
            made = Tool(fn.__wrapped__, **kept)
            made._definition.resumable = old.resumable
            made._definition.handoff = old.handoff
        else:
            made = Tool(fn, **options)
        made._definition.names = old.names
        return made

    return make if fn is None else make(fn)


def _types_local_to_caller(frame: FrameType | None) -> dict[str, Any]:
    """The types that are local to the function that called `frame`. A postponed annotation may name one."""
    caller = frame.f_back if frame else None
    if caller is None or caller.f_locals is caller.f_globals:
        return {}
    return {
        name: value
        for name, value in caller.f_locals.items()
        if isinstance(value, type) or hasattr(type(value), "__origin__")
    }
