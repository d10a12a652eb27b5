"""The tool calls that earlier runs made and this run has not yet met.

While one of these is left, a new call of the same tool may be that very side effect over again, in a run
whose requests have changed.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from espy._replay import keys
from espy._replay.entries import Entry
from espy._values.messages import Message, ToolCall


@attrs.frozen
class Effect:
    """A recorded tool call.

    Attributes:
        call: A digest of the model's call, with its id.
        intent: A digest of the tool, its arguments and the prompt that it served. Version 1 has none.
        seconds: How far into its run it started.
    """

    key: str
    tool: str
    call: str | None
    intent: str | None
    seconds: float


class UnmetEffects:
    """Is given each record in turn, and then told of each tool call that this run meets."""

    def __init__(self) -> None:
        self._by_tool: defaultdict[str, dict[str, Effect]] = defaultdict(dict)
        self._tool_of: dict[str, str] = {}
        self._inside: defaultdict[str, list[str]] = defaultdict(list)  # For each step, the steps in it.
        self._calls_of_this_run: Counter[str] = Counter()
        # A start record of version 1 doesn't say what it belongs to. These work that out from the order.
        self._unstarted_calls: defaultdict[str, deque[str]] = defaultdict(deque)
        self._unfinished: dict[str, str] = {}

    # Loading

    def load(self, record: Mapping[str, Any], entry: Entry) -> None:
        kind = record["kind"]
        key = record["key"]
        if "within" in record:
            self._inside[record["within"]].append(key)
        if kind == "start" and "call" in record:
            self._add(Effect(key, record["tool"], record["call"], record["intent"], float(record["at"])))
        elif kind == "start":
            self._load_version_1_start(key, record.get("tool", ""))
        elif kind == "reply" and "v" not in record:
            for call in entry.value.tool_calls:
                self._unstarted_calls[call.name].append(keys.of_call("", call))
        elif kind == "result" and self._unfinished.pop(key, None) and not entry.spent.usage.requests:
            self._inside.pop(key, None)  # It called no model, so the calls meanwhile ran beside it.

    def _load_version_1_start(self, key: str, tool: str) -> None:
        for outer_key, outer_tool in self._unfinished.items():
            if outer_tool != tool:
                self._inside[outer_key].append(key)
        self._unfinished[key] = tool
        calls = self._unstarted_calls[tool]
        self._add(Effect(key, tool, calls.popleft() if calls else None, None, 0.0))

    def _add(self, effect: Effect) -> None:
        self._by_tool[effect.tool][effect.key] = effect
        self._tool_of[effect.key] = effect.tool

    # Running

    def any_left(self) -> bool:
        return any(self._by_tool.values())

    def of_tool(self, tool: str) -> list[Effect]:
        return list(self._by_tool[tool].values())

    def is_taken(self, key: str) -> bool:
        """Whether this is a recorded call that the run has already met."""
        return key in self._tool_of and key not in self._by_tool[self._tool_of[key]]

    def meet(self, key: str) -> None:
        if key in self._tool_of:
            self._by_tool[self._tool_of[key]].pop(key, None)

    def meet_inside(self, key: str) -> None:
        """This step will not run again, so the calls that were made inside it will not turn up."""
        for inner in self._inside.pop(key, ()):
            self.meet(inner)
            self.meet_inside(inner)

    def note_call(self, call: str) -> None:
        self._calls_of_this_run[call] += 1

    def finished_in(self, messages: Sequence[Message]) -> set[str]:
        """The keys of the calls whose results a conversation brought with it, as a loaded agent does."""
        brought = _answered_calls(messages) - self._calls_of_this_run
        found = set()
        for effects in self._by_tool.values() if brought else ():
            for effect in list(effects.values()):
                if effect.call is not None and brought[effect.call] > 0:
                    brought[effect.call] -= 1
                    found |= self._with_inner(effect.key)
        return found

    def _with_inner(self, key: str) -> set[str]:
        found = set()
        todo = [key]
        while todo:
            step = todo.pop()
            if step not in found:
                found.add(step)
                todo += self._inside.get(step, ())
        return found


def _answered_calls(messages: Sequence[Message]) -> Counter[str]:
    """How often each call stands in the conversation with its result. Some models reuse their ids."""
    unanswered: dict[str | None, ToolCall] = {}
    answered: Counter[str] = Counter()
    for message in messages:
        unanswered |= {call.id: call for call in message.tool_calls}
        if message.tool_call_id in unanswered:
            answered[keys.of_call("", unanswered.pop(message.tool_call_id))] += 1
    return answered
