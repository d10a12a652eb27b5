"""What a stored conversation takes on disk, what a late turn costs, and whether kills break a promise.

    python benchmarks/conversations.py [size] [turns] [kills]

It runs on SQLite, and on the PostgreSQL that ESPY_TEST_POSTGRES names; `.ci/postgres` starts one.
"""

import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio

from espy import Agent, Message, Usage
from espy.conversations import Conversations

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.conversations import killing
from tests.conversations.databases import KINDS, NO_POSTGRES, empty_database, has_postgres, size_on_disk

WORDS = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md"))).split()
USAGE = Usage(requests=1, input_tokens=12345, output_tokens=678, cost=0.0123)


class Prose:
    """A model whose own cost does not grow with the conversation."""

    name = "prose"

    def __init__(self, words):
        self.words = words
        self.rng = random.Random(0)

    def write(self):
        return " ".join(self.rng.choices(WORDS, k=self.words))

    async def complete(self, request):
        return Message("assistant", self.write(), usage=USAGE, finish_reason="stop")

    async def stream(self, request):
        yield await self.complete(request)


async def turn(store, id, agent):
    async with store.open(id, agent) as chat:
        await chat.ask(agent.model.write())
    return chat


async def size(address):
    store = Conversations(address)
    await store.ids()
    for words in (2, 40, 400):
        agent = Agent(None, Prose(words))
        before = size_on_disk(address)
        for _ in range(500):
            chat = await turn(store, f"size {words}", agent)
        count = len(chat.messages)
        text = sum(len(message.text.encode()) for message in chat.messages) / count
        took = (size_on_disk(address) - before) / count
        print(f"  {text:5.0f} bytes of text a message take {took:5.0f}; the limit is {2 * text + 300:.0f}")
        assert took <= 2 * text + 300
    store.close()


async def turns(address):
    """Turns 10 and 1,000 alternate, each on a new branch, so that both meet the same machine and tables."""
    store = Conversations(address)
    other_worker = Conversations(address)
    agent = Agent(None, Prose(40))
    for number in (10, 1000):
        async with store.open(f"before {number}", agent) as chat:
            for _ in range(number - 3):
                await chat.ask(agent.model.write())
    costs = {}
    for repeat in range(60):
        for number in (10, 1000):
            id = f"{number} {repeat}"
            await store.branch(f"before {number}", id)
            await turn(other_worker, id, agent)
            cold = time.process_time()
            await turn(store, id, agent)
            began = time.process_time()
            async with store.open(id, agent) as chat:
                opened = time.process_time()
                await chat.ask(agent.model.write())
                written = time.process_time()
            closed = time.process_time()
            await turn(other_worker, id, agent)
            measured = {
                "ask and write": written - opened,
                "open, ask, write and close": closed - began,
                "the same, after another worker's turn": time.process_time() - closed,
                "the same, in a process that has not had it": began - cold,
            }
            for what, seconds in measured.items():
                costs.setdefault(what, {}).setdefault(number, []).append(seconds * 1000)
    for what, by_turn in costs.items():
        early, late = (statistics.median(by_turn[number]) for number in (10, 1000))
        print(f"  {what}: {early:.2f} ms of CPU at turn 10, and {late:.2f} at turn 1,000")
    store.close()
    other_worker.close()


def main(parts):
    for kind in KINDS:
        if kind == "postgres" and not has_postgres():
            print(f"postgres: skipped, since it {NO_POSTGRES}")
            continue
        for part in parts:
            print(f"{kind}: {part}", flush=True)
            with tempfile.TemporaryDirectory() as folder, empty_database(kind, Path(folder)) as address:
                if part == "kills":
                    counts = killing.run(address, Path(folder) / "log", processes=8, kills=200)
                    print(f"  8 processes and 200 SIGKILLs broke no promise: {dict(counts)}")
                else:
                    anyio.run({"size": size, "turns": turns}[part], address)


if __name__ == "__main__":
    main(sys.argv[1:] or ["size", "turns", "kills"])
