"""The memory, CPU time and page size of scoring and reporting 3 flows, at 10,000 items and at 100,000.

The rows are written directly, in place of the batches, whose own memory batch_local.py measures.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio

from espy import Agent, Usage
from espy.evals import evaluate, number
from espy.testing import ScriptedModel

USAGE = Usage(requests=1, input_tokens=60, output_tokens=80, cost=1e-4).to_dict()


def flow(miss_every: int):
    async def answer(agent: Agent, item: dict) -> str:
        right = item["answer"] % miss_every
        return f"I add the two amounts together, which gives ${item['answer'] if right else 1:,}.00."

    return answer


async def write_rows(action, items: Path, output: Path, **options: object) -> None:
    with items.open() as lines, output.open("w") as rows:
        for index, line in enumerate(lines):
            row = {"index": index, "result": await action(None, json.loads(line)), "usage": USAGE}
            print(json.dumps(row), file=rows)


async def measure(count: int) -> None:
    items = ({"question": f"What is {n} + {n}?", "answer": 2 * n} for n in range(count))
    flows = {f"misses 1 in {n}": flow(n) for n in (3, 5, 7)}
    with tempfile.TemporaryDirectory() as folder:
        options = {"agent": Agent(None, ScriptedModel([])), "submit": write_rows, "progress": False}
        await evaluate(flows, items, number("answer"), folder, **options)
        page = Path(folder, "report.html").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count:>7,} items: {peak:.1f} MiB, {time.process_time():.1f} s of CPU, page {page / 1e6:.2f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        anyio.run(measure, int(sys.argv[1]))
    else:
        for count in ("10000", "100000"):
            subprocess.run([sys.executable, __file__, count], check=True)
