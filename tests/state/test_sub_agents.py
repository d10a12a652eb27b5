"""A sub-agent works on its caller's state, and can give a typed answer with citations."""

from dataclasses import dataclass

import pytest

from espy import Agent, Citation, Message, Paused, ProviderError, ToolContext, ToolEnd, journal, tool
from espy.testing import ScriptedModel
from tests.helpers import scripted
from tests.state.helpers import call, note, results

DOWN = ProviderError("Down.", status=400)
SOURCE = Citation("handbook.pdf", page=3)
CITED = Message("assistant", "Five days.", citations=[SOURCE])


@dataclass
class Count:
    n: int


def boss(helper, *more, **options):
    replies = [[call("agent", prompt="Help."), *more], "Done."]
    return scripted(*replies, tools=[helper.as_tool(**options), note], state={"todo": ["old"]})


async def test_it_reads_and_changes_its_callers_state_over_its_own_defaults():
    def count(ctx: ToolContext):
        ctx.agent.state["count"] += len(ctx.agent.state["todo"])

    start = {"todo": [], "count": 10, "unused": 1}
    helper = scripted(call("note", task="a"), call("count"), "Ok.", tools=[note, count], state=start)
    agent = boss(helper)
    await agent.ask("Go.")
    assert (agent.state, helper.state) == ({"todo": ["old", "a"], "count": 12}, start)


async def test_sub_agents_that_run_at_once_lose_none_of_each_others_changes():
    @tool(repeatable=True)
    async def file(ctx: ToolContext, word: str):
        ctx.agent.state["todo"].append(word)
        ctx.agent.state.setdefault("seen", {})[word] = True

    model = ScriptedModel(lambda sent: call("file", word=sent[-1].text) if len(sent) == 1 else "Ok.")
    agent = boss(Agent(None, model, tools=[file]), call("agent", prompt="Too."), call("note", task="own"))
    await agent.ask("Go.")
    assert sorted(agent.state["todo"]) == ["Help.", "Too.", "old", "own"]
    assert agent.state["seen"] == {"Help.": True, "Too.": True}


async def test_its_failure_undoes_only_its_own_changes():
    helper = scripted(call("note", task="lost"), DOWN, tools=[note])
    agent = boss(helper, call("note", task="own"), sequential=False)
    await agent.ask("Go.")
    assert agent.state == {"todo": ["old", "own"]} and "Down." in results(agent)[0]


async def test_what_it_noted_of_a_side_effect_outlasts_its_failure():
    agent = boss(scripted(call("note", task="paid"), DOWN, tools=[tool(note, repeatable=False)]))
    await agent.ask("Go.")
    assert agent.state == {"todo": ["old", "paid"]}


async def test_after_a_pause_and_a_save_it_goes_on_with_its_own_handoff_and_the_callers_newer_state():
    replies = [call("note", task="a"), call("ask", task="b"), '{"n": 7}', '{"n": 7}']
    inner = scripted(*replies, name="inner", tools=[note, tool(note, name="ask", approval=True)])
    agent = boss(scripted(call("transfer_to_inner"), tools=[inner.as_handoff()]), output=Count)
    with pytest.raises(Paused):
        await agent.ask("Go.")
    assert agent.state == {"todo": ["old", "a"]}
    agent = Agent.from_dict(agent.to_dict(), model=agent.model, tools=agent.tools)
    agent.state["todo"].remove("old")
    agent.approve(agent.pending[0].id)
    await agent.resume()
    assert (agent.state, results(agent)) == ({"todo": ["a", "b"]}, ['{"n":7}'])


async def test_its_callers_handoff_is_not_its_own():
    helper = scripted("Ok.")
    billing = scripted(call("agent", prompt="Help."), "Done.", name="billing", tools=[helper.as_tool()])
    agent = scripted(call("transfer_to_billing"), tools=[billing.as_handoff()])
    assert await agent.ask("Go.") == "Done."
    assert (results(agent)[1], agent.state) == ("Ok.", {"espy.handoff": "billing"})


async def test_it_gives_a_typed_value_and_keeps_to_its_steps():
    assert await scripted('{"n": 7}').as_tool(output=Count)("Count.") == Count(7)
    agent = boss(Agent(None, ScriptedModel(lambda _: call("note", task="x")), tools=[note]), max_steps=2)
    await agent.ask("Go.")
    assert "took 2 steps" in results(agent)[0]
    with pytest.raises(ValueError, match="max_steps"):
        agent.as_tool(max_steps=0)


async def test_its_citations_reach_the_answer_of_that_turn_alone_in_a_replay_too(tmp_path):
    for live in (True, False):
        replies = [call("agent", prompt="When?"), "In five days.", "Bye."] if live else []
        agent = scripted(*replies, tools=[scripted(CITED).as_tool()])
        with journal(tmp_path / "journal", live=live):
            await agent.ask("When?")
            await agent.ask("Thanks.")
        assert [each.citations for each in agent.messages.filter("assistant")] == [(), (SOURCE,), ()]


async def test_a_result_that_a_listener_has_rewritten_keeps_no_citation():
    agent = boss(scripted(CITED))
    agent.on(ToolEnd, lambda event: setattr(event, "result", "[hidden]"))
    await agent.ask("Go.")
    assert not any(each.citations for each in agent.messages)
