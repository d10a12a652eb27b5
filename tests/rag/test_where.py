import random

import pytest

from espy import Agent
from espy.flows import fan_out
from espy.rag import Index, Retrieve
from espy.testing import ScriptedModel
from tests.rag.embedders import Bag


@pytest.fixture(params=["keywords", "hybrid"])
def index(request):
    with Index(":memory:", Bag() if request.param == "hybrid" else None, chunk_size=20, overlap=0) as index:
        yield index


@pytest.fixture
async def shared():
    index = Index(":memory:")
    for tenant in ("acme", "zeta"):
        await index.add(f"The code is {tenant}-secret.", source=f"{tenant}.md", metadata={"tenant": tenant})
    return index


async def found(index, **where):
    return {passage.source for passage in await index.search("cat", k=1000, where=where)}


def echo():
    return ScriptedModel(lambda messages: messages[0].text)


async def test_a_filter_applies_before_ranking(index):
    await index.add("cat cat cat cat cat " * 600, source="loud", metadata={"tenant": "zeta"})
    await index.add("a cat and much else", source="quiet", metadata={"tenant": "acme", "year": 2026})
    [passage] = await index.search("cat", where={"tenant": "acme"})
    assert (passage.source, passage.metadata) == ("quiet", {"tenant": "acme", "year": 2026})


async def test_a_filter_that_matches_nothing_finds_nothing(index):
    await index.add("cat", source="bare")
    await index.add("cat", source="a", metadata={"tenant": "acme", "n": 1})
    for where in (
        {"tenant": "x"},
        {"tenant": []},
        {"tenant": None},
        {"other": "acme"},
        {"n": "1"},
        {"n": True},
    ):
        assert await found(index, **where) == set()
    assert await found(index, n=1.0) == {"a"}


async def test_a_filter_agrees_with_plain_python_as_documents_change(index):
    rng = random.Random(0)
    held = {}
    for _ in range(40):
        source = f"s{rng.randrange(12)}"
        if rng.random() < 0.2:
            await index.remove(source)
            held.pop(source, None)
        else:
            held[source] = {"tenant": rng.choice("abc"), "groups": rng.sample(range(4), rng.randrange(3))}
            await index.add("one cat sat there. " * rng.randrange(1, 3), source, metadata=held[source])
        tenants = rng.sample("abc", 2)
        group = rng.randrange(2)
        assert await found(index, tenant=tenants, groups=group) == {
            name for name, labels in held.items() if labels["tenant"] in tenants and group in labels["groups"]
        }


async def test_keys_and_values_stay_data(index):
    odd = ["' OR 1=1 --", '") OR ("', "$.a", "a.b", "a", "%", "*", "", "a\0b", "\ud800", "A", "退款", '["a"]']
    for number, text in enumerate(odd):
        await index.add("cat", source=str(number), metadata={text: text, "same": text})
    for number, text in enumerate(odd):
        [passage] = await index.search("cat", where={text: text})
        assert passage.metadata == {text: text, "same": text}
        assert await found(index, same=text) == {str(number)}
    assert await found(index, same=[*map(str, range(40_000)), "a"]) == {"4"}


async def test_new_metadata_embeds_nothing_and_replaces_the_old():
    bag = Bag()
    index = Index(":memory:", bag)
    await index.add("cat", source="a", metadata={"tenant": "acme"})
    assert await index.add("cat", source="a", metadata={"tenant": "zeta"}) == 1
    assert bag.batches == [["cat"]]
    assert (await found(index, tenant="acme"), await found(index, tenant="zeta")) == (set(), {"a"})


async def test_two_tenants_may_add_the_same_text(index):
    for tenant in "ab":
        await index.add("cat", metadata={"tenant": tenant})
    assert len(await found(index, tenant="a")) == len(await found(index, tenant="b")) == 1


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ("acme", "maps keys"),
        ({1: "a"}, "keys"),
        ({"n": {"$gt": 1}}, "no operators"),
        ({"n": float("nan")}, "finite"),
    ],
)
async def test_wrong_metadata_or_a_wrong_filter_is_refused(wrong, words):
    index = Index(":memory:")
    with pytest.raises((TypeError, ValueError), match=words):
        await index.add("cat", metadata=wrong)
    with pytest.raises((TypeError, ValueError), match=words):
        await index.search("cat", where=wrong)
    with pytest.raises((TypeError, ValueError), match=words):
        Retrieve(index, where=wrong)
    with pytest.raises(ValueError, match="the limit is 65,536"):
        await index.add("cat", metadata={"a": "x" * 70_000})
    assert await index.sources() == []


async def test_retrieve_takes_a_filter_and_never_shows_metadata(shared):
    said = await Agent(None, echo(), listeners=[Retrieve(shared, where={"tenant": "acme"})]).ask("code?")
    assert "acme-secret" in said and "zeta" not in said and "tenant" not in said


@pytest.mark.parametrize("trigger", [None, "rag"])
async def test_forks_that_share_a_prompt_each_get_their_own_tenants_passages(shared, trigger):
    async def where(agent):
        return {"tenant": agent.data}

    async def answer(fork, tenant):
        fork.data = tenant
        return (await fork.complete()).text

    agent = Agent(None, echo(), listeners=[Retrieve(shared, where=where, trigger=trigger)])
    acme, zeta = await agent.do_action(
        lambda agent: fan_out(agent, answer, ["acme", "zeta"]), (), trigger, prompt="code?"
    )
    assert "acme-secret" in acme and "zeta" not in acme
    assert "zeta-secret" in zeta and "acme" not in zeta


@pytest.mark.parametrize(
    ("where", "error"),
    [
        (lambda agent: agent.data["tenant"], KeyError),
        (lambda agent: None, ValueError),
        (lambda agent: {}, ValueError),
    ],
)
async def test_a_filter_function_that_fails_stops_the_call(shared, where, error):
    agent = Agent(None, echo(), listeners=[Retrieve(shared, where=where)], data={})
    with pytest.raises(error):
        await agent.ask("code?")
    assert (agent.model.requests, agent.messages) == ([], [])


async def test_your_own_search_gets_the_filter_or_fails():
    async def filtering(query, k, where):
        return [f"for {where['tenant']}"]

    async def plain(query, k):
        return ["everything"]

    assert "for a" in await Agent(None, echo(), listeners=[Retrieve(filtering, where={"tenant": "a"})]).ask(
        "q"
    )
    with pytest.raises(TypeError, match="where"):
        await Agent(None, echo(), listeners=[Retrieve(plain, where={"tenant": "a"})]).ask("q")


@pytest.mark.parametrize("tenants", [["long"], ["short"], ["long", "short"], ["long", "short", "rest"]])
async def test_vectors_are_compared_rightly_whatever_the_share_that_is_searched(tenants):
    index = Index(":memory:", Bag(width=499), chunk_size=6, overlap=0)
    await index.add("zzzzz " * 60 + "dog", source="rest", metadata={"tenant": "rest"})
    await index.add("cat", source="short", metadata={"tenant": "short"})
    await index.add("zzzzz " * 30 + "cat", source="long", metadata={"tenant": "long"})
    [best] = await index.search("kitten", k=1, where={"tenant": tenants})
    assert best.text == "cat" and best.source in tenants
