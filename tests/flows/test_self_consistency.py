import json

import attrs
import pytest

from espy import (
    Agent,
    AuthError,
    Budget,
    BudgetError,
    InvalidOutputError,
    Paused,
    ProviderError,
    ToolCall,
    ToolStart,
    function_completion,
    io_completion,
    react,
    stream_completion,
    tool,
)
from espy.flows import SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel
from tests.flows.helpers import Gate, notes_of


def saying(*replies, **options):
    return Agent(None, ScriptedModel(replies), **options)


async def vote_on(*replies, **options):
    return await saying(*replies).do_action(SelfConsistency(len(replies), **options).vote, prompt="?")


async def test_the_first_fork_with_the_commonest_answer_is_adopted():
    agent = saying("Lyon", "Paris.", " paris", "PARIS")

    assert await agent.do_action(SelfConsistency(4), prompt="Capital?") == "Paris."

    assert [message.text for message in agent.messages] == ["Capital?", "Paris."]
    assert agent.usage.requests == 4


async def test_a_vote_shows_its_whole_count():
    vote = await vote_on("b", "A", "a!", "c", "B", "a")
    assert (vote.answer, vote.errors, vote.stopped) == ("A", (), None)
    assert vote.samples == ("b", "A", "a!", "c", "B", "a")
    assert list(vote.counts.items()) == [("a", 3), ("b", 2), ("c", 1)]
    assert vote.counts == {"c": 1, "b": 2, "a": 3}
    assert "z" not in vote.counts
    assert repr(vote.counts) == "{'a': 3, 'b': 2, 'c': 1}"


async def test_a_tie_goes_to_the_earliest():
    assert (await vote_on("x", "y", "y", "x")).answer == "x"


async def test_all_samples_run_at_once():
    gate = Gate(9)

    async def reply(messages):
        await gate.wait()
        return "yes"

    assert await Agent(None, ScriptedModel(reply)).do_action(SelfConsistency(9), prompt="?") == "yes"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("**42**", "42."),
        ("“Yes”", "`yes`\n"),
        ("「東京」。", "東京"),
        ("STRASSE", "straße"),
        ("café", "cafe\u0301"),
        ("- Paris", "Paris"),
        ("(-5).", "-5"),
        ("...5", "5"),
    ],
)
async def test_the_default_key_ignores_case_and_what_surrounds_an_answer(one, other):
    assert len((await vote_on(one, other)).counts) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [("-5", "5"), (".5", "5"), ("-.5", ".5"), ("1.5", "15"), ("5%", "5"), ("C#", "C"), ("?", "!")],
)
async def test_the_default_key_keeps_what_changes_an_answer(one, other):
    assert len((await vote_on(one, other)).counts) == 2


@attrs.define
class Box:
    size: int


@pytest.mark.parametrize(
    "make", [lambda n: [n], lambda n: {"a": [n], "b": {n}}, lambda n: ([n], 1), lambda n: {n}, Box]
)
async def test_keys_need_not_be_hashable(make):
    vote = await vote_on("1", "2", "2", key=lambda text: make(int(text)))
    assert vote.answer == "2"
    assert (vote.counts[make(2)], vote.counts[make(1)]) == (2, 1)


async def test_args_go_to_the_action():
    agent = saying('{"size": 1}', '{"size": 2}', '{"size":2}')
    assert await agent.do_action(SelfConsistency(3, function_completion), Box, prompt="?") == Box(2)


async def test_as_a_listener_it_votes_on_what_it_wraps_and_only_when_triggered():
    agent, fired = saying("a", "b", "b", "plain"), []
    agent.around("vote", SelfConsistency(3))
    agent.on("rag", fired.append)

    assert await agent.do_action(io_completion, trigger=["rag", "vote"], prompt="?") == "b"
    assert await agent.ask("!") == "plain"

    assert fired == [agent]
    assert [message.text for message in agent.messages] == ["?", "b", "!", "plain"]


async def test_a_vote_can_be_awaited_directly():
    agent = saying("a", "b", "b")
    agent.messages.push("?")
    assert (await SelfConsistency(3).vote(agent)).answer == agent.messages[-1].text == "b"


async def waves(replies, samples, confidence):
    """The vote, and how many samples each of its waves had."""
    script, sizes, flying = iter(replies), [], 0

    async def sample(fork):
        nonlocal flying
        if not flying:
            sizes.append(0)
        flying, sizes[-1] = flying + 1, sizes[-1] + 1
        text = next(script)
        await fork.ask("?")
        flying -= 1
        return text

    agent = Agent(None, ScriptedModel(lambda messages: "ok"))
    return await SelfConsistency(samples, sample, confidence=confidence).vote(agent), sizes


@pytest.mark.parametrize(
    ("replies", "samples", "confidence", "sizes", "stopped"),
    [
        ("aaaa", 40, 0.95, [4], "confidence"),  # 4 to 0 is 31/32, and 3 to 0 only 15/16.
        ("aaaaaa", 40, 0.99, [6], "confidence"),
        ("a", 40, 0.3, [1], "confidence"),
        ("aaabaaa", 40, 0.95, [4, 3], "confidence"),  # 6 to 1 is 247/256, and 5 to 1 only 15/16.
        ("abcdaaaaa", 40, 0.95, [4, 5], "confidence"),  # Only the runner-up counts against the leader.
        ("ababababab", 10, 0.95, [4, 6], None),
        ("aaa", 3, 0.95, [3], None),
        ("aaaa", 4, 0.95, [4], None),
    ],
)
async def test_each_wave_is_the_smallest_that_could_stop(replies, samples, confidence, sizes, stopped):
    vote, seen = await waves(replies, samples, confidence)
    assert (seen, vote.stopped, vote.answer) == (sizes, stopped, "a")


async def test_failed_samples_are_recorded_and_the_rest_go_on():
    down, invalid = ProviderError("down", status=500), InvalidOutputError("bad")
    with pytest.warns(UserWarning, match="2 of the vote's samples failed.*ProviderError: down") as warned:
        vote = await vote_on(down, "a", invalid, "a")
    assert (vote.answer, vote.samples, vote.errors) == ("a", ("a", "a"), (down, invalid))
    assert len(warned) == 1


async def test_failed_samples_use_up_samples_but_give_no_confidence():
    agent = saying(*[ProviderError("down")] * 4, "a", "a")
    with pytest.warns(UserWarning, match="4 of"):
        vote = await agent.do_action(SelfConsistency(6, confidence=0.95).vote, prompt="?")
    assert (len(vote.samples), vote.stopped) == (2, None)


async def test_when_every_sample_fails_the_first_error_is_raised():
    agent = saying(ProviderError("first"), ProviderError("second"))
    with pytest.raises(ProviderError, match="first"):
        await agent.do_action(SelfConsistency(2), prompt="?")
    assert list(agent.messages) == []


@pytest.mark.parametrize("error", [AuthError("no key"), KeyError("bug")])
async def test_other_errors_end_the_vote(error):
    with pytest.raises(type(error)):
        await vote_on("a", error, "a")


async def test_an_error_in_key_ends_the_vote_and_rolls_back():
    agent = saying("1", "one", "1")
    with pytest.raises(ValueError, match="'one'"):
        await agent.do_action(SelfConsistency(3, key=int), prompt="?")
    assert list(agent.messages) == []


async def test_key_can_leave_a_sample_out():
    def number(text):
        if not text.isdigit():
            raise InvalidOutputError("no number")
        return int(text)

    with pytest.warns(UserWarning, match="no number"):
        assert (await vote_on("eh", "eh", "7", key=number)).counts == {7: 1}


@pytest.mark.parametrize("confidence", [None, 0.95])
async def test_when_the_budget_runs_out_it_counts_what_it_has(confidence):
    agent = saying("a", "b", "b", budget=Budget(requests=3))
    vote = await agent.do_action(SelfConsistency(30, confidence=confidence).vote, prompt="?")
    assert (vote.answer, len(vote.samples), vote.errors, vote.stopped) == ("b", 3, (), "budget")


async def test_with_no_budget_at_all_it_raises():
    with pytest.raises(BudgetError):
        await saying(budget=Budget(requests=0)).do_action(SelfConsistency(3), prompt="?")


@pytest.mark.parametrize("typed", [False, True])
async def test_a_reply_that_the_budget_cut_off_is_neither_a_vote_nor_a_failure(typed):
    text = '{"size": 1' + " " * 400 + "}"
    agent = Agent(None, ScriptedModel(lambda messages: text), budget=Budget(tokens=300))
    flow = SelfConsistency(9, function_completion) if typed else SelfConsistency(9, key=json.loads)
    vote = await agent.do_action(flow.vote, Box if typed else (), prompt="?")
    assert (len(vote.samples), vote.errors, vote.stopped) == (2, (), "budget")
    assert agent.usage.requests == 3


def calls_then_answers(messages):
    return "done" if messages[-1].role == "tool" else ToolCall(id="c1", name="act", args={})


async def test_a_tool_with_side_effects_is_refused_before_any_call():
    agent = Agent(None, ScriptedModel(calls_then_answers), tools=[tool(name="act")(lambda: "paid")])
    with pytest.raises(ValueError, match="repeatable"):
        await agent.do_action(SelfConsistency(7, react), prompt="?")
    assert agent.model.requests == []

    assert await agent.ask("And outside the vote?") == "done"


async def test_a_pause_leaves_the_call_pending_on_the_agent_itself():
    agent = Agent(
        None, ScriptedModel(calls_then_answers), tools=[tool(name="act", repeatable=True)(lambda: "x")]
    )
    agent.on(ToolStart, lambda event: event.pause())
    agent.around("vote", SelfConsistency(3))

    with pytest.raises(Paused) as caught:
        await agent.ask("?", "vote")

    assert caught.value.agent is agent
    assert [call.id for call in agent.pending] == ["c1"]
    agent.approve("c1")
    assert await agent.do_action(react) == "done"
    assert [message.role for message in agent.messages] == ["user", "assistant", "tool", "assistant"]


async def test_streams_cannot_be_voted_on():
    agent = saying("a", "a", "later")
    with pytest.raises(TypeError, match="streams"):
        await agent.do_action(SelfConsistency(2, stream_completion), prompt="?")
    assert list(agent.messages) == []


async def test_a_vote_leaves_a_note_for_traces():
    agent = saying("1", ProviderError("down"), "2", "2", budget=Budget(requests=4))
    notes = notes_of(agent)
    with pytest.warns(UserWarning, match="1 of"):
        await agent.do_action(SelfConsistency(5, key=lambda text: [int(text)]), prompt="?")
    counts = [["[2]", 2], ["[1]", 1]]
    assert notes == [
        ("vote", {"answer": "2", "counts": counts, "samples": 3, "errors": 1, "stopped": "budget"})
    ]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"samples": 0}, ValueError),
        ({"samples": -1}, ValueError),
        ({"samples": 2.5}, TypeError),
        ({"samples": True}, TypeError),
        ({"confidence": 95}, ValueError),
        ({"confidence": 1}, ValueError),
        ({"confidence": float("nan")}, ValueError),
        ({"confidence": "high"}, TypeError),
        ({"key": "answer"}, TypeError),
        ({"action": None}, TypeError),
    ],
)
def test_a_wrong_setting_is_named_where_it_is_written(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        SelfConsistency(**{"samples": 3, **settings})


async def test_a_question_given_as_args_is_pointed_to_prompt():
    with pytest.raises(TypeError, match=r"'Why\?'.*prompt="):
        await saying().do_action(SelfConsistency(3), "Why?")


async def test_searches_vote_by_their_best_state():
    async def propose(fork, state):
        return [await fork.ask(state)]

    flow = SelfConsistency(3, TreeOfThought(propose, lambda fork, state: 1, depth=1))
    assert (await saying("no", "Yes.", "yes").do_action(flow.vote, "?")).counts == {"yes": 2, "no": 1}


async def test_a_vote_given_as_a_pair_goes_around_the_action():
    agent = saying("b", "a", "a", listeners=[("vote", SelfConsistency(3))])
    assert (await agent.ask("?", "vote"), len(agent.messages)) == ("a", 2)


async def test_a_grades_minus_is_no_punctuation():
    assert (await vote_on("A-", "A", "a-.", "A -")).counts == {"a-": 2, "a": 2}
