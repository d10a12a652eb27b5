"""A typed answer after tools: in the same requests where the provider allows that, and else restated."""

import shutil
from pathlib import Path

import attrs
import pytest

from espy import Agent, CompletionModel, ModelStart, ToolCall, ToolEnd, journal, tool
from espy.testing import ScriptedModel
from tests.loopback import Reply

CALL = Reply(tool_calls=[("add", {"a": 1, "b": 2}, "c1")])
VERSION_1_JOURNAL = Path(__file__).parents[1] / "samples/typed-journal-v1.jsonl"


@attrs.frozen
class Sum:
    total: int


def add(a: int, b: int) -> int:
    return a + b


def shapes(server):
    """For each request: whether it has tools, and whether it has a schema for the answer."""
    fields = ("text", "output_config", "response_format", "format")
    return [("tools" in each.body, any(map(each.body.get, fields))) for each in server.requests]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_it_needs_no_extra_request(server, provider):
    answers = iter([CALL, '{"total": 3}'] * 2)
    server.respond = lambda request: next(answers)
    agent = Agent(None, server.model(provider), tools=[add])
    assert await agent.fork().ask("1 + 2?", output=Sum) == Sum(3)
    growing = await agent.ask_stream("1 + 2?", output=Sum)
    assert [each async for each in growing] == [{"total": 3}]
    assert growing.value == Sum(3)
    assert shapes(server) == [(True, True)] * 4
    assert [message.role for message in agent.messages] == ["user", "assistant", "tool", "assistant"]


async def test_an_invalid_answer_is_corrected_and_not_kept(server):
    answers = iter([CALL, "It is three.", '{"total": 3}'])
    server.respond = lambda request: next(answers)
    agent = Agent(None, server.model("openai"), tools=[add])
    assert await agent.ask("1 + 2?", output=Sum) == Sum(3)
    assert [message.text for message in agent.messages] == ["1 + 2?", "", "3", '{"total": 3}']


async def test_a_direct_answer_is_restated(server):
    answers = iter([CALL, '{"total": 3}'])
    server.respond = lambda request: next(answers)
    agent = Agent(None, server.model("openai"), tools=[tool(add, return_direct=True)])
    assert await agent.ask("1 + 2?", output=Sum) == Sum(3)


@pytest.mark.parametrize("why", ["ollama", "openai-chat", "fallback"])
async def test_it_is_restated_where_a_schema_might_stop_tool_calls(server, why):
    answers = iter([CALL, "It is 3.", '{"total": 3}'])
    server.respond = lambda request: next(answers)
    model = (
        server.model("openai", fallback=CompletionModel("ollama:x"))
        if why == "fallback"
        else server.model(why)
    )
    assert await Agent(None, model, tools=[add]).ask("1 + 2?", output=Sum) == Sum(3)
    assert shapes(server) == [(True, False), (True, False), (False, True)]


async def test_the_model_that_a_listener_picks_decides(server):
    own = ScriptedModel([ToolCall("c1", "add", {"a": 1, "b": 2}), "It is 3.", '{"total": 3}'])
    agent = Agent(None, server.model("openai"), tools=[add])
    agent.on(ModelStart, lambda event: setattr(event, "model", own))
    assert await agent.ask("1 + 2?", output=Sum) == Sum(3)
    assert [bool(request.output) for request in own.requests] == [False, False, True]


@pytest.mark.parametrize("live", [False, True])
async def test_a_version_1_journal_replays_its_restated_answer(server, tmp_path, live):
    """The release that wrote the sample always asked for the value in a request of its own."""
    path = shutil.copy(VERSION_1_JOURNAL, tmp_path)
    ran = []
    agent = Agent(None, server.model("openai"), tools=[add])
    agent.on(ToolEnd, lambda event: ran.append(not event.replayed))
    with journal(path, live=live):
        assert await agent.ask("1 + 2?", output=Sum) == Sum(3)
    assert [message.text for message in agent.messages] == ["1 + 2?", "", "3", "It is 3.", '{"total": 3}']
    assert (server.requests, ran) == ([], [False])
