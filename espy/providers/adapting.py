"""Rewrites a request for a server that ignores or refuses a part of it. The engine's request is unchanged."""

from __future__ import annotations

import json
from typing import Any

import attrs

from espy._values.memo import memo_of
from espy._values.messages import Message
from espy._values.request import Request, Schema

_MOST_EXPANSIONS = 1000  # Definitions that refer to each other can expand to any size.


def forces_a_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def with_choice_in_words(request: Request) -> Request:
    """For a server that ignores `tool_choice`: offer only the tools that may be called, and ask for one."""
    choice = request.tool_choice
    if choice in (None, "auto"):
        return request
    if choice == "none":  # A model that sees the tools would still write calls, as text.
        return attrs.evolve(request, tools=(), tool_choice=None)
    tools = request.tools
    if choice != "required":
        tools = tuple(tool for tool in tools if tool.name == choice)
    # "required" at most stops the model from ending before a call. Unless asked for one, it keeps talking.
    wanted = f"the {tools[0].name} tool" if len(tools) == 1 else "one of the tools"
    messages = _ending_with(request.messages, f"Call {wanted} now.")
    return attrs.evolve(request, messages=messages, tools=tools, tool_choice="required")


def _ending_with(messages: tuple[Message, ...], note: str) -> tuple[Message, ...]:
    if not messages or messages[-1].role != "user":
        return (*messages, Message("user", note))
    # Some chat templates refuse two user turns in a row.
    last = messages[-1]
    content = f"{last.content}\n\n{note}" if isinstance(last.content, str) else (*last.content, note)
    return (*messages[:-1], attrs.evolve(last, content=content))


def with_schema_in_words(request: Request, *, enforced: bool) -> Request:
    """Show the output's schema in the system prompt. With `enforced`, the server is sent it as well."""
    output = request.output
    if output is None:
        return request
    ask = f"Answer in JSON that fits this schema. {output.description}".strip()
    schema = json.dumps(output.parameters, ensure_ascii=False)
    system = f"{request.system or ''}\n\n{ask}\n{schema}".lstrip("\n")
    return attrs.evolve(request, system=system, output=output if enforced else None)


def with_system_as_message(request: Request) -> Request:
    """For a model that has no system role. Its wire then sends each system message as the user's."""
    if not request.system:
        return request
    return attrs.evolve(request, system=None, messages=(Message("system", request.system), *request.messages))


def without_references(request: Request) -> Request:
    """For a server that drops `$ref` from a tool's parameters: write each definition out where it is used."""
    return attrs.evolve(request, tools=tuple(map(_expanded, request.tools)))


def _expanded(tool: Schema) -> Schema:
    memo = memo_of(tool)
    if "expanded" not in memo:
        root = tool.parameters
        definitions = {
            f"#/{key}/{name}": each
            for key in ("$defs", "definitions")
            for name, each in root.get(key, {}).items()
        }
        body = {key: value for key, value in root.items() if key not in ("$defs", "definitions")}
        memo["expanded"] = attrs.evolve(tool, parameters=_Expander(definitions).expand(body, ()))
    expanded: Schema = memo["expanded"]
    return expanded


@attrs.define
class _Expander:
    definitions: dict[str, Any]
    expansions: int = 0

    def expand(self, node: Any, entered: tuple[str, ...]) -> Any:
        """`node` with no `$ref`. One that is recursive, or leads nowhere, becomes any object."""
        if isinstance(node, list):
            return [self.expand(each, entered) for each in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return {key: self.expand(value, entered) for key, value in node.items()}
        self.expansions += 1
        target = self.definitions.get(reference)
        if not isinstance(target, dict) or reference in entered or self.expansions > _MOST_EXPANSIONS:
            target = {"type": "object"}
        beside = {key: value for key, value in node.items() if key != "$ref"}
        return self.expand({**target, **beside}, (*entered, reference))
