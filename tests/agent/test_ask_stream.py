"""`ask_stream`: `ask`, streamed, with its tools, types and flows."""

import contextvars

import anyio
import attrs
import pytest

from espy import (
    ActionEnd,
    ActionTimeoutError,
    Agent,
    Budget,
    InvalidOutputError,
    Paused,
    ProviderError,
    StepLimitError,
    Token,
    ToolCall,
    ToolStart,
    journal,
    tool,
)
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted, texts

ADD = ToolCall("c1", "add", {"a": 1, "b": 2})


@attrs.frozen
class Sum:
    total: int
    words: str


def add(a: int, b: int) -> int:
    return a + b


async def read(stream):
    async with await stream as pieces:
        return [piece async for piece in pieces], pieces


async def test_a_plain_answer_streams():
    agent = scripted("one two three")
    pieces, stream = await read(agent.ask_stream("Count."))
    assert pieces == ["one ", "two ", "three"]
    assert stream.message is agent.messages[-1]
    assert texts(agent) == ["Count.", "one two three"]


async def test_tools_run_between_replies_and_the_buffer_is_that_of_ask():
    replies = (["Let me add.", ADD], "It is 3.")
    asked = scripted(*replies, tools=[add])
    await asked.ask("1 + 2?")
    agent = scripted(*replies, tools=[add])
    ends = []
    agent.on(ActionEnd, ends.append)

    pieces, stream = await read(agent.ask_stream("1 + 2?"))

    assert "".join(pieces) == "Let me add.\n\nIt is 3."
    assert stream.message.text == "It is 3."
    assert agent.messages == asked.messages
    assert agent.usage == asked.usage
    assert [(end.name, end.result) for end in ends] == [("react", "It is 3.")]


async def test_no_tool_starts_before_the_reader_has_reached_it():
    started = []
    agent = scripted(["Let me add.", ADD], "It is 3.", tools=[add])
    agent.on(ToolStart, started.append)
    async with await agent.ask_stream("1 + 2?") as stream:
        for expected in ("Let ", "me ", "add."):
            assert await anext(stream) == expected
            await anyio.wait_all_tasks_blocked()  # A task that read ahead would have got to the tool by now.
            assert started == []
        await anext(stream)
        assert len(started) == 1


async def test_a_direct_answer_is_streamed_too():
    agent = scripted(ADD, tools=[tool(add, return_direct=True)])
    pieces, stream = await read(agent.ask_stream("1 + 2?"))
    assert pieces == ["3"]
    assert stream.message.text == "3"


async def test_a_typed_answer_grows_after_the_tools():
    agent = scripted(ADD, 'It is {"about": 3}.', '{"total": 3, "words": "one plus two"}', tools=[add])
    values, growing = await read(agent.ask_stream("1 + 2?", output=Sum))
    assert values[0] == {"total": 3}
    assert values[-1] == {"total": 3, "words": "one plus two"}
    assert growing.value == Sum(3, "one plus two")


async def test_an_invalid_value_is_corrected_and_grows_again():
    agent = scripted('{"total": "many"}', '{"total": 3, "words": "three"}')
    values, growing = await read(agent.ask_stream("1 + 2?", output=Sum))
    assert values[0] == {"total": "many"}
    assert values[-1] == {"total": 3, "words": "three"}
    assert growing.value == Sum(3, "three")
    assert len(agent.messages) == 2

    agent = scripted("no", "no", "no")
    with pytest.raises(InvalidOutputError):
        await read(agent.ask_stream("1 + 2?", output=Sum))
    assert texts(agent) == []


async def test_under_a_vote_only_the_adopted_answer_is_given():
    agent = scripted("it is 4", "it is 3", "it is 3")
    agent.around("vote", SelfConsistency(3))
    pieces, stream = await read(agent.ask_stream("1 + 2?", "vote"))
    assert pieces == ["it is 3"]
    assert stream.message is agent.messages[-1]


@pytest.mark.parametrize(
    ("output", "reply", "plain", "value"),
    [
        (list[int], '{"value": [3]}', [3], [3]),
        (Sum, '{"total": 3, "words": "é"}', {"total": 3, "words": "é"}, Sum(3, "é")),
    ],
)
async def test_a_typed_vote_gives_its_value_once(output, reply, plain, value):
    agent = scripted(reply, reply)
    agent.around("vote", SelfConsistency(2))
    values, growing = await read(agent.ask_stream("1 + 2?", "vote", output=output))
    assert values == [plain]
    assert growing.value == value


async def test_what_sub_agents_and_listeners_say_is_not_given():
    helper = scripted("private words", name="helper")
    agent = scripted(ToolCall("c", "helper", {"prompt": "Hi."}), "Done.", tools=[helper.as_tool()])
    agent.on("aside", lambda agent: agent.fork().ask("Hm?", model=ScriptedModel(["an aside"])))
    pieces, _ = await read(agent.ask_stream("Go.", "aside"))
    assert pieces == ["Done."]


async def test_leaving_early_rolls_back_as_far_as_the_latest_tool():
    agent = scripted("a b c", ADD, "d e f", tools=[add])
    async with await agent.ask_stream("First.") as pieces:
        assert await anext(pieces) == "a "
    assert texts(agent) == []
    async with await agent.ask_stream("Second.") as pieces:
        assert await anext(pieces) == "d "
    assert texts(agent) == ["Second.", "", "3"]


async def test_a_stream_that_is_never_read_sends_nothing():
    agent = scripted("a")
    async with await agent.ask_stream("Hi."):
        pass
    assert agent.model.requests == []
    assert texts(agent) == []


async def test_an_unread_stream_blocks_neither_its_agent_nor_its_budget():
    agent = scripted(["So a b.", ADD], "c d", "e", "f g", "h", tools=[add], budget=Budget(concurrency=1))
    first = await agent.ask_stream("One.")
    await anext(first)
    assert await agent.ask("Two.") == "e"
    assert "".join([piece async for piece in first]) == "a b.\n\nc d"

    second = await agent.ask_stream("Three.")
    await anext(second)
    assert await agent.fork().ask("Four.") == "h"
    assert [piece async for piece in second] == ["g"]


async def test_any_task_may_read_and_tools_see_the_context_of_the_call():
    user = contextvars.ContextVar("user", default="nobody")
    agent = scripted(["So.", ToolCall("c", "who")], "Done.", tools=[tool(lambda: user.get(), name="who")])
    token = user.set("ann")
    stream = await agent.ask_stream("Who?")
    user.reset(token)
    while stream.message is None:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: anext(stream, None))
    assert texts(agent) == ["Who?", "So.", "ann", "Done."]


async def test_a_timeout_covers_the_tools():
    agent = scripted(ToolCall("c", "sleep_forever"), tools=[anyio.sleep_forever])
    with pytest.raises(ActionTimeoutError):
        await read(agent.ask_stream("Wait.", timeout=0.2))
    assert texts(agent)[-1] == "interrupted, outcome unknown"


async def test_errors_and_pauses_come_from_the_read():
    agent = scripted(ProviderError("down"), ADD, ADD, tools=[add])
    with pytest.raises(ProviderError, match="down"):
        await read(agent.ask_stream("1 + 2?"))
    with pytest.raises(StepLimitError):
        await read(agent.ask_stream("1 + 2?", max_steps=1))
    with pytest.raises(Paused):
        await read(agent.ask_stream("1 + 2?", listeners=[(ToolStart, lambda event: event.pause())]))
    assert agent.pending == [ADD]


async def test_token_listeners_and_the_journal_work_with_it(tmp_path):
    heard = []
    with journal(tmp_path / "j"):
        await read(scripted(ADD, "It is 3.", tools=[add]).ask_stream("1 + 2?"))
    with journal(tmp_path / "j", live=False):
        stream = scripted(tools=[add]).ask_stream("1 + 2?", listeners=[(Token, heard.append)])
        pieces, _ = await read(stream)
    assert pieces == [event.text for event in heard] == ["It ", "is ", "3."]


def test_a_stream_that_is_open_when_its_loop_ends_is_rolled_back(anyio_backend):
    agent = echoing()
    kept = []

    async def main():
        kept.append(await agent.ask_stream("a b c"))
        await anext(kept[0])

    anyio.run(main, backend=anyio_backend)
    assert texts(agent) == []


async def test_wrong_calls_fail_at_once():
    agent = Agent(None, ScriptedModel([]))
    with pytest.raises(TypeError, match="takes a type"):
        await agent.ask_stream("Hi.", output=add)
    with pytest.raises(ValueError, match="max_steps"):
        await agent.ask_stream("Hi.", max_steps=0)
