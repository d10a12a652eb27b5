import itertools
import math
import random

import pytest

from espy import Agent, Budget, ProviderError
from espy.flows import TreeOfThought
from espy.testing import ScriptedModel
from tests.flows.helpers import saying


async def search(propose, evaluate, root="", agent=None, **options):
    flow = TreeOfThought(propose, evaluate, strategy="adaptive", **options)
    return await (agent or saying()).do_action(flow, root)


def endless(size):
    numbers = itertools.count()
    return lambda fork, state: [f"{state}/{next(numbers)}" for _ in range(size)]


def noise(fork, state):
    return random.Random(state).random()


def digits(fork, state):
    return [state + digit for digit in "012"]


async def test_a_step_takes_the_next_unused_proposal_and_proposes_again_when_none_is_left():
    propose, calls = endless(3), []
    found = await search(lambda f, s: calls.append(s) or propose(f, s), noise, rollouts=7, depth=1)
    assert [node.state for node in found.root.children] == [f"/{n}" for n in range(7)]
    assert (calls, found.stopped) == (["", "", ""], None)


async def test_each_step_adds_one_node_within_the_depth_and_the_best_may_be_at_any():
    depths = set()
    for seed in range(8):
        found = await search(endless(2), noise, f"{seed}", rollouts=15, depth=3, seed=seed)
        _, *nodes = found.root.walk()
        assert (len(nodes), found.stopped) == (15, None)
        assert max(node.depth for node in nodes) <= 3
        assert found.frontier == sorted(nodes, key=lambda node: -node.score)[:5]
        depths.add(found.best.depth)
    assert len(depths) > 1


async def test_the_seed_alone_decides_the_tree():
    trees = [str(await search(endless(1), noise, seed=seed)) for seed in (1, 1, 2)]
    assert trees[0] == trees[1] != trees[2]


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (10, 1200), (1e308, 0), (50, -100)])
async def test_it_goes_wide_or_deep_as_the_scores_reward_on_any_scale(scale, shift):
    async def share_at_the_root(reward):
        widths = 0
        for seed in range(3):
            found = await search(
                endless(1),
                lambda f, s: shift + scale * reward(s.count("/")),
                depth=30,
                rollouts=30,
                seed=seed,
            )
            widths += len(found.root.children)
        return widths / 90

    assert await share_at_the_root(lambda depth: 0.9 if depth == 1 else 0.1) > 0.6
    assert await share_at_the_root(lambda depth: 0.1 if depth == 1 else 0.9) < 0.3


async def test_it_ends_once_the_tree_is_whole():
    found = await search(digits, lambda fork, state: int(state), depth=2, rollouts=10**9)
    assert (len(list(found.root.walk())), found.best.state) == (1 + 3 + 9, "22")


async def test_a_repeated_proposal_does_not_close_a_node_at_once():
    replies = iter("aaabbbccccd")
    found = await search(lambda fork, state: [next(replies)], noise, depth=1)
    assert [node.state for node in found.root.children] == ["a", "b", "c"]


async def test_dead_ends_are_asked_once_and_leave_it_exhausted():
    asked = []
    found = await search(lambda f, s: asked.append(s) or ([] if s else ["1", "2"]), lambda f, s: int(s))
    assert (found.best.state, found.stopped, asked.count("1"), asked.count("2")) == ("2", "exhausted", 1, 1)
    found = await search(lambda fork, state: [], noise)
    assert (found.best, found.stopped) == (found.root, "exhausted")


async def test_infinite_scores_rule_out_and_win():
    scores = {"0": -math.inf, "1": 5, "2": math.inf}
    found = await search(digits, lambda fork, state: scores[state[-1]], rollouts=99, depth=2)
    assert found.best.state == "2"
    assert all(node.pruned and not node.children for node in found.root.walk() if node.state.endswith("0"))


async def test_a_solution_is_seen_as_soon_as_it_is_proposed():
    found = await search(digits, noise, solved=lambda state: state == "2", rollouts=1)
    assert (found.best.state, found.stopped) == ("2", "solved")


async def asking(fork, state):
    return [state + await fork.ask("next")]


@pytest.mark.parametrize("requests", [2, 3, 6, 7])
async def test_when_the_budget_runs_out_the_best_so_far_stands(requests):
    async def evaluate(fork, state):
        return int(await fork.ask("rate"))

    numbers = itertools.count()
    agent = Agent(None, ScriptedModel(lambda m: str(next(numbers))), budget=Budget(requests=requests))
    found = await search(asking, evaluate, agent=agent)
    assert (found.best.score, found.stopped) == (requests // 2 * 2 - 1, "budget")


async def test_a_failed_proposal_is_tried_again_but_not_for_ever():
    with pytest.warns(UserWarning, match="1 of the search's branches"):
        found = await search(asking, noise, agent=saying(ProviderError("down"), "a"), rollouts=2)
    assert found.best.state == "a"
    with pytest.raises(ProviderError, match="down"):
        await search(asking, noise, agent=saying(*[ProviderError("down")] * 3))


async def test_with_the_default_prompts_the_best_is_an_answer():
    numbers = itertools.count()
    agent = Agent(None, ScriptedModel(lambda messages: f"It is {next(numbers)}."))
    found = await search(None, lambda f, state: 0.5 if "Answer:" in state else 1, "Why?", agent, depth=2)
    assert found.best.state.splitlines()[-1].startswith("Answer:")
