import subprocess

import pytest

from tests.cli.test_chat import PROMPT, leave, say, terminal  # noqa: F401
from tests.loopback import Reply
from tests.workspace.helpers import fill, needs_sandbox

pytestmark = needs_sandbox
CHECK = ["--workspace", "repo", "--check", "grep good app.txt"]


@pytest.fixture
def app(home):
    return fill(home / "repo", {"app.txt": "broken é\r\n"}) / "app.txt"


def edits(server, *words):
    """Each attempt puts the next of these words in the file."""
    words = iter(words)

    def respond(request):
        if request.messages[-1]["role"] == "tool":
            return "I changed it."
        return Reply(tool_calls=[("write_file", {"path": "app.txt", "content": f"{next(words)} é\n"}, "c1")])

    server.respond = respond


def test_stdout_has_only_the_patch_of_the_attempt_that_passed(espy, server, app):
    edits(server, "bad", "good", "bad")
    done = espy("ask", *CHECK, "--tries", "4", "Fix it.")
    assert (done.status, app.read_text()) == (0, "broken é\n")
    assert "espy: attempt 1: failed the check, with status 1" in done.said and "I changed it." in done.said
    assert "attempt 2: write_file" in done.err and "attempt 4" not in done.err
    subprocess.run(["git", "apply"], input=done.out.encode(), cwd=app.parent, check=True, capture_output=True)
    assert app.read_bytes() == "good é\r\n".encode()


def test_apply_writes_it(espy, server, app):
    edits(server, "good")
    assert espy("ask", "--workspace", "repo", "--apply", "Fix it.").out.startswith("diff --git")
    assert app.read_text() == "good é\n"


def test_if_no_attempt_passes_the_status_is_1_and_nothing_is_printed_or_written(espy, server, app):
    edits(server, "bad", "good")
    done = espy("ask", *CHECK, "--tries", "2", "--apply", "--read-only", "*.txt", "Fix it.")
    assert (done.status, done.out, app.read_text()) == (1, "", "broken é\n")
    assert done.said[-1] == "espy: no attempt passed, so there is no patch."


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--check", "true"], "Name a folder with --workspace"),
        (["--workspace", "repo", "--tries", "2"], "--check"),
        (["--workspace", "nowhere"], "'nowhere' is not one"),
        ([*CHECK, "--vote", "3"], "--vote"),
    ],
)
def test_bad_arguments_cost_nothing(espy, server, app, arguments, said):
    done = espy("ask", *arguments, "Fix it.")
    assert done.status != 0 and said in done.err and server.requests == []


def test_a_chat_shows_undoes_and_applies_its_changes(server, app, terminal):  # noqa: F811
    edits(server, "first", "second", "third")
    child = terminal("chat", "--workspace", "repo")
    say(child, "One.")
    say(child, "Two.")
    assert "+second" in say(child, "/diff")
    say(child, "/undo")
    assert "+first" in say(child, "/diff") and app.read_text() == "broken é\n"
    assert "1 file" in say(child, "/apply") and app.read_text() == "first é\n"
    assert "no turn to take back" in say(child, "/undo")
    say(child, "Three.")
    assert "Two." not in str(server.requests[-1].messages)
    assert "were not applied" in say(child, "/exit")
    assert leave(child) == 0 and app.read_text() == "first é\n"


def test_a_session_keeps_changes_that_were_not_applied(espy, server, app):
    edits(server, "good")
    chat = ["chat", "--workspace", "repo", "--session", "chat.json"]
    espy(*chat, stdin=b"Fix it.\n")
    assert "+good" in espy(*chat, stdin=b"/diff\n").out
