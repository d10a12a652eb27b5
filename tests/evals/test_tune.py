import json
import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import anyio
import pytest

import espy
from espy import Agent, Budget, Price, StorageError
from espy.evals import Recipe, Report, exact, judge, number, tune
from espy.evals.tuning import instructions
from tests.evals.helpers import LABEL_OF, Model, copying, guessing, label_of, labelled, sums, unlike
from tests.helpers import scripted

SAMPLE = Path(__file__).parents[1] / "samples/tune-v1.jsonl"
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def run(tmp_path):
    async def run(model, items=None, scorer=None, output="tuned", system=None, **options):
        options = {"prompt": "text", "budget": Budget(requests=200), "progress": False, **options}
        items = labelled(90) if items is None else items
        return await tune(
            Agent(system, model), items, scorer or exact("label"), output=tmp_path / output, **options
        )

    return run


@pytest.fixture
def no_gepa(monkeypatch):
    monkeypatch.setattr(instructions, "is_available", lambda: False)


def shown_examples(request):
    """Right if it is shown any example."""
    return label_of(request.messages[-1].text) if len(request.messages) > 1 else copying(request)


def held_out(tuned):
    return {row["item"]["text"] for row in tuned.report.rows()}


async def test_it_finds_what_helps_and_proves_it_on_items_that_it_never_saw(run, tmp_path, no_gepa):
    model = Model(copying)
    items = labelled(90)
    twins = [{**item, "text": f" {item['text'].upper()}."} for item in items]
    tuned = await run(model, [*items, *twins])
    assert tuned.best.nearest and tuned.best.model is None
    assert tuned.improved and "The recipe beats the baseline" in str(tuned)
    assert tuned.report["best"].score > 0.9 and tuned.report["baseline"].score == 0
    assert tuned.usage.requests == len(model.requests) <= 200
    assert Recipe.load(tmp_path / "tuned/recipe.json") == tuned.best
    assert "beats the baseline" in (tmp_path / "tuned/report.html").read_text()
    assert await Agent(None, Model(copying)).do_action(tuned.best, "plum jam") == "fruit"

    search = model.requests[: -sum(each.usage.requests for each in tuned.report.values())]
    seen = {message.text for request in search for message in request.messages} | dict(
        tuned.best.examples
    ).keys()
    assert len(held_out(tuned)) >= 20
    assert not held_out(tuned) & {text.lower().strip(" .") for text in seen}
    assert all(r.messages[-1].text not in [m.text for m in r.messages[:-1]] for r in model.requests)

    assert min(each.items for each in tuned.trials.values()) < tuned.trials[tuned.best].items
    front = [tuned.trials[recipe] for recipe in tuned.frontier]
    costs = [each.usage.total_tokens / each.items for each in front]
    assert tuned.best in tuned.frontier and len(front) > 1 and costs == sorted(costs)


@asyncio_only
async def test_it_says_so_when_the_nearest_examples_need_no_chat_model(run):
    model = Model(copying)
    tuned = await run(model, labelled(240))
    assert tuned.best.shortcut == "always" and "needs no chat model" in tuned.conclusion
    assert (tuned.report["best"].score, tuned.report["best"].usage.requests) == (1, 0)
    assert all(len(request.messages) == 1 for request in model.requests)


@asyncio_only
async def test_it_says_so_when_nothing_beats_the_baseline(run):
    tuned = await run(Model(guessing), unlike(90), budget=Budget(requests=120))
    assert not tuned.improved
    assert tuned.report.compare("best", "baseline").verdict == "undecided"
    assert "Nothing beat the baseline" in str(tuned)


@asyncio_only
async def test_it_stops_when_too_few_items_are_wrong_for_a_rival_to_win(run):
    def slipping(request):
        *examples, asked = [message.text for message in request.messages]
        return label_of(asked) if examples and asked != "raven83" else "tool"

    tuned = await run(Model(slipping), unlike(90), budget=Budget(requests=400))
    assert 0.9 <= tuned.trials[tuned.best].score < 1
    assert {recipe.nearest for recipe in tuned.trials if not recipe.shortcut} == {None, 4}


@asyncio_only
async def test_it_stops_when_the_plain_agent_is_already_perfect(run):
    model = Model(lambda request: label_of(request.messages[-1].text))
    tuned = await run(model, unlike(90))
    assert tuned.best == Recipe(prompt="text")
    assert len(model.requests) == 60 and tuned.report["best"].score == 1


@asyncio_only
@pytest.mark.parametrize(
    "limit", [{"requests": 40}, {"requests": 77}, {"usd": 0.004}, {"tokens": 1500}], ids=str
)
async def test_the_budget_is_hard_and_leaves_enough_for_the_final_comparison(run, limit):
    model = Model(shown_examples, price=Price(1, 4))
    budget = Budget(**limit)
    tuned = await run(model, unlike(90), budget=budget)
    spent = budget.spent
    amounts = {"requests": spent.requests, "usd": spent.cost, "tokens": spent.total_tokens}
    assert all(amounts[name] <= most for name, most in limit.items())
    assert spent.requests == tuned.usage.requests == len(model.requests)
    assert tuned.report["best"].items >= 10 and tuned.improved


async def test_a_stopped_search_resumes_to_the_same_end_and_pays_for_nothing_twice(run):
    options = {"budget": Budget(requests=100), "concurrency": 1}
    run = partial(run, items=unlike(90))
    whole = await run(Model(shown_examples), output="whole", **options)

    def stopping(request):
        if len(model.requests) in (23, whole.usage.requests - 5):
            scope.cancel()
        return shown_examples(request)

    model = Model(stopping)
    for _ in range(2):
        with anyio.CancelScope() as scope:
            await run(model, budget=Budget(requests=100), concurrency=1)
        assert scope.cancelled_caught
    for _ in range(2):
        resumed = await run(model, budget=Budget(requests=100), concurrency=1)
        assert resumed.best == whole.best and resumed.usage.requests == len(model.requests) <= 100
        assert len(model.requests) == len(set(map(repr, model.requests))) + 2  # Two calls were cut off.


@asyncio_only
async def test_a_larger_budget_counts_what_was_spent_and_a_cache_changes_no_choice(run, tmp_path):
    model = Model(guessing)
    run = partial(run, items=unlike(90))
    with espy.cache(tmp_path / "cache.db"):
        first = await run(model, budget=Budget(requests=60))
    with espy.cache(tmp_path / "cache.db"):
        again = await run(model, budget=Budget(requests=60), output="again")
    assert (again.trials, again.usage.requests) == (first.trials, 0)
    await run(model, budget=Budget(requests=110))
    assert 60 < len(model.requests) <= 110


@asyncio_only
async def test_it_tries_other_models_and_takes_the_cheaper_of_two_that_tie(run):
    def knowing(request):
        return label_of(request.messages[-1].text)

    dear = Model(knowing, name="dear", price=Price(10, 10))
    cheap = Model(knowing, name="cheap", price=Price(2, 2))
    tuned = await run(
        Model(guessing, price=Price(1, 1)), unlike(90), models=[dear, cheap], budget=Budget(requests=300)
    )
    assert tuned.best.model == "cheap"
    assert await Agent(None, Model(guessing)).do_action(tuned.best, "heron") == "bird"


@asyncio_only
async def test_the_embedders_requests_are_few_and_are_in_the_budget(run, server):
    embedder = espy.EmbeddingModel("openai-chat:vectors", base_url=server.url, api_key="sk-secret")
    model = Model(shown_examples)
    for _ in range(2):
        tuned = await run(model, unlike(90), embedder=embedder, budget=Budget(requests=70))
        assert (tuned.best.embedder, len(server.requests)) == ("openai-chat:vectors", 2)
        assert tuned.usage.requests == len(model.requests) + 2 <= 70
    assert "sk-secret" not in json.dumps(tuned.best.to_dict())


@asyncio_only
async def test_it_learns_from_the_models_own_right_answers(run, no_gepa):
    def reply(request):
        first = int(request.messages[-1].text.split()[0])
        shown = any("Doubling" in message.text for message in request.messages)
        return f"Doubling gives {2 * first}." if shown or first % 2 else "0.5"

    tuned = await run(
        Model(reply), sums(60), number("answer"), prompt="question", budget=Budget(requests=400)
    )
    assert tuned.best.examples and all(answer.startswith("Doubling") for _, answer in tuned.best.examples)
    assert (tuned.best.labels, tuned.report["best"].score) == ((), 1)


@asyncio_only
async def test_it_votes_where_a_vote_helps(run, no_gepa):
    asked = Counter()

    def reply(request):
        """Mostly wrong the first time that it gets a request, and right in new words each time after."""
        asked[repr(request)] += 1
        total = 2 * int(request.messages[-1].text.split()[0])
        return (
            f"Try {asked[repr(request)]} gives {total if asked[repr(request)] > 1 or total % 10 == 0 else -1}"
        )

    options = {"prompt": "question", "budget": Budget(requests=290)}
    tuned = await run(Model(reply), sums(21), number("answer"), **options)
    assert tuned.best.votes > 1 and tuned.best.vote_by == "number"


async def test_gepa_writes_instructions_from_the_mistakes(run):
    pytest.importorskip("gepa", reason="needs the `tune` extra")

    def reply(request):
        prompt = request.messages[-1].text
        if "The right answer:" in prompt:
            return "```\nUse the secret table.\n```"
        return label_of(prompt) if "secret" in (request.system or "") else "tool"

    tuned = await run(Model(reply), unlike(36), system="Sort.", budget=Budget(requests=400))
    assert tuned.best.instructions == "Use the secret table."
    assert tuned.report["best"].score == 1


@asyncio_only
async def test_a_judge_needs_no_target_and_shares_the_budget(run):
    def grade(request):
        return json.dumps(
            {"reason": "-", "passed": json.loads(request.messages[0].text)["answer"] == "Short."}
        )

    grader = Model(grade)
    model = Model(lambda request: "Short." if "only the answer" in (request.system or "") else "Long.")
    budget = Budget(requests=120)
    tuned = await run(model, [{"text": f"q{n}"} for n in range(40)], judge("Short.", grader), budget=budget)
    assert tuned.improved
    assert budget.spent.requests == len(model.requests) + len(grader.requests) <= 120


@asyncio_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "question"}, "Item 0 has no column 'question'"),
        ({"target": "kind"}, "Item 0 has no column 'kind'"),
        ({"prompt": "label"}, "both the column 'label'"),
        ({"items": [*labelled(30), {"text": "x", "label": ""}]}, "Item 30 has nothing in the column 'label'"),
        ({"items": labelled(12) * 10}, "too few items to split: 12 have"),
        ({"budget": Budget(requests=20)}, "too small to learn anything"),
        ({"budget": Budget(usd=1e-5)}, "too small to learn anything"),
        ({"budget": Budget(tokens=100)}, "too small to learn anything"),
        ({"budget": Budget(concurrency=2)}, "needs a limit"),
        ({"budget": None}, "needs a limit"),
        ({"budget": Budget(usd=1), "models": [Model(copying, name="odd")]}, "needs the price of odd"),
    ],
)
async def test_bad_input_is_refused_before_any_call(run, options, message):
    model = Model(copying, price=Price(1, 4))
    with pytest.raises(ValueError, match=message):
        await run(model, **options)
    assert model.requests == []


@asyncio_only
async def test_a_version_1_folder_keeps_its_account_and_is_only_for_its_own_search(run, tmp_path):
    (tmp_path / "tuned").mkdir()
    shutil.copy(SAMPLE, tmp_path / "tuned/tune.jsonl")
    model = Model(copying)
    with pytest.raises(StorageError, match="before a change to the seed"):
        await run(model, seed=1)
    tuned = await run(model, budget=Budget(requests=100))
    assert tuned.usage.requests > len(model.requests)
    assert tuned.usage.requests <= 100


@asyncio_only
async def test_an_outage_stops_a_search_and_counts_against_no_recipe(run):
    down = [espy.RateLimitError("slow down")]
    model = Model(lambda request: down[0] if down and len(request.messages) > 1 else shown_examples(request))
    run = partial(run, items=unlike(90))
    with pytest.raises(espy.ProviderError, match="the same command carries on"):
        await run(model)
    with pytest.raises(StorageError, match="before a change to the agent's system"):
        await run(model, system="Sort.")
    down.clear()
    assert (await run(model)).improved


@asyncio_only
async def test_tune_scores_json_as_evaluate_does_and_its_folder_loads(tmp_path):
    items = [{"text": f"P{n}", "person": {"name": f"P{n}", "age": n}} for n in range(30)]
    answers = {item["text"]: json.dumps(item["person"]) for item in items}
    agent = Agent(None, Model(lambda request: answers.get(request.messages[-1].text, "")))
    scorers = {"right": exact("person"), "turns": lambda item, result, run: len(run.messages)}
    await tune(
        agent, items, scorers, prompt="text", output=tmp_path, budget=Budget(requests=200), progress=False
    )
    report = Report.load(tmp_path)
    assert (report["baseline"].score, report.metric("turns")["baseline"].score) == (1, 2)


@asyncio_only
async def test_a_budget_that_others_have_used_up_is_refused(run):
    budget = Budget(requests=100)
    budget.charge(espy.Usage(requests=90))
    model = Model(copying)
    with pytest.raises(ValueError, match="too small to learn anything"):
        await run(model, budget=budget)
    assert model.requests == []


@asyncio_only
async def test_labels_that_differ_only_in_case_are_one_label(run):
    items = [
        {**item, "label": item["label"].upper() + " " if n % 5 == 0 else item["label"]}
        for n, item in enumerate(unlike())
    ]
    tuned = await run(Model(copying), items, budget=Budget(requests=60))
    assert {recipe.labels for recipe in tuned.trials} == {(), tuple(sorted(set(LABEL_OF.values())))}


async def test_it_refuses_a_tool_with_side_effects_before_any_call(tmp_path):
    def mail(to: str) -> str:
        """Send a mail."""
        return "sent"

    agent = scripted(tools=[mail])
    with pytest.raises(ValueError, match="mail may have side effects"):
        await tune(
            agent, labelled(90), exact("label"), prompt="text", output=tmp_path, budget=Budget(requests=9)
        )
    assert not agent.model.requests
