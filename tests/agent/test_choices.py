"""`model=` and `params=` hold for one call and its forks."""

import pytest

from espy import Agent, ToolCall, io_completion, stream_completion
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import scripted


def saying(text):
    return ScriptedModel(lambda messages: text, name=text)


async def test_they_hold_for_one_call():
    agent = Agent(None, saying("own"))
    other = saying("other")
    assert await agent.ask("Hi.", model=other, params={"temperature": 0}) == "other"
    assert await agent.ask("Hi.") == "own"
    assert other.requests[0].params == {"temperature": 0}
    assert agent.model.requests[0].params == {}


async def test_every_kind_of_call_takes_them():
    agent = Agent(None, saying("own"))
    other = saying("other")
    options = {"model": other, "params": {"top_p": 0.5}}
    agent.ask_sync("Hi.", **options)
    await agent.do_action(io_completion, prompt="Hi.", **options)
    assert [piece async for piece in await agent.do_action(stream_completion, **options)] == ["other"]
    assert [piece async for piece in await agent.ask_stream("Hi.", **options)] == ["other"]
    async with agent.events(io_completion, **options) as run:
        assert {event.model async for event in run if hasattr(event, "model")} == {"other"}
    assert [request.params for request in other.requests] == [{"top_p": 0.5}] * 5


async def test_they_reach_forks():
    agent = Agent(None, saying("own"))
    agent.around("vote", SelfConsistency(3))
    other = saying("other")
    assert await agent.ask("Hi.", "vote", model=other, params={"temperature": 1}) == "other"
    assert [request.params["temperature"] for request in other.requests] == [1, 1, 1]


@pytest.mark.parametrize("is_own_fork", [False, True])
async def test_sub_agents_keep_their_own(is_own_fork):
    agent = Agent(None, saying("own"))
    helper = agent.fork() if is_own_fork else Agent(None, agent.model)
    agent.tools = [helper.as_tool("helper")]
    other = ScriptedModel([ToolCall("c", "helper", {"prompt": "Hi."}), "Done."])
    assert await agent.ask("Go.", model=other, params={"temperature": 0}) == "Done."
    assert [request.params for request in agent.model.requests] == [{}]


async def test_what_is_set_further_in_wins():
    outer = saying("outer")

    async def flow(agent):
        fork = agent.fork()
        fork.model = saying("fork")
        nested = await agent.ask("Hi.", model=saying("nested"))
        await agent.complete(temperature=1)
        return nested, await fork.fork().ask("Hi.")

    params = {"temperature": 0, "top_p": 0.5}
    assert await scripted().do_action(flow, model=outer, params=params) == ("nested", "fork")
    assert [request.params for request in outer.requests] == [{"temperature": 1, "top_p": 0.5}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"params": {"temprature": 0}}, "temperature"),
        ({"params": 0}, "takes a dict"),
        ({"model": 3}, "A model"),
    ],
)
async def test_a_wrong_choice_fails_before_the_prompt_is_pushed(options, cause):
    agent = scripted()
    with pytest.raises(TypeError, match=cause):
        await agent.ask("Hi.", **options)
    assert not agent.messages
