"""An agent as versioned JSON."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import attrs

from espy._engine.approval import Approval, State, Waiting
from espy._engine.buffer import MessageStack
from espy._values.messages import Message, ToolCall
from espy._values.request import Model, Request
from espy._values.usage import Usage
from espy.errors import StorageError
from espy.providers.catalog import PARAMS, check_params
from espy.providers.model import CompletionModel
from espy.storage import check_format, peek_header, write_atomically

if TYPE_CHECKING:
    from espy._agent.agent import Agent

AgentT = TypeVar("AgentT", bound="Agent")
VERSION = 1
# Not extra_body, which may hold anything, a key included.
_SAVED_PARAMS = tuple(name for name in PARAMS if name != "extra_body")
DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What decoding JSON of the wrong shape raises."""


def to_dict(agent: Agent) -> dict[str, Any]:
    model = agent.model
    params = {name: value for name, value in getattr(model, "params", {}).items() if name in _SAVED_PARAMS}
    saved = {
        "format": "espy-agent",
        "version": VERSION,
        "name": agent.name,
        "system": agent.system,
        "model": {"name": model.name, "params": params, "standard": _is_standard(model)},
        "usage": agent.usage.to_dict(),
        **_dump_state(State(agent.messages, agent._all_waiting())),
    }
    result: dict[str, Any] = json.loads(json.dumps(saved))  # A copy, and proof that it is JSON.
    return result


def _is_standard(model: Model) -> bool:
    """Whether its name alone leads back to the same server."""
    if not isinstance(model, CompletionModel):
        return False
    endpoint = model._endpoint
    is_usual = endpoint._url == endpoint.provider.url and not endpoint.borrowed
    return is_usual or endpoint.provider.name == "local"


def _model_for(spec: str, params: dict[str, Any], standard: bool) -> Model:
    """A conversation with a private server must not go to the provider's because its address is gone."""
    with suppress(ValueError, TypeError):
        model = CompletionModel(spec, **params)
        if standard or not _is_standard(model):  # The environment may name the server.
            return model
    return _Missing(spec, params)


@attrs.frozen
class _Missing:
    """Stands in for a saved model that cannot be rebuilt, so that the rest of the agent still opens."""

    name: str
    params: dict[str, Any]

    async def complete(self, request: Request) -> NoReturn:
        self.stream(request)

    def stream(self, request: Request) -> NoReturn:
        raise ValueError(
            f"This agent was saved with {self.name}, which had its own address, client or code, and those "
            "are never saved. Give the model again: Agent.load(path, model=...)."
        )


def _dump_state(state: State) -> dict[str, Any]:
    kept = [message for message in state.messages if not state.messages.is_transient(message)]
    return {
        "messages": [each.to_dict() for each in kept],
        "pending": [_dump_waiting(w) for w in state.waiting],
    }


def _dump_waiting(waiting: Waiting) -> dict[str, Any]:
    saved: dict[str, Any] = {"call": waiting.call.to_dict()}
    if isinstance(waiting.decision, str):
        saved["denied"] = waiting.decision
    elif waiting.decision is not None:
        saved["approved"] = {"args": waiting.decision.args, "used": waiting.decision.used}
    if waiting.alias is not None:
        saved["alias"] = waiting.alias
    if waiting.inner is not None:
        saved["sub_agent"] = _dump_state(waiting.inner)
    return saved


def _expect(kind: Any, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, kind):
            raise TypeError(f"its {name} cannot be {value!r:.40}")


def load_message(saved: Mapping[str, Any]) -> Message:
    """A stored message, checked now so that damage doesn't first show inside a later request."""
    _expect(Mapping, message=saved)
    message = Message.from_dict(saved)
    texts = ("name", "tool_call_id", "finish_reason", "reasoning")
    _expect(str | None, **{name: getattr(message, name) for name in texts})
    _expect(str | list, content=saved["content"])
    _expect(Mapping | None, echo=message.echo)
    _expect(bool, is_error=message.is_error)
    for call in message.tool_calls:
        _expect(str | None, malformed=call.malformed)
    return message


def _load_state(saved: Mapping[str, Any]) -> State:
    _expect(list, messages=saved["messages"], pending=saved["pending"])
    messages = MessageStack(map(load_message, saved["messages"]))
    return State(messages, tuple(map(_load_waiting, saved["pending"])))


def _load_waiting(saved: Mapping[str, Any]) -> Waiting:
    decision: Approval | str | None = None
    if "denied" in saved:
        decision = str(saved["denied"])
    elif "approved" in saved:
        args, used = saved["approved"]["args"], saved["approved"]["used"]
        _expect(dict | None, args=args)
        _expect(bool, used=used)
        decision = Approval(args, used)
    inner = _load_state(saved["sub_agent"]) if "sub_agent" in saved else None
    return Waiting(ToolCall(**saved["call"]), decision, inner, str(saved.get("alias") or "") or None)


def from_dict(
    cls: type[AgentT],
    saved: Mapping[str, Any],
    model: Model | str | None,
    options: dict[str, Any],
    source: str = "The data",
) -> AgentT:
    check_format(saved, "agent", VERSION, source)
    try:
        saved = copy.deepcopy(saved)
        state, usage = _load_state(saved), Usage.from_dict(saved["usage"])
        system, name, about = saved["system"], saved["name"], saved["model"]
        spec, standard = about["name"], about["standard"] is True
        params = {key: about["params"][key] for key in _SAVED_PARAMS if key in about["params"]}
        _expect(str | None, system=system, name=name)
        _expect(str, model=spec)
        if standard:
            check_params(params)
    except DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
        raise StorageError(f"{source} is a damaged agent: {cause}.") from error
    if model is None:
        model = _model_for(spec, params, standard)
    agent = cls(options.pop("system", system), model, **{"name": name, **options})
    if "messages" not in options:
        agent._restore(state)
    agent._meter.total = usage
    return agent


def save(agent: Agent, path: str | os.PathLike[str]) -> None:
    path = os.path.expanduser(path)
    text = json.dumps(to_dict(agent), ensure_ascii=False, indent=1)
    with suppress(OSError):  # A journal, or what a newer espy saved, cannot be made again from this agent.
        if os.path.isfile(path):
            with open(path, "rb") as file:
                header = peek_header(file.read(4096))
            if header is not None:
                check_format(header, "agent", VERSION, os.fspath(path))
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))  # A lone surrogate's JSON escape.


def read(path: str | os.PathLike[str]) -> Any:
    data = Path(os.path.expanduser(path)).read_bytes()
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        if (header := peek_header(data)) is not None:
            check_format(header, "agent", VERSION, os.fspath(path))
        raise StorageError(f"{os.fspath(path)} is not an espy agent, or is damaged: {error}.") from None
