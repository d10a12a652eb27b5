"""A reply that was cut off never passes for a whole one."""

import pickle
from contextlib import suppress

import pytest

from espy import Agent, Budget, BudgetError, IncompleteReplyError, Message, cache, journal, stream_completion
from espy.observe import Trace
from espy.testing import ScriptedModel
from tests.loopback import WIRES
from tests.providers.driving import agent_on, ping

every_wire = pytest.mark.parametrize("provider", [*WIRES, "gemini", "ollama"])
whole_and_streamed = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@every_wire
@whole_and_streamed
async def test_a_cut_by_a_default_limit_is_an_error_that_carries_the_text(server, provider, streamed):
    server.reply("The dose is 1", finish_reason="length")
    agent = agent_on(server, provider, streamed=streamed)
    with pytest.raises(IncompleteReplyError) as raised:
        await agent.ask("How much?")
    assert raised.value.text == pickle.loads(pickle.dumps(raised.value)).text == "The dose is 1"
    assert (list(agent.messages), agent.usage.output_tokens) == ([], 5)


@every_wire
async def test_a_cut_well_before_the_users_limit_is_the_contexts(server, provider):
    server.reply("The dose is 1", finish_reason="length", usage=(8000, 190))
    with pytest.raises(IncompleteReplyError, match="before max_tokens") as raised:
        await agent_on(server, provider, max_tokens=4000).ask("How much?")
    assert raised.value.text == "The dose is 1"


@whole_and_streamed
async def test_a_cut_by_a_budget_is_both_errors(server, streamed):
    server.reply("The dose is 1", finish_reason="length")
    agent = agent_on(server, streamed=streamed, max_tokens=4000)
    agent.budget = Budget(tokens=900)
    with pytest.raises(IncompleteReplyError) as raised:
        await agent.ask("How much?")
    assert isinstance(raised.value, BudgetError) and raised.value.text == "The dose is 1"


async def test_a_stream_that_is_cut_ends_in_the_error(server):
    server.reply("The dose is 1", finish_reason="length")
    read = []
    with pytest.raises(IncompleteReplyError):
        async with await agent_on(server).do_action(stream_completion, prompt="How much?") as stream:
            async for piece in stream:
                read.append(piece)
    assert "".join(read) == "The dose is 1"


async def test_the_trace_and_a_replay_have_the_text_that_came(server, tmp_path):
    server.reply("The dose is 1", finish_reason="length")
    for name in ("live", "replayed"):
        agent = agent_on(server)
        agent.insert_listener(Trace(tmp_path / name))
        with (
            journal(tmp_path / "journal", live=name == "live"),
            pytest.raises(IncompleteReplyError) as raised,
        ):
            await agent.ask("How much?")
        assert raised.value.text == "The dose is 1"
        assert "The dose is 1" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    "bad", ["", Message("assistant", "Hal", finish_reason="length")], ids=["empty", "cut"]
)
async def test_a_cache_keeps_no_empty_or_cut_reply(tmp_path, bad):
    model = ScriptedModel([bad, "Whole."])
    with cache(tmp_path / "cache.db"), suppress(IncompleteReplyError):
        await Agent(None, model).ask("Hi")
    with cache(tmp_path / "cache.db"):
        assert await Agent(None, model).ask("Hi") == "Whole."


async def test_claudes_empty_end_of_turn_after_a_tool_is_an_answer(server):
    server.reply("Checking.", tool_calls=[("ping", {})])
    server.json({"content": [], "stop_reason": "end_turn"})
    assert await agent_on(server, "anthropic", streamed=False, tools=[ping]).ask("Go.") == ""
    assert len(server.requests) == 2
