import json
import pickle
from pathlib import Path

import attrs
import pytest

from espy import Agent, Paused, StorageError, ToolCall, ToolStart, react
from espy.evals import Recipe
from espy.testing import ScriptedModel
from tests.evals.helpers import Model, copying

SAMPLE = Path(__file__).parents[1] / "samples/recipe-v2.json"
FULL = Recipe(
    prompt="text",
    model="openai:gpt-6-luna",
    instructions="Name the kind.\nBe brief.",
    params={"temperature": 0, "stop": ["\n"]},
    labels=["fruit", "tool"],
    votes=3,
    vote_by="number",
    nearest=1,
    embedder="local",
    shortcut="agreed",
    examples=[("apple", "fruit"), ("marteau à clous", "tool")],
)
SORTING = Recipe(
    instructions="Sort.",
    params={"temperature": 0},
    labels=["fruit", "tool"],
    nearest=1,
    examples=[("apple pie", "fruit"), ("hammer head", "tool")],
)


async def test_it_sends_its_settings_and_leaves_the_agent_as_it_was():
    agent = Agent("Mine.", Model(copying))
    assert await agent.do_action(SORTING, "apple tart") == "fruit"
    await agent.ask("pear")
    tuned, later = agent.model.requests
    assert (tuned.system, dict(tuned.params)) == ("Sort.", {"temperature": 0})
    assert [m.text for m in tuned.messages] == ["apple pie", '{"value": "fruit"}', "apple tart"]
    assert tuned.output.parameters["properties"]["value"]["enum"] == ["fruit", "tool"]
    assert (later.system, dict(later.params), later.output) == ("Mine.", {}, None)
    assert [m.role for m in later.messages] == ["user", "assistant", "user"]


async def test_it_takes_an_item_a_pushed_prompt_or_a_trigger():
    agent = Agent(None, Model(copying))
    agent.around("sort", SORTING)
    agent.around("show", attrs.evolve(SORTING, labels=()))
    assert await agent.fork().do_action(attrs.evolve(SORTING, prompt="q"), {"q": "apple"}) == "fruit"
    assert await agent.fork().do_action(SORTING, prompt="apple") == "fruit"
    assert await agent.fork().ask("apple", "sort") == "fruit"
    assert await agent.fork().ask("apple", "show") == "fruit"
    assert [len(request.messages) for request in agent.model.requests] == [3] * 4


async def test_a_shortcut_answers_from_the_examples_always_or_where_they_agree():
    examples = [("apple pie", "fruit"), ("apple tart", "fruit"), ("hammer head", "tool")]
    agent = Agent(None, ScriptedModel(["asked"] * 2))
    always, agreed = (Recipe(examples=examples, nearest=2, shortcut=each) for each in ("always", "agreed"))
    assert await agent.do_action(always, "hammer and apple, head first") == agent.messages[-1].text == "tool"
    assert (await agent.do_action(agreed, "apple"), agent.model.requests) == ("fruit", [])
    assert [await agent.do_action(agreed, prompt) for prompt in ("hammer pie", "unknown")] == ["asked"] * 2


async def test_it_replaces_an_earlier_one_on_its_trigger_and_adds_to_those_of_other_triggers():
    agent = Agent(None, Model(lambda _: "Done."))
    agent.around("a", Recipe(instructions="Old.", examples=[("old", "one")]))
    agent.around("a", Recipe(params={"seed": 1}))
    agent.around("b", Recipe(instructions="B."))
    await agent.ask("Hi", ["a", "b"])
    [request] = agent.model.requests
    assert (request.system, dict(request.params), len(request.messages)) == ("B.", {"seed": 1}, 1)


async def test_it_takes_the_place_of_the_earlier_one_among_the_listeners():
    async def in_french(agent, action):
        agent.system += " In French."
        return await action(agent)

    agent = Agent(None, Model(lambda _: "Done."))
    for listener in (Recipe(instructions="Old."), in_french, Recipe(instructions="New.")):
        agent.around("a", listener)
    await agent.ask("Hi", "a")
    assert agent.model.requests[0].system == "New. In French."


async def test_it_does_not_apply_inside_another_step():
    async def outer(agent):
        await agent.fork().ask("inner", "inner")
        return await agent.ask("outer")

    other = Model(lambda _: "Done.", name="other")
    agent = Agent("Mine.", Model(lambda _: "Done."))
    settings = {"instructions": "Outer.", "params": {"seed": 1}, "examples": [("a", "b")]}
    agent.around("outer", Recipe(**settings, model="other", using=[other]))
    agent.around("inner", Recipe())
    await agent.do_action(outer, (), "outer")
    seen = [
        (each.system, dict(each.params), len(each.messages)) for each in agent.model.requests + other.requests
    ]
    assert seen == [("Mine.", {}, 1), ("Outer.", {"seed": 1}, 3)]


async def test_what_it_does_not_set_stays_the_agents():
    def look() -> str:
        """Look."""
        return "seen"

    agent = Agent("Mine.", ScriptedModel([ToolCall("1", "look", {}), "Done."]), tools=[look])
    agent.on(ToolStart, ToolStart.pause)
    with pytest.raises(Paused) as pause:
        await agent.do_action(Recipe(), "Go")
    assert pause.value.agent is agent
    agent.approve(agent.pending[0].id)
    assert await agent.do_action(react) == "Done."
    assert agent.model.requests[0].system == "Mine."


async def test_a_vote_by_number_counts_answers_that_are_worded_differently():
    agent = Agent(None, ScriptedModel(["It is 5.", "Maybe 7", "So $7.00."]))
    assert "7" in await agent.do_action(Recipe(votes=3, vote_by="number"), "3 + 4?")


async def test_its_model_is_made_from_the_name_unless_it_is_given(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test")
    server.reply("Named.")
    agent = Agent(None, ScriptedModel([]))
    other = ScriptedModel(["Given."], name="other")
    assert await agent.do_action(Recipe(model="openai-chat:small"), "Hi") == "Named."
    assert await agent.do_action(Recipe(model="other", using=[other]), "Hi") == "Given."
    assert agent.model.name == "scripted"


def test_it_is_a_frozen_value_that_is_saved_a_setting_a_line(tmp_path):
    FULL.save(tmp_path / "recipe.json")
    assert (tmp_path / "recipe.json").read_bytes() == SAMPLE.read_bytes()
    assert '    ["marteau à clous", "tool"]' in SAMPLE.read_text(encoding="utf-8").splitlines()
    assert len({Recipe.load(SAMPLE), pickle.loads(pickle.dumps(FULL)), FULL, Recipe()}) == 2
    assert Recipe().to_dict() == {"format": "espy-recipe", "version": 2}
    assert Recipe.load(SAMPLE.with_name("recipe-v1.json")) == attrs.evolve(FULL, shortcut=None)
    with pytest.raises(AttributeError):
        FULL.votes = 5
    with pytest.raises(TypeError):
        FULL.params["seed"] = 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_loads_as_an_editor_on_windows_saves_it(tmp_path, encoding):
    (tmp_path / "r.json").write_text(SAMPLE.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert Recipe.load(tmp_path / "r.json") == FULL


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "from a newer espy"),
        ({"shortcut": "often"}, 'shortcut is "always" or'),
        ({"nearest": None}, "A shortcut needs"),
        ({"format": "espy-agent"}, "It is an espy agent"),
        ({"vote": 3}, "no setting 'vote'"),
        ({"using": []}, "no setting 'using'"),
        ({"votes": 0}, "votes is a whole number"),
        ({"votes": "3"}, "votes is a whole number"),
        ({"labels": "fruit"}, "labels is a list"),
        ({"examples": ["ab"]}, "Each example is a prompt and an answer"),
        ({"params": {"api_key": "x"}}, "Unknown param"),
        ({"params": {"extra_body": {}}}, "cannot hold extra_body"),
    ],
)
def test_a_wrong_edit_is_named(tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps({**FULL.to_dict(), **change}))
    with pytest.raises(StorageError, match=message):
        Recipe.load(tmp_path / "r.json")
