import itertools
import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.cli.driving import PNG, detached, paid
from tests.loopback import KEY, RESET, STALL


def test_only_the_answer_goes_to_stdout(espy, server):
    server.reply("Blue, mostly.")

    done = espy("ask", "What", "colour?", "--system", "Be terse.")

    assert (done.status, done.out, done.said) == (0, "Blue, mostly.\n", [])
    assert [each["content"] for each in server.requests[0].messages] == ["Be terse.", "What colour?"]


@pytest.mark.parametrize(("words", "sent"), [(["Sum up"], "Sum up\n\ncafé\n"), ([], "café\n")])
def test_piped_input_is_added_to_the_prompt(espy, server, words, sent):
    server.reply("ok")

    assert espy("ask", *words, stdin="\ufeffcafé\n".encode()).status == 0
    assert server.requests[0].text == sent


def test_the_model_option_outranks_the_default(espy, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    server.reply("ok")

    assert espy("ask", "hi", "-m", "anthropic:other").out == "ok\n"
    assert (server.requests[0].wire, server.requests[0].body["model"]) == ("anthropic", "other")


def test_a_cached_answer_is_not_asked_for_again(espy, server):
    server.reply("Blue.")

    assert [espy("ask", "Colour?", "--cache", "replies.db").out for _ in range(2)] == ["Blue.\n"] * 2
    assert len(server.requests) == 1


def test_an_image_is_sent(espy, server, home):
    (home / "dot.png").write_bytes(PNG)
    server.reply("A dot.")

    assert espy("ask", "What is it?", "--image", "dot.png").status == 0
    assert "data:image/png;base64,iVBORw0KGgo" in json.dumps(server.requests[0].body)


def test_files_are_sent(espy, server, home):
    (home / "report.pdf").write_bytes(b"%PDF-1.4")
    (home / "notes.txt").write_bytes("\ufeffcafé\r\n".encode())
    server.reply("Fine.")

    assert espy("ask", "Sum up.", "--file", "report.pdf", "--file", "notes.txt").out == "Fine.\n"
    _, report, notes = server.requests[0].messages[0]["content"]
    assert report["file"] == {
        "filename": "report.pdf",
        "file_data": "data:application/pdf;base64,JVBERi0xLjQ=",
    }
    assert notes["text"] == '<file name="notes.txt">\ncafé\n\n</file>'


@pytest.mark.parametrize(
    ("name", "model"), [("gone.pdf", "ollama:m"), ("dot.png", "ollama:m"), ("a.pdf", "local")]
)
def test_a_file_that_cannot_be_sent_is_named(espy, server, home, name, model):
    (home / "dot.png").write_bytes(PNG)
    (home / "a.pdf").write_bytes(b"%PDF-1.4")

    done = espy("ask", "Sum up.", "--file", name, "-m", model)

    assert (bool(done.status), done.out, server.requests) == (True, "", [])
    assert name in done.said[-1]


def test_tools_run_and_their_chatter_stays_off_stdout(espy, server):
    server.reply("Let me see.", tool_calls=[("Calculator", {"expression": "6*7"}), ("pay", {"to": "ann"})])
    server.reply("Done.")

    done = espy("ask", "Go", "--tool", "llm-math", "--tool", "tools.py:pay")

    assert (done.out, paid()) == ("Done.\n", ["ann"])
    assert [each["content"] for each in server.requests[1].messages[-2:]] == ["42", "paid ann"]
    assert {"Let me see.", 'espy: pay {"to": "ann"}', "paying"} <= set(done.said)


def test_a_direct_result_is_the_answer(espy, server):
    server.reply(tool_calls=[("shout", {"text": "hi"})])

    assert espy("ask", "Go", "-t", "tools.py:shout").out == "HI\n"


@pytest.mark.parametrize("calls", [1, 2])
def test_a_tool_that_exits_is_an_error(espy, server, calls):
    server.reply(tool_calls=[("leave", {})] * calls)

    done = espy("ask", "Go", "-t", "tools.py:leave")

    assert (done.status, done.out) == (1, "")
    assert "called sys.exit(0)" in done.said[-1]


def test_a_sub_agents_words_are_not_the_answer(espy, server):
    server.reply(tool_calls=[("clerk", {"prompt": "Anything due?"})])
    server.reply("Nothing due.")
    server.reply("All clear.")

    assert espy("ask", "Go", "-t", "tools.py:clerk").out == "All clear.\n"


@pytest.mark.parametrize(
    ("tool", "calls", "flags"),
    [("pay", [], ["--confirm"]), ("careful", [("careful", {"prompt": "Pay ann."})], [])],
)
def test_with_no_terminal_a_call_that_needs_leave_is_denied(home, server, tool, calls, flags):
    for call in [*calls, ("pay", {"to": "ann"})]:
        server.reply(tool_calls=[call])
    server.respond = lambda request: request.text

    with detached("ask", "Go", "-t", f"tools.py:{tool}", *flags, stdin=subprocess.PIPE) as process:
        out, err = process.communicate("y\ny\n")

    assert (process.returncode, paid()) == (0, [])
    assert out.startswith("Denied: There is no terminal")
    assert "denied pay" in err


def test_a_vote_prints_the_commonest_answer_and_the_counts(espy, server):
    answers = itertools.cycle(["7", "8", "7"])
    server.respond = lambda request: next(answers)

    done = espy("ask", "3+4?", "--vote", "3")

    assert (done.out, done.said) == ("7\n", ["espy: votes: 2 for '7', 1 for '8'"])


def test_a_budget_lowers_the_output_limit_and_the_cut_is_reported(espy, server, home):
    (home / "models.py").write_text(
        "from espy import *\npriced = CompletionModel('openai-chat:test', price=Price(0, 1000))"
    )
    server.reply("Once upon", finish_reason="length")

    done = espy("ask", "A story", "-m", "models.py:priced", "--budget-usd", "0.0205")

    body = server.requests[0].body
    assert body.get("max_tokens", body.get("max_completion_tokens")) == 20
    assert done.out == "Once upon\n"
    assert "budget ran out in the middle of the reply" in done.said[0]


def test_a_traced_run_can_be_viewed(espy, server, home):
    server.reply("A memorable answer")

    done = espy("ask", "hi", "--verbose", "--trace", "run.jsonl")

    assert done.out == "A memorable answer\n"
    assert "io_completion" in done.err
    assert espy("view", "run.jsonl", "-o", "page.html").status == espy("view", "run.jsonl").status == 0
    assert "A memorable answer" in (home / "page.html").read_text()
    assert (home / "run.html").exists()


@pytest.mark.parametrize(
    ("argv", "stdin", "message"),
    [
        ("ask", b" \n", "nothing to ask"),
        ("ask hi", PNG, "not UTF-8"),
        pytest.param("ask hi", b"y" * (2**24 + 1), "16 MiB", id="endless"),
        ("ask hi --nope", b"", "unrecognized arguments: --nope"),
        ("aks hi", b"", "invalid choice"),
        ("ask hi --vote 0", b"", "--vote: takes a whole number above 0"),
        ("ask hi --budget-usd nan", b"", "--budget-usd: takes a number above 0"),
        ("ask hi --budget-usd 1", b"", "needs the price of openai-chat:test"),
        ("ask hi --budget-usd 1e-12 -m openai:gpt-6-luna", b"", "has run out"),
        ("ask hi -m opnai:x", b"", "Did you mean 'openai'"),
        ("ask hi -m tools.py:number", b"", "A model is"),
        ("ask hi -t calc", b"", "Choose from calculator"),
        ("ask hi -t tools.py", b"", "file.py:name"),
        ("ask hi -t tools.py:pey", b"", "nearest is 'pay'"),
        ("ask hi -t tools.py:number", b"", "--tool tools.py:number: A tool is"),
        ("ask hi -t tools.py:pay --vote 3", b"", "would run pay once for each sample"),
        ("ask hi --image gone.png", b"", "gone.png: No such file"),
        ("ask hi --image tools.py", b"", "not a PNG"),
        ("ask hi --trace tools.py", b"", "not an espy trace"),
        ("view tools.py", b"", "not an espy trace"),
        ("view gone.jsonl", b"", "gone.jsonl: No such file"),
    ],
)
def test_bad_input_is_one_line_and_costs_nothing(espy, server, argv, stdin, message):
    done = espy(*argv.split(), stdin=stdin)

    assert done.status in (1, 2)
    assert (done.out, server.requests) == ("", [])
    [line] = done.said
    assert line.startswith("espy: error: ")
    assert message in line


def test_a_servers_error_is_one_line_without_the_key(espy, server):
    server.error(401, f"Bad key\n{KEY}\x1b[2J")

    done = espy("ask", "hi")

    assert (done.status, len(done.said)) == (1, 1)
    assert "401" in done.err
    assert KEY not in done.err
    assert "\x1b" not in done.err


def test_a_reply_that_breaks_off_is_a_failure(espy, server):
    server.reply(["Half", RESET])

    done = espy("ask", "hi")

    assert (done.status, done.out, len(done.said)) == (1, "Half\n", 1)


def test_the_answer_streams_and_ctrl_c_ends_it_quietly(home, server):
    server.reply(["First\n", STALL])

    with detached("ask", "hi", "-m", "openai-chat:test") as process:
        assert process.stdout.readline() == "First\n"
        process.send_signal(signal.SIGINT)

        assert (process.stderr.read(), process.wait()) == ("", 130)


def test_a_closed_pipe_ends_it_quietly(home, server):
    closed = threading.Event()
    server.reply(["First\n", closed, "Second\n", STALL])

    with detached("ask", "hi", "-m", "openai-chat:test") as process:
        process.stdout.readline()
        process.stdout.close()
        closed.set()

        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_help_and_version_load_no_sdk():
    program = """
import contextlib, sys
from espy.cli import main
for argv in ["--version", "--help", *(f"{name} --help" for name in "ask chat view batch worker".split())]:
    with contextlib.suppress(SystemExit):
        main(argv.split())
print({"openai", "anthropic", "temporalio", "pydantic", "rich", "httpx2"} & set(sys.modules))
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout

    assert out.startswith("espy 0.")
    assert out.count("usage: espy") == 6
    assert out.endswith("set()\n")
