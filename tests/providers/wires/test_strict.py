import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from espy import Message, Request, Schema
from tests.providers.driving import agent_on, results


class Part(pydantic.BaseModel):
    parts: list["Part"] = []


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    title: str = "Tom"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    guest: Cat = pydantic.Field(description="Who visits.")


def holding(schema, **fields):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"], **fields}


async def sent_tool(server, provider, schema):
    server.reply("ok")
    await server.model(provider).complete(Request(tools=(Schema("t", "", schema),)))
    tool = server.requests[-1].body["tools"][0]
    tool = tool.get("function", tool)
    return tool.get("strict", False), tool.get("parameters") or tool["input_schema"]


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
async def test_defaults_become_required_but_nullable(server, provider):
    def find(text: str, limit: int = 5, tag: str | None = None):
        return f"{text} {limit} {tag}"

    args = {"text": "x", "limit": None, "tag": None}
    server.reply(tool_calls=[("find", args)])
    server.reply("done")
    agent = agent_on(server, provider, tools=[find])
    await agent.ask("go")
    [tool] = server.requests[0].body["tools"]
    tool = tool.get("function", tool)
    assert (tool["strict"], tool["parameters"]["required"]) == (True, ["text", "limit", "tag"])
    jsonschema.validate(args, tool["parameters"])
    assert not jsonschema.Draft202012Validator(tool["parameters"]).is_valid({**args, "text": None})
    assert results(agent) == ["x 5 None"]


CAT = {"kind": "cat", "title": "Tom"}
# A schema, a value that it allows, and whether it can be strict on OpenAI and on Anthropic.
CASES = {
    "no parameters": ({}, {}, True, True),
    "tagged union": (Home.model_json_schema(), {"pet": {"kind": "dog"}, "guest": CAT}, True, True),
    "recursive": (Part.model_json_schema(), {"parts": [{"parts": []}]}, True, False),
    "bounds": (holding({"type": "integer", "minimum": 1}), {"x": 1}, True, False),
    "unknown format": (holding({"type": "string", "format": "path"}), {"x": "a"}, True, True),
    "old definitions": (
        holding({"$ref": "#/definitions/A"}, definitions={"A": {"type": "null"}}),
        {"x": None},
        True,
        True,
    ),
    "free dict": (holding({"type": "object"}), {"x": {"a": 1}}, False, False),
    "typed dict": (
        holding({"type": "object", "additionalProperties": {"type": "integer"}}),
        {"x": {"a": 1}},
        False,
        False,
    ),
    "anything": (holding({}), {"x": [1]}, False, False),
    "boolean schema": (holding(True), {"x": 1}, False, False),
    "tuple": (holding({"type": "array", "prefixItems": [{"type": "integer"}]}), {"x": [1]}, False, False),
    "null is not the default": (
        holding({"type": ["integer", "null"], "default": 5}, required=[]),
        {"x": None},
        False,
        True,
    ),
    "root union": (
        {"oneOf": [holding({"type": "integer"}), holding({"type": "string"})]},
        {"x": 1},
        False,
        False,
    ),
}


@pytest.mark.parametrize(("schema", "value", "on_openai", "on_anthropic"), CASES.values(), ids=CASES)
async def test_a_schema_is_strict_only_where_its_meaning_survives(
    server, wire, schema, value, on_openai, on_anthropic
):
    before = json.dumps(schema)
    strict, sent = await sent_tool(server, wire, schema)
    assert strict == (on_anthropic if wire == "anthropic" else on_openai)
    assert sent["type"] == "object"
    jsonschema.validate(value, sent)
    assert json.dumps(schema) == before


async def test_anthropic_is_told_in_words_what_its_format_cannot_say(server):
    server.respond = lambda request: "{}"
    model, hi = server.model("anthropic"), (Message("user", "hi"),)
    for schema in (holding({"type": "integer", "minimum": 1}), Part.model_json_schema()):
        await model.complete(Request(messages=hi, output=Schema("out", "", schema)))
    bounded, recursive = server.requests
    assert bounded.body["output_config"]["format"]["schema"]["properties"]["x"]["description"] == "minimum: 1"
    assert "output_config" not in recursive.body
    assert '"parts"' in recursive.text


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
@pytest.mark.parametrize("email", [{"type": ["string", "null"]}, {"$ref": "#/$defs/Email"}])
async def test_a_field_that_null_would_clear_can_be_left_out(server, provider, email):
    schema = {"properties": {"email": email}, "$defs": {"Email": {"type": ["string", "null"]}}}
    server.reply("done")
    await agent_on(server, provider).complete(tools=[Schema("edit", "", {"type": "object", **schema})])
    [tool] = server.requests[0].body["tools"]
    tool = tool.get("function", tool)
    assert (tool["strict"], tool["parameters"].get("required")) == (False, None)
