"""An evaluation whose flows run on workers."""

from functools import partial

import anyio
import pytest

from espy import Agent
from espy.evals import evaluate, number
from tests.evals.helpers import adder, careful, plain, sums

temporal = pytest.importorskip("espy.temporal", reason="needs the `temporal` extra", exc_type=ImportError)
pytestmark = pytest.mark.xdist_group("temporal")


async def test_each_flow_runs_on_its_own_worker_and_is_scored_here(address, tmp_path):
    theirs = Agent(None, adder())
    ours = Agent(None, adder())
    flows = {"plain": plain, "careful": careful}
    submit = partial(temporal.submit_batch, client=address)
    async with anyio.create_task_group() as workers:
        for flow in flows.values():
            workers.start_soon(partial(temporal.run_worker, flow, address, agent=theirs))
        report = await evaluate(flows, sums(2), number("answer"), tmp_path, agent=ours, submit=submit)
        workers.cancel_scope.cancel()
    assert [(each.score, each.usage.requests, each.seconds) for each in report.values()] == [
        (0.5, 2, None),
        (1, 2, None),
    ]
    assert ours.model.requests == []
