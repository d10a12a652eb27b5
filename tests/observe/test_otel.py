import json
import sys

import pytest

from espy import (
    Agent,
    CompletionModel,
    EmbeddingModel,
    MissingExtraError,
    Paused,
    ProviderError,
    ToolCall,
    ToolStart,
    stream_completion,
)
from espy.observe import OpenTelemetry
from tests.helpers import echoing, scripted
from tests.loopback import KEY
from tests.observe.runs import book, crossing, tour

pytest.importorskip("opentelemetry.sdk", reason="needs opentelemetry-sdk")
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode


class Provider(TracerProvider):
    def __init__(self):
        super().__init__(shutdown_on_exit=False)
        self.exporter = InMemorySpanExporter()
        self.add_span_processor(SimpleSpanProcessor(self.exporter))

    def spans(self, prefix=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def lineage(self, span):
        by_id = {each.context.span_id: each for each in self.spans()}
        return [span] if span.parent is None else [*self.lineage(by_id[span.parent.span_id]), span]


@pytest.fixture
def otel(caplog):
    yield Provider()
    # The SDK only logs an attribute that it refuses, and so does an observer that fails.
    logged = [f"{record.name} {record.getMessage()}" for record in caplog.get_records("call")]
    assert [line for line in logged if "opentelemetry" in line.lower()] == []


async def test_spans_follow_the_genai_conventions(otel):
    await tour(OpenTelemetry(otel))
    chat = otel.spans("chat")[0]
    assert (chat.name, chat.kind) == ("chat small", SpanKind.CLIENT)
    assert {key: value for key, value in chat.attributes.items() if key.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.agent.name": "planner",
        "gen_ai.request.model": "small",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "gen_ai.usage.input_tokens": 1200,
        "gen_ai.usage.output_tokens": 80,
        "gen_ai.usage.reasoning.output_tokens": 30,
        "gen_ai.usage.cache_read.input_tokens": 1000,
        "gen_ai.usage.cache_write.input_tokens": 0,
    }
    assert chat.attributes["espy.cost_usd"] == pytest.approx(0.0016)

    action = otel.lineage(chat)[0]
    assert action.name == "invoke_agent planner"
    assert action.attributes["gen_ai.operation.name"] == "invoke_agent"
    assert action.attributes["espy.action"] == "react"

    tools = {span.attributes["gen_ai.tool.call.id"]: span for span in otel.spans("execute_tool weather")}
    assert tools["c0"].attributes["gen_ai.operation.name"] == "execute_tool"
    assert tools["c0"].attributes["gen_ai.tool.name"] == "weather"
    assert tools["c0"].status.status_code is StatusCode.UNSET
    assert tools["c1"].status.status_code is StatusCode.ERROR
    assert tools["c1"].attributes["error.type"] == "LookupError"
    assert [otel.lineage(span)[-2] for span in tools.values()] == [action, action]
    assert [event.name for span in otel.spans() for event in span.events] == ["vote", "search", "packed"]


async def test_spans_nest_across_forks_and_under_the_callers_span(otel):
    with otel.get_tracer("app").start_as_current_span("request"):
        agent = await crossing(OpenTelemetry(otel, content=True))

    calls = [*otel.spans("chat"), *otel.spans("execute_tool")]
    assert len(calls) == 9
    for span in calls:
        *above, _ = otel.lineage(span)
        assert [each.name.split()[-1] for each in above] == ["request", "trunk", "branch", "react"]
        name = above[2].attributes["espy.args"]
        said = span.attributes.get("gen_ai.input.messages") or span.attributes["gen_ai.tool.call.arguments"]
        assert f':"{name}"' in said
        assert above[-1].start_time <= span.start_time <= span.end_time <= above[-1].end_time
    counted = sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in otel.spans())
    assert counted == agent.usage.input_tokens > 0


async def test_a_sub_agents_spans_are_under_its_tool_call(otel):
    helper = echoing(name="helper").as_tool()
    call = ToolCall("c1", "helper", dict.fromkeys(helper.args, "Hi"))
    await scripted(call, "Done", tools=[helper], listeners=[OpenTelemetry(otel)]).ask("Go")
    names = [span.name for span in otel.lineage(otel.spans("chat")[1])]
    assert names == ["invoke_agent react", "execute_tool helper", "invoke_agent helper", "chat scripted"]


@pytest.mark.parametrize("content", [False, True])
async def test_content_is_there_only_when_asked_for(otel, content):
    await tour(OpenTelemetry(otel, content=content))
    exported = "".join(span.to_json() for span in otel.spans())
    words = ["plan trips", "Atlantis", "a forecast", "is mild", "celsius", "no such city", "cave", "tent\\"]
    assert [word for word in words if word in exported] == (words if content else [])


async def test_content_has_the_conventions_shape(otel):
    await tour(OpenTelemetry(otel, content=True))
    attributes = otel.spans("chat")[1].attributes
    assert json.loads(attributes["gen_ai.system_instructions"]) == [
        {"type": "text", "content": "You plan trips."}
    ]
    _, asked, result, *_ = json.loads(attributes["gen_ai.input.messages"])
    assert asked["parts"][1] == {
        "type": "tool_call",
        "id": "c0",
        "name": "weather",
        "arguments": {"city": "Oslo"},
    }
    assert (result["role"], result["parts"][0]["type"]) == ("tool", "tool_call_response")
    assert json.loads(attributes["gen_ai.output.messages"]) == [
        {
            "role": "assistant",
            "parts": [{"type": "text", "content": "Oslo is mild."}],
            "finish_reason": "stop",
        }
    ]


async def test_a_real_wire_gives_its_provider_and_no_key(otel, server):
    server.error(401, f"Incorrect API key provided: {KEY}")
    agent = Agent(None, server.model("openai-chat"), listeners=[OpenTelemetry(otel, content=True)])
    with pytest.raises(ProviderError):
        await agent.ask("Hi")
    [chat] = otel.spans("chat")
    assert chat.attributes["gen_ai.provider.name"] == "openai_compatible"
    assert chat.attributes["server.address"] == "127.0.0.1"
    assert chat.attributes["error.type"] == "AuthError"
    assert KEY not in "".join(span.to_json() for span in otel.spans())


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_chat_span_has_what_the_server_said_of_its_reply(otel, server, streamed):
    said = {"id": "chatcmpl-7", "model": "test-2026-11-02"}
    choice = {"delta" if streamed else "message": {"content": "Hello"}, "finish_reason": "stop"}
    server.error(400)
    (server.events if streamed else server.json)({**said, "choices": [choice]})
    model = server.model("anthropic:first", fallback=server.model("mistral"))
    await Agent(None, model, listeners=[OpenTelemetry(otel)]).ask("Hi")
    expected = {
        "gen_ai.provider.name": "mistral_ai",
        "gen_ai.request.model": "test",
        "gen_ai.response.model": "test-2026-11-02",
        "gen_ai.response.id": "chatcmpl-7",
        "server.port": server.server_address[1],
    }
    assert expected.items() <= dict(otel.spans("chat")[0].attributes).items()


@pytest.mark.parametrize(
    ("spec", "base_url", "name"),
    [
        ("openai-chat:m", None, "openai"),
        ("moonshot:m", None, "moonshot_ai"),
        ("openai-chat:m", "https://api.groq.com/openai/v1", "groq"),
        ("openai:m", "https://mine.openai.azure.com/openai/v1", "azure.ai.openai"),
        ("anthropic:m", "https://gateway.example", "anthropic"),
        ("openai-chat:m", "http://localhost:8000/v1", "openai_compatible"),
        ("ollama:m", None, "ollama"),
    ],
)
def test_a_provider_is_known_by_its_address(no_credentials, spec, base_url, name):
    assert CompletionModel(spec, base_url=base_url).provider_name == name


async def test_an_embedding_request_is_a_span(otel, server):
    embedder = EmbeddingModel("openai-chat:small", base_url=server.url)

    async def embed(agent):
        await embedder.embed(["a cat", "a kitten"])
        server.error(400)
        await embedder.embed(["a dog"])

    with pytest.raises(ProviderError):
        await echoing(listeners=[OpenTelemetry(otel, content=True)]).do_action(embed)
    good, bad = otel.spans("embeddings small")
    assert [span.name for span in otel.lineage(good)] == ["invoke_agent embed", "embeddings small"]
    assert good.attributes["gen_ai.usage.input_tokens"] == 4
    assert good.attributes["server.address"] == "127.0.0.1"
    assert bad.attributes["error.type"] == "ProviderError"


async def test_a_pause_is_no_error(otel):
    agent = scripted(ToolCall("c1", "book", {"city": "Oslo"}), tools=[book], listeners=[OpenTelemetry(otel)])
    agent.on(ToolStart, ToolStart.pause)
    with pytest.raises(Paused):
        await agent.ask("Go")
    assert [span.attributes["espy.status"] for span in otel.spans()] == ["ok", "paused", "paused"]
    assert {span.status.status_code for span in otel.spans()} == {StatusCode.UNSET}


async def test_a_streams_spans_end_with_the_stream(otel):
    stream = await echoing(listeners=[OpenTelemetry(otel)]).do_action(stream_completion, prompt="a b c")
    assert otel.spans() == []
    async for _ in stream:
        pass
    chat, action = otel.spans()
    assert otel.lineage(chat) == [action, chat]


def test_without_the_extra_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(MissingExtraError, match=r"pip install .*\[otel\]"):
        OpenTelemetry()
