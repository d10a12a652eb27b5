"""A flow of two steps on the real local model: as written, tuned by espy, and by DSPy's BootstrapFewShot.

Usage: python benchmarks/word_problems.py FOLDER [PYTHON]

PYTHON is an interpreter that has DSPy. The run takes half an hour or more, and resumes from FOLDER. The items
are from SVAMP (Patel et al. 2021, MIT licence), in ../shared/data. No search sees the 100 of the table.
"""

import json
import sys
from pathlib import Path

import anyio
from _word_problems import ARITHMETIC, FACTS, PARAMS, work_out

from espy import Agent, Budget, CompletionModel
from espy.evals import Recipe, evaluate, number, tune
from espy.providers import local

ITEMS = Path(__file__).resolve().parents[2] / "shared/data/svamp.jsonl"
TESTED = 100
BUDGET = 300  # Requests, for each search.


async def solve(agent: Agent, item: dict) -> float:
    facts = await agent.fork().ask(item["question"], "facts")
    return work_out(await agent.ask(f"{item['question']}\n\nFacts: {facts}", "arithmetic"))


async def run_dspy(python: str, output: Path, train: list[dict], test: list[dict]) -> None:
    url, key = await local.serve(local.DEFAULT_CHAT)
    task = {"url": url, "key": key, "train": train, "test": test, "budget": BUDGET}
    command = [python, Path(__file__).with_name("_dspy_word_problems.py"), output]
    await anyio.run_process(command, input=json.dumps(task).encode(), stdout=None, stderr=None)


async def main(folder: Path, python: str | None) -> None:
    rows = map(json.loads, ITEMS.read_text(encoding="utf-8").splitlines())
    items = [{"question": row["question"], "answer": row["answer"]} for row in rows]
    test, train = items[:TESTED], items[TESTED:]
    agent = Agent(None, CompletionModel("local", **PARAMS))
    agent.around("facts", Recipe(instructions=FACTS))
    agent.around("arithmetic", Recipe(instructions=ARITHMETIC))
    scorer = number("answer")
    options = {"budget": Budget(requests=BUDGET), "concurrency": 1}
    tuned = await tune(agent, train, scorer, flow=solve, output=folder / "tuned", **options)
    print(f"{tuned}\nIt spent {tuned.usage.requests} requests.", flush=True)
    flows = {"untuned": solve, "tuned": tuned.best}
    print(await evaluate(flows, test, scorer, folder / "test", agent=agent, concurrency=1), flush=True)
    if python is None:
        return
    if not (folder / "dspy.json").exists():
        await run_dspy(python, folder / "dspy.json", train, test)
    peer = json.loads((folder / "dspy.json").read_text())

    async def dspy(agent: Agent, item: dict) -> float:
        return work_out(peer["answers"][item["question"]])

    print(f"DSPy {peer['version']} made these requests: {peer['requests']}")
    flows = {"untuned": solve, "dspy": dspy, "tuned": tuned.best}
    print(await evaluate(flows, test, scorer, folder / "test", agent=agent, concurrency=1))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not ITEMS.exists():
        print("Skipped: this takes half an hour, so it needs a FOLDER to resume from, and ../shared/data.")
        sys.exit()
    anyio.run(main, Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None)
