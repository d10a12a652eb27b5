import json
import re

import pytest
from jsonschema import Draft202012Validator

from espy import Agent, ToolError
from espy.toolkits import OpenAPIToolkit
from tests.loopback import WIRES
from tests.toolkits.openapi import questions
from tests.toolkits.openapi.specs import UNUSED, dangling

COUNTS = {"openai.yaml": 288, "petstore.yaml": 19, "slack.json": 174}


@pytest.fixture(scope="module")
def kits(shared):
    return {
        name: OpenAPIToolkit(shared / "data/openapi" / name, base_url=UNUSED, methods="all")
        for name in COUNTS
    }


@pytest.mark.parametrize(
    "name", ["petstore.yaml", "slack.json", pytest.param("openai.yaml", marks=pytest.mark.soak)]
)
def test_every_operation_has_a_legal_name_and_a_valid_schema(kits, name):
    operations, checked = kits[name].operations, set()
    assert len({each.name for each in operations}) == len(operations) == COUNTS[name]
    for operation in operations:
        schema = operation.parameters
        assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", each) for each in [operation.name, *operation.args])
        assert set(schema["required"]) <= set(schema["properties"])
        assert not dangling(schema)
        for part in [{**schema, "$defs": {}}, *schema.get("$defs", {}).values()]:
            if (text := json.dumps(part)) not in checked:
                checked.add(text)
                Draft202012Validator.check_schema(part)


def misses(kits, asked):
    firsts = {q: re.findall(r"(?m)^## (\w+ \S+)", kits[name].tools[-1](q))[:3] for name, q, _ in asked}
    return [question for _, question, right in asked if not set(right) & set(firsts[question])]


@pytest.mark.parametrize(("asked", "floor"), [(questions.QUESTIONS, 18), (questions.FRESH, 9)])
def test_the_right_operation_is_usually_among_the_first_three(kits, asked, floor):
    missed = misses(kits, asked)
    print(f"{len(asked) - len(missed)} of {len(asked)}; missed: {missed}")
    assert len(asked) - len(missed) >= floor


def test_the_explorer_shows_enough_to_ask_for_a_chat_completion(kits):
    explore = kits["openai.yaml"].tools[-1]
    first = explore("create a chat completion").split("\n\n")[0]
    assert first.startswith("## POST /chat/completions\n")
    assert all(
        each in first for each in ("model*: string", "messages*: [{", 'role*: "user"', "content*: string")
    )
    assert "json_schema*" in explore("POST /chat/completions", field="response_format")
    with pytest.raises(ToolError, match=r"no field 'prompt'.*messages"):
        explore("createChatCompletion", field="prompt")
    assert "The API has:" in explore("xyzzy")


@pytest.mark.parametrize("name", COUNTS)
def test_every_operation_can_be_shown_briefly_with_references_resolved(kits, name):
    for operation in kits[name].operations:
        route = operation.description.partition(": ")[0]
        outline = kits[name].tools[-1](route)
        assert outline.startswith(f"## {route}")
        assert "$ref" not in outline
        assert len(outline) < 8200


async def test_slack_is_sent_a_message_with_only_the_users_token(shared, web):
    kit = OpenAPIToolkit(
        shared / "data/openapi/slack.json", base_url=web.url, headers={"Authorization": "Bearer test"}
    )
    post = next(each for each in kit.operations if each.name == "chat_postMessage")
    await post.run({"channel": "C1", "text": "hi there"})
    assert (web.last.target, web.last.body) == ("/chat.postMessage", b"channel=C1&text=hi+there")


@pytest.mark.parametrize("wire", WIRES)
def test_every_tool_can_be_offered_on_each_wire(kits, server, wire):
    for kit in kits.values():
        tools = kit.tools + kit.operations
        for start in range(0, len(tools), 100):
            server.reply("Ready.")
            agent = Agent(None, server.model(wire), tools=tools[start : start + 100])
            assert agent.ask_sync("Ready?") == "Ready."
