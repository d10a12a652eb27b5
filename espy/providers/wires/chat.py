"""The wire of OpenAI's Chat Completions API, which many other servers imitate."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.parts import File, Part
from espy._values.prices import ListPrice, with_extras
from espy._values.request import Request, Schema
from espy._values.usage import Pricing, Usage
from espy.errors import IncompleteReplyError
from espy.providers.http.sse import DONE
from espy.providers.wires.alternating import alternate
from espy.providers.wires.marking import marker_for
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.sdks import OPENAI
from espy.providers.wires.strict import openai_fields
from espy.providers.wires.wire import (
    Decoder,
    Wire,
    arguments,
    count,
    dump,
    openai_citation,
    string,
    tool_call,
)

# The params that are sent under their own names.
_PLAIN = ("temperature", "top_p", "stop", "presence_penalty", "frequency_penalty", "seed", "reasoning_effort")


_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class Chat(Wire):
    sdk = OPENAI
    path = "/chat/completions"
    usage_is_optional = True
    params = frozenset({*_PLAIN, "max_tokens", "logprobs", "extra_body"})

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        fields: dict[str, Any] = {"model": self.model}
        functions = request.functions
        if functions and self._cannot_reason_with_tools():
            fields["reasoning_effort"] = "none"
        for name, value in params.items():
            if name == "seed":
                fields[self.quirks.seed_field] = value
            elif name == "logprobs":
                fields[name] = self.quirks.logprobs_value
            elif name in _PLAIN:
                fields[name] = value
            elif name == "max_tokens":
                fields[self._output_limit_field()] = value
        if stream:
            fields["stream"] = True
            if "stream_options" not in self.refused:
                fields["stream_options"] = {"include_usage": True}
        if functions and request.tool_choice:
            fields["tool_choice"] = _tool_choice(request.tool_choice)
        if request.output and "json_schema" in self.refused:
            fields["response_format"] = {"type": "json_object"}
        elif request.output:
            fields["response_format"] = self.openai_schema(request.output, "output", _format)
        tools = [self.openai_schema(tool, "tool", _tool) for tool in functions]
        if request.tool_choice != "none":
            for tool in request.provider_tools:  # Web search is the only one on this wire.
                fields["web_search_options"] = tool.parameters

        legal_id = re.compile(self.quirks.call_id_pattern)
        mend = functools.partial(pair_calls, legal_id=legal_id, images_in_results=False)
        messages = mend(request.messages)
        if self.must_alternate:
            messages = alternate(messages)
        history = self.encode_once(messages, self._message)
        system: object = request.system
        marker = None if self.must_alternate else marker_for(self, request, params)
        if marker is not None:
            for end in marker.ends(request, messages, mend):
                marker.mark_input(history, end, "text")
            if request.system and marker.marks_system:
                system = marker.on_content(request.system)
            params = marker.with_ending(params)
        if not all(history):
            history = list(filter(None, history))
        history = history or [self._message(GO_ON)]
        if system:
            history.insert(0, dump({"role": "system", "content": system}))
        return self.body(fields, params, tools, history), ChatDecoder(self)

    @property
    def takes_a_format(self) -> bool:
        return "response_format" not in self.refused  # Without `json_schema`, there is still JSON mode.

    def _output_limit_field(self) -> str:
        field = self.quirks.output_limit_field
        if "output_limit_field" not in self.refused:
            return field
        return "max_completion_tokens" if field == "max_tokens" else "max_tokens"

    def _cannot_reason_with_tools(self) -> bool:
        if "reasoning_effort" in self.refused:
            return False
        return any(word in self.model for word in self.quirks.no_reasoning_with_tools)

    def _message(self, message: Message) -> bytes:
        """One message as JSON, or no bytes if it is empty."""
        role = message.role
        if role == "tool":
            output = text_of(parts(message)) or NO_OUTPUT
            return dump({"role": role, "tool_call_id": message.tool_call_id, "content": output})
        alias = legal_name(message.name) if message.name and self.quirks.takes_names else ""
        if not alias.strip("_"):  # No character of the name is legal, so it goes in the text instead.
            alias = ""
        content = parts(message, speaker=not alias)
        if not content and not message.tool_calls:
            return b""
        item: dict[str, Any] = {"role": role, "content": text_of(content) or None}
        if not all(isinstance(part, str) for part in content):
            item["content"] = [chat_part(part) for part in content]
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
            if self.quirks.calls_need_reasoning:
                item.setdefault("reasoning_content", " ")
        return dump(item)


def chat_part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, File):
        return {"type": "file", "file": {"filename": part.name, "file_data": part.to_url()}}
    return {"type": "image_url", "image_url": {"url": part.to_url()}}


def _tool_choice(choice: str) -> str | dict[str, Any]:
    if choice in ("auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _tool(tool: Schema, strict: bool) -> bytes:
    function = openai_fields(tool.name, tool.description, tool.parameters, "parameters", strict)
    if not strict:  # Some servers refuse the field itself.
        del function["strict"]
    return dump({"type": "function", "function": function})


def _format(output: Schema, strict: bool) -> dict[str, Any]:
    schema = openai_fields(legal_name(output.name), output.description, output.parameters, "schema", strict)
    return {"type": "json_schema", "json_schema": schema}


@attrs.define
class _Call:
    """A tool call that is being put together from the fragments of a stream."""

    id: object
    name: str = ""
    arguments: list[str] = attrs.field(factory=list)
    extra: dict[str, Any] = attrs.field(factory=dict)
    passed_on: int = 0  # How many pieces of the arguments have gone out as deltas.

    def is_finished(self) -> bool:
        """Whether it has a name, and arguments that are a whole JSON object."""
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
        self._annotations: list[Any] = []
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
        if choice.get("index"):  # Only the first of several choices is read.
            return ""
        if choice.get("finish_reason"):
            self._finish(choice)
        if choice.get("logprobs"):
            self._take_logprobs(choice)
        delta = choice.get("delta")
        return self._take(delta, streamed=True) if delta else ""

    def whole(self, body: Any) -> None:
        self._count(body.get("usage"))
        if body.get("error"):
            raise self.failure(body)
        choice = body["choices"][0]
        self._finish(choice)
        # A reply that was filtered may have no message. One with no finish reason either is malformed.
        message = (choice.get("message") or {}) if self._finish_reason else choice["message"]
        self._take(message, streamed=False)
        if choice.get("logprobs"):
            self._take_logprobs(choice)

    def _take_logprobs(self, choice: Any) -> None:
        logprobs = choice["logprobs"]
        if not isinstance(logprobs, dict):  # Together streams one number with each token.
            self.add_logprob((choice.get("delta") or {}).get("content"), logprobs)
        elif logprobs.get("content"):
            for each in logprobs["content"]:
                self.add_logprob(each.get("token"), each.get("logprob"))
        else:  # Together's whole reply has two lists.
            for pair in zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=False):
                self.add_logprob(*pair)

    def _finish(self, choice: Any) -> None:
        self.finished = True
        self._finish_reason = choice.get("finish_reason")
        if choice.get("usage"):  # Kimi puts the usage inside the choice.
            self._count(choice["usage"])

    def _count(self, usage: Any) -> None:
        prompt = count(usage, "prompt_tokens")
        completion = count(usage, "completion_tokens")
        if prompt or completion:
            cost = self._cost(usage)
            self.usage = Usage(
                requests=1,
                input_tokens=prompt,
                # Some servers count reasoning tokens only in the total.
                output_tokens=max(completion, count(usage, "total_tokens") - prompt),
                cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens")
                or count(usage, "cached_tokens")
                or count(usage, "prompt_cache_hit_tokens"),
                cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens"),
                cost=cost,
            )
            heard = count(usage, "prompt_tokens_details", "audio_tokens")
            spoken = count(usage, "completion_tokens_details", "audio_tokens")
            if (heard or spoken) and isinstance(cost, ListPrice):
                self.usage = with_extras(
                    self.usage, cost, input_audio_tokens=heard, output_audio_tokens=spoken
                )

    def _cost(self, usage: Any) -> float | Pricing:
        """What the provider says that it charged, unless the user has given a price. Else the price."""
        price = self.wire.price
        cost = usage.get("cost") if self.wire.quirks.reports_cost and isinstance(price, ListPrice) else None
        # With the user's own key to the model's maker, this cost is only OpenRouter's fee.
        is_whole = isinstance(cost, int | float) and 0 <= cost < math.inf and not usage.get("is_byok")
        return cost if is_whole and cost is not None else price

    def _take(self, delta: Any, *, streamed: bool) -> str:
        """Take in a stream's delta or a whole message, which have the same fields. Return its text."""
        content = delta.get("content")
        if isinstance(content, dict):  # Cloudflare gives a typed reply already parsed.
            content = dump(content).decode()
        text = self._take_parts(content) if isinstance(content, list) else string(content)
        if text:
            self._text.append(text)
        if delta.get("reasoning_content") is not None:
            self._wants_reasoning_back = True
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        if thought:
            self._think(string(thought))
        if delta.get("refusal"):
            self._refusal.append(string(delta["refusal"]))
        self._annotations += delta.get("annotations") or ()
        for detail in delta.get("reasoning_details") or ():
            self._take_detail(dict(detail), streamed)
        for fragment in delta.get("tool_calls") or ():
            self._take_call_fragment(fragment, streamed)
        return text

    def _take_detail(self, detail: dict[str, Any], streamed: bool) -> None:
        """OpenRouter streams a block of reasoning in fragments, and wants it back whole."""
        last = self._details[-1] if streamed and self._details else {}
        field = _DETAIL_TEXT_FIELDS.get(detail.get("type", ""))
        is_same_block = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        if field is None or not is_same_block or (last.get("signature") and detail.get(field)):
            self._details.append(detail)
            return
        text = string(last.get(field)) + string(detail.get(field))
        last.update({name: value for name, value in detail.items() if value}, **{field: text})

    def _think(self, text: str) -> None:
        self._reasoning.append(text)
        self.add_reasoning(text)

    def _take_parts(self, content: list[Any]) -> str:
        """Take in content that is a list of text and thinking parts, as Mistral sends. Return its text."""
        texts = []
        for part in content:
            if part.get("type") == "text":
                texts.append(string(part.get("text")))
            elif part.get("type") == "thinking":
                thinking = part.get("thinking")
                if isinstance(thinking, list):
                    self._think("".join(string(each.get("text")) for each in thinking))
                else:
                    self._think(string(thinking))
        return "".join(texts)

    def _call_continued_by(self, id: object, index: object, name: str, written: str | None) -> _Call | None:
        """The call that a streamed fragment belongs to, or `None` if the fragment begins a new one."""
        call = self._by_index.get(index)
        if call is not None and id and call.id and id != call.id:
            # Some servers give every call the same index, and tell calls apart by id. Others give each
            # fragment a new id. So an unknown id begins a new call only if it comes with a name.
            call = self._by_id.get(id) or (None if name else call)
        # Some servers send no index and no id. There, a name after finished arguments begins a new call.
        if call is not None and name and (written or name != call.name) and call.is_finished():
            return None
        return call

    def _take_call_fragment(self, fragment: Any, streamed: bool) -> None:
        id = fragment.get("id")
        index = fragment.get("index")
        function = fragment.get("function") or {}
        name = string(function.get("name"))
        written = function.get("arguments")
        if written is not None and not isinstance(written, str):
            written = dump(written).decode()
        call = self._call_continued_by(id, index, name, written) if streamed else None
        if call is None:
            call = _Call(id)
            self._calls.append(call)
        self._by_index[index] = call
        self._by_index[None] = call  # A fragment with no index continues the latest call.
        call.id = call.id or id
        self._by_id[call.id] = call
        if name != call.name:  # A name may come in pieces, or be repeated in every fragment.
            call.name += name
        if written:
            call.arguments.append(written)
        if fragment.get("extra_content"):
            call.extra["extra_content"] = fragment["extra_content"]
        if self.deltas is not None and call.name:
            self._pass_on_arguments(call)

    def _pass_on_arguments(self, call: _Call) -> None:
        # A call gets another id in the end if it has none, or if an earlier call has the same one.
        if call.id and call is next(each for each in self._calls if each.id == call.id):
            self.add_arguments(call.id, call.name, "".join(call.arguments[call.passed_on :]))
            call.passed_on = len(call.arguments)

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
        text = "".join(self._text)
        cited = [openai_citation(each.get("url_citation") or {}, text) for each in self._annotations]
        self.citations += filter(None, cited)
        return self.reply(text, calls, reasoning, cut_off, echo)
