"""What branching saves and costs: rounds of latency, CPU time by tree size, and samples by early stopping.

Usage: python benchmarks/search.py [GAME24_JSONL]

Latency is simulated on trio's virtual clock, so rounds are exact and take no time.
"""

import gc
import json
import statistics
import sys
import time
from pathlib import Path

import anyio
from trio.testing import MockClock

from espy import Agent, Budget
from espy.flows import SelfConsistency, TreeOfThought
from espy.testing import ScriptedModel

DEFAULT = Path(__file__).resolve().parents[2] / "shared/data/game24.jsonl"
LATENCY = 1.0


async def rounds(puzzle: dict, budget: Budget | None) -> float:
    async def reply(messages):
        await anyio.sleep(LATENCY)
        table, state = json.loads(messages[-1].text)
        return json.dumps(puzzle[table][state])

    async def propose(fork, state):
        return json.loads(await fork.ask(json.dumps(["proposals", state])))

    async def evaluate(fork, state):
        return json.loads(await fork.ask(json.dumps(["values", state])))

    began = anyio.current_time()
    agent = Agent(None, ScriptedModel(reply), budget=budget)
    await agent.do_action(TreeOfThought(propose, evaluate, breadth=5, depth=4), "")
    return (anyio.current_time() - began) / LATENCY


async def show_rounds(puzzles: list[dict]) -> None:
    print(f"Rounds of latency for one Game of 24 puzzle (mean of {len(puzzles)})")
    for limits in ({}, {"tokens": 1_000_000}, {"concurrency": 8}, {"concurrency": 1}):
        taken = [await rounds(puzzle, Budget(**limits) if limits else None) for puzzle in puzzles]
        print(f"  {Budget(**limits) if limits else 'no budget'!s:24} {statistics.mean(taken):6.1f}")


async def show_early_stopping(puzzles: list[dict]) -> None:
    print("Votes over each puzzle's logged samples")
    full: list[str] = []
    for confidence in (None, 0.95):
        winners, used, solved = [], 0, 0
        for puzzle in puzzles:
            agent = Agent(None, ScriptedModel(puzzle["samples"]))
            flow = SelfConsistency(len(puzzle["samples"]), confidence=confidence)
            winners.append(await agent.do_action(flow, prompt=puzzle["numbers"]))
            used += agent.usage.requests
            solved += puzzle["samples_correct"][puzzle["samples"].index(winners[-1])]
        full = full or winners
        changed = sum(one != other for one, other in zip(full, winners, strict=True))
        print(f"  confidence={confidence}: {used:,} samples, {changed} winners changed, {solved} solved")


async def tree_cost(strategy: str, nodes: int, budget: Budget | None) -> tuple[float, int]:
    """The CPU seconds and the size of a search of about `nodes` nodes, each with a model call."""

    async def propose(fork, state):
        await fork.ask(state)
        return [f"{state}{digit}" for digit in range(10)]

    async def evaluate(fork, state):
        return hash(int(await fork.ask(state)) ** 3) % 101

    flow = TreeOfThought(
        propose,
        evaluate,
        breadth=nodes // 10,
        depth=len(str(nodes)) - 1,
        strategy=strategy,
        rollouts=nodes // 5,
    )
    agent = Agent(None, ScriptedModel(lambda messages: messages[-1].text), budget=budget)
    gc.collect()
    began = time.process_time()
    search = await agent.do_action(flow, "1")
    return time.process_time() - began, sum(1 for _ in search.root.walk())


async def show_scaling() -> None:
    # A small tree ends before Python's first full collection, so the collector's share is shown apart.
    for collector, switch in (("off", gc.disable), ("on", gc.enable)):
        switch()
        print(f"CPU time by the size of the tree, with the garbage collector {collector} (median of 3)")
        for strategy, limits in (("beam", {}), ("beam", {"concurrency": 50}), ("dfs", {}), ("mcts", {})):
            budget, pairs = Budget(**limits) if limits else None, []
            for _ in range(3):  # Ten small trees around a large one, so that both meet the same drift.
                order = [*[1_000] * 5, 10_000, *[1_000] * 5]
                costs = [await tree_cost(strategy, nodes, budget) for nodes in order]
                large, size = costs.pop(5)
                small = statistics.mean(seconds for seconds, _ in costs)
                pairs.append((large / small, small, large))
            ratio, small, large = sorted(pairs)[1]
            print(
                f"  {strategy} {budget or ''}: {costs[0][1]:,} nodes {small:.2f} s, "
                f"{size:,} nodes {large:.2f} s; {ratio:.1f} times"
            )


def main() -> None:
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT
    if path.is_file():
        puzzles = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
        clock = MockClock(autojump_threshold=0)
        anyio.run(show_rounds, puzzles, backend="trio", backend_options={"clock": clock})
        anyio.run(show_early_stopping, puzzles)
    else:
        print(f"Skipped the replays: there are no logs at {path}. Give them as the argument.")
    anyio.run(show_scaling)


if __name__ == "__main__":
    main()
