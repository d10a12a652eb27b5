"""A tree search whose states are the files. Each step is one edit, scored by the tests that then pass."""

from pathlib import Path

import anyio

from espy import Agent, default_model
from espy.flows import TreeOfThought, fan_out
from espy.workspace import Workspace

project = Workspace(Path(__file__).parent / "buggy", read_only="test_*.py")
TESTS = "python -m unittest -v"


# An agent's state says which files it has, so a node of the search is that state.
async def propose(fork: Agent, files: dict) -> list[dict]:
    fork.state = files
    report = await project.run(fork, TESTS)

    async def edit(branch: Agent, _: int) -> dict:
        await branch.ask(f"Make one small edit to names.py that mends a failing test.\n{report.output}")
        return dict(branch.state)

    return await fan_out(fork, edit, range(2)) if report.status else []


async def evaluate(fork: Agent, files: dict) -> int:
    fork.state = files
    return (await project.run(fork, TESTS)).output.count("... ok")


async def main() -> None:
    agent = Agent("You fix bugs.", default_model(), tools=[project])
    search = await agent.do_action(TreeOfThought(propose, evaluate, breadth=2, depth=3), dict(agent.state))
    print("Tests that pass, step by step:", [node.score for node in search.best.path[1:]])
    agent.state = search.best.state
    print(await project.diff(agent))


anyio.run(main)
