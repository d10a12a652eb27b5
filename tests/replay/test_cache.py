import itertools
import json
import multiprocessing
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import openai
import pytest

from espy import (
    ActionTimeoutError,
    Agent,
    Budget,
    CompletionModel,
    EmbeddingModel,
    IncompleteReplyError,
    ModelEnd,
    Schema,
    StorageError,
    ToolCall,
    cache,
    journal,
    stream_completion,
)
from espy.batch import run_batch
from espy.flows import SelfConsistency, fan_out
from espy.testing import ScriptedModel
from tests.loopback import KEY

SAMPLE = Path(__file__).parents[1] / "samples/cache-v1.db"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cache.db"


def counting(start=0, seed=0):
    """A model that never gives the same reply twice, and answers in a random order."""
    numbers = itertools.count(start)
    chance = random.Random(seed)

    async def reply(messages):
        await anyio.sleep(chance.random() / 500)
        return f"reply {next(numbers)}"

    return ScriptedModel(reply)


async def solve(agent, item):
    return await fan_out(agent, Agent.ask, ["Well?"] * 2)


async def test_a_second_run_makes_no_request_and_each_fork_gets_its_own_reply(path):
    models = [counting(seed=1), counting(100, seed=2)]
    results = []
    for model in models:
        with cache(path):
            results.append(await fan_out(Agent(None, model), solve, range(3)))
    assert results[0] == results[1]
    assert len({reply for pair in results[0] for reply in pair}) == 6
    assert models[1].requests == []


async def test_a_vote_of_7_after_a_vote_of_5_pays_for_2(path):
    for samples, paid in ((5, 5), (7, 2)):
        agent = Agent(None, counting(), budget=Budget(requests=paid))
        with cache(path):
            await agent.do_action(SelfConsistency(samples), prompt="Well?")
        assert (agent.usage.requests, agent.budget.spent.requests) == (samples, paid)


async def test_a_batch_hits_in_any_order_and_keeps_copies_of_an_item_apart(path, tmp_path):
    async def run(items, model, name):
        with cache(path):
            await run_batch(solve, items, tmp_path / name, agent=Agent(None, model), progress=False)
        rows = map(json.loads, (tmp_path / name).read_text().splitlines())
        return sorted((item, row["result"]) for item, row in zip(items, rows, strict=True))

    first = await run(["a", "b", "a", "c"], counting(), "first")
    assert len({reply for _, replies in first for reply in replies}) == 8
    assert await run(["c", "a", "a", "b"], ScriptedModel([]), "second") == first


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1},
        {"tool_choice": "none"},
        {"output": int},
        {"tools": [Schema("form", "", {"properties": {"a": {"type": "string", "description": "New."}}})]},
    ],
)
async def test_whatever_can_change_a_reply_is_a_miss(path, change):
    model = counting()
    form = Schema("form", "", {"properties": {"a": {"type": "string"}}})
    for options in ({}, {}, change):
        with cache(path):
            await Agent(None, model).complete(**{"tools": [form], **options})
    assert len(model.requests) == 2


async def test_the_key_covers_the_server_and_no_secret(path, server):
    async def ask(url, key):
        with cache(path):
            return await Agent(None, CompletionModel("openai-chat:test", base_url=url, api_key=key)).ask("Hi")

    server.reply("one")
    assert await ask(server.url, KEY) == "one"
    assert await ask(server.url, KEY) == "one"
    server.reply("another tenant's")  # A gateway may tell its tenants apart by their keys.
    assert await ask(server.url, "another-key-entirely") == "another tenant's"
    server.reply("two")
    assert await ask(server.url.replace("127.0.0.1", "localhost"), KEY) == "two"
    assert KEY.encode() not in path.read_bytes()


async def test_a_stream_is_served_from_the_cache_and_tools_still_run(path):
    ran = []
    ends = []

    def look() -> str:
        ran.append(1)
        return "seen"

    for script in ([ToolCall("1", "look"), "Done.", "In two words."], []):
        agent = Agent(None, ScriptedModel(script), tools=[look], listeners=[(ModelEnd, ends.append)])
        with cache(path):
            await agent.ask("Look.")
            stream = await agent.do_action(stream_completion, prompt="More.")
            assert "".join([piece async for piece in stream]) == "In two words."
    assert len(ran) == 2
    assert [end.replayed for end in ends] == [False] * 3 + [True] * 3


async def test_embeddings_are_reused(path, server):
    model = EmbeddingModel("openai:text-embedding-3-small", base_url=server.url, api_key=KEY)
    vectors = []
    for _ in range(2):
        with cache(path):
            vectors.append(await model.embed(["one", "two"]))
    assert vectors[0] == vectors[1]
    assert len(server.requests) == 1


async def test_a_reply_that_a_budget_cut_short_is_not_kept(path):
    model = ScriptedModel(lambda messages: "word " * 100)
    with cache(path), pytest.raises(IncompleteReplyError) as cut:
        await Agent(None, model, budget=Budget(tokens=40)).ask("Go.")
    short = cut.value.text
    with cache(path):
        assert len(await Agent(None, model).ask("Go.")) > len(short)


async def test_a_journal_records_a_hit_and_its_replay_costs_no_budget(path, tmp_path):
    with cache(path):
        await Agent(None, counting()).ask("Hi")
    with journal(tmp_path / "journal"), cache(path):
        await Agent(None, counting(100)).ask("Hi")
    agent = Agent(None, counting(200), budget=Budget(requests=1))
    with journal(tmp_path / "journal", live=False):
        assert await agent.ask("Hi") == "reply 0"
    assert (agent.usage.requests, agent.budget.spent.requests) == (1, 0)


def ask_many(path, name):
    with cache(path):
        for number in range(30):
            Agent(None, ScriptedModel([name])).ask_sync(f"{name} {number}")


def test_processes_make_and_fill_one_file_together(path):
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.starmap(ask_many, [(path, name) for name in "abcd"])
    with cache(path):
        assert [Agent(None, ScriptedModel([])).ask_sync(f"{name} 29") for name in "abcd"] == list("abcd")


async def test_a_locked_cache_does_not_defeat_a_timeout(path):
    with cache(path), closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(ActionTimeoutError):
            await Agent(None, counting()).ask("Hi", timeout=0.05)


def other_database(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE entries (key, value)")


def newer_cache(path):
    shutil.copy(SAMPLE, path)
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: path.write_text("My notes.\n" * 100), "not an espy cache"),
        (lambda path: path.write_text("x"), "not an espy cache"),
        (other_database, "not an espy cache"),
        (newer_cache, "newer espy"),
    ],
)
def test_another_kind_of_file_is_refused_and_left_unchanged(path, make, words):
    make(path)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=words) as caught, cache(path):
        pass
    assert caught.value.path == str(path)
    assert path.read_bytes() == before


def test_a_missing_folder_is_named(tmp_path):
    with (
        pytest.raises(StorageError, match=r"nowhere.*cannot be opened"),
        cache(tmp_path / "nowhere/cache.db"),
    ):
        pass


async def test_a_version_1_cache_is_hit(path):
    shutil.copy(SAMPLE, path)
    with cache(path):
        assert await fan_out(Agent("Be terse.", ScriptedModel([])), Agent.ask, ["Well?"] * 2) == [
            "one",
            "two",
        ]


@pytest.mark.parametrize(
    "route",
    [
        lambda server, tenant: server.model(headers={"x-tenant": tenant}),
        lambda server, tenant: server.model(base_url=f"{server.url}?tenant={tenant}"),
        lambda server, tenant: server.model(api_key=f"key-of-{tenant}"),
        lambda server, tenant: CompletionModel(
            "openai-chat:test",
            client=openai.AsyncOpenAI(
                base_url=server.url, api_key=KEY, default_headers={"x-tenant": tenant, "connection": "close"}
            ),
        ),
        lambda server, tenant: CompletionModel(
            "openai-chat:test",
            client=openai.AsyncAzureOpenAI(
                azure_endpoint=server.root,
                api_version="1",
                azure_ad_token=tenant,
                default_headers={"connection": "close"},
            ),
        ),
    ],
    ids=["a header", "the query", "a gateway's key", "a client's header", "a client's token"],
)
async def test_models_that_a_server_can_tell_apart_share_no_reply(server, path, route):
    server.respond = lambda request: f"Reply {len(server.requests)}"
    answers = []
    for tenant in ("tenant-acme", "tenant-bolt", "tenant-acme"):
        with cache(path):
            answers.append(await Agent(None, route(server, tenant)).ask("Whose?"))
    assert answers == ["Reply 1", "Reply 2", "Reply 1"]
    assert b"tenant-acme" not in path.read_bytes()


async def test_a_retry_of_a_failed_item_asks_afresh_and_the_cache_keeps_the_new_reply(path, tmp_path):
    async def count(agent, item):
        return int(await agent.ask(item))

    agent = Agent(None, ScriptedModel(["many", "7"]))
    for name, retry, failed in [("a", False, 1), ("a", True, 0), ("b", False, 0)]:
        with cache(path):
            summary = await run_batch(count, ["How many?"], tmp_path / name, agent=agent, retry_failed=retry)
        assert summary.failed == failed
