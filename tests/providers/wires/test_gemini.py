"""Gemini's wire. The mock checks each request, and each of its own replies, against Google's SDK."""

import base64
import json
from typing import Literal

import attrs
import openai
import pydantic
import pytest

from espy import (
    Agent,
    AuthError,
    Budget,
    Citation,
    CompletionModel,
    EmbeddingModel,
    Image,
    IncompleteReplyError,
    Message,
    ProviderError,
    ProviderTool,
    RateLimitError,
    RefusalError,
    Schema,
    ToolCall,
    ToolError,
)
from tests.cli.driving import PNG
from tests.loopback import KEY
from tests.providers import gemini
from tests.providers.driving import HI, add, agent_on, ping
from tests.providers.gemini import response, signature

USAGE = {"promptTokenCount": 10, "candidatesTokenCount": 5}


def google_error(server, code, status, message, *details):
    server.json(
        {"error": {"code": code, "message": message, "status": status, "details": details}}, status=code
    )


def test_the_mock_notices_what_the_sdk_does_not_know():
    def problems(**fields):
        return list(gemini.problems({"contents": [{"role": "user", "parts": [{"text": "hi"}]}], **fields}))

    assert not problems(generationConfig={"topP": 1})
    assert problems(generationConfig={"top_p": 1})
    assert problems(generationConfig={"maxTokens": 1})
    assert problems(generationConfig={"thinkingConfig": {"thinkingLevel": "HUGE"}})
    assert problems(contents=[{"role": "assistant", "parts": [{"text": "hi"}]}])


async def test_a_reply_comes_with_its_usage_and_cost(server, streamed):
    counts = {**USAGE, "thoughtsTokenCount": 7, "cachedContentTokenCount": 4, "toolUsePromptTokenCount": 2}
    last = response({"text": " there."}, finishReason="STOP", usage=counts)
    if streamed:
        server.events(response({"text": "Hi"}, usage={"promptTokenCount": 10}), last)
    else:
        server.json(response({"text": "Hi"}, {"text": " there."}, finishReason="STOP", usage=counts))
    agent = agent_on(server, "gemini:models/gemini-3.8-flash", streamed=streamed, system="Be kind.")

    assert await agent.ask("Hello") == "Hi there."

    [request] = server.requests
    method = "streamGenerateContent?alt=sse" if streamed else "generateContent"
    assert request.path == f"/v1/models/gemini-3.8-flash:{method}"
    assert (request.headers["x-goog-api-key"], request.headers.get("authorization")) == (KEY, None)
    assert request.body["systemInstruction"] == {"parts": [{"text": "Be kind."}]}
    assert agent.data == (["Hi", " there."] if streamed else [])
    usage = agent.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens, usage.reasoning_tokens) == (
        12,
        4,
        12,
        7,
    )
    assert usage.cost > 0


async def test_a_models_name_stays_a_name_in_the_address(server):
    server.reply("ok")
    await agent_on(server, "gemini:../a?b#c", base_url=f"{server.url}?tenant=1").ask("hi")
    assert server.requests[0].path == "/v1/models/..%2Fa%3Fb%23c:streamGenerateContent?alt=sse&tenant=1"


async def test_parts_go_back_as_they_came_even_after_a_save(server, streamed):
    def broken() -> str:
        raise ToolError("No line.")

    parts = [
        {"text": "Let me "},
        {"text": "see."},
        {"functionCall": {"name": "add", "args": {"a": 1, "b": 2}}, "thoughtSignature": signature(1)},
        {"functionCall": {"name": "broken", "args": {}, "id": "given"}},
        {"text": "", "thoughtSignature": signature(2)},
    ]
    if streamed:
        server.events(*map(response, parts), response({"text": ""}, finishReason="STOP", usage=USAGE))
    else:
        server.json(response(*parts, finishReason="STOP", usage=USAGE))
    server.respond = lambda request: "3"
    agent = agent_on(server, "gemini", streamed=streamed, tools=[add, broken])

    assert await agent.ask("Add.") == "3"
    await Agent.from_dict(agent.to_dict(), model=agent.model).ask("Thanks.")

    assert agent.messages[1].finish_reason == "tool_calls"
    for request in server.requests[1:]:
        assert request.messages[1] == {"role": "model", "parts": [{"text": "Let me see."}, *parts[2:]]}
        first, second = [part["functionResponse"] for part in request.messages[2]["parts"]]
        assert first == {"name": "add", "response": {"output": "3"}}
        assert (second["id"], list(second["response"])) == ("given", ["error"])


async def test_another_models_calls_get_the_documented_signature(server):
    server.reply(tool_calls=[("ping", {}), ("ping", {})])
    server.respond = lambda request: "ok"
    agent = agent_on(server, "gemini:one", tools=[ping])
    await agent.ask("Ping twice.")
    agent.model = server.model("gemini:other")

    await agent.ask("Again.")

    calls = server.requests[-1].messages[1]["parts"]
    assert [call.get("thoughtSignature") for call in calls] == [gemini.FOREIGN_SIGNATURE, None]


class Order(pydantic.BaseModel):
    kind: Literal["order"]
    const: int = pydantic.Field(gt=0)
    parent: "Order | None" = None


async def test_a_typed_output_is_sent_in_geminis_dialect_and_checked_in_full(server):
    server.reply('{"kind": "order", "const": 0}')
    server.reply('{"kind": "order", "const": 2}')

    assert await agent_on(server, "gemini").ask("Order.", output=Order) == Order(kind="order", const=2)

    config = server.requests[0].body["generationConfig"]
    assert config["responseMimeType"] == "application/json"
    assert '"enum": ["order"]' in json.dumps(config)
    assert '"const": {' in json.dumps(config)


@pytest.mark.parametrize(
    ("choice", "sent"),
    [
        ("auto", None),
        ("none", {"mode": "NONE"}),
        ("required", {"mode": "ANY"}),
        ("add", {"mode": "ANY", "allowedFunctionNames": ["add"]}),
    ],
)
async def test_a_tool_can_be_forced_or_forbidden(server, choice, sent):
    server.reply("ok")
    await agent_on(server, "gemini").complete(tools=[add, ping], tool_choice=choice)
    assert server.requests[0].body.get("toolConfig", {}).get("functionCallingConfig") == sent


@pytest.mark.parametrize(
    ("model", "effort", "sent"),
    [
        ("gemini-3.8-flash", "high", {"thinkingLevel": "HIGH"}),
        ("gemini-3.8-flash", "minimal", {"thinkingLevel": "LOW"}),
        ("gemini-3.5-flash-lite", "none", {"thinkingLevel": "MINIMAL"}),
        ("gemini-2.5-flash", "none", {"thinkingBudget": 0}),
    ],
)
async def test_params_go_into_the_generation_config(server, model, effort, sent):
    server.reply("ok")
    params = {"temperature": 0, "stop": "END", "seed": 7, "max_tokens": 50, "reasoning_effort": effort}
    await server.model(f"gemini:{model}", **params, extra_body={"generationConfig": {"topK": 3}}).complete(HI)
    assert server.requests[0].body["generationConfig"] == {
        "temperature": 0,
        "stopSequences": ["END"],
        "seed": 7,
        "maxOutputTokens": 50,
        "thinkingConfig": sent,
        "topK": 3,
    }


async def test_extra_body_cannot_lift_a_budgets_limit(server):
    server.reply("ok")
    model = server.model("gemini", extra_body={"generationConfig": {"maxOutputTokens": 60_000}})
    await Agent(None, model, budget=Budget(tokens=500)).ask("hi")
    assert server.requests[0].body["generationConfig"]["maxOutputTokens"] < 500


async def test_images_go_as_bytes_or_by_url_and_leave_a_tools_result(server):
    server.reply("ok")
    call = ToolCall("1", "look")
    messages = [
        Message("user", ["Compare.", Image("https://example.com/a.webp?size=2")]),
        Message("assistant", tool_calls=[call]),
        Message("tool", [Image(PNG)], tool_call_id="1"),
    ]
    await agent_on(server, "gemini", messages=messages).complete()
    turns = server.requests[0].messages
    assert turns[0]["parts"][1] == {
        "fileData": {"mimeType": "image/webp", "fileUri": "https://example.com/a.webp?size=2"}
    }
    assert turns[3]["parts"][1] == {
        "inlineData": {"mimeType": "image/png", "data": base64.b64encode(PNG).decode()}
    }


async def test_search_results_are_cited_and_code_goes_back(server):
    code = {"executableCode": {"language": "PYTHON", "code": "print(2)"}}
    result = {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "2"}}
    first = {"groundingChunks": [{"web": {"uri": "https://a.example", "title": "A"}}]}
    second = {
        "webSearchQueries": ["oslo", "oslo size"],
        "groundingChunks": [{"web": {"uri": "https://b.example", "title": "B"}}],
        "groundingSupports": [
            {"segment": {"text": "Oslo is café-rich."}, "groundingChunkIndices": [1, 0, 9]}
        ],
    }
    server.events(
        response(code, result, groundingMetadata=first),
        response({"text": "Oslo is café-rich."}, groundingMetadata=second, finishReason="STOP", usage=USAGE),
    )
    server.reply("ok")
    agent = agent_on(
        server, "gemini", tools=[add, ProviderTool("web_search"), ProviderTool("code_execution")]
    )

    assert await agent.ask("Oslo?") == "Oslo is café-rich."
    assert agent.messages[-1].citations == (
        Citation("https://b.example", "B", "Oslo is café-rich."),
        Citation("https://a.example", "A", "Oslo is café-rich."),
    )
    await agent.ask("More.")

    assert server.requests[0].body["tools"][1:] == [{"googleSearch": {}}, {"codeExecution": {}}]
    assert server.requests[1].messages[1]["parts"][:2] == [code, result]


async def test_logprobs_are_read_where_zero_is_left_out(server):
    chosen = [{"token": "Y", "logProbability": -0.5}, {"token": "es"}]
    server.json(response({"text": "Yes"}, finishReason="STOP", logprobsResult={"chosenCandidates": chosen}))
    reply = await server.model("gemini", logprobs=True).complete(HI)
    assert reply.logprobs == (("Y", -0.5), ("es", 0.0))
    assert server.requests[0].body["generationConfig"] == {"responseLogprobs": True}


@pytest.mark.parametrize(
    ("reason", "kind", "retryable"),
    [
        ("SAFETY", RefusalError, False),
        ("RECITATION", RefusalError, False),
        ("MALFORMED_FUNCTION_CALL", IncompleteReplyError, True),
        ("MISSING_THOUGHT_SIGNATURE", IncompleteReplyError, False),
    ],
)
async def test_a_reply_that_ends_badly_is_an_error_that_is_paid_for(server, reason, kind, retryable):
    server.json(response(finishReason=reason, usage=USAGE))
    with pytest.raises(kind, match=reason) as caught:
        await server.model("gemini").complete(HI)
    assert (caught.value.retryable, caught.value.usage.input_tokens) == (retryable, 10)


async def test_a_blocked_prompt_is_a_refusal(server):
    blocked = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}, "usageMetadata": USAGE}
    assert not gemini.mistakes("GenerateContentResponse", blocked)
    server.events(blocked)
    with pytest.raises(RefusalError, match="PROHIBITED_CONTENT"):
        await agent_on(server, "gemini").ask("hi")


async def test_a_stream_with_no_finish_reason_is_not_kept(server):
    server.events(response({"text": "Half"}, usage=USAGE))
    agent = agent_on(server, "gemini")
    with pytest.raises(IncompleteReplyError):
        await agent.ask("hi")
    assert not agent.messages


async def test_a_wrong_key_is_an_auth_error_that_does_not_show_it(server):
    google_error(server, 400, "INVALID_ARGUMENT", f"API key {KEY} not valid.", {"reason": "API_KEY_INVALID"})
    with pytest.raises(AuthError, match="GEMINI_API_KEY") as caught:
        await server.model("gemini").complete(HI)
    assert KEY not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("quota", "kind"), [("RequestsPerMinute", RateLimitError), ("RequestsPerDay", ProviderError)]
)
async def test_a_minutes_quota_is_waited_for_and_a_days_is_not(server, quota, kind):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "45.8s"}]
    google_error(server, 429, "RESOURCE_EXHAUSTED", "You exceeded your current quota.", *details)
    with pytest.raises(ProviderError) as caught:
        await server.model("gemini").complete(HI)
    error = caught.value
    assert (type(error), error.retryable, error.retry_after) == (kind, kind is RateLimitError, 45.8)


async def test_a_redirect_does_not_take_the_key_along(server):
    server.raw(status=307, headers={"location": f"{server.root}/elsewhere"})
    with pytest.raises(ProviderError, match="moved to"):
        await server.model("gemini").complete(HI)
    assert len(server.requests) == 1


def test_it_takes_no_client():
    with pytest.raises(TypeError, match="gemini takes no client"):
        CompletionModel("gemini:m", client=openai.AsyncOpenAI(api_key=KEY))


async def test_embeddings_go_a_hundred_at_a_time(server):
    texts = [f"word{number}" for number in range(101)]
    embedder = EmbeddingModel("gemini:gemini-embedding-2", base_url=server.url, api_key=KEY, dimensions=32)
    agent = Agent(None, server.model("gemini"))

    vectors = await agent.do_action(lambda _: embedder.embed(texts))

    assert vectors == [server.embed(text)[:32] for text in texts]
    assert [len(request.body["requests"]) for request in server.requests] == [100, 1]
    assert server.requests[0].path == "/v1/models/gemini-embedding-2:batchEmbedContents"
    assert agent.usage.input_tokens == 101
    assert agent.usage.cost > 0


async def test_a_reply_that_is_to_be_continued_is_one_message(server, streamed):
    for body in (
        response({"text": "One,"}, finishReason="CONTINUATION", continuationToken="bW9yZQ==", usage=USAGE),
        response({"text": " two."}, finishReason="STOP", usage=USAGE),
    ):
        (server.events if streamed else server.json)(body)
    agent = agent_on(server, "gemini", streamed=streamed)

    assert await agent.ask("Count.") == "One, two."

    first, second = [request.body for request in server.requests]
    assert second == {**first, "continuationToken": "bW9yZQ=="}
    assert (agent.data, agent.usage.input_tokens) == (["One,", " two."] if streamed else [], 20)


async def test_what_a_model_rejects_is_left_out_of_the_next_attempt(server):
    google_error(server, 400, "INVALID_ARGUMENT", "Logprobs is not enabled for this model")
    google_error(
        server,
        400,
        "INVALID_ARGUMENT",
        "Function calling with a response mime type: 'application/json' is unsupported",
    )
    server.reply('{"value": 1}')
    with pytest.warns(UserWarning, match="has no logprobs"):
        await agent_on(server, "gemini", logprobs=True).complete(tools=[add], output=int)
    assert server.requests[-1].body["generationConfig"] == {}
    assert "integer" in json.dumps(server.requests[-1].body["systemInstruction"])


async def test_a_description_beside_a_reference_is_kept_and_a_name_starts_with_no_digit(server):
    account = {"$ref": "#/$defs/Account", "description": "Where it is taken from."}
    schema = {"type": "object", "properties": {"a": account}, "$defs": {"Account": {"type": "string"}}}
    server.reply(tool_calls=[("_2fa", {"a": "x"})])
    reply = await server.model("gemini").complete(attrs.evolve(HI, tools=(Schema("2fa", "", schema),)))
    [declared] = server.requests[0].body["tools"][0]["functionDeclarations"]
    assert (declared["name"], reply.tool_calls[0].name) == ("_2fa", "2fa")
    assert declared["parametersJsonSchema"]["properties"]["a"] == {
        "description": "Where it is taken from.",
        "anyOf": [{"$ref": "#/$defs/Account"}],
    }


async def test_a_stop_with_no_parts_is_asked_again(server):
    server.json({"candidates": [{"content": {"role": "model"}, "finishReason": "STOP"}]})
    server.reply("ok")
    assert await agent_on(server, "gemini", streamed=False, max_retries=1).ask("Hi") == "ok"
