"""Servers say the same things in many ways, and each way gives the same error."""

import json

import pytest

from espy import Agent, AuthError, ContextOverflowError, ProviderError, RateLimitError, ToolCall
from espy.batch import run_batch
from espy.testing import ScriptedModel
from tests.loopback import KEY
from tests.providers.driving import HI, add, agent_on, ping, results


async def failure_of(model):
    with pytest.raises(ProviderError) as caught:
        await model.complete(HI)
    return caught.value


async def test_an_overflow_is_recognised_in_any_words(server):
    model = server.model()
    for words in [
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "Invalid request: Your request exceeded model token limit: 8192",
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
        "This model's maximum input length is 8192.",
        "Please reduce the length of the messages or completion.",
        "too many tokens: size limit exceeded by 808 tokens.",
        "Input tokens exceed the configured limit of 8192 tokens.",
        "Your conversation is too long.",
        "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
        "Prompt contains 9000 tokens, too large for model with 8192 maximum",
    ]:
        server.error(400, words)
        assert type(await failure_of(model)) is ContextOverflowError, words
    for status, words, kind in [
        (429, "Too many tokens, please wait before trying again.", RateLimitError),
        (400, "'Adds numbers...' is too long - 'tools.0.function.description'", ProviderError),
        (400, "The function name is too long.", ProviderError),
    ]:
        server.error(status, words)
        assert type(await failure_of(model)) is kind, words


async def test_a_gateways_error_gives_the_reason_of_the_server_behind_it(server):
    inner = {"error": {"message": f"prompt is too long for {KEY}"}}
    for raw in (json.dumps(inner), inner, inner["error"]["message"]):
        server.error(400, "Provider returned error", code=400, metadata={"raw": raw})
        error = await failure_of(server.model())
        assert type(error) is ContextOverflowError
        assert "Provider returned error: prompt is too long for [key]" in str(error)


@pytest.mark.parametrize(
    ("status", "fields"),
    [
        (400, {"message": "Your credit balance is too low to access the Anthropic API."}),
        (400, {"message": "You have reached your specified workspace API usage limits."}),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}),
        (403, {"message": "Your team has used all available credits."}),
    ],
)
async def test_an_account_with_no_credit_is_not_retried_and_stops_a_batch(server, tmp_path, status, fields):
    server.error(status, **fields)
    agent = Agent(None, server.model("anthropic"))
    with pytest.raises(ProviderError, match="out of credit") as caught:
        await run_batch(
            Agent.ask, ["go"] * 5, tmp_path / "out.jsonl", agent=agent, concurrency=1, progress=False
        )
    assert (type(caught.value), len(server.requests)) == (ProviderError, 1)


async def test_a_tool_call_that_the_server_could_not_parse_is_tried_again(server):
    server.error(400, "Failed to call a function.", code="tool_use_failed", failed_generation="<function=")
    server.reply(tool_calls=[("add", {"a": 1, "b": 2})])
    server.reply("3")
    agent = agent_on(server, tools=[add], max_retries=1)
    assert await agent.ask("1 + 2?") == "3"
    assert results(agent) == ["3"]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "add", "arguments": {"a": 1}}',
        '```json\n{"type": "function", "name": "add", "parameters": {"a": 1}}\n```',
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        '[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]',
        '<function=add>{"a": 1}</function>',
    ],
)
def test_a_tool_call_written_as_the_answer_is_warned_of(text):
    with pytest.warns(UserWarning, match="react_text"):
        assert Agent(None, ScriptedModel([text]), tools=[add]).ask_sync("Add.") == text


@pytest.mark.parametrize(
    "text", ['{"name": "Oslo", "arguments": 3}', 'Send {"name": "add", "arguments": {}}']
)
def test_other_json_in_an_answer_is_not_warned_of(text):
    assert Agent(None, ScriptedModel([text]), tools=[add]).ask_sync("Add.") == text


def test_json_inside_a_string_is_unpacked_only_where_text_is_not_allowed():
    seen = []

    def plan(days: list[int], rooms: dict[str, list[int]] | None, note: str, either: str | list[int]):
        seen.append((days, rooms, note, either))

    args = {"days": "[1, 2]", "rooms": '{"a": "[3]"}', "note": "[4]", "either": "[5]"}
    calls = [ToolCall("1", "plan", args), ToolCall("2", "plan", {**args, "days": "[1,"})]
    agent = Agent(None, ScriptedModel([calls, "Done."]), tools=[plan])
    agent.ask_sync("Plan.")
    assert seen == [([1, 2], {"a": [3]}, "[4]", "[5]")]
    assert "days: Input should be a valid array" in results(agent)[1]


@pytest.mark.parametrize(
    "words", ["Your project has exceeded its monthly spending cap.", "Your prepayment credits are depleted."]
)
async def test_geminis_spending_cap_is_not_retried(server, words):
    server.error(429, words, code=429)
    with pytest.raises(ProviderError) as raised:
        await agent_on(server, "gemini", max_retries=2).ask("Hi")
    assert (raised.value.code, len(server.requests)) == ("insufficient_quota", 1)


async def test_xais_400_for_a_wrong_key_is_an_auth_error(server):
    server.json({"error": "Incorrect API key provided: ab***cd."}, status=400)
    with pytest.raises(AuthError):
        await agent_on(server, "xai").ask("Hi")


@pytest.mark.filterwarnings("ignore:.*presence_penalty")
async def test_xai_names_a_refused_param_in_camel_case(server):
    server.json({"error": "Model test does not support parameter presencePenalty."}, status=400)
    server.reply("ok")
    assert await agent_on(server, "xai", presence_penalty=1).ask("Hi") == "ok"
    assert "presence_penalty" not in server.requests[1].body


async def test_openrouters_404_for_a_forced_tool_is_worked_round(server):
    server.error(404, "No endpoints found that support the provided 'tool_choice' value.", code=404)
    server.reply(tool_calls=[("ping", {})])
    reply = await agent_on(server, "openrouter", tools=[ping]).complete(tools=[ping], tool_choice="ping")
    assert reply.tool_calls[0].name == "ping"
    assert server.requests[1].body.get("tool_choice") in (None, "auto")
