"""How a program ends: by `sys.exit` in a tool, or while a tool is still running."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys

import anyio

from espy import Agent, ToolCall, react
from espy.flows import fan_out
from espy.testing import ScriptedModel


def leave():
    sys.exit(3)


async def tools(agent):
    await agent.ask("Go.")


async def forks(agent):
    await fan_out(agent, Agent.ask, ["a", "b", "c"])


async def events(agent):
    async with agent.events(react, prompt="Go.") as heard:
        async for _ in heard:
            pass


calls = [ToolCall(id=name, name="leave", args={}) for name in "ab"]
for run in (tools, forks, events):
    try:
        anyio.run(run, Agent(None, ScriptedModel(lambda _: calls), tools=[leave]), backend=sys.argv[1])
    except SystemExit as stop:
        print(run.__name__, stop.code)
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_reaches_the_caller_and_the_process_ends(backend):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, backend], capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr, done.returncode) == ("tools 3\nforks 3\nevents 3\n", "", 0)


ABANDONING = """
import multiprocessing
import sys
import time

import anyio

from espy import Agent, ToolCall, tool
from espy.testing import ScriptedModel


@tool(timeout=0.1)
def transfer():
    print("debited", flush=True)
    time.sleep(0.5)
    print("credited", flush=True)


def main():
    agent = Agent(None, ScriptedModel([ToolCall("c", "transfer", {}), "It timed out."]), tools=[transfer])
    anyio.run(agent.ask, "Move the money.", backend=sys.argv[1])


if sys.argv[2] == "child":
    multiprocessing.get_context("fork").Process(target=main).start()
else:
    main()
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("process", ["main", "child"])
def test_a_program_does_not_end_in_the_middle_of_a_tool_that_timed_out(backend, process):
    command = [sys.executable, "-c", ABANDONING, backend, process]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == ("debited\ncredited\n", "", 0)
