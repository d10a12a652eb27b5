"""The workspace of docs/tutorial.md: up to four attempts at a fix, each on its own copy of the files."""

import re

import anyio

from espy import Agent, default_model, io_completion
from espy.flows import BestOfN
from espy.workspace import Workspace

till = Workspace("till")


async def attempt(fork):
    reply = await io_completion(fork)
    block = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
    await till.write(fork, "prices.py", block[1] if block else reply)


async def passes(fork, _):
    return (await till.run(fork, "python check.py")).status == 0


async def main():
    agent = Agent("Reply with one Python code block.", default_model())
    code = await till.read(agent, "prices.py")
    prompt = f"This function has a bug.\n```python\n{code}```\nWrite it correctly."
    await agent.do_action(BestOfN(4, passes, attempt, enough=1), prompt=prompt)
    print(await till.diff(agent))
    if await passes(agent, None):
        await till.apply(agent)
        print("The check passes, and the fix is applied.")


anyio.run(main)
