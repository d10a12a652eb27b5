"""What a flow did with one item, for a scorer, the page and fine-tuning."""

from __future__ import annotations

import copy
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from espy import Agent, Message, Note, ToolCall, Usage
from espy._agent.saving import load_message
from espy._engine import run as engine
from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.model_call import ModelCall
from espy._engine.tool_call import ToolRun
from espy._engine.wrappers import Wrapper
from espy._replay import keys
from espy._replay.block import NoDecorator
from espy._values.parts import Part
from espy.batch.rows import describe, encode
from espy.evals.steps import OVERRIDES, Overrides

_IS_APART: ContextVar[bool] = ContextVar("espy.apart", default=False)


def apart() -> AbstractContextManager[None]:
    """In a flow that is being evaluated, count the block's model calls as the judge's, and not the flow's.

    It is for a simulated user. Its calls are budgeted and recorded like any others.
    """
    return NoDecorator("apart", _apart())


@contextmanager
def _apart() -> Iterator[None]:
    token = _IS_APART.set(True)
    overrides = OVERRIDES.set(Overrides())  # A search must not tune the simulated user.
    try:
        yield
    finally:
        OVERRIDES.reset(overrides)
        _IS_APART.reset(token)


class Run:
    """One run of a flow on one item, as a scorer with a third parameter gets it."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self._record = record

    @cached_property
    def messages(self) -> list[Message]:
        """The conversation of the fork that the flow was given, as the flow left it."""
        return [load_message(self._record["messages"][n]) for n in self._record.get("conversation", ())]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls in those messages."""
        return [call for message in self.messages for call in message.tool_calls]

    @property
    def state(self) -> dict[str, Any]:
        """That fork's state."""
        return copy.deepcopy(dict(self._record.get("state", {})))

    @property
    def notes(self) -> list[tuple[str, dict[str, Any]]]:
        """The name and the data of each `agent.note`, those of forks and sub-agents included."""
        return [(name, data) for name, data in copy.deepcopy(self._record.get("notes", ()))]

    @property
    def usage(self) -> Usage:
        """What the run used, reused replies included."""
        return Usage.from_dict(self._record["usage"])


class Transcript(Wrapper):
    """Writes down each model call and tool call. Steps name messages by number, so each is kept once."""

    depth = -3  # Outermost, so that it sees the steps that others answer.

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._messages: list[Message] = []
        self._steps: list[dict[str, Any]] = []
        self._notes: list[Any] = []
        self._answered: list[tuple[int, RoutedRequest]] = []  # The flow's own steps that got a reply.

    # A journal counts a resumed item's earlier calls only in the meters that were made inside its block.

    @cached_property
    def own(self) -> engine.Meter:
        """What the flow used."""
        return engine.Meter()

    @cached_property
    def apart(self) -> engine.Meter:
        """What its `apart` blocks used."""
        return engine.Meter()

    def run_began(self, run: engine.Run) -> None:
        meter, other = (self.apart, self.own) if _IS_APART.get() else (self.own, self.apart)
        if meter not in run.context.meters:
            run.update(meters=(*(each for each in run.context.meters if each is not other), meter))

    def hear(self, note: Note) -> None:
        if note.name != "state":  # The engine notes each change, and a run keeps only the last state.
            self._notes.append([note.name, {name: _as_json(value) for name, value in note.data.items()}])

    def _number_of(self, message: Message) -> int:
        number = self._numbers.setdefault(keys.of_history([message]), len(self._messages))
        self._messages[number : number + 1] = [message]  # The buffer's copy of a reply has its citations.
        return number

    async def model_call(self, call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
        system = [Message("system", request.system)] if request.system else []
        sent = list(map(self._number_of, [*system, *request.messages]))
        step: dict[str, Any] = {"model": request.model.name, "request": sent}
        place = len(self._steps)
        self._steps.append(step)
        try:
            async with aclosing(send(request)) as items:
                async for item in items:
                    if isinstance(item, Response):
                        step["reply"] = self._number_of(item.message)
                        if self.own in call.context.meters and not call.context.preparing:
                            self._answered.append((place, request))
                    yield item
        except Exception as error:
            step["error"] = describe(error)
            raise

    async def tool_call(self, run: ToolRun, inner: Callable[[], Awaitable[None]]) -> None:
        step: dict[str, Any] = {"tool": run.call.name, "args": _as_json(run.args)}
        self._steps.append(step)

        async def note_result(run: ToolRun) -> None:
            step["reply"] = self._number_of(run.message())  # By now the listeners have redacted it.
            if run.replayed:
                step["replayed"] = True

        run.on_end += (note_result,)
        await inner()

    def to_dict(self, fork: Agent | None) -> dict[str, Any]:
        """Its fields in a run's record."""
        conversation = list(map(self._number_of, fork.messages if fork else ()))
        # The call behind the conversation's last reply; or if the flow asked only on forks, its last call.
        by_reply = {self._steps[place]["reply"]: (place, request) for place, request in self._answered}
        kept = [by_reply[number] for number in conversation if number in by_reply]
        last_step, last = next(reversed(kept or self._answered), (None, None))
        fields = {
            "steps": self._steps,
            "last_step": last_step,
            "tools": last and [[each.name, each.description, each.parameters] for each in last.functions],
            "conversation": conversation,
            "messages": list(map(_without_echo, self._messages)),
            "state": fork and _as_json(dict(fork.state)),
            "notes": self._notes,
        }
        return {name: value for name, value in fields.items() if value or value == 0}


def _without_echo(message: Message) -> dict[str, Any]:
    return {name: value for name, value in message.to_dict().items() if name != "echo"}


def _as_json(value: Any) -> Any:
    try:
        return json.loads(encode(value))
    except (TypeError, ValueError):
        return repr(value)


def for_fine_tuning(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's conversation in OpenAI's chat form, as the model saw it for its last reply."""
    numbers = record.get("conversation", ())
    if "last_step" in record:
        step = record["steps"][record["last_step"]]
        numbers = [*step["request"], step["reply"]]
    tools = [
        {"type": "function", "function": {"name": name, "description": about, "parameters": parameters}}
        for name, about, parameters in record.get("tools", ())
    ]
    messages = [_chat_message(load_message(record["messages"][number])) for number in numbers]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _chat_message(message: Message) -> dict[str, Any]:
    content = message.content if isinstance(message.content, str) else _chat_parts(message.content)
    chat: dict[str, Any] = {"role": message.role, "content": content}
    if message.role == "tool":
        chat["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        chat["content"] = content or None
        chat["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.args, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    return chat


def _chat_parts(parts: Sequence[Part]) -> list[dict[str, Any]]:
    from espy.providers.wires.chat import chat_part

    return list(map(chat_part, parts))
