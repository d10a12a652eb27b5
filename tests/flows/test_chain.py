from functools import partial

import pytest

from espy import Agent, ProviderError, Stream, function_completion, io_completion, stream_completion
from espy.flows import Chain, SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel


def prompts(agent):
    return [message.text for message in agent.messages.filter("user")]


async def test_each_step_gets_the_result_before_it_in_one_conversation():
    agent = Agent(None, ScriptedModel(["outline", "essay"]))

    assert await agent.do_action(Chain("Outline {input}.", "Expand {input} ({input})."), "bees") == "essay"

    assert prompts(agent) == ["Outline bees.", "Expand outline (outline)."]
    assert len(agent.model.requests[1].messages) == 3


async def test_braces_in_a_prompt_or_a_result_stay_text():
    agent = Agent(None, ScriptedModel(["{input} {0} {a.b} \\1 {", "ok"]))
    await agent.do_action(Chain('As {"k": 1}: {input}', "Fix {input} {other}"), "{x}")
    assert prompts(agent) == ['As {"k": 1}: {x}', "Fix {input} {0} {a.b} \\1 { {other}"]


async def test_an_action_gets_the_result_itself_if_it_takes_one():
    async def words(agent, text):
        return text.split()

    async def count(agent, items=()):
        return len(items)

    async def nudge(agent):
        agent.messages.push("Go on.")

    agent = Agent(None, ScriptedModel(["a b c", "three", "more"]))
    chain = Chain("List.", words, count, "Spell {input}.", nudge, io_completion)
    assert await agent.do_action(chain) == "more"
    assert prompts(agent) == ["List.", "Spell 3.", "Go on."]


@pytest.mark.parametrize("value", [0, "", False])
async def test_a_falsy_input_is_an_input(value):
    agent = Agent(None, ScriptedModel(["ok"]))
    await agent.do_action(Chain("<{input}>"), value)
    assert prompts(agent) == [f"<{value}>"]


async def test_chains_votes_and_typed_values_are_steps():
    agent = Agent(None, ScriptedModel(["one", "a", "b", "b", "ok", '{"value": 7}']))
    chain = Chain(
        Chain("First {input}"),
        SelfConsistency(3, Chain("Vote on {input}")),
        "Then {input}",
        partial(function_completion, target=int),
    )
    assert await agent.do_action(chain, "x") == 7
    assert prompts(agent) == ["First x", "Vote on one", "Then b"]


async def test_a_vote_on_an_action_with_no_input_is_given_none():
    agent = Agent(None, ScriptedModel(["draft", "a", "b", "b"]))
    assert await agent.do_action(Chain("Draft.", SelfConsistency(3))) == "b"


async def test_a_search_hands_on_its_best_state():
    search = TreeOfThought(lambda fork, s: [s + "a", s + "b"], lambda fork, s: s.count("b"), depth=2)
    agent = Agent(None, ScriptedModel(["ok"]))
    await agent.do_action(Chain(search, "Explain {input}"), ">")
    assert prompts(agent) == ["Explain >bb"]


async def test_a_stream_is_read_for_the_next_step_and_returned_from_the_last():
    async def streamed(agent, text):
        return await agent.do_action(stream_completion, prompt=text)

    agent = Agent(None, ScriptedModel(["one two", "three four"]))
    stream = await agent.do_action(Chain(streamed, streamed), "go")
    assert isinstance(stream, Stream)
    assert [piece async for piece in stream] == ["three ", "four"]
    assert [message.text for message in agent.messages] == ["go", "one two", "one two", "three four"]


async def test_a_failed_step_rolls_the_whole_chain_back():
    agent = Agent(None, ScriptedModel(["one", ProviderError("down")]))
    with pytest.raises(ProviderError):
        await agent.do_action(Chain("a", "b"))
    assert list(agent.messages) == []


async def test_a_missing_input_is_refused_before_any_call():
    agent = Agent(None, ScriptedModel([]))
    with pytest.raises(ValueError, match="do_action"):
        await agent.do_action(Chain("Summarise {input}"))


def test_wrong_steps_are_refused_where_they_are_written():
    with pytest.raises(ValueError, match="at least one"):
        Chain()
    with pytest.raises(TypeError, match="one prompt or one action"):
        Chain(["a", "b"])


async def test_a_whole_vote_can_follow_a_prompt():
    agent = Agent(None, ScriptedModel(["first", "a", "a"]))
    assert (await agent.do_action(Chain("Go.", SelfConsistency(2).vote))).counts == {"a": 2}


@pytest.mark.parametrize("flow", [Chain("Improve {input}"), TreeOfThought()], ids=["chain", "search"])
async def test_a_flow_that_wraps_nothing_is_refused_as_an_around_listener(flow):
    agent = Agent(None, ScriptedModel([]))
    agent.around("flow", flow)
    with pytest.raises(TypeError, match="not an `around` listener"):
        await agent.ask("?", "flow")
