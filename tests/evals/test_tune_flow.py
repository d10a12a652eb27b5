"""`tune(flow=)`, on a flow of two steps whose model needs an example for each."""

import itertools
import json
from functools import partial

import anyio
import attrs
import pytest

from espy import Agent, Budget, Price
from espy.evals import Recipe, apart, number, tune
from espy.evals.tuning import instructions
from espy.flows import BestOfN
from tests.evals.helpers import Model, asyncio_only, sums


@attrs.frozen
class Answer:
    total: int


async def doubling(agent, item):
    first = await agent.fork().ask(f"pick {item['question']}", "pick", output=int)
    return (await agent.ask(f"double {first}", "double", output=Answer)).total


def replying(is_able):
    """A model that does a step rightly where `is_able(step, number, request)`."""

    def reply(request):
        step, text = request.messages[-1].text.split()[:2]
        if step not in ("pick", "double"):
            return "```\nBe secret.\n```"
        number = int(text)
        able = is_able(step, number, request)
        return (
            (number if able else 999) if step == "pick" else json.dumps({"total": 2 * number if able else -1})
        )

    return reply


def learning(step, number, request):
    return len(request.messages) > 1 or number % 3 == 0


def agent_of(model):
    agent = Agent(None, model)
    agent.around("pick", Recipe(instructions="Pick."))
    agent.around("double", Recipe(instructions="Double."))
    return agent


@pytest.fixture
def run(tmp_path):
    async def run(agent, flow=doubling, items=None, scorer=None, output="tuned", **options):
        options = {"budget": Budget(requests=500), "progress": False, **options}
        scorer = scorer or number("answer")
        return await tune(agent, items or sums(90), scorer, flow=flow, output=tmp_path / output, **options)

    return run


async def test_each_step_learns_from_its_own_calls_in_the_runs_that_scored(run, tmp_path):
    model = Model(replying(learning))
    agent = agent_of(model)
    agent.around("unused", Recipe(instructions="Never."))
    tuned = await run(agent)
    assert tuned.improved and tuned.report["best"].score == 1
    assert tuned.usage.requests == len(model.requests) <= 500
    assert (list(tuned.steps), tuned.untriggered) == (["double", "pick"], ("unused",))
    assert "never triggered 'unused'" in str(tuned) and not (tmp_path / "tuned/unused.json").exists()

    for request in model.requests:
        step = request.messages[-1].text.split()[0]
        assert request.system == f"{step.title()}."
        for prompt, answer in zip(request.messages[:-1:2], request.messages[1::2], strict=True):
            shown = int(prompt.text.split()[1])
            assert prompt.text.startswith(step) and prompt != request.messages[-1]
            assert json.loads(answer.text) == ({"value": shown} if step == "pick" else {"total": 2 * shown})
    held_out = {f"pick {row['item']['question']}" for row in tuned.report.rows()}
    search = model.requests[: -sum(each.usage.requests for each in tuned.report.values())]
    assert not held_out & {message.text for request in search for message in request.messages}

    item = {"question": "100 + 100"}
    assert await agent.fork().do_action(doubling, item) == 1998
    assert await Agent(None, model).do_action(tuned.best, item) == 200
    for step, recipe in tuned.steps.items():
        assert Recipe.load(tmp_path / f"tuned/{step}.json") == recipe
        agent.around(step, recipe)
    assert await agent.do_action(doubling, item) == 200


@asyncio_only
async def test_a_flow_with_no_recipe_is_one_step(run):
    async def bare(agent, item):
        return await agent.ask(f"pick {item['answer']}", output=int)

    tuned = await run(Agent(None, Model(replying(learning))), bare)
    assert tuned.improved and list(tuned.steps) == ["flow"] and tuned.steps["flow"].examples


@asyncio_only
async def test_a_strong_model_teaches_and_keeps_only_the_step_that_needs_it(run):
    cheap = Model(
        replying(lambda step, n, request: step == "pick" and len(request.messages) > 1), price=Price(1, 1)
    )
    strong = Model(replying(lambda *_: True), name="strong", price=Price(100, 100))
    tuned = await run(agent_of(cheap), models=[strong], budget=Budget(requests=900))
    assert {step: recipe.model for step, recipe in tuned.steps.items()} == {"pick": None, "double": "strong"}
    assert tuned.steps["pick"].examples and tuned.report["best"].score == 1


async def test_gepa_rewrites_a_step_from_its_own_calls_and_the_scorers_reasons(run, capsys):
    pytest.importorskip("gepa", reason="needs the `tune` extra")
    model = Model(
        replying(lambda step, n, request: step == "pick" or n % 3 == 0 or "secret" in request.system)
    )

    def scorer(item, result):
        return result == item["answer"], "Mind the secret."

    tuned = await run(
        agent_of(model), items=sums(45), scorer=scorer, budget=Budget(requests=1200), progress=True
    )
    assert [recipe.instructions for recipe in tuned.steps.values()] == ["Be secret.", "Pick."]
    question = next(text for each in model.requests if "Mind the secret." in (text := each.messages[-1].text))
    assert "double " in question and "pick " not in question
    assert "writing draft 1" in capsys.readouterr().err


async def test_a_stopped_search_resumes_and_no_trial_pays_for_a_step_that_it_shares(run, monkeypatch):
    monkeypatch.setattr(instructions, "is_available", lambda: False)
    able = replying(lambda step, n, request: step == "pick" or (learning(step, n, request) and n % 4))
    run = partial(run, concurrency=1)
    whole = await run(agent_of(Model(able)), output="whole")

    def stopping(request):
        if len(model.requests) == 77:
            scope.cancel()
        return able(request)

    model = Model(stopping)
    with anyio.CancelScope() as scope:
        await run(agent_of(model))
    resumed = await run(agent_of(model))
    assert (resumed.steps, resumed.usage.requests) == (whole.steps, len(model.requests))
    picks = [repr(request) for request in model.requests if request.system == "Pick."]
    assert len(picks) <= len(set(picks)) + 1
    assert len(model.requests) < sum(trial.usage.requests for trial in resumed.trials.values()) + 120


@asyncio_only
async def test_copies_of_an_item_that_differ_in_an_id_or_a_closing_mark_are_one(run):
    items = [
        {**item, "question": item["question"] + "?" * n, "row_id": f"{n}"}
        for n in range(3)
        for item in sums(30)
    ]
    tuned = await run(agent_of(Model(replying(learning))), items=items)
    assert {row["item"]["row_id"] for row in tuned.report.rows()} == {"0"}


@asyncio_only
@pytest.mark.parametrize("is_inside", [True, False])
async def test_a_sample_that_lost_is_no_example(run, is_inside):
    counter = itertools.count()

    def reply(request):
        number = int(request.messages[-1].text.split()[0])
        is_able = len(request.messages) > 1 or (number % 2 and next(counter) % 3 == 0)
        return str(2 * number if is_able else -1)

    agent = Agent(None, Model(reply))
    for listener in [Recipe(), BestOfN(3, lambda _, answer: int(answer))][:: 1 if is_inside else -1]:
        agent.around("answer", listener)
    options = {"budget": Budget(requests=900), "concurrency": 1}
    tuned = await run(agent, lambda agent, item: agent.ask(item["question"], "answer"), **options)
    examples = tuned.steps["answer"].examples
    assert examples and all(int(answer) == 2 * int(prompt.split()[0]) for prompt, answer in examples)


@asyncio_only
async def test_a_scorers_and_a_simulated_users_recipes_are_no_steps_and_a_clash_is_refused(run):
    other = Agent(None, Model(lambda _: "Fine."))
    other.around("pick", Recipe(instructions="Chat."))

    async def scorer(item, result):
        return await other.fork().ask("Well?", "pick") and result == item["answer"]

    async def talking(agent, item):
        with apart():
            await other.fork().ask("Hello.", "pick")
        return await doubling(agent, item)

    async def clashing(agent, item):
        await other.fork().ask("Hello.", "pick")
        return await doubling(agent, item)

    agent = agent_of(Model(replying(learning)))
    assert (await run(agent, talking, scorer=scorer, budget=Budget(requests=900))).improved
    assert {(request.system, len(request.messages)) for request in other.model.requests} == {("Chat.", 1)}
    with pytest.raises(ValueError, match="Different recipes have the trigger 'pick'"):
        await run(agent, clashing, output="other")


@asyncio_only
async def test_a_model_that_the_budget_cannot_afford_starves_no_other_stage(run):
    dear = Model(replying(lambda *_: True), name="dear", price=Price(100, 100))
    tuned = await run(
        agent_of(Model(replying(learning), price=Price(1, 1))), models=[dear], budget=Budget(usd=0.02)
    )
    assert tuned.improved


async def crashing(agent, item):
    await agent.ask("pick 1", "pick", output=int)
    return item["missing"]


async def wordy(agent, item):
    return [await agent.fork().ask("pick 1", "pick", output=int) for _ in range(20)]


@asyncio_only
@pytest.mark.parametrize(
    ("flow", "message", "most"),
    [
        (crashing, "failed on each of the first 10 items, as with KeyError: 'missing'", 10),
        (doubling, r"None of \d+ runs has scored.*it gave '-1'", 150),
        (wordy, "too small to learn anything: it pays for about 25 runs", 40),
    ],
)
async def test_a_search_that_cannot_learn_stops_early_with_the_cause(run, flow, message, most):
    model = Model(replying(lambda *_: False))
    with pytest.raises(ValueError, match=message):
        await run(agent_of(model), flow)
    assert len(model.requests) <= most


@asyncio_only
@pytest.mark.parametrize("options", [{"prompt": "question"}, {"flow": None}, {"embedder": "local"}], ids=str)
async def test_it_takes_a_prompt_or_a_flow(run, options):
    with pytest.raises(ValueError, match=r"either prompt=|Leave out the embedder"):
        await run(agent_of(Model(str)), **options)
