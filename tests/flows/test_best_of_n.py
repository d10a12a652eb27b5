import json
import math
import random

import pytest

from espy import Agent, Budget, InvalidOutputError, ProviderError
from espy.flows import BestOfN
from espy.testing import ScriptedModel
from tests.flows.helpers import Gate, notes_of, saying, texts


def value(fork, text):
    return float(text)


async def test_the_first_fork_with_the_highest_score_is_adopted():
    agent = saying("1", "3.0", "2", "3")
    assert await agent.do_action(BestOfN(4, value), prompt="?") == "3.0"
    assert (texts(agent.messages), agent.usage.requests) == (["?", "3.0"], 4)


async def test_the_samples_run_at_once_and_so_do_their_scores():
    sampling, scoring = Gate(5), Gate(5)

    async def reply(messages):
        await sampling.wait()
        return "yes"

    async def score(fork, text):
        await scoring.wait()
        return 1

    assert await Agent(None, ScriptedModel(reply)).do_action(BestOfN(5, score), "?") == "yes"


async def test_enough_stops_after_the_first_wave_that_has_it():
    rng = random.Random(0)
    for _ in range(30):
        scores = [rng.randrange(10) for _ in range(rng.randint(1, 12))]
        first = next((n for n, score in enumerate(scores, 1) if score >= 8), len(scores))
        taken = min(len(scores), next(total for total in (1, 3, 7, 15) if total >= first))
        agent = saying(*map(str, scores))
        notes = notes_of(agent)
        assert await agent.do_action(BestOfN(len(scores), value, enough=8), "?") == str(max(scores[:taken]))
        assert agent.usage.requests == taken
        assert notes[0][1]["stopped"] == ("enough" if taken < len(scores) else None)


async def test_zero_can_be_enough():
    assert await saying("0").do_action(BestOfN(5, value, enough=0), "?") == "0"


async def test_the_note_has_each_score_and_the_adopted_sample():
    def score(fork, text):
        if text == "eh":
            raise InvalidOutputError("no number")
        return float(text)

    agent = saying("-inf", ProviderError("down"), "eh", "2")
    notes = notes_of(agent)
    with pytest.warns(UserWarning, match="2 of BestOfN's samples failed"):
        await agent.do_action(BestOfN(4, score), "?")
    samples = [
        {"answer": "-inf", "score": "-inf", "error": None},
        {"answer": None, "score": None, "error": "ProviderError: down"},
        {"answer": "eh", "score": None, "error": "InvalidOutputError: no number"},
        {"answer": "2", "score": 2.0, "error": None},
    ]
    assert notes == [("best_of", {"samples": samples, "adopted": 3, "stopped": None})]
    json.dumps(notes, allow_nan=False)


@pytest.mark.parametrize("enough", [None, 99])
async def test_when_the_budget_runs_out_the_best_so_far_stands(enough):
    agent = saying("1", "3", "2", "0", budget=Budget(requests=4))
    notes = notes_of(agent)
    assert await agent.do_action(BestOfN(30, value, enough=enough), "?") == "3"
    assert notes[0][1]["stopped"] == "budget"


@pytest.mark.parametrize(("score", "error"), [("7", TypeError), (None, TypeError), (math.nan, ValueError)])
async def test_a_score_that_is_no_number_is_named_and_the_buffer_is_kept(score, error):
    agent = saying("a", "b")
    with pytest.raises(error, match=r"^score .*'b'"):
        await agent.do_action(BestOfN(2, lambda fork, text: 1 if text == "a" else score), prompt="?")
    assert list(agent.messages) == []


@pytest.mark.parametrize("settings", [{"samples": 0}, {"score": 1}, {"enough": "1"}, {"enough": math.nan}])
def test_a_wrong_setting_is_named_where_it_is_written(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        BestOfN(**{"samples": 3, "score": value, **settings})
