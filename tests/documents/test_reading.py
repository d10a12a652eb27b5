import datetime
import os
import pickle
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from espy.documents import DocumentError, Page, read_document
from tests.data import SHARED
from tests.documents.making import write_pdf, write_sheet, write_slides, write_word

pytest.importorskip("pypdfium2", reason="needs the docs extra")

PDFS = SHARED / "data/pdf"
needs_pdfs = pytest.mark.skipif(not PDFS.exists(), reason="needs ../shared/data/pdf")
MAKERS = {
    "pdf": lambda path: write_pdf(path, ["one", "two"]),
    "docx": write_word,
    "pptx": write_slides,
    "xlsx": lambda path: write_sheet(path, [["a", "b"], [1, 2]]),
}


def text_of(path, **options):
    return "\n\n".join(page.text for page in read_document(path, **options))


def html(tmp_path, source):
    (tmp_path / "a.html").write_bytes(source if isinstance(source, bytes) else source.encode())
    return tmp_path / "a.html"


def test_a_pdf_keeps_its_page_numbers_and_its_bookmarks_are_headings(tmp_path):
    pages = ["Cover\n1 Plans\nThere are two.", "", "# of seats\nis free."]
    path = write_pdf(tmp_path / "a.PDF", pages, [("Plans", 1), ("Seats", 3)])
    assert list(read_document(path)) == [
        Page("Cover\n\n# 1 Plans\n\nThere are two.", 1),
        Page("", 2),
        Page("## Seats\n\n    # of seats\nis free.", 3),
    ]


def test_threads_may_read_long_pdfs_at_once(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", [f"page {n}" for n in range(1, 206)])
    with ThreadPoolExecutor(4) as pool:
        readings = list(pool.map(lambda _: list(read_document(path)), range(4)))
    assert readings == [[Page(f"page {n}", n) for n in range(1, 206)]] * 4


@needs_pdfs
def test_real_pdfs_are_read_in_order_with_split_words_joined():
    first, _, last = read_document(PDFS / "multicolumn.pdf")
    assert "consectetuer adipiscing elit. Ut purus elit" in first.text
    assert "Austria 8.9 83,879 Vienna German\n" in last.text
    assert [page.number for page in read_document(PDFS / "pdflatex-4-pages.pdf")] == [1, 2, 3, 4]
    assert "Currency Rupia EUR (€)" in text_of(PDFS / "google-doc-document.pdf")


@needs_pdfs
@pytest.mark.parametrize(
    ("name", "cause"),
    [("libreoffice-writer-password.pdf", "password"), ("imagemagick-lzw.pdf", "no text layer")],
)
def test_a_real_pdf_that_cannot_be_read_is_named_with_its_cause(name, cause):
    with pytest.raises(DocumentError, match=f"{name}: .*{cause}") as raised:
        text_of(PDFS / name)
    assert pickle.loads(pickle.dumps(raised.value)).reason == raised.value.reason


def test_a_word_file_keeps_its_headings_and_tables(tmp_path):
    assert text_of(write_word(tmp_path / "a.docx")) == (
        "# Plans\n\n## Annual\n\nRefunds take thirty days for plan_b.\n\n    # of seats is free.\n\n"
        "| Tier | Code | Price |\n| --- | --- | --- |\n| Gold | 007 | a\\|b |\n| Gold | 008 | 9 |"
    )


def test_a_slide_is_a_page_with_its_notes_groups_and_tables(tmp_path):
    assert list(read_document(write_slides(tmp_path / "a.pptx"))) == [
        Page("# Roadmap\n\nShip in May.\nRest in June.\n\nNotes: Mention the zebra.", 1),
        Page("", 2),
        Page("# Slide 3\n\nGrouped walrus.\n\n| Team | Size |\n| --- | --- |\n| Core | 4 |", 3),
    ]


def test_a_spreadsheets_cells_read_as_they_were_typed(tmp_path):
    cells = [
        ("007", "General", "007"),
        (7, "000", "007"),
        (21340001, "00000\\-0000", "02134-0001"),
        (None, "General", ""),
        ("NA", "General", "NA"),
        (0, "General", "0"),
        (3.0, "General", "3"),
        (0.1 + 0.2, "General", "0.3"),
        (1e-7, "General", "0.0000001"),
        (123456789012345, "General", "123456789012345"),
        (1.5, "0.00", "1.50"),
        (1.239, "0.00", "1.239"),
        (0.07, "0%", "7%"),
        (1, "0%", "100%"),
        (0, "0%", "0%"),
        (5, '0" %"', "5 %"),
        (1200.5, '"$"#,##0.00', "$1200.50"),
        (-3, '"$"#,##0', "-$3"),
        (9, "#,##0.00\\ [$€-407]", "9.00 €"),
        (9, "[$-409]0", "9"),
        (-50, '0.00" Dr";0.00" Cr"', "50.00 Cr"),
        (-3, '_($* #,##0_);_($* \\(#,##0\\);_($* "-"_)', "-$3"),
        (2.5, '"HK$"0.0"M"', "HK$2.5M"),
        (1500, '$0,"K"', "$1500"),
        (7, '"INV-"0000', "INV-0007"),
        (0, '"Yes";;"No"', "No"),
        (True, "General", "TRUE"),
        (datetime.date(2026, 3, 1), "mm-dd-yy", "2026-03-01"),
        (datetime.datetime(2026, 3, 1, 9, 30), "m/d/yy h:mm", "2026-03-01 09:30"),
        (datetime.time(9, 0), "h:mm", "09:00"),
        ("two\nlines | here", "General", "two lines \\| here"),
    ]
    rows = [["Value", "End"], *([value, "x"] for value, _, _ in cells)]
    formats = {f"A{n}": code for n, (_, code, _) in enumerate(cells, 2)}
    lines = text_of(write_sheet(tmp_path / "a.xlsx", rows, formats)).splitlines()
    assert lines[4:] == [f"| {typed} | x |" for _, _, typed in cells]


def test_a_title_and_empty_rows_and_columns_do_not_hide_a_sheets_header(tmp_path):
    rows = [["Report"], [], [None, "Id", None, "Name"], [], [None, "007", None, "Bond"], [None, "008"]]
    assert text_of(write_sheet(tmp_path / "a.xlsx", rows)) == (
        "# Staff\n\nReport\n\n| Id | Name |\n| --- | --- |\n| 007 | Bond |\n| 008 |  |"
    )


def test_a_row_of_group_names_is_not_taken_for_the_header(tmp_path):
    rows = [["Who", None, "Pay"], ["Id", "Name", "Net", "Tax"], ["007", "Bond", 1, 2]]
    assert text_of(write_sheet(tmp_path / "a.xlsx", rows)).startswith("# Staff\n\nWho Pay\n\n| Id | Name |")


def test_html_keeps_what_a_reader_sees(tmp_path):
    source = """<title>Help</title><style>p {}</style><nav>Home</nav><script>hidden()</script><!-- note -->
    <table><tr><td><h2>Fees &amp; <b>costs</b></h2><p>See <a href="https://example.com">this</a>.
    <table><caption>Prices</caption><tr><th>Plan<th colspan=2>Cost
    <tr><td rowspan=2>A<td>1<td>2<tr><td>3<td>4</table>
    </table><img alt="A chart" src="data:image/png;base64,AAAA"><pre># a comment</pre>"""
    assert text_of(html(tmp_path, source)) == (
        "# Help\n\n[navigation]\n\n## Fees & costs\n\nSee this.\n\n"
        "Prices\n\n| Plan | Cost | Cost |\n| --- | --- | --- |\n"
        "| A | 1 | 2 |\n| A | 3 | 4 |\n\nA chart\n\n```\n# a comment\n```"
    )


@pytest.mark.parametrize(
    "data",
    [
        "<p>café €".encode(),
        b"<p>caf&eacute;&nbsp;&euro;",
        "<p>café €".encode("utf-8-sig"),
        "<p>café €".encode("utf-16"),
        '<meta charset="windows-1252"><p>café €'.encode("cp1252"),
        '<?xml version="1.0" encoding="utf-8"?>\r\n<html><p>café €</p></html>'.encode(),
    ],
)
def test_html_gives_the_same_text_however_it_was_saved(tmp_path, data):
    assert text_of(html(tmp_path, data)) == "café €"


def test_an_undeclared_old_encoding_is_named_and_not_guessed(tmp_path):
    path = html(tmp_path, "<p>café".encode("cp1252"))
    with pytest.raises(DocumentError, match="byte 6 is not utf-8"):
        text_of(path)
    assert text_of(path, encoding="cp1252") == "café"


@pytest.mark.parametrize("suffix", MAKERS)
def test_a_damaged_file_is_named_and_never_raises_another_error(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    data = MAKERS[suffix](path).read_bytes()
    for spoiled in (b"", b"Plain text.", data[: len(data) // 2]):
        path.write_bytes(spoiled)
        with pytest.raises(DocumentError, match=f"a.{suffix}: it is damaged"):
            text_of(path)
    rng = random.Random(0)
    refused = 0
    for _ in range(10):
        place = rng.randrange(len(data))
        path.write_bytes(data[:place] + rng.randbytes(200) + data[place + 200 :])
        try:
            text_of(path)
        except DocumentError:
            refused += 1
    assert refused


def unpacking_to(name, size):
    def make(path):
        with zipfile.ZipFile(path, "w") as package:
            package.writestr(name, "x")
            package.getinfo(name).file_size = size

    return make


def sparse(size):
    def make(path):
        path.touch()
        os.truncate(path, size)

    return make


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", sparse(2**28 + 1), "268,435,457 bytes, over the limit of 256 MiB"),
        ("a.html", sparse(2**26 + 1), "over the limit of 64 MiB"),
        ("a.pptx", unpacking_to("ppt/media/a.png", 2**30), "unpacks to 1,073,741,824 bytes"),
        ("a.docx", unpacking_to("word/document.xml", 2**27), "XML unpacks to .* 64 MiB"),
        ("a.xlsx", lambda path: path.write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600)), "password"),
        ("a.pdf", lambda path: write_pdf(path, [""] * 20_001), "20,001 pages"),
        ("a.html", lambda path: path.write_text("<div>" * 5000 + "deep"), "nested too deeply"),
        (
            "a.html",
            lambda path: path.write_text("<table><tr><td colspan=9999 rowspan=9999>" + "<tr>" * 999),
            "cells",
        ),
        ("a.pdf", os.mkfifo, "not a regular file"),
        ("a.doc", Path.touch, "does not end in one of .pdf"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, name, make, cause):
    make(tmp_path / name)
    with pytest.raises(DocumentError, match=cause):
        text_of(tmp_path / name)
