import itertools
import random
import subprocess
import sys
import threading

import anyio
import pytest

from espy import Agent, EmbeddingModel, ProviderError
from espy.rag import Index
from espy.testing import ScriptedModel
from tests.loopback import KEY
from tests.rag.embedders import Bag


@pytest.fixture(params=["keywords", "hybrid"])
def index(request):
    with Index(":memory:", Bag(width=499) if request.param == "hybrid" else None) as index:
        yield index


async def found(index, query, k=4):
    return [passage.source for passage in await index.search(query, k=k)]


async def test_the_best_passage_comes_first(index):
    await index.add("Refunds take five days.", source="refunds")
    await index.add("Shipping takes two days.", source="shipping")
    best, other = await index.search("how many days refunds")
    assert (best.text, best.source, best.score) == ("Refunds take five days.", "refunds", 1)
    assert 0 < other.score < 1
    assert await found(index, "days of shipping", k=1) == ["shipping"]


async def test_vectors_find_what_keywords_miss_and_the_reverse():
    index = Index(":memory:", Bag(width=512))
    for n in range(60):
        await index.add(f"filler {n}", source=f"filler {n}")
    await index.add("cat", source="cat")
    await index.add("see (ERR_4711)", source="code")
    assert await found(index, "kitten", k=1) == ["cat"]
    assert "code" in await found(index, "err_4711", k=2)


async def test_adding_a_source_again_replaces_it(index):
    assert await index.add("old words " * 300, source="a") > 1
    assert await found(index, "old")
    assert await index.add("new words", source="a") == 1
    assert [passage.text for passage in await index.search("old new words", k=50)] == ["new words"]
    assert await index.add(" \n", source="a") == 0
    assert await index.search("words") == []


async def test_a_removed_source_is_gone(index):
    await index.add("cat", source="a")
    await index.add("cat too", source="b")
    assert await found(index, "cat") == ["a", "b"]
    assert (await index.remove("a"), await index.remove("a")) == (True, False)
    assert (await found(index, "cat"), await index.sources()) == (["b"], ["b"])


async def test_texts_without_a_source_do_not_replace_each_other(index):
    for text in ("cat one", "cat two", "cat one"):
        await index.add(text)
    assert len(await index.search("cat")) == 2


async def test_chunks_are_embedded_in_batches_and_only_when_changed():
    bag = Bag()
    index, text = Index(":memory:", bag, chunk_size=20), " ".join(f"word{n}" for n in range(600))
    count = await index.add(text, source="a")
    assert await index.add(text, source="a") == count == sum(map(len, bag.batches))
    assert len(bag.batches) == -(-count // 128) > 1


@pytest.mark.parametrize("failure", [ProviderError("down"), None], ids=["error", "cancelled"])
async def test_a_failed_replacement_keeps_the_old_text(failure):
    class Failing(Bag):
        async def embed(self, texts):
            if len(self.batches) != 2:
                return await super().embed(texts)
            self.batches.append(texts)
            if failure:
                raise failure
            scope.cancel()
            await anyio.sleep_forever()

    index = Index(":memory:", Failing(), chunk_size=20)
    await index.add("old", source="a")
    with anyio.CancelScope() as scope, pytest.raises(ProviderError):
        await index.add("new words " * 500, source="a")
    assert [passage.text for passage in await index.search("old new")] == ["old"]


@pytest.mark.parametrize("answer", [[], [[]], [[1.0], [2.0]], [[float("nan")]], [["x"]], None])
async def test_a_wrong_embedding_is_refused(answer):
    class Wrong:
        async def embed(self, texts):
            return answer

    index = Index(":memory:", Wrong())
    with pytest.raises(ValueError, match="one vector of finite numbers"):
        await index.add("text", source="a")
    assert await index.sources() == []


@pytest.mark.parametrize(
    ("query", "source"),
    [
        ('"plan', "plan"),
        ("-plan", "plan"),
        ("plan*", "plan"),
        ("NOT plan", "plan"),
        ("NEAR(plan", "plan"),
        ("text:plan ^ {a} OR", "plan"),
        ("plan'); DROP TABLE chunks; --", "plan"),
        ("plan\0\ud800", "plan"),
        ("refunded PLANS", "plan"),
        ("E-42", "code"),
        ("\uff25\uff0d\uff14\uff12", "code"),
        ("退款", "refund"),
        ("如何申请退款\uff1f", "refund"),
        ("猫", "cat"),
        ("東京タワー", "tokyo"),
        ("환불", "korean"),
        ("แมว", "thai"),
        ("किताब", "hindi"),
        ("cafe", "accents"),
        ("STRASSE", "accents"),
        ("to be", "hamlet"),
        ("unheard " * 100_000 + "plan", "plan"),
    ],
    ids=lambda value: ascii(value[:20]),
)
async def test_a_query_is_text(query, source):
    index = Index(":memory:")
    documents = {
        "plan": "Plan B has a refund.",
        "not code": "42 E",
        "code": "E-42 fault",
        "not refund": "款式退步",
        "refund": "本店支持七天无理由退款。",
        "cat": "我的猫在睡觉",
        "tokyo": "昨日東京タワーに行きました",
        "korean": "환불은 가능합니다",
        "thai": "ฉันรักแมวมาก",
        "not hindi": "कुतुब",
        "hindi": "यह किताब है",
        "accents": "Cafe\u0301 an der Stra\u00dfe",
        "hamlet": "To be",
    }
    for name, text in documents.items():
        await index.add(text, source=name)
    assert await found(index, query, k=1) == [source]


async def test_a_query_with_no_match_finds_nothing():
    index = Index(":memory:")
    await index.add("What is the plan?", source="plan")
    for query in ("", "  ", "*", '""', "-", "pla*", "what is the zebra"):
        assert await index.search(query) == []


async def test_no_query_is_a_syntax_error(index):
    await index.add("needle", source="needle")
    rng = random.Random(0)
    pieces = [
        *"\"'*-+^:(){},._ \\\0\u0301猫\ufe0f\u00ad\U0001f600²",
        "AND",
        "OR",
        "NOT",
        "NEAR",
        "text",
        "a1",
    ]
    for _ in range(300):
        noise = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert await found(index, f"{noise} needle {noise}") == ["needle"]


async def test_chunks_cover_the_text_and_overlap():
    for seed in range(40):
        rng = random.Random(seed)
        size = rng.randrange(60, 300)
        overlap = rng.choice([0, rng.randrange(20, size // 2 + 1)])
        words = [f"w{n}" for n in range(rng.randrange(1, 400))]
        text = "".join(word + rng.choice([" "] * 9 + [". ", "\n", "\n\n"]) for word in words)
        bag = Bag()
        await Index(":memory:", bag, chunk_size=size, overlap=overlap).add(text, source="a")

        chunks = [chunk for batch in bag.batches for chunk in batch]
        assert all(0 < len(chunk) <= size and chunk in text for chunk in chunks)
        held = [chunk.replace(".", "").split() for chunk in chunks]
        assert list(dict.fromkeys(word for chunk in held for word in chunk)) == words
        assert all(bool(set(a) & set(b)) == bool(overlap) for a, b in itertools.pairwise(held))


async def test_text_without_spaces_is_chunked_too():
    bag, text = Bag(), "".join(chr(0x4E00 + n) for n in range(250))
    await Index(":memory:", bag, chunk_size=100, overlap=10).add(text, source="a")
    assert bag.batches == [[text[:100], text[90:190], text[180:]]]


async def test_search_follows_changes_across_many_chunks():
    index = Index(":memory:", Bag(width=16), chunk_size=6, overlap=0)
    await index.add("cat", source="first")
    await index.add("zzzzz " * 4200, source="filler")
    await index.add("cat", source="last")
    assert await found(index, "kitten", k=2) == ["first", "last"]
    await index.remove("first")
    await index.add("cat", source="later")
    assert await found(index, "kitten", k=2) == ["last", "later"]


async def test_tasks_and_threads_may_share_an_index(index):
    async def work(n):
        await index.add(f"topic{n} " * 5, source=f"s{n}")
        results[n] = await found(index, f"topic{n}", k=1)

    results = {}
    thread = threading.Thread(target=anyio.run, args=(work, 20))
    thread.start()
    async with anyio.create_task_group() as group:
        for n in range(20):
            group.start_soon(work, n)
    thread.join()
    assert results == {n: [f"s{n}"] for n in range(21)}


async def test_an_embedding_models_calls_count_toward_the_agent(server):
    index = Index(":memory:", EmbeddingModel("openai-chat:test", base_url=server.url, api_key=KEY))
    await index.add("The cat sleeps.", source="cat")
    agent = Agent(None, ScriptedModel([]))
    assert await agent.do_action(lambda agent: found(index, "cat")) == ["cat"]
    assert agent.usage.requests == 1


def test_only_vectors_need_numpy():
    program = """
import sys
sys.modules["numpy"] = None
import anyio, espy
from espy.rag import Index, Retrieve
from espy.testing import ScriptedModel
index = Index(":memory:")
anyio.run(index.add, "The cat sleeps.", "cat")
model = ScriptedModel(lambda messages: messages[0].text)
print(espy.Agent(None, model, listeners=[Retrieve(index)]).ask_sync("cat?"))
try:
    Index(":memory:", "openai:any")
except espy.MissingExtraError as error:
    print(error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "The cat sleeps." in said and "'rag' extra" in said


async def test_a_wrong_call_says_what_is_wrong(index, tmp_path):
    with pytest.raises(ValueError, match="half of chunk_size"):
        Index(":memory:", chunk_size=100, overlap=100)
    with pytest.raises(TypeError, match="embed"):
        Index(":memory:", len)
    with pytest.raises(ValueError, match="k must be"):
        await index.search("cat", k=0)
    with pytest.raises(TypeError, match="add_folder"):
        await index.add(tmp_path)
    with pytest.raises(ValueError, match="limit"):
        await index.add("x" * (2**25 + 1))
    index.close()
    with pytest.raises(ValueError, match="closed"):
        await index.search("cat")
