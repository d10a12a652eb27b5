import attrs
import pytest

from espy import Agent, IncompleteReplyError, Message, ProviderError, function_completion, tool
from tests.providers.driving import add, agent_on, blocks, ping

START = {
    "type": "message_start",
    "message": {"content": [], "usage": {"input_tokens": 5, "output_tokens": 1}},
}
BUSY = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
SIGNED = [
    {"type": "thinking", "thinking": "one", "signature": "s1"},
    {"type": "redacted_thinking", "data": "r1"},
    {"type": "thinking", "thinking": "", "signature": "s2"},
    {"type": "tool_use", "id": "t1", "name": "ping", "input": {}},
]


def stream_of(content):
    yield START
    for index, block in enumerate(content):
        fields = ("thinking", "signature") if block["type"] == "thinking" else ()
        yield {
            "type": "content_block_start",
            "index": index,
            "content_block": block | dict.fromkeys(fields, ""),
        }
        for field in fields:
            delta = {"type": f"{field}_delta", field: block[field]}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "ping"}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"input_tokens": None}}
    yield {"type": "message_stop"}


async def test_an_error_event_is_retryable_and_costs_nothing(server):
    server.events(START, BUSY)
    with pytest.raises(ProviderError, match="busy") as caught:
        await agent_on(server, "anthropic").ask("go")
    error = caught.value
    assert (error.retryable, error.code, error.usage.total_tokens) == (True, "overloaded_error", 0)


async def test_an_error_event_after_output_has_an_unknown_cost(server):
    server.events(*list(stream_of(SIGNED))[:3], BUSY)
    with pytest.raises(ProviderError, match="busy") as caught:
        await agent_on(server, "anthropic").ask("go")
    assert caught.value.usage is None


async def test_thinking_blocks_go_back_unchanged_and_in_order(server, streamed):
    server.events(*stream_of(SIGNED)) if streamed else server.json(
        {"content": SIGNED, "stop_reason": "tool_use"}
    )
    server.reply("done")
    agent = agent_on(server, "anthropic", streamed=streamed, tools=[ping])
    await agent.ask("go")
    assert server.requests[1].messages[1]["content"] == SIGNED
    assert agent.messages[1].reasoning == "one"


def edit_first(agent):
    agent.messages[0] = Message("user", "a summary")


def edit_reply(agent):
    agent.messages[1] = attrs.evolve(agent.messages[1], content="reworded")


EDITS = {
    "system": lambda agent: setattr(agent, "system", "Be loud."),
    "earlier message": edit_first,
    "the reply itself": edit_reply,
    "trimmed": lambda agent: agent.messages.pop(0),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
async def test_an_edit_drops_the_thinking_that_it_made_invalid_and_no_later_thinking(server, edit):
    for thought in "abcd":
        server.reply("ok", reasoning=thought)
    agent = agent_on(server, "anthropic", system="Be brief.")
    await agent.ask("1")
    await agent.ask("2")
    edit(agent)
    await agent.ask("3")
    await agent.ask("4")
    sent = [[block["thinking"] for block in blocks(request, "thinking")] for request in server.requests]
    assert sent == [[], ["a"], [], ["c"]]


async def test_changing_the_tools_drops_earlier_thinking(server):
    server.reply("ok", reasoning="a")
    server.reply("ok")
    agent = agent_on(server, "anthropic", tools=[ping])
    await agent.ask("1")
    await Agent(None, agent.model, tools=[add], messages=agent.messages).ask("2")
    assert blocks(server.requests[1], "thinking") == []


async def test_caching_is_on_until_turned_off(server):
    server.respond = lambda request: str(request.body.get("cache_control"))
    assert "ephemeral" in await agent_on(server, "anthropic").ask("go")
    assert await agent_on(server, "anthropic", extra_body={"cache_control": None}).ask("go") == "None"


async def test_a_model_that_cannot_be_forced_is_asked(server):
    server.reply(tool_calls=[("add", {"a": 1, "b": 2})])
    agent = agent_on(server, "anthropic:claude-opus-5-5")
    assert await agent.do_action(function_completion, tool(add), prompt="1+2") == {"a": 1, "b": 2}
    assert server.requests[0].body["tool_choice"] == {"type": "auto"}
    assert "add" in server.requests[0].text


async def test_a_reply_that_broke_its_schema_runs_no_tool_but_is_counted(server, streamed):
    server.reply(tool_calls=[("ping", {})], finish_reason="schema_enforcement_failed")
    agent = agent_on(server, "anthropic", streamed=streamed, tools=[ping])
    with pytest.raises(IncompleteReplyError, match="schema_enforcement_failed"):
        await agent.ask("go")
    assert (list(agent.messages), agent.usage.total_tokens) == ([], 15)


async def test_a_very_long_reply_is_streamed_unasked(server):
    server.reply("a long reply")
    assert await agent_on(server, "anthropic", streamed=False, max_tokens=64000).ask("go") == "a long reply"
    assert server.requests[0].stream


async def test_tools_past_the_limit_on_strict_ones_are_sent_loose(server):
    server.reply("ok")
    await agent_on(server, "anthropic", tools=[tool(name=f"add{n}")(add) for n in range(30)]).ask("go")
    assert [each.get("strict", False) for each in server.requests[0].body["tools"]] == [True] * 20 + [
        False
    ] * 10
