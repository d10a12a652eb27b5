from espy import Agent, ToolCall, tool
from espy.batch import run_batch
from espy.flows import SelfConsistency, fan_out
from espy.testing import ScriptedModel


def seeded_model(reply=lambda messages: "ok", seed=1):
    model = ScriptedModel(reply)
    model.params = {"seed": seed}
    return model


def seeds_of(model):
    return sorted(request.params.get("seed", model.params["seed"]) for request in model.requests)


async def test_nested_samples_have_distinct_seeds_that_are_the_same_on_each_run():
    async def vote(agent, _):
        await agent.do_action(SelfConsistency(3), prompt="Well?")

    models = [seeded_model(), seeded_model(), seeded_model(seed=2)]
    for model in models:
        await Agent(None, model).do_action(lambda agent: fan_out(agent, vote, range(3)))
    assert len(set(seeds_of(models[0]))) == 9
    assert seeds_of(models[0]) == seeds_of(models[1]) != seeds_of(models[2])


async def test_forks_made_by_hand_and_a_seed_given_to_one_call_differ_too():
    model = seeded_model(seed=None)
    agent = Agent(None, model)
    for _ in range(4):
        await agent.fork().complete(seed=7)
    assert len(set(seeds_of(model))) == 4


async def test_the_sub_agents_of_samples_differ():
    inner = seeded_model()
    helper = tool(Agent(None, inner, name="helper").as_tool(), repeatable=True)
    outer = ScriptedModel(
        lambda messages: "ok" if messages[-1].role == "tool" else ToolCall("1", "helper", {"prompt": "Hi"})
    )
    await fan_out(Agent(None, outer, tools=[helper]), Agent.ask, ["Go."] * 4)
    assert len(set(seeds_of(inner))) == 4


async def test_an_agent_keeps_its_seed_and_no_seed_is_invented():
    model = seeded_model()
    await Agent(None, model).ask("Hi")
    assert seeds_of(model) == [1]
    unseeded = ScriptedModel(lambda messages: "ok")
    await Agent(None, unseeded).do_action(SelfConsistency(3), prompt="Hi")
    assert [request.params for request in unseeded.requests] == [{}] * 3


async def test_an_items_seed_does_not_depend_on_the_items_before_it(tmp_path):
    model = seeded_model()
    await run_batch(
        Agent.ask, list("abcd"), tmp_path / "out", agent=Agent(None, model), concurrency=2, progress=False
    )
    assert seeds_of(model) == [1] * 4
