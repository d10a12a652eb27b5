"""The adaptive search beside its reference implementation and beam search, at an equal number of calls.

Usage: uv run --with treequest==0.3.3 python benchmarks/adaptive_search.py [SEEDS]

A call makes one simulated answer from its parent's. Its score, from 0 to 1, is known and costs nothing.
Without treequest, the reference is left out.
"""

import importlib.util
import math
import random
import statistics
import sys
from typing import NamedTuple

import anyio

from espy import Agent
from espy.flows import TreeOfThought
from espy.testing import ScriptedModel

CALLS = 36
BEAMS = [(36, 1), (6, 6), (2, 18)]  # Calls for each level, and levels.


class Answer(NamedTuple):
    score: float
    depth: int
    number: int


class Problem:
    """For width, fresh answers vary and revising makes one worse. For depth, only revising helps."""

    def __init__(self, rewards: str, seed: int) -> None:
        self.rewards = rewards
        self.rng = random.Random(f"{rewards} {seed}")
        self.made: list[Answer] = []

    def call(self, parent: Answer | None) -> Answer:
        if self.rewards == "width":
            score = self.rng.random() ** 2 if parent is None else parent.score * self.rng.uniform(0.5, 1)
        else:
            score = (
                self.rng.uniform(0, 0.2) if parent is None else parent.score + self.rng.uniform(-0.02, 0.12)
            )
        self.made.append(Answer(min(max(score, 0), 1), parent.depth + 1 if parent else 1, len(self.made)))
        return self.made[-1]


def run(problem: Problem, proposals: int, **settings) -> None:
    def propose(fork, parent):
        return [problem.call(parent) for _ in range(proposals)]

    flow = TreeOfThought(propose, lambda fork, answer: answer.score, **settings)
    anyio.run(Agent(None, ScriptedModel([])).do_action, flow, None)


def adaptive(problem: Problem, seed: int) -> None:
    run(problem, 1, strategy="adaptive", rollouts=CALLS, depth=CALLS, seed=seed)


def beam(width: int, depth: int):
    return lambda problem, seed: run(problem, width, breadth=1, depth=depth)


def reference(problem: Problem, seed: int) -> None:
    import numpy
    import treequest

    def generate(parent):
        answer = problem.call(parent)
        return answer, answer.score

    numpy.random.seed(seed)
    search = treequest.ABMCTSA(dist_type="beta")
    tree = search.init_tree()
    for _ in range(CALLS):
        tree = search.step(tree, {"call": generate}, inplace=True)


def error_of(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def main(seeds: int) -> None:
    searches = {"adaptive": adaptive}
    if importlib.util.find_spec("treequest"):
        searches["treequest"] = reference
    searches |= {f"beam {width} x {depth}": beam(width, depth) for width, depth in BEAMS}
    for rewards in ("width", "depth"):
        print(f"A problem that rewards {rewards}: {CALLS} calls; mean and standard error of {seeds} seeds")
        results = {}
        for name, search in searches.items():
            problems = [Problem(rewards, seed) for seed in range(seeds)]
            for seed, problem in enumerate(problems):
                search(problem, seed)
                assert len(problem.made) == CALLS, f"{name} made {len(problem.made)} calls."
            results[name] = {
                "best score": [max(answer.score for answer in each.made) for each in problems],
                "depth": [max(answer.depth for answer in each.made) for each in problems],
                "first answers": [sum(answer.depth == 1 for answer in each.made) for each in problems],
            }
            cells = [f"{k} {statistics.mean(v):.3f} ± {error_of(v):.3f}" for k, v in results[name].items()]
            print(f"  {name:12} {', '.join(cells)}", flush=True)
        for measure, theirs in results.get("treequest", {}).items():
            gaps = [a - b for a, b in zip(results["adaptive"][measure], theirs, strict=True)]
            print(
                f"  adaptive less treequest, {measure}: {statistics.mean(gaps):+.3f} ± {error_of(gaps):.3f}"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
