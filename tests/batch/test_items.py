import csv
import io
import json

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from espy import Agent
from espy.batch import run_batch
from espy.testing import ScriptedModel
from tests.batch.jobs import results
from tests.batch.test_runner import echo, once

PEOPLE = [{"name": "Zoë", "note": "a, b; c"}, {"name": "007", "note": "two\nlines"}]
CLEAN = 'name,note\nZoë,"a, b; c"\n007,"two\nlines"\n'
LINES = '{"name": "Zoë", "note": "a, b; c"}\n{"name": "007", "note": "two\\nlines"}\n'

SAVED = {
    "clean.csv": CLEAN,
    "bom-crlf.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "blank-rows.csv": '\n\nname,note\n\nZoë,"a, b; c"\n,\n007,"two\nlines"\n  \n,',
    "semicolons.csv": 'name;note\nZoë;"a, b; c"\n007;"two\nlines"',
    "hint.csv": 'sep=;\nname;note\nZoë;"a, b; c"\n007;"two\nlines"\n',
    "spaces.csv": 'name , note\nZoë, "a, b; c"\n007, "two\nlines"\n',
    "empty-column.csv": 'name,note,\nZoë,"a, b; c",\n007,"two\nlines"\n',
    "tabs.tsv": 'name\tnote\nZoë\ta, b; c\n007\t"two\nlines"\n',
    "title.csv": f"Report\n\n{CLEAN}",
    "padded-titles.csv": f"Report,\nMarch 2026,\n,\n{CLEAN}",
    "title-semicolons.csv": 'Report, March\nname;note\nZoë;"a, b; c"\n007;"two\nlines"',
    "array.json": json.dumps(PEOPLE, indent=2),
    "one-line.json": "\ufeff" + json.dumps(PEOPLE),
    "lines.json": LINES,
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", " \r\n\r\n").rstrip(),
    "joined.jsonl": "\ufeff" + LINES.replace("\n", "\n\ufeff", 1),
}
BAD = {
    "cut.jsonl": (b'"a"\n\n{"b": \n', "line 3 is not JSON"),
    "text.jsonl": (b'"a"\nWhy?\n', "line 2 is not JSON.*double quotes"),
    "nan.jsonl": (b'"a"\nNaN\n', "line 2 is not a JSON value: it holds NaN"),
    "deep.jsonl": (b'"a"\n' + b"[" * 150 + b"]" * 150, "line 2 is nested more than 100"),
    "deeper.jsonl": (b'"a"\n' + b"[" * 100_000, "line 2 is nested more than 100"),
    "array.json": (b'[\n"a"\n"b"]', "line 3 is not JSON"),
    "latin.csv": ("q\na\nZoë\n".encode("cp1252"), "line 3 is not UTF-8.*--encoding"),
    "wide.csv": ("q\na\n".encode("utf-16"), "line 1 is not UTF-8"),
    "nul.csv": (b"q\na\0b\n", "line 2 has a NUL"),
    "long-row.csv": (b'a,b\n1,"x\ny"\n1,2,3\n', "line 4 has 3 cells, but the header has 2"),
    "short-row.csv": (b"a,b\n1,2\n1\n", "line 3 has 1 cell"),
    "index.csv": (b",q\nfirst,a\nsecond,b\n", "line 2 has a value in column 1"),
    "unnamed.csv": (b"a,\n1,2\n3,4\n", "line 2 has a value in column 2"),
    "commas.csv": (b"q\nHello, you\nHi, there\n", "line 2 has 2 cells"),
    "doubtful.csv": (b"\nReport\n\na; b\nc; d\n", "line 2 may be a title.*';'"),
    "twice.csv": (b"a,a\n1,2\n", "line 1 names the column 'a' twice"),
    "joined.csv": (b"a,b\n1,2\na,b\n", "line 3 repeats the header"),
    "quote.csv": (b'a,b\n1,2\n1,"x\n3,4\n', "line 3 is not valid CSV"),
    "book.xlsx": (b"PK", "Save it as CSV"),
}


@pytest.mark.parametrize("name", SAVED)
async def test_a_file_as_people_save_it_gives_the_clean_files_items(agent, out, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    await run_batch(echo, tmp_path / name, out, agent=agent)
    assert results(out) == PEOPLE
    assert (await run_batch(echo, PEOPLE, out, agent=agent)).succeeded == 2  # The same job.


@pytest.mark.parametrize("name", BAD)
async def test_a_bad_file_is_refused_with_its_line_before_anything_is_paid_for(agent, out, tmp_path, name):
    (source := tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(ValueError, match=BAD[name][1]):
        await run_batch(once, source, out, agent=agent)
    assert (agent.model.requests, list(tmp_path.iterdir())) == ([], [source])


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("Item;Price, EUR\nTea;1,50\n", [{"Item": "Tea", "Price, EUR": "1,50"}]),
        ("q\na; b\nc\n", [{"q": "a; b"}, {"q": "c"}]),
        ('q\n"a; b"\n"c; d"\n', [{"q": "a; b"}, {"q": "c; d"}]),
        ("sep=,\nq\na; b\nc; d\n", [{"q": "a; b"}, {"q": "c; d"}]),
        ("", []),
    ],
)
async def test_a_mark_inside_the_text_is_not_taken_for_the_separator(agent, out, tmp_path, text, items):
    (source := tmp_path / "in.csv").write_text(text)
    await run_batch(echo, source, out, agent=agent)
    assert results(out) == items


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
async def test_another_encoding_can_be_named(agent, out, tmp_path, encoding):
    (source := tmp_path / "in.csv").write_text(CLEAN, encoding=encoding)
    await run_batch(echo, source, out, agent=agent, encoding=encoding)
    assert results(out) == PEOPLE


async def test_a_long_cell_is_read_and_a_huge_line_is_refused(agent, out, tmp_path):
    (source := tmp_path / "in.csv").write_text("text\n" + "x" * 200_000)
    await run_batch(echo, source, out, agent=agent)
    assert results(out) == [{"text": "x" * 200_000}]

    source.write_text("text\n" + "x" * 2**25 + "x")
    with pytest.raises(ValueError, match="line 2 is over the limit of 32 MiB"):
        await run_batch(echo, source, out, agent=agent)


async def test_missing_files_and_python_values_that_are_not_json_are_named(agent, out, tmp_path):
    with pytest.raises(FileNotFoundError, match="no input file"):
        await run_batch(echo, tmp_path / "nothing.csv", out, agent=agent)
    with pytest.raises(ValueError, match="Item 1 is not a JSON value"):
        await run_batch(echo, [1, object()], out, agent=agent)


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl", reason="needs the `docs` extra").Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


async def test_a_workbooks_table_is_read_as_its_csv_would_be(agent, out, tmp_path):
    rows = [["Report"], [], [None, "name", "note"], [None, "Zoë", "a, b; c"], [], [None, "007", "two\nlines"]]
    await run_batch(echo, workbook(tmp_path / "a.xlsx", About=[["Notes"]], Items=rows), out, agent=agent)
    assert results(out) == PEOPLE


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"A": [["q", "a"], [1, "=A2+1"]]}, "row 2 has a formula with no saved result"),
        ({"A": [["q", "a"], [1, 2]], "B": [["q", "a"], [3, 4]]}, "a table in each of the sheets 'A', 'B'"),
    ],
)
async def test_a_workbook_is_not_guessed_at(agent, out, tmp_path, sheets, message):
    with pytest.raises(ValueError, match=message):
        await run_batch(echo, workbook(tmp_path / "a.xlsx", **sheets), out, agent=agent)


async def test_a_data_frame_gives_its_rows(agent, out):
    pandas = pytest.importorskip("pandas", reason="needs pandas")
    columns = {"id": [7, 8], "x": [0.1 + 0.2, None], "day": pandas.to_datetime(["2026-01-02", None])}
    await run_batch(echo, pandas.DataFrame(columns).set_index("id"), out, agent=agent)
    assert results(out) == [
        {"id": 7, "x": 0.1 + 0.2, "day": "2026-01-02T00:00:00"},
        {"id": 8, "x": None, "day": None},
    ]


cells = st.text(' ,;|"\t\n\u2028aé', max_size=6)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(cells.map("x{}".format), cells), max_size=4), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, table, separator):
    folder, text = tmp_path_factory.mktemp("csv"), io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("a", "b"), *table])
    (folder / "in.csv").write_bytes(text.getvalue().encode())
    agent = Agent(None, ScriptedModel([]))

    anyio.run(lambda: run_batch(echo, folder / "in.csv", folder / "out", agent=agent, progress=False))

    assert results(folder / "out") == [{"a": a, "b": b} for a, b in table]
