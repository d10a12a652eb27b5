import json
from pathlib import Path

import pytest

from espy.cli import main
from tests.observe.runs import SAMPLE

HEADER = '{"format":"espy-trace","version":1}\n'


def trace_of(*records):
    return HEADER + "".join(
        json.dumps({"id": "a", "time": 1, "name": "x", **each}) + "\n" for each in records
    )


@pytest.fixture(autouse=True)
def folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.write_bytes(SAMPLE.read_bytes())


@pytest.mark.parametrize(("options", "page"), [([], "run.html"), (["-o", "page.html"], "page.html")])
def test_it_writes_one_file_and_says_which(options, page, capsys):
    assert main(["view", "run.jsonl", *options]) == 0
    assert capsys.readouterr() == ("", f"espy: wrote {page}\n")
    assert {each.name for each in Path().iterdir()} == {"run.jsonl", page}
    assert "Oslo is mild." in Path(page).read_text(encoding="utf-8")


def test_a_field_added_later_is_passed_over(path):
    path.write_text(trace_of({"type": "action", "name": "kept_action", "novelty": 1}))
    assert main(["view", "run.jsonl"]) == 0
    assert "kept_action" in Path("run.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("content", "arguments", "said"),
    [
        (None, ["missing.jsonl"], "missing.jsonl: No such file"),
        (None, ["."], ".: Is a directory"),
        (None, ["run.jsonl", "-o", "run.jsonl"], "would replace the trace"),
        (None, ["run.jsonl", "-o", "nowhere/page.html"], "nowhere/page.html: No such file"),
        ("hello\n", ["run.jsonl"], "run.jsonl is not an espy trace"),
        (HEADER.replace("1", "9"), ["run.jsonl"], "from a newer espy"),
        (HEADER + "{\n{}\n", ["run.jsonl"], "damaged at line 2"),
        (trace_of({"type": "End"}), ["run.jsonl"], "record 1 after the header has the unknown type 'End'"),
        (trace_of({"type": "action", "time": "noon"}), ["run.jsonl"], "has no valid 'time'"),
        (trace_of({"type": "action", "args": {"$ref": "gone"}}), ["run.jsonl"], "refers to 'gone'"),
        (trace_of({"type": "model", "messages": [["a", 0, 1]]}), ["run.jsonl"], "no earlier record holds"),
        (trace_of({"type": "action", "args": float("nan")}), ["run.jsonl"], "run.jsonl is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_error_is_one_line_and_changes_nothing(content, arguments, said, path, capsys):
    if content is not None:
        path.write_text(content)
    Path("run.html").write_text("The older page")
    before = {each: each.read_bytes() for each in Path().iterdir()}

    assert main(["view", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("espy: error: ")
    assert said in line
    assert {each: each.read_bytes() for each in Path().iterdir()} == before


@pytest.mark.parametrize("sample", ["agent-v1.json", "journal-v1.jsonl", "trace-v1.jsonl", "index-v1.db"])
def test_a_page_replaces_nothing_that_espy_stored(sample, capsys):
    Path("kept").write_bytes(data := (SAMPLE.parent / sample).read_bytes())
    assert main(["view", "run.jsonl", "-o", "kept"]) == 1
    assert Path("kept").read_bytes() == data and "Name another file" in capsys.readouterr().err
