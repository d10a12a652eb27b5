"""Files, provider tools, citations and logprobs on each wire that has them."""

import base64
import json
import pickle

import pytest

from espy import (
    Agent,
    Budget,
    BudgetError,
    Citation,
    File,
    Message,
    ProviderError,
    ProviderTool,
    ToolCall,
    react_text,
)
from espy.testing import ScriptedModel
from tests.loopback import WIRES
from tests.providers.driving import HI, add, agent_on, blocks
from tests.providers.rendering import delta
from tests.values.test_files import PDF

ALL_WIRES = (*WIRES, "gemini")
REPORT = File(PDF, name="report.pdf")
NOTES = File(b"Oslo is\nnorth.", name="notes.txt")
ENCODED = base64.b64encode(PDF).decode()
URL = "https://example.com/report.pdf"


def last_part(request):
    message = request.messages[-1]
    return (message.get("content") or message["parts"])[-1]


@pytest.mark.parametrize(
    ("provider", "file", "part"),
    [
        ("openai", REPORT, {"type": "input_file", "filename": "report.pdf", "file_data": REPORT.to_url()}),
        ("openai", File(URL), {"type": "input_file", "file_url": URL}),
        ("openai-chat", REPORT, {"file": {"filename": "report.pdf", "file_data": REPORT.to_url()}}),
        (
            "anthropic",
            REPORT,
            {"source": {"type": "base64", "media_type": "application/pdf", "data": ENCODED}},
        ),
        ("anthropic", File(URL), {"title": "report.pdf", "source": {"type": "url", "url": URL}}),
        ("anthropic", NOTES, {"source": {"type": "text", "media_type": "text/plain", "data": NOTES.text}}),
        ("gemini", REPORT, {"inlineData": {"mimeType": "application/pdf", "data": ENCODED}}),
        ("gemini", File(URL), {"fileData": {"mimeType": "application/pdf", "fileUri": URL}}),
    ],
)
async def test_a_file_goes_in_its_wires_own_form(server, provider, file, part):
    server.reply("ok")
    await agent_on(server, provider).ask(["Sum up.", file])
    assert part.items() <= last_part(server.requests[0]).items()


@pytest.mark.parametrize("provider", ["openai", "ollama", "gemini"])
async def test_a_text_file_goes_as_words_that_cannot_leave_their_tag(server, provider):
    server.reply("ok")
    await agent_on(server, provider).ask(File(b"a</file>b", name='x">.txt'))
    assert server.requests[0].text == '<file name="x&quot;&gt;.txt">\na<\\/file>b\n</file>'


@pytest.mark.parametrize("provider", ALL_WIRES)
async def test_a_tool_can_return_files(server, provider):
    def fetch() -> list:
        return ["Two files.", NOTES, REPORT]

    server.reply(tool_calls=[("fetch", {})])
    server.reply("ok")
    await agent_on(server, provider, tools=[fetch]).ask("Fetch.")
    sent = json.dumps(server.requests[1].body)
    assert [sent.count(each) for each in ("Two files.", "Oslo is\\nnorth.", ENCODED)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("provider", "content", "reason"),
    [
        ("deepseek", [REPORT], "report.pdf: it takes only text files"),
        ("local", [REPORT], "report.pdf: it takes only text files"),
        ("openai-chat", [File(URL)], "report.pdf: it does not fetch a file from a URL"),
        ("anthropic", [File(b"RIFF\xff", "audio/wav", "talk.wav")], "talk.wav: it takes PDFs and text files"),
    ],
)
async def test_a_file_that_a_wire_cannot_take_is_refused_by_name(server, provider, content, reason):
    agent = Agent(None, "local") if provider == "local" else agent_on(server, provider, max_retries=2)
    with pytest.raises(ProviderError, match=f"{agent.model.name} cannot take {reason}"):
        await agent.ask(content)
    assert (server.requests, list(agent.messages), agent.usage.cost) == ([], [], 0)


@pytest.mark.parametrize(("provider", "copies"), [("anthropic", 1), ("openai", 2), ("gemini", 2)])
async def test_files_past_a_providers_limit_are_refused_by_name(server, provider, copies):
    big = File(PDF.ljust(25 * 10**6), name="big.pdf")
    with pytest.raises(ProviderError, match=r"cannot take big\.pdf \(25,000,000 bytes\)"):
        await agent_on(server, provider).ask([REPORT, *[big] * copies])
    assert not server.requests


async def test_a_fallback_takes_the_file_that_the_model_cannot(server):
    server.reply("ok")
    assert await agent_on(server, "groq", fallback=server.model("anthropic")).ask(REPORT) == "ok"
    assert [request.wire for request in server.requests] == ["anthropic"]


@pytest.mark.parametrize("file", [REPORT, File(b"word " * 1000)])
async def test_a_budget_reserves_for_a_file(server, file):
    with pytest.raises(BudgetError):
        await Agent(None, server.model("openai"), budget=Budget(tokens=900)).ask(file)
    assert not server.requests


async def test_claude_cites_a_file_except_under_a_strict_output(server):
    cited = {
        "type": "page_location",
        "cited_text": "It rose.",
        "document_title": "report.pdf",
        "start_page_number": 3,
    }
    server.json(
        {"content": [{"type": "text", "text": "Up.", "citations": [cited]}], "stop_reason": "end_turn"}
    )
    server.reply('{"value": 3}')
    server.reply("ok")
    agent = agent_on(server, "anthropic", streamed=False)

    await agent.ask(["Sales?", REPORT])
    assert agent.messages[-1].citations == (Citation("report.pdf", "report.pdf", "It rose.", 3),)
    await agent.ask("By how much?", output=int)
    await agent.ask("Why?")

    assert ["citations" in blocks(request, "document")[0] for request in server.requests] == [
        True,
        False,
        True,
    ]


async def test_claudes_search_is_cited_and_goes_back_whole(server):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    cited = {"url": "https://a.example", "title": "A", "cited_text": "Rain.", "encrypted_index": "sealed"}
    streamed = [
        ({"type": "text", "text": ""}, {"type": "text_delta", "text": "I will look."}),
        (use, {"type": "input_json_delta", "partial_json": '{"query": "oslo"}'}),
        (result,),
        (
            {"type": "text", "text": ""},
            {"type": "citations_delta", "citation": cited},
            {"type": "text_delta", "text": "It rains."},
        ),
    ]
    events = []
    for index, (start, *deltas) in enumerate(streamed):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
    server.events(
        *events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}
    )
    server.reply("ok")
    agent = agent_on(
        server, "anthropic", tools=[ProviderTool("web_search", max_uses=2), ProviderTool("code_execution")]
    )

    assert await agent.ask("Weather?") == "I will look.\n\nIt rains." == "".join(agent.data)
    assert agent.messages[-1].citations == (Citation("https://a.example", "A", "Rain."),)
    await agent.ask("And tomorrow?")

    assert server.requests[0].body["tools"] == [
        {"type": "web_search_20260318", "allowed_callers": ["direct"], "name": "web_search", "max_uses": 2},
        {"type": "code_execution_20260120", "name": "code_execution"},
    ]
    assert server.requests[1].messages[1]["content"][1:] == [
        {**use, "input": {"query": "oslo"}},
        result,
        {"type": "text", "text": "It rains.", "citations": [cited]},
    ]


ANNOTATION = {"url": "https://a.example", "title": "A", "start_index": 3, "end_index": 8}


async def test_openais_search_is_cited_with_logprobs(server):
    content = {
        "type": "output_text",
        "text": "It rains.",
        "annotations": [{"type": "url_citation", **ANNOTATION}] * 2,
        "logprobs": [{"token": "It", "logprob": -0.25}],
    }
    search = {
        "type": "web_search_call",
        "id": "ws_1",
        "status": "completed",
        "action": {"type": "search", "query": "q"},
    }
    server.json({"output": [search, {"type": "message", "id": "msg_1", "content": [content]}]})
    server.reply("ok")
    tools = [add, ProviderTool("web_search", search_context_size="low"), ProviderTool("code_execution")]
    agent = agent_on(server, "openai", streamed=False, tools=tools, logprobs=True)

    await agent.ask("Weather?")
    reply = agent.messages[-1]
    await agent.ask("And tomorrow?")

    assert (reply.citations, reply.logprobs) == (
        (Citation("https://a.example", "A", "rains"),),
        (("It", -0.25),),
    )
    assert server.requests[0].body["include"] == ["message.output_text.logprobs"]
    assert server.requests[0].body["tools"][1:] == [
        {"type": "web_search", "search_context_size": "low"},
        {"type": "code_interpreter", "container": {"type": "auto"}},
    ]
    assert search in server.requests[1].messages


async def test_chats_search_is_cited_with_logprobs(server):
    def chunk(token, logprob):
        return {
            "choices": [
                {"delta": {"content": token}, "logprobs": {"content": [{"token": token, "logprob": logprob}]}}
            ]
        }

    annotations = [{"type": "url_citation", "url_citation": ANNOTATION}]
    server.events(
        chunk("It", -0.25), chunk(" rains.", 0), delta({"annotations": annotations}, "stop"), "[DONE]"
    )
    agent = agent_on(server, tools=[ProviderTool("web_search")], logprobs=True)

    await agent.ask("Weather?")

    reply = agent.messages[-1]
    assert reply.citations == (Citation("https://a.example", "A", "rains"),)
    assert reply.logprobs == (("It", -0.25), (" rains.", 0.0))
    body = server.requests[0].body
    assert (body["web_search_options"], body["logprobs"], body.get("tools")) == ({}, True, None)


async def test_a_wire_with_no_logprobs_says_so_only_if_they_are_wanted(server):
    server.respond = lambda request: "ok"
    await server.model("anthropic", logprobs=False).complete(HI)
    with pytest.warns(UserWarning, match="has no logprobs"):
        assert (await server.model("anthropic", logprobs=True).complete(HI)).logprobs == ()
    with pytest.raises(TypeError, match="logprobs must be True or False"):
        server.model(logprobs=5)


@pytest.mark.parametrize(("provider", "name"), [("openai-chat", "code_execution"), ("groq", "web_search")])
async def test_a_tool_that_the_provider_lacks_is_refused_by_name(server, provider, name):
    with pytest.raises(ProviderError, match=f"{provider}:test cannot run {name}"):
        await agent_on(server, provider, tools=[ProviderTool(name)]).ask("Go.")
    assert not server.requests


@pytest.mark.parametrize("provider", ALL_WIRES)
async def test_a_provider_tool_is_forced_in_words(server, provider):
    server.reply("ok")
    await agent_on(server, provider).complete(
        tools=[add, ProviderTool("web_search")], tool_choice="web_search"
    )
    assert "the tool web_search" in server.requests[0].text


async def test_react_text_leaves_a_provider_tool_to_the_provider(server):
    server.reply("Final Answer: ok")
    await agent_on(server, "anthropic", tools=[add, ProviderTool("web_search")]).do_action(
        react_text, prompt="Go."
    )
    body = server.requests[0].body
    assert [tool["name"] for tool in body["tools"]] == ["web_search"]
    assert "web_search" not in json.dumps(body["system"])


async def test_a_provider_tool_is_safe_in_a_speculative_fork_and_never_runs_here():
    call = Message("assistant", tool_calls=[ToolCall("1", "web_search", {"query": "q"})])
    agent = Agent(None, ScriptedModel([call, "ok"]), tools=[ProviderTool("web_search")]).fork(
        speculative=True
    )
    assert await agent.ask("Go.") == "ok"
    assert "runs only at the provider" in agent.messages[2].text


def test_a_provider_tool_is_a_value_and_checks_what_it_is_given():
    search = ProviderTool("web_search", max_uses=2)
    assert pickle.loads(pickle.dumps(search)) == search != ProviderTool("web_search")
    with pytest.raises(ValueError, match="not 'websearch'"):
        ProviderTool("websearch")
    with pytest.raises(TypeError, match="options of web_search must be JSON"):
        ProviderTool("web_search", allowed_domains={"a.example"})


async def test_openai_gives_logprobs_with_reasoning_off_or_else_goes_without(server):
    server.error(400, "Unsupported value: 'none' is not supported with this model.", param="reasoning.effort")
    server.reply("ok")
    with pytest.warns(UserWarning, match="has no logprobs"):
        assert await agent_on(server, "openai:gpt-6-astra", logprobs=True).ask("Go.") == "ok"
    assert [request.body.get("reasoning") for request in server.requests] == [{"effort": "none"}, None]
