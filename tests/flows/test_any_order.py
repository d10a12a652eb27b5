"""Flows give the same result whatever order replies come in, and replay from a journal."""

import warnings

import anyio
import pytest

from espy import Agent, Budget, BudgetError, ModelEnd, ProviderError, journal
from espy.flows import BestOfN, Cascade, Chain, Refine, SelfConsistency, TreeOfThought, fan_out
from espy.testing import ScriptedModel
from tests.flows.helpers import pick, shuffled_model
from tests.rounds import rounds


async def propose(fork, state):
    return [state + letter for letter in await fork.ask(f"next {state}")]


async def evaluate(fork, state):
    return len(await fork.ask(f"rate {state}"))


async def evaluate_by_vote(fork, state):
    return len(await fork.do_action(SelfConsistency(3), prompt=f"rate {state}"))


async def vote(agent):
    found = await agent.do_action(SelfConsistency(25, confidence=0.9).vote, prompt="?")
    return found.answer, list(found.counts.items()), found.samples, len(found.errors), found.stopped


async def ask_twice(fork, item):
    return await fork.do_action(Chain(f"first {item}", f"then {item} {{input}}"))


async def spread(agent):
    results = await fan_out(agent, ask_twice, range(12), return_exceptions=True)
    return [str(result) for result in results]


async def objection(fork, text):
    return None if await fork.ask(f"check {text}") == "d" else f"not {text}"


async def nested(agent):
    async def sample(fork, item):
        weighted = SelfConsistency(3, weight=lambda fork, text: len(text))
        cascade = Cascade([fork.model] * 2, lambda fork, text: len(text) > 2, weighted)
        best = BestOfN(7, lambda fork, text: len(text), enough=4)
        flows = [cascade, best, Refine(objection, 3, best, keep_last=True)]
        return await fork.do_action(flows[item], f"item {item}")

    return [await agent.do_action(sample, item) for item in range(3)]


def searching(strategy, evaluate=evaluate):
    async def search(agent):
        flow = TreeOfThought(propose, evaluate, breadth=2, depth=3, key=sorted, strategy=strategy, rollouts=6)
        found = await agent.do_action(flow, "")
        return str(found), [node.state for node in found.frontier]

    return search


FLOWS = {name: searching(name) for name in ("beam", "dfs", "mcts", "adaptive")}
FLOWS |= {"vote": vote, "fan_out": spread, "votes in a search": searching("beam", evaluate_by_vote)}
FLOWS["nested"] = nested
every_flow = pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS)


def answers(world):
    def answer(prompt, number):
        text = pick(["ab", "ab", "abc", "cab", "bcda", "d", "ca", None], world, prompt, number)
        return text or ProviderError("down", status=500)

    return answer


async def outcome(flow, model, budget=None):
    agent = Agent(None, model, budget=budget)
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            result = await agent.do_action(flow)
        except (BudgetError, ProviderError) as error:
            result = str(error)
    said = [str(each.message) for each in warned if each.category is UserWarning]
    return result, said, [message.text for message in agent.messages], agent.usage.requests


@every_flow
async def test_no_result_depends_on_which_reply_came_first(flow):
    seen = set()
    for world in range(rounds(3, 5)):
        expected = await outcome(flow, shuffled_model(answers(world), seed=0))
        seen.add(repr(expected))
        for seed, budget in enumerate([None, Budget(concurrency=2), Budget(tokens=15_000)], 1):
            assert await outcome(flow, shuffled_model(answers(world), seed), budget) == expected
    assert len(seen) > 2


@every_flow
async def test_a_cancelled_flow_rolls_back_and_leaves_its_budget_free(flow):
    for world in range(rounds(2, 4)):
        expected = await outcome(flow, shuffled_model(answers(world), seed=0))
        budget = Budget(tokens=200_000, concurrency=2)
        agent = Agent(None, shuffled_model(answers(world), world), budget=budget)
        with anyio.CancelScope() as scope, warnings.catch_warnings(action="ignore", category=UserWarning):
            agent.on(ModelEnd, lambda _, scope=scope: scope.cancel())
            await agent.do_action(flow, prompt="Go.")
        assert (scope.cancelled_caught, list(agent.messages)) == (True, [])

        with anyio.fail_after(10):
            assert await outcome(flow, shuffled_model(answers(world), world), budget) == expected


@every_flow
@pytest.mark.parametrize("requests", [None, 14])
async def test_a_flow_replays_from_a_journal(flow, requests, tmp_path):
    for world in range(rounds(2, 3)):
        path = tmp_path / f"{world}.journal"
        with journal(path):
            recorded = await outcome(flow, shuffled_model(answers(world), world), Budget(requests=requests))
        with journal(path, live=False):
            assert await outcome(flow, ScriptedModel([]), Budget(requests=requests)) == recorded
