"""Whether `BestOfN` and `Refine` solve more than one call does, on a real model with a checker in code.

Usage: python benchmarks/checked_flows.py [MODEL]

The task is to write one sentence of at most 15 words that has four given words. The default model is local.
"""

import random
import re
import sys
import warnings
from functools import partial

import anyio

from espy import Agent, CompletionModel, io_completion
from espy.flows import BestOfN, Refine

ITEMS = 40
MOST_CALLS = 4
MOST_WORDS = 15
NOUNS = (
    "dog river table winter letter garden engine window teacher bridge coffee mountain ticket mirror island "
    "doctor candle market guitar forest ladder pocket kitchen storm bicycle"
)
ADJECTIVES = "green heavy quiet broken early narrow empty famous wet tiny"


def problems(words: list[str], sentence: str) -> list[str]:
    written = re.findall(r"[a-z]+(?:'[a-z]+)?", sentence.lower())
    stems = [word.removesuffix("'s") for word in written]
    found = [f'The word "{word}" is missing.' for word in words if word not in stems]
    if len(written) > MOST_WORDS:
        found.append(f"It has {len(written)} words, and the limit is {MOST_WORDS}.")
    if re.search(r"[.!?]\s+\w", sentence):
        found.append("It is more than one sentence.")
    return found


def score(words: list[str], fork: Agent, sentence: str) -> int:
    return -len(problems(words, sentence))


def check(words: list[str], fork: Agent, sentence: str) -> str | None:
    found = problems(words, sentence)
    return " ".join([*found, "Write the sentence again."]) if found else None


FLOWS = {
    "one call": lambda words: io_completion,
    "BestOfN": lambda words: BestOfN(MOST_CALLS, partial(score, words), enough=0),
    "Refine": lambda words: Refine(partial(check, words), MOST_CALLS),
}


async def main(spec: str) -> None:
    rng = random.Random(0)
    items = [[*rng.sample(NOUNS.split(), 3), rng.choice(ADJECTIVES.split())] for _ in range(ITEMS)]
    model = CompletionModel(spec, temperature=0.8, max_tokens=40)
    print(f"{model.name}: {ITEMS} sentences, at most {MOST_CALLS} calls each")
    for name, make in FLOWS.items():
        agent = Agent("Reply with the sentence only.", model)
        solved = 0
        for words in items:
            prompt = f"Write one sentence of at most {MOST_WORDS} words that uses all of: {', '.join(words)}."
            solved += not problems(words, await agent.fork().do_action(make(words), prompt=prompt))
        usage = agent.usage
        print(
            f"  {name:9} {solved} solved, {usage.requests} calls, {usage.total_tokens:,} tokens", flush=True
        )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "No try passed")
    anyio.run(main, sys.argv[1] if len(sys.argv) > 1 else "local")
