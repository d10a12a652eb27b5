import os
import re

import pytest

from espy import ToolError
from espy.toolkits import Files
from tests.documents.making import write_pdf, write_word
from tests.toolkits.servers import named


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "root"
    (root / "notes").mkdir(parents=True)
    (root / "notes" / "plan.md").write_text("# Plan\nMeet at the café.\nBring (maps).\n", encoding="utf-8")
    (root / "a.txt").write_text("alpha\n")
    (root / ".env").write_text("KEY=private")
    (tmp_path / "root-beside").mkdir()
    (tmp_path / "root-beside" / "secret.txt").write_text("private")
    (root / "link.txt").symlink_to(tmp_path / "root-beside" / "secret.txt")
    (root / "linked").symlink_to(tmp_path / "root-beside")
    (root / "dangling").symlink_to(tmp_path / "root-beside" / "new.txt")
    (root / "loop").symlink_to(root / "loop")
    return root


def tools(root, **options):
    return {each.name.partition("_")[0]: each for each in Files(root, **options).tools}


async def test_it_lists_reads_and_searches(root):
    kit = tools(root)
    assert await kit["list"].run({}) == "a.txt (6 bytes)\nnotes/"
    assert await kit["read"].run({"path": "notes/plan.md", "line": 3}) == "Bring (maps).\n"
    assert await kit["read"].run({"path": str(root / "a.txt")}) == "alpha\n"
    assert await kit["search"].run({"text": "CAFÉ"}) == "notes/plan.md:2: Meet at the café."
    assert await kit["search"].run({"text": "(maps"}) == "notes/plan.md:3: Bring (maps)."
    assert await kit["search"].run({"glob": "**/*.md"}) == "notes/plan.md"


def test_it_writes_only_when_asked_and_only_reading_is_repeatable(root):
    assert set(tools(root)) == {"list", "read", "search"}
    assert [each.name for each in Files(root, write=True).tools if not each.repeatable] == ["write_file"]


def test_writing_makes_folders_and_keeps_a_files_mode(root):
    write = named(Files(root, write=True).tools, "write_file")
    (root / "a.txt").chmod(0o750)
    assert write("new/b.txt", "é").startswith("Created")
    assert write("a.txt", "beta").startswith("Replaced")
    assert (root / "new" / "b.txt").read_bytes() == "é".encode()
    assert ((root / "a.txt").read_text(), (root / "a.txt").stat().st_mode & 0o777) == ("beta", 0o750)
    with pytest.raises(ToolError, match="is a folder"):
        write("notes", "x")
    assert not list(root.rglob("*.tmp"))


@pytest.mark.parametrize(
    "path",
    [
        "..",
        "../root-beside/secret.txt",
        "notes/../../root-beside/secret.txt",
        "missing/../link.txt",
        "link.txt",
        "linked/secret.txt",
        "linked/new.txt",
        "dangling",
        "loop/../link.txt",
        "loop/../linked/secret.txt",
        "{beside}/secret.txt",
        ".env",
    ],
)
def test_nothing_outside_the_root_or_hidden_is_touched(root, path):
    beside = root.parent / "root-beside"
    path, kit = path.format(beside=beside), tools(root, write=True)
    for name, arguments in {
        "list": [path],
        "read": [path],
        "search": ["private", path],
        "write": [path, "x"],
    }.items():
        with pytest.raises(ToolError, match="Refused"):
            kit[name](*arguments)
    assert {each.name: each.read_text() for each in beside.iterdir()} == {"secret.txt": "private"}


def test_a_search_follows_no_link_out_and_hidden_files_can_be_allowed(root):
    (root / "notes" / "up").symlink_to(root)
    assert tools(root)["search"]("private") == "No matches."
    assert tools(root, hidden=True)["search"]("private") == ".env:1: KEY=private"
    assert tools(root)["read"]("notes/up/a.txt") == "alpha\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text("one\ncafé\n", encoding=encoding, newline=newline)
    assert tools(tmp_path)["read"]("a.txt") == "one\ncafé\n"
    assert tools(tmp_path)["search"]("café") == "a.txt:2: café"


def test_a_search_sees_through_pasted_spaces_and_separate_accents(tmp_path):
    (tmp_path / "a.txt").write_text("the\u00a0cafe\u0301", encoding="utf-8")
    assert tools(tmp_path)["search"]("the café") == "a.txt:1: the café"


def test_what_is_not_text_is_refused_and_a_search_says_what_it_skipped(root):
    (root / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    (root / "program").write_bytes(b"\x7fELF\x02\x01\0\0")
    (root / "movie.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    (root / "table.bin").write_bytes(b"\x03\0abcdef")
    (root / "old.txt").write_bytes("café".encode("cp1252"))
    with (root / "huge.log").open("wb") as file:
        file.truncate(2**30)
    os.mkfifo(root / "pipe")
    reasons = dict.fromkeys(["picture.png", "program", "movie.mp4", "table.bin"], "binary")
    reasons |= {"old.txt": "UTF-8", "huge.log": "limit of 32 MiB", "pipe": "not a regular file"}
    reasons |= {
        "notes": "is a folder",
        "nothing": "does not exist",
        "a\0": "not a valid path",
        "a.txt/b": "Cannot",
    }
    for path, reason in reasons.items():
        with pytest.raises(ToolError, match=reason) as refusal:
            tools(root)["read"](path)
        assert str(root) not in str(refusal.value)
    assert tools(root)["search"]("alpha").startswith("a.txt:1: alpha\n[Skipped 7 ")


def test_a_long_file_is_read_whole_by_following_the_notes(tmp_path):
    text = "x" * 250 + "\n" + "line\n" * 30
    (tmp_path / "long.txt").write_text(text)
    read, pieces, offset = tools(tmp_path, max_chars=100)["read"], [], 0
    while note := re.search(r"\n\[Cut .*offset=(\d+)\.\]$", result := read("long.txt", offset=offset)):
        pieces.append(result[: note.start()])
        offset = int(note[1])
    assert "".join(pieces) + result == text
    assert len(pieces) == 4


def test_listings_and_searches_are_bounded_and_say_so(tmp_path):
    for number in range(50):
        (tmp_path / f"{number}.txt").write_text("x" * 5000 + " needle\n")
    kit = tools(tmp_path, max_chars=300)
    for result in (kit["list"](), kit["search"]("needle")):
        assert "[Cut after 300 of over" in result
        assert len(result) < 420
    assert "x needle" in kit["search"]("needle")
    assert "[Stopped after" in tools(tmp_path, timeout=1e-9)["search"]("needle")


def test_a_missing_root_fails_at_once(tmp_path):
    with pytest.raises(ValueError, match="existing folder"):
        Files(tmp_path / "nowhere")


async def test_documents_are_read_and_searched_but_never_overwritten(tmp_path):
    pytest.importorskip("pypdfium2", reason="needs the docs extra")
    write_pdf(tmp_path / "terms.pdf", ["Cover", "Refunds take a week."])
    write_word(tmp_path / "plans.docx")
    write_pdf(tmp_path / "scan.pdf", [""])
    (tmp_path / "~$plans.docx").write_text("lock")
    (tmp_path / "page.html").write_text("<p>Hello</p>")
    files = tools(tmp_path, write=True)

    assert (
        await files["read"].run({"path": "terms.pdf"}) == "[Page 1]\nCover\n\n[Page 2]\nRefunds take a week."
    )
    assert await files["read"].run({"path": "page.html"}) == "<p>Hello</p>"
    assert (await files["search"].run({"text": "refunds"})).splitlines() == [
        "plans.docx:5: Refunds take thirty days for plan_b.",
        "terms.pdf:5: Refunds take a week.",
        "[Skipped 1 that could not be read as text: scan.pdf]",
    ]
    with pytest.raises(ToolError, match=r"Cannot read scan\.pdf: it has no text layer"):
        await files["read"].run({"path": "scan.pdf"})
    with pytest.raises(ToolError, match="would destroy it"):
        await files["write"].run({"path": "plans.docx", "content": "text"})
    write_pdf(tmp_path / "scan.pdf", ["Now with text."])
    assert "Now with text." in await files["read"].run({"path": "scan.pdf"})
