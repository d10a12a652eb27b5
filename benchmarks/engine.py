"""What the engine costs with no network: importing it, a fork, a turn, and listeners."""

import asyncio
import subprocess
import sys
import time
import timeit
import tracemalloc

from espy import Agent, Event, Message, Request, ToolStart

REPLY = Message("assistant", "ok")


class Instant:
    name = "instant"

    async def complete(self, request: Request) -> Message:
        return REPLY

    async def stream(self, request: Request):
        yield REPLY


def import_ms(module: str) -> float:
    program = f"import time; t = time.process_time(); import {module}; print(time.process_time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(7)) * 1000


async def turn_us(**options) -> float:
    agent, times = Agent(None, Instant(), **options), []
    for _ in range(15):
        began = time.process_time()
        for _ in range(500):
            await agent.fork().ask("hi")
        times.append((time.process_time() - began) / 500)
    return min(times) * 1e6


def main() -> None:
    own, sdk = import_ms("espy"), import_ms("openai")
    print(f"import espy: {own:.0f} ms, {own / sdk:.2f} of import openai ({sdk:.0f} ms)")

    agent = Agent(None, Instant(), messages=[Message("user", str(n)) for n in range(2000)])
    seconds = min(timeit.repeat(agent.fork, timer=time.process_time, number=10_000)) / 10_000
    tracemalloc.start()
    forks = [agent.fork() for _ in range(1000)]
    size = tracemalloc.get_traced_memory()[0] / len(forks)
    tracemalloc.stop()
    copied = sum(mine is not its for mine, its in zip(agent.messages, forks[0].messages, strict=True))
    print(f"a fork of 2,000 messages: {seconds * 1e6:.1f} µs, {size:.0f} bytes, {copied} messages copied")

    for what, key in (
        ("no listener", None),
        ("a listener of other events", ToolStart),
        ("one of all", Event),
    ):
        listeners = [(key, lambda event: None)] if key else []
        print(f"a fork and a turn, with {what}: {asyncio.run(turn_us(listeners=listeners)):.0f} µs")


if __name__ == "__main__":
    main()
