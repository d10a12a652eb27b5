"""The flows and the scorer that benchmarks/repairs.py gives to `espy eval`."""

import re
import tempfile

from espy import Agent, CompletionModel, io_completion
from espy.flows import BestOfN
from espy.workspace import Workspace

_folder = tempfile.TemporaryDirectory()
project = Workspace(_folder.name, timeout=5)
agent = Agent("Reply with one Python code block.", CompletionModel("local", temperature=0.8, max_tokens=200))


async def attempt(fork):
    """One call, whose reply becomes the file."""
    reply = await io_completion(fork)
    block = re.search(r"```\w*\n(.*?)(?:```|\Z)", reply, re.DOTALL)
    await project.write(fork, "code_under_test.py", block[1] if block else reply)


async def passes(fork, _):
    return (await project.run(fork, "python check.py")).status == 0


async def repair(agent, item, action):
    await project.write(agent, "code_under_test.py", item["code"])
    await project.write(agent, "check.py", f"from code_under_test import *\n{item['seen']}")
    prompt = f"This function has a bug.\n```python\n{item['code']}```\n"
    prompt += f"It must pass:\n{item['seen']}Write it correctly."
    await agent.do_action(action, prompt=prompt)
    return await project.read(agent, "code_under_test.py")


async def one_attempt(agent, item):
    return await repair(agent, item, attempt)


async def best_of_four(agent, item):
    return await repair(agent, item, BestOfN(4, passes, attempt, enough=1))


async def passes_unseen_tests(item, code):
    fork = agent.fork()
    await project.write(fork, "code_under_test.py", code)
    await project.write(fork, "check.py", f"from code_under_test import *\n{item['unseen']}")
    return await passes(fork, None)
