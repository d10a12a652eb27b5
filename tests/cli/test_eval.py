"""`espy eval`, `espy tune` and `espy ask --recipe`, through the real SDK."""

import json
import sys
import threading
from pathlib import Path

import pytest

from espy.evals import Recipe
from tests.batch.jobs import espy_process, wait_until
from tests.evals.helpers import label_of, sums, unlike
from tests.loopback import KEY, Raw

FLOWS = """
print("loading")

async def plain(agent, item):
    return await agent.ask(item["question"])

async def careful(agent, item):
    return await agent.ask(item["question"] + " carefully")

def short(item, result):
    return len(result) < 20
"""
EVAL = ("eval", "sums.py:plain", "sums.py:careful", "sums.jsonl", "-o", "runs")
TUNE = ("tune", "kinds.jsonl", "--prompt", "text", "--score", "exact:label", "-o", "tuned")


def answer(request):
    first = request.text.split()[0]
    typed = "response_format" in request.body
    if first.startswith("{"):
        return json.dumps({"reason": "Fine.", "passed": True})
    if first.isdigit():
        return f"So {2 * int(first) if 'carefully' in request.text or int(first) % 2 else -1}."
    return json.dumps({"value": label_of(first)}) if typed else "Hard to say."


@pytest.fixture(autouse=True)
def files(home, server):
    server.respond = answer
    Path("sums.py").write_text(FLOWS)
    for name, items in (("sums", sums(12)), ("kinds", unlike(36))):
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in items))
    yield
    sys.modules.pop("sums", None)


def test_eval_prints_a_table_gates_on_a_score_and_scores_again_for_nothing(espy, server):
    done = espy(*EVAL, "--score", "number:answer")
    assert done.status == 0 and done.out.startswith("flow ")
    assert "careful vs plain better +50.0" in " ".join(done.out.split())
    assert Path("runs/report.html").exists()
    gated = espy(*EVAL, "--score", "number:answer", "--fail-under", "60%", "-q")
    assert (gated.status, gated.said) == (1, ["espy: plain scores 0.5, which is under 0.6"])
    assert espy(*EVAL, "--score", "number:answer", "--fail-under", "0.5").status == 0
    assert espy(*EVAL, "--score", "sums.py:short", "--fail-under", "1").status == 0
    assert len(server.requests) == 24
    judged = espy(*EVAL, "--score", "judge:It is short: one line.", "--judge-model", "openai-chat:big")
    assert judged.out.split("\n")[0].endswith("judge") and server.requests[-1].body["model"] == "big"
    assert not any(KEY.encode() in path.read_bytes() for path in Path("runs").rglob("*.*") if path.is_file())


def test_eval_compares_the_three_flows_of_the_routing_example(espy, server):
    folder = Path(__file__).parents[2] / "examples/routing"
    server.respond = lambda _: json.dumps({"value": "billing"})
    flows = [f"{folder}/flows.py:{name}" for name in ("plain", "vote", "examples")]
    done = espy("eval", *flows, f"{folder}/items.csv", "--score", "exact:team", "-o", "runs", "-q")
    sys.modules.pop("flows", None)
    assert (done.status, done.err.count("failed"), done.out.count("25.0%")) == (0, 0, 3)


def test_eval_takes_several_scorers_and_models_with_slices_and_a_limit(espy, server):
    scorers = ("--score", "number:answer", "--score", "brief=sums.py:short")
    done = espy(
        *EVAL, *scorers, "-m", "openai-chat:a", "-m", "openai-chat:b", "--by", "answer", "--limit", "3"
    )
    headers = [line.split()[:2] for line in done.out.split("\n") if line.startswith(("flow", "answer"))]
    assert headers == [["flow", "number:answer"], ["flow", "brief"], ["answer", "items"]]
    assert (
        "careful (openai-chat:b)" in done.out and "3 of 12 items. All of them would take about 48" in done.err
    )
    assert sorted(request.body["model"] for request in server.requests) == list("aaaaaabbbbbb")


def test_a_gate_fails_a_flow_that_is_worse_than_its_baseline_or_hidden_by_an_outage(espy, server):
    options = ("sums.jsonl", "--score", "number:answer", "-q")
    gate = (*options, "--baseline", "main", "--fail-if-worse", "-o")
    assert espy("eval", "mine=sums.py:careful", *options, "-o", "main").status == 0
    assert espy("eval", "mine=sums.py:careful", *gate, "runs").status == 0
    worse = espy("eval", "mine=sums.py:plain", *gate, "runs")
    assert (worse.status, worse.said) == (1, ["espy: mine is worse than mine (baseline)"])
    assert espy("eval", "mine=sums.py:careful", *options, "--limit", "3", "-o", "few").status == 0
    few = espy("eval", "mine=sums.py:plain", *options, "--baseline", "few", "--fail-if-worse", "-o", "runs")
    assert few.status == 1 and "has under half of the items" in few.err
    server.respond = lambda _: Raw([b"down"], 503, {"retry-after": "1000"})
    down = espy("eval", "mine=sums.py:careful", "--fail-under", "0", *gate, "down")
    assert down.status == 1 and "too many to pass" in down.said[0] and "too few scores" in down.said[1]


def test_a_killed_evaluation_repeats_only_the_call_in_flight_and_keeps_to_its_budget(espy, server, home):
    killed = threading.Event()

    def hanging(request):
        if len(server.requests) == 10:
            killed.wait(60)
        return answer(request)

    server.respond = hanging
    command = (*EVAL, "--score", "number:answer", "--concurrency", "1")
    with espy_process(home, {}, *command) as first:
        wait_until(lambda: len(server.requests) == 10)
        first.kill()
        first.wait()
    killed.set()
    assert (espy(*command, "--budget-requests", "12").status, len(server.requests)) == (1, 13)
    assert (espy(*command).status, len(server.requests)) == (0, 25)


def test_eval_pays_for_a_changed_recipe_and_again_for_a_rerun(espy, server):
    command = ("eval", "mine=r.json", "sums.jsonl", "-o", "runs", "--score", "number:answer", "-q")
    Recipe(prompt="question").save("r.json")
    assert espy(*command).status == 0
    Recipe(prompt="question", instructions="Add.").save("r.json")
    assert (espy(*command).status, len(server.requests)) == (0, 24)
    assert espy(*command, "--rerun", "mine").status == 0
    assert len(server.requests) == 36


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*EVAL, "--score", "answer"), "--score takes exact:COLUMN"),
        ((*EVAL, "--score", "exact:total"), "sums.jsonl, line 1 has no column 'total'"),
        ((*EVAL, "--score", "exact:answer", "--fail-if-worse"), "needs --baseline"),
        ((*TUNE, "-m", "openai-chat:a", "-m", "openai-chat:b"), "-m is given twice"),
        ((*EVAL, "--score", "exact:answer", "--fail-under", "nan"), "takes a score such as"),
        (("eval", "sums.py:plain", *EVAL[1:], "--score", "exact:answer"), "Two flows are called 'plain'"),
        ((*EVAL[:-1], "sums.py", "--score", "exact:answer"), "sums.py is a file"),
        (TUNE, "Tuning needs a limit"),
        (("tune", "sums.py:plain", *TUNE[1:], "--budget-requests", "99"), "either a flow"),
        ((*TUNE, "--budget-requests", "10"), "too small to learn anything"),
        (("ask", "--recipe", "sums.jsonl", "Hi"), "is not a valid recipe"),
    ],
)
def test_bad_input_is_one_line_and_costs_nothing(espy, server, arguments, message):
    refused = espy(*arguments)
    assert refused.status and message in refused.said[-1] and "Traceback" not in refused.err
    assert server.requests == []


def test_tune_takes_a_flow_and_writes_a_recipe_for_each_step(espy, server):
    items = "".join(f"{json.dumps(item)}\n" for item in sums(30))
    Path("sums.jsonl").write_text(items)
    done = espy(
        "tune",
        "sums.py:plain",
        "sums.jsonl",
        "--score",
        "number:answer",
        "--budget-requests",
        "60",
        "-o",
        "t",
    )
    assert done.status == 0 and "wrote t/flow.json, t/report.html" in done.err
    assert isinstance(Recipe.load("t/flow.json"), Recipe) and len(server.requests) <= 60


def test_tune_carries_on_after_a_kill_and_ask_uses_its_recipe(espy, server, home):
    killed = threading.Event()

    def hanging(request):
        if len(server.requests) == 18:
            killed.wait(60)
        return answer(request)

    server.respond = hanging
    command = (*TUNE, "--budget-requests", "70", "--concurrency", "1")
    with espy_process(home, {}, *command) as first:
        wait_until(lambda: len(server.requests) == 18)
        assert "of 70 requests]" in first.said()
        first.kill()
        first.wait()
    killed.set()
    done = espy(*command)
    assert done.status == 0 and "The recipe beats the baseline" in done.out
    bodies = [json.dumps(request.body) for request in server.requests]
    assert len(bodies) == len(set(bodies)) + 1 <= 71
    asked = espy("ask", "--recipe", "tuned/recipe.json", "heron in flight")
    assert (asked.status, asked.out) == (0, "bird\n") and len(server.requests) == len(bodies) + 1
