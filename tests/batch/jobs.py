"""A flow file and the `espy` command, for tests that need a process to kill."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

from tests.forked import start_python
from tests.loopback import KEY

FLOW = '''
import os
from espy import Agent, tool


async def solve(agent, item):
    first = await agent.ask(f"first {item}")
    return {"z": first, "a": await agent.ask(f"second {item}")}


async def once(agent, item):
    return await agent.ask(str(item))


@tool
def pay(item: str) -> str:
    """Pay."""
    with open("paid.txt", "a") as file:
        file.write(f"{item}\\n")
    return f"paid {item}"


def cashier():
    return Agent("You pay.", tools=[pay])


def blocking(agent, item):
    return item


number = 3
'''


def rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def results(path):
    return [row.get("result") for row in rows(path)]


def prepare(folder, items):
    (folder / "flow.py").write_text(FLOW)
    (folder / "in.jsonl").write_text("".join(f"{json.dumps(item)}\n" for item in items))


def environment(server):
    return {"ESPY_MODEL": "openai-chat:test", "OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": KEY}


@contextmanager
def espy_process(folder, env, *arguments):
    """`espy ARGUMENTS`, whose `.said()` is its stderr so far."""
    command = ["-c", "import sys, espy.cli; sys.exit(espy.cli.main())", *arguments]
    log = folder / f"{os.urandom(4).hex()}.log"
    with (
        log.open("w") as file,
        start_python(*command, cwd=folder, env=os.environ | env, stderr=file) as run,
    ):
        run.said = log.read_text
        try:
            yield run
        finally:
            run.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
