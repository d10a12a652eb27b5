"""A flow with forks, tools and a sub-agent, which kills its own process at a chosen point.

`python -m tests.journaled FOLDER N` runs it for N seeds, each in one new process after another until it
ends, and prints how many were killed. Seed 0 is left alone.
Every model call and tool writes what it does to FOLDER/SEED/log.
"""

import json
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import anyio

from espy import Agent, Event, Message, ModelEnd, ToolCall, ToolEnd, journal, tool
from espy.flows import SelfConsistency, fan_out
from espy.testing import ScriptedModel

ORDERS = ["a", "b", "c", "d"]


async def flow(folder, chance, fuse):
    def log(*words):
        with open(folder / "log", "a") as file:
            print(*words, file=file)

    def tick(event=None):
        nonlocal fuse
        # By its end event, a call's outcome is in the journal.
        if isinstance(event, ModelEnd) and not event.replayed:
            log("answered", event.message.name)
        if isinstance(event, ToolEnd) and not event.replayed and event.call.name != "clerk":
            log("finished", event.call.name, event.args["order"])
        if (fuse := fuse - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    async def dawdle():
        tick()
        await anyio.sleep(chance.random() / 500)

    async def effect(name, order):
        await dawdle()
        log("ran", name, order)
        await dawdle()
        return f"{name} {order}"

    async def charge(order: str) -> str:
        return await effect("charge", order)

    async def ship(order: str) -> str:
        return await effect("ship", order)

    @tool(repeatable=True)
    async def stock(order: str) -> str:
        return await effect("stock", order)

    async def reply(messages):
        await dawdle()
        verb, order = messages[0].text.split()
        calls = {
            "handle": [
                ("stock", "order", order),
                ("charge", "order", order),
                ("clerk", "prompt", f"ship {order}"),
            ],
            "ship": [("ship", "order", order)],
        }.get(verb, [])
        # Each answer has ids of its own, as a real model's has.
        made = [ToolCall(os.urandom(4).hex(), name, {key: value}) for name, key, value in calls]
        made = made if len(messages) == 1 else []
        return Message(
            "assistant", f"{verb} {order} done", tool_calls=made, name=f"{verb}-{order}-{len(messages)}"
        )

    model = ScriptedModel(reply)
    clerk = Agent(None, model, name="clerk", tools=[ship])
    agent = Agent(None, model, tools=[stock, charge, clerk.as_tool()])

    async def work(agent):
        handled = await fan_out(agent, Agent.ask, [f"handle {order}" for order in ORDERS])
        return [*handled, await agent.do_action(SelfConsistency(3), prompt="judge all")]

    with journal(folder / "journal.jsonl"):
        result = await agent.do_action(work, listeners=[(Event, tick)])
    (folder / "result").write_text(json.dumps([result, agent.usage.requests]))


def survive(folder, seed):
    chance = random.Random(seed)
    for life in range(200):
        fuse, backend = chance.randint(1, 130 + 5 * life), chance.choice(["asyncio", "trio"])
        if (child := os.fork()) == 0:
            try:
                anyio.run(flow, folder, chance, fuse if seed else -1, backend=backend)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            assert status == 0
            return life


if __name__ == "__main__":
    import filelock  # noqa: F401  Imported once, for all the children.
    import trio  # noqa: F401

    assert tool(lambda: None).schema
    for seed in range(int(sys.argv[2])):
        (folder := Path(sys.argv[1], str(seed))).mkdir()
        print(survive(folder, seed), flush=True)
