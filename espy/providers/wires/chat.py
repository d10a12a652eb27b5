"""OpenAI's Chat Completions, and the many servers that imitate it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.request import Request, Schema
from espy._values.usage import Usage
from espy.errors import IncompleteReplyError
from espy.providers.http.sse import DONE
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.strict import openai_fields
from espy.providers.wires.wire import Decoder, Wire, arguments, count, dump, string, tool_call

_OPENAI_ID = re.compile(r"[!-~]{1,40}")
# Kimi reads the tool's name out of its own ids, so they stay whole.
_ANY_ID = re.compile(r"[!-~]{1,256}")
_PLAIN = ("temperature", "top_p", "stop", "presence_penalty", "frequency_penalty", "seed", "reasoning_effort")


class Chat(Wire):
    path = "/chat/completions"
    params = frozenset({*_PLAIN, "max_tokens", "extra_body"})

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        is_openai = self.provider == "openai-chat"
        fields: dict[str, Any] = {"model": self.model}
        if request.tools and is_openai and "luna" in self.model and "reasoning_effort" not in self.refused:
            fields["reasoning_effort"] = "none"  # On this wire it calls tools at no other effort.
        for name, value in params.items():
            if name in _PLAIN:
                fields[name] = value
            elif name == "max_tokens":
                modern = is_openai and "max_completion_tokens" not in self.refused
                fields["max_completion_tokens" if modern else name] = value
        if stream:
            fields["stream"] = True
            if "stream_options" not in self.refused:
                fields["stream_options"] = {"include_usage": True}
        if request.tools and (choice := request.tool_choice):
            named = {"type": "function", "function": {"name": choice}}
            fields["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        if request.output:
            fields["response_format"] = self.schema_once(request.output, "output", _format)
        tools = [self.schema_once(tool, "tool", _tool) for tool in request.tools]

        messages = pair_calls(request.messages, _OPENAI_ID if is_openai else _ANY_ID, images_in_results=False)
        history = self.encode_once(messages, self._message)
        if not all(history):
            history = list(filter(None, history))
        history = history or [self._message(GO_ON)]
        if request.system:
            history.insert(0, dump({"role": "system", "content": request.system}))
        return self.body(fields, params, tools, history), ChatDecoder(self)

    def _message(self, message: Message) -> bytes:
        role = message.role
        if role == "tool":
            return dump(
                {"role": role, "tool_call_id": message.tool_call_id, "content": message.text or NO_OUTPUT}
            )
        alias = legal_name(message.name) if message.name else ""
        if not alias.strip("_"):
            alias = ""
        content = parts(message, speaker=not alias)
        if not content and not message.tool_calls:
            return b""
        item: dict[str, Any] = {"role": role, "content": text_of(content) or None}
        if not all(isinstance(part, str) for part in content):
            item["content"] = [
                {"type": "text", "text": part}
                if isinstance(part, str)
                else {"type": "image_url", "image_url": {"url": part.to_url()}}
                for part in content
            ]
        if alias:
            item["name"] = alias
        echo = self.echo(message)
        item.update(echo.get("fields", {}))
        if message.tool_calls:
            extras = echo.get("calls") or [{}] * len(message.tool_calls)
            item["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": legal_name(call.name), "arguments": dump(arguments(call)).decode()},
                    **extra,
                }
                for call, extra in zip(message.tool_calls, extras, strict=True)
            ]
            if self.provider == "moonshot":  # Its thinking models reject a call that has none.
                item.setdefault("reasoning_content", " ")
        return dump(item)


def _tool(tool: Schema) -> bytes:
    function = openai_fields(tool.name, tool.description, tool.parameters, "parameters")
    return dump({"type": "function", "function": function})


def _format(output: Schema) -> dict[str, Any]:
    schema = openai_fields(legal_name(output.name), output.description, output.parameters, "schema")
    return {"type": "json_schema", "json_schema": schema}


@attrs.define
class _Call:
    id: object
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)
    extra: dict[str, Any] = attrs.field(factory=dict)

    def is_finished(self) -> bool:
        if not (self.name and self.arguments and self.arguments[-1].rstrip().endswith("}")):
            return False
        return tool_call(self.id, self.name, "".join(self.arguments)).malformed is None


class ChatDecoder(Decoder):
    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._refusal: list[str] = []
        self._calls: list[_Call] = []
        self._by_index: dict[object, _Call] = {}
        self._by_id: dict[object, _Call] = {}
        self._details: list[Any] = []
        self._wants_reasoning_back = False
        self._finish_reason: object = None

    @property
    def started(self) -> bool:
        return bool(self._text or self._reasoning or self._calls or self._refusal)

    def feed(self, event: Any) -> str:
        if event.get("usage"):
            self._count(event["usage"])
        if event.get("error"):
            raise self.failure(event)
        choices = event.get("choices")
        if not choices:
            if event is DONE:
                self.closed = True
                self.finished = self.finished or self.started
            return ""
        choice = choices[0]
        if choice.get("index"):
            return ""
        if choice.get("finish_reason"):
            self._finish(choice)
        delta = choice.get("delta")
        if not delta:
            return ""
        text = delta.get("content")
        if len(delta) > 1 or type(text) is not str:
            return self._take(delta, streamed=True)
        if text:
            self._text.append(text)
        return text

    def whole(self, body: Any) -> None:
        self._count(body.get("usage"))
        if body.get("error"):
            raise self.failure(body)
        choice = body["choices"][0]
        self._finish(choice)
        self._take(choice.get("message") or {} if self._finish_reason else choice["message"], streamed=False)

    def _finish(self, choice: Any) -> None:
        self.finished, self._finish_reason = True, choice.get("finish_reason")
        if choice.get("usage"):  # Where Kimi puts it.
            self._count(choice["usage"])

    def _count(self, usage: Any) -> None:
        prompt, completion = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
        if prompt or completion:
            self.usage = Usage(
                requests=1,
                input_tokens=prompt,
                # Some servers count reasoning in the total alone.
                output_tokens=max(completion, count(usage, "total_tokens") - prompt),
                cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens")
                or count(usage, "cached_tokens")
                or count(usage, "prompt_cache_hit_tokens"),
                cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
                cost=self.wire.price,
            )

    def _take(self, delta: Any, *, streamed: bool) -> str:
        content = delta.get("content")
        if isinstance(content, list):
            for part in content:
                if part.get("type") == "thinking":
                    thought = part.get("thinking")
                    thoughts = (
                        [each.get("text") for each in thought] if isinstance(thought, list) else [thought]
                    )
                    self._reasoning += map(string, thoughts)
            content = "".join(string(part.get("text")) for part in content if part.get("type") == "text")
        if text := string(content):
            self._text.append(text)
        if delta.get("reasoning_content") is not None:
            self._wants_reasoning_back = True
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self._reasoning.append(string(thought))
        if refusal := delta.get("refusal"):
            self._refusal.append(string(refusal))
        self._details += delta.get("reasoning_details") or ()
        for fragment in delta.get("tool_calls") or ():
            self._extend(fragment, streamed)
        return text

    def _extend(self, fragment: Any, streamed: bool) -> None:
        id, index, function = fragment.get("id"), fragment.get("index"), fragment.get("function") or {}
        name, written = string(function.get("name")), function.get("arguments")
        if written is not None and not isinstance(written, str):
            written = dump(written).decode()
        call = self._by_index.get(index) if streamed else None
        if call is not None and id and call.id and id != call.id:
            # Servers that give every call one index tell them apart by id. Some give each fragment a new id.
            call = self._by_id.get(id) or (None if name else call)
        # With neither to go by, a name after finished arguments begins the next call.
        if call is not None and name and (written or name != call.name) and call.is_finished():
            call = None
        if call is None:
            call = _Call(id)
            self._calls.append(call)
        self._by_index[index] = self._by_index[None] = call
        call.id = call.id or id
        self._by_id[call.id] = call
        if name != call.name:
            call.name += name
        if written:
            call.arguments.append(written)
        if fragment.get("extra_content"):
            call.extra["extra_content"] = fragment["extra_content"]

    def message(self) -> Message:
        reason = self._finish_reason
        if self._refusal:
            raise self.refusal("".join(self._refusal))
        if reason == "content_filter":
            raise self.refusal("a content filter stopped the reply", "content_filter")
        if reason in ("error", "abort", "insufficient_system_resource"):
            raise IncompleteReplyError(f"The server gave up on the reply ({reason}).", retryable=True)
        calls = [tool_call(call.id, call.name, "".join(call.arguments)) for call in self._calls]
        reasoning = "".join(self._reasoning)
        fields: dict[str, Any] = {"reasoning_details": self._details} if self._details and calls else {}
        if self._wants_reasoning_back and (calls or reasoning):
            fields["reasoning_content"] = reasoning
        echo: dict[str, Any] = {"fields": fields} if fields else {}
        if any(call.extra for call in self._calls):
            echo["calls"] = [call.extra for call in self._calls]
        cut_off = reason in ("length", "max_tokens", "model_length")
        return self.reply("".join(self._text), calls, reasoning, cut_off, echo)
