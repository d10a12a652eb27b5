"""One flow over a data set. The same `solve` runs from the command line, and on Temporal's workers:

espy batch examples/batch_flow.py:solve reviews.csv -o labels.jsonl
"""

import tempfile
from pathlib import Path
from typing import Literal

import anyio
import attrs

from espy import Agent, Budget, default_model
from espy.batch import run_batch

REVIEWS = """product,text
kettle,"Boils fast, and the lid stays shut."
toaster,It burned every slice and then died.
lamp,Bright enough to read by. I bought a second.
"""


@attrs.frozen
class Label:
    sentiment: Literal["positive", "negative"]
    reason: str


async def solve(agent: Agent, review: dict[str, str]) -> Label:
    return await agent.ask(f"Label this review of a {review['product']}: {review['text']}", output=Label)


async def main() -> None:
    agent = Agent("You label product reviews.", default_model())
    with tempfile.TemporaryDirectory() as folder:
        reviews, labels = Path(folder, "reviews.csv"), Path(folder, "labels.jsonl")
        reviews.write_text(REVIEWS)
        summary = await run_batch(solve, reviews, labels, agent=agent, budget=Budget(requests=20))
        print(labels.read_text(encoding="utf-8"), end="")
    print(f"{summary.succeeded} labelled, {summary.failed} failed, {summary.usage.total_tokens} tokens")


if __name__ == "__main__":
    anyio.run(main)
