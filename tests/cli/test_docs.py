import pytest

from tests.cli.terminal import Terminal
from tests.documents.making import write_pdf

pytest.importorskip("pypdfium2", reason="needs the docs extra")

DOCS = ("--docs", "help", "--embedder", "none")


@pytest.fixture
def folder(home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    (home / "help").mkdir()
    (home / "help/shipping.md").write_text("# Shipping\n\nOrders take two days.")
    write_pdf(home / "help/terms.pdf", ["Cover", "Refunds take a week."])
    return home / "help"


@pytest.mark.filterwarnings("always:Skipped")
def test_it_answers_from_a_folder_and_lists_what_was_cited(espy, server, folder):
    write_pdf(folder / "scan.pdf", [""])
    server.reply("A week (terms.pdf).")
    done = espy("ask", "How long do refunds take?", *DOCS)
    assert (done.status, done.out) == (0, "A week (terms.pdf).\n")
    assert done.said == [
        "espy: warning: Skipped help/scan.pdf: it has no text layer, as a scan has none. "
        "Run OCR on it first.",
        "espy: indexed 2 files (2 new or changed, 0 removed), to search by words",
        "espy: sources:",
        "  help/terms.pdf, page 2",
    ]
    assert "Refunds take a week." in str(server.requests[0].messages)
    assert sorted(each.name for each in folder.iterdir()) == ["scan.pdf", "shipping.md", "terms.pdf"]


def test_a_second_run_embeds_only_what_changed_and_forgets_what_was_deleted(espy, server, folder):
    def ask():
        server.requests.clear()
        done = espy("ask", "refunds", "--docs", "help", "--embedder", "openai-chat:small")
        return done, [each.body["input"] for each in server.requests if "input" in each.body]

    server.respond = lambda request: "No idea."
    assert len(ask()[1][0]) == 3
    assert ask()[1] == [["refunds"]]
    (folder / "terms.pdf").unlink()
    (folder / "new.txt").write_text("Refunds have ended.")
    done, embedded = ask()
    assert embedded == [["Refunds have ended."], ["refunds"]]
    assert "(1 new or changed, 1 removed)" in done.said[0] and "cites none" in done.said[1]
    assert done.said[2:] == ["  help/new.txt", "  help/shipping.md: Shipping"]


def test_a_chats_follow_up_is_searched_as_a_whole_question_that_is_not_shown(espy, server, folder):
    for reply in ("Hello.", "When are orders shipped?", "Two days, says shipping.md."):
        server.reply(reply)
    done = espy("chat", *DOCS, stdin=b"Greetings\nAnd those?\n")
    assert done.out == "Hello.\nTwo days, says shipping.md.\n"
    assert "no passage" in done.said[1]
    assert done.said[2:] == ["espy: sources:", "  help/shipping.md: Shipping"]


def test_a_terminal_gets_a_progress_bar(server, folder):
    server.reply("A week.")
    child = Terminal("ask", "refunds", *DOCS)
    shown = child.read()
    status = child.wait()
    child.close()
    assert status == 0 and "indexing" in shown and "2/2" in shown


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--docs", "missing"), "missing is not one"),
        (("--docs", "help/terms.pdf"), "takes a folder"),
        (("--docs", "empty", "--embedder", "none"), "no document that can be read"),
        (("--embedder", "local"), "Name one with --docs"),
    ],
)
def test_a_wrong_folder_is_one_line_and_no_request(espy, server, folder, options, words):
    (folder.parent / "empty").mkdir()
    done = espy("ask", "Why?", *options)
    assert (done.status, server.requests) == (1, []) and words in done.said[-1]
