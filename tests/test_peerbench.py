"""The peer benchmark's workloads still run on espy. Each checks its replies, and nothing here is timed."""

import asyncio
import importlib

import pytest

from benchmarks._mock import PEERBENCH, mock_server


@pytest.fixture(scope="module")
def url():
    with mock_server() as url:
        yield url


@pytest.mark.parametrize("workload", ["turn", "votes", "burst", "tools"])
def test_a_workload_gets_the_replies_that_it_expects(workload, url, monkeypatch):
    monkeypatch.syspath_prepend(PEERBENCH)
    worker = importlib.import_module("worker")

    async def once(step, **_):
        await step()
        return "ran"

    monkeypatch.setattr(worker, "timed", once)
    assert asyncio.run(worker.WORKLOADS[workload](importlib.import_module("drivers.espy"), url)) == "ran"
