"""An overflow does not end a conversation for good."""

import re

import pytest

from espy import Agent, ContextOverflowError, Message, ToolCall, estimate_tokens, journal
from espy.memory import Summarize, Window
from espy.testing import ScriptedModel
from tests.providers.driving import results


def model_that_reads(most_tokens):
    def reply(messages):
        if estimate_tokens(messages) > most_tokens:
            raise ContextOverflowError("Too long.")
        if messages[-1].text == "Read it.":
            return ToolCall("1", "read")
        return "A summary." if "Summarise" in messages[-1].text else "ok"

    return ScriptedModel(reply)


HUGE = f"START {'word ' * 50_000}END"


def read() -> str:
    """Read the file."""
    return HUGE


async def test_a_huge_result_is_shortened_for_the_model_and_stays_whole_in_the_buffer():
    agent = Agent(None, model_that_reads(3000), tools=[read])
    assert [await agent.ask("Read it."), await agent.ask("And?")] == ["ok", "ok"]
    sent = agent.model.requests[-1].messages[2].text
    assert re.fullmatch(r"(?s)START .*too long for you to read.* characters.*END", sent)
    assert results(agent) == [HUGE]
    assert len(agent.model.requests) == 4  # Only the first request with the result overflowed.


async def test_a_saved_conversation_with_a_huge_result_goes_on_too():
    agent = Agent(None, model_that_reads(10**6), tools=[read])
    await agent.ask("Read it.")
    assert await Agent.from_dict(agent.to_dict(), model=model_that_reads(3000)).ask("And?") == "ok"


async def test_it_tries_only_once_more_and_not_at_all_with_nothing_to_shorten():
    agent = Agent(None, model_that_reads(100), tools=[read])
    with pytest.raises(ContextOverflowError):
        await agent.ask("word " * 1000)
    assert len(agent.model.requests) == 1
    with pytest.raises(ContextOverflowError):
        await agent.ask("Read it.")
    assert len(agent.model.requests) == 4


@pytest.mark.parametrize("memory", [Window, Summarize])
async def test_a_memory_that_was_too_generous_shrinks_the_history(memory):
    agent = Agent(None, model_that_reads(3000), listeners=[memory(100_000)])
    for _ in range(30):
        assert await agent.ask("word " * 200) == "ok"
    assert estimate_tokens(agent.messages) < 3100


async def test_a_journal_replays_a_call_that_overflowed(tmp_path):
    for model in (model_that_reads(3000), ScriptedModel([])):
        with journal(tmp_path / "journal"):
            assert await Agent(None, model, tools=[read]).ask("Read it.") == "ok"


async def test_results_that_overflow_again_are_cut_further_at_the_next_prompt():
    agent = Agent(None, model_that_reads(3000), tools=[read])
    calls = [ToolCall(str(number), "read") for number in range(5)]
    agent.messages.push(Message("assistant", "", tool_calls=calls))
    await agent.run_tools(calls)
    with pytest.raises(ContextOverflowError):
        await agent.ask("And?")
    assert await agent.ask("And?") == "ok"


async def test_a_history_that_overflows_again_shrinks_further_at_the_next_prompt():
    history = [Message(role, "word " * 200) for role in ("user", "assistant") * 25]
    agent = Agent(None, model_that_reads(3000), messages=history, listeners=[Window(100_000)])
    with pytest.raises(ContextOverflowError):
        await agent.ask("And?")
    assert await agent.ask("And?") == "ok"


async def test_a_summary_that_overflows_is_made_in_smaller_parts():
    agent = Agent(None, model_that_reads(5000), tools=[read], listeners=[Summarize(9000)])
    assert [await agent.ask(prompt) for prompt in ("Read it.", "And?", "And?", "And?")] == ["ok"] * 4
