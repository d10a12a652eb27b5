"""Trace a tree-of-thought search on the Game of 24, and write its page.

The model is a script that does the arithmetic, so this needs no key. Its prices and delays are made
up. To watch a real model play, give the agent `default_model()` instead.
"""

import itertools
import operator
import random
import re
from pathlib import Path

import anyio

from espy import Agent, Price
from espy.flows import TreeOfThought
from espy.observe import Trace, write_page
from espy.testing import ScriptedModel

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def left(state):
    """The numbers still to be used, which end a state's last line."""
    return [int(number) for number in re.findall(r"\d+", state.rpartition("→")[2])]


async def propose(agent, state):
    reply = await agent.ask(f"Numbers: {left(state)}. List promising next steps, one a line.")
    return [f"{state}\n{step}" for step in reply.splitlines()]


async def evaluate(agent, state):
    return float(await agent.ask(f"Numbers: {left(state)}. How likely are they to make 24, from 0 to 1?"))


def moves(numbers):
    """Each step that gives a whole number, with the numbers that it leaves."""
    found = {}
    for a, b, *rest in itertools.permutations(numbers):
        for sign, apply in OPERATORS.items():
            if a >= b > 0 and (value := apply(a, b)) % 1 == 0:
                after = tuple(sorted([int(value), *rest]))
                found[after] = f"{a} {sign} {b} = {value:.0f} → {' '.join(map(str, after))}"
    return found


def solvable(numbers):
    return list(numbers) == [24] if len(numbers) == 1 else any(map(solvable, moves(numbers)))


async def play(messages):
    question, _, task = messages[-1].text.partition(". ")
    numbers, luck = left(question), random.Random(question)
    await anyio.sleep(luck.uniform(0.05, 0.3))
    if task.startswith("How likely"):
        return f"{luck.uniform(0.7, 0.95) if solvable(numbers) else luck.uniform(0.05, 0.65):.2f}"
    ranked = sorted(moves(numbers).items(), key=lambda move: luck.random() - 0.6 * solvable(move[0]))
    return "\n".join(sorted(step for _, step in ranked[: 2 * len(numbers) - 2]))


async def main():
    path = Path("game-of-24.jsonl")
    path.unlink(missing_ok=True)  # A trace is added to, and this page is to show one search.
    agent = Agent(
        "You play the Game of 24: use each number once, with + - * /, to make 24.",
        ScriptedModel(play, price=Price(input=1, output=5)),
        listeners=[Trace(path)],
    )
    search = TreeOfThought(propose, evaluate, breadth=3, depth=3, solved=lambda state: left(state) == [24])
    found = await agent.do_action(search, "4 9 10 13")
    print(found.best.state)

    write_page(path, "game-of-24.html")
    print("Open game-of-24.html to see the search.")


anyio.run(main)
