"""What the real APIs would reject: OpenAI's published spec, and the rules that no schema states."""

import json
import re
import threading
from functools import cache, lru_cache

from tests.data import SHARED
from tests.providers import gemini, ollama

SPEC = SHARED / "data/openapi/openai.yaml"
_BODIES = {
    "chat": "CreateChatCompletionRequest",
    "responses": "CreateResponse",
    "embeddings": "CreateEmbeddingRequest",
}
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_loading = threading.Lock()


def problems(wire, body):
    """Each reason for which the API would answer 400."""
    found = []
    if wire in _BODIES and SPEC.exists():
        found += violations(_BODIES[wire], body)
    checks = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}
    checks |= {"gemini": gemini.problems, "gemini-embeddings": gemini.embedding_problems}
    checks["ollama"] = ollama.problems
    return found or list(checks.get(wire, _none)(body))


def violations(name, value):
    """Each way in which `value` departs from the schema of this name in OpenAI's spec."""
    return [f"{path}: {message}" for path, _, message in _violations(name, json.dumps(value))]


@lru_cache(maxsize=50_000)  # Validating is slow, and most parts of a body have been seen before.
def _violations(name, text):
    with _loading:
        validator = _validator(name)
    return [
        (each.json_path, each.path, each.message[:300]) for each in validator.iter_errors(json.loads(text))
    ]


@cache
def _schemas():
    import yaml

    text = SPEC.read_text(encoding="utf-8")
    # The paths are half of the file, and are not needed.
    components = yaml.load(text[text.index("\ncomponents:") :], yaml.CSafeLoader)["components"]
    return _as_json_schema(components["schemas"])


def _as_json_schema(node):
    if isinstance(node, list):
        return [_as_json_schema(each) for each in node]
    if not isinstance(node, dict):
        return node
    # The spec's oneOf branches overlap (a plain message fits two), which the API does not mind.
    node = {"anyOf" if key == "oneOf" else key: _as_json_schema(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@cache
def _validator(name):
    return _validator_class()(_schemas()[name])


@cache
def _validator_class():
    """One that follows a reference through the cache."""
    from jsonschema import Draft202012Validator, ValidationError, validators

    def reference(_validator, target, value, _schema):
        for _, path, message in _violations(target.removeprefix("#/components/schemas/"), json.dumps(value)):
            yield ValidationError(message, path=path)

    return validators.extend(Draft202012Validator, {"$ref": reference})


def _none(body):
    return ()


def _strict(schema, *, openai):
    nodes = [schema]
    if schema.get("type") != "object" or "anyOf" in schema:
        yield "the root of a strict schema must be an object"
    while nodes:
        node = nodes.pop()
        banned = {"allOf", "oneOf", "not", "prefixItems", "uniqueItems", "patternProperties"}
        banned |= {"default"} if openai else {"minimum", "maximum", "minLength", "maxLength", "maxItems"}
        if banned & node.keys() or not node.keys() & {"type", "anyOf", "$ref"}:
            yield f"not allowed in a strict schema: {node}"
        if (
            "$ref" in node
            and node["$ref"] != "#"
            and node["$ref"].split("/")[-1] not in schema.get("$defs", {})
        ):
            yield f"dangling reference: {node}"
        if openai and "$ref" in node and len(node) > 1:
            yield f"$ref has siblings: {node}"
        if node.get("type") == "object":
            if node.get("additionalProperties") is not False:
                yield f"a strict object must be closed: {node}"
            if openai and set(node.get("required", ())) != set(node["properties"]):
                yield f"every strict property must be required: {node}"
        nodes += [
            *node.get("properties", {}).values(),
            *node.get("$defs", {}).values(),
            *node.get("anyOf", ()),
        ]
        nodes += [node["items"]] if "items" in node else []


def _declared(functions, key, *, openai=True):
    for function in functions:
        if not _NAME.fullmatch(function.get("name", "unnamed")):
            yield f"illegal name {function['name']!r}"
        if function.get("strict"):
            yield from _strict(function[key], openai=openai)


def _call(id, name, args, seen, pattern):
    if id in seen or not re.fullmatch(pattern, id):
        yield f"illegal or repeated call id {id!r}"
    if not _NAME.fullmatch(name) or not isinstance(args, dict):
        yield f"illegal call of {name!r} with {args!r}"
    seen.add(id)


def _chat(body):
    yield from _declared([tool["function"] for tool in body.get("tools", ())], "parameters")
    if format := body.get("response_format", {}).get("json_schema"):
        yield from _declared([format], "schema")
    if "tool_choice" in body and not body.get("tools"):
        yield "tool_choice without tools"
    seen, waiting = set(), set()
    for message in body["messages"]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                yield f"result without a call: {message}"
            waiting.discard(message["tool_call_id"])
            continue
        if waiting:
            yield f"calls without results: {waiting}"
        if not (message.get("content") or message.get("tool_calls")) or not _NAME.fullmatch(
            message.get("name", "x")
        ):
            yield f"empty message or illegal name: {message}"
        waiting = {call["id"] for call in message.get("tool_calls", ())}
        for call in message.get("tool_calls", ()):
            function = call["function"]
            yield from _call(
                call["id"], function["name"], json.loads(function["arguments"]), seen, r".{1,40}"
            )
    if waiting:
        yield f"calls without results: {waiting}"


def _responses(body):
    yield from _declared(body.get("tools", ()), "parameters")
    if format := body.get("text", {}).get("format"):
        yield from _declared([format], "schema")
    seen, waiting = set(), set()
    items = body["input"]
    if not items:
        yield "empty input"
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=False):
        kind = item.get("type", "message")
        if kind == "function_call":
            yield from _call(item["call_id"], item["name"], json.loads(item["arguments"]), seen, r".{1,64}")
            waiting.add(item["call_id"])
        elif kind == "function_call_output":
            if item["call_id"] not in waiting:
                yield f"result without a call: {item}"
            waiting.discard(item["call_id"])
        elif kind == "reasoning" and (not item.get("encrypted_content") or "id" not in following):
            yield f"reasoning that is not stored, or lacks its following item: {item}"
    if waiting:
        yield f"calls without results: {waiting}"


def _anthropic(body):
    from anthropic.types.message_create_params import MessageCreateParamsStreaming

    if unknown := body.keys() - MessageCreateParamsStreaming.__annotations__.keys() - {"anthropic_version"}:
        yield f"extra inputs are not permitted: {unknown}"
    if json.dumps(body).count('"cache_control": {') > 4:
        yield "a request may have four cache marks"
    system = body.get("system", "x")
    if (
        body.get("max_tokens", 0) < 1
        or not (system if isinstance(system, str) else system[0]["text"]).strip()
    ):
        yield "max_tokens is missing, or system is empty"
    tools = body.get("tools", ())
    yield from _declared(tools, "input_schema", openai=False)
    if sum(bool(tool.get("strict")) for tool in tools) > 20 or ("tool_choice" in body and not tools):
        yield "too many strict tools, or tool_choice without tools"
    if format := body.get("output_config", {}).get("format"):
        yield from _strict(format["schema"], openai=False)
    roles = [message["role"] for message in body["messages"]]
    if roles != ["user", "assistant"] * (len(roles) // 2) + ["user"]:
        yield f"turns must alternate, from the user's to the user's: {roles}"
    seen, waiting = set(), []
    for message in body["messages"]:
        blocks = message["content"]
        results = [block.get("tool_use_id") for block in blocks if block["type"] == "tool_result"]
        if (
            not blocks
            or sorted(results) != sorted(waiting)
            or any("tool_use_id" not in b for b in blocks[: len(waiting)])
        ):
            yield f"a message is empty, or does not begin with the results of {waiting}: {message}"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        inner = [
            each for block in blocks if isinstance(block.get("content"), list) for each in block["content"]
        ]
        for block in blocks + inner:
            if block["type"] == "text" and not block["text"].strip():
                yield "a text block is empty"
            elif block["type"] == "image" and message["role"] != "user":
                yield "only the user sends images"
            elif block["type"] == "thinking" and not block.get("signature"):
                yield "a thinking block has no signature"
            elif block["type"] == "tool_result" and block.get("is_error") and not block["content"]:
                yield "an error result is empty"
            elif block["type"] == "tool_use":
                yield from _call(block["id"], block["name"], block["input"], seen, r"[A-Za-z0-9_-]+")
                if not tools:
                    yield "tool_use blocks need tools"
