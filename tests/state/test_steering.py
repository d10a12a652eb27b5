"""Each steer is heard once, before the next model call."""

import threading

import anyio
import pytest

from espy import Agent, ModelStart, Paused, ProviderError, ToolContext, journal, tool
from espy.conversations import Conversations
from espy.flows import BestOfN, Refine, SelfConsistency
from espy.memory import Forget, Summarize, Window
from espy.testing import ScriptedModel
from tests.helpers import echoing, scripted, texts
from tests.state.helpers import call

DOWN = ProviderError("Down.", status=400)


def steered_during(number, *replies, text="Left!", **options):
    """An agent that is steered while its request of this number is in flight."""
    replies = list(replies)

    def reply(messages):
        if len(agent.model.requests) == number:
            agent.steer(text)
        return replies.pop(0) if replies else f"re {messages[-1].text}"

    agent = Agent(None, ScriptedModel(reply), **options)
    return agent


@tool(repeatable=True)
def walk():
    return "walked"


async def test_a_tool_loop_hears_it_after_the_results_of_the_step():
    agent = steered_during(1, call("walk"), tools=[walk])
    assert await agent.ask("Go.") == "re Left!"
    assert texts(agent) == ["Go.", "", "walked", "Left!", "re Left!"]
    assert [agent.messages.is_prompt(each) for each in agent.messages.filter("user")] == [True, False]


@pytest.mark.parametrize("tools", [[], [walk]], ids=["no tools", "tools"])
async def test_after_the_last_reply_there_is_one_more(tools):
    agent = steered_during(1, tools=tools)
    assert await agent.ask("Go.", max_steps=1) == "re Left!"
    assert texts(agent) == ["Go.", "re Go.", "Left!", "re Left!"]


async def test_a_typed_answer_and_a_stream_get_one_more_too():
    assert await steered_during(1, '{"value": 1}', '{"value": 2}').ask("Go.", output=int) == 2
    stream = await steered_during(1).ask_stream("Go.")
    assert "".join([piece async for piece in stream]) == "re Go.\n\nre Left!"
    assert stream.message.text == "re Left!"


async def test_with_nothing_running_it_goes_before_the_next_prompt():
    agent = echoing(listeners=[Forget()])
    await agent.ask("Old.")
    for text in ("One.", "One."):
        agent.steer(text)
    await agent.ask("Go.")
    assert texts(agent) == ["One.", "One.", "Go.", "re Go."]
    await agent.ask("Again.")
    assert texts(agent) == ["Again.", "re Again."]


async def test_it_survives_a_failure_and_an_adoption():
    agent = steered_during(1, "First.", DOWN)
    with pytest.raises(ProviderError):
        await agent.ask("Go.")
    assert texts(agent) == []
    agent.adopt(agent.fork())
    await agent.ask("Again.")
    assert texts(agent) == ["Left!", "Again.", "re Again."]


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(
    "flow",
    [
        SelfConsistency(3),
        BestOfN(3, lambda fork, text: 1),
        Refine(lambda fork, text: "Again." if len(fork.model.requests) < 4 else None, rounds=9),
    ],
    ids=["vote", "best", "refine"],
)
async def test_each_fork_that_stands_in_hears_it_once(flow, number):
    agent = steered_during(number)
    agent.around("flow", flow)
    await agent.ask("Go.", "flow")
    await agent.ask("Next.")
    assert texts(agent).count("Left!") == 1 and texts(agent).index("Left!") < texts(agent).index("Next.") - 1
    assert max([each.text for each in sent.messages].count("Left!") for sent in agent.model.requests) == 1


async def test_a_checker_a_sub_agent_and_a_tools_own_question_do_not_take_it():
    @tool(repeatable=True)
    async def aside(ctx: ToolContext):
        agent.steer("Left!")
        return await ctx.agent.fork().ask("Aside.") + await helper.as_tool()("Help.")

    async def score(fork, text):
        agent.steer("Right!")
        assert await fork.ask("Grade.") == "re Grade."
        fork.model = helper.model
        return 1

    helper = echoing()
    agent = steered_during(0, call("aside"), tools=[aside])
    await agent.ask("Go.")
    assert texts(agent)[2:] == ["re Aside.re Help.", "Left!", "re Left!"]
    await agent.do_action(BestOfN(1, score), prompt="Again.")
    await agent.ask("Last.")
    assert texts(agent)[-3:] == ["Right!", "Last.", "re Last."]


async def test_steers_from_many_threads_are_each_heard_once_and_in_order():
    agent = echoing()

    def send(name):
        for number in range(50):
            agent.steer(f"{name} {number}")

    threads = [threading.Thread(target=send, args=[name]) for name in "abcd"]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        await agent.ask("Go.")
        await anyio.lowlevel.checkpoint()
    await agent.ask("Go.")
    for name in "abcd":
        assert [text for text in texts(agent) if text[:2] == f"{name} "] == [f"{name} {n}" for n in range(50)]


async def test_it_waits_through_a_pause_and_a_save_and_refuses_no_call():
    agent = steered_during(1, call("walk"), tools=[tool(walk, approval=True)])
    with pytest.raises(Paused):
        await agent.ask("Go.")
    loaded = Agent.from_dict(agent.to_dict(), model=agent.model, tools=agent.tools)
    loaded.approve(loaded.pending[0].id)
    await loaded.resume()
    loaded = Agent.from_dict(loaded.to_dict())
    assert texts(loaded)[2:] == ["walked", "Left!", "re Left!"] and loaded.messages.is_steer(
        loaded.messages[3]
    )


async def test_a_store_keeps_one_that_is_waiting(tmp_path):
    async with Conversations(tmp_path / "chats.db").open("ada", echoing()) as chat:
        chat.steer("Left!")
    for prompt in ("One.", "Two."):
        async with Conversations(tmp_path / "chats.db").open("ada", echoing()) as chat:
            await chat.ask(prompt)
    assert texts(chat) == ["Left!", "One.", "re One.", "Two.", "re Two."]
    assert chat.messages.is_steer(chat.messages[0])


@pytest.mark.parametrize(
    "memory", [Window(60), Summarize(60, keep=2, model=ScriptedModel(lambda _: "Gist."))]
)
async def test_memory_keeps_the_task_and_its_steers(memory):
    agent = steered_during(1, *[call("walk") for _ in range(12)], tools=[walk], listeners=[memory])
    await agent.ask("Go.")
    assert {"Go.", "Left!"} <= set(texts(agent)) and texts(agent).count("walked") < 12


@pytest.mark.parametrize("sent_again", [None, "Left!", "New!"])
async def test_a_journal_replays_it_at_the_same_step_and_a_new_one_waits_for_the_replay(tmp_path, sent_again):
    first = steered_during(2, call("walk"), call("walk"), call("walk"), DOWN, tools=[walk])
    with journal(tmp_path / "journal"), pytest.raises(ProviderError):
        await first.ask("Go.")
    again = steered_during(0, tools=[walk])
    if sent_again:
        again.steer(sent_again)
    with journal(tmp_path / "journal"):
        await again.ask("Go.")
    assert texts(again)[:8] == texts(first) and texts(again).count("Left!") == 1
    assert texts(again).count("New!") == (sent_again == "New!")
    assert all(len(request.messages) >= 8 for request in again.model.requests)


async def test_a_journal_replays_one_that_a_vote_heard(tmp_path):
    agents = [steered_during(2), scripted()]
    for agent, live in zip(agents, (True, False), strict=True):
        agent.around("vote", SelfConsistency(3))
        with journal(tmp_path / "journal", live=live):
            await agent.ask("Go.", "vote")
            await agent.ask("Next.")
    assert texts(agents[1]) == texts(agents[0]) and texts(agents[1]).count("Left!") == 1


async def test_a_listeners_own_question_does_not_take_it():
    async def check(event):
        event.agent.steer("Left!")
        handle.remove()
        assert await event.agent.ask("Aside.") == "re Aside."

    agent = echoing()
    handle = agent.on(ModelStart, check)
    assert await agent.ask("Go.") == "re Left!"


@pytest.mark.parametrize(("text", "error"), [(" ", ValueError), (None, TypeError)])
def test_it_takes_text(text, error):
    with pytest.raises(error, match="steer takes text"):
        echoing().steer(text)


@pytest.mark.parametrize("comes", ["during", "after"])
async def test_a_listener_that_adopts_nothing_is_not_run_again(comes):
    runs = []

    async def answer_only(agent, action):
        runs.append(1)
        answer = await action(agent.fork())
        if comes == "after":
            agent.steer("Left!")
        return answer

    agent = steered_during(1 if comes == "during" else 0)
    agent.around("aside", answer_only)
    assert await agent.ask("Go.", "aside") == ("re Left!" if comes == "during" else "re Go.")
    await agent.ask("Next.")
    assert (runs, texts(agent).count("Left!")) == ([1], comes == "after")


async def test_one_that_waits_on_a_fork_is_adopted_with_it():
    agent = echoing()
    fork = agent.fork()
    fork.steer("Left!")
    agent.adopt(fork)
    await agent.ask("Go.")
    assert texts(agent) == ["Left!", "Go.", "re Go."]
