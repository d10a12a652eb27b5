import anyio
import pytest

from espy import (
    Agent,
    Event,
    Paused,
    ProviderError,
    ToolCall,
    ToolEnd,
    ToolStart,
    io_completion,
    react,
    react_text,
    tool,
)
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import edited, scripted, texts

PAY, LOOK = ToolCall("p", "pay", {"amount": 5}), ToolCall("l", "look")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def guarded(ran):
    async def pay(amount: int) -> str:
        ran.append(amount)
        return f"paid {amount}"

    async def look() -> str:
        ran.append("look")
        return "seen"

    def guard(event):
        if event.call.name == "pay":
            event.pause()

    return lambda *replies: scripted(*replies, tools=[pay, look], listeners=[(ToolStart, guard)])


async def paused(agent, action=react):
    with pytest.raises(Paused) as caught:
        await agent.do_action(action, prompt="go")
    assert caught.value.agent is agent
    assert caught.value.calls == agent.pending
    return agent


async def test_a_paused_call_runs_once_after_approval_and_nothing_reruns(guarded, ran):
    agent = await paused(guarded([PAY, LOOK], "done"))
    with pytest.raises(Paused):
        await agent.do_action(react)
    with pytest.raises(Paused):
        await agent.run_tools([PAY])
    assert (ran, agent.pending) == (["look"], [PAY])
    agent.approve("p", {"amount": 3})
    assert await agent.do_action(react) == "done"
    assert (ran, agent.pending) == (["look", 3], [])
    assert texts(agent) == ["go", "", f"{edited(amount=3)}paid 3", "seen", "done"]


async def test_a_pause_holds_even_if_its_listener_is_gone(guarded, ran):
    agent = guarded(LOOK)
    with pytest.raises(Paused):
        await agent.ask("go", listeners=[(ToolStart, lambda event: event.pause())])
    with pytest.raises(Paused):
        await agent.do_action(react)
    assert ran == []


async def test_an_approval_covers_one_call_and_not_a_later_one_with_its_id(guarded, ran):
    agent = await paused(guarded(PAY, PAY))
    agent.approve("p")
    with pytest.raises(Paused):
        await agent.do_action(react)
    assert ran == [5]


async def test_a_denial_tells_the_model_why(guarded, ran):
    agent = await paused(guarded(PAY, PAY, "done"))
    agent.deny("p", "too much")
    agent.on(ToolStart, lambda event: event.deny("never"))
    assert await agent.do_action(react) == "done"
    assert ([m.text for m in agent.messages.filter("tool")], ran) == (
        ["Denied: too much", "Denied: never"],
        [],
    )


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_new_prompt_refuses_what_is_pending(guarded, ran, by_hand):
    agent = await paused(guarded(PAY, "ok"))
    agent.approve("p")
    if by_hand:
        agent.messages.push("never mind")
    assert await agent.do_action(react, prompt=None if by_hand else "never mind") == "ok"
    assert [message.role for message in agent.messages] == ["user", "assistant", "tool", "user", "assistant"]
    assert (ran, agent.pending, agent.messages[2].is_error) == ([], [], True)


async def test_a_failed_new_prompt_leaves_the_call_pending(guarded):
    agent = await paused(guarded(PAY, ProviderError("down")))
    with pytest.raises(ProviderError):
        await agent.ask("never mind")
    assert (agent.pending, len(agent.messages)) == ([PAY], 2)


async def test_a_failure_after_an_approved_call_does_not_bring_the_approval_back(guarded, ran):
    agent = await paused(guarded(PAY, ProviderError("down"), "done"))
    agent.approve("p")
    with pytest.raises(ProviderError):
        await agent.do_action(react)
    assert (await agent.do_action(react), ran) == ("done", [5])


async def test_forks_cannot_spend_one_approval_twice(guarded, ran):
    agent = await paused(guarded(PAY, "a", "b"))
    agent.approve("p")
    for each in (agent.fork(), agent):
        await each.do_action(react)
    assert ran == [5]


async def test_a_failing_guard_runs_nothing_and_every_start_has_its_end(guarded, ran):
    ends = []
    agent = guarded([LOOK, PAY])
    agent.on(ToolStart, lambda event: {"l": None}[event.call.id])
    agent.on(ToolEnd, ends.append)
    with pytest.raises(KeyError):
        await agent.ask("go")
    assert (ran, texts(agent), [end.call for end in ends]) == ([], [], [LOOK, PAY])


async def test_a_wrong_id_or_a_missing_tool_loses_nothing(guarded, ran):
    agent = await paused(guarded(PAY, "done"))
    with pytest.raises(ValueError, match=r"Pending: p\."):
        agent.approve("q")
    agent.approve("p")
    tools, agent.tools = agent.tools, []
    with pytest.raises(ValueError, match="needs the tool pay"):
        await agent.do_action(react)
    agent.tools = tools
    assert (await agent.do_action(react), ran) == ("done", [5])


async def test_text_actions_pause_too_and_a_direct_result_survives_the_pause(guarded):
    agent = await paused(guarded("Action: pay\nAction Input: 5"), react_text)
    agent.tools[0] = tool(agent.tools[0], return_direct=True)
    agent.approve(agent.pending[0].id)
    assert await agent.do_action(react_text) == "paid 5"


async def test_paused_sub_agents_stay_with_their_parents_call(guarded, ran):
    helpers = [guarded([LOOK, PAY], name).as_tool(name) for name in "ab"]
    middle = scripted([ToolCall(name, name, {"prompt": "pay"}) for name in "ab"], "both", tools=helpers)
    agent = await paused(scripted(ToolCall("m", "agent", {"prompt": "go"}), "done", tools=[middle.as_tool()]))
    first, second = agent.pending
    assert (first, second.name, second.id != "p") == (PAY, "pay", True)
    agent.approve(first.id, {"amount": 1})
    with pytest.raises(Paused):
        await agent.do_action(react)
    agent.approve(second.id, {"amount": 2})
    assert await agent.do_action(react) == "done"
    assert (ran, texts(agent)) == (["look", "look", 1, 2], ["go", "", "both", "done"])


async def test_a_hand_written_tool_does_not_absorb_a_pause(guarded, ran):
    helper = guarded(PAY)

    async def delegate() -> str:
        return await helper.ask("pay")

    agent = scripted(ToolCall("1", "delegate"), tools=[delegate])
    with pytest.raises(Paused) as caught:
        await agent.ask("go")
    assert (caught.value.agent, helper.pending, ran) == (helper, [PAY], [])
    assert agent.messages[-1].is_error


@pytest.mark.parametrize("key", [ToolStart, Event])
async def test_a_guard_still_guards_the_task_that_it_started_to_get_an_answer(guarded, ran, key):
    agent = scripted(PAY, ToolCall("q", "pay", {"amount": 900}), tools=guarded().tools)

    async def answer_and_resume():
        while not agent.pending:
            await anyio.sleep(0)
        agent.approve("p")
        with pytest.raises(Paused):
            await agent.do_action(react)

    async with anyio.create_task_group() as group:

        @agent.on(key)
        def guard(event):
            if isinstance(event, ToolStart) and not event.approved:
                event.pause()
                if event.call == PAY:
                    group.start_soon(answer_and_resume)

        with pytest.raises(Paused):
            await agent.ask("go")

    assert (ran, [call.id for call in agent.pending]) == ([5], ["q"])


async def test_a_call_can_be_seen_saved_and_approved_while_its_sibling_runs(guarded, ran):
    async def look():
        assert [each["call"]["id"] for each in agent.to_dict()["pending"]] == ["p"]
        assert (agent.pending, agent.fork().pending) == ([PAY], [])
        agent.approve("p", {"amount": 2})
        return "approved"

    agent = guarded([PAY, LOOK], "done")
    agent.tools[1] = look
    await paused(agent)
    assert await agent.do_action(react) == "done"
    assert texts(agent) == ["go", "", f"{edited(amount=2)}paid 2", "approved", "done"]


async def test_a_rollback_does_not_bring_back_a_withdrawn_approval(guarded, ran):
    async def think_again(agent):
        agent.deny("p", "no")
        raise KeyError

    agent = await paused(guarded(PAY, "done"))
    agent.approve("p")
    with pytest.raises(KeyError):
        await agent.do_action(think_again)
    await agent.do_action(react)
    assert (ran, texts(agent)[2]) == ([], "Denied: no")


async def test_every_sample_of_a_vote_may_run_an_approved_call_that_is_repeatable():
    model = ScriptedModel(lambda sent: LOOK if sent[-1].role == "user" else sent[-1].text)
    agent = Agent(None, model, tools=[tool(lambda: "120", name="look", repeatable=True)])
    agent.on(ToolStart, ToolStart.pause)
    await paused(agent)
    agent.approve("l")
    assert list((await agent.do_action(SelfConsistency(3, react).vote)).samples) == ["120"] * 3


async def test_an_agent_keeps_the_pause_and_the_side_effects_of_the_fork_that_stood_in_for_it(guarded, ran):
    agent = guarded(PAY, ProviderError("down"), "done")

    @agent.around("aside")
    async def aside(agent, action):
        result = await action(fork := agent.fork())
        agent.adopt(fork)
        return result

    with pytest.raises(Paused) as caught:
        await agent.ask("go", "aside")
    assert (caught.value.agent, agent.pending) == (agent, [PAY])
    agent.approve("p")
    with pytest.raises(ProviderError):
        await agent.do_action(react, trigger="aside")
    assert await agent.do_action(react, trigger="aside") == "done"
    assert (ran, texts(agent)) == ([5], ["go", "", "paid 5", "done"])


async def test_a_sub_agent_that_cannot_resume_keeps_its_approved_call(guarded, ran):
    helper = guarded(PAY, "paid")
    agent = await paused(scripted(ToolCall("m", "agent", {"prompt": "go"}), "done", tools=[helper.as_tool()]))
    agent.approve("p")
    tools, helper.tools = helper.tools, []
    with pytest.raises(ValueError, match="needs the tool pay"):
        await agent.do_action(react)
    helper.tools = tools
    assert (await agent.do_action(react), ran) == ("done", [5])


async def test_a_callers_guard_that_fails_in_a_sub_agent_fails_the_call(guarded, ran):
    agent = scripted(ToolCall("m", "agent", {"prompt": "go"}), "fine", tools=[guarded(LOOK).as_tool()])
    with pytest.raises(KeyError):
        await agent.ask("go", listeners=[(ToolStart, lambda event: {"m": None}[event.call.id])])
    assert ran == []


async def test_a_listeners_context_does_not_refuse_an_approved_call(guarded, ran):
    agent = guarded(PAY, "done")
    agent.on(None, lambda agent: agent.messages.push("The user is Ann."))
    (await paused(agent)).approve("p")
    assert (await agent.do_action(react), ran) == ("done", [5])


async def test_a_new_prompt_that_fails_still_withdraws_an_approval(guarded, ran):
    agent = await paused(guarded(PAY, ProviderError("down")))
    agent.approve("p")
    with pytest.raises(ProviderError):
        await agent.ask("No, stop.")
    with pytest.raises(Paused):
        await agent.do_action(react)
    assert (agent.pending, ran) == ([PAY], [])


async def test_any_model_call_is_told_of_a_denial(guarded):
    agent = await paused(guarded(PAY, "sorry"))
    agent.deny("p", "too dear")
    await agent.do_action(io_completion)
    assert agent.model.requests[-1].messages[-1].text == "Denied: too dear"
