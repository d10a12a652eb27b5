"""Replies that think in their text, think until the limit, or pause; and what the extras cost."""

import json
import random

import attrs
import pytest

from espy import Agent, Budget, BudgetError, IncompleteReplyError, Price, Reasoning
from tests.loopback import Raw, Reply
from tests.providers.driving import HI, agent_on
from tests.providers.rendering import render


@attrs.frozen
class Town:
    name: str


async def test_a_leading_think_block_is_the_reasoning(server, wire, streamed):
    thought = '```json\n{"name": "Oslo"}\n``` No.'
    server.reply(["\n<thi", f"nk>{thought}</th", 'ink>\n\n{"name": ', '"Bergen"}'])
    agent = agent_on(server, wire, streamed=streamed)
    assert await agent.ask("Where?", output=Town) == Town("Bergen")
    assert agent.messages[-1].reasoning == thought
    assert "".join(agent.data) == ('{"name": "Bergen"}' if streamed else "")


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>a < b</think> Yes. <think>x</think>", "a < b", "Yes. <think>x</think>"),
        ("[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ("<think>\n\n</think>\n\nYes.", None, "Yes."),
        ("<think> is a tag", None, "<think> is a tag"),
        ("<thinking>Asked for.</thinking> Yes.", None, "<thinking>Asked for.</thinking> Yes."),
        (" <b>Yes</b>", None, " <b>Yes</b>"),
        ("<th", None, "<th"),
    ],
)
def test_the_split_does_not_depend_on_where_the_stream_is_cut(server, text, reasoning, answer):
    rng = random.Random(text)
    model = server.model()
    for _ in range(3):
        cuts = sorted(rng.sample(range(len(text)), min(len(text), 6)))
        server.reply([text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)])
        agent = agent_on(server)
        agent.model = model
        assert agent.ask_sync("?") == "".join(agent.data) == answer
        assert agent.messages[-1].reasoning == reasoning


async def test_thinking_in_the_text_streams_as_reasoning(server):
    server.reply(["<think>Let me think about", 0.05, " this.</think>Yes."])
    heard = []
    await Agent(None, server.model()).ask(
        "?", listeners=[(Reasoning, lambda event: heard.append(event.text))]
    )
    assert ("".join(heard), len(heard)) == ("Let me think about this.", 2)


async def test_thinking_whose_opening_tag_was_in_the_template_is_the_reasoning(server):
    server.reply("Oslo? No.\n</think>\n\nBergen")
    reply = await server.model().complete(HI)
    assert (reply.reasoning, reply.text) == ("Oslo? No.", "Bergen")


@pytest.mark.parametrize("fields", [{"reasoning": "Hm"}, {"text": "<think>Hm"}])
async def test_thinking_that_uses_all_of_max_tokens_is_an_error(server, wire, streamed, fields):
    server.reply(**fields, finish_reason="length")
    agent = agent_on(server, wire, streamed=streamed, max_tokens=20)
    with pytest.raises(IncompleteReplyError, match="all of max_tokens for thinking"):
        await agent.ask("?")
    assert (list(agent.messages), agent.data) == ([], [])


def limit_of(request):
    return next((value for name, value in request.body.items() if name.startswith("max_")), None)


def thinks_for_6000_tokens(request):
    limit = limit_of(request) or 10**6
    if limit <= 6000:
        return Reply(reasoning="Hm", finish_reason="length", usage=(10, limit))
    return Reply("42", reasoning="Hm", usage=(10, 6001))


async def test_a_roomy_budget_changes_no_request(server, wire):
    server.respond = thinks_for_6000_tokens
    model = server.model(wire, price=Price(5, 25))
    assert (
        await Agent(None, model).ask("?")
        == await Agent(None, model, budget=Budget(usd=1000)).ask("?")
        == "42"
    )
    assert server.requests[0].body == server.requests[1].body


async def test_a_smaller_budget_gives_more_room_to_a_reply_that_needs_it(server, wire, streamed):
    server.respond = thinks_for_6000_tokens
    agent = agent_on(server, wire, streamed=streamed)
    agent.budget = Budget(tokens=30_000)
    assert await agent.ask("?") == "42"
    assert limit_of(server.requests[0]) == 4096
    assert 6000 < limit_of(server.requests[1]) < 30_000 - 4096
    assert agent.budget.spent.output_tokens == 4096 + 6001


async def test_a_budget_with_no_room_for_the_thinking_says_so_and_holds(server):
    server.respond = thinks_for_6000_tokens
    for tokens, error, words in [(3000, BudgetError, "thinking"), (5000, IncompleteReplyError, "4,096")]:
        agent = Agent(None, server.model(), budget=Budget(tokens=tokens))
        with pytest.raises(error, match=words):
            await agent.ask("?")
        assert agent.budget.spent.total_tokens <= tokens + 10
    assert len(server.requests) == 2


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}


def paused(request):
    if request.stream:
        *start, delta, stop = render(Reply("Looking. ", finish_reason="pause_turn"), "anthropic", True)
        block = {"type": "content_block_start", "index": 1, "content_block": SEARCH}
        events = [*start, f"data: {json.dumps(block)}\n\n".encode(), delta, stop]
        return Raw(events, headers={"content-type": "text/event-stream"})
    content = [{"type": "text", "text": "Looking. "}, SEARCH]
    usage = {"input_tokens": 10, "output_tokens": 5}
    return Raw([json.dumps({"content": content, "stop_reason": "pause_turn", "usage": usage}).encode()])


async def test_a_paused_turn_is_sent_back_to_go_on(server, streamed):
    server.validate = False  # The mock's rules have no request that ends with the assistant's turn.
    server.respond = lambda request: paused(request) if len(server.requests) < 3 else "Found."
    agent = agent_on(server, "anthropic", streamed=streamed)
    assert await agent.ask("Search.") == "Looking. Looking. Found."
    assert "".join(agent.data) == ("Looking. Looking. Found." if streamed else "")
    part = [{"type": "text", "text": "Looking. "}, SEARCH]
    assert server.requests[2].messages[1:] == [{"role": "assistant", "content": part * 2}]
    _, reply = agent.messages
    assert (reply.finish_reason, reply.usage.requests, reply.usage) == ("stop", 3, agent.usage)
    await agent.ask("Thanks.")
    # These searches never got a result, and the API rejects such a call once the conversation has gone on.
    assert server.requests[3].messages[1]["content"] == [part[0], part[0], {"type": "text", "text": "Found."}]


async def test_a_turn_that_keeps_pausing_ends_at_the_budget_or_the_limit(server):
    server.validate = False
    server.respond = paused
    with pytest.raises(BudgetError):
        await Agent(None, server.model("anthropic"), budget=Budget(requests=2)).ask("Search.")
    assert len(server.requests) == 2
    with pytest.raises(IncompleteReplyError, match="paused the reply 10 times"):
        await Agent(None, server.model("anthropic")).ask("Search.")


async def cost_of(server, spec, usage, **options):
    server.json({"content": [{"type": "text", "text": "hi"}], "stop_reason": "end_turn", "usage": usage})
    return (await server.model(spec, **options).complete(HI)).usage.cost


async def test_an_hours_cache_write_and_a_search_cost_more(server):
    haiku = "anthropic:claude-haiku-4-5"  # $1 for a million tokens of input.
    write = {"cache_creation_input_tokens": 2000}
    half_for_an_hour = {**write, "cache_creation": {"ephemeral_1h_input_tokens": 1000}}
    assert await cost_of(server, haiku, write) == pytest.approx(0.0025)
    assert await cost_of(server, haiku, half_for_an_hour) == pytest.approx(0.00325)
    own = Price(1, 5, cache_write=1.25)
    assert await cost_of(server, "anthropic:x", half_for_an_hour, price=own) == pytest.approx(0.00325)
    assert await cost_of(server, "anthropic:x", half_for_an_hour) is None
    searched = {"input_tokens": 1000, "server_tool_use": {"web_search_requests": 3}}
    assert await cost_of(server, haiku, searched) == pytest.approx(0.031)


async def test_a_search_on_responses_costs_a_cent(server):
    search = {"type": "web_search_call", "action": {"type": "search"}}
    look = {"type": "web_search_call", "action": {"type": "open_page"}}
    costs = []
    for output in ([], [search, look, search]):
        output.append({"type": "message", "content": [{"type": "output_text", "text": "Found."}]})
        server.json({"status": "completed", "output": output, "usage": {"input_tokens": 1000}})
        costs.append((await server.model("openai:gpt-6-luna").complete(HI)).usage.cost)
    assert costs[1] - costs[0] == pytest.approx(0.02)


async def test_a_model_on_bedrock_has_bedrocks_price(server):
    spec = "anthropic:us.anthropic.claude-haiku-4-5-20251001-v1:0"
    assert await cost_of(server, spec, {"input_tokens": 1000}) == pytest.approx(0.0011)
