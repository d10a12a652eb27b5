"""The mock of Gemini's API. Its requests and replies are checked against the types of Google's SDK."""

import base64
import json
import re
import warnings
from functools import cache

FOREIGN_SIGNATURE = base64.b64encode(b"skip_thought_signature_validator").decode()
_SIGNED = "signed by the mock: "


@cache
def _types():
    with warnings.catch_warnings(action="ignore"):
        from google.genai import types
    return types


def mistakes(type_name, value):
    """Why the SDK's type does not take `value` just as it is."""
    kind = getattr(_types(), type_name)
    try:
        parsed = kind.model_validate_json(json.dumps(value))
    except (ValueError, UserWarning) as error:  # An unknown enum value is a warning, and so an error here.
        return [f"{type_name}: {error}"]
    # The types also take Python's spelling of a field, which the API's documentation does not have.
    spelled = parsed.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return [] if _keys(spelled) == _keys(value) else [f"{type_name}: a field is misspelt in {value}"]


def _keys(value):
    if isinstance(value, dict):
        return {key: _keys(each) for key, each in value.items()}
    return list(map(_keys, value)) if isinstance(value, list) else None


def signature(number):
    return base64.b64encode(f"{_SIGNED}{number}".encode()).decode()


def problems(body):
    pieces = {
        "systemInstruction": "Content",
        "toolConfig": "ToolConfig",
        "generationConfig": "GenerationConfig",
    }
    if unknown := body.keys() - {*pieces, "contents", "tools", "continuationToken"}:
        yield f"unknown fields: {unknown}"
    for field in pieces.keys() & body.keys():
        yield from mistakes(pieces[field], body[field])
    tools = body.get("tools", ())
    for tool in tools:
        yield from mistakes("Tool", tool)
    for content in body["contents"]:
        yield from mistakes("Content", content)
    functions = [function for tool in tools for function in tool.get("functionDeclarations", ())]
    config = body.get("toolConfig", {})
    if "functionCallingConfig" in config and not functions:
        yield "functionCallingConfig without functions"
    if functions and len(tools) > 1 and not config.get("includeServerSideToolInvocations"):
        yield "built-in tools beside functions need includeServerSideToolInvocations"
    if re.search(r'"(const|exclusiveM\w+)": [^{]', json.dumps([functions, body.get("generationConfig")])):
        yield "a schema has an unsupported keyword"
    yield from _turns(body["contents"])


def _turns(contents):
    roles = " ".join(content["role"] for content in contents)
    if not re.fullmatch(r"user( user| model user)*", roles):
        yield f"each of the model's turns must stand between the user's: {roles}"
    waiting = []
    for content in contents:
        parts = content["parts"]
        if not parts or {"text": ""} in parts:
            yield f"a turn or a part is empty: {content}"
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        if [(each["name"], each.get("id")) for each in results] != waiting or len(parts) > len(results) > 0:
            yield f"a turn must hold the results of {waiting}, and nothing else: {content}"
        calls = [part for part in parts if "functionCall" in part]
        waiting = [(part["functionCall"]["name"], part["functionCall"].get("id")) for part in calls]
        if calls:
            given = calls[0].get("thoughtSignature", "")
            if given != FOREIGN_SIGNATURE and not base64.b64decode(given).startswith(_SIGNED.encode()):
                yield f"the first call has no valid thoughtSignature: {content}"


def embedding_problems(body):
    if not 1 <= len(body["requests"]) <= 100:
        yield "a batch has 1 to 100 requests"
    for request in body["requests"]:
        if request.keys() - {"model", "content", "outputDimensionality"} or request["model"][:7] != "models/":
            yield f"not an embedding request: {request}"
        yield from mistakes("Content", request["content"])


def embeddings(body, embed):
    texts = [request["content"]["parts"][0]["text"] for request in body["requests"]]
    size = body["requests"][0].get("outputDimensionality")
    reply = {
        "embeddings": [{"values": embed(text)[:size]} for text in texts],
        "usageMetadata": {"promptTokenCount": sum(len(text.split()) for text in texts)},
    }
    assert not mistakes("EmbedContentResponse", reply)
    return reply


def response(*parts, usage=None, **candidate):
    """A whole reply, or one event of a stream."""
    body = {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **candidate}]}
    if usage:
        body["usageMetadata"] = usage
    found = mistakes("GenerateContentResponse", body)
    assert not found, found
    return body


def render(text, pieces, calls, finish, usage, reasoning, number):
    thoughts = [{"text": reasoning, "thought": True}] if reasoning else []
    last = [{"functionCall": {"id": id, "name": name, "args": json.loads(args)}} for id, name, args in calls]
    last = last or [{"text": ""}]
    last[0]["thoughtSignature"] = signature(number)
    counts = usage and {
        "promptTokenCount": usage[0],
        "candidatesTokenCount": usage[1],
        "cachedContentTokenCount": usage[2],
    }
    ending = {
        "usage": counts,
        "finishReason": {"length": "MAX_TOKENS", "refusal": "SAFETY"}.get(finish, "STOP"),
    }
    events = [response(thought) for thought in thoughts]
    events += [response({"text": piece}) if isinstance(piece, str) else piece for piece in pieces]
    whole = response(*thoughts, *([{"text": text}] if text else []), *last, **ending)
    return whole, [*events, response(*last, **ending)]
