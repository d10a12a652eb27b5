"""Models whose replies come in a chosen order, without a clock."""

import random
import zlib

import anyio

from espy import Agent, Note
from espy.testing import ScriptedModel


async def ticks(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


def shuffled_model(answer, seed):
    """Says `answer(prompt, n)` to its nth request with that prompt, after a random number of turns."""
    rng, asked = random.Random(seed), {}

    async def reply(messages):
        prompt = messages[-1].text
        number = asked[prompt] = asked.get(prompt, -1) + 1
        await ticks(rng.randrange(12))
        return answer(prompt, number)

    return ScriptedModel(reply)


def pick(options, *about):
    """The same choice for the same arguments, on every run."""
    return options[zlib.crc32(repr(about).encode()) % len(options)]


def without_ids(value):
    """A note's data, but for the ids of steps, which differ in each run. The page's tests follow those."""
    if isinstance(value, list):
        return [without_ids(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: without_ids(each) for key, each in value.items() if not key.endswith(("step", "_in"))}


def notes_of(agent):
    notes = []
    agent.on(Note, lambda note: notes.append((note.name, without_ids(note.data))))
    return notes


class Gate:
    """Lets nobody through until `count` are waiting, so it hangs unless they run at once."""

    def __init__(self, count):
        self.missing, self.open = count, anyio.Event()

    async def wait(self):
        self.missing -= 1
        if not self.missing:
            self.open.set()
        with anyio.fail_after(10):
            await self.open.wait()


def saying(*replies, **options):
    return Agent(None, ScriptedModel(replies), **options)


def texts(messages):
    return [message.text for message in messages]
