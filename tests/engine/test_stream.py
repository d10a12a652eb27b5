import asyncio
import gc

import anyio
import attrs
import pytest

from espy import (
    ActionCancelledError,
    ActionEnd,
    ActionTimeoutError,
    Agent,
    DeadlockError,
    IncompleteReplyError,
    InvalidOutputError,
    Message,
    ModelEnd,
    Signal,
    io_completion,
    partial_completion,
    stream_completion,
)
from tests.helpers import echoing, scripted, texts


@attrs.define
class Gated:
    """Says one word, then waits for its gate."""

    name: str = "gated"
    gate: anyio.Event = attrs.Factory(anyio.Event)
    error: Exception | None = None
    open: int = 0

    async def complete(self, request):
        return Message("assistant", "whole")

    async def stream(self, request):
        self.open += 1
        try:
            yield "one "
            await self.gate.wait()
            if self.error:
                raise self.error
            yield "two"
            yield Message("assistant", "one two")
        finally:
            self.open -= 1


async def opened(agent, **options):
    stream = await agent.do_action(stream_completion, prompt="a", **options)
    assert await anext(stream) == "one "
    return stream


async def test_the_action_lasts_until_the_stream_ends():
    ends = []
    agent = scripted("one two", listeners=[(ActionEnd, ends.append)])
    stream = await opened(agent)
    assert (stream.text, texts(agent), ends) == ("one ", ["a"], [])
    assert [piece async for piece in stream] == ["two"]
    assert (stream.text, stream.message.text, ends[0].result) == ("one two",) * 3
    assert texts(agent) == ["a", "one two"]


async def test_a_bare_break_blocks_nothing_and_loses_nothing():
    agent = scripted("one two three", "never read", "B")
    first = await opened(agent)
    second = await agent.do_action(stream_completion, prompt="b")
    assert await agent.ask("c") == "B"
    assert texts(agent) == ["a", "one two three", "b", "never read", "c", "B"]
    assert [piece async for piece in first] == ["two ", "three"]
    assert [piece async for piece in second] == ["never ", "read"]


async def test_closing_early_stops_the_request_and_rolls_back():
    agent = Agent(None, model := Gated())
    async with await opened(agent) as stream:
        assert model.open == 1
    await (await agent.do_action(stream_completion, prompt="unread")).aclose()
    assert (model.open, texts(agent), [piece async for piece in stream]) == (0, [], [])
    assert await agent.ask("b") == "whole"


async def test_another_task_can_close_a_stream_that_is_being_read():
    agent = Agent(None, model := Gated())
    stream = await opened(agent)

    async def read():
        assert [piece async for piece in stream] == []

    async with anyio.create_task_group() as group:
        group.start_soon(read)
        await anyio.wait_all_tasks_blocked()
        await stream.aclose()
        assert (model.open, texts(agent)) == (0, [])


async def test_giving_up_the_wait_for_a_stream_does_not_harm_it():
    agent = Agent(None, model := Gated())
    stream = await opened(agent)
    with pytest.raises(ActionTimeoutError):
        await agent.ask("b", timeout=0.01)
    model.gate.set()
    assert [piece async for piece in stream] == ["two"]
    assert texts(agent) == ["a", "one two"]


async def test_the_error_of_a_stream_read_ahead_is_kept_for_its_reader():
    agent = Agent(None, model := Gated(error=IncompleteReplyError("cut")))
    stream = await opened(agent)
    model.gate.set()
    await agent.ask("b")
    assert texts(agent) == ["b", "whole"]
    with pytest.raises(IncompleteReplyError):
        await anext(stream)


async def test_a_timeout_covers_the_reading():
    agent = Agent(None, model := Gated())
    stream = await opened(agent, timeout=0.3)
    with pytest.raises(ActionTimeoutError):
        await anext(stream)
    assert (model.open, texts(agent)) == (0, [])


async def test_a_signal_closes_a_stream_that_nobody_is_reading():
    agent, signal = Agent(None, model := Gated()), Signal()
    stream = await opened(agent, cancel=signal)
    signal.cancel()
    await anyio.wait_all_tasks_blocked()
    assert (model.open, texts(agent)) == (0, [])
    with pytest.raises(ActionCancelledError):
        await anext(stream)


async def test_cancelling_the_reader_rolls_back():
    agent = Agent(None, model := Gated())
    with anyio.move_on_after(0.05) as scope:
        async with await opened(agent) as stream:
            await anext(stream)
    assert (scope.cancelled_caught, model.open, texts(agent)) == (True, 0, [])


async def test_an_action_that_returns_a_nested_stream_lasts_as_long():
    async def outer(agent):
        await agent.ask("first")
        return await agent.do_action(stream_completion, prompt="a")

    agent = scripted("1", "2", "one two")
    await (await agent.do_action(outer)).aclose()
    assert texts(agent) == []
    assert "".join([piece async for piece in await agent.do_action(outer)]) == "one two"
    assert texts(agent) == ["first", "2", "a", "one two"]


async def test_an_action_finishes_the_streams_that_it_left_or_closes_them_if_it_fails():
    async def careless(agent, error):
        await opened(agent)
        await opened(agent.fork())
        if error:
            raise error
        agent.model.gate.set()

    agent = Agent(None, model := Gated())
    with pytest.raises(KeyError):
        await agent.do_action(careless, KeyError())
    assert (model.open, texts(agent)) == (0, [])
    await agent.do_action(careless, None)
    assert (model.open, texts(agent)) == (0, ["a", "one two"])


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_stream_left_open_by_one_event_loop_does_not_block_the_next(backend):
    agent = scripted("one two", "B")
    anyio.run(opened, agent, backend=backend)
    assert anyio.run(agent.ask, "b", backend=backend) == "B"
    assert texts(agent) == ["b", "B"]


def test_a_stream_can_be_advanced_and_closed_by_different_tasks():
    async def main():
        agent = scripted("one two")
        stream = await agent.do_action(stream_completion, prompt="a", timeout=60)
        assert await asyncio.create_task(anext(stream)) == "one "
        await asyncio.create_task(stream.aclose())
        assert texts(agent) == []

    asyncio.run(main())


@attrs.frozen
class Trip:
    city: str
    stops: list[str]


async def test_a_typed_value_streams_as_it_grows():
    agent = scripted('{"city": "New York", "stops": ["a", "b"]}')
    async with await agent.do_action(partial_completion, Trip, prompt="a") as trip:
        seen = [partial async for partial in trip]
    assert seen[:2] == [{"city": "New "}, {"city": "New York"}]
    assert seen[-1] == {"city": "New York", "stops": ["a", "b"]}
    assert trip.value == Trip("New York", ["a", "b"])
    assert len(agent.messages) == 2


async def test_an_invalid_streamed_value_is_not_kept():
    agent = scripted('{"value": [1, "x"]}')
    numbers = await agent.do_action(partial_completion, list[int], prompt="a")
    assert await anext(numbers) == [1]
    with pytest.raises(InvalidOutputError, match="valid integer"):
        async for _ in numbers:
            pass
    assert texts(agent) == []


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("clear", [False, True])
async def test_what_is_pushed_or_cleared_after_a_break_comes_after_the_reply(fails, clear):
    agent = echoing(messages=[Message("user", "old")])
    listeners = [(ModelEnd, lambda _: 1 / 0)] * fails
    async for _ in await agent.do_action(stream_completion, prompt="a", listeners=listeners):
        break
    if clear:
        agent.messages.clear()
    agent.messages.push("b")

    assert await agent.do_action(io_completion) == "re b"
    assert texts(agent) == [*([] if clear else ["old"] if fails else ["old", "a", "re a"]), "b", "re b"]


async def test_reading_a_stream_whose_listener_needs_the_readers_turn_is_a_deadlock():
    reader, speaker = echoing(), echoing()
    speaker.on(ModelEnd, lambda _: reader.ask("log"))
    stream = await speaker.do_action(stream_completion, prompt="a")

    async def read(_):
        return [piece async for piece in stream]

    with pytest.raises(DeadlockError):
        await reader.do_action(read, timeout=5)


@pytest.mark.parametrize("action", [(stream_completion,), (partial_completion, list[str])])
async def test_a_stream_that_is_dropped_with_its_agent_ends_quietly(server, action, caplog):
    server.respond = lambda request: '{"value": ["one two", "three four", "five six"]}'
    ends, ended = [], anyio.Event()
    agent = Agent(
        None, server.model(), listeners=[(ActionEnd, ends.append), (ActionEnd, lambda _: ended.set())]
    )
    async for _ in await agent.do_action(*action, prompt="a"):
        break
    del agent
    gc.collect()
    await ended.wait()
    assert (ends[0].error, caplog.records) == (None, [])


@pytest.mark.parametrize(("keep", "left"), [(0, []), (1, ["a", "one two"])])
async def test_assigning_the_buffer_under_an_open_stream(keep, left):
    agent = Agent(None, Gated(), messages=[Message("user", "old")])
    stream = await opened(agent)
    agent.messages = agent.messages[2 - keep :]
    agent.model.gate.set()
    assert [piece async for piece in stream] == ["two"]
    assert texts(agent) == left
