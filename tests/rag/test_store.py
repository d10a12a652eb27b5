import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from espy import StorageError
from espy.rag import Index
from tests.helpers import bytes_in
from tests.rag.embedders import Bag

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(ROOT / "tests/samples/index-v1.db", tmp_path))


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


async def test_a_version_1_index_opens_and_is_not_changed_by_a_search(path):
    before, index = path.read_bytes(), Index(path, Bag())
    assert await index.sources() == ["cats.md", "dogs.md", "退款.md"]
    assert (await index.search("kitten"))[0].text == "The cat sleeps."
    assert (await index.search("退款"))[0].source == "退款.md"
    assert path.read_bytes() == before
    await index.add("A dog digs.", source="cats.md")
    assert "The cat sleeps." not in [passage.text for passage in await index.search("cat")]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "embedder", "words"),
    [
        (lambda path: None, Bag("other"), "made with bag but opened with other"),
        (lambda path: run_sql(path, "PRAGMA user_version = 4"), Bag(), "version 4 index, from a newer espy"),
        (lambda path: run_sql(path, "PRAGMA application_id = 0"), Bag(), "not an espy index"),
        (lambda path: path.write_text("My notes.\n" * 50), None, "not an espy index"),
        (lambda path: path.write_text("x"), None, "not an espy index"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), Bag(), "damaged"),
        (lambda path: (path.unlink(), Index(path).close()), Bag(), "made with no embedder"),
    ],
)
def test_a_file_that_does_not_fit_is_left_unchanged(path, spoil, embedder, words):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=words) as raised:
        Index(path, embedder)
    assert raised.value.path == str(path)
    assert path.read_bytes() == before


async def test_vectors_of_another_length_are_refused(path):
    before, index = path.read_bytes(), Index(path, Bag(width=8))
    with pytest.raises(StorageError, match="vectors of 64 numbers"):
        await index.add("text", source="cats.md")
    with pytest.raises(StorageError, match="vectors of 64 numbers"):
        await index.search("cat")
    assert path.read_bytes() == before


async def test_without_its_embedder_an_index_can_be_searched_but_not_added_to(path):
    index = Index(path)
    assert [passage.source for passage in await index.search("cat")] == ["cats.md"]
    with pytest.raises(StorageError, match="made with bag"):
        await index.add("text", source="cats.md")


async def test_a_damaged_vector_is_reported(path):
    run_sql(path, "UPDATE vectors SET vector = x'00' WHERE id = 1")
    with pytest.raises(StorageError, match="damaged"):
        await Index(path, Bag()).search("cat")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StorageError, match=r"nowhere.*folder that exists"):
        Index(tmp_path / "nowhere" / "index.db")


async def test_another_connections_changes_are_seen(path):
    reader, writer = Index(path, Bag()), Index(path, Bag())
    assert (await reader.search("kitten"))[0].source == "cats.md"
    await writer.remove("cats.md")
    await writer.add("cat", source="new.md")
    assert (await reader.search("kitten"))[0].source == "new.md"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_index_killed_in_mid_write_opens_whole(path, anyio_backend):
    program = """
import sys, anyio
from espy.rag import Index
from tests.rag.embedders import Bag
anyio.run(Index(sys.argv[1], Bag(), chunk_size=40).add, "Quite another text. " * 20_000, "cats.md")
"""
    size, journal = path.stat().st_size, Path(f"{path}-journal")
    with subprocess.Popen([sys.executable, "-c", program, path], cwd=ROOT) as child:
        while path.stat().st_size == size and child.poll() is None:  # Until new pages spill into the file.
            time.sleep(0.001)
        child.kill()
    assert journal.exists(), "the write had ended before the kill"

    index = Index(path, Bag())
    passages = await index.search("kitten another", k=10)
    assert (passages[0].text, len(passages)) == ("The cat sleeps.", 3)
    assert run_sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert await index.add("It can be written again.", source="cats.md") == 1


async def test_a_version_1_index_is_migrated_whole_and_embeds_nothing_again(path):
    def contents():
        tables = (
            "id, source, text FROM chunks",
            "* FROM vectors",
            "* FROM words",
            "name, digest FROM sources",
        )
        return [run_sql(path, f"SELECT {each}") for each in tables]

    before = contents()
    bag = Bag()
    reader = Index(path, Bag())
    assert await reader.search("cat", where={"kind": "pet"}) == []
    await Index(path, bag).add("The cat sleeps.", source="cats.md", metadata={"kind": "pet"})
    assert (bag.batches, contents(), run_sql(path, "PRAGMA user_version")) == ([], before, [(3,)])
    assert [each.source for each in await reader.search("kitten", where={"kind": "pet"})] == ["cats.md"]


async def test_a_version_2_index_opens(tmp_path):
    index = Index(shutil.copy(ROOT / "tests/samples/index-v2.db", tmp_path), Bag())
    [found] = await index.search("kitten", where={"groups": "staff"})
    assert (found.text, found.source, found.page) == ("# Pets\n\nThe cat sleeps.", "pets.pdf", 2)
    assert (found.heading, found.metadata) == (("Pets",), {"tenant": "acme", "groups": ["staff", "owners"]})
    assert await index.sources() == ["dogs.md", "pets.pdf"]


async def test_a_version_2_index_is_migrated_by_its_first_change(tmp_path):
    path = shutil.copy(ROOT / "tests/samples/index-v2.db", tmp_path)
    index = Index(path, Bag())
    await index.add("The bird sings.", source="birds.md")
    assert run_sql(path, "PRAGMA user_version") == [(3,)]
    [found] = await index.search("kitten", where={"groups": "staff"})
    assert (found.source, found.page) == ("pets.pdf", 2)


async def test_a_version_3_index_opens_and_knows_its_sources_folder(tmp_path):
    index = Index(shutil.copy(ROOT / "tests/samples/index-v3.db", tmp_path), Bag())
    [found] = await index.search("kitten", where={"tenant": "acme"})
    assert (found.text, found.source) == ("The cat sleeps.", "docs/cats.md")
    (tmp_path / "other/docs").mkdir(parents=True)
    (tmp_path / "other/docs/cats.md").write_text("Another cat.")
    with pytest.raises(ValueError, match="from another folder"):
        await index.add_folder(tmp_path / "other/docs")


async def test_a_removed_documents_words_are_in_none_of_sqlites_files(tmp_path):
    rng = random.Random(0)
    words = [f"{letter * 3}secret" for letter in "abcdefghijkl"]  # FTS5 leaves out a shared start.
    index = Index(tmp_path / "index.db", Bag())
    for number, word in enumerate(words):
        await index.add(f"Plain {word}. " * rng.choice([1, 40, 900]), source=str(number))
    for number in rng.sample(range(len(words)), len(words)):
        assert words[number].encode() in bytes_in(tmp_path)
        assert await index.remove(str(number))
        assert words[number].encode() not in bytes_in(tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_thousands_of_removals_leave_the_index_whole(anyio_backend):
    index = Index(":memory:")
    await index.add("The cat sleeps.", source="cats.md")
    for number in range(2500):
        await index.add(f"Note {number}.", source="note")
        await index.remove("note")
    assert [each.source for each in await index.search("cat note")] == ["cats.md"]
