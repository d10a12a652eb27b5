"""`espy tune` on ten banking intents with the real local model, and DSPy beside it on the same test items.

Usage: python benchmarks/tune_intents.py FOLDER [PYTHON]

PYTHON is an interpreter that has DSPy. The run takes half an hour or more, and resumes from FOLDER. The
items are from Banking77 (Casanueva et al. 2020, CC BY 4.0), in ../shared/data.
"""

import csv
import json
import sys
from pathlib import Path

import anyio

import espy
from espy import Agent, Budget, EmbeddingModel
from espy.evals import Recipe, evaluate, exact, tune
from espy.providers import local

DATA = Path(__file__).resolve().parents[2] / "shared/data"
TRAIN = DATA / "banking10.csv"
TEST = DATA / "banking10-test.csv"
NEAREST = 4


def read(path: Path) -> list[dict]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


async def run_dspy(python: str, output: Path) -> None:
    """Have DSPy answer the test items, on the same local server."""
    import numpy

    train = read(TRAIN)
    test = read(TEST)
    embedder = EmbeddingModel("local")
    known = numpy.array(await embedder.embed(row["text"] for row in train))
    asked = numpy.array(await embedder.embed(row["text"] for row in test))
    nearest = numpy.argsort(asked @ known.T)[:, -NEAREST:].tolist()
    url, key = await local.serve(local.DEFAULT_CHAT)
    task = {"url": url, "key": key, "train": train, "test": test, "nearest": nearest}
    command = [python, Path(__file__).with_name("_dspy_peer.py"), output]
    await anyio.run_process(command, input=json.dumps(task).encode(), stdout=None, stderr=None)


def recorded(answers: dict[str, str | None]):
    """A flow that gives DSPy's answers, so that they are scored and paired as espy's are."""

    async def flow(agent: Agent, item: dict) -> str:
        if answers[item["text"]] is None:
            raise ValueError("DSPy raised an error on this item.")
        return answers[item["text"]]

    return flow


async def main(folder: Path, python: str | None) -> None:
    agent = Agent(None, "local")
    scorer = exact("category")
    recipe = folder / "tuned/recipe.json"
    answers = folder / "dspy.json"
    folder.mkdir(exist_ok=True)
    with espy.cache(folder / "cache.db"):
        if not recipe.exists():
            options = {"prompt": "text", "embedder": "local", "budget": Budget(requests=1000)}
            print(await tune(agent, TRAIN, scorer, output=recipe.parent, concurrency=1, **options))
        if python and not answers.exists():
            await run_dspy(python, answers)
        peers = json.loads(answers.read_text())["answers"] if answers.exists() else {}
        flows = {**{name: recorded(given) for name, given in peers.items()}, "tuned": Recipe.load(recipe)}
        print(await evaluate(flows, TEST, scorer, folder / "test", agent=agent, concurrency=1))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not DATA.is_dir():
        print("Skipped: this takes half an hour, so it needs a FOLDER to resume from, and ../shared/data.")
        sys.exit()
    anyio.run(main, Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None)
