import sys
from collections import Counter

import pytest

from espy.cli import main
from tests.batch.jobs import environment, espy_process, prepare, results, rows, wait_until
from tests.loopback import KEY, STALL, Raw, Reply

COMMAND = ("batch", "flow.py:solve", "in.jsonl", "-o", "out.jsonl")


@pytest.fixture
def espy(server, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and returns its status and stderr."""
    prepare(tmp_path, ["a", "b"])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in environment(server).items():
        monkeypatch.setenv(name, value)
    server.respond = lambda request: request.text.upper()
    yield lambda *arguments: (main(arguments), capsys.readouterr().err)
    sys.modules.pop("flow", None)


def test_the_same_command_resumes_after_a_kill(server, tmp_path):
    prepare(tmp_path, range(30))
    stalled = {f"second {n}" for n in range(10, 14)}
    server.respond = lambda request: Raw([STALL], None) if request.text in stalled else request.text.upper()

    with espy_process(tmp_path, environment(server), *COMMAND, "--concurrency", 4):
        wait_until(lambda: stalled <= {request.text for request in server.requests})
    assert len(rows(tmp_path / "out.jsonl")) == 10

    server.respond = lambda request: request.text.upper()
    with espy_process(tmp_path, environment(server), *COMMAND) as run:
        assert run.wait(60) == 0

    assert results(tmp_path / "out.jsonl") == [{"z": f"FIRST {n}", "a": f"SECOND {n}"} for n in range(30)]
    assert {text for text, n in Counter(r.text for r in server.requests).items() if n > 1} == stalled
    assert "already has 10 of 30 rows" in run.said()


def test_a_second_job_is_answered_from_the_cache(espy, server, tmp_path):
    assert espy(*COMMAND, "--cache", "replies.db")[0] == 0
    paid = len(server.requests)

    assert espy(*COMMAND[:-1], "again.jsonl", "--cache", "replies.db")[0] == 0
    assert len(server.requests) == paid
    again = rows(tmp_path / "again.jsonl")
    assert {row.pop("charged")["requests"] for row in again} == {0}
    assert again == rows(tmp_path / "out.jsonl")


def test_a_terminal_shows_a_bar(espy, server, tmp_path):
    pexpect = pytest.importorskip("pexpect")
    server.respond = lambda request: Reply("fine", delay=0.3)
    code = "import sys, espy.cli; sys.exit(espy.cli.main())"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERM", "xterm")
        shown, status = pexpect.run(f"{sys.executable} -c {code!r} {' '.join(COMMAND)}", withexitstatus=True)
    assert status == 0
    assert "━".encode() in shown and b"0/2 items" in shown and b"2/2 items" in shown


def test_the_model_and_system_prompt_can_be_given(espy, server):
    assert espy(*COMMAND, "-m", "openai-chat:other", "--system", "Be brief.", "-q") == (0, "")
    assert {(r.body["model"], r.messages[0]["content"]) for r in server.requests} == {("other", "Be brief.")}


def test_the_agent_can_come_from_a_file(espy, server):
    assert espy(*COMMAND, "--agent", "flow.py:cashier")[0] == 0
    assert server.requests[0].body["tools"][0]["function"]["name"] == "pay"


def test_failures_set_the_status_and_can_be_retried(espy, server):
    server.error(400, "bad prompt")
    status, said = espy(*COMMAND)
    assert status == 1 and "bad prompt" in said and "--retry-failed" in said
    assert espy(*COMMAND, "--retry-failed")[0] == 0
    assert results("out.jsonl") == [{"z": f"FIRST {n}", "a": f"SECOND {n}"} for n in "AB"]


def test_the_budget_flags_limit_the_job(espy, server):
    status, said = espy(*COMMAND, "--budget-requests", "3")
    assert (status, len(server.requests)) == (1, 3)
    assert "1 of 2 items have no row yet" in said


def test_a_wrong_key_is_neither_shown_nor_saved(espy, server, tmp_path):
    server.error(401, f"Incorrect API key: {KEY}")
    status, said = espy(*COMMAND, "--concurrency", "1")
    assert status == 1 and "Check the API key" in said
    assert KEY not in said + "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))


@pytest.mark.parametrize(
    ("action", "more", "advice"),
    [
        ("flow.py", (), "file.py:name"),
        ("flow.py:slove", (), "'solve'"),
        ("flow.py:number", (), "async def solve(agent, item)"),
        ("flow.py:blocking", (), "async def"),
        ("flow.py:solve", ("--agent", "flow.py:number"), "must be an Agent"),
        ("flow.py:solve", ("--concurrency", "0"), "at least 1"),
        ("flow.py:solve", ("--encoding", "nonsense"), "not a text encoding"),
        ("flow.py:solve", ("--budget-usd", "1"), "needs the price"),
        ("flow.py:solve", ("--namespace", "x"), "need --temporal"),
        ("flow.py:solve", ("--temporal", "127.0.0.1:1", "-m", "local"), "the workers have the agent"),
    ],
)
def test_a_wrong_command_says_what_to_do(espy, server, action, more, advice):
    status, said = espy("batch", action, *COMMAND[2:], *more)
    assert (status, server.requests) == (1, [])
    assert advice in said.splitlines()[-1]
