"""A flow never passes off what is cut, rejected or half done as its result."""

from contextlib import closing, nullcontext

import pytest

from espy import Agent, EspyError, Message, Paused, ProviderError, ToolCall, react, tool
from espy.conversations import Conversations
from espy.flows import BestOfN, Cascade, Chain, Refine, RejectedError, SelfConsistency, TreeOfThought, fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import saying
from tests.helpers import scripted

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


async def awaits_the_loop(agent):
    agent.messages.push("Step one.")
    return await react(agent) + await agent.ask("Step two.")


async def own_flow(agent):
    return await agent.ask("Step two.") if await first_step(agent) else ""


@pytest.mark.parametrize("carry", [lambda agent: agent, reloaded], ids=["as it is", "saved and loaded"])
@pytest.mark.parametrize("flow", [Chain(first_step, "Step two."), own_flow, awaits_the_loop])
async def test_resume_refuses_to_answer_for_a_flow_that_the_pause_ended(flow, carry):
    agent = looking()
    with pytest.raises(Paused):
        await agent.do_action(flow)
    agent = carry(agent)
    agent.approve("1")
    with pytest.raises(EspyError, match=r"ended .*do_action\(react\)"):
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


def failing_once():
    """An agent that looks, then meets an error, and then says a secret."""
    return scripted(ToolCall("1", "look"), ProviderError("Down."), "secret", tools=[tool(look.__wrapped__)])


def guarded(agent):
    @agent.around("guard")
    async def redact(agent, action):
        return (await action(agent)).replace("secret", "***")

    return agent


@pytest.mark.parametrize("is_stored", [False, True])
async def test_resume_after_a_failure_goes_on_under_the_guard(tmp_path, is_stored):
    agent = guarded(failing_once())
    with closing(Conversations(tmp_path / "chat.db")) as store:
        opened = (lambda: store.open("ada", agent)) if is_stored else (lambda: nullcontext(agent))
        with pytest.raises(ProviderError):
            async with opened() as chat:
                await chat.ask("Go.", "guard")
        async with opened() as chat:
            assert await chat.resume() == "***"


async def test_resume_of_a_call_that_was_kept_pending_goes_on_under_the_guard():
    agent = guarded(scripted(ToolCall("1", "look"), "Wait.", "secret", tools=[look]))
    with pytest.raises(Paused):
        await agent.ask("Go.", "guard")
    await agent.ask("And?", keep_pending=True)
    agent.approve("1")
    assert await agent.resume() == "***"


async def test_resume_refuses_to_answer_for_a_failed_flow_until_the_conversation_moves_on():
    agent = failing_once()
    with pytest.raises(ProviderError):
        await agent.do_action(Chain("Step one.", "Step two."))
    for each in (agent, reloaded(agent)):
        with pytest.raises(EspyError, match="ended Chain"):
            await each.resume()
    agent.messages.push("Never mind.")
    assert await agent.resume() == "secret"


async def test_resume_finishes_a_plain_ask_that_was_a_flows_item():
    with pytest.raises(Paused) as raised:
        await fan_out(looking(), Agent.ask, ["Go."])
    raised.value.agent.approve("1")
    assert await raised.value.agent.resume() == "done"


async def test_a_sample_with_a_cut_step_loses_to_a_whole_one():
    firsts = iter([cut("Hal"), cut("Hal"), "Whole"])
    agent = Agent(None, ScriptedModel(lambda said: next(firsts) if len(said) == 1 else said[1].text[:3]))
    flow = SelfConsistency(3, Chain("One.", "Two."))
    assert await agent.do_action(flow, params=LIMIT) == "Who"
