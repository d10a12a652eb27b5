"""The tools that an agent has, and which of them may be offered."""

from __future__ import annotations

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from types import FunctionType
from typing import Any, Protocol, TypeAlias, cast

import attrs

from espy._engine.run import Run, current
from espy._tools.tool import NAME, Tool, is_enabled
from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.request import Schema


class Toolkit(Protocol):
    """Anything with `.tools`. It can stand in `tools=` itself."""

    @property
    def tools(self) -> Iterable[Callable[..., Any]]: ...


ToolLike: TypeAlias = Callable[..., Any] | Toolkit
Tools: TypeAlias = ToolLike | Iterable["Tools"]


def _flatten(tools: Iterable[Any], found: list[Any]) -> list[Any]:
    for each in tools:
        if (type(each) is FunctionType and NAME.fullmatch(each.__name__)) or isinstance(each, Tool):
            found.append(each)
        elif inspect.isroutine(each) or isinstance(each, type | str | bytes | Mapping):
            found.append(Tool(cast(Any, each)))  # If it is no function, Tool says so.
        elif hasattr(each, "as_tool"):
            raise TypeError("To use an agent as a tool, pass agent.as_tool().")
        elif hasattr(each, "tools") or isinstance(each, Iterable):
            _flatten(getattr(each, "tools", each), found)
        else:
            found.append(Tool(each))
    return found


class Toolbox(MutableSequence[Tool[..., Any]]):
    """An agent's tools: a list that also takes functions and toolkits, and refuses two tools of one name."""

    __slots__ = ("_by_name",)

    def __init__(self, tools: Tools = ()) -> None:
        # Copies share this dict, so a change replaces it. A plain function in it becomes a Tool only at
        # first use, which keeps it cheap to build an agent for each request.
        self._by_name: dict[str, Any]
        if type(tools) is Toolbox:
            self._by_name = tools._by_name
        else:
            self._fill(tools)

    def get(self, name: str) -> Tool[..., Any] | None:
        """The tool with this name."""
        found = self._by_name.get(name)
        if type(found) is FunctionType:
            found = Tool(found, name=name)
            self._by_name[name] = found
        return cast("Tool[..., Any] | None", found)

    def offered(self) -> list[Tool[..., Any]]:
        """The tools that a model may be offered here: the enabled ones, and none in a `ToolStart` listener.

        Raises:
            ValueError: This is a speculative fork, and a tool is not `repeatable`.
        """
        run = current()
        return offer(self, run) if run else [each for each in self if each.enabled is None]

    def __getitem__(self, index: Any) -> Any:
        return {each.name: each for each in self}[index] if isinstance(index, str) else list(self)[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        tools = list(self)
        tools[index] = value
        self._fill(tools)

    def __delitem__(self, index: int | slice) -> None:
        tools = list(self)
        del tools[index]
        self._fill(tools)

    def insert(self, index: int, value: ToolLike) -> None:
        self[index:index] = [value]

    def append(self, value: ToolLike) -> None:
        self._fill([self, value])

    def extend(self, values: Tools) -> None:
        self._fill([self, values])

    def __contains__(self, value: object) -> bool:
        return any(value in (each, each.name, each.__wrapped__) for each in self)

    def index(self, value: Any, start: int = 0, stop: int = sys.maxsize) -> int:
        return [value in (each, each.name, each.__wrapped__) for each in self].index(True, start, stop)

    def __len__(self) -> int:
        return len(self._by_name)

    def __iter__(self) -> Iterator[Tool[..., Any]]:
        if FunctionType in map(type, self._by_name.values()):
            return filter(None, map(self.get, self._by_name))
        return iter(self._by_name.values())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Toolbox | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"Toolbox({list(self._by_name)})"

    def _fill(self, tools: Any) -> None:
        found = _flatten(tools if type(tools) in (list, tuple) else [tools], [])
        names = [each.__name__ if type(each) is FunctionType else each.name for each in found]
        by_name = dict(zip(names, found, strict=True))
        if len(by_name) < len(names):
            [(name, _)] = Counter(names).most_common(1)
            raise ValueError(f"Two tools are named {name!r}. Rename one with tool(fn, name=...).")
        self._by_name = by_name


def offer(tools: Iterable[Tool[..., Any]], run: Run) -> list[Tool[..., Any]]:
    """The tools to offer a model. A speculative fork refuses any that may have a side effect."""
    context = run.context
    offered = [] if context.no_tools else [each for each in tools if is_enabled(each, run.agent)]
    risky = [each.name for each in offered if not each.repeatable] if context.speculative else []
    if risky:
        raise ValueError(
            f"{', '.join(risky)} may have side effects, and this fork is speculative (a vote's sample or "
            "a branch of a search). Mark the tool @tool(repeatable=True) if running it twice is harmless, or "
            "run it after the flow."
        )
    return offered


def with_offer(reply: Message, tools: Iterable[Schema]) -> Message:
    """`reply`, with each of its calls saying which tools the model was offered."""
    if not reply.tool_calls:
        return reply
    names = tuple([tool.name for tool in tools])
    calls = [ToolCall(c.id, c.name, c.args, malformed=c.malformed, offered=names) for c in reply.tool_calls]
    marked = attrs.evolve(reply, tool_calls=calls)
    memo_of(marked).update(response=memo_of(reply).get("response", {}))
    return marked
