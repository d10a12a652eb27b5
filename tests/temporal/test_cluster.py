"""Submitters and workers as processes, some of them killed."""

from collections import Counter

import pytest

from tests.batch.jobs import environment, espy_process, prepare, results, rows, wait_until
from tests.loopback import KEY, STALL, Raw, Reply

pytestmark = pytest.mark.xdist_group("temporal")


def test_another_worker_carries_on_a_killed_ones_items(address, server, tmp_path):
    items = [str(n) for n in range(16)]
    prepare(tmp_path, items)
    stalled = []

    def respond(request):
        if not request.text.startswith("paid"):
            return Reply(tool_calls=[("pay", {"item": request.text})], delay=0.1)
        if request.headers["authorization"].endswith("doomed"):
            stalled.append(request.text)
            return Raw([STALL], None)
        return request.text.upper()

    server.respond, env = respond, environment(server)
    common = ("flow.py:once", "--temporal", address, "--namespace", "other")
    worker = ("worker", *common, "--agent", "flow.py:cashier", "--concurrency", 3)
    with espy_process(tmp_path, {}, "batch", *common, "in.jsonl", "-o", "out.jsonl") as submitter:
        wait_until(lambda: "no worker is serving" in submitter.said())
        assert f"espy worker {' '.join(common)}" in submitter.said()
        with espy_process(tmp_path, env | {"OPENAI_API_KEY": f"{KEY}doomed"}, *worker) as doomed:
            wait_until(lambda: len(stalled) == 3)
            with espy_process(tmp_path, env, *worker) as survivor:
                wait_until(lambda: (tmp_path / "out.jsonl").stat().st_size)
                doomed.kill()
                assert submitter.wait(90) == 0
                survivor.terminate()
                assert survivor.wait(30) == 0

    assert results(tmp_path / "out.jsonl") == [f"PAID {item}" for item in items]
    assert [row["usage"]["requests"] for row in rows(tmp_path / "out.jsonl")] == [2] * 16
    assert sorted((tmp_path / "paid.txt").read_text().split()) == sorted(items)
    assert {text for text, n in Counter(r.text for r in server.requests).items() if n > 1} == set(stalled)


def test_a_killed_submitter_collects_what_it_had_handed_over(address, server, tmp_path):
    prepare(tmp_path, range(20))
    server.respond = lambda request: Reply(request.text.upper(), delay=0.15)
    common = ("flow.py:solve", "--temporal", address)
    batch = ("batch", *common, "in.jsonl", "-o", "out.jsonl", "--concurrency", 6, "--budget-requests", 40)

    with espy_process(tmp_path, environment(server), "worker", *common):
        with espy_process(tmp_path, {}, *batch):
            wait_until(lambda: len(server.requests) >= 13)
        assert len(rows(tmp_path / "out.jsonl")) < 20
        with espy_process(tmp_path, {}, *batch) as again:
            assert again.wait(60) == 0, again.said()

    assert len(server.requests) == 40
    with espy_process(tmp_path, environment(server), *batch[:2], "in.jsonl", "-o", "local.jsonl") as local:
        assert local.wait(60) == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()
