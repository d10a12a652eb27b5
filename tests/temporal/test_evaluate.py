"""An evaluation whose flows run on workers."""

from functools import partial

import anyio
import pytest

from espy import Agent
from espy.evals import Report, evaluate, number
from tests.batch.jobs import environment, espy_process
from tests.evals.helpers import adder, careful, plain, sums

temporal = pytest.importorskip("espy.temporal", reason="needs the `temporal` extra", exc_type=ImportError)
pytestmark = pytest.mark.xdist_group("temporal")


async def test_each_flow_runs_on_its_own_worker_and_is_scored_here(address, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    theirs = Agent(None, adder())
    ours = Agent(None, adder())
    flows = {"plain": plain, "careful": careful}
    submit = partial(temporal.submit_batch, client=address)
    async with anyio.create_task_group() as workers:
        for flow in flows.values():
            workers.start_soon(partial(temporal.run_worker, flow, address, agent=theirs))
        report = await evaluate(flows, sums(2), number("answer"), tmp_path, agent=ours, submit=submit)
        workers.cancel_scope.cancel()
    assert [(each.score, each.usage.requests) for each in report.values()] == [(0.5, 2), (1, 2)]
    assert next(report.rows(messages=True))["messages"][0] == {"role": "user", "content": "0 + 0"}
    assert ours.model.requests == [] and not (tmp_path / "submitted").exists()


@pytest.mark.parametrize("cache", [(), ("--cache", "worker.db")])
def test_the_command_reuses_the_workers_replies_and_repeats_no_side_effect(address, server, tmp_path, cache):
    server.respond = lambda request: f"{len(server.requests)}"
    flow = (
        "from espy import ToolCall\n"
        "def pay() -> str:\n"
        "    print(1, file=open('paid', 'a'))\n"
        "    return 'paid'\n"
        "async def solve(agent, item):\n"
        "    first = await agent.fork().ask(item['question'])\n"
        "    await agent.run_tools([ToolCall('c', 'pay', {})], tools=[pay])\n"
        "    return await agent.ask(open('prompt').read() + first)\n"
    )
    name = f"flow{len(cache)}.py"
    (tmp_path / name).write_text(flow)
    (tmp_path / "in.jsonl").write_text('{"question": "1", "answer": 1}\n' * 2)
    env = {**environment(server), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    common = (f"{name}:solve", "--temporal", address)
    options = ("in.jsonl", "--score", "number:answer", "--repeats", "2", "-o", "runs")
    counts = []
    with espy_process(tmp_path, env, "worker", *common, *cache):
        for prompt, more in (("a", ()), ("a", ()), ("b", ()), ("b", ("--rerun", "solve"))):
            (tmp_path / "prompt").write_text(prompt)
            with espy_process(tmp_path, {}, "eval", *common, *options, *more) as evaluation:
                assert evaluation.wait() == 0, evaluation.said()
            counts.append((len(server.requests), (tmp_path / "paid").read_text().count("1")))
    assert counts == [(8, 4), (8, 4), (12, 4), (20, 8)]
    assert Report.load(tmp_path / "runs")["solve"].usage.requests == 8
