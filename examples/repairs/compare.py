"""Is it worth trying a fix four ways, each on its own copy of the files, and keeping the one that passes?

    python examples/repairs/compare.py       # Needs git, bubblewrap and the `local` extra, but no key.

bugs.jsonl has 36 small functions with one bug each, which are model-written. An attempt sees two tests, and
is scored on three others. The replies and a report go to `runs/repairs`. ESPY_MODEL picks another model.
"""

import os
import re
import tempfile
from pathlib import Path

import anyio

from espy import Agent, CompletionModel, io_completion
from espy.evals import evaluate
from espy.flows import BestOfN
from espy.workspace import Workspace

OUTPUT = Path("runs/repairs")
empty_folder = tempfile.TemporaryDirectory()
project = Workspace(empty_folder.name, timeout=5)
model = CompletionModel(os.environ.get("ESPY_MODEL", "local"), temperature=0.8, max_tokens=200)
agent = Agent("Reply with one Python code block.", model)


async def attempt(fork):
    """One call, whose reply becomes this fork's file."""
    reply = await io_completion(fork)
    block = re.search(r"```\w*\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    await project.write(fork, "function.py", block[1] if block else reply)


async def passes(fork, _):
    return (await project.run(fork, "python check.py")).status == 0


async def set_up(fork, code, tests):
    await project.write(fork, "function.py", code)
    await project.write(fork, "check.py", f"from function import *\n{tests}")


async def repair(agent, item, action):
    await set_up(agent, item["code"], item["seen"])
    prompt = f"This function has a bug.\n```python\n{item['code']}```\n"
    prompt += f"It must pass:\n{item['seen']}Write it correctly."
    await agent.do_action(action, prompt=prompt)
    return await project.read(agent, "function.py")


async def one_attempt(agent, item):
    return await repair(agent, item, attempt)


async def best_of_four(agent, item):
    return await repair(agent, item, BestOfN(4, passes, attempt, enough=1))


async def passes_unseen_tests(item, code):
    fork = agent.fork()
    await set_up(fork, code, item["unseen"])
    return await passes(fork, None)


async def main():
    flows = {"one_attempt": one_attempt, "best_of_four": best_of_four}
    bugs = Path(__file__).with_name("bugs.jsonl")
    print(await evaluate(flows, bugs, passes_unseen_tests, OUTPUT, agent=agent, concurrency=2))
    print(f"\nEach attempt is in {OUTPUT / 'report.html'}.")


with empty_folder:
    anyio.run(main)
