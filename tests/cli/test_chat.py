import json
import signal
import threading
from pathlib import Path

import pytest

from espy import Agent, Paused, ToolStart, tool
from tests.cli.driving import PNG, paid
from tests.loopback import KEY, STALL

pexpect = pytest.importorskip("pexpect")
PROMPT, QUESTION, UP, LEFT = "> ", "? [y/N] ", "\x1b[A", "\x1b[D"


@pytest.fixture
def terminal(home):
    """Start the command on a pseudo-terminal of its own."""
    from tests.cli.terminal import Terminal

    started = []

    def start(*argv, wait=PROMPT):
        child = Terminal(*argv)
        started.append(child)
        child.expect_exact(wait)
        return child

    yield start
    for child in started:
        child.close()
        assert "Traceback" not in child.logfile_read.getvalue()


def say(child, line, wait=PROMPT):
    child.sendline(line)
    child.expect_exact(wait)
    return child.before


def leave(child):
    child.sendeof()
    child.expect(pexpect.EOF)
    return child.wait()


def test_a_line_typed_while_the_agent_works_steers_it_and_a_command_waits(server, terminal):
    asked, typed = threading.Event(), threading.Event()

    def respond(request):
        asked.set()
        assert typed.wait(30)
        return f"Reply {len(server.requests)}."

    server.respond = respond
    child = terminal("chat", "--session", "chat.json")
    child.sendline("Write a poem.")
    assert asked.wait(30)
    child.send("Make it \\\nshort.\n/usage\n")
    child.expect_exact("/usage")
    typed.set()
    child.expect_exact("2 requests")
    child.expect_exact(PROMPT)
    assert leave(child) == 0
    assert texts() == ["Write a poem.", "Reply 1.", "Make it \nshort.", "Reply 2."]


def texts(session="chat.json"):
    return [message.text for message in Agent.load(session).messages]


def test_lines_can_be_edited_recalled_and_continued(terminal, server):
    server.respond = lambda request: f"Heard {len(request.text)}."
    child = terminal("chat")

    assert "Heard 5." in say(child, f"helo{LEFT}l")
    say(child, f"{UP}!")
    say(child, "one\\", wait="... ")
    say(child, "two")
    say(child, "")

    assert "3 requests, 45 tokens" in say(child, "/usage")
    assert [request.text for request in server.requests] == ["hello", "hello!", "one\ntwo"]
    assert len(server.requests[-1].messages) == 5
    assert leave(child) == 0


def test_ctrl_c_and_errors_end_the_reply_and_not_the_chat(terminal, server):
    server.reply(["Once upon", STALL])
    server.error(400, "No such thing")
    server.reply("Fine.")
    child = terminal("chat", "--session", "chat.json")

    say(child, "A story", wait="Once upon")
    child.sendintr()
    child.expect_exact("stopped")
    child.expect_exact(PROMPT)
    assert "No such thing" in say(child, "A poem")
    say(child, "Hello")

    assert texts() == ["Hello", "Fine."]
    child.send("never mind")
    child.expect_exact("mind")
    child.sendintr()
    child.expect_exact(PROMPT)
    assert leave(child) == 0
    assert len(server.requests) == 3


def test_only_a_yes_lets_a_tool_run(terminal, server):
    child = terminal("chat", "-t", "tools.py:pay", "-t", "tools.py:look", "-t", "tools.py:clerk")
    server.respond = lambda request: request.text

    server.reply(tool_calls=[("look", {"at": "sky"})])
    assert "saw sky" in say(child, "Look")
    for answer in ("", "n", "yesterday", "y"):
        server.reply(tool_calls=[("pay", {"to": f"after {answer}"})])
        assert f'"to": "after {answer}"' in say(child, "Pay", wait=QUESTION)
        assert ("Denied" in say(child, answer)) == (answer != "y")

    server.reply(tool_calls=[("pay", {"to": "after Ctrl-D"})])
    say(child, "Pay", wait=QUESTION)
    child.sendeof()
    child.expect_exact("Denied")
    child.expect_exact(PROMPT)

    server.reply(tool_calls=[("clerk", {"prompt": "Pay bob."})])
    server.reply(tool_calls=[("pay", {"to": "the clerk's friend"})])
    say(child, "Ask the clerk", wait=f"Allow clerk{QUESTION}")
    say(child, "yes", wait=f"Allow pay{QUESTION}")
    say(child, "no")
    assert paid() == ["after y"]


def test_neither_typing_ahead_nor_ctrl_c_approves(terminal, server):
    typed = threading.Event()
    calls = [("pay", {"to": name}) for name in ("ann", "bob", "cy")]
    server.reply(["Thinking", typed], tool_calls=calls)
    child = terminal("chat", "-t", "tools.py:pay")

    say(child, "Pay", wait="Thinking")
    say(child, "y\ny\ny", wait="y\r\ny\r\ny\r\n")
    typed.set()
    child.expect_exact(QUESTION)
    assert "bob" in say(child, "y", wait=QUESTION)
    child.sendintr()
    child.expect_exact("stopped")

    assert "cy" not in child.before
    assert paid() == []


def test_model_text_cannot_drive_the_terminal_or_disguise_a_call(terminal, server):
    to = "ann\x1b[2K\r\u202ebob\u200b\ufe0f\x9b\nAllow look" + "x" * 5000 + "é"
    pieces = ["a\x1b", "]0;title\x07 b\rc\x08 \x9b2J"]
    server.reply(pieces, tool_calls=[("no\x1b[2Jtool", {}), ("pay", {"to": to})])
    server.validate = False
    child = terminal("chat", "-t", "tools.py:pay")

    shown = say(child, "Go", wait=QUESTION).replace("\r\n", "\n").partition("\n")[2].lstrip("\r")

    assert r"a\x1b]0;title\x07 bc\x08 \x9b2J" in shown
    assert all(c.isprintable() or c == "\n" for c in shown)
    assert "\ufe0f" not in shown
    assert json.loads(shown.partition("\npay ")[2].removesuffix("Allow pay")) == {"to": to}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_turn_that_ran_a_tool_is_saved(terminal, server, number):
    server.reply(tool_calls=[("pay_slowly", {"to": "ann"})])
    child = terminal("chat", "-t", "tools.py:pay_slowly", "--session", "chat.json")
    say(child, "Pay", wait=QUESTION)
    say(child, "y", wait="waiting for the receipt")

    child.kill(number)
    if number == signal.SIGINT:
        child.expect_exact("its tool calls stay")
        child.expect_exact(PROMPT)
        assert texts() == ["Pay", "", "interrupted, outcome unknown"]
        child.sendeof()
    child.expect_exact("waiting for a tool")
    child.sendintr()
    child.expect(pexpect.EOF, timeout=30)

    assert texts() == ["Pay", "", "interrupted, outcome unknown"]
    assert child.wait() == 130


def test_a_paused_agent_is_taken_up_and_its_file_is_held(terminal, espy, server):
    @tool
    def pay(to: str):
        raise AssertionError

    server.reply(tool_calls=[("pay", {"to": "ann"})])
    server.reply("Paid up.")
    agent = Agent(None, "openai-chat:test", tools=[pay], listeners=[(ToolStart, ToolStart.pause)])
    with pytest.raises(Paused):
        agent.ask_sync("Pay")
    agent.save("chat.json")

    child = terminal("chat", "-t", "tools.py:pay", "--session", "chat.json", wait=QUESTION)

    assert "Paid up." in say(child, "y")
    assert paid() == ["ann"]
    assert "in use by another process" in espy("chat", "--session", "chat.json").err


def test_ask_can_confirm_too(terminal, server):
    server.reply(tool_calls=[("pay", {"to": "ann"})])
    server.reply("Paid up.")

    child = terminal("ask", "Pay", "-t", "tools.py:pay", "--confirm", wait=QUESTION)

    assert say(child, "y", wait=pexpect.EOF).count("Paid up.") == 1
    assert paid() == ["ann"]


def test_a_session_resumes_with_its_system_prompt_model_and_image(espy, server, home, monkeypatch):
    (home / "dot.png").write_bytes(PNG)
    (home / "chat.json").touch()
    server.respond = lambda request: f"Reply {len(server.requests)}"

    first = espy("chat", "--session", "chat.json", "-s", "Be terse.", "--image", "dot.png", stdin=b"a\nb\n")
    monkeypatch.setenv("ESPY_MODEL", "openai-chat:another")
    second = espy("chat", "--session", "chat.json", stdin=b"c\n/exit\nd\n")

    assert (first.out, second.out) == ("Reply 1\nReply 2\n", "Reply 3\n")
    assert texts() == ["a", "Reply 1", "b", "Reply 2", "c", "Reply 3"]
    body = server.requests[-1].body
    assert (body["model"], body["messages"][0]["content"]) == ("test", "Be terse.")
    assert json.dumps(body).count("data:image/png") == 1
    saved = (home / "chat.json").read_text()
    assert KEY not in saved
    assert server.root not in saved


def test_a_store_keeps_each_conversation_apart(espy, server):
    server.respond = lambda request: f"{len(request.messages)} messages"
    assert espy("chat", "--store", "chat.db", stdin=b"a\nb\n").out == "1 messages\n3 messages\n"
    assert espy("chat", "--store", "chat.db", "--conversation", "work", stdin=b"c\n").out == "1 messages\n"
    resumed = espy("chat", "--store", "chat.db", stdin=b"d\n")
    assert resumed.out == "5 messages\n"
    assert "resumed 4 messages" in resumed.err
    assert "Add --store" in espy("chat", "--conversation", "work").err


def test_a_session_with_a_private_server_needs_its_model_again(espy, server, monkeypatch):
    server.reply("ok")
    espy("chat", "--session", "chat.json", stdin=b"a\n")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("ESPY_MODEL")

    done = espy("chat", "--session", "chat.json")

    assert done.status == 1
    assert "choose a model with -m" in done.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("My notes", "not an espy agent"),
        ('{"name": "package"}', "not an espy agent"),
        ('{"format":"espy-journal","version":1}\n{}\n', "It is an espy journal"),
        ('{"format": "espy-agent", "version": 99}', "newer espy"),
        ('{"format": "espy-agent", "version": 1, "messages": [', "damaged"),
    ],
)
def test_a_file_that_is_not_a_session_is_never_overwritten(espy, server, content, message):
    Path("chat.json").write_text(content)

    done = espy("chat", "--session", "chat.json", stdin=b"hi\n")

    assert (done.status, len(done.said), server.requests) == (1, 1, [])
    assert message in done.err
    assert Path("chat.json").read_text() == content


def test_a_piped_chat_stops_at_its_first_error(espy, server):
    server.reply("ok")
    server.error(400, "No")

    done = espy("chat", "--session", "chat.json", stdin=b"a\nb\nc\n")

    assert (done.status, len(server.requests), texts()) == (1, 2, ["a", "ok"])
