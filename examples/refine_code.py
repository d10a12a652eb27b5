"""A fix that is refined until its tests pass. Each try goes on from the last one's files and test output."""

from pathlib import Path

import anyio

from espy import Agent, default_model
from espy.flows import Refine, RejectedError
from espy.workspace import Workspace

project = Workspace(Path(__file__).parent / "buggy", read_only="test_*.py")


async def run_tests(fork: Agent, reply: str) -> str | None:
    """`None` if the tests pass. Otherwise, what went wrong."""
    result = await project.run(fork, "python -m unittest")
    print("tests:", result.output.splitlines()[-1])
    return f"The tests still fail:\n{result.output[-2000:]}" if result.status else None


async def main() -> None:
    agent = Agent("You fix bugs.", default_model(), tools=[project])
    agent.around("until green", Refine(run_tests, rounds=4))
    try:
        await agent.ask("Fix names.py, so that `python -m unittest` passes.", "until green")
    except RejectedError:
        print("No try passed.")
    print(await project.diff(agent))


anyio.run(main)
