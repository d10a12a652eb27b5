"""Budgets that hold across processes."""

import calendar
import pickle
import time

import anyio
import pytest

from espy import Agent, BudgetError, Price, Token, ToolCall, Usage, journal
from espy.flows import fan_out
from espy.testing import ScriptedModel
from tests.conversations.databases import query
from tests.helpers import echoing, scripted


@pytest.mark.parametrize("limits", [{"requests": 7}, {"tokens": 400}, {"usd": 0.0004}])
async def test_stores_that_spend_at_once_stay_within_it(connect, limits):
    model = ScriptedModel(lambda messages: "word " * 20, price=Price(1, 1))
    agents = [Agent(None, model, budget=connect().budget("ann", **limits)) for _ in range(3)]

    async def spend(agent):
        with pytest.raises(BudgetError) as caught:
            for _ in range(100):
                await agent.fork().ask("Talk.", params={"max_tokens": 50})
        assert caught.value.budget is agent.budget

    async with anyio.create_task_group() as group:
        for agent in agents * 2:
            group.start_soon(spend, agent)

    used = sum((agent.usage for agent in agents), Usage())
    spent = connect().budget("ann").spent
    assert (spent.requests, spent.total_tokens) == (used.requests, used.total_tokens)
    [(name, limit)] = limits.items()
    amount = {"requests": used.requests, "tokens": used.total_tokens, "usd": used.cost}[name]
    assert 0.9 * limit <= amount <= limit * (1 + 1e-9)


async def test_concurrency_holds_across_stores(connect):
    flying = []
    peaks = []

    async def model(messages):
        flying.append(1)
        peaks.append(len(flying))
        await anyio.sleep(0.02)
        flying.pop()
        return "ok"

    async with anyio.create_task_group() as group:
        for _ in range(2):
            agent = Agent(None, ScriptedModel(model), budget=connect().budget("all", concurrency=2))
            group.start_soon(fan_out, agent, Agent.ask, ["a", "b", "c"])
    assert len(peaks) == 6
    assert max(peaks) <= 2


async def test_neither_a_listeners_call_nor_an_unread_stream_deadlocks_it(store):
    agent = echoing(budget=store.budget("all", concurrency=1))
    await agent.ask("a", listeners=[(Token, lambda event: agent.fork().ask("inner"))])
    stream = await agent.ask_stream("b c")
    await anext(stream)
    assert await agent.fork().ask("d") == "re d"
    assert agent.budget.spent.requests == 5


@pytest.mark.parametrize(
    ("per", "last", "next_first"),
    [
        ("hour", (2030, 1, 1, 0, 59, 59), (2030, 1, 1, 1, 0, 0)),
        ("day", (2030, 1, 1, 23, 59, 59), (2030, 1, 2, 0, 0, 0)),
        ("month", (2030, 1, 31, 23, 59, 59), (2030, 2, 1, 0, 0, 0)),
    ],
)
async def test_it_starts_again_each_period(store, monkeypatch, per, last, next_first):
    agent = echoing(budget=store.budget("ann", per, requests=1))
    monkeypatch.setattr(time, "time", lambda: calendar.timegm((2030, 1, 1, 0, 0, 0)))
    await agent.ask("a")
    monkeypatch.setattr(time, "time", lambda: calendar.timegm(last))
    with pytest.raises(BudgetError):
        await agent.ask("b")
    monkeypatch.setattr(time, "time", lambda: calendar.timegm(next_first))
    assert await agent.ask("c") == "re c"
    assert store.budget("bob", per).spent == store.budget("ann").spent == Usage()


async def test_a_call_whose_lease_ends_is_charged_its_whole_share_once(store, connect, address):
    other = connect().budget("ann")

    def model(messages):
        query(address, "UPDATE espy_leases SET expires = 0")
        assert other.spent.output_tokens == 100
        return "ok"

    agent = Agent(None, ScriptedModel(model), budget=store.budget("ann", tokens=1000))
    await agent.ask("a", params={"max_tokens": 100})
    assert (other.spent.requests, other.spent.output_tokens) == (1, 100)


async def test_a_sub_agent_with_the_same_budget_and_a_replay_are_not_charged_twice(store, tmp_path):
    for _ in range(2):
        helper = scripted("inner", name="helper", budget=store.budget("ann", requests=9))
        call = ToolCall("c", "helper", {"prompt": "Hi."})
        agent = scripted(call, "Done.", tools=[helper.as_tool()], budget=store.budget("ann", requests=9))
        with journal(tmp_path / "journal"):
            await agent.ask("Go.")
        assert agent.budget.spent.requests == 3


def test_charges_count_and_wrong_calls_fail(store):
    store.budget("ann").charge(Usage(requests=2, cost=0.5))
    assert store.budget("ann", usd=9).spent == Usage(requests=2, cost=0.5)
    with pytest.raises(ValueError, match="per is"):
        store.budget("ann", per="week")
    with pytest.raises(ValueError, match="at least 0"):
        store.budget("ann", usd=-1)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(store.budget("ann"))
