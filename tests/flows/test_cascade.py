import pytest

from espy import Agent, Budget, BudgetError, ProviderError
from espy.flows import Cascade, SelfConsistency
from espy.testing import ScriptedModel
from tests.flows.helpers import notes_of, saying, texts


def models(*replies):
    return [ScriptedModel([reply], name=f"m{number}") for number, reply in enumerate(replies)]


def good(fork, text):
    return text == "good"


async def test_the_first_accepted_result_is_adopted_and_the_agent_keeps_its_model():
    ladder, agent = models("bad", "good", "unused"), saying("own")

    assert await agent.do_action(Cascade(ladder, good), prompt="?") == "good"

    assert [[texts(r.messages) for r in model.requests] for model in ladder] == [[["?"]], [["?"]], []]
    assert (texts(agent.messages), agent.usage.requests) == (["?", "good"], 2)
    assert await agent.ask("!") == "own"


async def test_a_failure_moves_on_and_the_last_result_stands_unchecked():
    agent, checked = saying(), []
    notes = notes_of(agent)
    flow = Cascade(models(ProviderError("down"), "bad", "last"), lambda f, _: checked.append(f.model.name))
    with pytest.warns(UserWarning, match="1 of Cascade's models failed.*down"):
        assert await agent.do_action(flow, "?") == "last"
    steps = [
        {"model": "m0", "answer": None, "accepted": None, "error": "ProviderError: down"},
        {"model": "m1", "answer": "bad", "accepted": False, "error": None},
        {"model": "m2", "answer": "last", "accepted": None, "error": None},
    ]
    assert (checked, notes) == (["m1"], [("cascade", {"steps": steps, "adopted": 2, "stopped": None})])


async def test_the_last_models_error_is_raised():
    agent = saying()
    with pytest.raises(ProviderError, match="down"):
        await agent.do_action(Cascade(models("bad", ProviderError("down")), good), "?")
    assert list(agent.messages) == []


async def test_when_the_budget_runs_out_the_error_carries_the_latest_rejected_result():
    agent = saying(budget=Budget(requests=2))
    with pytest.raises(BudgetError) as caught:
        await agent.do_action(Cascade(models("bad", "worse", "good"), good), "?")
    assert (caught.value.result, caught.value.budget, list(agent.messages)) == ("worse", agent.budget, [])


async def test_a_cascade_of_votes_moves_on_when_the_samples_disagree():
    ladder = [ScriptedModel(["1", "2", "1"]), ScriptedModel(["3", "3", "3"]), ScriptedModel([])]
    flow = Cascade(ladder, lambda fork, vote: len(vote.counts) == 1, SelfConsistency(3).vote)
    agent = saying()
    assert (await agent.do_action(flow, "?")).answer == "3"
    assert texts(agent.messages) == ["?", "3"]


async def test_specs_name_the_models(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    server.reply("bad")
    server.reply("good")
    flow = Cascade(["openai-chat:small", "openai-chat:large"], good)
    assert await Agent(None, ScriptedModel([])).do_action(flow, "?") == "good"
    assert [request.body["model"] for request in server.requests] == ["small", "large"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [([], "empty"), ("openai:x", "is a list"), (ScriptedModel([]), "is a list"), ([7], "Model or its spec")],
)
def test_wrong_models_are_named_where_they_are_written(given, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Cascade(given, good)
