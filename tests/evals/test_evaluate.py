import itertools
import json

import pytest

import espy
from espy import Agent, Budget, BudgetError, ToolCall, stream_completion
from espy.evals import Recipe, Report, exact, number
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.evals.helpers import Model, adder, asyncio_only, careful, figures, plain, sums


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


@asyncio_only
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scorer": number("total")}, "Item 0 has no column 'total'. Its columns are 'question', 'answer'"),
        (
            {"items": [*sums(3), {"question": "1", "answer": " "}]},
            "Item 3 has nothing in the column 'answer'",
        ),
        ({"items": [{"question": "1", "answer": "n/a"}]}, "which is not one number"),
        ({"items": ["1 + 1"]}, "not an object"),
        ({"items": []}, "has no items"),
        ({"flows": {"r": Recipe(prompt="text")}}, "Item 0 has no column 'text'"),
        ({"flows": [plain]}, "maps a name to each action"),
        ({"flows": {"a": "plain"}}, "not an async function"),
        ({"scorer": exact}, "does not take an item and a result"),
        ({"scorer": "answer"}, "not a scorer"),
        ({"repeats": 0}, "at least 1"),
        ({"limit": 0}, "at least 1"),
        ({"by": "topic"}, "Item 0 has no column 'topic'"),
        ({"baseline": "nowhere"}, "holds no finished evaluation"),
        ({"scorer": {}}, "under their names"),
        ({"scorer": {"a": number("answer"), "b": exact("total")}}, "no column 'total'"),
        ({"flows": {"a (baseline)": plain}}, "Rename it"),
        ({"models": [adder(), adder()]}, "Two of the models"),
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
    saved = await run(items=tmp_path / "saved.csv")
    assert [row["where"] for row in saved.rows("plain")] == ["line 2", "line 4"]
    assert figures(saved) == figures(clean)
    assert len(model.requests) == 4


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


async def test_the_budget_covers_what_is_paid_until_an_evaluation_is_whole(run, model):
    await run({"careful": careful})
    for _ in range(2):
        with pytest.raises(BudgetError, match="larger budget"):
            await run(budget=Budget(requests=10))
    assert len(model.requests) == 30
    await run(budget=Budget(requests=20))
    assert len(model.requests) == 40
    assert (await run(budget=Budget(requests=0)))["plain"].usage.requests == 20


@asyncio_only
async def test_a_row_of_totals_is_refused_by_its_line(run, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n1 + 1,2\n2 + 2,4\nTotal,6\n")
    with pytest.raises(ValueError, match="line 4 is a row of totals"):
        await run(items=tmp_path / "sums.csv")


async def test_flows_take_turns_item_by_item(run, model):
    await run(items=sums(3), concurrency=1)
    assert [request.messages[0].text[0] for request in model.requests] == list("001122")


async def test_each_flow_runs_on_each_model(run):
    models = [adder(name="sums"), Model(lambda _: "7", name="sevens")]
    report = await run({"careful": careful}, models=models)
    assert {name: each.score for name, each in report.items()} == {"careful (sums)": 1, "careful (sevens)": 0}
    await run({"careful": careful}, models=models, rerun=["careful"])
    assert [len(model.requests) for model in models] == [40, 40]


async def test_a_limit_runs_the_first_items_and_the_whole_run_reuses_them(run, model):
    assert (await run(limit=5))["plain"].items == 5
    assert (await run(limit=99))["plain"].items == 20
    assert len(model.requests) == 40


@asyncio_only
async def test_a_report_has_slices_a_notebooks_table_and_outlasts_the_next_evaluation(run, tmp_path):
    items = [{**item, "kind": ["even", "<odd>"][n % 2]} for n, item in enumerate(sums())]
    items[0]["kind"] = "Even. "
    report = await run({"<plain>": plain, "careful": careful}, items)
    assert figures(Report.load(tmp_path / "runs")) == figures(report)
    await run({"other": plain}, sums(2))
    slices = report.by("kind")
    assert {kind: each["<plain>"].score for kind, each in slices.items()} == {"even": 1, "<odd>": 0}
    assert (
        slices["<odd>"].compare("careful", "<plain>").wins == len(list(slices["even"].rows("careful"))) == 10
    )
    assert "<td>&lt;plain&gt;</td><td>50.0%</td>" in report._repr_html_()
    with pytest.raises(KeyError, match="no column 'topic'"):
        report.by("topic")


async def test_always_is_the_share_of_items_that_were_right_every_time(run):
    seen = []

    async def unsteady(agent, item):
        seen.append(item)
        return -1 if item["answer"] < 10 and seen.count(item) == 2 else item["answer"]

    score = (await run({"unsteady": unsteady}, repeats=2))["unsteady"]
    assert (score.score, score.always) == (0.875, 0.75)
    assert (await run({"unsteady": unsteady}))["unsteady"].always is None


async def test_rows_give_a_conversation_as_fine_tuning_takes_it(run):
    def look(word: str) -> str:
        """Look it up."""
        return "seen"

    model = ScriptedModel([ToolCall("c1", "look", {"word": "é"}), "It is 0."])
    report = await run({"plain": plain}, sums(1), agent=Agent(lambda _: "Be brief.", model, tools=[look]))
    [row] = report.rows(messages=True)
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"word": "é"}'}}
    assert row["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "0 + 0"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "seen", "tool_call_id": "c1"},
        {"role": "assistant", "content": "It is 0."},
    ]
    assert [each["function"]["description"] for each in row["tools"]] == ["Look it up."]


async def test_a_rows_messages_are_what_the_model_saw_even_on_a_fork(run):
    async def aside(agent, item):
        return await agent.fork().do_action(Recipe(examples=[("1 + 1", "2")]), item["question"])

    [row] = (await run({"aside": aside}, sums(1))).rows(messages=True)
    assert [message["content"] for message in row["messages"]] == ["1 + 1", "2", "0 + 0", "It is 0."]


async def test_a_journal_round_an_evaluation_replays_it_offline(run, model, tmp_path):
    with espy.journal(tmp_path / "journal"):
        first = await run(items=sums(3))
    with espy.journal(tmp_path / "journal", live=False):
        second = await run(items=sums(3), output="elsewhere")
    assert (figures(second), len(model.requests)) == (figures(first), 6)
