"""Replays of the GPT-4 logs that Yao et al. 2023 published with Tree of Thoughts."""

import json
import runpy
import statistics
from fractions import Fraction
from pathlib import Path

import pytest

from espy import Agent
from espy.flows import SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel


@pytest.fixture
def anyio_backend():
    return "asyncio"  # These are thousands of calls, and test_any_order.py shows that order cannot matter.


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


@pytest.mark.soak
async def test_voting_over_the_logged_samples_solves_five(puzzles):
    solved = 0
    for puzzle in puzzles:
        answer = await Agent(None, ScriptedModel(puzzle["samples"])).do_action(
            SelfConsistency(100), prompt="?"
        )
        solved += puzzle["samples_correct"][puzzle["samples"].index(answer)]
    assert solved == 5


async def test_stopping_early_saves_samples_and_changes_no_winner(puzzles):
    used = 0
    for puzzle in puzzles:
        agent = Agent(None, ScriptedModel(puzzle["samples"]))
        answer = await agent.do_action(SelfConsistency(100, confidence=0.95), prompt="?")
        assert answer == statistics.mode(puzzle["samples"])
        used += agent.usage.requests
    assert used == 3615


async def test_the_examples_checker_drops_illegal_steps_and_does_the_arithmetic():
    game = runpy.run_path(str(Path(__file__).parents[2] / "examples/game_of_24.py"))
    steps = {"3 3 8 8": "3 * 8 = 99\n12 + 12\n8 / 3", "8/3 3 8": "8 * 8\n3 - 8/3", "1/3 8": "8 / 1/3"}

    def reply(messages):
        _, proposing, numbers = messages[-1].text.rpartition("\nNumbers: ")
        return steps.get(numbers.removesuffix("\nSteps:"), "") if proposing else '{"value": "sure"}'

    flow = TreeOfThought(game["propose"], game["evaluate"], solved=game["solved"])
    root = game["State"](tuple(map(Fraction, [3, 3, 8, 8])))
    found = await Agent(None, ScriptedModel(reply)).do_action(flow, root)

    assert [node.state.steps for node in found.root.children] == [("3 * 8 = 24",), ("8 / 3 = 8/3",)]
    assert found.best.state.steps == ("8 / 3 = 8/3", "3 - 8/3 = 1/3", "8 / 1/3 = 24")
