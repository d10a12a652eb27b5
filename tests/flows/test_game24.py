"""Replays of the GPT-4 logs that Yao et al. 2023 published with Tree of Thoughts."""

import json

import pytest

from espy import Agent
from espy.flows import SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel


@pytest.fixture(scope="module")
def puzzles(shared):
    return [json.loads(line) for line in (shared / "data/game24.jsonl").read_text("utf-8").splitlines()]


async def test_beam_search_ends_on_the_authors_frontier(puzzles):
    solved = 0
    for puzzle in puzzles:
        flow = TreeOfThought(
            lambda fork, state, logged=puzzle["proposals"]: logged[state],
            lambda fork, state, logged=puzzle["values"]: logged[state],
            breadth=5,
            depth=4,
        )
        found = await Agent(None, ScriptedModel([])).do_action(flow, "")

        verdicts = dict(zip(puzzle["frontier"], puzzle["frontier_correct"], strict=True))
        assert [node.state for node in found.frontier] == list(verdicts)
        solved += any(verdicts[node.state] for node in found.frontier)
    assert (solved, len(puzzles)) == (35, 50)


async def test_voting_over_the_logged_samples_solves_five(puzzles):
    solved = 0
    for puzzle in puzzles:
        answer = await Agent(None, ScriptedModel(puzzle["samples"])).do_action(
            SelfConsistency(100), prompt="?"
        )
        solved += puzzle["samples_correct"][puzzle["samples"].index(answer)]
    assert solved == 5
