"""The tool loop in plain text, for models with no native tool calls."""

from __future__ import annotations

import ast
import itertools
import json
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs

from espy._actions.react import loop
from espy._engine.toolbox import with_offer
from espy._tools.tool import Tool
from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.request import Request, Schema
from espy.errors import IncompleteReplyError

if TYPE_CHECKING:
    from espy._agent.agent import Agent

_FORMAT = """\
To use a tool, write exactly this, then stop:

Thought: what to do next
Action: the tool's name, one of {names}
Action Input: its arguments, as a JSON object

The result comes back as "Observation:". One tool at a time. When you know the answer, write:

Thought: I know the answer
Final Answer: the answer"""

_MARKER = re.compile(
    r"[ \t>#*_-]{0,8}(?:\d{1,2}[.)] ?)?[*_]{0,2}"
    r"(thought|action[ _]?input|action|observation|final[ _]?answer)"
    r" ?\d{0,2}[*_ ]{0,3}[:\uff1a](?:\*\*|__)?",
    re.IGNORECASE,
)
_INLINE = re.compile(r"(?<=[^\s*_])[ \t]{1,8}(?=(?:Action Input|Action|Observation|Final Answer):)")
_FENCE = re.compile(r"\s*(```|~~~)")
_LONGEST_LITERAL = 20_000  # Python's own parser is not made for large input.


class _Unreadable(Exception):
    pass


async def react_text(agent: Agent, *, max_steps: int = 25) -> str:
    """`react` in the Thought / Action / Action Input / Observation format. Returns the final answer.

    The buffer gets ordinary tool calls and results, so it fires the same events, pauses in the same way
    and can go on under `react`. A reply that cannot be read goes back with the reason, and costs a step.
    """
    shown: list[Schema] = []  # The tools of the latest request, as its listeners left them.

    def rewrite(request: Request) -> Request:
        shown[:] = request.functions
        at_provider = tuple(request.provider_tools)
        system = "\n\n".join(filter(None, (request.system, _instructions(request.functions))))
        messages = tuple(map(_in_words, request.messages))
        hints = {"stop": ["\nObservation:"]}
        return attrs.evolve(request, system=system, messages=messages, tools=at_provider, hints=hints)

    async def step() -> Message | None:
        reply = await agent.complete(tools=agent.tools, rewrite=rewrite)
        if reply.tool_calls:  # The server has parsed them already.
            return with_offer(reply, shown)
        names = {schema.name for schema in shown}
        tools = [tool for tool in agent.tools if tool.name in names]
        try:
            return with_offer(_read(reply, tools, f"call_{len(agent.messages)}"), shown)
        except _Unreadable as reason:
            agent.messages.push(attrs.evolve(reply, content=_split(reply.text)[1], echo=None), transient=True)
            agent.messages.push(f"I could not read that: {reason}. {_format(tools)}", transient=True)
            return None

    return await loop(agent, step, "react_text", max_steps)


def _format(tools: Sequence[Tool[..., Any] | Schema]) -> str:
    return _FORMAT.format(names=", ".join(tool.name for tool in tools) or "none")


def _instructions(tools: Sequence[Schema]) -> str:
    lines = []
    for tool in tools:
        shared = {"$defs": tool.parameters["$defs"]} if "$defs" in tool.parameters else {}
        arguments = json.dumps(tool.parameters.get("properties", {}) | shared, ensure_ascii=False)
        lines.append(f"- {tool.name}: {tool.description}\n  Arguments: {arguments}")
    return "\n".join(["You have these tools:", *lines, "", _format(tools)])


def _in_words(message: Message) -> Message:
    """A call or a result as text. It is kept, so that it too is encoded only once."""
    if not (message.tool_calls or message.role == "tool"):
        return message
    if (words := memo_of(message).get("react_text")) is None:
        if message.role == "tool":
            text = f"Observation: {message.text}"
            attached = message.images + message.files
            words = Message("user", [text, *attached] if attached else text)
            memo_of(words)["observation"] = True
        else:
            lines = [f"Thought: {message.text}"] if message.text else []
            for call in message.tool_calls:
                lines += [
                    f"Action: {call.name}",
                    f"Action Input: {json.dumps(call.args, ensure_ascii=False)}",
                ]
            words = Message("assistant", "\n".join(lines))
        memo_of(message)["react_text"] = words
    assert isinstance(words, Message)
    return words


def _split(text: str) -> tuple[list[tuple[str, str]], str]:
    """The reply's (marker, text) sections, and the reply itself, both cut at an invented observation."""
    text = re.sub(r"\A\s*<think>.*?</think>", "", text, flags=re.DOTALL).strip()
    if wrapped := re.fullmatch(
        r"```\w*\r?\n(?=\s*(?:Thought|Action|Final Answer))(.*?)(?:```)?", text, re.DOTALL
    ):
        text = wrapped[1]
    sections: list[tuple[str, list[str]]] = [("thought", [])]
    kept: list[str] = []
    fenced = False
    for whole in text.split("\n"):
        # Small models run markers into one line; but an answer, a fence and an argument are left alone.
        plain = not (fenced or sections[-1][0] in ("finalanswer", "actioninput"))
        for line in _unfold(whole) if plain else [whole]:
            marker = None if fenced or sections[-1][0] == "finalanswer" else _MARKER.match(line)
            if marker:
                name = re.sub("[ _]", "", marker[1].lower())
                if name == "observation" and any(kind == "action" for kind, _ in sections):
                    return [(kind, "\n".join(lines).strip()) for kind, lines in sections], "\n".join(kept)
                sections.append((name, []))
            rest = line[marker.end() :] if marker else line
            sections[-1][1].append(rest)
            kept.append(line)
            fenced ^= bool(_FENCE.match(rest)) and rest.count("```") != 2
    return [(kind, "\n".join(lines).strip()) for kind, lines in sections], text


def _unfold(line: str) -> list[str]:
    parts: list[str] = []
    while not re.match(r"\W{0,8}(?:Action Input|Final Answer)", line) and len(parts) < 4:
        if not (gap := _INLINE.search(line)):
            break
        parts.append(line[: gap.start()])
        line = line[gap.end() :]
    return [*parts, line]


def _read(reply: Message, tools: Sequence[Tool[..., Any]], call_id: str) -> Message:
    sections, _ = _split(reply.text)
    for index, (kind, body) in enumerate(sections):
        if kind == "finalanswer" and body:
            return attrs.evolve(reply, content=body, echo=None)
        if kind != "action" or re.fullmatch(
            r"\W*(none|n/?a|no action\b.*)\W*", body, re.IGNORECASE | re.DOTALL
        ):
            continue
        rest = itertools.takewhile(lambda section: section[0] != "action", sections[index + 1 :])
        given = next((text for name, text in rest if name == "actioninput"), None)
        if reply.finish_reason == "length" and not any(k != "actioninput" for k, _ in sections[index + 1 :]):
            raise IncompleteReplyError("max_tokens cut off an action, so it was not run. Raise it.")
        if re.fullmatch(r"\W*final[ _]?answer\W*", body, re.IGNORECASE) and given:
            return attrs.evolve(reply, content=given, echo=None)
        thought = "\n".join(text for _, text in sections[:index] if text)
        call = ToolCall(call_id, *_call(body, given, tools))
        return attrs.evolve(reply, content=thought, tool_calls=[call], finish_reason="tool_calls", echo=None)
    raise _Unreadable("it has neither an 'Action:' nor a 'Final Answer:'")


def _call(action: str, given: str | None, tools: Sequence[Tool[..., Any]]) -> tuple[str, dict[str, Any]]:
    by_name = {tool.name.lower(): tool for tool in tools} | {tool.name: tool for tool in tools}
    if "{" in action and isinstance(blob := _value(action), dict) and given is None:
        name = blob.get("action", blob.get("name", blob.get("tool")))
        if isinstance(name, str) and name.lower() in by_name:
            arguments = blob.get("action_input", blob.get("arguments", blob.get("args", {})))
            action, given = name, json.dumps(arguments)
    words = re.match(r"\W*(?:(?:use|call) (?:the )?\W?)?([\w-]+)(.*)", action, re.IGNORECASE | re.DOTALL)
    if words is None:
        raise _Unreadable("'Action:' names no tool")
    tool = by_name.get(words[1]) or by_name.get(words[1].lower())
    if given is None and (
        inline := re.match(r"[`* ]*(?:\((.*)\)|\[(.*)\]|:? *(\{.*\}))", words[2], re.DOTALL)
    ):
        given = inline[inline.lastindex or 0]
    if tool is None:  # Running it tells the model which tools there are.
        return words[1][:64], {}
    return tool.name, _arguments(given or "", tool)


def _arguments(text: str, tool: Tool[..., Any]) -> dict[str, Any]:
    required = tool.parameters.get("required") or []
    if re.fullmatch(r"\W*(?:none|null|n/?a)?\W*", text, re.IGNORECASE) and not (required and text):
        if not required:
            return {}
        raise _Unreadable("the 'Action Input:' is missing")
    value = _value(text)
    if isinstance(value, dict):
        return value
    if keywords := _keywords(text, tool):
        return keywords
    single = required if len(required) == 1 else list(tool.args)
    if len(single) != 1 or text.lstrip("`\n ").startswith(("{", "json\n")):
        raise _Unreadable(f"the 'Action Input:' of {tool.name} must be a valid JSON object")
    if tool.args.get(single[0], {}).get("type") == "string" and not isinstance(value, str):
        value = None
    return {single[0]: _unfenced(text) if value is None else value}


def _unfenced(text: str) -> str:
    fenced = re.match(r"```(?:\w*\r?\n)?(.*?)```|`([^`]*)`\Z", text, re.DOTALL)
    return fenced[fenced.lastindex or 0].strip() if fenced else text


def _value(text: str) -> Any:
    """JSON, or a Python literal, with any chatter after an object ignored; `None` if it is neither."""
    text = _unfenced(text)
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        return _checked(value) if isinstance(value, dict) or end == len(text) else None
    except (ValueError, RecursionError):
        return _literal(text[: text.rfind("}") + 1] if text.startswith("{") else text)


def _keywords(text: str, tool: Tool[..., Any]) -> dict[str, Any] | None:
    """`a=1, b="x"`, as a dict."""
    found = _literal(f"f({_unfenced(text)})", call=True)
    return found if found and found.keys() <= tool.args.keys() else None


def _literal(text: str, *, call: bool = False) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            node: Any = ast.parse(text if len(text) <= _LONGEST_LITERAL else "", mode="eval").body
        if call:
            return None if node.args else _checked({k.arg: ast.literal_eval(k.value) for k in node.keywords})
        return _checked(ast.literal_eval(node))
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError, OverflowError):
        return None


def _checked(value: Any) -> Any:
    """The value as plain JSON that any wire can send back, or a `ValueError`."""
    from pydantic_core import from_json

    return from_json(json.dumps(value, allow_nan=False))
