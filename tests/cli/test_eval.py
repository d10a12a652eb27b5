"""`espy eval`, `espy tune` and `espy ask --recipe`, through the real SDK."""

import json
import sys
import threading
from pathlib import Path

import pytest

from espy.evals import Recipe
from tests.batch.jobs import espy_process, wait_until
from tests.evals.helpers import label_of, labelled, sums
from tests.loopback import KEY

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
    for name, items in (("sums", sums(12)), ("kinds", labelled(36))):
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


def test_eval_refuses_a_changed_recipe_until_it_is_rerun(espy, server):
    command = ("eval", "mine=r.json", "sums.jsonl", "-o", "runs", "--score", "number:answer", "-q")
    Recipe(prompt="question").save("r.json")
    assert espy(*command).status == 0
    Recipe(prompt="question", instructions="Add.").save("r.json")
    refused = espy(*command)
    assert refused.status == 1 and "'mine' (flow.instructions)" in refused.err
    assert espy(*command, "--rerun", "mine").status == 0
    assert len(server.requests) == 24


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*EVAL, "--score", "answer"), "--score takes exact:COLUMN"),
        ((*EVAL, "--score", "exact:total"), "Item 0 of sums.jsonl has no column 'total'"),
        ((*EVAL, "--score", "exact:answer", "--fail-under", "nan"), "takes a score such as"),
        (("eval", "sums.py:plain", *EVAL[1:], "--score", "exact:answer"), "Two flows are called 'plain'"),
        ((*EVAL[:-1], "sums.py", "--score", "exact:answer"), "sums.py is a file"),
        (TUNE, "Tuning needs a limit"),
        ((*TUNE, "--budget-requests", "10"), "too small to learn anything"),
        (("ask", "--recipe", "sums.jsonl", "Hi"), "is not a valid recipe"),
    ],
)
def test_bad_input_is_one_line_and_costs_nothing(espy, server, arguments, message):
    refused = espy(*arguments)
    assert refused.status and message in refused.said[-1] and "Traceback" not in refused.err
    assert server.requests == []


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
    assert (asked.status, asked.out) == (0, "bird\n")
