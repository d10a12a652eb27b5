"""A model that refuses a part of a request is sent it another way, and that is remembered."""

import json
import random

import attrs
import pytest

from espy import Agent, Budget, Image, Message, ProviderError, Request, Schema, ToolCall
from espy.providers.catalog import PROVIDERS
from tests.loopback import Raw
from tests.providers.driving import HI, add, agent_on


@attrs.frozen
class Town:
    name: str


BERGEN = '{"name": "Bergen"}'


def refusing(server, complain, answer="ok", status=400):
    """Have the server refuse each request of which `complain(body)` gives a reason."""

    def respond(request):
        reason = complain(request.body)
        return Raw([json.dumps({"error": {"message": reason}}).encode()], status) if reason else answer

    server.respond = respond


def breaks_the_template(body):
    """Mistral's rule, the strictest: apart from tool calls and their results, turns alternate."""
    roles = [
        each["role"] for each in body["messages"] if each["role"] != "tool" and not each.get("tool_calls")
    ]
    roles = roles[1:] if roles[0] == "system" else roles
    if any(role != ("user", "assistant")[index % 2] for index, role in enumerate(roles)):
        return "Conversation roles must alternate user/assistant/user/assistant/..."


@pytest.mark.parametrize("status", [400, 500])
async def test_turns_alternate_for_a_template_that_demands_it(server, status):
    refusing(server, breaks_the_template, status=status)
    agent = agent_on(server, system="Be brief.", messages=[Message("user", "A passage.")])
    assert await agent.fork().ask("A question.") == await agent.fork().ask("Another.") == "ok"
    assert len(server.requests) == 3
    assert server.requests[1].messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "A passage.\n\nA question."},
    ]


def test_any_history_can_be_made_to_alternate_and_loses_no_text(server):
    refusing(server, breaks_the_template)
    model = server.model()
    picture = Image("https://example.com/cat.png")
    rng = random.Random(0)
    for _ in range(40):
        messages = [Message("user", "first")]
        for number in range(rng.randint(0, 8)):
            text = f"text {number}."
            choices = [
                Message(rng.choice(["user", "system", "assistant"]), text),
                Message("user", [picture, text], name="Ann"),
                Message("assistant", text, tool_calls=[ToolCall(f"c{number}", "add")]),
                Message("tool", [text, picture], tool_call_id=f"c{number - 1}"),
            ]
            messages.append(rng.choice(choices))
        assert Agent(None, model, messages=messages).ask_sync("last") == "ok"
        assert all(each.text in json.dumps(server.requests[-1].body) for each in messages)
    assert len(server.requests) == 42  # It learns once for histories with a system message, and once without.


async def test_a_model_with_no_system_role_gets_the_prompt_from_the_user(server):
    refusing(server, lambda body: body["messages"][0]["role"] == "system" and "System role not supported")
    assert await agent_on(server, system="Be brief.").ask("Why?") == "ok"
    assert server.requests[1].messages == [{"role": "user", "content": "Be brief.\n\nWhy?"}]


@pytest.mark.parametrize("accepted", ["json_object", None])
async def test_a_refused_json_schema_becomes_json_mode_and_then_words(server, accepted):
    def complain(body):
        if body.get("response_format", {}).get("type") not in (accepted, None):
            return "response_format of this type is unavailable"

    refusing(server, complain, BERGEN)
    agent = agent_on(server)
    for _ in range(2):
        assert await agent.fork().ask("Where?", output=Town) == Town("Bergen")
    formats = [each.body.get("response_format", {}).get("type") for each in server.requests]
    assert formats == ["json_schema", "json_object", *([accepted] if accepted else [None, None])]
    assert '"name": {"type": "string"}' in server.requests[-1].messages[0]["content"]


async def test_a_format_that_is_refused_only_beside_tools_is_kept_without_them(server):
    reason = "json mode cannot be combined with tool/function calling"
    refusing(server, lambda body: "tools" in body and "response_format" in body and reason, BERGEN)
    agent = agent_on(server)
    await agent.complete(tools=[add], output=Town)
    await agent.complete(output=Town)
    assert ["response_format" in each.body for each in server.requests] == [True, False, True]


def is_strict(body):
    return '"strict": true' in json.dumps(body) or "format" in body.get("output_config", {})


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        ("anthropic", "The compiled grammar is too large, which would cause performance issues."),
        ("anthropic", "Schema is too complex for compilation."),
        ("anthropic", "Invalid schema: Enum value None does not match declared type 'string'"),
        ("openai", "Invalid schema for function 'add': \" is not allowed in string literals"),
        ("openai-chat", "Invalid schema for response_format 'Town': \\n is not allowed in string literals"),
    ],
)
async def test_a_refused_strict_schema_is_sent_again_as_it_is(server, provider, reason):
    refusing(server, lambda body: is_strict(body) and reason, BERGEN)
    agent = agent_on(server, provider)
    for _ in range(2):
        assert (await agent.fork().complete(tools=[add], output=Town)).text == BERGEN
    assert [is_strict(each.body) for each in server.requests] == [True, False, False]


async def test_strict_false_never_sends_a_strict_schema(server, wire):
    server.respond = lambda request: BERGEN
    for strict in (True, False):  # The first leaves the strict forms cached on the same schemas.
        await agent_on(server, wire, strict=strict).complete(tools=[add], output=Town)
    assert [is_strict(each.body) for each in server.requests] == [True, False]
    assert "string" in json.dumps(server.requests[-1].body)  # The type of the town's name.


async def test_a_refusal_that_nothing_cures_is_raised(server, wire):
    refusing(server, lambda body: "Invalid schema for response_format: roles must alternate, with tools")
    with pytest.raises(ProviderError, match="Invalid schema") as caught:
        await agent_on(server, wire).complete(tools=[add], output=Town)
    assert not caught.value.retryable
    assert len(server.requests) <= 5


async def test_a_model_that_cannot_reason_with_tools_still_reasons_without_them(server):
    def complain(body):
        if "tools" in body and body.get("reasoning_effort") != "none":
            return "Function tools with reasoning_effort are not supported for this model."

    refusing(server, complain)
    await agent_on(server, tools=[add]).ask("go")
    agent = agent_on(server, reasoning_effort="high")
    with pytest.warns(UserWarning, match='only with reasoning_effort="none"'):
        await agent.complete(tools=[add])
    await agent.complete()
    await agent.complete(tools=[add], reasoning_effort="none")
    efforts = [each.body.get("reasoning_effort") for each in server.requests]
    assert efforts == [None, "none", "high", "none", "high", "none"]


@pytest.mark.parametrize(
    ("provider", "param", "field", "reason"),
    [
        ("openai", {"reasoning_effort": "low"}, "reasoning", "Unsupported parameter: 'reasoning.effort'"),
        ("anthropic", {"reasoning_effort": "low"}, "output_config", "This model does not support effort."),
        ("anthropic", {"stop": "END"}, "stop_sequences", "stop_sequences is not supported"),
        (
            "moonshot",
            {"temperature": 0},
            "temperature",
            "invalid temperature: only 1 is allowed for this model",
        ),
    ],
)
async def test_a_refused_param_is_learned_under_its_name_on_the_wire(server, provider, param, field, reason):
    refusing(server, lambda body: field in body and reason)
    agent = agent_on(server, provider, **param)
    with pytest.warns(UserWarning, match=f"has no {next(iter(param))}"):
        assert await agent.fork().ask("a") == await agent.fork().ask("b") == "ok"
    assert len(server.requests) == 3


async def test_a_temperature_out_of_range_stays_an_error(server):
    server.error(400, "invalid temperature: must be at most 1")
    with pytest.raises(ProviderError, match="at most 1"):
        await agent_on(server, temperature=2).ask("go")


async def test_a_budgets_limit_goes_in_the_field_that_the_server_reads(server, monkeypatch):
    def limits():
        return [name for each in server.requests for name in each.body if name.startswith("max_")]

    reason = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    refusing(server, lambda body: "max_tokens" in body and reason)
    await Agent(None, server.model(), budget=Budget(tokens=500)).ask("go")
    assert limits() == ["max_tokens", "max_completion_tokens"]

    server.requests.clear()  # At OpenAI's own address, nothing has to be learned.
    monkeypatch.setitem(PROVIDERS, "openai-chat", attrs.evolve(PROVIDERS["openai-chat"], url=server.url))
    await server.model(max_tokens=5).complete(HI)
    assert limits() == ["max_completion_tokens"]


async def test_ollama_is_sent_what_it_would_drop_in_a_form_that_it_keeps(server):
    def visit(town: Town, others: list[Town]) -> None:
        """Visit a town."""

    server.respond = lambda request: BERGEN
    agent = agent_on(server, "ollama", messages=[Message("user", "Go.")])
    await agent.complete(tools=[add, visit], tool_choice="visit")
    await agent.complete(tools=[add], tool_choice="none", output=Town)
    forced, typed = server.requests
    [tool] = forced.body["tools"]
    assert "$ref" not in json.dumps(tool)
    assert tool["function"]["parameters"]["properties"]["others"]["items"]["required"] == ["name"]
    assert forced.text == "Go.\n\nCall the visit tool now."
    assert "tools" not in typed.body
    assert typed.body["format"]["required"] == ["name"]
    assert '"name": {"type": "string"}' in typed.messages[0]["content"]


async def test_definitions_that_refer_to_each_other_expand_to_a_bounded_size(server):
    server.validate = False
    server.reply("ok")
    references = {f"d{number}": {"$ref": f"#/$defs/d{number}"} for number in range(20)}
    node = {"type": "object", "properties": references}
    tangle = Schema("tangle", "", {**node, "$defs": dict.fromkeys(references, node)})
    await server.model("ollama").complete(Request(messages=HI.messages, tools=(tangle,)))
    sent = json.dumps(server.requests[0].body)
    assert ("$ref" in sent, len(sent) < 10**5) == (False, True)
