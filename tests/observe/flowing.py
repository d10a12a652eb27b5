"""A run of each flow, for the page to show."""

import math
import warnings
from functools import partial

from espy import Agent, InvalidOutputError, Price, ProviderError, function_completion
from espy.flows import BestOfN, Cascade, Refine, SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel

PREAMBLE = "Let me work through this problem one step at a time, and check each step with care. " * 4
CODE = "def add(a, b):\n    return a {} b"


def agent_saying(trace, replies):
    return Agent("Be brief.", ScriptedModel(replies, name="acme:small", price=Price(1, 5)), listeners=[trace])


async def run_flow(agent, flow, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the samples that fail on purpose.
        await agent.do_action(flow, *args, **options)


async def typed_vote(trace):
    def key(number):
        if number < 0:
            raise InvalidOutputError("A count is never negative.")
        return number or None

    agent = agent_saying(trace, [f'{{"value": {number}}}' for number in (7, 42, -1, 42, 0)])
    await run_flow(agent, SelfConsistency(5, function_completion, key=key), int, prompt="How many?")


async def long_vote(trace):
    agent = agent_saying(trace, [f"{PREAMBLE}The answer is {number}." for number in (41, 42, 42)])
    await run_flow(agent, SelfConsistency(3), prompt="How many?")


async def best_of(trace):
    scores = {"Sleep on it": 1231, "Rest, assured": 1234, "Beds": 1226, "Zzz": -math.inf}
    agent = agent_saying(trace, [*scores, ProviderError("The server is busy.")])
    await run_flow(agent, BestOfN(5, lambda _, slogan: scores[slogan]), prompt="A slogan for beds?")


async def refine(trace):
    def check(_, code):
        return None if "+" in code else "add(2, 3) must be 5."

    agent = agent_saying(trace, map(CODE.format, "-*+"))
    await run_flow(agent, Refine(check), prompt="Write add.")


async def cascade(trace):
    replies = {"tiny": ProviderError("No such model."), "small": "I am not sure.", "large": "Canberra."}
    models = [
        ScriptedModel([reply], name=f"acme:{name}", price=Price(1, 5)) for name, reply in replies.items()
    ]
    flow = Cascade(models, lambda _, answer: "not sure" not in answer)
    await run_flow(agent_saying(trace, []), flow, prompt="The capital of Australia?")


async def search(trace, width=3, **options):
    """Its states are tuples, which a step and a note write differently."""

    async def propose(fork, state):
        await fork.ask(f"What can follow {state}?")
        return [(*state, step) for step in range(width)]

    async def evaluate(fork, state):
        await fork.ask(f"How good is {state}?")
        return -math.inf if state[-1] == 0 else 15_000 + sum(state[1:])

    agent = agent_saying(trace, lambda messages: f"On: {messages[-1].text}")
    await run_flow(agent, TreeOfThought(propose, evaluate, **{"breadth": 2, "depth": 2, **options}), ("go",))


large_search = partial(search, width=6, breadth=5, depth=5)
