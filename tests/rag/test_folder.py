import os
from contextlib import suppress

import pytest

from espy import ProviderError, run_together
from espy.rag import Index
from tests.rag.embedders import Bag

TEXT = "# Café\n\nThe naïve cat sleeps.\n"


@pytest.fixture
def notes(tmp_path):
    for name in ("a.md", "deep/B.TXT", "picture.png", ".hidden.md", ".git/c.md"):
        file = tmp_path / "notes" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"text of {name}")
    return tmp_path / "notes"


async def test_a_folders_text_files_are_added_with_progress(notes):
    bag, steps = Bag(), []
    index = Index(":memory:", bag)
    added = await index.add_folder(notes, progress=lambda *step: steps.append(step))
    assert added == await index.sources() == ["notes/a.md", "notes/deep/B.TXT"]
    assert steps == [(1, 2, "notes/a.md"), (2, 2, "notes/deep/B.TXT")]
    assert bag.batches == [["text of a.md", "text of deep/B.TXT"]]


async def test_adding_a_folder_again_does_only_what_changed(notes):
    index = Index(":memory:", Bag())
    await index.add("mine", source="other/x.md")
    await index.add_folder(notes)
    assert await index.add_folder(f"{notes}/deep/..") == []
    (notes / "a.md").write_text("changed")
    (notes / "deep/B.TXT").unlink()
    assert await index.add_folder(notes) == ["notes/a.md"]
    assert "notes/deep/B.TXT" in await index.sources()
    await index.add_folder(notes, prune=True)
    assert await index.sources() == ["notes/a.md", "other/x.md"]


async def test_an_interrupted_folder_goes_on_where_it_stopped(tmp_path):
    class Flaky(Bag):
        async def embed(self, texts):
            vectors = await super().embed(texts)
            if len(self.batches) == 2:
                raise ProviderError("down")
            return vectors

    for n in range(150):
        (tmp_path / f"{n:03}.md").write_text(f"note {n}")
    index = Index(":memory:", Flaky())
    with pytest.raises(ProviderError):
        await index.add_folder(tmp_path, prefix="")
    assert await index.add_folder(tmp_path, prefix="") == [f"{n}.md" for n in range(128, 150)]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", " \t\n").encode(),
        TEXT.replace("é", "e\u0301").encode(),
    ],
)
async def test_a_file_gives_the_same_text_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.md").write_bytes(data)
    index = Index(":memory:")
    await index.add_folder(tmp_path)
    assert [passage.text for passage in await index.search("cafe")] == [TEXT.strip()]


async def test_an_old_encoding_is_named_and_not_guessed(tmp_path):
    (tmp_path / "a.md").write_bytes(TEXT.encode("cp1252"))
    index = Index(":memory:")
    with pytest.warns(UserWarning, match="a.md: byte 5 is not utf-8.*encoding="):
        assert await index.add_folder(tmp_path) == []
    await index.add_folder(tmp_path, encoding="cp1252")
    assert (await index.search("cat"))[0].text == TEXT.strip()


def huge(file):
    file.touch()
    os.truncate(file, 2**26)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda file: file.write_bytes(b"PK\3\4\0\0"), "not text"),
        (lambda file: file.symlink_to("missing"), "not a regular file"),
        (lambda file: file.symlink_to("../outside.md"), "outside the folder"),
        (os.mkfifo, "not a regular file"),
        (huge, "32 MiB"),
    ],
)
async def test_an_unreadable_file_is_skipped_and_keeps_its_old_text(notes, spoil, words):
    index = Index(":memory:")
    await index.add_folder(notes)
    (notes.parent / "outside.md").write_text("private")
    (notes / "a.md").unlink()
    spoil(notes / "a.md")
    (notes / "z.md").write_text("new")
    with pytest.warns(UserWarning, match=f"Skipped notes/a.md: .*{words}"):
        assert await index.add_folder(notes, prune=True) == ["notes/z.md"]
    assert (await index.search("a.md"))[0].text == "text of a.md"


async def test_a_file_name_need_not_be_utf_8(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.md")).write_text("cat")
    index = Index(":memory:")
    [source] = await index.add_folder(tmp_path, prefix="")
    assert source.startswith("caf") and await index.remove(source)


async def test_a_wrong_folder_is_reported_and_prunes_nothing(notes):
    index = Index(":memory:")
    await index.add_folder(notes)
    with pytest.raises(FileNotFoundError, match="missing"):
        await index.add_folder(notes / "missing", prefix="notes/", prune=True)
    with pytest.raises(NotADirectoryError):
        await index.add_folder(notes / "a.md")
    with pytest.warns(UserWarning, match="no .html file"):
        await index.add_folder(notes, suffixes=".html", prune=True)
    assert len(await index.sources()) == 2


def tenants_folder(tmp_path, tenant):
    folder = tmp_path / tenant / "docs"
    folder.mkdir(parents=True)
    (folder / "plan.md").write_text(f"The plan of {tenant}.")
    return folder


async def test_another_folders_sources_are_never_replaced_unasked(tmp_path):
    index = Index(tmp_path / "index.db")
    await index.add_folder(tenants_folder(tmp_path, "acme"), metadata={"tenant": "acme"})
    second = tenants_folder(tmp_path, "bolt")
    with pytest.raises(ValueError, match=r"docs/plan.md from another folder.*prefix=.*replace=True"):
        await index.add_folder(second, metadata={"tenant": "bolt"})
    assert [each.text for each in await index.search("plan")] == ["The plan of acme."]
    await index.add_folder(second, metadata={"tenant": "bolt"}, replace=True)
    assert [each.text for each in await index.search("plan")] == ["The plan of bolt."]


async def test_pruning_leaves_another_folders_sources(tmp_path):
    index = Index(":memory:")
    await index.add_folder(tenants_folder(tmp_path, "acme"))
    second = tenants_folder(tmp_path, "bolt")
    (second / "plan.md").rename(second / "other.md")
    await index.add_folder(second, prune=True)
    assert await index.sources() == ["docs/other.md", "docs/plan.md"]


async def test_a_folder_that_has_moved_takes_its_sources_over_once(tmp_path):
    index = Index(tmp_path / "index.db")
    await index.add_folder(tenants_folder(tmp_path, "acme"))
    (tmp_path / "acme").rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="replace=True"):
        await index.add_folder(tmp_path / "moved/docs")
    assert await index.add_folder(tmp_path / "moved/docs", replace=True) == []
    assert await index.add_folder(tmp_path / "moved/docs") == []


async def test_a_source_with_no_recorded_folder_is_known_by_its_metadata(tmp_path):
    index = Index(":memory:")
    await index.add("The plan of acme.", "docs/plan.md", metadata={"tenant": "acme"})
    with pytest.raises(ValueError, match="with other metadata"):
        await index.add_folder(tenants_folder(tmp_path, "bolt"), metadata={"tenant": "bolt"})


async def test_of_two_folders_that_are_added_at_once_only_one_gets_a_source(tmp_path):
    index = Index(":memory:")
    added = []

    async def add(tenant):
        with suppress(ValueError):
            await index.add_folder(tenants_folder(tmp_path, tenant))
            added.append(f"The plan of {tenant}.")

    await run_together([lambda: add("acme"), lambda: add("bolt")])
    assert [each.text for each in await index.search("plan")] == added


async def test_every_kind_is_read_by_default_and_one_that_cannot_be_is_named(tmp_path):
    pytest.importorskip("lxml", reason="needs the docs extra")
    (tmp_path / "page.html").write_text("<p>A page.")
    (tmp_path / "old.doc").write_text("An old file.")
    with pytest.warns(UserWarning, match=r"Skipped old.doc: .*Save it as"):
        assert await Index(":memory:").add_folder(tmp_path, prefix="") == ["page.html"]
