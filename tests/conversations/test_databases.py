"""Databases that are wrong, newer, damaged or away."""

import os
import select
import shutil
import socket
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from espy import StorageError, ToolCall, tool
from espy.conversations import Conversations
from tests.conversations.databases import query
from tests.conversations.test_store import refund, say, stored
from tests.helpers import echoing, scripted, texts

SAMPLE = Path(__file__).parents[1] / "samples" / "conversations-v1.db"
PASSWORD = "hunter2"


async def test_the_first_format_still_opens(tmp_path):
    store = Conversations(shutil.copy(SAMPLE, tmp_path))
    assert await store.ids() == ["ann", "copy"]
    assert store.budget("ann").spent.requests == 3
    async with store.open("copy", scripted("Done.", tools=[refund])) as chat:
        chat.approve("c1")
        await chat.resume()
    assert texts(chat)[:3] == ["Hello.", "Hi.", "Refund 7."]
    assert texts(chat)[-2:] == ["refunded 7", "Done."]


async def test_a_newer_schema_is_refused(store, connect, address):
    await say(store, "ann", "a")
    query(address, "UPDATE espy_schema SET version = 3")
    with pytest.raises(StorageError, match=r"version 3.*newer espy"):
        await connect().ids()


@pytest.mark.parametrize(
    "damage", ["DELETE FROM espy_messages WHERE place = 0", "UPDATE espy_messages SET body = 'x'"]
)
async def test_damage_is_named_and_the_conversation_can_be_deleted(store, connect, address, damage):
    await say(store, "ann", "a")
    query(address, damage.replace("'x'", "CAST('x' AS BLOB)") if address.endswith(".db") else damage)
    with pytest.raises(StorageError, match=r"'ann'.*damaged"):
        await stored(connect(), "ann")
    await store.delete("ann")
    assert await stored(store, "ann") == []


@pytest.mark.parametrize("kind", ["text", "database"])
async def test_another_kind_of_file_is_left_alone(tmp_path, kind):
    path = tmp_path / "other"
    if kind == "text":
        path.write_text("Some notes.\n" * 100)
    else:
        query(str(path), "CREATE TABLE orders (id)")
    before = path.read_bytes()
    with pytest.raises(StorageError, match="other") as caught:
        await Conversations(path).ids()
    assert caught.value.path == str(path)
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["other"]


async def test_a_new_file_is_private_and_deleted_text_and_locks_leave_nothing(tmp_path):
    store = Conversations(tmp_path / "new" / "chat.db")
    await say(store, "a-secret-id", "a")
    await store.delete("a-secret-id")
    store.close()
    [file] = (tmp_path / "new").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    assert b"a-secret-id" not in file.read_bytes()


@pytest.mark.parametrize(
    "url",
    [
        f"mysql://ann:{PASSWORD}@localhost/db",
        f"host=localhost password={PASSWORD}",
        f"postgresql://ann:a@{PASSWORD}@localhost/db",
        f"postgresql://ann:a/{PASSWORD}@localhost/db",
        f"postgresql://ann:{PASSWORD}%zz@localhost/db",
        ":memory:",
    ],
)
def test_a_wrong_address_is_refused_and_not_quoted(url):
    pytest.importorskip("psycopg")
    with pytest.raises(ValueError, match="postgresql://") as caught:
        Conversations(url)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@contextmanager
def relay(port, address):
    """Passes a loopback port on to the tests' server. Its end cuts every connection."""
    from psycopg.conninfo import conninfo_to_dict

    settings = conninfo_to_dict(address)
    host = settings["host"]
    server_port = int(settings.get("port", 5432))
    peers = {}
    stop = threading.Event()

    def to_server():
        if not host.startswith("/"):
            return socket.create_connection((host, server_port))
        server = socket.socket(socket.AF_UNIX)
        server.connect(f"{host}/.s.PGSQL.{server_port}")
        return server

    def run():
        while not stop.is_set():
            for ready in select.select([listener, *peers], [], [], 0.01)[0]:
                if ready is listener:
                    client = listener.accept()[0]
                    peers[client] = to_server()
                    peers[peers[client]] = client
                else:
                    with suppress(OSError):
                        peers[ready].sendall(ready.recv(65536))

    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=run)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            stop.set()
            thread.join()
            for each in peers:
                each.close()


@pytest.mark.parametrize("address", ["postgres"], indirect=True)
async def test_a_database_that_goes_away_is_named_and_works_once_it_is_back(address):
    runs = []
    agent = scripted(ToolCall("c", "pay"), tools=[tool(lambda: runs.append(1), name="pay")])
    with ExitStack() as network:
        port = network.enter_context(relay(0, address))
        store = Conversations(f"{address}&host=127.0.0.1&port={port}&password={PASSWORD}")
        await say(store, "ann", "a")
        with pytest.raises(StorageError) as during:
            async with store.open("ann", agent) as chat:
                network.close()
                await chat.ask("Pay.")
    with pytest.raises(StorageError) as later:
        await stored(store, "ann")
    with pytest.raises(StorageError):
        await echoing(budget=store.budget("ann", requests=5)).ask("a")

    assert runs == []
    for error in (during.value, later.value):
        assert f"postgresql://127.0.0.1:{port}/" in str(error)
        assert PASSWORD not in "".join(traceback.format_exception(error)) + repr(store)
    with relay(port, address):
        async with store.open("ann", echoing(), timeout=0) as chat:
            assert texts(chat) == ["a", "re a"]
    with relay(port, address):  # Its idle connections are now stale.
        assert await store.ids() == ["ann"]
        store.close()
