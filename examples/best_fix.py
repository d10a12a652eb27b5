"""Up to four attempts at a fix, each with its own copy of the files. The first whose tests pass is kept."""

from pathlib import Path

import anyio

from espy import Agent, default_model
from espy.flows import BestOfN
from espy.workspace import Workspace

project = Workspace(Path(__file__).parent / "buggy", read_only="test_*.py")


async def passes(fork: Agent, reply: str) -> bool:
    return (await project.run(fork, "python -m unittest")).status == 0


async def main() -> None:
    agent = Agent("You fix bugs.", default_model(), tools=[project])
    agent.around("best", BestOfN(4, passes, enough=1))
    reply = await agent.ask("Fix names.py, so that `python -m unittest` passes.", "best")
    print("The tests pass." if await passes(agent.fork(), reply) else "No attempt passed.")
    print(await project.diff(agent))  # The folder itself changes only at `await project.apply(agent)`.


anyio.run(main)
