import pickle

import pytest

from espy import Agent, Budget, BudgetError, Image, ProviderError, ToolCall, react, tool
from espy.flows import Refine, RejectedError
from espy.rag import FewShot, Retrieve
from espy.testing import ScriptedModel
from tests.flows.helpers import notes_of, saying, texts


def check(fork, text):
    return None if text == "good" else f"not {text}"


async def test_each_try_sees_the_feedback_so_far_and_only_the_last_is_kept():
    agent = saying("a", "b", "good")
    notes = notes_of(agent)

    assert await agent.do_action(Refine(check, 9), prompt="?") == "good"

    last = agent.model.requests[-1].messages
    assert texts(last) == ["?", "a", "not a", "b", "not b"]
    assert [message.role for message in last] == ["user", "assistant", "user", "assistant", "user"]
    assert texts(agent.messages) == texts(pickle.loads(pickle.dumps(agent.messages))) == ["?", "good"]
    tries = [
        {"answer": "a", "feedback": "not a", "error": None},
        {"answer": "b", "feedback": "not b", "error": None},
        {"answer": "good", "feedback": None, "error": None},
    ]
    assert notes == [("refine", {"tries": tries, "adopted": 2, "passed": True, "stopped": None})]


@pytest.mark.parametrize("rounds", [1, 2, 3])
async def test_rounds_counts_all_tries_and_a_last_failure_is_an_error_that_carries_it(rounds):
    agent = saying("1", "2", "3")
    with pytest.raises(RejectedError, match=f"No try passed.*rounds={rounds}.*keep_last") as caught:
        await agent.do_action(Refine(check, rounds), "?")
    assert (caught.value.result, caught.value.feedback) == (str(rounds), f"not {rounds}")
    assert list(agent.messages) == []

    agent = saying("1", "2", "3")
    assert await agent.do_action(Refine(check, rounds, keep_last=True), "?") == str(rounds)
    assert (texts(agent.messages), agent.usage.requests) == (["?", str(rounds)], rounds)


async def test_a_failed_call_uses_up_a_round_and_the_feedback_is_sent_again():
    agent = saying("a", ProviderError("down"), "good")
    with pytest.warns(UserWarning, match="1 of Refine's tries failed"):
        assert await agent.do_action(Refine(check), "?") == "good"
    assert texts(agent.model.requests[2].messages) == ["?", "a", "not a"]


async def test_when_the_budget_runs_out_the_last_whole_try_is_carried_or_kept():
    with pytest.raises(RejectedError, match=r"budget ran out.*not a") as caught:
        await saying("a", "long " * 500, budget=Budget(tokens=300)).do_action(Refine(check, 9), "?")
    assert isinstance(caught.value, BudgetError)

    agent = saying("a", "long " * 500, budget=Budget(tokens=300))
    assert await agent.do_action(Refine(check, 9, keep_last=True), "?") == "a"
    assert (texts(agent.messages), agent.usage.requests) == (["?", "a"], 2)


async def test_an_earlier_tries_tool_calls_are_seen_but_not_kept():
    look = tool(name="look", repeatable=True)(lambda: "seen")
    agent = saying(ToolCall("1", "look"), "a", ToolCall("2", "look"), "good", tools=[look])
    await agent.do_action(Refine(check, action=react), "?")
    assert texts(agent.model.requests[-1].messages) == ["?", "", "seen", "a", "not a", "", "seen"]
    assert [message.tool_call_id for message in agent.messages] == [None, None, "2", None]


async def test_an_action_that_asks_its_own_prompt_asks_it_again_after_the_feedback():
    agent = saying("a", "good")
    await agent.do_action(Refine(check, action=Agent.ask), "?")
    assert texts(agent.model.requests[-1].messages) == ["?", "a", "not a", "?"]
    assert texts(agent.messages) == ["?", "good"]


async def test_feedback_is_no_prompt_to_search_for():
    queries = []

    async def search(query, k):
        queries.append(query)
        return []

    agent = Agent(None, ScriptedModel(["a", "good"]), listeners=[Retrieve(search), FewShot([("q", "r")])])
    await agent.do_action(Refine(check), "?")
    assert (queries, texts(agent.model.requests[-1].messages)) == (["?"], ["q", "r", "?", "a", "not a"])


async def test_feedback_may_have_a_picture():
    picture = Image.from_url("https://example.com/a.png")
    agent = saying("a", "good")
    await agent.do_action(Refine(lambda fork, text: ["Look:", picture] if text == "a" else None), "?")
    assert agent.model.requests[-1].messages[-1].images == (picture,)


@pytest.mark.parametrize("feedback", [True, False, 0.5, "", [], ValueError("no")])
async def test_what_is_neither_none_nor_feedback_is_an_error(feedback):
    agent = saying("a")
    with pytest.raises(TypeError, match=r"check must return None.*'a'"):
        await agent.do_action(Refine(lambda fork, text: feedback), "?")
    assert list(agent.messages) == []


@pytest.mark.parametrize("settings", [{"rounds": 0}, {"check": None}, {"action": "Try."}])
def test_a_wrong_setting_is_named_where_it_is_written(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        Refine(**{"check": check, **settings})
