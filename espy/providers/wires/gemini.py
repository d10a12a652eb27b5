"""The wire of Google's Gemini API."""

from __future__ import annotations

import base64
import mimetypes
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any
from urllib.parse import quote

import attrs

from espy._values.deltas import SHOW_REASONING
from espy._values.memo import memo_of
from espy._values.messages import Citation, Message, ToolCall
from espy._values.parts import Part
from espy._values.prices import with_extras
from espy._values.request import PAUSED, PAUSED_REPLY, Request, Schema
from espy._values.usage import Usage
from espy.errors import IncompleteReplyError
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.sdks import GEMINI
from espy.providers.wires.strict import as_object
from espy.providers.wires.wire import ANY_ID, Decoder, Wire, arguments, count, dump, string, tool_call

# The API requires a signature on each turn of calls. Google documents this one for calls made elsewhere.
_FOREIGN_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
_CONFIG_FIELDS = {
    "temperature": "temperature",
    "top_p": "topP",
    "stop": "stopSequences",
    "seed": "seed",
    "max_tokens": "maxOutputTokens",
    "logprobs": "responseLogprobs",
}
_PROVIDER_TOOLS = {"web_search": "googleSearch", "code_execution": "codeExecution"}
_THINKING_BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192, "high": 24_576}
_HAS_MINIMAL_THINKING = re.compile(r"gemini-3(\.[0-6])?-flash")
_PAYS_BY_THE_PROMPT = re.compile(r"gemini-[12]")  # Later models pay for each search.
_MEDIA = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}
_MEDIA_COUNTS = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_BLOCKED = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ARMOR|ESCALATION|PUP_")


def resource(model: str) -> str:
    """The API's name for a model. Google's own lists show it with `models/` in front."""
    return f"models/{quote(model.removeprefix('models/'), safe='')}"


class Gemini(Wire):
    sdk = GEMINI
    path = "/models"
    history_field = b"contents"
    params = frozenset({*_CONFIG_FIELDS, "reasoning_effort", SHOW_REASONING, "extra_body"})

    def request_path(self, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"/{resource(self.model)}:{method}"

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        extra_body = dict(params.get("extra_body", {}))
        config = self._config(request, params, extra_body.pop("generationConfig", None) or {})
        fields: dict[str, Any] = {"generationConfig": config}
        if request.system:
            fields["systemInstruction"] = {"parts": [{"text": request.system}]}
        functions = [self.schema_once(tool, "tool", _tool) for tool in request.functions]
        tools = [b'{"functionDeclarations":[%b]}' % b",".join(functions)] if functions else []
        provider_tools = () if request.tool_choice == "none" else request.provider_tools
        tools += [dump({_PROVIDER_TOOLS[tool.name]: tool.parameters}) for tool in provider_tools]
        tool_config = _tool_config(request.tool_choice, beside_provider_tools=bool(provider_tools))
        if functions and tool_config:
            fields["toolConfig"] = tool_config
        turns = self._turns(pair_calls(request.messages, ANY_ID, images_in_results=False))
        decoder = GeminiDecoder(self, {_function_name(tool.name): tool.name for tool in request.functions})
        paused = request.hints.get(PAUSED_REPLY)
        if paused is not None and "continuation" in self.echo(paused):
            fields["continuationToken"] = self.echo(paused)["continuation"]
            decoder.go_on_from(paused, self._signed_parts(paused))
        return self.body(fields, {"extra_body": extra_body}, tools, turns), decoder

    def _config(
        self, request: Request, params: Mapping[str, Any], extra: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The request's `generationConfig`, with the user's `extra` fields laid over it."""
        config = {field: params[name] for name, field in _CONFIG_FIELDS.items() if name in params}
        if request.output:
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = self.schema_once(request.output, "output", _output)
        config.update(extra)
        if "max_tokens" in params:  # A budget may have set it, so `extra` can only lower it.
            config["maxOutputTokens"] = min(params["max_tokens"], config["maxOutputTokens"] or 2**31)
        thinking = self._thinking(params["reasoning_effort"]) if "reasoning_effort" in params else {}
        if params.get(SHOW_REASONING):
            thinking["includeThoughts"] = True
        if thinking:
            config["thinkingConfig"] = {**thinking, **(extra.get("thinkingConfig") or {})}
        return {field: value for field, value in config.items() if value is not None}

    def _thinking(self, effort: str) -> dict[str, Any]:
        if "gemini-2" in self.model and effort in _THINKING_BUDGETS:
            return {"thinkingBudget": _THINKING_BUDGETS[effort]}
        if effort in ("none", "minimal"):  # From Gemini 3, thinking can be turned down but not off.
            effort = "minimal" if _HAS_MINIMAL_THINKING.search(self.model) else "low"
        return {"thinkingLevel": effort.upper()}

    def _turns(self, messages: Sequence[Message]) -> list[bytes]:
        """The conversation's turns. Each of the model's follows one of the user's, and so does the reply."""
        turns: list[bytes] = []
        calls: list[dict[str, Any]] = []  # The `functionCall` of each call in the model's last turn.
        users_turn_is_due = True
        for role, group in groupby(messages, lambda message: message.role):
            if role == "tool":
                results = map(_result, group, calls)
                turns.append(b'{"role":"user","parts":[%b]}' % b",".join(results))
                users_turn_is_due = False
                continue
            run = list(group)
            for message, turn in zip(run, self.encode_once(run, self._turn), strict=True):
                if not turn:
                    continue
                if role == "assistant" and users_turn_is_due:
                    turns.append(self._turn(GO_ON))
                turns.append(turn)
                users_turn_is_due = role == "assistant"
                if message.tool_calls:
                    calls = self._names_and_ids(message)
        return [*turns, self._turn(GO_ON)] if users_turn_is_due else turns

    def _turn(self, message: Message) -> bytes:
        """One message as a turn, or no bytes if it is empty. Every role but the assistant is the user."""
        content = parts(message, speaker=True)
        if message.role == "assistant":
            said = self._signed_parts(message) or _unsigned_parts(content, message.tool_calls)
            return dump({"role": "model", "parts": said}) if said else b""
        if message.role == "system" and content:
            content = [f"<system>\n{text_of(content)}\n</system>"]
        return dump({"role": "user", "parts": list(map(_part, content))}) if content else b""

    def _signed_parts(self, message: Message) -> list[dict[str, Any]]:
        """A reply's parts as this model sent them, or none if it did not write the message."""
        calls = iter(message.tool_calls)
        signed = []
        for part in self.echo(message).get("parts", ()):
            if "functionCall" in part:
                call = _call(next(calls))
                if "id" not in part["functionCall"]:
                    del call["id"]
                part = {**part, "functionCall": call}
            signed.append(part)
        return signed

    def _names_and_ids(self, message: Message) -> list[dict[str, Any]]:
        """What the result of each call must repeat. That is no id if the model gave the call none."""
        key = f"calls for {self.author}"
        if key not in memo_of(message):
            said = self._signed_parts(message) or _unsigned_parts([], message.tool_calls)
            calls = [part["functionCall"] for part in said if "functionCall" in part]
            memo_of(message)[key] = [{k: v for k, v in call.items() if k != "args"} for call in calls]
        found: list[dict[str, Any]] = memo_of(message)[key]
        return found


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if part.data is not None:
        return {"inlineData": {"mimeType": part.media_type, "data": base64.b64encode(part.data).decode()}}
    url = part.to_url()
    media_type = part.media_type or mimetypes.guess_type(url.partition("?")[0])[0] or "image/jpeg"
    return {"fileData": {"mimeType": media_type, "fileUri": url}}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": _function_name(call.name), "args": arguments(call)}


def _function_name(name: str) -> str:
    """Gemini takes only a name that starts with a letter or an underscore."""
    name = legal_name(name)
    return name if name[0].isalpha() or name[0] == "_" else f"_{name}"


def _unsigned_parts(content: Sequence[Part], calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    call_parts: list[dict[str, Any]] = [{"functionCall": _call(call)} for call in calls]
    if call_parts:
        call_parts[0]["thoughtSignature"] = _FOREIGN_SIGNATURE
    return [*map(_part, content), *call_parts]


def _result(message: Message, call: Mapping[str, Any]) -> bytes:
    key = f"gemini result of {call}"
    if key not in memo_of(message):
        response = {"error" if message.is_error else "output": text_of(parts(message)) or NO_OUTPUT}
        memo_of(message)[key] = dump({"functionResponse": {**call, "response": response}})
    encoded: bytes = memo_of(message)[key]
    return encoded


def _tool_config(choice: str | None, *, beside_provider_tools: bool) -> dict[str, Any]:
    config: dict[str, Any] = {"includeServerSideToolInvocations": True} if beside_provider_tools else {}
    if choice in ("none", "required"):
        config["functionCallingConfig"] = {"mode": "NONE" if choice == "none" else "ANY"}
    elif choice not in (None, "auto"):
        config["functionCallingConfig"] = {"mode": "ANY", "allowedFunctionNames": [_function_name(choice)]}
    return config


def _tool(tool: Schema) -> bytes:
    schema = _supported(as_object(tool.parameters))
    name = _function_name(tool.name)
    return dump({"name": name, "description": tool.description, "parametersJsonSchema": schema})


def _output(output: Schema) -> Any:
    described = {"description": output.description} if output.description else {}
    return _supported({**described, **output.parameters})


def _supported(schema: Any) -> Any:
    """`schema` without the keywords that Gemini rejects. espy still checks the reply against them."""
    if isinstance(schema, list):
        return list(map(_supported, schema))
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema and not all(keyword.startswith("$") for keyword in schema):
        # Gemini allows no plain keyword beside a reference, so the reference moves one level down.
        beside = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
        schema = {**beside, "anyOf": [{"$ref": schema["$ref"]}]}
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            kept[keyword] = {name: _supported(each) for name, each in value.items()}
        elif keyword in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
            kept[keyword] = _supported(value)
        elif keyword == "const":
            kept["enum"] = [value]
        elif keyword not in ("exclusiveMinimum", "exclusiveMaximum", "discriminator", "$schema"):
            kept[keyword] = value
    return kept


class GeminiDecoder(Decoder):
    """A stream's events have the same form as a whole reply, and each adds parts to it."""

    def __init__(self, wire: Wire, tool_names: Mapping[str, str]) -> None:
        """`tool_names` has each tool's own name, by the name that it was sent under."""
        super().__init__(wire)
        self._tool_names = tool_names
        self._parts: list[dict[str, Any]] = []
        self._ending: Mapping[str, Any] = {}  # The candidate that has the `finishReason`.
        self._sources: list[Any] = []
        self._supports: list[Any] = []
        self._queries: set[str] = set()
        self._counts: Any = None
        self._earlier_parts = 0

    def go_on_from(self, paused: Message, its_parts: list[dict[str, Any]]) -> None:
        """Begin with a reply that the server paused, so that the message is the whole turn."""
        self._parts = its_parts
        self._earlier_parts = len(its_parts)
        self.citations += paused.citations
        for token, logprob in paused.logprobs:
            self.add_logprob(token, logprob)

    @property
    def started(self) -> bool:
        return len(self._parts) > self._earlier_parts

    def feed(self, event: Any) -> str:
        if event.get("error"):
            raise self.failure(event)
        candidates = event.get("candidates")
        # Only the first of several candidates is read.
        text = self._take(candidates[0]) if candidates and not candidates[0].get("index") else ""
        self._counts = event.get("usageMetadata") or self._counts
        blocked = (event.get("promptFeedback") or {}).get("blockReason")
        if blocked or self.finished:
            self._count()
        if blocked:
            raise self.refusal(f"the prompt was blocked ({blocked})", "content_filter")
        return text

    def whole(self, body: Any) -> None:
        self.feed(body)
        if not self.finished:
            raise KeyError("finishReason")

    def _take(self, candidate: Any) -> str:
        """Take in a candidate, and return the text that it adds."""
        texts = []
        for part in (candidate.get("content") or {}).get("parts") or ():
            self._parts.append(dict(part))
            if part.get("thought"):
                self.add_reasoning(string(part.get("text")))
            else:
                texts.append(string(part.get("text")))
        # Each event has only the sources that are new, and a support counts from the first of them all.
        grounding = candidate.get("groundingMetadata") or {}
        self._sources += grounding.get("groundingChunks") or ()
        self._supports += grounding.get("groundingSupports") or ()
        self._queries.update(filter(None, grounding.get("webSearchQueries") or ()))
        for chosen in (candidate.get("logprobsResult") or {}).get("chosenCandidates") or ():
            # The API leaves out a field that is zero.
            self.add_logprob(chosen.get("token"), chosen.get("logProbability", 0))
        if candidate.get("finishReason"):
            self.finished = True
            self._ending = candidate
        return "".join(texts)

    def _count(self) -> None:
        counts = self._counts
        thoughts = count(counts, "thoughtsTokenCount")
        whole_input = count(counts, "promptTokenCount") + count(counts, "toolUsePromptTokenCount")
        output = count(counts, "candidatesTokenCount") + thoughts
        if whole_input or output:
            counted = Usage(
                requests=1,
                input_tokens=whole_input,
                output_tokens=output,
                cached_tokens=count(counts, "cachedContentTokenCount"),
                reasoning_tokens=thoughts,
                cost=self.wire.price,
            )
            searches = len(self._queries)
            if _PAYS_BY_THE_PROMPT.search(self.wire.model):
                searches = min(searches, 1)
            self.usage = with_extras(counted, self.wire.price, searches=searches, **_media_tokens(counts))

    def _raise_if_unusable(self, reason: str) -> None:
        if reason in ("STOP", "MAX_TOKENS") or (reason == "CONTINUATION" and self._continuation()):
            return
        if _BLOCKED.search(reason):
            raise self.refusal(f"a content filter stopped the reply ({reason})", "content_filter")
        detail = string(self._ending.get("finishMessage"))
        raise IncompleteReplyError(
            f"The reply cannot be used ({reason}). {detail}",
            code=reason.lower(),
            retryable=reason != "MISSING_THOUGHT_SIGNATURE",
        )

    def _continuation(self) -> str:
        return string(self._ending.get("continuationToken"))

    def _cite(self) -> None:
        supports = self._supports or [{"groundingChunkIndices": range(len(self._sources))}]
        for support in supports:
            text = string((support.get("segment") or {}).get("text"))
            for index in support.get("groundingChunkIndices") or ():
                page = self._sources[index].get("web") if index < len(self._sources) else None
                if page and page.get("uri"):
                    self.citations.append(Citation(page["uri"], page.get("title"), text or None))

    def message(self) -> Message:
        reason = string(self._ending["finishReason"])
        self._raise_if_unusable(reason)
        self._cite()
        texts = []
        thoughts = []
        calls = []
        echoed = []
        for part in _joined(self._parts):
            if part.get("thought"):
                thoughts.append(string(part.get("text")))
            else:
                texts.append(string(part.get("text")))
            if "functionCall" in part:
                call = part["functionCall"]
                name = string(call.get("name"))
                calls.append(tool_call(call.get("id"), self._tool_names.get(name, name), call.get("args")))
                # The message has the call. Only its place is kept, and whether it came with an id.
                part = {**part, "functionCall": {"id": calls[-1].id} if call.get("id") else {}}
            echoed.append(part)
        is_plain = all(part.keys() <= {"text", "thought", "functionCall"} for part in echoed)
        echo: dict[str, Any] = {} if is_plain else {"parts": echoed}
        is_paused = reason == "CONTINUATION"
        if is_paused:
            echo = {"parts": echoed, "continuation": self._continuation()}
        reply = self.reply("".join(texts), calls, "".join(thoughts), reason == "MAX_TOKENS", echo)
        return attrs.evolve(reply, finish_reason=PAUSED) if is_paused else reply


def _media_tokens(counts: Any) -> Counter[str]:
    """The tokens that are not text, by genai-prices' names for them."""
    tokens: Counter[str] = Counter()
    for field, name in _MEDIA_COUNTS.items():
        for detail in counts.get(field) or ():
            medium = _MEDIA.get(detail.get("modality"))
            if medium:
                tokens[name.format(medium)] += count(detail, "tokenCount")
    return tokens


def _joined(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The parts, with each run of plain text as one. A part with a signature must stay as it is."""
    joined: list[dict[str, Any]] = []
    for fields, group in groupby(pieces, lambda part: {name for name in part if part[name] is not False}):
        if fields <= {"text", "thought"}:
            run = list(group)
            text = "".join(string(part.get("text")) for part in run)
            joined += [{**run[0], "text": text}] if text else []
        else:
            joined += group
    return joined
