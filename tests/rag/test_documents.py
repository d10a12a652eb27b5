import subprocess
import sys

import pytest

from espy.documents import SUFFIXES, DocumentError
from espy.rag import Index
from tests.documents.making import write_pdf, write_sheet, write_slides, write_word
from tests.rag.embedders import Bag

pytest.importorskip("pypdfium2", reason="needs the docs extra")


async def test_a_pdfs_passage_has_its_page_heading_and_metadata(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", ["Terms\nRead these.", "", "# of refunds: one."], [("Terms", 1)])
    index = Index(":memory:")
    assert await index.add_file(path, metadata={"tenant": "acme"}) == 2
    [found] = await index.search("refunds")
    assert (found.text, found.source) == ("# of refunds: one.", str(path))
    assert (found.page, found.heading, found.metadata) == (3, ("Terms",), {"tenant": "acme"})


async def test_a_late_row_of_a_sheet_comes_with_the_header(tmp_path):
    rows = [["Id", "Note", "Name"], *([f"{n:03}", None, f"agent{n}"] for n in range(200))]
    index = Index(":memory:", chunk_size=200)
    await index.add_file(write_sheet(tmp_path / "a.xlsx", rows), source="staff")
    [found] = await index.search("agent77")
    assert found.text.startswith("| Id | Note | Name |\n") and "| 077 |  | agent77 |" in found.text
    assert (found.source, found.heading, found.page) == ("staff", ("Staff",), None)


async def test_a_folders_bad_files_are_reported_and_the_rest_is_indexed(tmp_path):
    write_word(tmp_path / "plans.docx")
    write_slides(tmp_path / "talk.pptx")
    write_pdf(tmp_path / "scan.pdf", [""])
    (tmp_path / "broken.xlsx").write_text("junk")
    (tmp_path / "~$plans.docx").write_text("lock")
    (tmp_path / "notes.md").write_text("A note.")
    index = Index(":memory:")
    assert await index.add_folder(tmp_path, prefix="", suffixes=[".md"]) == ["notes.md"]
    with pytest.warns(UserWarning) as warned:
        added = await index.add_folder(tmp_path, prefix="", suffixes=SUFFIXES, metadata={"tenant": "a"})
    assert added == ["plans.docx", "talk.pptx"]
    assert [str(each.message)[:34] for each in warned] == [
        "Skipped broken.xlsx: it is damaged",
        "Skipped scan.pdf: it has no text l",
    ]
    [found] = await index.search("walrus", where={"tenant": "a"})
    assert (found.source, found.page, found.heading) == ("talk.pptx", 3, ("Slide 3",))


async def test_a_file_that_cannot_be_read_raises_and_keeps_its_old_text(tmp_path):
    index = Index(":memory:")
    path = write_pdf(tmp_path / "a.pdf", ["old"])
    await index.add_file(path)
    path.write_text("junk")
    with pytest.raises(DocumentError, match=r"a\.pdf: it is damaged"):
        await index.add_file(path)
    with pytest.raises(FileNotFoundError, match="missing"):
        await index.add_file(tmp_path / "missing.pdf")
    assert [each.text for each in await index.search("old")] == ["old"]


async def test_only_the_pages_that_changed_are_embedded_again(tmp_path):
    bag = Bag(width=499)
    index = Index(":memory:", bag)
    await index.add_file(write_pdf(tmp_path / "a.pdf", ["cat", "owl"]))
    assert await index.add_file(tmp_path / "a.pdf") == 2
    await index.add_file(write_pdf(tmp_path / "a.pdf", ["dog", "owl", "cat"]))
    assert bag.batches == [["cat", "owl"], ["dog"]]
    assert [(await index.search(query))[0].page for query in ("puppy", "kitten")] == [1, 3]


def test_without_the_extra_each_document_in_a_folder_names_it(tmp_path):
    write_pdf(tmp_path / "a.pdf", ["text"])
    (tmp_path / "b.html").write_text("<p>cat</p>")
    program = """
import sys
sys.modules["pypdfium2"] = sys.modules["bs4"] = None
import anyio
from espy.rag import Index
index = Index(":memory:")
print(anyio.run(index.add_folder, "."))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "[]\n"
    assert "b.html: Reading HTML needs the 'docs' extra" in done.stderr
    assert "a.pdf: Reading PDF needs the 'docs' extra" in done.stderr
