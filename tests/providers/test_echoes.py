"""What a provider wants back is sent as it asks, and never breaks the later turns."""

import json

import pytest

from espy import ProviderTool
from tests.loopback import Raw
from tests.providers.driving import agent_on, blocks, ping

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
TEXT = {"type": "text", "text": "Looking."}


async def test_openrouters_reasoning_goes_back_in_whole_blocks(server):
    pieces = [{"text": "Let"}, {"text": " me."}, {"signature": "s"}]
    deltas = [{"reasoning_details": [{"type": "reasoning.text", "index": 0, **each}]} for each in pieces]
    deltas.append({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "ping", "arguments": "{}"}}]})
    end = {"choices": [{"finish_reason": "tool_calls"}]}
    server.events(*({"choices": [{"delta": each}]} for each in deltas), end, "[DONE]")
    server.reply("ok")
    await agent_on(server, "openrouter", tools=[ping]).ask("Go.")
    assert server.requests[1].messages[1]["reasoning_details"] == [
        {"type": "reasoning.text", "index": 0, "text": "Let me.", "signature": "s"}
    ]


async def test_a_server_tool_that_never_ran_is_not_sent_back(server):
    server.json({"content": [TEXT, SEARCH], "stop_reason": "max_tokens"})
    server.reply("ok")
    agent = agent_on(server, "anthropic", streamed=False, tools=[ProviderTool("web_search")], max_tokens=9)
    await agent.ask("Search.")
    await agent.ask("Go on.")
    assert not blocks(server.requests[1], "server_tool_use")
    assert TEXT in blocks(server.requests[1], "text")


async def test_a_server_tool_that_waits_for_a_tools_result_is_sent_back(server):
    call = {"type": "tool_use", "id": "toolu_1", "name": "ping", "input": {}}
    server.json({"content": [SEARCH, call], "stop_reason": "tool_use"})
    server.reply("ok")
    await agent_on(server, "anthropic", streamed=False, tools=[ProviderTool("web_search"), ping]).ask("Go.")
    assert blocks(server.requests[1], "server_tool_use") == [SEARCH]


@pytest.mark.parametrize(("year", "named"), [(2999, "container_1"), (2001, None)])
async def test_claudes_container_is_named_again_until_it_expires(server, year, named):
    container = {"id": "container_1", "expires_at": f"{year}-01-01T00:00:00Z"}
    server.json({"content": [TEXT], "stop_reason": "end_turn", "container": container})
    server.reply("ok")
    agent = agent_on(server, "anthropic", streamed=False, tools=[ProviderTool("code_execution")])
    await agent.ask("Write a file.")
    await agent.ask("Read it.")
    assert server.requests[1].body.get("container") == named


async def test_a_call_goes_on_without_an_echo_that_is_refused_and_does_not_offer_it_again(server):
    run = {"type": "code_interpreter_call", "id": "ci_1", "status": "completed", "container_id": "cntr_1"}
    run |= {"code": "1", "outputs": []}
    said = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "1"}]}
    server.json({"status": "completed", "output": [run, said]})
    expired = Raw([json.dumps({"error": {"message": "Container is expired."}}).encode()], 400)
    server.respond = lambda request: expired if "cntr_1" in str(request.body) else "ok"
    agent = agent_on(server, "openai", streamed=False, tools=[ProviderTool("code_execution")])
    assert [await agent.ask(prompt) for prompt in ("Compute.", "And?", "And?")] == ["1", "ok", "ok"]
    assert ["cntr_1" in str(each.body) for each in server.requests] == [False, True, False, False]
