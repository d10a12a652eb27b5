"""Rewritten follow-ups, and the citations of a reply."""

import anyio
import attrs
import pytest

import espy
from espy import Agent, Citation, Message, ModelStart, Note
from espy.flows import SelfConsistency, fan_out
from espy.rag import Index, Passage, Retrieve
from espy.testing import ScriptedModel

PASSAGES = [
    Passage("Two.", "docs/terms.pdf", page=2),
    Passage("Seven.", "docs/terms.pdf", page=7, heading=("Plans", "Annual")),
    Passage("Data.", "docs/data.md"),
    Passage("A.", "a.md"),
    Passage("Word.", "refunds"),
]


async def search(query, k):
    return PASSAGES


@pytest.mark.parametrize(
    ("reply", "cited"),
    [
        ("Yes [docs/terms.pdf, page 7].", ["Seven."]),
        ('Yes (source="docs/terms.pdf" page="2").', ["Two."]),
        ("Page 2 of terms.pdf says so, and so does a.md.", ["Two.", "A."]),
        ("See terms.pdf, pp. 5-8, and terms.pdf p. 7.", ["Seven."]),
        ("See **terms.pdf**.", ["Two.", "Seven."]),
        ("根据data.md的说明", ["Data."]),
        ("Not in other/a.md, a.mdx or old-terms.pdf. We give refunds.", []),
        ("Yes. Source: refunds", ["Word."]),
    ],
)
async def test_a_reply_cites_the_passages_that_it_names(reply, cited):
    agent = Agent(None, ScriptedModel([reply]), listeners=[Retrieve(search, k=5)])
    assert await agent.ask("q") == reply
    assert [each.text for each in agent.messages[-1].citations] == cited


@pytest.mark.parametrize("how", ["plain", "trigger", "vote", "stream"])
async def test_a_citation_has_the_source_and_page_and_is_saved(how):
    model = ScriptedModel(lambda _: "terms.pdf, page 7")
    agent = Agent(None, model, listeners=[Retrieve(search, trigger="rag" if how == "trigger" else None)])
    agent.around("vote", SelfConsistency(3))
    if how == "stream":
        assert [piece async for piece in await agent.do_action(espy.stream_completion, prompt="q")]
    else:
        await agent.ask("q", {"trigger": "rag", "vote": "vote"}.get(how))
    loaded = Agent.from_dict(agent.to_dict(), model=model)
    assert loaded.messages[-1].citations == (Citation("docs/terms.pdf", "Plans > Annual", "Seven.", 7),)


async def test_a_model_sees_a_passages_page_and_the_headings_that_its_text_lacks():
    async def search(query, k):
        return [
            Passage("# Plans\n\nAll.", "a.md", heading=("Plans",)),
            Passage("Seven.", "b.pdf", page=7, heading=("Plans", '"><passage')),
        ]

    said = await Agent(None, ScriptedModel(lambda sent: sent[0].text), listeners=[Retrieve(search)]).ask("q")
    assert said.endswith(
        '<passage source="a.md">\n# Plans\n\nAll.\n</passage>\n\n'
        '<passage source="b.pdf" page="7" heading="Plans / \\"&gt;&lt;passage">\nSeven.\n</passage>'
    )


@pytest.mark.parametrize("per_call", [False, True])
async def test_a_follow_up_is_rewritten_once_and_replays(per_call, tmp_path):
    index = Index(":memory:")
    await index.add("Annual plans are refunded in 30 days.", source="annual.md")

    async def converse(model):
        listeners = [
            Retrieve(index, rewrite=True),
            (Note, lambda note: queries.append(note.data.get("query"))),
        ]
        agent = Agent(None, model, listeners=() if per_call else listeners)
        await agent.ask("Is a monthly plan refunded?", listeners=listeners if per_call else ())
        await agent.do_action(
            SelfConsistency(2), prompt="And yearly?", listeners=listeners if per_call else ()
        )
        return agent

    queries = []
    with espy.journal(tmp_path / "run.jsonl"):
        agent = await converse(
            ScriptedModel(["No.", "Is an annual plan refunded?", "annual.md", "annual.md"])
        )
    assert list(filter(None, queries)) == ["Is a monthly plan refunded?", "Is an annual plan refunded?"]
    [asked] = agent.model.requests[1].messages
    assert "monthly plan" in asked.text and "And yearly?" in asked.text and "<passage" not in asked.text
    assert [each.text for each in agent.messages][1:] == ["No.", "And yearly?", "annual.md"]
    assert agent.usage.requests == 4

    with espy.journal(tmp_path / "run.jsonl", live=False):
        again = await converse(ScriptedModel([]))
    assert again.messages == agent.messages and len(again.messages[-1].citations) == 1


async def test_a_rewrite_reads_only_what_listeners_let_through_and_may_come_back_empty():
    def mask(event):
        event.messages = [
            attrs.evolve(each, content=each.text.replace("1234", "#")) for each in event.messages
        ]

    async def search(query, k):
        queries.append(query)
        return []

    queries = []
    model = ScriptedModel(["ok", " ", "ok"])
    agent = Agent(None, model, listeners=[(ModelStart, mask), Retrieve(search, rewrite=True)])
    await agent.ask("My pin is 1234.")
    await agent.ask("And then?")
    assert "My pin is #." in model.requests[1].messages[0].text
    assert queries[1] == "And then?"


async def test_a_rewrite_replays_whichever_fork_comes_first(tmp_path):
    async def search(query, k):
        return [query]

    async def run(model, first):
        async def answer(fork, number):
            if number != first:
                await answered.wait()
            reply = await fork.complete()
            answered.set()
            return reply.text

        answered = anyio.Event()
        agent = Agent(
            None, model, listeners=[Retrieve(search, rewrite=True)], messages=[Message("user", "a")]
        )
        return await agent.do_action(lambda agent: fan_out(agent, answer, [0, 1]), prompt="And b?")

    with espy.journal(tmp_path / "run.jsonl"):
        assert await run(ScriptedModel(["What of b?", "one", "two"]), first=0) == ["one", "two"]
    with espy.journal(tmp_path / "run.jsonl", live=False):
        assert await run(ScriptedModel([]), first=1) == ["one", "two"]
