"""A run under a journal, which says when each part begins. Its arguments are a folder and a sandbox."""

import sys
from pathlib import Path

import anyio

from espy import Agent, ToolCall, journal
from espy.testing import ScriptedModel
from espy.workspace import Workspace
from tests.workspace.helpers import unconfined

FILES = 12
BYTES = 300_000


async def main(folder, sandbox):
    rewrite = f"sh -c 'sleep 0.01; : {folder}' & for f in f*; do tr o n < $f > t; mv t $f; done"
    commands = [
        rewrite,
        "rm -r swap; echo file > swap; mkdir made; mv plain made; mkdir plain; echo > plain/in",
    ]

    def reply(messages):
        done = len(messages) // 2
        return (
            "Done."
            if commands[done:] == []
            else ToolCall(str(done), "run_command", {"command": commands[done]})
        )

    project = Workspace(folder / "repo", store=folder / "store", sandbox=sandbox or unconfined)
    agent = Agent(None, ScriptedModel(reply), tools=[project])
    with journal(folder / "journal"):
        await project.write(agent, "own", "own\n")
        print("commands", flush=True)
        await agent.ask("Go.")
        (folder / "patch").write_text(await project.diff(agent))
        print("apply", flush=True)
        await project.apply(agent)
        print("end", flush=True)


if __name__ == "__main__":
    anyio.run(main, Path(sys.argv[1]), sys.argv[2])
