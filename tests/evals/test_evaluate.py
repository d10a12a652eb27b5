import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import attrs
import pytest

import espy
from espy import Agent, Budget, BudgetError, Message, Price, StorageError, stream_completion
from espy.evals import Recipe, ScorerError, evaluate, exact, judge, number
from espy.flows import SelfConsistency
from espy.rag import FewShot
from tests.evals.helpers import Model, adder, careful, plain, sums

BOTH = {"plain": plain, "careful": careful}
SAMPLE = Path(__file__).parents[1] / "samples/eval-v1"
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def model():
    return adder(price=Price(1, 2))


@pytest.fixture
def run(model, tmp_path):
    async def run(flows=BOTH, items=None, scorer=None, output="runs", **options):
        options = {"agent": Agent(None, model), "progress": False, **options}
        items = sums() if items is None else items
        return await evaluate(flows, items, scorer or number("answer"), tmp_path / output, **options)

    return run


async def echo(agent, item):
    return item["given"]


async def test_each_flow_gets_a_score_and_a_cost_and_each_pair_a_verdict(run):
    report = await run()
    score = report["plain"]
    assert (score.score, score.items, score.failed, score.usage.requests) == (0.5, 20, 0, 20)
    assert (score.low, score.high) == pytest.approx((0.2993, 0.7007), abs=1e-4)
    assert 0 < score.usage.cost < report["careful"].usage.cost
    assert 0 < score.seconds <= score.slow_seconds
    gain = report.compare("careful", "plain")
    assert (gain.verdict, gain.difference, gain.wins, gain.losses) == ("better", 0.5, 10, 0)
    assert 0 < gain.low < 0.5 < gain.high
    assert report.compare("plain", "careful").verdict == "worse"
    assert report.compare("plain", "plain").verdict == "undecided"
    assert "careful vs plain better +50.0" in " ".join(str(report).split())
    with pytest.raises(KeyError, match="The flows are 'plain', 'careful'"):
        report.compare("vote", "plain")


def right_below(limit):
    async def flow(agent, item):
        return item["answer"] if item["answer"] < 2 * limit else -1

    return flow


@asyncio_only
async def test_ten_wins_and_no_loss_in_a_hundred_is_better(run):
    report = await run({"a": right_below(50), "b": right_below(60)}, sums(100))
    assert report["a"].high > report["b"].low
    assert report.compare("b", "a").verdict == "better"


@asyncio_only
async def test_repeats_are_not_more_items_and_more_flows_need_more_evidence(run):
    thrice = await run({"a": right_below(10), "b": right_below(14)}, repeats=3, output="thrice")
    once = await run({"a": right_below(10), "b": right_below(14)}, output="once")
    assert thrice.compare("b", "a") == once.compare("b", "a")
    assert (thrice["a"].items, thrice["a"].low, once.compare("b", "a").verdict) == (
        20,
        once["a"].low,
        "undecided",
    )
    two = {"a": right_below(10), "b": right_below(16)}
    assert (await run(two)).compare("b", "a").verdict == "better"
    assert (await run({**two, "c": right_below(12)})).compare("b", "a").verdict == "undecided"


async def test_a_new_scorer_is_free_and_a_new_flow_or_repeat_pays_only_for_itself(run, model):
    await run({"plain": plain})
    rescored = await run({"plain": plain}, scorer=lambda item, result: len(result))
    assert (len(model.requests), rescored["plain"].score) == (20, 8.85)
    await run()
    assert len(model.requests) == 40
    await run(repeats=2)
    assert len(model.requests) == 80


async def test_a_failed_item_scores_nothing_and_can_be_retried(run, tmp_path):
    async def flaky(agent, item):
        if item["answer"] == 4 and not (tmp_path / "mended").exists():
            raise RuntimeError("down")
        return await careful(agent, item)

    report = await run({"flaky": flaky})
    assert (report["flaky"].score, report["flaky"].failed) == (0.95, 1)
    rows = list(report.rows())
    assert json.loads(json.dumps(rows)) == rows
    assert [(row["index"], row["error"], row["score"]) for row in rows[1:3]] == [
        (1, None, 1.0),
        (2, "RuntimeError: down", 0.0),
    ]
    assert (rows[1]["flow"], rows[1]["item"], rows[1]["result"]) == ("flaky", sums()[1], "It is 2.")
    (tmp_path / "mended").touch()
    report = await run({"flaky": flaky}, retry_failed=True)
    assert (report["flaky"].score, report["flaky"].usage.requests) == (1, 20)


async def test_a_streamed_answer_is_read_to_its_end(run):
    async def streamed(agent, item):
        return await agent.do_action(stream_completion, prompt=item["question"])

    assert (await run({"streamed": streamed}))["streamed"].score == 0.5


def defined(source, tmp_path, numbers=itertools.count()):  # noqa: B008
    """The `flow` of a file with this source."""
    path = tmp_path / f"flow{next(numbers)}.py"
    path.write_text(source)
    names = {"__name__": "flow"}
    exec(compile(source, path, "exec"), names)
    return names["flow"]


SOURCE = """
WORDS = {"how": "quickly"}
def wording(item, end="."):
    return item["question"] + " " + WORDS["how"] + end
def unused():
    return 1
async def flow(agent, item):
    return await agent.ask(wording(item))
"""


@asyncio_only
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("wording(item))", "wording(item) + '!')", "the source of flow"),
        ('" "', '"  "', "the source of wording"),
        ("quickly", "carefully", "WORDS"),
    ],
)
async def test_a_flow_whose_source_changed_is_refused_by_name(run, model, tmp_path, old, new, cause):
    await run({"plain": plain, "mine": defined(SOURCE, tmp_path)}, sums(2))
    flows = {"plain": plain, "mine": defined(SOURCE.replace(old, new), tmp_path)}
    with pytest.raises(StorageError, match=rf"change to 'mine' \({cause}\)\..*--rerun mine"):
        await run(flows, sums(2))
    assert len(model.requests) == 4
    await run(flows, sums(2), rerun=["mine"])
    await run(flows, sums(2))
    assert len(model.requests) == 6


@asyncio_only
async def test_comments_layout_and_other_functions_are_no_change(run, model, tmp_path):
    await run({"mine": defined(SOURCE, tmp_path)}, sums(2))
    edited = SOURCE.replace("return 1", "return 2").replace(
        "    return await", "    # Ask.\n\n    return  await"
    )
    await run({"mine": defined(edited, tmp_path)}, sums(2))
    assert len(model.requests) == 2


@asyncio_only
async def test_an_edit_during_the_run_is_a_change_too(run, tmp_path):
    edited = SOURCE.replace("wording(item))", "wording(item) + '!')")
    flow = defined(SOURCE, tmp_path)

    def editing(item, result):
        return Path(flow.__code__.co_filename).write_text(edited)

    await run({"mine": flow}, sums(1), editing)
    with pytest.raises(StorageError, match="the source of flow"):
        await run({"mine": defined(edited, tmp_path)}, sums(1))


async def worded(agent, item, how):
    return await agent.ask(f"{item['question']} {how}")


class Worded:
    def __init__(self, how):
        self.how = how

    async def __call__(self, agent, item):
        return await worded(agent, item, self.how)


def look() -> str:
    """Look."""
    return "seen"


@asyncio_only
@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"flows": {"f": SelfConsistency(n, plain)}},
        lambda n: {"flows": {"f": SelfConsistency(2, partial(worded, how=n))}},
        lambda n: {"flows": {"f": Worded(n)}},
        lambda n: {"flows": {"f": right_below(n)}},
        lambda n: {"flows": {"f": Recipe(prompt="question", params={"seed": n})}},
        lambda n: {"items": sums(n)},
        lambda n: {"agent": Agent(f"Rule {n}.", adder())},
        lambda n: {"agent": Agent(None, adder(name=f"m{n}"))},
        lambda n: {"agent": Agent(None, adder(), messages=[Message("user", f"{n}")])},
        lambda n: {"agent": Agent(None, adder(), tools=[look] * (n - 1))},
        lambda n: {"agent": Agent(None, adder(), listeners=[FewShot([("1 + 1", f"{n}")])])},
    ],
)
async def test_other_settings_items_or_agents_are_refused_and_equal_ones_are_not(run, make):
    def options(n):
        return {"flows": {"f": plain}, "items": sums(2), **make(n)}

    first = await run(**options(1))
    assert (await run(**options(1)))["f"] == first["f"]
    with pytest.raises(StorageError, match="change to 'f'"):
        await run(**options(2))


@asyncio_only
async def test_what_a_flow_itself_changes_is_state_and_no_setting(run):
    seen = []

    async def counting(agent, item):
        seen.append(item)
        return 0

    await run({"counting": counting})
    seen.append("later")
    await run({"counting": counting})
    assert len(seen) == 21


@pytest.mark.parametrize("wrong", [KeyError("x"), None, "yes", float("nan")])
async def test_a_scorer_that_fails_names_the_item_and_loses_no_result(run, model, wrong):
    async def scorer(item, result):
        if item["answer"] == 6 and isinstance(wrong, Exception):
            raise wrong
        return wrong if item["answer"] == 6 else True

    with pytest.raises(ScorerError, match=r"item 3 of plain, \{'question': '3 \+ 3'") as caught:
        await run(items=sums(5), scorer=scorer)
    assert caught.value.index == 3
    assert (await run(items=sums(5)))["careful"].score == 1
    assert len(model.requests) == 10


@asyncio_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scorer": number("total")}, "Item 0 has no column 'total'. Its columns are 'question', 'answer'"),
        (
            {"items": [*sums(3), {"question": "1", "answer": " "}]},
            "Item 3 has nothing in the column 'answer'",
        ),
        ({"items": [{"question": "1", "answer": "n/a"}]}, "which is no number"),
        ({"items": ["1 + 1"]}, "not an object"),
        ({"items": []}, "has no items"),
        ({"flows": {"r": Recipe(prompt="text")}}, "Item 0 has no column 'text'"),
        ({"flows": [plain]}, "maps a name to each action"),
        ({"flows": {"a": "plain"}}, "not an async function"),
        ({"scorer": exact}, "does not take an item and a result"),
        ({"scorer": "answer"}, "not a scorer"),
        ({"repeats": 0}, "at least 1"),
        ({"rerun": ["vote"]}, "no flow 'vote' to rerun"),
    ],
)
async def test_bad_input_is_refused_before_any_call(run, model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        await run(**options)
    assert model.requests == []


@asyncio_only
async def test_a_file_as_a_spreadsheet_saves_it_is_the_same_evaluation(run, model, tmp_path):
    (tmp_path / "clean.csv").write_text("question,answer\n1 + 1,2\n2 + 2,4\n")
    (tmp_path / "saved.csv").write_bytes(
        b'\xef\xbb\xbfquestion ;answer;\r\n"1 + 1";2;\r\n;;\r\n2 + 2;4;\r\n\r\n'
    )
    clean = await run(items=tmp_path / "clean.csv")
    assert dict(await run(items=tmp_path / "saved.csv")) == dict(clean)
    assert len(model.requests) == 4


async def test_one_budget_covers_every_flow_and_every_run(run, model):
    await run({"careful": careful})
    with pytest.raises(BudgetError):
        await run(budget=Budget(requests=30))
    assert len(model.requests) == 30
    await run(budget=Budget(requests=40))
    assert len(model.requests) == 40


def strict_judge():
    def grade(request):
        passed = "-1" not in json.loads(request.messages[0].text)["answer"]
        return json.dumps({"reason": "Sound." if passed else "Negative.", "passed": passed})

    return Model(grade, name="judge")


async def test_a_judges_cost_is_apart_and_no_grade_is_paid_for_twice(run, model):
    grader = strict_judge()
    scorer = judge("It is not negative.", model=grader)
    with pytest.raises(BudgetError):
        await run(scorer=scorer, budget=Budget(requests=45))
    with pytest.raises(BudgetError):
        await run(scorer=scorer, budget=Budget(requests=50))
    assert len(grader.requests) == 10
    report = await run(scorer=scorer)
    assert len(grader.requests) == 30  # Ten answers are the same from both flows.
    assert (report["plain"].score, report["plain"].usage.requests) == (0.5, 20)
    assert report["plain"].judge_usage.requests == 20
    assert [row["reason"] for row in report.rows("plain")][:2] == ["Sound.", "Negative."]
    await run(scorer=judge("Another rubric.", model=grader))
    assert (len(grader.requests), len(model.requests)) == (60, 40)


async def test_with_a_cache_repeats_differ_and_a_larger_vote_pays_the_difference(run, tmp_path):
    counter = itertools.count()
    agent = Agent(None, Model(lambda _: str(next(counter))))
    options = {"items": sums(3), "agent": agent, "repeats": 2}
    with espy.cache(tmp_path / "cache.db"):
        first = await run({"vote": SelfConsistency(2, plain)}, **options, output="a")
    assert len({row["result"] for row in first.rows()}) == 6
    with espy.cache(tmp_path / "cache.db"):
        second = await run({"more": SelfConsistency(3, plain)}, **options, output="b")
    assert (len(agent.model.requests), second["more"].usage.requests) == (18, 18)


@asyncio_only
async def test_names_that_no_file_could_have_stay_apart_and_inside_the_folder(run, tmp_path):
    report = await run({"../A": plain, "../a": careful}, sums(2))
    assert [each.score for each in report.values()] == [0.5, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@asyncio_only
async def test_a_version_1_folder_opens_and_a_newer_one_is_left_alone(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "runs")
    agent = Agent(None, adder())
    grader = strict_judge()
    flows = {"plain": plain, "recipe": Recipe(prompt="question", votes=2)}
    run = partial(evaluate, flows, sums(3), judge("It is not negative.", grader), folder, agent=agent)
    report = await run(progress=False)
    assert [attrs.astuple(each)[1] for each in report.values()] == [2 / 3, 2 / 3]
    assert report["plain"].seconds > 0
    assert agent.model.requests == grader.requests == []
    [state] = folder.glob("results/plain-*/flow.json")
    state.write_text(state.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(StorageError, match="from a newer espy"):
        await run()
