"""What tracing costs: CPU on peerbench's `tools` workload, size and memory, and the page of a large trace.

    python benchmarks/tracing.py [overhead] [growth] [page]

`page` needs Chromium and playwright.
"""

import argparse
import asyncio
import gc
import importlib
import shutil
import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from _mock import PEERBENCH, mock_server

from espy import Agent, Price, ToolCall
from espy.flows import fan_out
from espy.observe import Trace, write_page
from espy.testing import ScriptedModel

ROUNDS = 31


class Traced:
    """peerbench's espy driver, with a `Trace` on each agent."""

    def __init__(self, driver, path):
        self.driver, self.path = driver, path

    def __getattr__(self, name):
        return getattr(self.driver, name)

    def make_agent(self, model, tools):
        agent = self.driver.make_agent(model, tools)
        agent.insert_listener(Trace(self.path))
        return agent


async def overhead(folder):
    sys.path.insert(0, str(PEERBENCH))
    worker, driver = importlib.import_module("worker"), importlib.import_module("drivers.espy")
    with mock_server() as url:
        pairs = []
        for number in range(ROUNDS):  # Side by side, since CPU time drifts on shared cores.
            drivers = [driver, Traced(driver, folder / f"tools-{number}.jsonl")]
            order = 1 if number % 2 else -1
            pairs.append([(await worker.tools(each, url))["cpu"] for each in drivers[::order]][::order])
    plain, traced = map(statistics.median, zip(*pairs, strict=True))
    low, middle, high = statistics.quantiles([100 * (b / a - 1) for a, b in pairs], n=4)
    print(
        f"overhead: tools {plain:.2f} ms of CPU, traced {traced:.2f} ms; "
        f"median of {ROUNDS} pairs {middle:+.1f}% (quartiles {low:+.1f}% to {high:+.1f}%; the bar is +20%)"
    )


def forgetful(reply):
    """A scripted model that keeps no requests."""

    def script(messages):
        model.requests.clear()
        return reply(messages)

    model = ScriptedModel(script, price=Price(1, 5))
    return model


async def growth(folder):
    for turns in (250, 500, 1000):
        path = folder / f"chat-{turns}.jsonl"
        agent = Agent(
            None, forgetful(lambda messages: f"{len(messages)} " + "a" * 300), listeners=[Trace(path)]
        )
        for turn in range(turns):
            await agent.ask(f"{turn} " + "q" * 300)
        print(f"growth: {turns} turns of 600 characters, {path.stat().st_size / turns:,.0f} bytes a turn")

    agent = Agent(
        None, forgetful(lambda messages: messages[-1].text), listeners=[Trace(folder / "long.jsonl")]
    )
    tracemalloc.start()
    for calls in range(1, 120_001):
        await agent.fork().ask(f"Question {calls}")
        if calls % 30_000 == 0:
            gc.collect()
            print(f"memory: {tracemalloc.get_traced_memory()[1] / 2**20:.1f} MiB at most in {calls:,} calls")
    tracemalloc.stop()


async def large_trace(path):
    async def look_up(item: str) -> str:
        """Find a record."""
        return f"Record of {item}: " + "lorem ipsum " * 20

    def reply(messages):
        last = messages[-1]
        return (
            f"It says {last.text}" if last.role == "tool" else ToolCall("c1", "look_up", {"item": last.text})
        )

    async def one(fork, number):
        return await fork.ask(f"item-{number}.")

    async def everything(agent):
        return await fan_out(agent, one, range(5000))

    await Agent("Be brief.", forgetful(reply), tools=[look_up], listeners=[Trace(path)]).do_action(everything)


async def page(folder):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        return print("page: skipped, since Chromium is not on PATH")
    from playwright.async_api import async_playwright

    trace, html = folder / "large.jsonl", folder / "large.html"
    await large_trace(trace)
    began = time.process_time()
    write_page(trace, html)
    took, size = time.process_time() - began, html.stat().st_size / 2**20
    print(f"page: 10,000 model and 5,000 tool calls, {size:.1f} MiB, written in {took:.2f} s of CPU")

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        tab = await browser.new_page(viewport={"width": 1440, "height": 900})

        async def timed(what, doing, until):
            began = time.perf_counter()
            await doing
            await tab.wait_for_selector(until)
            await tab.evaluate("new Promise(drawn => requestAnimationFrame(() => setTimeout(drawn)))")
            print(f"page: {what} {(time.perf_counter() - began) * 1000:.0f} ms")

        await timed("open", tab.goto(html.as_uri()), "#row-0")
        await timed("next step", tab.keyboard.press("j"), "#row-1[aria-selected=true]")
        await timed("last step", tab.keyboard.press("End"), "#row-25000[aria-selected=true]")
        await timed("collapse all", tab.keyboard.press("c"), "#row-5000[aria-selected=true]")
        await timed("search", tab.fill("#search", "item-4321."), "#found:text('matches')")
        print(f"page: {await tab.locator('*').count()} elements")
        await browser.close()


async def main():
    parts = {part.__name__: part for part in (overhead, growth, page)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    names = parser.parse_args().parts
    if not set(names) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            await parts[name](Path(folder))


if __name__ == "__main__":
    asyncio.run(main())
