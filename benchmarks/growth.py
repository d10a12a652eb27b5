"""How CPU time and memory grow at ten times the usual size, against peerbench's loopback server.

Each figure comes from a process of its own, limited to 1,024 open files.
"""

import asyncio
import gc
import json
import resource
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Awaitable, Callable

from _mock import mock_server

from espy import Agent, CompletionModel, Message, stream_completion
from espy.memory import Forget

Connect = Callable[[str], CompletionModel]


def history(size: int) -> list[Message]:
    return [Message("assistant" if n % 2 else "user", f"@@ {n} {'word ' * 58}") for n in range(size)]


async def forks(connect: Connect, size: int) -> None:
    agent = Agent(None, connect("plain@50"), messages=history(200))
    answers = await asyncio.gather(*(agent.fork().ask("@@") for _ in range(size)))
    assert answers == ["seen 201"] * size


async def messages(connect: Connect, size: int) -> None:
    agent = Agent(None, connect("plain"), messages=history(size))
    for turn in range(1, 21):
        assert await agent.ask("@@") == f"seen {size + turn}"


async def chunks(connect: Connect, size: int) -> None:
    stream = await Agent(None, connect(f"burst-{size}")).do_action(stream_completion, prompt="@@")
    assert sum([1 async for _ in stream]) == size


async def tools(connect: Connect, size: int) -> None:
    def make(number: int) -> Callable[..., Awaitable[str]]:
        async def search(query: str, limit: int) -> str:
            """Search the records."""
            return query

        search.__name__ = f"tool_{number}"
        return search

    agent = Agent(None, connect("tools"), tools=[make(number) for number in range(size)])
    for _ in range(10):
        assert (await agent.fork().ask("@@")).startswith(f"{size}:")


JOBS = {
    "forks": (forks, 1_000, "forks at once, on 200 messages"),
    "messages": (messages, 2_000, "messages, 20 turns"),
    "chunks": (chunks, 10_000, "chunks in one stream"),
    "tools": (tools, 20, "tools, 10 loops of 5 calls"),
}


async def measure(job: str, size: int, url: str) -> list[float]:
    def connect(name: str) -> CompletionModel:
        return CompletionModel(f"openai-chat:{name}", base_url=f"{url}/v1", api_key="none")

    if job == "forget":
        agent, held = Agent(None, connect("plain"), listeners=[Forget()]), []
        tracemalloc.start()
        for turn in range(1, size + 1):
            await agent.ask("@@")
            if turn in (size // 10, size):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0] / 1024)
        return held
    await JOBS[job][0](connect, 6)  # Imports are not growth.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    await JOBS[job][0](connect, size)
    return [time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024]


def main() -> None:
    with mock_server() as url:

        def run(job: str, size: int) -> list[float]:
            return json.loads(subprocess.check_output([sys.executable, __file__, job, str(size), url]))

        for job, (_, size, what) in JOBS.items():
            (cpu, memory), (big_cpu, big_memory) = run(job, size), run(job, 10 * size)
            print(
                f"{size:,} -> {10 * size:,} {what}: CPU {cpu:.2f} -> {big_cpu:.2f} s "
                f"({big_cpu / cpu:.1f}x), peak memory +{memory:.0f} -> +{big_memory:.0f} MB"
            )
        print(
            "Forget: {:,.0f} KB held after 2,000 turns, {:,.0f} KB after 20,000".format(
                *run("forget", 20_000)
            )
        )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        print(json.dumps(asyncio.run(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3]))))
    else:
        main()
