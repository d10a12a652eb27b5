"""A flow never passes off what is cut, rejected or half done as its result."""

import pytest

from espy import Agent, EspyError, Message, Paused, ToolCall, react, tool
from espy.flows import BestOfN, Cascade, Chain, Refine, RejectedError, SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel
from tests.flows.helpers import saying

pytestmark = pytest.mark.filterwarnings("ignore:.*failed")
LIMIT = {"max_tokens": 3}


def cut(text):
    return Message("assistant", text, finish_reason="length")


@pytest.mark.parametrize("params", [{}, LIMIT], ids=["a default limit", "the user's limit"])
@pytest.mark.parametrize("flow", [SelfConsistency(3), BestOfN(3, lambda fork, text: -len(text))])
async def test_cut_samples_lose_to_a_whole_one(flow, params):
    agent = saying(cut("1"), "125", cut("1"))
    assert await agent.do_action(flow, prompt="5 cubed?", params=params) == "125"


async def test_where_the_users_limit_cuts_every_sample_they_still_vote():
    agent = saying(cut("Yes"), cut("No"), cut("Yes"))
    assert await agent.do_action(SelfConsistency(3), prompt="Well?", params=LIMIT) == "Yes"


async def test_a_cascade_moves_on_from_a_cut_reply():
    flow = Cascade([ScriptedModel([cut("1")]), ScriptedModel(["125"])], lambda fork, text: True)
    assert await saying().do_action(flow, prompt="5 cubed?", params=LIMIT) == "125"


async def test_a_search_drops_the_states_of_a_cut_proposal():
    async def propose(fork, state):
        return ["a", "b"] if state == "" else [await fork.ask(state, params=LIMIT)]

    agent = Agent(None, ScriptedModel(lambda said: cut("cut!!") if said[-1].text == "a" else "ok"))
    search = await agent.do_action(TreeOfThought(propose, lambda fork, state: len(state), depth=2), "")
    assert search.best.state == "ok"


async def test_a_refine_that_fails_inside_another_flow_is_a_failed_sample():
    refine = Refine(lambda fork, text: None if text == "good" else "Again.", rounds=1)
    agent = saying("bad", "good", "bad")
    assert await agent.do_action(SelfConsistency(3, action=refine), prompt="Go.") == "good"


@tool(approval=True, repeatable=True)
def look() -> str:
    """Look."""
    return "seen"


def looking():
    """An agent that looks once, and then says `done`."""
    model = ScriptedModel(lambda said: "done" if "seen" in repr(said) else ToolCall("1", "look"))
    return Agent(None, model, tools=[look])


def reloaded(agent):
    return Agent.from_dict(agent.to_dict(), model=agent.model, tools=[look])


async def first_step(agent, args=()):
    return await agent.ask("Step one.")


async def own_flow(agent):
    return await agent.ask("Step two.") if await first_step(agent) else ""


@pytest.mark.parametrize("carry", [lambda agent: agent, reloaded], ids=["as it is", "saved and loaded"])
@pytest.mark.parametrize("flow", [Chain(first_step, "Step two."), own_flow], ids=["Chain", "your own"])
async def test_resume_refuses_to_answer_for_a_flow_that_the_pause_ended(flow, carry):
    agent = looking()
    with pytest.raises(Paused):
        await agent.do_action(flow)
    agent = carry(agent)
    agent.approve("1")
    with pytest.raises(EspyError, match=r"The pause ended .*do_action\(react\)"):
        await agent.resume()
    assert await agent.do_action(react) == "done"


async def test_resume_checks_the_answer_as_the_paused_call_would_have():
    agent = looking()
    agent.around("check", Refine(lambda fork, text: "Never good.", rounds=1))
    with pytest.raises(Paused):
        await agent.ask("Go.", "check")
    agent.approve("1")
    with pytest.raises(EspyError, match="the `around` listener 'check'"):
        await reloaded(agent).resume()
    with pytest.raises(RejectedError):
        await agent.resume()
