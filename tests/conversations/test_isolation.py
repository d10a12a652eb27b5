"""What one conversation does, or fails to do, stays with it."""

import asyncio
import gc
import itertools
import random
import sqlite3
import threading
import weakref
from contextlib import closing
from types import SimpleNamespace

import anyio
import attrs
import pydantic
import pytest

from espy.conversations import Conversations
from tests.helpers import bytes_in, echoing


async def test_what_a_conversation_writes_to_its_data_is_seen_by_no_other(store):
    agent = echoing(data={"documents": []})
    async with store.open("ada", agent) as ada, store.open("bo", agent) as bo:
        ada.data["documents"].append("private")
        assert bo.data == agent.data == {"documents": []}


@attrs.define
class Profile:
    tags: list
    client: object


class Settings(pydantic.BaseModel):
    tenant: str = ""


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_records_in_data_are_copied_and_services_are_shared(store):
    lock = threading.Lock()
    agent = echoing(data=SimpleNamespace(profile=Profile([], lock), settings=(Settings(),), store=store))
    async with store.open("ada", agent) as ada:
        ada.data.profile.tags.append("private")
        ada.data.settings[0].tenant = "acme"
        assert ada.data.profile.client is lock and ada.data.store is store
    assert (agent.data.profile.tags, agent.data.settings[0].tenant) == ([], "")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("is_repeated", [False, True], ids=["once", "again and again"])
async def test_no_native_cancellation_leaves_a_conversation_locked(store, anyio_backend, is_repeated):
    agent = echoing()

    async def talk():
        async with store.open("ada", agent) as chat:
            await chat.ask("Hi")

    for turns in itertools.count():
        task = asyncio.create_task(talk())
        for _ in range(turns):
            await asyncio.sleep(0.0002)
        if task.done():
            break
        while task.cancel() and is_repeated:
            await asyncio.sleep(0)
        await asyncio.wait([task])
        async with store.open("ada", agent, timeout=10) as chat:
            assert len(chat.messages) % 2 == 0
    assert turns > 1


def pieces_stored_in(path):
    """The start of each long value in the database. Messages are stored compressed."""
    with closing(sqlite3.connect(path)) as db:
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        values = [value for table in tables for row in db.execute(f"SELECT * FROM {table}") for value in row]
    return {value[:100] for value in values if isinstance(value, bytes) and len(value) > 100}


async def test_deleted_text_is_in_none_of_sqlites_files(tmp_path):
    rng = random.Random(0)
    names = list("abcdefghijkl")
    with closing(Conversations(tmp_path / "chat.db")) as store:
        for name in names * 2:
            async with store.open(name, echoing()) as chat:
                await chat.ask(rng.randbytes(rng.choice([100, 600, 9000])).hex())
        for name in rng.sample(names, len(names)):
            before = pieces_stored_in(tmp_path / "chat.db")
            on_disk = bytes_in(tmp_path)
            await store.delete(name)
            deleted = before - pieces_stored_in(tmp_path / "chat.db")
            assert deleted and all(piece in on_disk for piece in deleted)
            on_disk = bytes_in(tmp_path)
            assert not any(piece in on_disk for piece in deleted)


async def test_a_closed_block_frees_its_history_without_the_garbage_collector(store):
    agent = echoing()
    gc.disable()
    try:
        async with store.open("ada", agent) as chat:
            await chat.ask("Hi")
        held = weakref.ref(chat)
        del chat
        await anyio.sleep(0.05)  # The worker thread lets go of its last job.
        assert held() is None
    finally:
        gc.enable()
