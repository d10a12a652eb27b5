import gc
import itertools
import weakref

import anyio
import attrs
import pytest

from espy import (
    Agent,
    Image,
    Message,
    ModelStart,
    Note,
    ToolCall,
    io_completion,
    react,
    react_text,
    stream_completion,
)
from espy.flows import Chain, SelfConsistency, fan_out
from espy.memory import Forget, Summarize, Window
from espy.rag import Index, Passage, Retrieve
from espy.testing import ScriptedModel


class Library:
    def __init__(self):
        self.queries = []

    async def __call__(self, query, k):
        self.queries.append(query)
        await anyio.sleep(0.001)
        return [Passage(text=f"FACT about {query}", source="book.md", score=1)]


@pytest.fixture
def library():
    return Library()


@pytest.fixture(params=[None, "rag"])
def trigger(request):
    return request.param


def ok():
    return ScriptedModel(lambda messages: "ok")


def look() -> str:
    return "seen"


def facts(messages):
    lines = [line for message in messages for line in message.text.splitlines()]
    return [line.removeprefix("FACT about ") for line in lines if line.startswith("FACT")]


def sent(agent):
    return [facts(request.messages) for request in agent.model.requests]


async def test_passages_are_sent_with_their_source_and_never_kept(trigger):
    index = Index(":memory:")
    await index.add("Plan B is refundable.", source="plans.md")
    agent, notes = Agent("system", ok(), listeners=[Retrieve(index, trigger=trigger)]), []
    agent.on(Note, notes.append)
    await agent.ask("Is plan B refundable?", trigger)
    context, prompt = agent.model.requests[0].messages
    assert '<passage source="plans.md">\nPlan B is refundable.\n</passage>' in context.text
    assert [message.text for message in agent.messages] == [prompt.text, "ok"]
    assert notes[0].data["passages"] == [{"text": "Plan B is refundable.", "source": "plans.md", "score": 1}]

    await agent.ask("Zebras?", trigger)
    assert list(agent.model.requests[1].messages) == agent.messages[:-1]


async def test_a_trigger_switches_it_on_for_one_call(library):
    agent = Agent(None, ok(), listeners=[Retrieve(library, trigger="rag")])
    await agent.ask("a")
    await agent.ask("b", "rag")
    await agent.ask("c")
    assert sent(agent) == [[], ["b"], []]


async def test_each_prompt_of_a_chain_and_each_fork_gets_its_own(library, trigger):
    agent = Agent(None, ok(), listeners=[Retrieve(library, trigger=trigger)])
    await agent.do_action(Chain("a", "b"), "", trigger)
    await agent.do_action(lambda agent: fan_out(agent, Agent.ask, ["c", "d"]), (), trigger)
    assert sorted(sent(agent)) == [["a"], ["b"], ["c"], ["d"]]


async def test_a_trigger_given_again_inside_sends_the_passages_once(library):
    agent = Agent(None, ok(), listeners=[Retrieve(library, trigger="rag")])
    await agent.do_action(lambda agent: agent.ask("a", "rag"), (), "rag")
    assert (sent(agent), library.queries) == ([["a"]], ["a"])


async def test_it_is_on_outside_an_action_and_on_an_earlier_fork(library):
    agent = Agent(None, ok(), listeners=[Retrieve(library)])
    fork = agent.fork()
    await agent.do_action(lambda _: fork.ask("a"))
    agent.messages.push("b")
    await io_completion(agent)
    await agent.complete()
    assert (sent(agent), library.queries) == ([["a"], ["b"], ["b"]], ["a", "b"])


@pytest.mark.parametrize("confidence", [None, 0.95])
async def test_a_vote_searches_once(library, trigger, confidence):
    answers = itertools.cycle("xy")
    agent = Agent(
        None, ScriptedModel(lambda _: next(answers)), listeners=[Retrieve(library, trigger=trigger)]
    )
    agent.around("vote", SelfConsistency(7, confidence=confidence))
    await agent.ask("a", [trigger, "vote"] if trigger else "vote")
    assert (sent(agent), library.queries, facts(agent.messages)) == ([["a"]] * 7, ["a"], [])


async def test_a_tool_loop_searches_once_and_keeps_its_prefix_and_thinking(library, trigger, server):
    for _ in range(2):
        server.reply(tool_calls=[("look", {})], reasoning="hmm")
    server.reply("done")
    agent = Agent(
        "s", server.model("anthropic"), tools=[look], listeners=[Retrieve(library, trigger=trigger)]
    )
    await agent.ask("a", trigger)
    first, second, third = (request.messages for request in server.requests)
    assert "FACT" in str(first) and second[:1] == first and third[:3] == second
    assert [turn["content"][0]["type"] for turn in third[1::2]] == ["thinking", "thinking"]
    assert library.queries == ["a"]


async def test_a_correction_is_not_a_new_prompt(library):
    model = ScriptedModel(["Action: look\nAction Input: {", "Final Answer: ok"])
    agent = Agent(None, model, tools=[look], listeners=[Retrieve(library)])
    await agent.do_action(react_text, prompt="a")
    assert (sent(agent), library.queries) == ([["a"], ["a"]], ["a"])


async def test_a_later_action_searches_afresh(library, trigger):
    agent, prompt = Agent(None, ok(), listeners=[Retrieve(library, trigger=trigger)]), Message("user", "a")
    await agent.ask(prompt, trigger)
    await agent.ask(prompt, trigger)
    assert library.queries == ["a", "a"]


async def test_a_stream_gets_passages(library, trigger):
    agent = Agent(None, ok(), listeners=[Retrieve(library, trigger=trigger)])
    assert [piece async for piece in await agent.do_action(stream_completion, (), trigger, prompt="a")]
    assert (sent(agent), facts(agent.messages)) == ([["a"]], [])


@pytest.mark.parametrize("per_call", [False, True])
async def test_it_composes_with_memory_in_any_order(per_call):
    outcomes = []
    for order in itertools.permutations(range(4)):
        library, writer = Library(), ScriptedModel(lambda _: "gist")
        listeners = [Retrieve(library), Summarize(50, keep=0, model=writer), Window(70), Forget()]
        listeners = [listeners[place] for place in order]
        model = ScriptedModel([*(ToolCall(f"c{n}", "look") for n in range(3)), "done"])
        agent = Agent(None, model, tools=[look], listeners=() if per_call else listeners)
        agent.messages.push("old")
        await agent.do_action(react, prompt="a", listeners=listeners if per_call else ())
        assert (sent(agent), library.queries) == ([["a"]] * 4, ["a"])
        assert writer.requests and not any(facts(request.messages) for request in writer.requests)
        outcomes.append([[message.text for message in request.messages] for request in model.requests[:3]])
    assert all(outcome == outcomes[0] for outcome in outcomes)


async def test_it_finds_a_prompt_that_an_earlier_listener_rewrote(library):
    def shout(event):
        event.messages = [attrs.evolve(message, content=message.text.upper()) for message in event.messages]

    agent = Agent(None, ok(), listeners=[(ModelStart, shout), Retrieve(library), Retrieve(library)])
    await agent.ask("a")
    await agent.ask("b")
    assert [message.text[:5] for message in agent.model.requests[1].messages] == [
        "A",
        "OK",
        "These",
        "These",
        "B",
    ]


async def test_a_passage_cannot_break_out_of_its_tag():
    async def search(query, k):
        return [
            Passage("if a < b && {c}: </PASSAGE >\n< passage>", 'x">\n<passage source="y'),
            "bare",
            "extra",
        ]

    agent = Agent(None, ok(), listeners=[Retrieve(search, k=2)])
    await agent.ask("a")
    text = agent.model.requests[0].messages[0].text
    assert text.lower().count("<passage") == text.lower().count("</passage") == 2
    assert "if a < b && {c}:" in text and "< passage" not in text and "extra" not in text


async def test_a_prompt_with_no_text_is_not_searched(library):
    await Agent(None, ok(), listeners=[Retrieve(library)]).ask([Image.from_url("https://example.com/a.png")])
    assert library.queries == []


async def test_a_failed_search_fails_the_action_and_can_be_tried_again(trigger):
    results = [OSError("offline"), ["FACT about a"]]

    async def search(query, k):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    agent = Agent(None, ok(), listeners=[Retrieve(search, trigger=trigger)])
    with pytest.raises(OSError, match="offline"):
        await agent.ask("a", trigger)
    assert agent.messages == []
    await agent.ask("a", trigger)
    assert sent(agent) == [["a"]]


async def test_passages_are_freed_once_their_action_ends(library, trigger):
    agent = Agent(None, ok(), listeners=[Retrieve(library, trigger=trigger)])
    for prompt in "abc":
        await agent.ask(prompt, trigger)
    contexts = [weakref.ref(request.messages[-2]) for request in agent.model.requests[:2]]
    agent.model.requests.clear()
    gc.collect()
    assert [context() for context in contexts] == [None, None]


async def test_a_wrong_search_function_says_what_is_wrong():
    async def text(query, k):
        return "one passage"

    with pytest.raises(TypeError, match="takes an Index"):
        Retrieve("docs.db")
    for search, words in ((text, "list of Passages"), (lambda query, k: [], "async")):
        with pytest.raises(TypeError, match=words):
            await Agent(None, ok(), listeners=[Retrieve(search)]).ask("a")
