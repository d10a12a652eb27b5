"""The tools that an agent has, and which of them may be offered."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from typing import Any, Protocol, TypeAlias

from espy.runs import current
from espy.tools import Tool


class Toolkit(Protocol):
    """Anything with `.tools`. It can stand in `tools=` itself."""

    @property
    def tools(self) -> Iterable[Callable[..., Any]]: ...


ToolLike: TypeAlias = Callable[..., Any] | Toolkit
Tools: TypeAlias = ToolLike | Iterable["Tools"]


def _flatten(tools: Any) -> Iterator[Tool[..., Any]]:
    if isinstance(tools, Tool):
        yield tools
    elif hasattr(tools, "as_tool"):
        raise TypeError("To use an agent as a tool, pass agent.as_tool().")
    elif not inspect.isroutine(tools) and not isinstance(tools, type) and hasattr(tools, "tools"):
        yield from _flatten(tools.tools)
    elif isinstance(tools, Iterable) and not isinstance(tools, str | bytes | Mapping | type):
        for each in tools:
            yield from _flatten(each)
    else:
        yield Tool(tools)


class Toolbox(MutableSequence[Tool[..., Any]]):
    """An agent's tools: a list that also takes functions and toolkits, and refuses two tools of one name."""

    __slots__ = ("_by_name",)

    def __init__(self, tools: Tools = ()) -> None:
        self._by_name: dict[str, Tool[..., Any]]  # Shared with copies, so replaced and never changed.
        if isinstance(tools, Toolbox):
            self._by_name = tools._by_name
        else:
            self._fill(tools)

    def get(self, name: str) -> Tool[..., Any] | None:
        """The tool with this name."""
        return self._by_name.get(name)

    def offered(self) -> list[Tool[..., Any]]:
        """The tools that a model may be offered here: none inside a `ToolStart` listener.

        Raises:
            ValueError: This is a speculative fork, and a tool is not `repeatable`.
        """
        run = current()
        return offer(self, toolless=bool(run and run.toolless), speculative=bool(run and run.speculative))

    def __getitem__(self, index: Any) -> Any:
        return self._by_name[index] if isinstance(index, str) else list(self)[index]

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
        return iter(self._by_name.values())

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Toolbox | list | tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"Toolbox({list(self._by_name)})"

    def _fill(self, tools: Any) -> None:
        by_name: dict[str, Tool[..., Any]] = {}
        for each in _flatten(tools):
            if each.name in by_name:
                raise ValueError(f"Two tools are named {each.name!r}. Rename one with tool(fn, name=...).")
            by_name[each.name] = each
        self._by_name = by_name


def offer(tools: Iterable[Tool[..., Any]], *, toolless: bool, speculative: bool) -> list[Tool[..., Any]]:
    offered = [] if toolless else list(tools)
    if speculative and (risky := [each.name for each in offered if not each.repeatable]):
        raise ValueError(
            f"{', '.join(risky)} may have side effects, and this fork is speculative (a vote's sample or "
            "a branch of a search). Mark the tool @tool(repeatable=True) if running it twice is harmless, or "
            "run it after the flow."
        )
    return offered
