"""The Game of 24 by tree-of-thought: use each number once, with + - * /, to make 24.

`python examples/game_of_24.py [4 9 10 13]`. The model proposes steps and rates what they leave. The checker
does the arithmetic, so the search may fail, but it never gives a wrong solution.
"""

import math
import operator
import re
import sys
from collections import Counter
from fractions import Fraction
from typing import Literal

import anyio
import attrs

from espy import Agent, Budget, default_model
from espy.flows import TreeOfThought

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBER = r"-?\d+(?:/[1-9]\d*)?"
STEP = re.compile(rf"({NUMBER}) ([-+*/]) ({NUMBER})")
SCORES = {"sure": 1.0, "likely": 0.5, "impossible": 0.0}


@attrs.frozen
class State:
    numbers: tuple[Fraction, ...]  # Those still to be used, in order.
    steps: tuple[str, ...] = ()

    @property
    def left(self) -> str:
        return " ".join(map(str, self.numbers))

    def __str__(self) -> str:
        return f"{self.steps[-1]} (left: {self.left})" if self.steps else self.left


def checked(state: State, a: Fraction, sign: str, b: Fraction) -> State | None:
    """The state after a step, or `None` if the step breaks the rules."""
    have, used = Counter(state.numbers), Counter([a, b])
    if not used <= have or (sign == "/" and b == 0):
        return None
    result = OPERATORS[sign](a, b)
    numbers = sorted([*(have - used).elements(), result])
    return State(tuple(numbers), (*state.steps, f"{a} {sign} {b} = {result}"))


def solved(state: State) -> bool:
    return state.numbers == (24,)


async def propose(fork: Agent, state: State) -> list[State]:
    reply = await fork.ask(
        "Numbers: 2 8 14\nSteps:\n2 + 8\n14 - 8\n2 * 14\n8 / 2\n14 + 8\n14 - 2\n\n"
        f"In the same way, list up to 8 steps, each with two of these numbers.\nNumbers: {state.left}\nSteps:"
    )
    states = [checked(state, Fraction(a), sign, Fraction(b)) for a, sign, b in STEP.findall(reply)]
    return [each for each in states if each is not None]


async def evaluate(fork: Agent, state: State) -> float:
    if len(state.numbers) == 1:  # The checker knows, so no call is needed.
        return 1.0 if solved(state) else -math.inf
    prompt = f"Can {state.left} make 24, using each number once?"
    return SCORES[await fork.ask(prompt, output=Literal["sure", "likely", "impossible"])]


async def main(numbers: list[int]) -> None:
    agent = Agent("You play the Game of 24. Be brief.", default_model(), budget=Budget(requests=150))
    flow = TreeOfThought(
        propose, evaluate, depth=len(numbers) - 1, solved=solved, key=lambda state: state.numbers
    )
    search = await agent.do_action(flow, State(tuple(sorted(map(Fraction, numbers)))))

    print(search)
    print("\n".join(search.best.state.steps) if search.stopped == "solved" else "No solution was found.")
    print(f"{agent.usage.requests} requests")


if __name__ == "__main__":
    if len(sys.argv) == 2 or not all(argument.isdecimal() for argument in sys.argv[1:]):
        sys.exit("Give two or more whole numbers, as in: python game_of_24.py 4 9 10 13")
    anyio.run(main, [int(argument) for argument in sys.argv[1:]] or [4, 9, 10, 13])
