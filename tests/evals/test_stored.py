"""Baselines, and the folders of every version."""

import shutil
from pathlib import Path

import pytest

from espy import StorageError
from espy.evals import Report, number
from tests.evals.helpers import asyncio_only, careful, plain, sums

SAMPLES = Path(__file__).parents[1] / "samples"


async def test_a_baseline_is_matched_by_value_and_scored_by_todays_scorers(run, model, tmp_path):
    await run({"mine": plain, "gone": plain}, sums(20), lambda item, result: 5, output="main")
    items = [{"topic": "new", **item, "answer": str(item["answer"])} for item in sums(30)[::-1]]
    report = await run({"mine": careful}, items, baseline=tmp_path / "main")
    old = report["mine (baseline)"]
    assert (old.score, old.items, old.unscored, old.usage.requests, len(model.requests)) == (
        0.5,
        20,
        0,
        20,
        50,
    )
    [pair] = report.comparisons
    assert (pair.against, pair.verdict, pair.wins, pair.items) == ("mine (baseline)", "better", 10, 20)
    assert "has 20 of the 30 items" in str(report)
    shutil.rmtree(tmp_path / "main")
    assert Report.load(tmp_path / "runs").comparisons == report.comparisons


@asyncio_only
async def test_the_headline_goes_by_the_items_that_both_have(run, tmp_path):
    async def first_twenty(agent, item):
        return item["answer"] if item["answer"] < 40 else -1

    await run({"f": plain}, output="main")
    await run({"f": first_twenty}, sums(60), baseline=tmp_path / "main")
    assert (
        "f won, by 50.0 points over f (baseline) (on the 20 items"
        in (tmp_path / "runs/report.html").read_text()
    )


@asyncio_only
async def test_a_page_of_the_users_own_is_not_replaced(run, tmp_path):
    (tmp_path / "report.html").write_text("Mine")
    with pytest.raises(StorageError, match="is not espy's"):
        await run(output=".")


@asyncio_only
async def test_a_folder_may_be_its_own_baseline_and_one_with_other_items_is_refused(run, model, tmp_path):
    await run({"mine": careful})
    for verdict in ("worse", "undecided"):
        report = await run({"mine": plain}, baseline=tmp_path / "runs")
        assert [pair.verdict for pair in report.comparisons] == [verdict]
    with pytest.raises(ValueError, match="has none of these items"):
        await run(items=sums(40)[30:], baseline=tmp_path / "runs")
    assert len(model.requests) == 40


def test_a_version_1_folder_opens_with_its_results_and_what_scores_it_can_give():
    by_number = Report.load(SAMPLES / "eval-v1-number")
    score = by_number["plain"]
    assert (by_number.repeats, score.score, score.unscored, score.items) == (2, 2 / 3, 2, 4)
    assert score.seconds > 0
    judged = Report.load(SAMPLES / "eval-v1-judge")
    assert [row["reason"] for row in judged.rows()] == ["Sound.", "Negative.", "Sound.", None]
    assert (judged["plain"].score, judged["plain"].judge_usage.requests) == (2 / 3, 3)
    unscored = Report.load(SAMPLES / "eval-v1")
    assert [row["result"] for row in unscored.rows("recipe")] == ["It is 0.", "It is -1.", "It is 4."]
    assert (unscored["recipe"].usage.requests, unscored["recipe"].unscored) == (6, 3)


@asyncio_only
@pytest.mark.parametrize("sample", ["eval-v1", "eval-v1-number", "eval-v2"])
async def test_every_version_serves_as_a_baseline(run, sample):
    report = await run({"plain": careful}, sums(3), baseline=SAMPLES / sample)
    assert (report["plain (baseline)"].score, report.comparisons[0].wins) == (2 / 3, 1)


@asyncio_only
async def test_evaluating_into_a_version_1_folder_deletes_nothing(run, tmp_path):
    folder = shutil.copytree(SAMPLES / "eval-v1-number", tmp_path / "runs")
    before = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for _ in range(2):
        await run({"plain": careful}, rerun=["plain"])
    assert before < {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert (Report.load(folder)["plain"].score, Report.load(folder / "results")["plain"].score) == (1, 2 / 3)


@asyncio_only
async def test_a_version_2_folder_opens_and_its_replies_are_reused(run, model, tmp_path):
    shutil.copytree(SAMPLES / "eval-v2", tmp_path / "runs")
    stored = Report.load(tmp_path / "runs")
    assert next(stored.rows(messages=True))["messages"][-1] == {"role": "assistant", "content": "It is 0."}
    report = await run({"plain": plain}, sums(3), number("answer"))
    assert (report["plain"].score, model.requests) == (stored["plain"].score, [])


@asyncio_only
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "from a newer espy"),
        ('"format": "espy-eval"', '"my": 1', "not an espy"),
    ],
)
async def test_a_newer_file_or_the_users_own_is_left_alone(run, tmp_path, old, new, message):
    path = shutil.copytree(SAMPLES / "eval-v2", tmp_path / "runs") / "results.jsonl"
    path.write_text(text := path.read_text().replace(old, new))
    with pytest.raises(StorageError, match=message):
        await run()
    with pytest.raises(StorageError, match=message):
        Report.load(path.parent)
    assert path.read_text() == text


def test_a_damaged_file_names_its_line(tmp_path):
    path = shutil.copytree(SAMPLES / "eval-v2", tmp_path / "runs") / "results.jsonl"
    path.write_text(path.read_text()[:-20])
    with pytest.raises(StorageError, match="damaged at line 4"):
        Report.load(path.parent)
