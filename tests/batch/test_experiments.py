"""A batch under a journal, with budgets of its items' own, and after a change to its experiment."""

import json

import pytest

import espy
from espy import Agent, Budget, Message, ReplayError, StorageError, ToolCall, journal
from espy.batch import run_batch
from espy.flows import SelfConsistency
from espy.testing import ScriptedModel
from tests.helpers import scripted


async def solve(agent, item):
    return await agent.ask(item)


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def test_a_journal_round_a_batch_records_it_and_replays_it_offline(tmp_path):
    items = ["same", "same", "other"]
    with journal(tmp_path / "journal"):
        agent = Agent(None, ScriptedModel(["1", "2", "3"]))
        await run_batch(solve, items, tmp_path / "first", agent=agent, progress=False)
    silent = Agent(None, ScriptedModel([]))
    with journal(tmp_path / "journal", live=False):
        await run_batch(solve, items, tmp_path / "second", agent=silent, progress=False)
    assert rows(tmp_path / "second") == rows(tmp_path / "first")
    with journal(tmp_path / "journal", live=False), pytest.raises(ReplayError, match="no record"):
        await run_batch(solve, ["new"], tmp_path / "third", agent=silent, progress=False)
    assert silent.model.requests == []


async def test_an_items_own_budget_does_not_stop_a_job_with_the_same_limit(tmp_path):
    async def spend(agent, item):
        budget = Budget(requests=5)
        await Agent(None, agent.model, budget=budget).ask(item)
        if item == "greedy":
            budget.charge(budget.spent + budget.spent + budget.spent + budget.spent)
            await Agent(None, agent.model, budget=budget).ask(item)

    agent = Agent(None, ScriptedModel(lambda messages: "ok"))
    options = {"agent": agent, "budget": Budget(requests=5), "concurrency": 1, "progress": False}
    summary = await run_batch(spend, ["greedy", "modest"], tmp_path / "out", **options)
    assert (summary.failed, summary.succeeded) == (1, 1)


def lookup(word: str) -> str:
    return word


def model(**params):
    scripted = ScriptedModel(lambda messages: "ok")
    scripted.params = params
    return scripted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": model(temperature=1)}, "other params"),
        ({"messages": [Message("user", "Be brief.")]}, "other starting messages"),
        ({"tools": [lookup]}, "other tools"),
    ],
)
async def test_a_changed_experiment_is_not_given_the_old_rows(tmp_path, change, words):
    async def run(retry_failed=False, **options):
        agent = Agent(None, **{"model": model(), **options})
        await run_batch(
            solve, ["a"], tmp_path / "out", agent=agent, retry_failed=retry_failed, progress=False
        )

    await run()
    await run()
    with pytest.raises(StorageError, match=words):
        await run(**change)
    await run(retry_failed=True, **change)


async def test_a_flow_with_other_settings_is_another_experiment(tmp_path):
    options = {"agent": Agent(None, model()), "progress": False}
    for _ in range(2):
        await run_batch(SelfConsistency(3, solve), ["a"], tmp_path / "out", **options)
    with pytest.raises(StorageError, match="other settings"):
        await run_batch(SelfConsistency(5, solve), ["a"], tmp_path / "out", **options)


@pytest.mark.parametrize("who", ["ann", "Ann"])
async def test_a_retry_with_another_model_never_pays_again(tmp_path, monkeypatch, who):
    monkeypatch.setattr("espy._replay.drift.PATIENCE", 0.05)
    paid = []

    async def pay(who: str) -> str:
        paid.append(who)
        return "paid"

    async def run(name, script):
        agent = Agent(None, ScriptedModel(script, name=name), tools=[pay])
        await run_batch(solve, ["Pay ann"], tmp_path / "out", agent=agent, retry_failed=True, progress=False)
        return rows(tmp_path / "out")[0]

    await run("weak", [ToolCall("1", "pay", {"who": "ann"}), KeyError("lost")])
    row = await run("strong", [ToolCall("2", "pay", {"who": who}), "Done."])
    assert paid == ["ann"]
    if who == "ann":
        assert row["result"] == "Done."
        return
    assert "pay was not run" in row["error"]
    assert "delete its journal" in row["error"]
    (tmp_path / "out.espy/0.jsonl").unlink()
    await run("strong", [ToolCall("2", "pay", {"who": who}), "Done."])
    assert paid == ["ann", "Ann"]


async def test_each_retry_under_a_journal_asks_afresh(tmp_path):
    async def count(agent, item):
        return int(await agent.ask(item))

    agent = scripted("many", "lots", "7")
    for retry in (False, True, True):
        with espy.journal(tmp_path / "journal"):
            summary = await run_batch(count, ["How many?"], tmp_path / "out", agent=agent, retry_failed=retry)
    assert summary.succeeded == 1
