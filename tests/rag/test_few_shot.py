import dataclasses
import random

import anyio
import attrs
import pytest

from espy import Agent, Message, ModelStart, Note, ToolCall, io_completion
from espy.flows import SelfConsistency, fan_out
from espy.rag import FewShot, Retrieve
from espy.testing import ScriptedModel

PAIRS = [("My card was stolen", "lost"), ("The transfer is late", "transfer"), ("What is my PIN?", "pin")]


def ok():
    return ScriptedModel(lambda messages: "ok")


def sent(model, index=-1):
    return [message.text for message in model.requests[index].messages]


class Vowels:
    def __init__(self):
        self.calls = []

    async def embed(self, texts):
        self.calls.append(texts)
        await anyio.sleep(0.001)
        return [[text.count(vowel) for vowel in "aeo"] for text in texts]


async def test_all_examples_go_before_the_prompt_and_stay_out_of_the_buffer():
    agent = Agent(model=ok(), listeners=[FewShot(PAIRS[:2])])
    await agent.ask("one")
    await agent.ask("two")
    assert sent(agent.model) == ["one", "ok", *PAIRS[0], *PAIRS[1], "two"]
    assert [m.role for m in agent.model.requests[-1].messages] == ["user", "assistant"] * 3 + ["user"]
    assert [m.text for m in agent.messages] == ["one", "ok", "two", "ok"]


async def test_the_nearest_by_words_comes_last_and_a_note_says_which():
    notes = []
    agent = Agent(model=ok(), listeners=[FewShot(PAIRS, k=2), (Note, notes.append)])
    await agent.ask("A TRANSFER to the card is late")
    assert sent(agent.model)[:-1] == [*PAIRS[0], *PAIRS[1]]
    assert [(n.name, n.data) for n in notes] == [("examples", {"prompts": [PAIRS[0][0], PAIRS[1][0]]})]


@pytest.mark.parametrize(("query", "answer"), [("我的卡丢了", "b"), ("???", "a"), ("", "a")])
async def test_a_prompt_with_no_spaces_or_no_words_gets_its_examples(query, answer):
    agent = Agent(model=ok(), listeners=[FewShot([("转账很慢", "a"), ("卡丢了", "b")], k=1)])
    await agent.ask(query)
    assert sent(agent.model)[1] == answer


async def test_each_example_is_its_own_nearest():
    rng = random.Random(0)
    prompts = sorted({" ".join(sorted(rng.sample("abcdefghijkl", rng.randint(1, 6)))) for _ in range(60)})
    agent = Agent(model=ScriptedModel(lambda messages: messages[0].text))
    agent.insert_listener(FewShot([(prompt, "x") for prompt in prompts], k=1))
    assert await fan_out(agent, Agent.ask, prompts) == prompts


async def test_the_examples_are_embedded_once_and_each_prompt_once():
    embedder = Vowels()
    agent = Agent(model=ScriptedModel(lambda messages: messages[1].text))
    agent.insert_listener(FewShot([("aaa", "A"), ("e", "E"), ("oo", "O")], 1, embedder))

    async def vote(fork, prompt):
        return await fork.do_action(SelfConsistency(3), prompt=prompt)

    assert await fan_out(agent, vote, ["banana", "geese", "solo"]) == ["A", "E", "O"]
    assert sorted(embedder.calls) == [["aaa", "e", "oo"], ["banana"], ["geese"], ["solo"]]


def test_one_listener_serves_several_event_loops():
    shots = FewShot([("aaa", "A"), ("e", "E")], 1, Vowels())
    for backend in ("asyncio", "trio"):
        agent = Agent(model=ScriptedModel(lambda messages: messages[1].text), listeners=[shots])
        assert anyio.run(agent.ask, "geese", backend=backend) == "E"


async def test_a_trigger_switches_it_on_once_however_it_nests():
    agent = Agent(model=ok(), listeners=[FewShot(PAIRS[:1], trigger="shots")])

    async def nested(agent):
        return await agent.do_action(io_completion, (), "shots")

    await agent.do_action(nested, (), "shots", prompt="one")
    await agent.ask("two")
    assert sent(agent.model, 0) == [*PAIRS[0], "one"]
    assert sent(agent.model, 1) == ["one", "ok", "two"]


async def test_each_step_of_a_tool_loop_has_them_in_the_same_place():
    def look() -> str:
        return "seen"

    model = ScriptedModel([ToolCall("1", "look"), "done"])
    await Agent(model=model, tools=[look], listeners=[FewShot(PAIRS, k=1)]).ask("PIN")
    assert sent(model) == [*PAIRS[2], "PIN", "", "seen"]


@pytest.mark.parametrize("order", [1, -1])
async def test_retrieved_passages_stay_next_to_the_prompt(order):
    async def search(query, k):
        return ["FACT"]

    agent = Agent(model=ok(), listeners=[FewShot(PAIRS[:1]), Retrieve(search)][::order])
    await agent.ask("one")
    *examples, passages, prompt = sent(agent.model)
    assert (examples, "FACT" in passages, prompt) == ([*PAIRS[0]], True, "one")


async def test_a_prompt_that_another_listener_rewrote_is_found():
    def shout(event):
        event.messages = [Message(m.role, m.text.upper()) for m in event.messages]

    agent = Agent(model=ok(), listeners=[(ModelStart, shout), FewShot(PAIRS[:1])])
    await agent.ask("one")
    await agent.ask("two")
    assert sent(agent.model) == ["ONE", "OK", *PAIRS[0], "TWO"]


@dataclasses.dataclass
class City:
    name: str


@attrs.frozen
class Town:
    name: str


@pytest.mark.parametrize("answer", [7, ["é"], "seven", City("Oslo"), Town("Bath")])
async def test_an_answer_is_shown_as_the_model_must_write_it(answer):
    agent = Agent(model=ScriptedModel(lambda messages: messages[1].text))
    agent.insert_listener(FewShot([("example", answer)]))
    assert await agent.ask("real", output=type(answer)) == answer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((["ab"],), "pair"),
        (([(1, "a")],), "prompt is text"),
        (([("a", " ")],), "empty"),
        (([("a", object())],), "JSON value"),
        ((PAIRS, 0), "k must"),
        ((PAIRS, 1, 5), "embedder"),
        ((PAIRS, 1, None, 1.5), "trigger"),
    ],
)
def test_a_wrong_argument_is_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        FewShot(*arguments)


async def test_a_broken_embedder_is_named_and_the_buffer_is_kept():
    class Broken:
        async def embed(self, texts):
            return [[float("nan")] for _ in texts]

    agent = Agent(model=ok(), listeners=[FewShot(PAIRS, 1, Broken())])
    with pytest.raises(ValueError, match="finite numbers"):
        await agent.ask("one")
    assert list(agent.messages) == []
