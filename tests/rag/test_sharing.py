"""An index beside locks, other processes and a disk that fails."""

import asyncio
import itertools
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from espy import ActionTimeoutError, Agent, StorageError
from espy.rag import Index, Retrieve, database, schema
from espy.testing import ScriptedModel
from tests.rag.embedders import Bag

SAMPLES = Path(__file__).parents[1] / "samples"
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(SAMPLES / "index-v1.db", tmp_path))


@pytest.fixture
def other(path):
    """Stands for another process's connection."""
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        yield db


def in_a_child(work):
    """Run `work` in a forked process, and return its exit code."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


def first(index, query):
    return anyio.run(index.search, query)[0].source


async def test_a_locked_index_does_not_outlast_a_timeout_or_hold_up_other_work(path, other):
    index = Index(path, Bag())
    other.execute("BEGIN EXCLUSIVE")
    agent = Agent(None, ScriptedModel(["ok"]), listeners=[Retrieve(index)])
    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            for _ in range(60):
                group.start_soon(index.search, "cat")
            with pytest.raises(ActionTimeoutError):
                await agent.ask("cat", timeout=0.05)
            assert await Index(":memory:").add("other work") == 1
            other.rollback()
    assert await agent.ask("cat") == "ok"


async def test_a_write_that_is_cancelled_as_it_waits_never_happens(path, other, anyio_backend_name):
    index = Index(path, Bag())
    other.execute("BEGIN IMMEDIATE")
    with pytest.raises(TimeoutError), anyio.fail_after(0.05):
        await index.remove("cats.md")
    if anyio_backend_name == "asyncio":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(index.remove("cats.md"), 0.05)
    other.rollback()
    await anyio.sleep(0.15)
    assert "cats.md" in await index.sources()


async def test_a_file_that_stays_locked_is_named_at_its_first_use(path, other, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    other.execute("BEGIN EXCLUSIVE")
    index = Index(path, Bag())
    stranger = Index(path, Bag("other"))
    with pytest.raises(StorageError, match=r"index-v1\.db.*Another process"):
        await index.search("cat")
    other.rollback()
    assert await index.search("cat")
    with pytest.raises(StorageError, match="made with bag"):
        await stranger.search("cat")


def test_a_child_forked_in_the_middle_of_writes_uses_the_same_file(path, other):
    index = Index(path, Bag())
    stop = threading.Event()

    def keep_writing():
        # Each write changes every chunk. A random word could have the same vector as "kitten".
        endings = itertools.cycle([".", ".."])
        while not stop.is_set():
            anyio.run(index.add, f"filler{next(endings)} filler " * 2000, "filler")

    def child():
        assert first(index, "kitten") == "cats.md"
        anyio.run(index.add, "walrus", f"child {os.getpid()}")

    assert first(index, "kitten") == "cats.md"
    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        assert [in_a_child(child) for _ in range(3)] == [0, 0, 0]
    finally:
        stop.set()
        writer.join()
    assert sum(source.startswith("child") for source in anyio.run(index.sources)) == 3
    assert other.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_forked_child_has_its_own_copy_of_an_index_in_memory():
    index = Index(":memory:")
    anyio.run(index.add, "cat", "a")

    def child():
        assert anyio.run(index.remove, "a")

    assert in_a_child(child) == 0
    assert first(index, "cat") == "a"


def test_a_pickled_index_opens_the_same_file_or_says_why_not(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    index = Index(path.name, Bag(), chunk_size=50)
    agent = Agent(None, ScriptedModel(["one", "two"]), listeners=[Retrieve(index)])
    agent.ask_sync("kitten")
    pickled = pickle.dumps((index, agent))
    monkeypatch.chdir("/")
    copy, twin = pickle.loads(pickled)
    assert (first(copy, "kitten"), copy.chunk_size) == ("cats.md", 50)
    twin.ask_sync("kitten")
    assert "The cat sleeps." in twin.model.requests[-1].messages[-2].text

    path.unlink()
    with pytest.raises(StorageError, match=r"index-v1\.db is not there"):
        first(pickle.loads(pickled)[0], "cat")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(Index(":memory:"))


@pytest.mark.parametrize(("words", "named"), [(20_000, r"index-v1\.db"), (200_000, "TMPDIR")])
def test_a_full_disk_is_named_and_loses_nothing(path, words, named):
    before = path.read_bytes()

    def child():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20_000, resource.RLIM_INFINITY))
        index = Index(path, Bag())
        with pytest.raises(StorageError, match=named) as raised:
            anyio.run(index.add, "word " * words, "cats.md")
        assert "space" in str(raised.value)
        assert first(index, "kitten") == "cats.md"

    assert in_a_child(child) == 0
    assert path.read_bytes() == before


def test_an_old_index_in_a_read_only_folder_can_be_searched():
    def child():
        if os.getuid() == 0:  # Permissions do not bind root.
            os.setuid(65534)
        index = Index(path, Bag())
        assert first(index, "kitten") == "cats.md"
        assert anyio.run(index.add, "The cat sleeps.", "cats.md") == 1
        with pytest.raises(StorageError, match=r"index-v1\.db.*may write"):
            anyio.run(index.add, "new", "new.md")
        with pytest.raises(StorageError, match=r"new\.db.*may write"):
            Index(f"{folder}/new.db")

    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copy(SAMPLES / "index-v1.db", folder)
        first(Index(path, Bag()), "cat")  # Import all that a search needs, while that is allowed.
        os.chmod(path, 0o666)
        os.chmod(folder, 0o555)
        assert in_a_child(child) == 0


@pytest.mark.parametrize("statement", ["ALTER TABLE chunks ADD COLUMN page", "CREATE INDEX tags", "COMMIT"])
def test_a_migration_that_is_killed_leaves_the_old_index_whole(path, other, statement):
    def child():
        def migrate_and_die(db, path):
            db.execute("PRAGMA cache_size = 1")  # So that half-done work reaches the file.
            db.set_trace_callback(
                lambda sql: sql.startswith(statement) and os.kill(os.getpid(), signal.SIGKILL)
            )
            migrate(db, path)

        migrate = schema.migrate
        schema.migrate = migrate_and_die
        anyio.run(Index(path, Bag()).add, "new", "new.md")

    before = path.read_bytes()
    assert in_a_child(child) == -signal.SIGKILL
    index = Index(path, Bag())
    assert path.read_bytes() == before
    anyio.run(index.add, "new", "new.md")
    assert anyio.run(index.sources) == ["cats.md", "dogs.md", "new.md", "退款.md"]
    assert other.execute("PRAGMA user_version").fetchall() == [(3,)]
