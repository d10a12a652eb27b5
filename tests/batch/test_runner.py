import asyncio
import dataclasses
import datetime
import itertools
import random
import sys

import anyio
import attrs
import pydantic
import pytest

from espy import (
    ActionCancelledError,
    Agent,
    AuthError,
    Budget,
    BudgetError,
    MissingExtraError,
    ProviderError,
    ToolCall,
    ToolStart,
    Usage,
    partial_completion,
    stream_completion,
)
from espy.batch import run_batch
from espy.testing import ScriptedModel
from tests.batch.jobs import results, rows


async def once(agent, item):
    return await agent.ask(str(item))


async def thrice(agent, item):
    return [await agent.ask(f"{step} {item}") for step in "abc"]


async def echo(agent, item):
    return item


async def test_each_item_has_one_row_in_the_order_of_the_input(agent, out):
    async def slowest_first(fork, item):
        await anyio.sleep((5 - item) / 200)
        return [await fork.ask(f"q{item}"), len(fork.messages)]

    summary = await run_batch(slowest_first, range(5), out, agent=agent)

    assert [list(row) for row in rows(out)] == [["index", "result", "usage"]] * 5
    assert [(row["index"], row["result"]) for row in rows(out)] == [(n, [f"Q{n}", 2]) for n in range(5)]
    assert (summary.succeeded, summary.failed, summary.usage.requests) == (5, 0, 5)
    assert sum(row["usage"]["cost"] for row in rows(out)) == pytest.approx(agent.usage.cost)
    assert not agent.messages


async def test_concurrency_is_reached_and_not_passed(agent, out):
    running, seen = set(), []

    async def count(fork, item):
        running.add(item)
        await anyio.sleep(0.01)
        seen.append(len(running))
        running.remove(item)

    await run_batch(count, range(12), out, agent=agent, concurrency=3)
    assert max(seen) == 3


async def test_any_json_value_is_an_item(agent, out):
    items = [None, 0, False, "", [], {}, [1, 2], "é\u2028\ud800", {"b": 1, "a": 2}]
    await run_batch(echo, items, out, agent=agent)
    assert results(out) == items


async def test_no_items_make_an_empty_output(agent, out, capsys):
    assert (await run_batch(echo, [], out, agent=agent)).succeeded == 0
    assert out.read_text() == ""
    assert "the input has no items" in capsys.readouterr().err


async def test_a_failed_item_does_not_stop_the_rest(agent, out, capsys):
    async def divide(fork, item):
        await fork.ask("q")
        return 6 // item

    summary = await run_batch(divide, [1, 0, 2], out, agent=agent)

    assert (summary.succeeded, summary.failed) == (2, 1)
    assert list(failed := rows(out)[1]) == ["index", "error", "usage"]
    assert failed["error"].startswith("ZeroDivisionError: ")
    assert failed["usage"]["requests"] == 1
    said = capsys.readouterr().err
    assert "item 1 failed: ZeroDivisionError" in said
    assert "3/3 items" in said and "/s, $0.0" in said and "1 failed" in said


async def test_a_slow_item_fails_at_its_timeout(agent, out):
    async def nap(fork, seconds):
        await anyio.sleep(seconds)

    await run_batch(nap, [60], out, agent=agent, timeout=0.02)
    assert rows(out)[0]["error"].startswith("ActionTimeoutError")


@pytest.mark.parametrize(
    ("status", "fields", "kind"),
    [(401, {}, AuthError), (429, {"code": "insufficient_quota"}, ProviderError)],
)
async def test_a_fault_of_the_whole_job_stops_it_and_fails_no_item(server, out, status, fields, kind):
    for _ in range(2):
        server.error(status, **fields)
    server.respond = lambda request: "fine"
    agent = Agent(None, server.model())

    for _ in range(2):
        with pytest.raises(kind):
            await run_batch(once, range(50), out, agent=agent, concurrency=1)
    assert (len(server.requests), rows(out)) == (2, [])

    assert (await run_batch(once, range(3), out, agent=agent)).succeeded == 3


async def test_a_missing_extra_stops_the_job_until_it_is_installed(out):
    agent = Agent(None, ScriptedModel([MissingExtraError("It needs the 'local' extra."), "a", "b"]))
    with pytest.raises(MissingExtraError):
        await run_batch(once, range(2), out, agent=agent, concurrency=1)
    assert rows(out) == []

    await run_batch(once, range(2), out, agent=agent, concurrency=1)
    assert results(out) == ["a", "b"]


async def test_a_wrong_key_stops_the_items_in_flight(out):
    async def reply(said):
        await anyio.sleep(0 if said[-1].text == "3" else 600)
        return AuthError("wrong key", status=401)

    with pytest.raises(AuthError):
        await run_batch(
            once, range(100), out, agent=Agent(None, model := ScriptedModel(reply)), concurrency=4
        )
    assert len(model.requests) == 4


async def test_an_unreachable_model_stops_the_job(server, out):
    agent = Agent(None, server.model(max_retries=0))
    server.close()
    with pytest.raises(ProviderError, match="that the server is running"):
        await run_batch(once, range(50), out, agent=agent)
    assert rows(out) == []


async def test_one_forbidden_prompt_fails_only_its_item(out):
    model = ScriptedModel(["a", AuthError("flagged", status=403), "c"])
    await run_batch(once, range(3), out, agent=Agent(None, model), concurrency=1)
    assert results(out) == ["a", None, "c"]


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_a_forbidden_first_prompt_fails_only_its_item(out, concurrency):
    model = ScriptedModel(lambda said: AuthError("flagged", status=403) if said[-1].text < "2" else "ok")
    await run_batch(once, range(4), out, agent=Agent(None, model), concurrency=concurrency)
    assert results(out) == [None, None, "ok", "ok"]


@pytest.mark.parametrize(("items", "sent"), [(3, 3), (50, 8)])
async def test_a_model_that_does_not_exist_stops_the_job_and_fails_no_item(out, agent, items, sent):
    wrong = ScriptedModel(lambda said: ProviderError("no such model", status=404))
    with pytest.raises(ProviderError, match="no such model"):
        await run_batch(once, range(items), out, agent=Agent(None, wrong), concurrency=1)
    assert (len(wrong.requests), rows(out)) == (sent, [])
    assert (await run_batch(once, range(items), out, agent=agent)).succeeded == items


async def test_an_item_that_exits_fails_alone(agent, out):
    async def solve(agent, item):
        return item or sys.exit(0)

    await run_batch(solve, [1, 0, 2], out, agent=agent, concurrency=1)
    assert [row.get("error") for row in rows(out)] == [None, "SystemExit: 0", None]


def test_an_item_that_awaits_a_cancelled_task_fails_alone(agent, out):
    async def solve(agent, item):
        task = asyncio.create_task(asyncio.sleep(0, item))
        if not item:
            task.cancel()
        return await task

    asyncio.run(run_batch(solve, [1, 0, 2], out, agent=agent, concurrency=1))
    assert results(out) == [1, None, 2]


def test_a_job_with_rows_missing_never_passes_for_finished(agent, out):
    async def solve(agent, item):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    with pytest.raises(ActionCancelledError, match="3 items have no row"):
        asyncio.run(run_batch(solve, range(3), out, agent=agent))


async def test_a_reply_cut_at_a_budgets_default_limit_fails_its_item(out):
    agent = Agent(None, ScriptedModel(["word " * 9000]), budget=Budget(tokens=10**6))
    assert (await run_batch(once, [0], out, agent=agent)).failed == 1
    assert "4,096" in out.read_text()


async def test_one_budget_holds_over_all_runs_and_no_call_is_paid_twice(agent, out):
    for limit in (7, 7, 8, 20):
        with pytest.raises(BudgetError, match=r"of 10 items have no row yet.*larger budget"):
            await run_batch(thrice, range(10), out, agent=agent, budget=Budget(requests=limit), concurrency=4)
        assert len(agent.model.requests) == limit
        assert all("result" in row for row in rows(out))

    summary = await run_batch(thrice, range(10), out, agent=agent, budget=Budget(requests=30))

    assert len(agent.model.requests) == summary.usage.requests == 30
    assert [row["usage"]["requests"] for row in rows(out)] == [3] * 10


async def test_resuming_with_the_same_budget_object_counts_nothing_twice(agent, out):
    budget = Budget(requests=5)
    for _ in range(2):
        await run_batch(once, range(5), out, agent=agent, budget=budget)
    assert budget.spent.requests == 5


@pytest.mark.parametrize(("own", "job"), [(3, None), (3, 9), (9, 3)])
async def test_the_agents_own_budget_holds_too(agent, out, own, job):
    for _ in range(2):
        agent.budget = Budget(requests=own)
        with pytest.raises(BudgetError):
            await run_batch(once, range(20), out, agent=agent, budget=job and Budget(requests=job))
    assert len(agent.model.requests) == 3


async def test_an_items_own_budget_fails_only_that_item(agent, out):
    async def capped(fork, limit):
        return await Agent(None, fork.model, budget=Budget(requests=limit)).ask("q")

    await run_batch(capped, [0, 1], out, agent=agent, budget=Budget(requests=100))
    assert rows(out)[0]["error"].startswith("BudgetError")
    assert results(out)[1] == "Q"


async def test_the_end_of_the_budget_leaves_no_worse_row(agent, out):
    async def makes_do(fork, item):
        try:
            return await thrice(fork, item)
        except BudgetError:
            return "a guess"

    with pytest.raises(BudgetError):
        await run_batch(makes_do, [1], out, agent=agent, budget=Budget(requests=2))
    await run_batch(makes_do, [1], out, agent=agent)
    assert results(out) == [["A 1", "B 1", "C 1"]]


async def test_a_reply_that_the_budget_cut_short_is_not_kept(out):
    agent = Agent(None, ScriptedModel(lambda said: "word " * 100))
    with pytest.raises(BudgetError):
        await run_batch(once, range(3), out, agent=agent, budget=Budget(tokens=200))
    summary = await run_batch(once, range(3), out, agent=agent, budget=Budget(tokens=10_000))
    assert results(out) == ["word " * 100] * 3
    assert summary.usage.total_tokens == agent.usage.total_tokens


async def test_dollars_need_a_price(out):
    with pytest.raises(ValueError, match="needs the price of scripted"):
        await run_batch(once, [1], out, agent=Agent(None, ScriptedModel([])), budget=Budget(usd=1))
    assert rows(out) == []


async def test_a_retry_asks_again_and_leaves_one_row(out):
    async def number(fork, item):
        return int(await fork.ask(item))

    agent = Agent(None, ScriptedModel(["1", "two", "3", "2"]))
    await run_batch(number, list("abc"), out, agent=agent, concurrency=1)
    assert (await run_batch(number, list("abc"), out, agent=agent)).failed == 1

    summary = await run_batch(number, list("abc"), out, agent=agent, retry_failed=True)

    assert results(out) == [1, 2, 3]
    assert (summary.failed, summary.usage.requests) == (0, 4)


async def test_a_retry_does_not_repeat_a_side_effect(out):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "paid"

    agent = Agent(
        None, ScriptedModel([ToolCall("c1", "pay", {}), ProviderError("down"), "done"]), tools=[pay]
    )
    assert (await run_batch(once, ["q"], out, agent=agent)).failed == 1
    summary = await run_batch(once, ["q"], out, agent=agent, retry_failed=True)
    assert (results(out), paid, summary.usage.requests) == (["done"], [1], 3)


@pytest.mark.parametrize("bad", [object(), {1, 2}, float("nan"), b"x", {(1, 2): 3}], ids=type)
async def test_a_result_that_is_not_json_says_what_to_do_and_loses_no_reply(agent, out, bad):
    async def solve(fork, item):
        return [await fork.ask(item), bad]

    await run_batch(solve, ["q"], out, agent=agent)
    assert "is not JSON" in rows(out)[0]["error"] and "Return text" in rows(out)[0]["error"]

    bad = "mended"
    await run_batch(solve, ["q"], out, agent=agent, retry_failed=True)
    assert (results(out), len(agent.model.requests)) == ([["Q", "mended"]], 1)


async def test_typed_values_become_json(agent, out):
    class Day(pydantic.BaseModel):
        day: datetime.date

    @dataclasses.dataclass
    class Inner:
        day: Day

    @attrs.frozen
    class Outer:
        inner: tuple[Inner, ...]
        key: str = attrs.field(repr=False)

    async def typed(fork, item):
        return Outer((Inner(Day(day=item)),), "secret")

    await run_batch(typed, ["2030-01-02"], out, agent=agent)
    assert results(out) == [{"inner": [{"day": {"day": "2030-01-02"}}]}]


async def test_a_stream_is_read_to_its_end(out):
    class Pair(pydantic.BaseModel):
        a: int

    async def streams(fork, typed):
        if typed:
            return await fork.do_action(partial_completion, Pair, prompt="q")
        return await fork.do_action(stream_completion, prompt="q")

    await run_batch(streams, [False, True], out, agent=Agent(None, ScriptedModel(['{"a": 1}'] * 2)))
    assert results(out) == ['{"a": 1}', {"a": 1}]
    assert [row["usage"]["requests"] for row in rows(out)] == [1, 1]


async def test_a_paused_item_fails_closed(out):
    def pay() -> str:
        raise AssertionError

    agent = Agent(None, ScriptedModel([ToolCall("c1", "pay", {})]), tools=[pay])
    agent.on(ToolStart, lambda event: event.pause())
    await run_batch(once, ["q"], out, agent=agent)
    assert rows(out)[0]["error"].startswith("Paused: pay awaits approval")


@pytest.mark.parametrize("action", [3, lambda agent: None, lambda agent, item: item])
async def test_what_is_not_an_action_is_refused(agent, out, action):
    with pytest.raises(TypeError, match="async def"):
        await run_batch(action, [1], out, agent=agent)


@pytest.mark.parametrize("seed", range(5))
async def test_cancelling_at_any_moment_repeats_no_finished_call(out, seed):
    chance, answered, lock = random.Random(seed), [], {}

    class Counting(ScriptedModel):
        async def complete(self, request):
            reply = await super().complete(request)
            answered.append(reply.text)
            if chance.random() < 0.15:
                lock["scope"].cancel()
            return reply

    agent = Agent(None, Counting(lambda said: said[-1].text))
    for runs in itertools.count(1):
        with anyio.CancelScope() as lock["scope"]:
            summary = await run_batch(thrice, range(20), out, agent=agent, concurrency=chance.randint(1, 6))
            if runs > 1:
                break

    assert results(out) == [[f"{step} {n}" for step in "abc"] for n in range(20)]
    assert len(answered) == len(set(answered)) == 60
    assert summary.usage == sum((Usage.from_dict(row["usage"]) for row in rows(out)), Usage())
    assert summary.usage.requests == agent.usage.requests
