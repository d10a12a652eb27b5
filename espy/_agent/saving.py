"""An agent as versioned JSON.

Version 2 has no state or steers. Version 1 also has no files, citations, logprobs or deferred calls.

Fields:
    format, version: `"espy-agent"`, and `VERSION`.
    name, system, usage: The agent's.
    model: Its `name` and `params`, and `standard`: whether the name alone leads to the same server.
    messages: Each as `Message.to_dict()` gives it. An image is `{"image": URL}`, and a file is
        `{"file": URL, "media_type", "name"}`. Bytes are a `data:` URL.
    flow, triggers: The action and the `around` listeners that a failure has cut short, if any.
    context, steers: The indexes of any messages that add to a prompt, and of the steers among them.
    state, supplied: Any state, and the keys that starting states have given it.
    inbox: The text of each steer that waits.
    pending: The calls that wait for approval.

A pending call has its `call`, and these where they apply:
    approved: The approval's `args`, and whether it has been `used`.
    denied: The reason for a denial.
    sub_agent: A paused sub-agent's `messages`, `pending` and `state`.
    agent: Whose tool it is, after a handoff.
    deferred: Whether it was kept pending across a prompt.
    flow, triggers: The action and the `around` listeners that the pause ended.
    nonce: Random text that tells this pause from any other.
    alias: The id that `agent.pending` shows, where two calls share one.
"""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import attrs

from espy._engine.approval import Approval, PausedCall, Snapshot
from espy._engine.buffer import MessageStack, is_context, is_steer, mark_as_context, mark_as_steer
from espy._engine.state import freeze, thawed
from espy._values.messages import Message, ToolCall
from espy._values.request import Model, Request
from espy._values.unfinished import Unfinished
from espy._values.usage import Usage
from espy.errors import StorageError
from espy.providers.catalog import PARAMS, check_params
from espy.providers.model import CompletionModel, has_standard_server
from espy.storage import check_format, peek_header, write_atomically

if TYPE_CHECKING:
    from espy._agent.agent import Agent

VERSION = 3
# Not extra_body, which may hold anything, a key included.
_SAVED_PARAMS = tuple(name for name in PARAMS if name != "extra_body")
DAMAGE = (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""What decoding JSON of the wrong shape raises."""


@attrs.frozen
class Saved:
    """A saved agent, checked and decoded."""

    name: str | None
    system: str | None
    usage: Usage
    conversation: Snapshot
    model_name: str
    model_params: dict[str, Any]
    standard_server: bool
    unfinished: Unfinished
    steers: list[str]
    supplied_keys: list[str]

    def model(self) -> Model:
        """The saved model. A conversation with a private server must not go to the provider's own instead."""
        with suppress(ValueError, TypeError):
            model = CompletionModel(self.model_name, **self.model_params)
            if self.standard_server or not has_standard_server(model):  # The environment may name the server.
                return model
        return _Missing(self.model_name, self.model_params)


def encode(agent: Agent) -> dict[str, Any]:
    conversation = agent._core.conversation
    model = agent._model  # These are its own. A handoff is saved in the state.
    params = {name: value for name, value in getattr(model, "params", {}).items() if name in _SAVED_PARAMS}
    saved = {
        "format": "espy-agent",
        "version": VERSION,
        "name": agent.name,
        "system": conversation.system_text if callable(agent._system) else agent._system,
        "model": {"name": model.name, "params": params, "standard": has_standard_server(model)},
        "usage": agent.usage.to_dict(),
        **_dump_snapshot(conversation.to_save()),
        **conversation.unfinished().to_dict(),
    }
    inbox = [steer.text for steer in agent._core.unheard(conversation.heard)]
    if inbox:
        saved["inbox"] = inbox
    supplied = agent._core.supplied_keys.union(agent._core.starting_state)
    if supplied:
        saved["supplied"] = sorted(supplied)
    result: dict[str, Any] = json.loads(json.dumps(saved))  # A copy, and proof that it is JSON.
    return result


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


def _dump_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    lasting = [message for message in snapshot.messages if not snapshot.messages.is_transient(message)]
    saved: dict[str, Any] = {
        "messages": [message.to_dict() for message in lasting],
        "pending": [dump_waiting(waiting) for waiting in snapshot.waiting],
    }
    optional = {
        "context": [index for index, message in enumerate(lasting) if is_context(message)],
        "steers": [index for index, message in enumerate(lasting) if is_steer(message)],
        "state": thawed(snapshot.state),
    }
    return saved | {name: value for name, value in optional.items() if value}


def load_supplied(saved: Mapping[str, Any]) -> list[str]:
    keys: list[str] = saved.get("supplied", [])
    _expect(list, supplied=keys)
    for key in keys:
        _expect(str, supplied=key)
    return keys


def load_steers(saved: Mapping[str, Any]) -> list[str]:
    texts: list[str] = saved.get("inbox", [])
    _expect(list, inbox=texts)
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError(f"its inbox cannot be {texts!r:.40}")
    return texts


def dump_waiting(waiting: PausedCall) -> dict[str, Any]:
    saved: dict[str, Any] = {"call": waiting.call.to_dict()}
    if isinstance(waiting.decision, str):
        saved["denied"] = waiting.decision
    elif waiting.decision is not None:
        saved["approved"] = {"args": waiting.decision.args, "used": waiting.decision.used}
    if waiting.alias is not None:
        saved["alias"] = waiting.alias
    if waiting.deferred:
        saved["deferred"] = True
    if waiting.holder is not None:
        saved["agent"] = waiting.holder
    if waiting.nonce:
        saved["nonce"] = waiting.nonce
    saved |= waiting.unfinished.to_dict()
    if waiting.inner is not None:
        saved["sub_agent"] = _dump_snapshot(waiting.inner)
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


def _load_snapshot(saved: Mapping[str, Any]) -> Snapshot:
    _expect(list, messages=saved["messages"], pending=saved["pending"])
    messages = MessageStack(map(load_message, saved["messages"]))
    for name, mark in (("context", mark_as_context), ("steers", mark_as_steer)):
        indexes = saved.get(name, [])
        _expect(list, **{name: indexes})
        for index in indexes:
            if type(index) is not int or not 0 <= index < len(messages):
                raise ValueError(f"its {name} cannot hold {index!r:.40}")
            mark(messages[index])
    return Snapshot(messages, tuple(map(load_waiting, saved["pending"])), freeze(saved.get("state", {})))


def load_waiting(saved: Mapping[str, Any]) -> PausedCall:
    decision: Approval | str | None = None
    if "denied" in saved:
        decision = str(saved["denied"])
    elif "approved" in saved:
        args = saved["approved"]["args"]
        used = saved["approved"]["used"]
        _expect(dict | None, args=args)
        _expect(bool, used=used)
        decision = Approval(args, used)
    inner = _load_snapshot(saved["sub_agent"]) if "sub_agent" in saved else None
    alias = str(saved.get("alias") or "") or None
    deferred = saved.get("deferred") is True
    holder = saved.get("agent")
    _expect(str | None, agent=holder)
    call = ToolCall(**saved["call"])
    nonce = str(saved.get("nonce", ""))
    return PausedCall(call, decision, inner, alias, deferred, Unfinished.from_dict(saved), holder, nonce)


def decode(data: Mapping[str, Any], path: str | None = None) -> Saved:
    """The inverse of `encode`. `path` is the file that the data came from, if any."""
    source = path or "The data"
    check_format(data, "agent", VERSION, source)
    try:
        data = copy.deepcopy(data)
        conversation = _load_snapshot(data)
        usage = Usage.from_dict(data["usage"])
        model = data["model"]
        params = {key: model["params"][key] for key in _SAVED_PARAMS if key in model["params"]}
        standard = model["standard"] is True
        _expect(str | None, system=data["system"], name=data["name"])
        _expect(str, model=model["name"])
        if standard:
            check_params(params)
        unfinished = Unfinished.from_dict(data)
        steers = load_steers(data)
        supplied = load_supplied(data)
    except DAMAGE as error:
        raise StorageError(f"{source} is a damaged agent: {describe_damage(error)}.", path=path) from error
    return Saved(
        data["name"],
        data["system"],
        usage,
        conversation,
        model["name"],
        params,
        standard,
        unfinished,
        steers,
        supplied,
    )


def describe_damage(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else f"{error!s:.200}"


def write(data: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    path = os.path.expanduser(path)
    text = json.dumps(data, ensure_ascii=False, indent=1)
    _refuse_to_replace_other_formats(path)
    # backslashreplace writes a lone surrogate as its JSON escape.
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))


def _refuse_to_replace_other_formats(path: str) -> None:
    """A journal, or an agent that a newer espy saved, could not be made again from this agent."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                header = peek_header(file.read(4096))
            if header is not None:
                check_format(header, "agent", VERSION, path)


def read(path: str | os.PathLike[str]) -> Saved:
    source = os.fspath(path)
    content = Path(os.path.expanduser(path)).read_bytes()
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        header = peek_header(content)
        if header is not None:
            check_format(header, "agent", VERSION, source)
        raise StorageError(f"{source} is not an espy agent, or is damaged: {error}.", path=source) from None
    return decode(data, source)
