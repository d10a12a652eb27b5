"""A resumed run starts from exactly what was charged."""

from contextlib import closing, suppress

import pytest

from espy import Agent, AuthError, Budget, BudgetError, cache
from espy.batch import run_batch
from espy.conversations import Conversations
from tests.batch.jobs import results
from tests.batch.test_runner import once
from tests.loopback import Reply


async def run_until_it_runs_out(items, out, agent, budget):
    with suppress(BudgetError):
        await run_batch(once, items, out, agent=agent, budget=budget, concurrency=1)
    return budget.spent


async def test_a_budget_does_not_refill_where_replies_have_no_usage(server, out):
    server.respond = lambda request: Reply("ok", usage=None)
    agent = Agent(None, server.model(max_tokens=100))
    first = await run_until_it_runs_out(range(50), out, agent, Budget(tokens=1000))
    sent = len(server.requests)
    second = await run_until_it_runs_out(range(50), out, agent, Budget(tokens=1000))
    assert 0 < sent == len(server.requests) < 50
    assert second == first


async def test_cache_hits_are_not_charged_when_a_job_is_resumed(agent, out, tmp_path):
    with cache(tmp_path / "cache.db"):
        await run_batch(once, range(3), tmp_path / "warm.jsonl", agent=agent)
    for _ in range(2):
        with cache(tmp_path / "cache.db"):
            assert (await run_until_it_runs_out(range(5), out, agent, Budget(requests=9))).requests == 2


async def test_a_stored_budget_is_not_charged_a_second_time(agent, out, tmp_path):
    for _ in range(2):
        with closing(Conversations(tmp_path / "chat.db")) as store:
            budget = store.budget("team", requests=9)
            assert (await run_until_it_runs_out(range(4), out, agent, budget)).requests == 4


async def test_a_resumed_items_own_budget_and_usage_start_from_what_it_had_spent(agent, out):
    async def until_it_runs_out(fork, item):
        helper = Agent(None, fork.model, budget=Budget(requests=4))
        with suppress(BudgetError):
            while True:
                await helper.ask("More.")
                if helper.usage.requests == 2 and not crashes:
                    crashes.append(1)
                    raise AuthError("This stops the job.")
        return [helper.usage.requests, fork.usage.requests]

    crashes = []
    with pytest.raises(AuthError):
        await run_batch(until_it_runs_out, [1], out, agent=agent)
    budget = Budget(requests=99)
    summary = await run_batch(until_it_runs_out, [1], out, agent=agent, budget=budget)
    assert results(out) == [[4, 4]]
    assert len(agent.model.requests) == summary.usage.requests == budget.spent.requests == 4
