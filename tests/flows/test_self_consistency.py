import json
import math
import pickle
import random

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
from tests.flows.helpers import Gate, notes_of, saying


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
    [(name, note)] = notes
    ballots = note.pop("ballots")
    counts = [["[2]", 2], ["[1]", 1]]
    assert name == "vote"
    assert note == {
        "answer": "2",
        "counts": counts,
        "samples": 3,
        "errors": 1,
        "stopped": "budget",
        "adopted": 2,
    }
    assert ballots[:2] == [
        {"answer": "1", "key": "[1]", "weight": 1, "abstained": False, "error": None},
        {"answer": None, "key": None, "weight": None, "abstained": False, "error": "ProviderError: down"},
    ]
    assert ballots[4]["error"].startswith("BudgetError")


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
        ({"weight": 2}, TypeError),
        ({"action": None}, TypeError),
    ],
)
def test_a_wrong_setting_is_named_where_it_is_written(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        SelfConsistency(**{"samples": 3, **settings})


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


async def test_one_number_is_one_answer_and_its_key_stays_text():
    vote = await vote_on("990", "990", "1,000", "1000", "1000.00")
    assert (vote.answer, list(vote.counts.items())) == ("1,000", [("1,000", 3), ("990", 2)])
    for counts in (vote.counts, pickle.loads(pickle.dumps(vote)).counts):
        assert counts == {"1000": 3, "990": 2}
        assert (counts["1000.0"], 1000 in counts) == (3, False)
    assert "1000" not in (await vote_on("1,000", key=str)).counts


@pytest.mark.parametrize(
    "spellings",
    [
        ["1000", "**1,000**.", "+1000", "1e3", "1\u202f000", "1000.0", "\uff11\uff10\uff10\uff10"],
        [".5", "0.5", "0.50", "1/2", "5E-1"],
        ["-5", "\u22125", "\u20135", "-5.0"],
        ["0", "-0", "0.0"],
        ["100000", "1,00,000"],
        ["$1,000.50", "$1000.5"],
        ["12.50%", "12.5%"],
        ["2.50 kg", "2.5 kg"],
        ["It is 1,000 or 7.0.", "It is 1000 or 7"],
        ["It costs $2.50", "It costs $2.5"],
    ],
    ids=lambda spellings: spellings[0],
)
async def test_the_default_key_joins_the_spellings_of_a_number(spellings):
    assert len((await vote_on(*spellings)).counts) == 1


async def test_the_default_key_keeps_apart_what_only_looks_like_one_number():
    answers = ["007", "7", "$7", "1,2", "12", "1.2", "1.2.0", "Python 3.10", "Python 3.1", "1,2,345", "12345"]
    answers += ["0,123", "123", "9007199254740993", "9007199254740992", "1/0", "1e9999", "9" * 5000, "nan"]
    answers += ["v1.0", "v1", "1, 000", "1000", "1.000,5", "1,5", "2,100,200", "2, 100, 200"]
    assert len((await vote_on(*answers)).counts) == len(answers)


async def test_numbers_are_counted_by_value_however_they_are_written():
    rng = random.Random(0)
    values = [rng.choice([-1, 1]) * rng.randrange(1, 8) ** 7 / 4 for _ in range(80)]
    texts = [format(value, rng.choice([",.2f", ".3f", "+.2f", ".12e", ",", ""])) for value in values]
    counts = (await vote_on(*texts)).counts
    assert {float(text.replace(",", "")): n for text, n in counts.items()} == {
        v: values.count(v) for v in values
    }


def digits_or_none(text):
    return int(text) if text.isdigit() else None


async def test_a_sample_whose_key_is_none_abstains():
    agent = saying("eh", "7", "um", "eh", "7")
    notes = notes_of(agent)
    vote = await agent.do_action(SelfConsistency(5, key=digits_or_none).vote, prompt="?")
    assert (vote.answer, vote.counts, vote.samples) == ("7", {7: 2}, ("7", "7"))
    assert (vote.abstained, vote.errors) == (("eh", "um", "eh"), ())
    assert [ballot["abstained"] for ballot in notes[0][1]["ballots"]] == [True, False, True, True, False]
    assert notes[0][1]["adopted"] == 1


async def test_if_all_abstain_the_first_stands():
    vote = await vote_on("eh", "um", key=digits_or_none)
    assert (vote.answer, vote.counts, vote.abstained) == ("eh", {None: 2}, ())


async def test_abstaining_gives_no_confidence():
    vote = await vote_on(*"xxxx7777xx", key=digits_or_none, confidence=0.95)
    assert (vote.counts, len(vote.abstained), vote.stopped) == ({7: 4}, 4, "confidence")


async def test_a_typed_none_is_an_answer_under_the_default_key():
    agent = saying('{"value": 7}', '{"value": null}', '{"value": null}')
    assert await agent.do_action(SelfConsistency(3, function_completion), int | None, prompt="?") is None


async def test_key_may_be_async():
    async def first(text):
        return text[0]

    assert (await vote_on("b", "ax", "ay", key=first)).counts == {"a": 2, "b": 1}


async def test_a_sample_counts_for_its_weight_and_the_heaviest_of_the_winners_is_adopted():
    weights = {"a": 0.5, "b": 1, "B": 2}
    agent = saying("a", "a", "b", "a", "B")
    flow = SelfConsistency(5, weight=lambda fork, text: weights[text])
    vote = await agent.do_action(flow.vote, prompt="?")
    assert (vote.answer, list(vote.counts.items())) == ("B", [("b", 3), ("a", 1.5)])
    assert agent.messages[-1].text == "B"


async def test_equal_weights_leave_it_to_the_number_of_samples():
    assert (await vote_on("a", "b", "b", weight=lambda fork, text: 0)).answer == "b"


async def test_one_heavy_sample_gives_no_confidence():
    vote = await vote_on(*"baaaaaaa", weight=lambda fork, text: 100 if text == "b" else 1, confidence=0.95)
    assert (vote.answer, len(vote.samples), vote.stopped) == ("b", 8, None)


async def test_a_sample_that_abstains_is_not_weighed():
    vote = await vote_on("eh", "7", key=digits_or_none, weight=lambda fork, text: int(text))
    assert vote.counts == {7: 7}


@pytest.mark.parametrize("weight", [-1, math.inf, math.nan, "1", None])
async def test_a_wrong_weight_is_named(weight):
    with pytest.raises((TypeError, ValueError), match=r"weight.*'a'"):
        await vote_on("a", weight=lambda fork, text: weight)
