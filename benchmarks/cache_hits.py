"""The CPU time of an `ask` that hits a cache of 100,000 replies: `python benchmarks/cache_hits.py`."""

import random
import tempfile
import time
from pathlib import Path

import anyio

from espy import Agent, cache
from espy.testing import ScriptedModel

REPLIES = 100_000
HITS = 5_000


async def main(path: Path) -> None:
    model = ScriptedModel(lambda messages: "A reply of ordinary length. " * 20)
    with cache(path):
        for number in range(REPLIES):
            await Agent(None, model).ask(f"Question {number}")
            model.requests.clear()
    numbers = random.Random(0).sample(range(REPLIES), HITS)
    with cache(path):
        began = time.process_time()
        for number in numbers:
            await Agent(None, model).ask(f"Question {number}")
        seconds = time.process_time() - began
    print(f"{seconds / HITS * 1000:.2f} ms of CPU a hit, and {len(model.requests)} requests in {HITS:,} asks")
    print(f"The file is {path.stat().st_size / 2**20:.0f} MiB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, Path(folder, "cache.db"))
