"""Jobs from Python, with the workers in this process."""

import base64
import functools
import random
from contextlib import asynccontextmanager

import anyio
import pytest

from espy import Agent, AuthError, Budget, BudgetError, Price, ProviderError, StorageError, ToolCall
from espy.batch import run_batch
from espy.errors import ungroup
from espy.testing import ScriptedModel
from tests.batch.jobs import Path, results, rows
from tests.batch.test_runner import echo, once, thrice
from tests.loopback import KEY

temporal = pytest.importorskip("espy.temporal", reason="needs the `temporal` extra", exc_type=ImportError)
pytestmark = pytest.mark.xdist_group("temporal")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def cluster(address, out):
    """Starts a worker for each agent, and gives the function that submits items to them."""

    @asynccontextmanager
    async def start(action, *agents, submitted=None):
        client, queue = await temporal.connect(address), str(out)
        try:
            async with anyio.create_task_group() as group:
                for agent in agents:
                    serve = functools.partial(temporal.run_worker, agent=agent, task_queue=queue)
                    group.start_soon(serve, action, await temporal.connect(address))
                yield functools.partial(
                    temporal.submit_batch, submitted or action, output=out, client=client, task_queue=queue
                )
                group.cancel_scope.cancel()
        except ExceptionGroup as errors:
            raise ungroup(errors) from None

    return start


def shouting(**options):
    return Agent(None, ScriptedModel(lambda said: said[-1].text.upper(), price=Price(1, 2)), **options)


def noise(size):
    return base64.b64encode(random.Random(0).randbytes(size * 3 // 4)).decode()


async def test_one_budget_holds_across_workers_and_runs(cluster, out):
    agents = shouting(), shouting()
    async with cluster(thrice, *agents) as submit:
        for limit in (5, 5, 14):
            with pytest.raises(BudgetError, match="no row yet"):
                await submit(range(8), budget=Budget(requests=limit))
            assert sum(len(agent.model.requests) for agent in agents) == limit
        summary = await submit(range(8), budget=Budget(requests=24))

    assert results(out) == [[f"{step} {n}" for step in "ABC"] for n in range(8)]
    assert summary.usage.requests == sum(len(agent.model.requests) for agent in agents) == 24


@pytest.mark.parametrize("limits", [{"tokens": 700}, {"usd": 0.0013}], ids=str)
async def test_tokens_and_dollars_hold_and_cut_no_row_short(cluster, out, limits):
    agent = Agent(None, ScriptedModel(lambda said: "word " * 50, price=Price(1, 2)))
    async with cluster(once, agent) as submit:
        with pytest.raises(BudgetError):
            await submit(range(30), budget=Budget(**limits))
    assert agent.usage.total_tokens <= limits.get("tokens", 10**6)
    assert agent.usage.cost <= limits.get("usd", 1)
    assert len(rows(out)) >= 7 and set(results(out)) == {"word " * 50}


async def test_a_workers_own_budget_stops_the_job(cluster, out):
    async with cluster(once, shouting(budget=Budget(requests=2))) as submit:
        with pytest.raises(BudgetError, match="On a worker"):
            await submit(range(5), budget=Budget(requests=100))
    assert len(rows(out)) == 2


async def test_a_wrong_key_stops_the_job_and_a_rerun_finishes_it(cluster, out):
    wrong = Agent(None, ScriptedModel(lambda said: AuthError("wrong key", status=401)))
    async with cluster(once, wrong) as submit:
        with pytest.raises(AuthError, match="On a worker: wrong key"):
            await submit(range(24))
    assert rows(out) == [] and len(wrong.model.requests) <= 16

    async with cluster(once, shouting()) as submit:
        assert (await submit(range(24))).succeeded == 24


async def test_a_refusal_stops_the_job_only_if_no_item_succeeds(cluster, out):
    def refusing(*prompts):
        return Agent(
            None,
            ScriptedModel(lambda said: AuthError("no", status=403) if said[-1].text in prompts else "ok"),
        )

    async with cluster(once, refusing("0", "1")) as submit:
        with pytest.raises(AuthError):
            await submit(range(2))
    assert rows(out) == []

    async with cluster(once, refusing("0")) as submit:
        await submit(range(2), concurrency=1)
    assert results(out) == [None, "ok"]


async def test_a_retry_does_not_repeat_a_side_effect(cluster, out):
    paid = []

    def pay() -> str:
        paid.append(1)
        return "paid"

    agent = Agent(
        None, ScriptedModel([ToolCall("c1", "pay", {}), ProviderError("down"), "done"]), tools=[pay]
    )
    async with cluster(once, agent) as submit:
        await submit(["q"])
        assert rows(out)[0]["error"] == "ProviderError: down"
        await submit(["q"], retry_failed=True)
    assert (results(out), paid) == (["done"], [1])


async def test_payloads_stay_within_temporals_limits(cluster, out):
    async def solve(agent, item):
        if item == "long journal":
            return [len(await agent.fork().ask(str(n))) for n in range(3)]
        return noise(3 * 2**20) if item == "long result" else item

    async with cluster(solve, Agent(None, ScriptedModel(lambda said: noise(800_000)))) as submit:
        with pytest.raises(ValueError, match="Item 1 is over the limit of 1 MiB"):
            await submit([1, "x" * 2**20])
        await submit(["long journal", "long result", "é" * 500_000, None])

    assert results(out) == [[800_000] * 3, None, "é" * 500_000, None]
    assert "over Temporal's limit of 1 MiB" in rows(out)[1]["error"]


# The SDK gives up on a silent item 5 seconds after the server's 10.
@pytest.mark.parametrize("seconds", [0, pytest.param(16, marks=pytest.mark.soak)])
async def test_an_item_runs_once_however_long_and_no_key_reaches_temporal(cluster, address, server, seconds):
    runs = []

    async def slow(agent, item):
        runs.append(await agent.ask(item))
        await anyio.sleep(seconds)

    server.reply("fine")
    async with cluster(slow, Agent(None, server.model())) as submit:
        assert (await submit(["a question"])).succeeded == 1
    assert runs == ["fine"]

    client = await temporal.connect(address)
    latest = await anext(client.list_workflows())
    events = (await client.get_workflow_handle(latest.id).fetch_history()).events
    history = b"".join(event.SerializeToString() for event in events)
    assert b"a question" in history and KEY.encode() not in history
    assert len(events) < 20


async def test_a_worker_with_another_action_is_noticed(cluster, out):
    async with cluster(echo, shouting(), submitted="flow.py:solve") as submit:
        with pytest.raises(ValueError, match=r"serves test_runner\.py:echo, not flow\.py:solve"):
            await submit([1])
    assert rows(out) == []


async def test_a_workflow_ended_by_hand_fails_only_its_item(cluster, address, out):
    from temporalio import activity

    async def solve(agent, item):
        if item:
            await activity.client().get_workflow_handle(activity.info().workflow_id).terminate()
            await agent.ask("first")
            await agent.ask("second")
        return item

    async with cluster(solve, agent := shouting()) as submit:
        await submit([0, 1])
    assert results(out) == [0, None]
    assert rows(out)[1]["error"].startswith("No worker finished this item")
    assert len(agent.model.requests) == 1


async def test_an_item_that_is_with_temporal_is_never_started_over_unasked(address, out):
    from espy.temporal import connect, submit_batch

    with anyio.fail_after(30):  # No worker comes, so the item stays handed over.
        async with anyio.create_task_group() as group:
            group.start_soon(submit_batch, echo, [1], out, address)
            while "started" not in "".join(map(Path.read_text, out.parent.glob("*.espy/0.jsonl"))):
                await anyio.sleep(0.02)
            group.cancel_scope.cancel()
    with pytest.raises(StorageError, match="with Temporal"):
        await run_batch(echo, [1], out, agent=shouting())
    await submit_batch(echo, [1], out, await connect(address, namespace="other"))
    assert rows(out)[0]["error"].startswith("Temporal no longer has this item")
    await run_batch(echo, [1], out, agent=shouting(), retry_failed=True)
    assert results(out) == [1]
