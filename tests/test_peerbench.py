"""The peer benchmark's workloads still run on espy. Each checks its replies, and nothing here is timed."""

import asyncio
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

PEERBENCH = Path(__file__).parents[1] / "benchmarks/peerbench"


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([sys.executable, PEERBENCH / "server.py"], stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()


@pytest.mark.parametrize("workload", ["turn", "votes", "burst", "tools"])
def test_a_workload_gets_the_replies_that_it_expects(workload, url, monkeypatch):
    monkeypatch.syspath_prepend(PEERBENCH)
    worker = importlib.import_module("worker")

    async def once(step, **_):
        await step()
        return "ran"

    monkeypatch.setattr(worker, "timed", once)
    assert asyncio.run(worker.WORKLOADS[workload](importlib.import_module("drivers.espy"), url)) == "ran"
