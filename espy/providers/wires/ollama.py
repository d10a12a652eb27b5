"""The wire of Ollama's own API. Its copy of OpenAI's would cut a long conversation and say nothing."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

from espy._values.messages import Message, ToolCall
from espy._values.request import Request, Schema
from espy._values.usage import Usage
from espy.errors import IncompleteReplyError
from espy.providers.wires.alternating import alternate
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.sdks import OLLAMA
from espy.providers.wires.strict import as_object
from espy.providers.wires.wire import ANY_ID, Decoder, Wire, arguments, count, dump, string, tool_call

CONTEXT_HINT = "context_tokens"
"""The hint that says how large a context to ask for."""

_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "stop": "stop",
    "seed": "seed",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_tokens": "num_predict",
}
_THINKING = {"none": False, "minimal": "low"}


class Ollama(Wire):
    sdk = OLLAMA
    path = "/api/chat"
    params = frozenset({*_OPTIONS, "reasoning_effort", "logprobs", "extra_body"})

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        extra_body = dict(params.get("extra_body", {}))
        fields: dict[str, Any] = {"model": self.model, "stream": stream, "truncate": False, "shift": False}
        fields["options"] = _options(request, params, extra_body.pop("options", None) or {})
        if "reasoning_effort" in params:
            fields["think"] = _THINKING.get(params["reasoning_effort"], params["reasoning_effort"])
        if "logprobs" in params:
            fields["logprobs"] = True
        if request.output:
            fields["format"] = request.output.parameters

        messages = pair_calls(request.messages, ANY_ID, images_in_results=False)
        if self.must_alternate:
            messages = alternate(messages)
        history = list(filter(None, self.encode_once(messages, self._message))) or [self._message(GO_ON)]
        if request.system:
            history.insert(0, dump({"role": "system", "content": request.system}))
        tools = [self.schema_once(tool, "tool", _tool) for tool in request.functions]
        return self.body(fields, {"extra_body": extra_body}, tools, history), OllamaDecoder(self)

    def _message(self, message: Message) -> bytes:
        """One message as JSON, or no bytes if it is empty."""
        content = parts(message, speaker=True)
        item: dict[str, Any] = {"role": message.role, "content": text_of(content)}
        if message.role == "tool":
            item["content"] = item["content"] or NO_OUTPUT
            item["tool_name"] = legal_name(message.name or "")
            item["tool_call_id"] = message.tool_call_id
        elif not (content or message.tool_calls):
            return b""
        if message.role == "user" and message.images:
            item["images"] = [base64.b64encode(image.data or b"").decode() for image in message.images]
        if message.tool_calls:
            item["tool_calls"] = list(map(_call, message.tool_calls))
        if self.echo(message):
            item["thinking"] = message.reasoning
        return dump(item)


def _options(request: Request, params: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    options = {field: params[name] for name, field in _OPTIONS.items() if name in params}
    if CONTEXT_HINT in request.hints:
        options["num_ctx"] = request.hints[CONTEXT_HINT]
    options.update(extra)
    # A budget may have set the limit, so `extra` can only lower it. To Ollama, a negative one is no limit.
    if "max_tokens" in params and not 0 < (options["num_predict"] or 0) < params["max_tokens"]:
        options["num_predict"] = params["max_tokens"]
    return options


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "function": {"name": legal_name(call.name), "arguments": arguments(call)}}


def _tool(tool: Schema) -> bytes:
    function = {"name": tool.name, "description": tool.description, "parameters": as_object(tool.parameters)}
    return dump({"type": "function", "function": function})


class OllamaDecoder(Decoder):
    """A stream's lines have the same form as a whole reply, and each adds to it."""

    def __init__(self, wire: Wire) -> None:
        super().__init__(wire)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._calls: list[ToolCall] = []
        self._reason = ""

    @property
    def started(self) -> bool:
        return any(self._text) or any(self._thinking) or bool(self._calls)

    def feed(self, event: Any) -> str:
        if event.get("error"):
            raise self.failure(event)
        message = event.get("message") or {}
        text = string(message.get("content"))
        thought = string(message.get("thinking"))
        self._text.append(text)
        self._thinking.append(thought)
        self.add_reasoning(thought)
        for call in message.get("tool_calls") or ():
            function = call["function"]
            self._calls.append(tool_call(call.get("id"), function.get("name"), function.get("arguments")))
        for each in event.get("logprobs") or ():
            self.add_logprob(each.get("token"), each.get("logprob"))
        if event.get("done"):
            self._end(event)
        return text

    def whole(self, body: Any) -> None:
        self.feed(body)
        if "done" not in body:
            raise KeyError("done")

    def _end(self, event: Any) -> None:
        self.finished = True
        self.closed = True
        self._reason = string(event.get("done_reason"))
        read = count(event, "prompt_eval_count")
        written = count(event, "eval_count")
        if read or written:
            self.usage = Usage(requests=1, input_tokens=read, output_tokens=written, cost=self.wire.price)

    def message(self) -> Message:
        if self._reason not in ("stop", "length"):
            raise IncompleteReplyError(
                f"The reply ended early ({self._reason or 'no reason'}).", retryable=True
            )
        thinking = "".join(self._thinking)
        echo = {"thinking": True} if thinking and self._calls else {}  # The message itself has the text.
        return self.reply("".join(self._text), self._calls, thinking, self._reason == "length", echo)
