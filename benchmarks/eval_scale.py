"""What an evaluation itself costs, on a model that answers at once. Name the parts to run, or none for all.

again: the CPU time of an unchanged evaluation's second run.
size: the memory, CPU time and page of 3 flows, at 10,000 items and at 100,000. It takes a quarter of an hour.
verdicts: how often two equally good flows get a verdict, in 2,000 evaluations with outages at random.
"""

import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import anyio

from espy import Agent, Message, RateLimitError, Usage
from espy.evals import evaluate, number


class Instant:
    """A model that keeps no request, so that it takes no memory."""

    name = "instant"

    def __init__(self, reply: Callable[[str], str]) -> None:
        self.reply = reply
        self.calls = 0

    async def complete(self, request) -> Message:
        self.calls += 1
        usage = Usage(requests=1, input_tokens=60, output_tokens=80, cost=1e-4)
        return Message("assistant", self.reply(request.messages[-1].text), usage=usage)

    async def stream(self, request):
        yield await self.complete(request)


def adding(prompt: str) -> str:
    miss_every, n = map(int, prompt.split()[:2])
    return f"I add the two amounts together, which gives ${2 * n if n % miss_every else 1:,}.00."


async def ask(agent: Agent, item: dict, first: int) -> str:
    return await agent.ask(f"{first} {item['question']}")


def sums(count: int) -> Iterator[dict]:
    return ({"question": f"{n} + {n}?", "answer": 2 * n} for n in range(count))


def run(model: Instant, firsts: tuple[int, ...], count: int, folder: str):
    flows = {f"misses 1 in {n}": partial(ask, first=n) for n in firsts}
    options = {"agent": Agent(None, model), "progress": False}
    return anyio.run(partial(evaluate, flows, sums(count), number("answer"), folder, **options))


def again() -> None:
    model = Instant(adding)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("first", "second"):
            model.calls = 0
            began = time.process_time()
            run(model, (3,), 5000, folder)
            each = (time.process_time() - began) / 5000
            print(f"the {name} run: {model.calls:,} requests, {1000 * each:.2f} ms of CPU an item")


def seconds_to_open(page: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        tab.goto(page.as_uri())
        tab.locator("article").first.wait_for()
        return time.perf_counter() - began


def one_size(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(Instant(adding), (3, 5, 7), count, folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        page = Path(folder, "report.html")
        disk = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(
            f"{count:>7,} items: {peak:.1f} MiB, {time.process_time():.0f} s of CPU, {disk / 1e6:.0f} MB of "
            f"disk, a page of {page.stat().st_size / 1e6:.1f} MB that opens in {seconds_to_open(page):.1f} s"
        )


def size() -> None:
    for count in ("10000", "100000"):
        subprocess.run([sys.executable, __file__, count], check=True)


def verdicts() -> None:
    """Each evaluation has 50 items of mixed difficulty, and its outages hit one flow more than the other."""
    draw = random.Random(0)

    def reply(prompt: str) -> str:
        flow, n = map(int, prompt.split()[:2])
        if draw.random() < outage_rates[flow]:
            raise RateLimitError("HTTP 429")
        return str(2 * n if draw.random() < n / 50 else -1)

    decided = too_few = 0
    for _ in range(2000):
        outage_rates = {1: draw.uniform(0, 0.02), 2: draw.uniform(0, 0.1)}
        with tempfile.TemporaryDirectory() as folder:
            [pair] = run(Instant(reply), (1, 2), 50, folder).comparisons
        decided += pair.verdict != "undecided"
        too_few += pair.unscored > 5
    print(f"{decided / 2000:.1%} of 2,000 got a verdict; {too_few / 2000:.1%} had too many items unscored")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["again", "size", "verdicts"]:
        one_size(int(part)) if part.isdigit() else {"again": again, "size": size, "verdicts": verdicts}[
            part
        ]()
