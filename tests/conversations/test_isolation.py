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

from espy import Agent, ToolCall, ToolContext
from espy.conversations import Conversations
from espy.testing import ScriptedModel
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
    _seen: list = pydantic.PrivateAttr(default_factory=list)


class Cart:
    def __init__(self, lock=None):
        self.items = []
        self.lock = lock

    def add(self, item):
        self.items.append(item)


class SharedCart(Cart):
    def __copy__(self):
        return self


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_an_object_is_copied_unless_it_holds_a_resource_or_asks_to_be_shared(store):
    agent = echoing(data=[Cart(), Cart(threading.Lock()), SharedCart()])
    async with store.open("ada", agent) as ada:
        for cart in ada.data:
            cart.add("pen")
    assert [cart.items for cart in agent.data] == [[], ["pen"], ["pen"]]


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_a_sub_agents_own_data_is_copied_too(store):
    def remember(context: ToolContext) -> int:
        """Count this call."""
        context.data.append(1)
        return len(context.data)

    def calling(name, args):
        return ScriptedModel(
            lambda said: said[-1].text if said[-1].role == "tool" else ToolCall("1", name, args)
        )

    clerk = Agent(None, calling("remember", {}), name="clerk", tools=[remember], data=[])
    agent = Agent(None, calling("clerk", {"prompt": "Go."}), tools=[clerk.as_tool()])
    for name in ("ada", "bo"):
        async with store.open(name, agent) as chat:
            assert [await chat.ask("Go."), await chat.ask("Go.")] == ["1", "2"]


@pytest.mark.parametrize("address", ["sqlite"], indirect=True)
async def test_records_in_data_are_copied_and_services_are_shared(store):
    lock = threading.Lock()
    agent = echoing(data=SimpleNamespace(profile=Profile([], lock), settings=(Settings(),), store=store))
    async with store.open("ada", agent) as ada:
        ada.data.profile.tags.append("private")
        ada.data.settings[0].tenant = "acme"
        ada.data.settings[0]._seen.append("private")
        assert ada.data.profile.client is lock and ada.data.store is store
    assert (agent.data.profile.tags, agent.data.settings) == ([], (Settings(),))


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
    names = [f"{letter}@example.com" for letter in "abcdefghijkl"]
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
            assert not any(piece in on_disk for piece in [*deleted, name.encode()])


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
